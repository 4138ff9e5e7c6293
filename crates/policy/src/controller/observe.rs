//! Taking in the router's report, and the workers' steps.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::state::Controller;
use crate::load_report::{LoadReport, StepLog};
use crate::time::since;

/// The time that a machine has left for batches is averaged over this.
const BUSY_WINDOW_SECONDS: f64 = 300.0;

impl Controller {
    /// Comes before each tick.
    pub fn observe(&mut self, now: Timestamp, mut report: LoadReport) {
        self.acknowledged_version = report.table_version;
        self.observe_replicas(now, &mut report);
        let mut loads = report.models.into_iter();
        let unready = self.machines().filter(|machine| machine.is_launching());
        let longest_wait = unready.map(|machine| since(machine.contract.started_at, now)).max().unwrap_or_default();
        for (index, model) in self.models.iter_mut().enumerate() {
            let rentable = self.pools.iter().filter(|pool| pool.settings.provider.rents() && pool.capacity.fits(index));
            // A pool that has never been needed says nothing beside one that has.
            let quickest = rentable.min_by_key(|pool| (pool.boot.is_none(), pool.boot));
            // With too short a guess, the queue that builds during a first boot would have to be cleared in seconds.
            let boot =
                quickest.map(|pool| pool.boot.unwrap_or(pool.expected_boot().max(longest_wait))).unwrap_or_default();
            model.demand.update(now, loads.next().unwrap_or_default(), boot, model.service.slo.first_token);
        }
        self.observed_at = now;
    }

    pub fn observe_steps(&mut self, machine: &str, log: &StepLog) {
        let Some(machine) = self.machines.get_mut(machine) else { return };
        machine.live_time += log.live_time;
        for step in &log.steps {
            if let Some(replica) = machine.replicas.get_mut(&step.model) {
                // Each instance reports only its part of the machine's time.
                replica.step_time.observe(1, step.tokens, step.time * machine.capacity.instances(step.model) as u32);
            }
        }
    }

    /// A machine has run this many `steps` of `tokens` each, and each took `time`. A simulation reports them so.
    pub fn observe_equal_steps(&mut self, machine: &str, model: usize, steps: u64, tokens: usize, time: Duration) {
        if let Some(replica) = self.machines.get_mut(machine).and_then(|machine| machine.replicas.get_mut(&model)) {
            replica.step_time.observe(steps, tokens, time);
        }
    }

    fn observe_replicas(&mut self, now: Timestamp, report: &mut LoadReport) {
        let decay = (-since(self.observed_at, now).as_secs_f64() / BUSY_WINDOW_SECONDS).exp();
        let mut ejected = Vec::new();
        for (id, machine) in &mut self.machines {
            let live_seconds = std::mem::take(&mut machine.live_time).as_secs_f64();
            machine.busy = machine.busy * decay + live_seconds / BUSY_WINDOW_SECONDS;
            for (&model, replica) in &mut machine.replicas {
                let load = report.replicas.remove(&replica.id).unwrap_or_default();
                if load.sequences > 0 || load.was_used {
                    machine.used_at = now;
                    self.pools[machine.contract.pool].models[model].speed = Some(replica.step_time.speed());
                }
                if let Some(problem) = load.problem.as_ref().filter(|_| replica.load.problem.is_none()) {
                    ejected.push((Arc::clone(id), format!("`{}` {problem}", self.models[model].service.name)));
                }
                replica.load = load;
            }
        }
        for (id, reason) in ejected {
            self.decide(now, "eject", &id, reason);
        }
    }
}
