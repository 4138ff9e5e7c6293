//! Which instance types can be had in which zones, and at what price.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use aloft_types::{Ec2, HourlyRate};
use jiff::Timestamp;
use serde::Deserialize;
use tokio::time::Instant;

use super::api::{Api, Fault, Form, Page, Set};

const PRICE_LIFE: Duration = Duration::from_secs(60);
/// An offer that EC2 has refused goes to the back of the line for this long.
const COOLDOWN: Duration = Duration::from_secs(5 * 60);

/// One way to get a machine.
#[derive(Debug, Clone, PartialEq)]
pub struct Offer {
    pub instance_type: String,
    /// With neither, EC2 chooses.
    pub zone: Option<String>,
    pub subnet: Option<String>,
    pub rate: HourlyRate,
}

#[derive(Default)]
pub struct Market {
    /// By type and zone.
    spot_prices: BTreeMap<(String, String), HourlyRate>,
    priced_at: Option<Instant>,
    /// Each one's id and zone.
    subnets: Vec<(String, String)>,
    refused_at: HashMap<String, Instant>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Prices {
    spot_price_history_set: Set<Price>,
    next_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Price {
    instance_type: String,
    availability_zone: String,
    spot_price: f64,
    timestamp: Timestamp,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Subnets {
    subnet_set: Set<Subnet>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Subnet {
    subnet_id: String,
    availability_zone: String,
}

impl Page for Prices {
    fn next_token(&self) -> Option<&str> {
        self.next_token.as_deref()
    }
}

impl Market {
    pub async fn read_spot_prices(&mut self, api: &Api, settings: &Ec2) -> Result<(), Fault> {
        if self.priced_at.is_none_or(|time| time.elapsed() >= PRICE_LIFE) {
            // A history that starts now has just the price in force in each zone.
            let form = Form::new("DescribeSpotPriceHistory")
                .list("InstanceType", settings.instance_types.iter().map(|(name, _)| name))
                .list("ProductDescription", ["Linux/UNIX"])
                .with("StartTime", format!("{:.0}", Timestamp::now()));
            let mut prices: Vec<_> = api
                .pages::<Prices>(&form)
                .await?
                .into_iter()
                .flat_map(|page| page.spot_price_history_set.item)
                .collect();
            prices.sort_by_key(|price| price.timestamp);
            let entry = |price: Price| {
                Some(((price.instance_type, price.availability_zone), HourlyRate::from_usd(price.spot_price)?))
            };
            self.spot_prices = prices.into_iter().filter_map(entry).collect();
            self.priced_at = Some(Instant::now());
        }
        Ok(())
    }

    pub async fn read_subnets(&mut self, api: &Api, settings: &Ec2) -> Result<(), Fault> {
        if self.subnets.is_empty() && !settings.subnets.is_empty() {
            let Subnets { subnet_set } =
                api.call(&Form::new("DescribeSubnets").list("SubnetId", &settings.subnets)).await?;
            self.subnets =
                subnet_set.item.into_iter().map(|subnet| (subnet.subnet_id, subnet.availability_zone)).collect();
        }
        Ok(())
    }

    pub fn spot_price(&self, instance_type: &str, zone: &str) -> Option<HourlyRate> {
        self.spot_prices.get(&(instance_type.into(), zone.into())).copied()
    }

    /// The cheapest first, after which those that were lately refused. `on_demand` is the price of a type that has none
    /// of its own, and is `None` for spot.
    pub fn offers(&self, settings: &Ec2, on_demand: Option<HourlyRate>) -> Vec<Offer> {
        let mut offers = Vec::new();
        for (name, own_rate) in &settings.instance_types {
            let places: Vec<(Option<&String>, Option<&String>)> = match on_demand {
                _ if !settings.subnets.is_empty() => {
                    self.subnets.iter().map(|(id, zone)| (Some(zone), Some(id))).collect()
                }
                _ if !settings.zones.is_empty() => settings.zones.iter().map(|zone| (Some(zone), None)).collect(),
                Some(_) => vec![(None, None)],
                None => self
                    .spot_prices
                    .keys()
                    .filter(|(other, _)| other == name)
                    .map(|(_, zone)| (Some(zone), None))
                    .collect(),
            };
            offers.extend(places.into_iter().filter_map(|(zone, subnet)| {
                let rate = own_rate.or(on_demand).or_else(|| self.spot_price(name, zone?))?;
                Some(Offer { instance_type: name.clone(), zone: zone.cloned(), subnet: subnet.cloned(), rate })
            }));
        }
        offers.sort_by_key(|offer| {
            (self.refused_at.get(&offer.to_string()).filter(|time| time.elapsed() < COOLDOWN).copied(), offer.rate.0)
        });
        offers
    }

    pub fn cool_down(&mut self, offer: &Offer) {
        self.refused_at.insert(offer.to_string(), Instant::now());
    }
}

impl std::fmt::Display for Offer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} in {}", self.instance_type, self.zone.as_deref().unwrap_or("any zone"))?;
        self.subnet.iter().try_for_each(|subnet| write!(f, " ({subnet})"))
    }
}
