//! A scenario, with all that its simulations share worked out.

use aloft_types::Tier;
use anyhow::{Result, ensure};

use super::spot::{self, Change};
use crate::profile::Profile;
use crate::scenario::{Objective, Offer, Scenario};
use crate::traffic::{RequestSpec, SpotEvent, Traffic};

/// A fleet is simulated request by request.
const MAX_REQUESTS: f64 = 2e9;
const SAMPLED_SIZES: usize = 20_000;

#[derive(Clone)]
pub struct Setting<'a> {
    pub traffic: Traffic,
    pub objective: Objective,
    pub duration: f64,
    pub seed: u64,
    pub pools: Vec<Pool<'a>>,
    /// All spot pools draw on the one market.
    pub market: Vec<Change>,
}

#[derive(Clone)]
pub struct Pool<'a> {
    pub name: &'a str,
    pub offer: Offer,
    pub profile: &'a Profile,
    /// The requests a second that one machine finishes when it always has a queue.
    pub throughput: f64,
}

impl<'a> Setting<'a> {
    pub fn new(scenario: &'a Scenario, spot_trace: Option<&[SpotEvent]>) -> Result<Self> {
        ensure!(
            scenario.traffic.concurrency.is_none(),
            "a fleet is simulated under arrivals; give [traffic] a `rate` in place of `concurrency`"
        );
        ensure!(!scenario.pools.is_empty(), "the scenario has no [pools]");
        let (duration, traffic) = (scenario.seconds(), scenario.traffic.clone());
        let mut setting = Self {
            traffic,
            objective: scenario.slo,
            duration,
            seed: scenario.seed,
            pools: Vec::new(),
            market: Vec::new(),
        };
        ensure!(
            setting.expected_requests() <= MAX_REQUESTS,
            "this traffic has over two billion requests; shorten its `duration`"
        );
        for (name, offer) in &scenario.pools {
            let profile = &scenario.profiles[scenario.profile_name(name)?];
            let throughput = super::capacity::throughput(&setting.traffic, profile, setting.seed);
            setting.pools.push(Pool { name, offer: offer.clone(), profile, throughput });
        }
        let spot = || setting.pools.iter().filter(|pool| pool.offer.tier == Tier::Spot);
        setting.market = match (spot_trace, spot().next()) {
            (Some(events), _) => spot::from_trace(events, duration),
            (None, Some(first)) => {
                let useful = |pool: &Pool<'_>| {
                    pool.offer.max_machines.min((setting.peak_rate() / pool.throughput * 3.0) as usize + 4)
                };
                spot::made_up(spot().map(useful).sum(), first.offer.mean_lifetime, duration, setting.seed)
            }
            (None, None) => Vec::new(),
        };
        Ok(setting)
    }

    /// Over a minute or a step of the curve, whichever is longer.
    pub fn peak_rate(&self) -> f64 {
        let (rates, period) = self.traffic.rates(self.duration);
        let steps = ((60.0 / period) as usize).clamp(1, rates.len());
        rates.windows(steps).map(|rates| rates.iter().sum::<f64>() / steps as f64).fold(0.0, f64::max)
    }

    pub fn expected_requests(&self) -> f64 {
        let (rates, period) = self.traffic.rates(self.duration);
        rates.iter().sum::<f64>() * period
    }

    /// Prompt and answer together.
    pub fn longest_request(traffic: &Traffic, seed: u64) -> usize {
        let count = traffic.replay.as_ref().map_or(SAMPLED_SIZES, |specs| specs.len());
        traffic.sizes(seed).take(count).map(|spec| spec.input_tokens + spec.output_tokens).max().unwrap_or(0)
    }

    /// The share of requests that would miss the SLO on an idle machine of any pool.
    pub fn hopeless_share(&self) -> f64 {
        let is_hopeless = |spec: &RequestSpec| {
            let unread = if spec.prefix.is_some() { 0 } else { spec.input_tokens };
            self.pools.iter().all(|Pool { profile, .. }| {
                spec.input_tokens + spec.output_tokens > profile.kv_tokens()
                    || profile.step(0.0, profile.prefill_seconds(0, unread)) > self.objective.first_token
            })
        };
        self.traffic.sizes(self.seed).take(SAMPLED_SIZES).filter(is_hopeless).count() as f64 / SAMPLED_SIZES as f64
    }

    /// Of one tier, by the price of a request.
    pub fn cheapest_first(&self, tiers: &[Tier]) -> Vec<usize> {
        let mut pools: Vec<usize> =
            (0..self.pools.len()).filter(|&pool| tiers.contains(&self.pools[pool].offer.tier)).collect();
        pools.sort_by(|&a, &b| self.pools[a].request_price().total_cmp(&self.pools[b].request_price()));
        pools
    }

    /// Machines that run whatever the demand, in requests a second.
    pub fn kept_throughput(&self) -> f64 {
        self.pools.iter().map(|pool| pool.offer.min_machines as f64 * pool.throughput).sum()
    }
}

impl Pool<'_> {
    pub fn request_price(&self) -> f64 {
        self.offer.price() / self.throughput
    }

    /// A reserved pool has its `min_machines` and no more.
    pub fn most(&self) -> usize {
        if self.offer.tier == Tier::Reserved { self.offer.min_machines } else { self.offer.max_machines }
    }
}
