//! Batch work, which has a deadline and no hurry.
//!
//! It is laid over the fleet after all other demand, and takes what is paid for anyway. Off-peak spot is
//! rented if that would take over half the time left. Anything else is rented at the last safe moment,
//! and only for the part that would be late.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aloft_types::model::Speed;
use aloft_types::{OffPeak, Provider, Span};
use jiff::Timestamp;

use super::demand::Tokens;
use super::machine::Machine;
use super::plan::{CapacityView, MachinePlan, Plan, Shortfall};
use super::{Fleet, MachineId, since};

/// Work is taken to be this much more than it looks, when a deadline is at stake.
const MARGIN: f64 = 1.25;
/// The share of the time left that may be planned on, before off-peak spot is worth having.
const COMFORT: f64 = 0.5;
/// The share of a completion window that is kept in hand for launches that fail.
const SLACK: f64 = 0.1;
/// After a restart, workers that are already paid for need a moment to join again.
const PATIENCE: Duration = Duration::from_secs(15);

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

/// One model's chores, earliest first. Work is in seconds of its fastest machine.
struct ModelBacklog<'a> {
    model: usize,
    speed: Speed,
    /// Each with the work that must be done by its deadline.
    chores: Vec<(&'a BatchBacklog, f64)>,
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
    /// The earliest chore that is in danger.
    at_risk: Option<usize>,
    /// The part of an off-peak machine that the rescue had counted on already.
    counted_on: f64,
}

impl Fleet {
    /// All the batch work that is left. It replaces what was known before.
    pub fn set_chores(&mut self, mut chores: Vec<BatchBacklog>, off_peak: Option<OffPeak>) {
        chores.sort_by_key(|chore| chore.due);
        (self.chores, self.off_peak) = (chores, off_peak);
    }

    pub(super) fn lay_chores(&self, now: Timestamp, view: CapacityView, plan: &mut Plan) {
        let (mut taken, mut laid) = (BTreeMap::new(), Vec::new());
        for &BatchBacklog { model, guess, .. } in self.chores.iter().filter(|chore| chore.due > now) {
            if !laid.contains(&model) {
                laid.push(model);
                self.lay_backlog(now, view, &self.backlog(now, model, guess), &mut taken, plan);
            }
        }
    }

    /// Whether it is off-peak, and a machine at this price may be kept for batches.
    pub(super) fn is_bargain(&self, now: Timestamp, pool: usize) -> bool {
        let settings = &self.pools[pool].settings;
        let is_open = |off_peak: &OffPeak| !off_peak.within(now..now + Duration::from_millis(1)).is_empty();
        self.off_peak
            .as_ref()
            .is_some_and(|off_peak| off_peak.admits(settings.tier, settings.rate) && is_open(off_peak))
    }

    fn backlog(&self, now: Timestamp, model: usize, guess: Speed) -> ModelBacklog<'_> {
        let (service, speed) = (&self.models[model].service, self.best_speed(model).unwrap_or(guess));
        let own = || self.chores.iter().filter(|chore| chore.model == model && chore.due > now);
        let work = |chore: &BatchBacklog| {
            Tokens { read: chore.input_tokens, written: chore.output_tokens }.device_seconds(service, speed)
        };
        // Within a workload the earliest goes first, and workloads share equally until each is done.
        let (mut totals, mut so_far) = (BTreeMap::<&str, f64>::new(), BTreeMap::<&str, f64>::new());
        own().for_each(|chore| *totals.entry(&chore.workload).or_default() += work(chore));
        let chores = own().map(|chore| {
            let due = so_far.entry(&chore.workload).or_default();
            *due += work(chore);
            (chore, totals.values().map(|total| total.min(*due)).sum())
        });
        let lines: usize = own().map(|chore| chore.lines).sum();
        ModelBacklog {
            model,
            speed,
            chores: chores.collect(),
            most: lines.div_ceil(service.seats).min(service.replication.max),
        }
    }

    /// `taken` is the share of each machine that models with earlier deadlines need.
    fn lay_backlog(
        &self,
        now: Timestamp,
        view: CapacityView,
        backlog: &ModelBacklog<'_>,
        taken: &mut BTreeMap<MachineId, f64>,
        plan: &mut Plan,
    ) {
        let model = backlog.model;
        let (paid_for, rented): (Vec<_>, Vec<_>) = self
            .candidates(now, model, view, plan)
            .into_iter()
            .partition(|(machine, _)| self.is_paid_for(machine, plan));

        let paces = backlog.chores.iter().map(|(chore, work)| work / (seconds_left(now, chore) * COMFORT));
        let (mut needed, mut paid) = (paces.fold(0.0, f64::max), 0.0);
        for (machine, evicted) in paid_for {
            let id = &machine.contract.id;
            let (power, taken) = (self.power(machine, backlog), taken.entry(Arc::clone(id)).or_default());
            if plan.wants(id, model) || claim(plan, backlog, id, evicted) {
                let free = (1.0 - machine.busy - *taken).max(0.0);
                *taken += free.min(needed / power);
                (needed, paid) = ((needed - free * power).max(0.0), paid + free * power);
            }
        }

        let mut wants = self.wants(now, backlog, paid);
        for (machine, evicted) in rented {
            let (id, power) = (&machine.contract.id, self.power(machine, backlog));
            let is_bargain = self.is_bargain(now, machine.contract.pool);
            let is_wanted = wants.rescue > 0.0 || (is_bargain && wants.off_peak > 0.0);
            if is_wanted && !plan.slots.contains_key(id) && claim(plan, backlog, id, evicted) {
                wants.off_peak -= if is_bargain { power } else { 0.0 };
                wants.rescue -= power * if is_bargain { 1.0 - wants.counted_on } else { 1.0 };
            }
        }
        self.ask_for(now, backlog, &wants, plan);
    }

    /// It would be running with no batch at all.
    fn is_paid_for(&self, machine: &Machine, plan: &Plan) -> bool {
        machine.rank() <= 1
            || self.pools[machine.contract.pool].settings.provider == Provider::Embedded
            || plan.slots.get(&machine.contract.id).is_some_and(|slot| !slot.is_for_chores)
    }

    /// Its speed, as a share of the fastest.
    fn power(&self, machine: &Machine, backlog: &ModelBacklog<'_>) -> f64 {
        self.power_at(self.speed_on(machine, backlog.model), backlog) * machine.shape.devices as f64
    }

    fn power_at(
        &self,
        speed: Option<Speed>,
        &ModelBacklog { model, speed: best, ref chores, .. }: &ModelBacklog<'_>,
    ) -> f64 {
        let mix = Tokens { read: chores[0].0.input_tokens.max(1.0), written: chores[0].0.output_tokens };
        let seconds = |speed| mix.device_seconds(&self.models[model].service, speed).max(f64::MIN_POSITIVE);
        seconds(best) / seconds(speed.unwrap_or(best))
    }

    /// `paid` is the machines' worth of time that is free.
    fn wants(&self, now: Timestamp, backlog: &ModelBacklog<'_>, paid: f64) -> Wants {
        let (boot, spot) = (self.models[backlog.model].demand.horizon.as_secs_f64(), self.off_peak_power(backlog));
        let mut wants = Wants::default();
        for (index, &(chore, work)) in backlog.chores.iter().enumerate() {
            let (left, windows) =
                (seconds_left(now, chore), self.off_peak.as_ref().map(|off_peak| off_peak.within(now..chore.due)));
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
            wants.is_urgent |= late > 0.0 && late >= left - 2.0 * boot - chore.window.as_secs_f64() * SLACK;
        }
        wants
    }

    /// All the spot that could be had off-peak. A pool that is failing is not counted on.
    fn off_peak_power(&self, backlog: &ModelBacklog<'_>) -> f64 {
        let pools = self.pools.iter().filter(|supply| {
            supply.settings.provider.rents()
                && supply.backoff.failures == 0
                && supply.shape.rooms[backlog.model].is_some()
                && self
                    .off_peak
                    .as_ref()
                    .is_some_and(|off_peak| off_peak.admits(supply.settings.tier, supply.settings.rate))
        });
        let power = pools.map(|supply| {
            (supply.settings.max_machines - supply.settings.min_machines.min(supply.settings.max_machines)) as f64
                * supply.shape.devices as f64
                * self.power_at(supply.models[backlog.model].speed, backlog)
        });
        power.sum::<f64>().min(backlog.most as f64)
    }

    fn ask_for(&self, now: Timestamp, backlog: &ModelBacklog<'_>, wants: &Wants, plan: &mut Plan) {
        let (&ModelBacklog { model, most, ref chores, .. }, replicas) = (backlog, plan.replicas[backlog.model]);
        let has_waited =
            |(chore, _): &(&BatchBacklog, f64)| since(chore.known_at, now) >= PATIENCE.min(chore.window.mul_f64(SLACK));
        // One machine measures the model before any more are rented on a guess.
        let is_blind = replicas > 0 && self.best_speed(model).is_none();
        if replicas >= most || is_blind || !chores.iter().any(has_waited) {
            return;
        }
        let (service, (chore, work)) = (&self.models[model].service, chores[wants.at_risk.unwrap_or(0)]);
        let state = format!(
            "`{}` has about {} of batch work, due in {}",
            service.name,
            Span(Duration::from_secs_f64(work.min(1e9))),
            Span(since(now, chore.due))
        );
        // A machine that boots as the window closes would do nothing.
        let once_up = now + self.models[model].demand.horizon * 2;
        let has_bargain = |pool| self.is_bargain(now, pool) && self.is_bargain(once_up, pool);
        if wants.off_peak > 0.0 && (0..self.pools.len()).any(has_bargain) {
            plan.shortfalls.push(Shortfall {
                model,
                reason: format!("{state}, and it is off-peak"),
                off_peak_only: true,
            });
        }
        if wants.rescue > 0.0 && wants.is_urgent {
            let reason = format!("{state}, and would miss a completion window");
            plan.shortfalls.push(Shortfall { model, reason, off_peak_only: false });
        }
    }
}

/// False if the model has all the replicas that it can use.
fn claim(
    plan: &mut Plan,
    &ModelBacklog { model, most, .. }: &ModelBacklog<'_>,
    machine: &MachineId,
    evicted: Vec<usize>,
) -> bool {
    let has_room = plan.replicas[model] < most;
    if has_room {
        let slot = plan
            .slots
            .entry(Arc::clone(machine))
            .or_insert(MachinePlan { is_for_chores: true, ..MachinePlan::default() });
        slot.models.push(model);
        slot.evicted.extend(evicted);
        plan.replicas[model] += 1;
    }
    has_room
}

fn seconds_left(now: Timestamp, chore: &BatchBacklog) -> f64 {
    since(now, chore.due).as_secs_f64()
}
