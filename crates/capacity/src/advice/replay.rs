//! One replay: the ledger's traffic, on the deployment that a registry describes.

use std::collections::{BTreeMap, HashMap, HashSet};

use aloft_registry::{Model, Price, Registry};
use aloft_types::{Pool, Priority, Provider, Tier, TokenPrices, WhenIdle};
use anyhow::{Context, Result};

use super::change::Deployment;
use super::history::{History, PastRequest};
use super::speeds;
use crate::fallback::Fallback;
use crate::models::{ModelSpec, ProfileChoice};
use crate::objective::Objective;
use crate::profile::Profile;
use crate::scenario::{Offer, Scenario};
use crate::simulate::{Run, Setting, under_aloft};
use crate::traffic::RequestSpec;

/// A model's speed in one pool is its own once the pool has answered this many of its requests.
const LEAST_REQUESTS: usize = 20;
/// A long replay decides less often than a gateway does, which can only do the policy harm.
const TICKS: f64 = 20_000.0;
/// The part of a lone sequence's step that goes on reading the weights.
const WEIGHTS_SHARE: f64 = 0.8;
const LOADED_BYTES_PER_SECOND: f64 = 1e9;
const UNKNOWN_MEMORY: u64 = 1 << 50;

pub struct Replay<'a> {
    pub history: &'a History,
    /// By model and pool. With no pool, it is of all the model's requests.
    profiles: HashMap<(String, Option<String>), Profile>,
    /// How many machines each model could have before any change.
    room: HashMap<String, usize>,
}

#[derive(Clone, Default)]
pub struct Outcome {
    pub bill: f64,
    /// The part of it that is not for tokens.
    pub machines_bill: f64,
    /// Only for the models that had requests.
    pub models: BTreeMap<String, Service>,
    pub mean_machines: BTreeMap<String, f64>,
    pub peak_machines: usize,
    /// The machine time that live requests left, and the time that background work needs.
    pub spare_seconds: f64,
    pub background_seconds: f64,
}

#[derive(Clone, Copy, Default)]
pub struct Service {
    pub requests: f64,
    pub missed: f64,
    pub failed: f64,
}

impl<'a> Replay<'a> {
    pub fn new(history: &'a History, deployment: &Deployment) -> Self {
        let registry = &deployment.registry;
        let mut groups = HashMap::<_, Vec<&PastRequest>>::new();
        let mut bases = HashMap::new();
        for request in history.requests.iter().filter(|request| request.machine_seconds() > 0.0) {
            let model = *bases.entry(&request.answered_by).or_insert_with(|| base_of(registry, &request.answered_by));
            groups.entry((model, Some(&*request.pool))).or_default().push(request);
            groups.entry((model, None)).or_default().push(request);
        }
        groups.retain(|(_, pool), requests| pool.is_none() || requests.len() >= LEAST_REQUESTS);
        let fitted = |((model, pool), requests): ((&str, Option<&str>), Vec<&PastRequest>)| {
            Some(((model.to_owned(), pool.map(String::from)), speeds::profile(requests.into_iter())?))
        };
        let mut replay =
            Self { history, profiles: groups.into_iter().filter_map(fitted).collect(), room: HashMap::new() };
        for model in &registry.models {
            let pools = registry.pools.iter().filter(|pool| model.may_run_on(pool));
            let machines = pools.map(|pool| replay.offer(deployment, pool).max_machines).sum();
            replay.room.insert(model.name.clone(), machines);
        }
        replay
    }

    /// Whether it is a hosted model, or an adapter of one, that has a machine to run on. No other is simulated.
    pub fn can_run(&self, registry: &Registry, name: &str) -> bool {
        self.room.get(base_of(registry, name)).is_some_and(|&machines| machines > 0)
    }

    pub fn knows_speed_of(&self, model: &str) -> bool {
        self.profiles.contains_key(&(model.to_owned(), None))
    }

    /// The machines that a pool runs whatever the demand.
    pub fn kept_machines(&self, deployment: &Deployment, pool: &Pool) -> usize {
        let running = self.history.pool(&pool.name).machines.min(pool.max_machines);
        match pool.provider {
            Provider::Embedded => 1,
            Provider::Manual => deployment.effects.machines.get(&pool.name).copied().unwrap_or(running),
            _ if pool.when_idle == WhenIdle::Notify => pool.min_machines.max(running),
            _ => pool.min_machines,
        }
    }

    /// An EC2 pool's rate is only a ceiling, so what it was billed comes first.
    pub fn hourly_usd(&self, pool: &Pool) -> f64 {
        let (past, given) = (self.history.pool(&pool.name), pool.rate.map(|rate| rate.usd()));
        let billed = (past.billed_usd > 0.0 && past.machine_seconds > 0.0)
            .then(|| past.billed_usd * 3_600.0 / past.machine_seconds);
        if matches!(pool.provider, Provider::Ec2(_)) { billed.or(given) } else { given.or(billed) }.unwrap_or(0.0)
    }

    pub fn run(&self, deployment: &Deployment) -> Result<Outcome> {
        let (registry, history) = (&deployment.registry, self.history);
        let mut scenario = Scenario { duration: Some(history.seconds), ..Scenario::default() };
        scenario.pools.extend(registry.pools.iter().map(|pool| (pool.name.clone(), self.offer(deployment, pool))));
        for model in registry.models.iter().filter(|model| self.can_run(registry, &model.name)) {
            let spec = self.model_spec(deployment, model, &mut scenario.profiles);
            scenario.models.insert(model.name.clone(), spec);
        }
        let mut outcome = Outcome { background_seconds: history.other_seconds, ..Outcome::default() };
        scenario.traffic.replay = Some(self.deal(deployment, &mut scenario.models, &mut outcome)?.into());
        if scenario.models.is_empty() {
            let hourly_usd: f64 = scenario.pools.values().map(|offer| offer.min_machines as f64 * offer.price()).sum();
            outcome.machines_bill = hourly_usd * history.seconds / 3_600.0;
            outcome.bill += outcome.machines_bill;
            return Ok(outcome);
        }
        let setting = Setting { starts_at: history.start, ticks: TICKS, ..Setting::new(&scenario, None)? };
        outcome.add(&under_aloft(&setting), history.seconds);
        Ok(outcome)
    }

    /// The requests that the fleet must serve live. The rest are added to `outcome`.
    fn deal(
        &self,
        deployment: &Deployment,
        models: &mut BTreeMap<String, ModelSpec>,
        outcome: &mut Outcome,
    ) -> Result<Vec<RequestSpec>> {
        let registry = &deployment.registry;
        let background = registry.workloads.iter().filter(|workload| workload.priority == Priority::Background);
        let background: HashSet<&str> = background.map(|workload| &*workload.name).collect();
        let mut targets = HashMap::new();
        let mut live = Vec::new();
        for request in &self.history.requests {
            let (index, prices) = *targets.entry(&*request.model).or_insert_with(|| {
                let name = answering(registry, &request.model);
                (models.keys().position(|own| own == base_of(registry, name)), token_prices(registry, name))
            });
            let PastRequest { due, input_tokens, cached_tokens, output_tokens, .. } = *request;
            match (index, prices) {
                (Some(_), _) if background.contains(&*request.workload) => {
                    outcome.background_seconds += request.machine_seconds()
                }
                (Some(_), _) => live.push(RequestSpec {
                    due,
                    input_tokens: request.prefill_tokens(),
                    output_tokens,
                    prefix: None,
                    model: index,
                }),
                (None, Some(prices)) => outcome.bill += prices.cost(input_tokens, cached_tokens, output_tokens).usd(),
                (None, None) => {}
            }
        }
        let mut specs = Vec::from_iter(models.values_mut());
        for request in &live {
            specs[request.model.context("every live request has a model")?].share += 1.0;
        }
        Ok(live)
    }

    fn offer(&self, deployment: &Deployment, pool: &Pool) -> Offer {
        let (past, usual, kept) =
            (self.history.pool(&pool.name), Offer::default(), self.kept_machines(deployment, pool));
        let is_elastic = pool.provider.rents() && pool.max_machines > kept;
        Offer {
            tier: match pool.tier {
                Tier::Spot if pool.provider.rents() => Tier::Spot,
                _ if is_elastic => Tier::OnDemand,
                _ => Tier::Reserved,
            },
            hourly_usd: self.hourly_usd(pool),
            min_machines: kept,
            max_machines: if is_elastic { pool.max_machines } else { kept },
            schedule: pool.schedule.clone(),
            memory: (!self.history.weights.is_empty())
                .then(|| past.memory.or(pool.hardware.memory_bytes).unwrap_or(UNKNOWN_MEMORY)),
            boot: past.boot.unwrap_or(usual.boot),
            idle_timeout: pool.idle_timeout.as_secs_f64(),
            mean_lifetime: past.mean_lifetime.unwrap_or(usual.mean_lifetime),
            ..usual
        }
    }

    fn model_spec(
        &self,
        deployment: &Deployment,
        model: &Model,
        profiles: &mut BTreeMap<String, Profile>,
    ) -> ModelSpec {
        let size = deployment.effects.weights.get(&model.name).copied().unwrap_or(1.0);
        let (mut names, mut slowest_step) = (BTreeMap::new(), 0.0_f64);
        for pool in &deployment.registry.pools {
            let known = |pool: Option<String>| self.profiles.get(&(model.name.clone(), pool)).cloned();
            // A model with no requests only has to be loaded.
            let unused = || speeds::profile([&PastRequest::default()].into_iter());
            let mut profile = known(Some(pool.name.clone()))
                .or_else(|| known(None))
                .or_else(unused)
                .expect("one request makes a profile");
            let spared_ms = profile.step_ms[0].1 * WEIGHTS_SHARE * (1.0 - size);
            let lone_ms = profile.step_ms[0].1 - spared_ms;
            for (sequences, ms) in &mut profile.step_ms {
                *ms = (*ms - spared_ms).min(lone_ms * *sequences as f64);
            }
            profile.paced_step_ms = Some(model.slo.per_token.as_secs_f64() * 1e3);
            slowest_step = slowest_step.max(profile.decode_seconds(1, 0.0));
            let name = format!("{:?}", (&model.name, &pool.name));
            names.insert(pool.name.clone(), name.clone());
            profiles.insert(name, profile);
        }
        let weights = self.history.weights.get(&model.name).map(|&bytes| (bytes as f64 * size) as u64);
        // An SLO that even a lone request misses could not tell a good fleet from a bad one.
        let per_token = model.slo.per_token.as_secs_f64().max(slowest_step * 2.0);
        ModelSpec {
            share: 0.0,
            weights,
            load_time: weights.map_or(0.0, |bytes| bytes as f64 / LOADED_BYTES_PER_SECOND),
            profile: Some(ProfileChoice::ByPool(names)),
            min_replicas: model.replication.min.min(self.room[&model.name]),
            max_replicas: Some(model.replication.max),
            idle_timeout: Some(model.replication.idle_timeout.as_secs_f64()),
            max_queue: model.max_queue,
            queue_timeout: (model.queue_timeout == model.overflow_timeout).then_some(model.queue_timeout.as_secs_f64()),
            schedule: model.schedule.clone(),
            pools: model.pools.clone(),
            fallback: model.fallback_prices.map(Fallback::at),
            objective: Some(Objective {
                first_token: model.slo.first_token.as_secs_f64(),
                per_token: Some(per_token),
                ..Objective::default()
            }),
        }
    }
}

impl Outcome {
    pub fn slo_attainment(&self) -> f64 {
        let (requests, missed) =
            self.models.values().fold((0.0, 0.0), |sum, own| (sum.0 + own.requests, sum.1 + own.missed));
        if requests == 0.0 { 1.0 } else { 1.0 - missed / requests }
    }

    fn add(&mut self, run: &Run, seconds: f64) {
        self.bill += run.billed_usd;
        self.machines_bill = run.pools.values().map(|bill| bill.billed_usd).sum();
        self.peak_machines = run.peak_machines;
        for (name, bill) in &run.pools {
            let used_share = if bill.billed_usd > 0.0 { bill.used_usd / bill.billed_usd } else { 0.0 };
            self.spare_seconds += bill.machine_hours * 3_600.0 * (1.0 - used_share);
            self.mean_machines.insert(name.clone(), bill.machine_hours * 3_600.0 / seconds);
        }
        for (name, traffic) in run.models.iter().filter_map(|(name, model)| Some((name, model.traffic.as_ref()?))) {
            let [requests, missed, failed] =
                [traffic.requests, traffic.requests - traffic.within_slo, traffic.failed].map(|count| count as f64);
            self.models.insert(name.clone(), Service { requests, missed, failed });
        }
    }
}

/// The model or upstream that answers for a name now. It may have become an alias, or a split, whose largest arm is taken.
pub fn answering<'a>(registry: &'a Registry, name: &'a str) -> &'a str {
    let hosted = registry.models.iter().chain(registry.adapters.iter().map(|adapter| &adapter.settings));
    let mut named = hosted
        .map(|own| (&own.name, &own.aliases))
        .chain(registry.upstreams.iter().map(|own| (&own.name, &own.aliases)));
    let split =
        registry.splits.iter().find(|split| split.name == name || split.aliases.iter().any(|alias| alias == name));
    let arm = split.and_then(|split| split.shares.iter().max_by_key(|(_, weight)| *weight)).map(|(arm, _)| arm);
    arm.or_else(|| named.find(|(_, aliases)| aliases.iter().any(|alias| alias == name)).map(|(own, _)| own))
        .map_or(name, String::as_str)
}

/// The model whose replicas answer for `name`.
pub fn base_of<'a>(registry: &'a Registry, name: &'a str) -> &'a str {
    let name = answering(registry, name);
    registry.adapters.iter().find(|adapter| adapter.settings.name == name).map_or(name, |adapter| &adapter.base)
}

pub fn token_prices(registry: &Registry, name: &str) -> Option<TokenPrices> {
    match registry.upstreams.iter().find(|upstream| upstream.name == name)?.price? {
        Price::Tokens(prices) => Some(prices),
        Price::Hourly(_) => None,
    }
}
