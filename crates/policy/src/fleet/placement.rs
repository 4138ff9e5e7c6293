//! Loading and unloading models.

use std::sync::Arc;

use aloft_types::Span;
use aloft_types::model::Speed;
use jiff::Timestamp;

use super::lifecycle::DRAIN_GRACE;
use super::machine::{Machine, Phase, Replica, State};
use super::plan::Plan;
use super::{Action, Fleet, since, span};
use crate::backoff::Backoff;

impl Fleet {
    pub fn loaded(&mut self, now: Timestamp, id: &str, model: usize, speed: Speed) {
        let Some(machine) = self.machines.get_mut(id) else { return };
        let Some(replica) = machine.replicas.get_mut(&model).filter(|replica| replica.phase == Phase::Loading) else {
            return;
        };
        let record = &mut self.pools[machine.contract.pool].models[model];
        replica.open(now, speed, record.speed);
        (record.speed, record.backoff) = (Some(replica.speed()), Backoff::default());
        machine.refusals.remove(&model);
        (self.models[model].failure, self.models[model].demand.late_since) = (None, None);
    }

    pub fn load_failed(&mut self, now: Timestamp, id: &str, model: usize, problem: &str) {
        let Some(machine) = self.machines.get_mut(id) else { return };
        if machine.replicas.get(&model).is_none_or(|replica| replica.phase != Phase::Loading) {
            return;
        }
        machine.replicas.remove(&model);
        // The worker has dropped it from its own list.
        machine.told.iter_mut().for_each(|told| told.retain(|&held| held != model));
        let reason = format!("`{}` failed to load: {problem}", self.models[model].service.name);
        machine.refusals.entry(model).or_default().fail(now, Backoff::LOAD, &reason);
        self.pools[machine.contract.pool].models[model].backoff.fail(now, Backoff::LOAD, &reason);
        match self.models[model].failure.replace(reason.clone()) {
            None => self.notify(now, "failed", id, reason),
            Some(_) => self.decide(now, "failed", id, reason),
        }
    }

    pub(super) fn place(&mut self, now: Timestamp, plan: &Plan) {
        self.models.iter_mut().zip(&plan.replicas).for_each(|(model, &planned)| model.planned = planned);
        for (id, slot) in &plan.slots {
            for &held in &slot.evicted {
                // Another machine may have given up its copy a moment ago.
                let is_spared = self.serving(held).count() <= self.models[held].service.replication.min;
                if self.machines[id].serves(held) && !is_spared {
                    self.close(now, id, held, "another model needs its memory".into());
                }
            }
        }
        self.unload_closed(now);
        for (id, slot) in &plan.slots {
            for &model in &slot.models {
                let waiting =
                    self.models[model].demand.jobs > 0 || self.chores.iter().any(|chore| chore.model == model);
                self.load(now, id, model, if waiting { "has requests" } else { "is kept loaded" });
            }
        }
        // A machine that is paid for anyway should be ready for the next burst.
        let is_settled = |machine: &Machine| {
            let mut planned = plan.slots.get(&machine.contract.id).into_iter().flat_map(|slot| &slot.models);
            machine.is_working()
                && machine.retiring.is_none()
                && planned.all(|model| machine.replicas.contains_key(model))
        };
        for id in self.ids(is_settled) {
            for model in 0..self.models.len() {
                if self.models[model].service.replication.min > 0 {
                    self.load(now, &id, model, "is kept loaded");
                }
            }
        }
    }

    /// Marks which replicas the demand needs, and closes those on demand that it has long done without.
    pub(super) fn release_replicas(&mut self, now: Timestamp, needed: &Plan, coming: &Plan) {
        let mut idle = Vec::new();
        for (id, machine) in &mut self.machines {
            for (&model, replica) in machine.replicas.iter_mut().filter(|(_, replica)| replica.phase == Phase::Open) {
                replica.spare = !needed.wants(id, model) && !coming.wants(id, model);
                replica.needed_at = if replica.spare { replica.needed_at } else { now };
                let replication = self.models[model].service.replication;
                if replication.min == 0 && since(replica.needed_at, now) >= replication.idle_timeout {
                    idle.push((Arc::clone(id), model, replication.idle_timeout));
                }
            }
        }
        for (id, model, timeout) in idle {
            let reason = match timeout.as_secs() {
                0 => "it is no longer needed here".into(),
                _ => format!("it has not been needed here for {}", Span(timeout)),
            };
            self.close(now, &id, model, reason);
        }
    }

    /// Tells each machine what has changed, and finds those whose first models are all in.
    pub(super) fn announce_holdings(&mut self, now: Timestamp) {
        for (id, machine) in self.machines.iter_mut().filter(|(_, machine)| machine.is_connected()) {
            if machine.told.as_ref().is_none_or(|told| !told.iter().eq(machine.replicas.keys())) {
                let models = machine.told.insert(machine.replicas.keys().copied().collect());
                self.actions.push(Action::SetReplicas(Arc::clone(id), models.clone()));
            }
        }
        let has_loaded = |machine: &Machine| {
            matches!(machine.state, State::Loading { .. })
                && machine.replicas.values().all(|replica| replica.phase != Phase::Loading)
        };
        for id in self.ids(has_loaded) {
            let machine = &self.machines[&id];
            let (pool, started_at) = (machine.contract.pool, machine.contract.started_at);
            let is_useless = (0..self.models.len()).all(|model| !machine.can_load(now, model));
            if machine.on_trial && is_useless {
                self.end(now, &id, "it can load none of the models".into());
                continue;
            }
            let machine = self.edit(&id);
            (machine.state, machine.needed_at) = (State::Ready, now);
            if std::mem::take(&mut machine.on_trial) {
                self.pools[pool].observe_boot(since(started_at, now));
                self.decide(now, "ready", &id, format!("it took {} to boot", span(started_at, now)));
            }
        }
    }

    /// Does nothing where the model is there already, or cannot be yet.
    fn load(&mut self, now: Timestamp, id: &str, model: usize, why: &str) {
        let (machine, service) = (&self.machines[id], &self.models[model].service);
        if machine.is_working()
            && !machine.replicas.contains_key(&model)
            && machine.can_load(now, model)
            && machine.bytes(model) <= machine.free_bytes()
            && self.holders(model) < service.replication.max
        {
            self.decide(now, "load", id, format!("`{}` {why}", service.name));
            self.edit(id).replicas.insert(model, Replica::loading(now));
        }
    }

    pub(super) fn close(&mut self, now: Timestamp, id: &str, model: usize, why: String) {
        self.decide(now, "unload", id, format!("`{}` goes, because {why}", self.models[model].service.name));
        self.edit(id)
            .replicas
            .entry(model)
            .and_modify(|replica| (replica.phase, replica.since) = (Phase::Closing, now));
    }

    fn unload_closed(&mut self, now: Timestamp) {
        let mut closed = Vec::new();
        for (id, machine) in &self.machines {
            let is_done = |replica: &Replica| {
                replica.phase == Phase::Closing && (replica.is_empty() || since(replica.since, now) >= DRAIN_GRACE)
            };
            let done = machine.replicas.iter().filter(|(_, replica)| is_done(replica));
            closed.extend(done.map(|(&model, _)| (Arc::clone(id), model)));
        }
        for (id, model) in closed {
            self.recall(now, &id, Some(model));
            let machine = self.edit(&id);
            machine.replicas.remove(&model);
            // It may be loaded again in this very tick, and then needs the worker's answer again.
            machine.told = None;
        }
    }
}
