//! Loading and unloading models.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aloft_types::model::Speed;
use aloft_types::{EngineCapacity, Span};
use jiff::Timestamp;

use super::lifecycle::DRAIN_GRACE;
use super::machine::{Machine, Phase, Replica, State};
use super::plan::Plan;
use super::sharing::{EVICTION_GRACE, REGROW_DELAY};
use super::state::Controller;
use crate::backoff::Backoff;
use crate::routing_table::{MachineId, ReplicaId};
use crate::throughput::StepTime;
use crate::time::since;

/// A replica is replaced once it has been ejected this many times with no success in between.
const MAX_EJECTIONS: u32 = 3;

impl Controller {
    pub fn loaded(&mut self, now: Timestamp, id: &str, model: usize, speed: Speed) {
        let best = self.best_speed(model);
        let Some(machine) = self.machines.get_mut(id) else { return };
        let Some(replica) = machine.replicas.get_mut(&model).filter(|replica| replica.phase == Phase::Loading) else {
            return;
        };
        let record = &mut self.pools[machine.contract.pool].models[model];
        (replica.phase, replica.since, replica.needed_at) = (Phase::Open, now, now);
        replica.step_time = StepTime::at_load(speed, record.speed, best);
        if record.speed.is_none() {
            (record.speed, record.untrained) = (Some(replica.step_time.speed()), Some(speed));
        }
        record.backoff = Backoff::default();
        machine.load_failures.remove(&model);
        self.models[model].failure = None;
        self.models[model].demand.late_since = None;
        self.is_table_stale = true;
    }

    /// A managed engine has said what it can hold. That takes the place of the estimate.
    pub fn engine_reported(&mut self, id: &str, model: usize, capacity: EngineCapacity) {
        let Some(machine) = self.machines.get_mut(id) else { return };
        let Some(replica) = machine.replicas.get_mut(&model) else { return };
        replica.reported = Some(capacity);
        self.pools[machine.contract.pool].models[model].reported = Some(capacity);
        self.update_batch_sizes();
        self.is_table_stale = true;
    }

    pub fn load_failed(&mut self, now: Timestamp, id: &str, model: usize, problem: &str) {
        let Some(machine) = self.machines.get_mut(id).filter(|machine| machine.replicas.contains_key(&model)) else {
            return;
        };
        let reason = format!("`{}` failed to load: {problem}", self.models[model].service.name);
        machine.load_failures.entry(model).or_default().fail(now, Backoff::LOAD, &reason);
        self.pools[machine.contract.pool].models[model].backoff.fail(now, Backoff::LOAD, &reason);
        self.remove_replica(id, model, now);
        match self.models[model].failure.replace(reason.clone()) {
            None => self.notify(now, "failed", id, reason),
            Some(_) => self.decide(now, "failed", id, reason),
        }
    }

    /// A worker has dropped a model unasked, and is loading it again.
    pub fn unloaded(&mut self, now: Timestamp, id: &str, model: usize, problem: &str) {
        let serial = self.next_serial();
        let Some(replica) = self.machines.get_mut(id).and_then(|machine| machine.replicas.get_mut(&model)) else {
            return;
        };
        if replica.phase == Phase::Open {
            *replica = Replica::loading(ReplicaId(serial), replica.share, now);
            self.is_table_stale = true;
        }
        let reason = format!("`{}` is being loaded again, because {problem}", self.models[model].service.name);
        self.notify(now, "failed", id, reason);
    }

    /// Gives up on replicas that keep failing their probes. A rented machine is drained, so that the plan launches
    /// another. On any other machine the model is loaded afresh.
    pub(super) fn replace_failing(&mut self, now: Timestamp) {
        let mut failing = Vec::new();
        for (id, machine) in &self.machines {
            let worn = machine.replicas.iter().filter(|(_, replica)| replica.load.ejections >= MAX_EJECTIONS);
            failing.extend(worn.map(|(&model, _)| (Arc::clone(id), model)));
        }
        for (id, model) in failing {
            let machine = &self.machines[&id];
            if !machine.serves(model) {
                continue;
            }
            let (name, is_rented) =
                (&self.models[model].service.name, self.pools[machine.contract.pool].settings.provider.rents());
            let reason = format!("`{name}` has been ejected {MAX_EJECTIONS} times in a row, so it is being replaced");
            self.notify(now, "failed", &id, reason);
            if is_rented {
                self.start_draining(now, &id, "its steps keep failing".into());
            } else {
                self.close(now, &id, model, "its steps keep failing".into(), DRAIN_GRACE);
            }
        }
    }

    pub(super) fn place(&mut self, now: Timestamp, plan: &Plan) {
        for (model, &planned) in self.models.iter_mut().zip(&plan.replicas) {
            model.planned = planned;
        }
        self.evict(now, plan);
        let unloading = self.unload_closed(now);
        let mut counts = self.count_replicas();
        for (id, planned) in &plan.machines {
            for &model in planned.models.iter().filter(|&&model| !unloading.contains(&(Arc::clone(id), model))) {
                self.load(now, id, model, &mut counts);
            }
        }

        // A machine that is paid for anyway should be ready for the next burst.
        let pinned: Vec<usize> = (0..self.models.len()).filter(|&model| self.models[model].is_pinned()).collect();
        let mut wanted = Vec::new();
        for (id, machine) in &self.machines {
            let mut planned = plan.machines.get(id).into_iter().flat_map(|planned| &planned.models);
            if machine.is_working()
                && machine.retiring.is_none()
                && planned.all(|model| machine.replicas.contains_key(model))
            {
                let claimed = self.claimed(machine);
                let may_fit = |&&model: &&usize| {
                    counts[model] < self.models[model].service.replication.max
                        && !machine.replicas.contains_key(&model)
                        && machine.holds(claimed.plus(self.claim(machine, model)))
                };
                wanted.extend(pinned.iter().filter(may_fit).map(|&model| (Arc::clone(id), model)));
            }
        }
        for (id, model) in wanted.into_iter().filter(|replica| !unloading.contains(replica)) {
            self.load(now, &id, model, &mut counts);
        }
    }

    /// Marks which replicas the demand needs, and closes those on demand that it has long done without.
    pub(super) fn release_replicas(&mut self, now: Timestamp, needed: &Plan, coming: &Plan) {
        let mut idle = Vec::new();
        for (id, machine) in &mut self.machines {
            for (&model, replica) in machine.replicas.iter_mut().filter(|(_, replica)| replica.phase == Phase::Open) {
                replica.spare = !needed.wants(id, model) && !coming.wants(id, model);
                if !replica.spare {
                    replica.needed_at = now;
                }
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
            self.close(now, &id, model, reason, DRAIN_GRACE);
        }
    }

    /// Finds the machines whose first models are all in.
    pub(super) fn finish_loading(&mut self, now: Timestamp) {
        let has_loaded = |machine: &Machine| {
            matches!(machine.state, State::Loading { .. })
                && machine.replicas.values().all(|replica| replica.phase != Phase::Loading)
        };
        for id in self.ids(has_loaded) {
            let machine = &self.machines[&id];
            let (pool, boot) = (machine.contract.pool, since(machine.contract.started_at, now));
            if machine.on_trial && (0..self.models.len()).all(|model| !machine.can_load(now, model)) {
                self.end(now, &id, "it can load none of the models".into());
                continue;
            }
            let machine = self.edit(&id);
            (machine.state, machine.needed_at) = (State::Ready, now);
            if std::mem::take(&mut machine.on_trial) {
                self.pools[pool].observe_boot(boot);
                self.decide(now, "ready", &id, format!("it took {} to boot", Span(boot)));
            }
        }
    }

    /// Its requests have `grace` to finish, and then migrate.
    pub(super) fn close(&mut self, now: Timestamp, id: &str, model: usize, why: String, grace: Duration) {
        self.decide(now, "unload", id, format!("`{}` goes, because {why}", self.models[model].service.name));
        if let Some(replica) = self.edit(id).replicas.get_mut(&model) {
            (replica.phase, replica.since) = (Phase::Closing, now);
            replica.unload_by = now + grace;
        }
    }

    fn evict(&mut self, now: Timestamp, plan: &Plan) {
        for (id, planned) in &plan.machines {
            for &model in &planned.evicted {
                // Another machine may have given up its copy a moment ago.
                let least = self.models[model].service.replication.min;
                if self.machines[id].serves(model) && self.serving(model).nth(least).is_some() {
                    let grace =
                        if self.has_long_sequence(&self.machines[id], model) { EVICTION_GRACE } else { DRAIN_GRACE };
                    self.close(now, id, model, "another model needs its memory".into(), grace);
                }
            }
        }
    }

    /// Does nothing where the model is there already, or cannot be yet. `counts` are the replicas of each model.
    fn load(&mut self, now: Timestamp, id: &str, model: usize, counts: &mut [usize]) {
        let (machine, service) = (&self.machines[id], &self.models[model].service);
        let may_load = machine.is_working()
            && !machine.replicas.contains_key(&model)
            && counts[model] < service.replication.max
            && machine.can_load(now, model)
            && machine.holds(self.claimed(machine).plus(self.claim(machine, model)));
        let Some(share) = machine.capacity.needs(model).filter(|_| may_load).map(|needs| needs.least_share(0)) else {
            return;
        };
        let has_requests =
            self.models[model].demand.load.requests > 0 || self.backlogs.iter().any(|backlog| backlog.model == model);
        let why = if has_requests { "has requests" } else { "is kept loaded" };
        counts[model] += usize::from(machine.retiring.is_none());
        self.decide(now, "load", id, format!("`{}` {why}", service.name));

        let replica = Replica::loading(ReplicaId(self.next_serial()), share, now);
        let machine = self.edit(id);
        machine.replicas.insert(model, replica);
        machine.has_new_replicas = true;
        machine.reshare_by(now);
    }

    /// Returns the replicas that it has removed. None of them may be loaded again in the same tick, or its worker
    /// would never hear that it had gone.
    fn unload_closed(&mut self, now: Timestamp) -> HashSet<(MachineId, usize)> {
        let is_done = |replica: &Replica| {
            replica.phase == Phase::Closing
                && (replica.is_drained(self.acknowledged_version) || now >= replica.unload_by)
        };
        let mut closed = Vec::new();
        for (id, machine) in &self.machines {
            let done = machine.replicas.iter().filter(|(_, replica)| is_done(replica));
            closed.extend(done.map(|(&model, _)| (Arc::clone(id), model)));
        }
        for (id, model) in &closed {
            self.remove_replica(id, *model, now + REGROW_DELAY);
        }
        closed.into_iter().collect()
    }

    fn remove_replica(&mut self, id: &str, model: usize, regrow_at: Timestamp) {
        let machine = self.edit(id);
        machine.replicas.remove(&model);
        machine.has_new_replicas = true;
        machine.reshare_by(regrow_at);
    }
}
