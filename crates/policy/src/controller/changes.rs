//! Changing the models and the pools of a fleet that is running.
//!
//! Each version of a model is a model of its own here. A pool keeps its place for ever: one that is no
//! longer wanted has `max_machines = 0`.

use std::sync::Arc;

use aloft_types::{HourlyRate, Pool, Tier};
use jiff::Timestamp;

use super::lifecycle::DRAIN_GRACE;
use super::machine::{Claim, MachineCapacity};
use super::pool::{ModelRecord, PoolState};
use super::service::Service;
use super::state::{Controller, Model};
use crate::memory;

impl Controller {
    /// `model` is a place that has been vacated, or the one after the last. It fits nowhere until [`Self::set_pools`].
    pub fn add_model(&mut self, now: Timestamp, model: usize, service: Service) {
        let mut new = Model::new(service, self.next_serial(), now);
        if let Some(current) =
            self.models.iter().find(|old| old.service.name == new.service.name && old.service.is_current)
        {
            new.demand.inherit(&current.demand);
        }
        match self.models.get_mut(model) {
            Some(vacated) => *vacated = new,
            None => self.models.push(new),
        }
        self.backlogs.retain(|backlog| backlog.model != model);
        for pool in &mut self.pools {
            pool.models.resize(self.models.len(), ModelRecord::default());
            pool.models[model] = ModelRecord::default();
        }
        for machine in self.machines.values_mut() {
            machine.load_failures.remove(&model);
        }
        self.is_table_stale = true;
    }

    pub fn set_service(&mut self, model: usize, service: Service) {
        self.models[model].service = service;
        self.is_table_stale = true;
    }

    /// The pools that there were, in the same order, and then any new ones. A connected machine keeps its own devices,
    /// unless it is on the gateway's host, whose memory the local pools divide. Replicas that no longer fit are drained.
    pub fn set_pools(&mut self, now: Timestamp, pools: Vec<(Pool, MachineCapacity)>, max_rate: Option<HourlyRate>) {
        for (index, (settings, mut capacity)) in pools.into_iter().enumerate() {
            capacity.share_out_to_engines();
            match self.pools.get_mut(index) {
                Some(pool) => {
                    pool.launches_outdated &= pool.settings == settings;
                    (pool.settings, pool.capacity) = (settings, capacity);
                }
                None => self.pools.push(PoolState::new(settings, capacity, self.models.len())),
            }
        }
        self.max_rate = max_rate;
        self.update_batch_sizes();

        for machine in self.machines.values_mut() {
            let PoolState { settings, capacity, .. } = &self.pools[machine.contract.pool];
            if !machine.is_connected() {
                machine.capacity = capacity.clone();
                continue;
            }
            machine.capacity.models = Arc::clone(&capacity.models);
            if let Some(memory_bytes) = settings.hardware.memory_bytes.filter(|_| settings.provider.is_local()) {
                machine.capacity.device.memory_bytes = memory_bytes;
            }
            if machine.capacity.device != capacity.device {
                machine.capacity.share_out_to_engines();
            }
            machine.reshare_by(now);
        }
        self.close_what_no_longer_fits(now);
        self.is_table_stale = true;
    }

    /// The registry has a new price for a machine that aloft does not rent, or a provider for one that it does.
    pub fn reprice(&mut self, id: &str, tier: Tier, rate: Option<HourlyRate>) {
        let contract = &mut self.edit(id).contract;
        (contract.tier, contract.rate) = (tier, rate);
    }

    /// A model's batch depends on the device, which may not be known until a machine joins.
    pub(super) fn update_batch_sizes(&mut self) {
        for (index, model) in self.models.iter_mut().enumerate() {
            let sizes = self.pools.iter().filter(|pool| pool.settings.max_machines > 0).filter_map(|pool| {
                let needs = pool.capacity.models.get(index)?.as_deref()?;
                let reported = pool.models[index].reported.map(|reported| reported.batch_sequences);
                reported.or_else(|| Some(memory::alone(needs, pool.capacity.device).batch.limits.sequences))
            });
            model.max_batch_sequences = sizes.max().unwrap_or(model.max_batch_sequences);
        }
    }

    fn close_what_no_longer_fits(&mut self, now: Timestamp) {
        let mut excess = Vec::new();
        for (id, machine) in &self.machines {
            let mut claimed = Claim::default();
            for model in machine.staying_models() {
                let with_it = claimed.plus(self.claim(machine, model));
                if machine.capacity.fits(model) && machine.holds(with_it) {
                    claimed = with_it;
                } else {
                    excess.push((Arc::clone(id), model));
                }
            }
        }
        for (id, model) in excess {
            self.close(now, &id, model, "it no longer fits".into(), DRAIN_GRACE);
        }
    }
}
