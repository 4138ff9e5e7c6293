//! What the controller knows, and what it asks for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aloft_types::memory::MemoryShare;
use aloft_types::model::Speed;
use aloft_types::{BatchLimits, HourlyRate, NanoUsd, OffPeak, Pool};
use jiff::Timestamp;

use super::demand::Demand;
use super::machine::{Machine, MachineCapacity};
use super::pool::PoolState;
use super::service::Service;
use crate::routing_table::MachineId;
use crate::throughput::{Batching, StepTime};

/// What is left of one batch, for one model.
#[derive(Debug, Clone)]
pub struct BatchBacklog {
    pub model: usize,
    pub workload: Arc<str>,
    pub lines: usize,
    /// Estimates, for all those lines together.
    pub input_tokens: f64,
    pub output_tokens: f64,
    /// Until a machine has measured the model.
    pub guess: Speed,
    pub known_at: Timestamp,
    pub due: Timestamp,
    /// Its whole completion window.
    pub window: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Launch(MachineId),
    /// Shut its worker down, and end it if it is rented. It counts until [`Controller::gone`].
    End(MachineId),
    /// The models that the machine is to have from now on, each with its share of a device's memory.
    SetReplicas(MachineId, Vec<(usize, MemoryShare)>),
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

pub struct Controller {
    pub(super) pools: Vec<PoolState>,
    pub(super) models: Vec<Model>,
    pub(super) max_rate: Option<HourlyRate>,
    pub(super) machines: BTreeMap<MachineId, Machine>,
    /// Earliest deadline first.
    pub(super) backlogs: Vec<BatchBacklog>,
    pub(super) off_peak: Option<OffPeak>,
    /// Numbers machines, replicas and models.
    serial: u64,
    pub(super) observed_at: Timestamp,
    /// Of the latest routing table, and of the one that the router last reported on.
    pub(super) table_version: u64,
    pub(super) acknowledged_version: u64,
    pub(super) is_table_stale: bool,
    pub(super) actions: Vec<Action>,
}

pub(super) struct Model {
    pub service: Service,
    pub serial: u64,
    /// The largest that any pool has room for.
    pub max_batch_sequences: usize,
    pub demand: Demand,
    /// How many replicas the latest plan gave it.
    pub planned: usize,
    /// Why no machine could be launched for it.
    pub scale_blocked: Option<String>,
    pub scale_blocked_at: Timestamp,
    /// Why it last failed to load, until it next loads.
    pub failure: Option<String>,
}

impl Model {
    pub fn new(service: Service, serial: u64, now: Timestamp) -> Self {
        Self {
            service,
            serial,
            max_batch_sequences: BatchLimits::default().sequences,
            demand: Demand::new(now),
            planned: 0,
            scale_blocked: None,
            scale_blocked_at: Timestamp::MIN,
            failure: None,
        }
    }

    pub fn batching(&self) -> Batching {
        Batching { slo: self.service.slo, max_sequences: self.max_batch_sequences }
    }

    /// Whether it is kept loaded with no demand.
    pub fn is_pinned(&self) -> bool {
        self.service.replication.min > 0
    }
}

impl Controller {
    /// Each pool comes with what its machines are expected to hold. Machines' ids count up from `seed`.
    pub fn new(
        pools: Vec<(Pool, MachineCapacity)>,
        services: Vec<Service>,
        max_rate: Option<HourlyRate>,
        seed: u32,
        now: Timestamp,
    ) -> Self {
        let mut controller = Self {
            pools: Vec::new(),
            models: Vec::new(),
            max_rate,
            machines: BTreeMap::new(),
            backlogs: Vec::new(),
            off_peak: None,
            serial: seed.into(),
            observed_at: now,
            table_version: 0,
            acknowledged_version: 0,
            is_table_stale: true,
            actions: Vec::new(),
        };
        for (model, service) in services.into_iter().enumerate() {
            controller.add_model(now, model, service);
        }
        controller.set_pools(now, pools, max_rate);
        controller
    }

    /// In the order in which they must be carried out, once the router has the latest table.
    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.machines.values()
    }

    pub fn machine(&self, id: &str) -> Option<&Machine> {
        self.machines.get(id)
    }

    /// Why a pool is not being launched in just now.
    pub fn pause(&self, now: Timestamp, pool: usize) -> Option<&str> {
        self.pools[pool].backoff.reason(now)
    }

    /// What every machine together costs an hour, those that are booting or ending included.
    pub(super) fn hourly_cost(&self) -> NanoUsd {
        NanoUsd(self.machines().filter_map(|machine| machine.contract.rate).map(|rate| rate.0.0).sum())
    }

    /// The machines that take new requests for a model.
    pub(super) fn serving(&self, model: usize) -> impl Iterator<Item = &Machine> {
        self.machines().filter(move |machine| machine.serves(model))
    }

    /// For each model, the replicas that count towards `max_replicas`. One that is being replaced does not.
    pub(super) fn count_replicas(&self) -> Vec<usize> {
        let mut counts = vec![0; self.models.len()];
        for machine in self.machines().filter(|machine| machine.is_working() && machine.retiring.is_none()) {
            for model in machine.staying_models() {
                counts[model] += 1;
            }
        }
        counts
    }

    pub(super) fn in_pool(&self, pool: usize) -> impl Iterator<Item = &Machine> {
        self.machines().filter(move |machine| machine.contract.pool == pool)
    }

    pub(super) fn ids(&self, wanted: impl Fn(&Machine) -> bool) -> Vec<MachineId> {
        self.machines().filter(|machine| wanted(machine)).map(|machine| Arc::clone(&machine.contract.id)).collect()
    }

    pub(super) fn edit(&mut self, id: &str) -> &mut Machine {
        self.is_table_stale = true;
        self.machines.get_mut(id).expect("the id is of a machine in the fleet")
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(super) fn best_speed(&self, model: usize) -> Option<Speed> {
        self.pools.iter().filter_map(|pool| pool.models[model].speed).min_by_key(|speed| speed.per_input_token)
    }

    /// A machine's own speed for a model once that is trained, or else its pool's, or else the best of any pool.
    pub(super) fn speed_on(&self, machine: &Machine, model: usize) -> Option<Speed> {
        let own = machine.serves(model).then(|| machine.replicas[&model].step_time);
        let record = &self.pools[machine.contract.pool].models[model];
        let own = own.filter(|own| own.is_trained()).map(StepTime::speed);
        own.or(record.speed).or_else(|| self.best_speed(model))
    }

    pub(super) fn decide(&mut self, at: Timestamp, action: &'static str, subject: &str, reason: String) {
        self.actions.push(Action::Record(Decision { at, action, subject: subject.into(), reason, notable: false }));
    }

    pub(super) fn notify(&mut self, at: Timestamp, action: &'static str, subject: &str, reason: String) {
        self.actions.push(Action::Record(Decision { at, action, subject: subject.into(), reason, notable: true }));
    }
}
