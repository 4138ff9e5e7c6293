//! A scenario, with all that its simulations share worked out.

use std::collections::HashMap;
use std::sync::Arc;

use aloft_policy::MachineCapacity;
use aloft_types::memory::{DeviceSize, MemoryNeeds};
use aloft_types::model::PAGE_TOKENS;
use aloft_types::{Capabilities, Tier};
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::engine;
use super::spot::{self, Change};
use crate::fallback::Fallback;
use crate::models::ModelSpec;
use crate::objective::Objective;
use crate::profile::Profile;
use crate::scenario::{Offer, Scenario};
use crate::traffic::{RequestSpec, SpotEvent, Traffic};

/// A fleet is simulated request by request.
const MAX_REQUESTS: f64 = 2e9;
/// At midnight UTC.
const MONDAY: Timestamp = Timestamp::constant(1_704_067_200, 0);
const TICKS: f64 = 100_000.0;
const SAMPLED_SIZES: usize = 20_000;
/// The least KV cache that the gateway leaves a model with no `context` of its own.
const LEAST_KV_TOKENS: usize = 1_024;
/// That of the one model of a scenario with no `[models]`.
const UNNAMED: &str = "model";

#[derive(Clone)]
pub struct Setting<'a> {
    pub traffic: Traffic,
    pub objective: Objective,
    pub fallback: Option<Fallback>,
    pub duration: f64,
    pub seed: u64,
    /// Every request is simulated, however long that takes.
    pub is_exact: bool,
    /// When counting begins, which matters to schedules.
    pub starts_at: Timestamp,
    /// About how many times the policy decides in a long run.
    pub ticks: f64,
    /// At least one.
    pub models: Vec<Model<'a>>,
    /// The scenario has `[models]`.
    pub has_named_models: bool,
    pub pools: Vec<Pool<'a>>,
    /// All spot pools draw on the one market.
    pub market: Vec<Change>,
}

#[derive(Clone)]
pub struct Model<'a> {
    pub name: &'a str,
    pub spec: ModelSpec,
}

#[derive(Clone)]
pub struct Pool<'a> {
    pub name: &'a str,
    pub offer: Offer,
    /// The requests a second that one machine finishes when it always has a queue, over the models that fit it.
    pub throughput: f64,
    /// For each model. `None` for one that does not fit.
    pub models: Vec<Option<Fit<'a>>>,
}

/// How one model runs in one pool.
#[derive(Clone)]
pub struct Fit<'a> {
    pub profile: &'a Profile,
    /// With a machine to itself.
    pub throughput: f64,
    pub needs: Arc<MemoryNeeds>,
}

impl<'a> Setting<'a> {
    pub fn new(scenario: &'a Scenario, spot_trace: Option<&[SpotEvent]>) -> Result<Self> {
        ensure!(
            scenario.traffic.concurrency.is_none(),
            "a fleet is simulated under arrivals; give [traffic] a `rate` in place of `concurrency`"
        );
        ensure!(!scenario.pools.is_empty(), "the scenario has no [pools]");
        let mut setting = Self::without_pools(scenario);
        ensure!(
            setting.expected_requests() <= MAX_REQUESTS,
            "this traffic has over two billion requests; shorten its `duration`"
        );
        if !scenario.models.is_empty() {
            setting.has_named_models = true;
            setting.models = scenario.models.iter().map(|(name, spec)| Model { name, spec: spec.clone() }).collect();
        }
        setting.add_pools(scenario)?;
        if setting.has_named_models {
            for (index, model) in setting.models.iter().enumerate() {
                setting.check_room(index).with_context(|| format!("[models.{}]", model.name))?;
            }
        }
        setting.market = match spot_trace {
            Some(events) => spot::from_trace(events, setting.duration),
            None => setting.made_up_market(),
        };
        Ok(setting)
    }

    /// The scenario's traffic, all for one model on one machine.
    pub(crate) fn one_worker(scenario: &Scenario, profile: &'a Profile) -> Self {
        let fit = Fit { profile, throughput: 1.0, needs: fixed_needs(profile, 1).into() };
        let pool = Pool { name: "worker", offer: Offer::fixed(1), throughput: 1.0, models: vec![Some(fit)] };
        Self { pools: vec![pool], ..Self::without_pools(scenario) }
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

    /// Prompt and output together.
    pub fn longest_request(traffic: &Traffic, seed: u64) -> usize {
        let count = traffic.replay.as_ref().map_or(SAMPLED_SIZES, |specs| specs.len());
        traffic.sizes(seed).take(count).map(|spec| spec.input_tokens + spec.output_tokens).max().unwrap_or(0)
    }

    /// The share of requests that would miss the SLO on an idle machine of any pool.
    pub fn hopeless_share(&self) -> f64 {
        let sample: Vec<RequestSpec> = self.traffic.sizes(self.seed).take(SAMPLED_SIZES).collect();
        let would_miss = |spec: &RequestSpec, profile: &Profile| {
            let uncached = if spec.prefix.is_some() { 0 } else { spec.input_tokens };
            spec.input_tokens + spec.output_tokens > profile.longest_sequence()
                || profile.step(0.0, profile.prefill_seconds(0, uncached)) > self.objective.first_token
        };
        let mut hopeless = 0.0;
        for (index, model) in self.models.iter().enumerate() {
            let fits = || self.pools.iter().filter_map(|pool| pool.models[index].as_ref());
            let count = sample.iter().filter(|spec| fits().all(|fit| would_miss(spec, fit.profile))).count();
            hopeless += model.spec.share * count as f64;
        }
        hopeless / self.models.iter().map(|model| model.spec.share).sum::<f64>() / SAMPLED_SIZES as f64
    }

    pub(super) fn fallback_of(&self, model: usize) -> Option<Fallback> {
        self.models[model].spec.fallback.or(self.fallback)
    }

    pub(super) fn objective_of(&self, model: usize) -> Objective {
        self.models[model].spec.objective.unwrap_or(self.objective)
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

    fn without_pools(scenario: &Scenario) -> Self {
        Self {
            traffic: scenario.traffic.clone(),
            objective: scenario.slo,
            fallback: scenario.fallback,
            duration: scenario.seconds(),
            seed: scenario.seed,
            is_exact: false,
            starts_at: MONDAY,
            ticks: TICKS,
            models: vec![Model { name: UNNAMED, spec: ModelSpec::default() }],
            has_named_models: false,
            pools: Vec::new(),
            market: Vec::new(),
        }
    }

    fn add_pools(&mut self, scenario: &'a Scenario) -> Result<()> {
        let context = self.traffic.longest_possible();
        let mut throughputs = HashMap::new();
        for (name, offer) in &scenario.pools {
            let mut models = Vec::new();
            for model in &self.models {
                let profile_name = match model.spec.profile_in(name) {
                    Some(own) => own,
                    None => scenario.profile_name(name)?,
                };
                let profile = &scenario.profiles[profile_name];
                let throughput = *throughputs
                    .entry(profile_name)
                    .or_insert_with(|| engine::throughput(&self.traffic, profile, self.seed));
                let needs = match model.spec.weights.zip(offer.memory) {
                    Some((weights, memory)) => shared_needs(profile, weights, memory, context),
                    None => Some(fixed_needs(profile, 1)),
                };
                let needs = needs.filter(|_| model.spec.pools.as_ref().is_none_or(|own| own.contains(name)));
                models.push(needs.map(|needs| Fit { profile, throughput, needs: needs.into() }));
            }
            let throughput = self.mixed_throughput(&models);
            self.pools.push(Pool { name, offer: offer.clone(), throughput, models });
        }
        Ok(())
    }

    /// Infinite for a pool that holds no model with any traffic.
    fn mixed_throughput(&self, fits: &[Option<Fit<'_>>]) -> f64 {
        if let [Some(only)] = fits {
            return only.throughput;
        }
        let mut requests = 0.0;
        let mut seconds = 0.0;
        for (model, fit) in self.models.iter().zip(fits) {
            if let Some(fit) = fit {
                requests += model.spec.share;
                seconds += model.spec.share / fit.throughput;
            }
        }
        if requests > 0.0 { requests / seconds } else { f64::INFINITY }
    }

    fn check_room(&self, model: usize) -> Result<()> {
        let holding = || self.pools.iter().filter(|pool| pool.models[model].is_some());
        ensure!(holding().count() > 0, "its `weights` leave no room for a KV cache in any pool's `memory`");
        let machines: usize = holding().map(Pool::most).sum();
        ensure!(machines > 0, "the pools that it fits have no machines; a reserved pool has only its `min_machines`");
        let least = self.models[model].spec.min_replicas;
        ensure!(
            least <= machines,
            "`min_replicas` is {least}, but the pools that it fits have {machines} machines, and each holds one replica"
        );
        Ok(())
    }

    /// With more places than the traffic could use.
    fn made_up_market(&self) -> Vec<Change> {
        let spot = || self.pools.iter().filter(|pool| pool.offer.tier == Tier::Spot);
        let Some(first) = spot().next() else { return Vec::new() };
        // Each model may need machines of its own, however little traffic it has.
        let replicas = |model: &Model<'_>| model.spec.min_replicas.max(usize::from(model.spec.share > 0.0));
        let least_replicas: usize = self.models.iter().map(replicas).sum();
        let peak = self.peak_rate();
        let useful = |pool: &Pool<'_>| (peak / pool.throughput * 3.0) as usize + 3 + least_replicas;
        let places = spot().map(|pool| useful(pool).min(pool.offer.max_machines)).sum();
        spot::made_up(places, first.offer.mean_lifetime, self.duration, self.seed)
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

    /// With no `memory`, each model takes a nominal byte and there is room for all.
    pub(super) fn capacity(&self) -> MachineCapacity {
        let memory_bytes = self.offer.memory.unwrap_or(self.models.len() as u64);
        MachineCapacity {
            devices: 1,
            device: DeviceSize { memory_bytes, is_gpu: false },
            capabilities: Capabilities::all(),
            models: self.models.iter().map(|fit| fit.as_ref().map(|fit| Arc::clone(&fit.needs))).collect(),
        }
    }
}

fn fixed_needs(profile: &Profile, bytes: u64) -> MemoryNeeds {
    MemoryNeeds {
        kv_layout: profile.kv_layout,
        ..MemoryNeeds::fixed(bytes, profile.kv_tokens(), profile.batch_sequences)
    }
}

/// A profile is of a model that has the machine to itself, so its `kv_tokens` take all the memory that the weights
/// leave. `None` if the model does not fit.
fn shared_needs(profile: &Profile, weights: u64, memory: u64, context: usize) -> Option<MemoryNeeds> {
    let spare_bytes = memory.checked_sub(weights)?;
    let alone = fixed_needs(profile, weights);
    if profile.kv_tokens.is_none() {
        return Some(alone);
    }
    let pages = alone.least_batch.most_pages;
    let kv_page_bytes = spare_bytes / pages as u64;
    let context_pages = context.div_ceil(PAGE_TOKENS).min(pages);
    let least_pages = LEAST_KV_TOKENS.div_ceil(PAGE_TOKENS).min(context_pages);
    (kv_page_bytes > 0).then_some(MemoryNeeds { kv_page_bytes, least_pages, context_pages, ..alone })
}
