//! Taking in the router's report, and the workers' steps.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::headroom::Bridge;
use super::machine::State;
use super::state::{Controller, Model};
use crate::load_report::{LoadReport, StepLog};
use crate::throughput::{StepTime, Traffic};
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
        for index in 0..self.models.len() {
            let rentable = self.pools.iter().filter(|pool| pool.settings.provider.rents() && pool.capacity.fits(index));
            // A pool that has never been needed says nothing beside one that has.
            let quickest = rentable.min_by_key(|pool| (pool.boot.is_none(), pool.boot));
            // With too short a guess, the queue that builds during a first boot would have to be cleared in seconds.
            let boot =
                quickest.map(|pool| pool.boot.unwrap_or(pool.expected_boot().max(longest_wait))).unwrap_or_default();
            self.correct_untrained_speeds(index);
            let bridge = self.bridge(now, index);
            let Model { demand, service, .. } = &mut self.models[index];
            demand.update(now, loads.next().unwrap_or_default(), service, boot, bridge);
        }
        let elapsed = since(self.observed_at, now).as_secs_f64();
        for pool in 0..self.pools.len() {
            let machines = self.in_pool(pool).filter(|machine| machine.state == State::Ready).count();
            self.pools[pool].preemptions.pass(elapsed, machines);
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

    /// Some of a model's traffic, in machines of the pool that suits it best.
    pub(super) fn load_in_machines(&self, model: usize, traffic: Traffic) -> f64 {
        let batching = self.models[model].batching();
        let loads = self.pools.iter().filter_map(|pool| {
            let (speed, kv_tokens) = (pool.models[model].speed?, pool.capacity.kv_tokens_alone(model)?);
            Some(traffic.required_replicas(batching, speed, kv_tokens, pool.capacity.instances(model)).count)
        });
        loads.reduce(f64::min).unwrap_or(0.0)
    }

    /// A pool whose machines have hardly been used would otherwise look slow, and be rented from many times over.
    fn correct_untrained_speeds(&mut self, model: usize) {
        let trained = self.pools.iter().map(|pool| &pool.models[model]).filter(|record| record.untrained.is_none());
        let Some(best) = trained.filter_map(|record| record.speed).min_by_key(|speed| speed.per_input_token) else {
            return;
        };
        for record in self.pools.iter_mut().map(|pool| &mut pool.models[model]) {
            if let Some((speed, at_load)) = record.speed.as_mut().zip(record.untrained) {
                let corrected = StepTime::at_load(at_load, None, Some(best)).speed();
                speed.per_input_token = speed.per_input_token.min(corrected.per_input_token);
            }
        }
    }

    /// `None` unless both the fallback and the next machine have a price.
    fn bridge(&self, now: Timestamp, model: usize) -> Option<Bridge> {
        let Model { service, demand, .. } = &self.models[model];
        let prices = service.fallback_prices?;
        let rate = self.pools[self.best_pool(now, model, false)?].settings.rate?;
        let level = demand.level();
        let all_tokens = (level.rate.prefill * prices.input.usd() + level.rate.decode * prices.output.usd()) / 1e6;
        let (machine, load) = (rate.usd() / 3_600.0, self.load_in_machines(model, level));
        (machine > 0.0 && load > 0.0).then(|| Bridge { machine, its_tokens: all_tokens / load, all_tokens })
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
                    let record = &mut self.pools[machine.contract.pool].models[model];
                    record.untrained.take_if(|_| replica.step_time.is_trained());
                    if replica.step_time.is_trained() || record.untrained.is_some() {
                        record.speed = Some(replica.step_time.speed());
                    }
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
