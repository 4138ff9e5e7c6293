//! Changing the models and the pools of a fleet that is running.
//!
//! Each version of a model is a model of its own here. A pool keeps its place for ever: one that is no
//! longer wanted has `max_machines = 0`.

use aloft_types::{HourlyRate, Pool, Tier};
use jiff::Timestamp;

use super::machine::{MachineCapacity, Phase};
use super::supply::{PoolState, Record};
use super::{Fleet, Model, Service};

impl Fleet {
    /// `model` is a place that has been vacated, or the one after the last. It fits nowhere until the
    /// pools and the machines are given new shapes.
    pub fn add_model(&mut self, now: Timestamp, model: usize, service: Service) {
        let count = self.models.len().max(model + 1);
        self.models.resize_with(count, || Model::new(service.clone(), now));
        self.models[model] = Model::new(service, now);
        self.chores.retain(|chore| chore.model != model);
        for supply in &mut self.pools {
            supply.shape.rooms.resize(count, None);
            supply.models.resize(count, Record::default());
            supply.models[model] = Record::default();
        }
        for machine in self.machines.values_mut() {
            machine.shape.rooms.resize(count, None);
            machine.refusals.remove(&model);
        }
    }

    pub fn set_service(&mut self, model: usize, service: Service) {
        self.models[model].service = service;
    }

    /// No machine holds it, and no job is for it.
    pub fn is_unused(&self, model: usize) -> bool {
        self.machines().all(|machine| !machine.replicas.contains_key(&model))
            && self.jobs.values().all(|job| job.ask.model != model)
    }

    /// The pools that there were, in the same order, and then any new ones.
    pub fn set_pools(&mut self, pools: Vec<(Pool, MachineCapacity)>, max_rate: Option<HourlyRate>) {
        for (index, (settings, mut shape)) in pools.into_iter().enumerate() {
            // Only a machine that has joined can tell.
            shape.devices = self.pools.get(index).map_or(shape.devices, |supply| supply.shape.devices);
            let unjoined =
                self.machines.values_mut().filter(|machine| machine.contract.pool == index && !machine.is_connected());
            unjoined.for_each(|machine| machine.shape = shape.clone());
            match self.pools.get_mut(index) {
                Some(supply) => (supply.settings, supply.shape) = (settings, shape),
                None => self.pools.push(PoolState::new(settings, shape)),
            }
        }
        self.max_rate = max_rate;
        self.update_seats();
    }

    /// A model's batch depends on the device, which may not be known until a machine joins.
    pub(super) fn update_seats(&mut self) {
        let pools = || self.pools.iter().filter(|supply| supply.settings.max_machines > 0);
        for (index, model) in self.models.iter_mut().enumerate() {
            let rooms = pools().filter_map(|supply| *supply.shape.rooms.get(index)?);
            model.service.seats = rooms.map(|room| room.seats).max().unwrap_or(model.service.seats);
        }
    }

    /// The machine's memory has been divided anew. Replicas that no longer fit are drained.
    pub fn reshape(&mut self, now: Timestamp, id: &str, shape: MachineCapacity) {
        let machine = self.edit(id);
        (machine.shape, machine.told) = (shape, None);
        let (mut free, mut misfits) = (machine.shape.memory_bytes, Vec::new());
        for (&model, _) in machine.replicas.iter().filter(|(_, replica)| replica.phase != Phase::Closing) {
            match machine.shape.rooms[model].and_then(|room| free.checked_sub(room.bytes)) {
                Some(left) => free = left,
                None => misfits.push(model),
            }
        }
        misfits.into_iter().for_each(|model| self.close(now, id, model, "it no longer fits".into()));
    }

    /// The registry has a new price for a machine that aloft does not rent, or a provider for one that it does.
    pub fn reprice(&mut self, id: &str, tier: Tier, rate: Option<HourlyRate>) {
        let contract = &mut self.edit(id).contract;
        (contract.tier, contract.rate) = (tier, rate);
    }
}
