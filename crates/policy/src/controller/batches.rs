//! Batch work, which has a deadline and no hurry.
//!
//! It is placed after all other demand, and takes what is paid for anyway. Off-peak spot is
//! rented if that would take over half the time left. Anything else is rented at the last safe moment,
//! and only for the part that would be late.

use std::collections::BTreeMap;
use std::time::Duration;

use aloft_types::model::Speed;
use aloft_types::{OffPeak, Provider, Span};
use jiff::Timestamp;

use super::machine::Machine;
use super::plan::Shortfall;
use super::planner::Planner;
use super::state::{BatchBacklog, Controller};
use crate::throughput::Tokens;
use crate::time::since;

/// Work is taken to be this much more than it looks, when a deadline is at stake.
const MARGIN: f64 = 1.25;
/// The share of the time left that may be planned on, before off-peak spot is worth having.
const COMFORT: f64 = 0.5;
/// The share of a completion window that is kept in hand for launches that fail.
const SAFETY_SHARE: f64 = 0.1;
/// After a restart, workers that are already paid for need a moment to join again.
const PATIENCE: Duration = Duration::from_secs(15);

/// One model's batches, earliest first. Work is in seconds of its fastest machine.
struct ModelBacklog<'a> {
    model: usize,
    speed: Speed,
    /// Each with the work that must be done by its deadline.
    batches: Vec<(&'a BatchBacklog, f64)>,
    /// More machines would have no lines to run.
    most: usize,
}

/// Machines that are wanted beyond those that are paid for.
#[derive(Default)]
struct Wants {
    off_peak: f64,
    rescue: f64,
    /// The rescue cannot be put off.
    is_urgent: bool,
    /// The earliest batch that is in danger.
    at_risk: Option<usize>,
    /// The part of an off-peak machine that the rescue had counted on already.
    counted_on: f64,
}

impl Controller {
    /// All the batch work that is left. It replaces what was known before.
    pub fn set_backlogs(&mut self, mut batches: Vec<BatchBacklog>, off_peak: Option<OffPeak>) {
        batches.sort_by_key(|batch| batch.due);
        (self.backlogs, self.off_peak) = (batches, off_peak);
        self.is_table_stale = true;
    }

    /// Whether it is off-peak, and a machine at this price may be kept for batches.
    pub(super) fn is_off_peak(&self, now: Timestamp, pool: usize) -> bool {
        let settings = &self.pools[pool].settings;
        let is_open = |off_peak: &OffPeak| !off_peak.within(now..now + Duration::from_millis(1)).is_empty();
        self.off_peak
            .as_ref()
            .is_some_and(|off_peak| off_peak.admits(settings.tier, settings.rate) && is_open(off_peak))
    }

    fn backlog(&self, now: Timestamp, model: usize, guess: Speed) -> ModelBacklog<'_> {
        let (batching, speed) = (self.models[model].batching(), self.best_speed(model).unwrap_or(guess));
        let own = || self.backlogs.iter().filter(|batch| batch.model == model && batch.due > now);
        let work = |batch: &BatchBacklog| {
            Tokens { prefill: batch.input_tokens, decode: batch.output_tokens }.device_seconds(batching, speed)
        };
        // Within a workload the earliest goes first, and workloads share equally until each is done.
        let (mut totals, mut so_far) = (BTreeMap::<&str, f64>::new(), BTreeMap::<&str, f64>::new());
        own().for_each(|batch| *totals.entry(&batch.workload).or_default() += work(batch));
        let batches = own().map(|batch| {
            let due = so_far.entry(&batch.workload).or_default();
            *due += work(batch);
            (batch, totals.values().map(|total| total.min(*due)).sum())
        });
        let lines: usize = own().map(|batch| batch.lines).sum();
        ModelBacklog {
            model,
            speed,
            batches: batches.collect(),
            most: lines.div_ceil(batching.max_sequences).min(self.models[model].service.replication.max),
        }
    }

    /// Its speed, as a share of the fastest.
    fn power(&self, machine: &Machine, backlog: &ModelBacklog<'_>) -> f64 {
        self.power_at(self.speed_on(machine, backlog.model), backlog) * machine.capacity.instances(backlog.model) as f64
    }

    fn power_at(
        &self,
        speed: Option<Speed>,
        &ModelBacklog { model, speed: best, ref batches, .. }: &ModelBacklog<'_>,
    ) -> f64 {
        let mix = Tokens { prefill: batches[0].0.input_tokens.max(1.0), decode: batches[0].0.output_tokens };
        let seconds = |speed| mix.device_seconds(self.models[model].batching(), speed).max(f64::MIN_POSITIVE);
        seconds(best) / seconds(speed.unwrap_or(best))
    }

    /// `paid` is the machines' worth of time that is free.
    fn wants(&self, now: Timestamp, backlog: &ModelBacklog<'_>, paid: f64) -> Wants {
        let (boot, spot) = (self.models[backlog.model].demand.horizon.as_secs_f64(), self.off_peak_power(backlog));
        let mut wants = Wants::default();
        for (index, &(batch, work)) in backlog.batches.iter().enumerate() {
            let (left, windows) =
                (seconds_left(now, batch), self.off_peak.as_ref().map(|off_peak| off_peak.within(now..batch.due)));
            let lengths =
                || windows.iter().flatten().map(|window| (window.start, since(window.start, window.end).as_secs_f64()));
            if let Some((_, open)) = lengths().find(|(start, _)| *start == now) {
                wants.off_peak = wants.off_peak.max((work - paid * left * COMFORT) / open.min(left * COMFORT));
            }
            let off_peak_seconds: f64 = lengths().map(|(_, seconds)| (seconds - 2.0 * boot).max(0.0)).sum();
            let late = work * MARGIN - paid * left - spot * off_peak_seconds;
            let rescue = late / (left - 2.0 * boot).max(left * COMFORT);
            if rescue > wants.rescue {
                (wants.rescue, wants.counted_on) = (rescue, if spot > 0.0 { off_peak_seconds / left } else { 0.0 });
            }
            wants.at_risk = wants.at_risk.or((late > 0.0 || wants.off_peak > 0.0).then_some(index));
            wants.is_urgent |= late > 0.0 && late >= left - 2.0 * boot - batch.window.as_secs_f64() * SAFETY_SHARE;
        }
        wants
    }

    /// All the spot that could be had off-peak. A pool that is failing is not counted on.
    fn off_peak_power(&self, backlog: &ModelBacklog<'_>) -> f64 {
        let pools = self.pools.iter().filter(|pool_state| {
            pool_state.settings.provider.rents()
                && pool_state.backoff.failures == 0
                && pool_state.capacity.fits(backlog.model)
                && self
                    .off_peak
                    .as_ref()
                    .is_some_and(|off_peak| off_peak.admits(pool_state.settings.tier, pool_state.settings.rate))
        });
        let power = pools.map(|pool_state| {
            (pool_state.settings.max_machines - pool_state.settings.min_machines.min(pool_state.settings.max_machines))
                as f64
                * pool_state.capacity.instances(backlog.model) as f64
                * self.power_at(pool_state.models[backlog.model].speed, backlog)
        });
        power.sum::<f64>().min(backlog.most as f64)
    }

    fn ask_for(
        &self,
        now: Timestamp,
        backlog: &ModelBacklog<'_>,
        wants: &Wants,
        replicas: usize,
        shortfalls: &mut Vec<Shortfall>,
    ) {
        let &ModelBacklog { model, most, ref batches, .. } = backlog;
        let has_waited = |(batch, _): &(&BatchBacklog, f64)| {
            since(batch.known_at, now) >= PATIENCE.min(batch.window.mul_f64(SAFETY_SHARE))
        };
        // One machine measures the model before any more are rented on a guess.
        let is_blind = replicas > 0 && self.best_speed(model).is_none();
        if replicas >= most || is_blind || !batches.iter().any(has_waited) {
            return;
        }
        let (service, (batch, work)) = (&self.models[model].service, batches[wants.at_risk.unwrap_or(0)]);
        let state = format!(
            "`{}` has about {} of batch work, due in {}",
            service.name,
            Span(Duration::from_secs_f64(work.min(1e9))),
            Span(since(now, batch.due))
        );
        // A machine that boots as the window closes would do nothing.
        let once_up = now + self.models[model].demand.horizon * 2;
        let is_worth_booting = |pool| self.is_off_peak(now, pool) && self.is_off_peak(once_up, pool);
        if wants.off_peak > 0.0 && (0..self.pools.len()).any(is_worth_booting) {
            shortfalls.push(Shortfall { model, reason: format!("{state}, and it is off-peak"), off_peak_only: true });
        }
        if wants.rescue > 0.0 && wants.is_urgent {
            let reason = format!("{state}, and would miss a completion window");
            shortfalls.push(Shortfall { model, reason, off_peak_only: false });
        }
    }
}

impl Planner<'_> {
    pub(super) fn place_batches(&mut self) {
        let (controller, now) = (self.controller, self.now);
        let mut taken = vec![0.0; self.machines.len()];
        let mut placed = Vec::new();
        for &BatchBacklog { model, guess, .. } in controller.backlogs.iter().filter(|batch| batch.due > now) {
            if !placed.contains(&model) {
                placed.push(model);
                self.place_backlog(&controller.backlog(now, model, guess), &mut taken);
            }
        }
    }

    /// `taken` is the share of each machine that models with earlier deadlines need.
    fn place_backlog(&mut self, backlog: &ModelBacklog<'_>, taken: &mut [f64]) {
        let (controller, now, model) = (self.controller, self.now, backlog.model);
        let with_own_plan = |&index: &usize| self.planned[index].models.contains(&model);
        let mut candidates: Vec<_> =
            (0..self.machines.len()).filter(with_own_plan).map(|index| (index, Vec::new())).collect();
        for candidate in self.candidates(model).filter(|candidate| !with_own_plan(&candidate.machine)) {
            candidates.extend(self.evictions(candidate, model).map(|evicted| (candidate.machine, evicted)));
        }
        let (paid_for, rented): (Vec<_>, Vec<_>) =
            candidates.into_iter().partition(|(index, _)| self.is_paid_for(*index));

        let paces = backlog.batches.iter().map(|(batch, work)| work / (seconds_left(now, batch) * COMFORT));
        let (mut needed, mut paid) = (paces.fold(0.0, f64::max), 0.0);
        for (index, evicted) in paid_for {
            let machine = self.machines[index];
            if self.planned[index].models.contains(&model) || self.assign_to_batches(index, backlog, evicted) {
                let (power, free) = (controller.power(machine, backlog), (1.0 - machine.busy - taken[index]).max(0.0));
                taken[index] += free.min(needed / power);
                needed = (needed - free * power).max(0.0);
                paid += free * power;
            }
        }

        let mut wants = controller.wants(now, backlog, paid);
        for (index, evicted) in rented {
            let machine = self.machines[index];
            let (power, is_off_peak) =
                (controller.power(machine, backlog), controller.is_off_peak(now, machine.contract.pool));
            let is_wanted = wants.rescue > 0.0 || (is_off_peak && wants.off_peak > 0.0);
            if is_wanted && self.planned[index].models.is_empty() && self.assign_to_batches(index, backlog, evicted) {
                wants.off_peak -= if is_off_peak { power } else { 0.0 };
                wants.rescue -= power * if is_off_peak { 1.0 - wants.counted_on } else { 1.0 };
            }
        }
        controller.ask_for(now, backlog, &wants, self.replicas[model], &mut self.shortfalls);
    }

    /// Whether a machine would be running with no batch at all.
    fn is_paid_for(&self, index: usize) -> bool {
        let (machine, planned) = (self.machines[index], &self.planned[index]);
        machine.rank() <= 1
            || self.controller.pools[machine.contract.pool].settings.provider == Provider::Embedded
            || !(planned.models.is_empty() || planned.is_for_batches)
    }

    /// False if the model has all the replicas that it can use.
    fn assign_to_batches(&mut self, index: usize, backlog: &ModelBacklog<'_>, evicted: Vec<usize>) -> bool {
        let has_room = self.replicas[backlog.model] < backlog.most;
        if has_room {
            self.planned[index].is_for_batches |= self.planned[index].models.is_empty();
            self.assign(index, backlog.model, evicted);
        }
        has_room
    }
}

fn seconds_left(now: Timestamp, batch: &BatchBacklog) -> f64 {
    since(now, batch.due).as_secs_f64()
}
