//! Machines from EC2, spot or on-demand: the cheapest that can be had among the pool's types and zones.

mod api;
mod interfaces;
mod market;
mod user_data;

use std::time::Duration;

use aloft_types::{HourlyRate, NanoUsd, Pool, Tier};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::BoxFuture;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::sync::Mutex;

use aloft_fleet::provider::{Condition, DeploymentInfo, Instance, LaunchError, Order, Provider, ProviderCapabilities};
use api::{Api, Fault, Form, Page, Set};
use interfaces::Interface;
use market::{Market, Offer};

const DEPLOYMENT_TAG: &str = "aloft:deployment";
const POOL_TAG: &str = "aloft:pool";
const MACHINE_TAG: &str = "aloft:machine";
/// For one launch. The next goes on with the rest.
const MAX_OFFERS: usize = 8;

pub struct Ec2 {
    settings: aloft_types::Ec2,
    deployment: String,
    pool: String,
    is_spot: bool,
    /// For spot, the ceiling.
    rate: HourlyRate,
    api: Api,
    market: Mutex<Market>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Described {
    reservation_set: Set<Reservation>,
    next_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reservation {
    instances_set: Set<Listed>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listed {
    instance_id: String,
    instance_type: String,
    instance_state: State,
    /// `spot`, or absent.
    instance_lifecycle: Option<String>,
    placement: Placement,
    tag_set: Option<Set<Tag>>,
}

#[derive(Deserialize)]
struct State {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Placement {
    availability_zone: String,
}

#[derive(Deserialize)]
struct Tag {
    key: String,
    #[serde(default)]
    value: String,
}

impl Page for Described {
    fn next_token(&self) -> Option<&str> {
        self.next_token.as_deref()
    }
}

impl Ec2 {
    pub fn new(settings: &aloft_types::Ec2, pool: &Pool, info: &DeploymentInfo) -> Self {
        Self {
            settings: settings.clone(),
            deployment: info.deployment.clone(),
            pool: pool.name.clone(),
            is_spot: pool.tier == Tier::Spot,
            rate: pool.rate.unwrap_or(HourlyRate(NanoUsd(0))),
            api: Api::new(settings),
            market: Mutex::default(),
        }
    }

    /// Those within the ceiling, best first. There is at least one.
    async fn offers(&self) -> Result<Vec<Offer>, String> {
        let mut market = self.market.lock().await;
        market
            .read_subnets(&self.api, &self.settings)
            .await
            .map_err(|fault| format!("its subnets cannot be read: {fault}"))?;
        if self.is_spot {
            market
                .read_spot_prices(&self.api, &self.settings)
                .await
                .map_err(|fault| format!("spot prices cannot be read: {fault}"))?;
        }
        let offers = market.offers(&self.settings, (!self.is_spot).then_some(self.rate));
        match offers.iter().min_by_key(|offer| offer.rate.0) {
            None => Err("EC2 has no spot price for any of its `instance_types` in its zones".into()),
            Some(best) if best.rate.0 > self.rate.0 => Err(format!(
                "the cheapest spot, {best} at {}, is over the ceiling of {} in `hourly_usd`",
                best.rate.0, self.rate.0
            )),
            Some(_) => Ok(offers.into_iter().filter(|offer| offer.rate.0 <= self.rate.0).take(MAX_OFFERS).collect()),
        }
    }

    async fn run_instance(&self, offer: &Offer, order: &Order) -> Result<Reservation, Fault> {
        let outcome = self.api.call(&self.launch_form(offer, order, &[])).await;
        match (&outcome, &self.settings.launch_template) {
            // Only such a template is read, so that no other needs the permission to.
            (Err(fault), Some(template)) if fault.says("network interfaces and an instance-level") => {
                let unread = |fault: Fault| Fault::Refused {
                    code: "its launch template has a network interface, and cannot be read".into(),
                    message: fault.to_string(),
                };
                let interfaces = interfaces::read(&self.api, template).await.map_err(unread)?;
                self.api.call(&self.launch_form(offer, order, &interfaces)).await
            }
            _ => outcome,
        }
    }

    fn launch_form(&self, offer: &Offer, order: &Order, interfaces: &[Interface]) -> Form {
        let aloft_types::Ec2 { image, launch_template, security_groups, instance_profile, tags, .. } = &self.settings;
        // EC2 scopes a token to a zone, and refuses one that comes again with other settings.
        let token =
            blake3::hash(format!("{} {} {offer} {}", self.deployment, order.machine, interfaces.len()).as_bytes());
        let mut form = Form::new("RunInstances")
            .with("MinCount", 1)
            .with("MaxCount", 1)
            .with("ClientToken", token)
            .with("InstanceType", &offer.instance_type)
            .with("InstanceInitiatedShutdownBehavior", "terminate")
            .with("MetadataOptions.HttpTokens", "required")
            .with("UserData", BASE64_STANDARD.encode(user_data::script(&self.settings, self.is_spot, order)))
            .maybe("ImageId", image.as_ref())
            .maybe("Placement.AvailabilityZone", offer.zone.as_ref().filter(|_| offer.subnet.is_none()));
        form = interfaces::place(form, interfaces, offer.subnet.as_ref(), security_groups);
        if let Some(template) = launch_template {
            form = form.with(&format!("LaunchTemplate.{}", interfaces::template_field(template)), template);
        }
        if let Some(profile) = instance_profile {
            form = form.with(
                if profile.starts_with("arn:") { "IamInstanceProfile.Arn" } else { "IamInstanceProfile.Name" },
                profile,
            );
        }
        if self.is_spot {
            form = form
                .with("InstanceMarketOptions.MarketType", "spot")
                .with("InstanceMarketOptions.SpotOptions.MaxPrice", self.rate.usd());
        }
        let name = tags.iter().all(|(key, _)| key != "Name").then_some(("Name", &order.machine));
        let marks = [(DEPLOYMENT_TAG, &self.deployment), (POOL_TAG, &self.pool), (MACHINE_TAG, &order.machine)];
        let tags = marks.into_iter().chain(name).chain(tags.iter().map(|(key, value)| (&**key, value)));
        for (number, resource) in [(1, "instance"), (2, "volume")] {
            form = form.with(&format!("TagSpecification.{number}.ResourceType"), resource);
            for (index, (key, value)) in (1..).zip(tags.clone()) {
                let tag = format!("TagSpecification.{number}.Tag.{index}");
                form = form.with(&format!("{tag}.Key"), key).with(&format!("{tag}.Value"), value);
            }
        }
        form
    }

    /// `None` unless it carries our marks, whatever the filters let through.
    fn instance(&self, listed: &Listed, market: &Market) -> Option<Instance> {
        let Listed { instance_id, instance_type, instance_state: State { name: state }, placement, .. } = listed;
        let tag = |key: &str| Some(&*listed.tag_set.as_ref()?.item.iter().find(|tag| tag.key == key)?.value);
        (tag(DEPLOYMENT_TAG)? == self.deployment && tag(POOL_TAG)? == self.pool).then_some(())?;
        let rate = match listed.instance_lifecycle.as_deref() {
            Some("spot") => market.spot_price(instance_type, &placement.availability_zone),
            _ => {
                self.settings.instance_types.iter().find(|(name, _)| name == instance_type).and_then(|(_, rate)| *rate)
            }
        };
        let condition = if state.starts_with("stop") {
            Condition::Stopped(format!("EC2 has it as {state}"))
        } else {
            Condition::Sound
        };
        Some(Instance { condition, rate, ..Instance::new(instance_id.clone(), tag(MACHINE_TAG).unwrap_or_default()) })
    }
}

impl Provider for Ec2 {
    /// It moves on to the next offer only after a definite refusal.
    fn launch<'a>(&'a self, order: &'a Order) -> BoxFuture<'a, Result<Instance, LaunchError>> {
        Box::pin(async move {
            let mut refusals = Vec::new();
            for offer in self.offers().await.map_err(LaunchError::Refused)? {
                match self.run_instance(&offer, order).await {
                    Ok(Reservation { mut instances_set }) => {
                        let made =
                            instances_set.item.pop().ok_or(LaunchError::Unknown("EC2 named no instance".into()))?;
                        return Ok(Instance {
                            rate: Some(offer.rate),
                            ..Instance::new(made.instance_id, &order.machine)
                        });
                    }
                    Err(ref fault @ Fault::Refused { ref code, .. }) if fault.is_scarcity() => {
                        let code = if fault.says("no default subnet") { "it has no default subnet" } else { code };
                        self.market.lock().await.cool_down(&offer);
                        refusals.push(format!("{offer}: {code}"));
                    }
                    Err(Fault::Unknown(problem)) => return Err(LaunchError::Unknown(problem)),
                    Err(fault) => return Err(LaunchError::Refused(format!("{offer}: {fault}"))),
                }
            }
            Err(LaunchError::Refused(format!("there is no capacity or quota for {}", refusals.join("; "))))
        })
    }

    /// Billing stops at `shutting-down`.
    fn list(&self) -> BoxFuture<'_, Result<Vec<Instance>, String>> {
        Box::pin(async {
            let form = Form::new("DescribeInstances")
                .with("MaxResults", 1000)
                .filter(1, &format!("tag:{DEPLOYMENT_TAG}"), &[&self.deployment])
                .filter(2, &format!("tag:{POOL_TAG}"), &[&self.pool])
                .filter(3, "instance-state-name", &["pending", "running", "stopping", "stopped"]);
            let pages: Vec<Described> = self.api.pages(&form).await.map_err(|fault| fault.to_string())?;
            let listed: Vec<_> = pages
                .into_iter()
                .flat_map(|page| page.reservation_set.item)
                .flat_map(|one| one.instances_set.item)
                .collect();
            let mut market = self.market.lock().await;
            if self.is_spot && !listed.is_empty() {
                // Machines keep their last price for as long as this fails.
                let _ = market.read_spot_prices(&self.api, &self.settings).await;
            }
            Ok(listed.iter().filter_map(|listed| self.instance(listed, &market)).collect())
        })
    }

    /// One at a time, since one bad id fails a whole call.
    fn terminate<'a>(&'a self, instance: &'a str) -> BoxFuture<'a, Result<bool, String>> {
        Box::pin(async move {
            match self.api.call::<IgnoredAny>(&Form::new("TerminateInstances").list("InstanceId", [instance])).await {
                Err(fault) if !fault.is("InvalidInstanceID.NotFound") => Err(fault.to_string()),
                outcome => Ok(outcome.is_ok()),
            }
        })
    }

    /// A later gateway might choose another offer, which has another token.
    fn capabilities(&self) -> ProviderCapabilities {
        ProviderCapabilities {
            list_lag: Duration::from_secs(120),
            is_idempotent: false,
            least_billed: Duration::from_secs(60),
            free_if_preempted_within: Duration::from_secs(3_600),
            ..ProviderCapabilities::default()
        }
    }
}
