//! Which machines to have, which models to keep on each, and where each request goes.
//!
//! The caller reports what has happened, calls [`Fleet::tick`] a few times a second, and carries out
//! the [`Action`]s that come back. Models and pools are known by their place in a list.

mod bursts;
mod changes;
mod chores;
mod demand;
mod forecast;
mod headroom;
mod lifecycle;
mod machine;
mod market;
mod placement;
mod plan;
mod routing;
mod scaling;
mod supply;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aloft_types::model::Speed;
use aloft_types::{HourlyRate, NanoUsd, OffPeak, Pool, Replication, Slo, Span};
use jiff::Timestamp;

pub use aloft_types::{PrefixHashes, RecentPrefixes};
pub use chores::BatchBacklog;
pub use machine::{Contract, Machine, MachineCapacity, Room, State};
pub use routing::{RequestId, RouteRequest};

use demand::Demand;
use machine::Phase;
use routing::Job;
use supply::PoolState;

pub type MachineId = Arc<str>;

/// What the fleet must do for one model.
#[derive(Debug, Clone)]
pub struct Service {
    pub name: String,
    pub replication: Replication,
    pub slo: Slo,
    /// Sequences in one replica's batch. The fleet keeps it at the most that any pool has room for.
    pub seats: usize,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Launch(MachineId),
    /// Dismiss its worker, and end it if it is rented. It counts until [`Fleet::gone`].
    End(MachineId),
    /// The models that the machine is to have from now on.
    SetReplicas(MachineId, Vec<usize>),
    /// Take a job off the machine that it was started on, and route it again.
    Migrate(RequestId),
    Record(Decision),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Decision {
    pub at: Timestamp,
    /// One word, such as `launch` or `drain`.
    pub action: &'static str,
    /// A machine, a pool or a model.
    pub subject: String,
    pub reason: String,
    /// A person should hear of it.
    pub notable: bool,
}

/// How one model stands.
#[derive(Debug, Clone, PartialEq)]
pub struct Coverage {
    /// Replicas that can answer now.
    pub ready: usize,
    /// Those, and the ones that are loading or booting.
    pub expected: usize,
    /// Of the ready replicas. Each has a batch of its own.
    pub devices: usize,
    /// Sequences in each of those batches, at most.
    pub seats: usize,
    pub loading: usize,
    /// A connected machine could hold it, with nothing else loaded.
    pub fits: bool,
    /// It has failed to load, and has not loaded since.
    pub has_failed: bool,
    pub speed: Option<Speed>,
    pub running: usize,
    pub waiting: usize,
    /// What keeps it from having the replicas that it needs.
    pub obstacle: Option<String>,
}

pub struct Fleet {
    pools: Vec<PoolState>,
    models: Vec<Model>,
    max_rate: Option<HourlyRate>,
    machines: BTreeMap<MachineId, Machine>,
    jobs: BTreeMap<RequestId, Job>,
    /// Earliest deadline first.
    chores: Vec<BatchBacklog>,
    off_peak: Option<OffPeak>,
    /// Numbers jobs and machines.
    serial: u64,
    ticked_at: Timestamp,
    actions: Vec<Action>,
}

struct Model {
    service: Service,
    demand: Demand,
    /// How many replicas the latest plan gave it.
    planned: usize,
    /// Why no machine could be launched for it.
    blocked: Option<String>,
    scale_blocked_at: Timestamp,
    /// Why it last failed to load, until it next loads.
    failure: Option<String>,
}

impl Model {
    fn new(service: Service, now: Timestamp) -> Self {
        Self {
            service,
            demand: Demand::new(now),
            planned: 0,
            blocked: None,
            scale_blocked_at: Timestamp::MIN,
            failure: None,
        }
    }
}

impl Fleet {
    /// Each pool comes with what its machines are expected to hold. Machines' ids count up from `seed`.
    pub fn new(
        pools: Vec<(Pool, MachineCapacity)>,
        services: Vec<Service>,
        max_rate: Option<HourlyRate>,
        seed: u32,
        now: Timestamp,
    ) -> Self {
        Self {
            pools: pools.into_iter().map(|(pool, shape)| PoolState::new(pool, shape)).collect(),
            models: services.into_iter().map(|service| Model::new(service, now)).collect(),
            max_rate,
            machines: BTreeMap::new(),
            jobs: BTreeMap::new(),
            chores: Vec::new(),
            off_peak: None,
            serial: seed.into(),
            ticked_at: now,
            actions: Vec::new(),
        }
    }

    pub fn tick(&mut self, now: Timestamp) {
        self.measure_demand(now);
        self.enforce_deadlines(now);
        self.keep_under_max_rate(now);
        self.keep_minimums(now);
        let plan = self.grow(now);
        self.place(now, &plan);
        self.shrink(now, &plan);
        self.move_back_to_spot(now, &plan);
        self.rebalance(now);
        self.announce_holdings(now);
    }

    /// In the order in which they must be carried out.
    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.machines.values()
    }

    pub fn machine(&self, id: &str) -> Option<&Machine> {
        self.machines.get(id)
    }

    /// What every machine together costs an hour, those that are booting or ending included.
    fn hourly_cost(&self) -> NanoUsd {
        NanoUsd(self.machines().filter_map(|machine| machine.contract.rate).map(|rate| rate.0.0).sum())
    }

    /// From launch until ready, once it has been measured.
    pub fn boot_time(&self, pool: usize) -> Option<Duration> {
        self.pools[pool].boot
    }

    /// Why a pool is not being launched in just now.
    pub fn pause(&self, now: Timestamp, pool: usize) -> Option<&str> {
        self.pools[pool].backoff.reason(now)
    }

    /// `running` and `waiting` are as of the latest tick.
    pub fn coverage(&self, model: usize) -> Coverage {
        let Model { service, demand, planned, blocked, failure, .. } = &self.models[model];
        let ready = self.serving(model).count();
        let is_loading =
            |machine: &&Machine| machine.replicas.get(&model).is_some_and(|replica| replica.phase == Phase::Loading);
        Coverage {
            ready,
            expected: ready.max(*planned),
            devices: self.serving(model).map(|machine| machine.shape.devices).sum(),
            seats: service.seats,
            loading: self.machines().filter(is_loading).count(),
            fits: self.machines().any(|machine| machine.is_working() && machine.shape.rooms[model].is_some()),
            has_failed: failure.is_some(),
            speed: self.best_speed(model),
            running: demand.running,
            waiting: demand.unstarted,
            obstacle: failure.clone().or(blocked.clone()),
        }
    }

    /// The machines that take new jobs for a model.
    fn serving(&self, model: usize) -> impl Iterator<Item = &Machine> {
        self.machines().filter(move |machine| machine.serves(model))
    }

    fn in_pool(&self, pool: usize) -> impl Iterator<Item = &Machine> {
        self.machines().filter(move |machine| machine.contract.pool == pool)
    }

    fn ids(&self, wanted: impl Fn(&Machine) -> bool) -> Vec<MachineId> {
        self.machines().filter(|machine| wanted(machine)).map(|machine| Arc::clone(&machine.contract.id)).collect()
    }

    fn edit(&mut self, id: &str) -> &mut Machine {
        self.machines.get_mut(id).expect("the id is of a machine in the fleet")
    }

    fn best_speed(&self, model: usize) -> Option<Speed> {
        self.pools.iter().filter_map(|supply| supply.models[model].speed).min_by_key(|speed| speed.per_input_token)
    }

    fn decide(&mut self, at: Timestamp, action: &'static str, subject: &str, reason: String) {
        self.actions.push(Action::Record(Decision { at, action, subject: subject.into(), reason, notable: false }));
    }

    fn notify(&mut self, at: Timestamp, action: &'static str, subject: &str, reason: String) {
        self.actions.push(Action::Record(Decision { at, action, subject: subject.into(), reason, notable: true }));
    }
}

/// Zero if the clock has been set back.
pub fn since(then: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(then).try_into().unwrap_or_default()
}

fn span(then: Timestamp, now: Timestamp) -> Span {
    Span(since(then, now))
}
