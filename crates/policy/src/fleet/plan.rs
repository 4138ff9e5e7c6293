//! Laying each model's demand over the machines, in the order in which they should fill.
//!
//! Placement and scaling both read the result: a model that is left over wants a machine, and a
//! machine that is left over is spare.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aloft_types::model::Speed;
use jiff::Timestamp;

use super::demand::RequiredReplicas;
use super::headroom::Margin;
use super::machine::{Machine, Phase, Retirement, State};
use super::{Fleet, MachineId, Model, since};

/// A machine whose link has broken is counted on for this long.
pub(super) const BLIP: Duration = Duration::from_secs(2);
/// Where two models want memory that holds only one, each has it for at least this long.
const TURN: Duration = Duration::from_secs(10);
/// The longest that a queue may stay late before that alone asks for a machine.
const MAX_PATIENCE: Duration = Duration::from_secs(30);

/// What a plan may count on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CapacityView {
    /// Replicas that can answer now.
    Present,
    /// Also models that could be loaded, and machines that are booting.
    Coming,
}

#[derive(Default)]
pub(super) struct Plan {
    pub slots: BTreeMap<MachineId, MachinePlan>,
    /// For each model.
    pub replicas: Vec<usize>,
    pub shortfalls: Vec<Shortfall>,
}

/// One machine's part.
#[derive(Default)]
pub(super) struct MachinePlan {
    pub models: Vec<usize>,
    /// Models that must go first, to make room.
    pub evicted: Vec<usize>,
    /// No other work wants the machine.
    pub is_for_chores: bool,
    pub time: f64,
}

pub(super) struct Shortfall {
    pub model: usize,
    pub reason: String,
    /// It may be met only with off-peak spot.
    pub off_peak_only: bool,
}

impl Plan {
    pub fn wants(&self, machine: &str, model: usize) -> bool {
        self.slots.get(machine).is_some_and(|slot| slot.models.contains(&model))
    }
}

impl Fleet {
    pub(super) fn plan(&self, now: Timestamp, view: CapacityView, margin: Margin) -> Plan {
        let mut plan = Plan { replicas: vec![0; self.models.len()], ..Plan::default() };
        let mut order: Vec<usize> = (0..self.models.len()).collect();
        order.sort_by_cached_key(|&model| {
            let pools = self.pools.iter().filter(|pool| pool.shape.rooms[model].is_some()).count();
            (self.models[model].demand.unassigned_since.unwrap_or(Timestamp::MAX), pools)
        });
        order.into_iter().for_each(|model| self.lay(now, model, view, margin, &mut plan));
        self.lay_chores(now, view, &mut plan);
        plan
    }

    fn lay(&self, now: Timestamp, model: usize, view: CapacityView, margin: Margin, plan: &mut Plan) {
        let Model { service, demand, .. } = &self.models[model];
        let loads = self.pools.iter().filter_map(|pool| {
            let share = demand.share(service, Some(pool.models[model].speed?), pool.shape.rooms[model]?.kv_tokens);
            Some(share.over(pool.shape.devices).machines)
        });
        let load = loads.reduce(f64::min).unwrap_or(0.0);
        let fill = demand.headroom.fill(load, margin);

        let floor = service.replication.min.max(demand.active.into());
        // No request can use two machines.
        let jobs = demand.jobs.max(if demand.expects_bursts() { (load / fill) as usize } else { 0 });
        let most = jobs.min(service.replication.max).max(floor);
        let overdue = demand.late_since.is_some_and(|late| since(late, now) >= demand.horizon.min(MAX_PATIENCE));
        let least = if overdue { (self.serving(model).count() + 1).clamp(floor, most) } else { floor };
        let (mut count, mut left, mut share) = (0, 1.0_f64, RequiredReplicas::default());
        for (machine, evicted) in self.candidates(now, model, view, plan) {
            if count == most || (count >= least && left <= 0.0) {
                break;
            }
            share = demand
                .share(service, self.speed_on(machine, model), machine.kv_tokens(model))
                .over(machine.shape.devices);
            let time_left = fill - plan.slots.get(&machine.contract.id).map_or(0.0, |slot| slot.time);
            let part = left.min(time_left.max(0.0) / share.machines);
            if part > 1e-6 || count < least {
                let slot = plan.slots.entry(Arc::clone(&machine.contract.id)).or_default();
                slot.models.push(model);
                slot.evicted.extend(evicted);
                slot.time += part * share.machines;
                (count, left) = (count + 1, left - part);
            }
        }
        plan.replicas[model] = count;

        let name = &service.name;
        let reason = if count < service.replication.min {
            format!("`{name}` has {count} of its min_replicas = {}", service.replication.min)
        } else if count < floor {
            format!("`{name}` has a request waiting and no worker")
        } else if count < most && left > 0.0 {
            let scarce = if share.is_held_by_memory { "KV memory" } else { "device time" };
            format!(
                "`{name}` wants the {scarce} of {:.2} machines; it has {count}, to be filled to {:.0}%",
                share.machines,
                fill * 100.0
            )
        } else if count < least {
            format!("requests for `{name}` keep waiting longer than its slo.first_token")
        } else {
            return;
        };
        plan.shortfalls.push(Shortfall { model, reason, off_peak_only: false });
    }

    /// Best first, each with the models that it would have to unload.
    pub(super) fn candidates(
        &self,
        now: Timestamp,
        model: usize,
        view: CapacityView,
        plan: &Plan,
    ) -> Vec<(&Machine, Vec<usize>)> {
        let may_add = view == CapacityView::Coming && self.holders(model) < self.models[model].service.replication.max;
        let mut candidates = Vec::new();
        for machine in self.machines() {
            let phase = machine.replicas.get(&model).map(|replica| replica.phase);
            let is_coming = machine.retiring != Some(Retirement::Ending)
                && match machine.state {
                    State::Disconnected { since: lost } => since(lost, now) < BLIP,
                    state => machine.is_working() || matches!(state, State::Booting { .. }),
                };
            let evicted = match (view, phase) {
                (CapacityView::Present, _) => machine.serves(model).then(Vec::new),
                (CapacityView::Coming, Some(Phase::Open | Phase::Loading)) => is_coming.then(Vec::new),
                (CapacityView::Coming, None) if is_coming && may_add && machine.can_load(now, model) => {
                    self.make_room(now, machine, model, plan.slots.get(&machine.contract.id))
                }
                (CapacityView::Coming, _) => None,
            };
            candidates.extend(evicted.map(|evicted| (machine, evicted)));
        }
        candidates.sort_by_cached_key(|(machine, evicted)| {
            let (absent, lacks) = (!machine.is_working(), !machine.replicas.contains_key(&model));
            (machine.retiring, absent, !evicted.is_empty(), machine.rank(), lacks, machine.contract.started_at)
        });
        candidates
    }

    /// The models to unload so that `model` fits. `None` if it cannot be made to.
    fn make_room(
        &self,
        now: Timestamp,
        machine: &Machine,
        model: usize,
        slot: Option<&MachinePlan>,
    ) -> Option<Vec<usize>> {
        let (planned, spoken_for) = slot.map_or((&[][..], &[][..]), |slot| (&slot.models, &slot.evicted));
        let staying = machine.replicas.keys().filter(|held| !spoken_for.contains(held));
        let coming = planned.iter().filter(|planned| !machine.replicas.contains_key(planned));
        let mut bytes: u64 = staying.clone().chain(coming).chain([&model]).map(|&model| machine.bytes(model)).sum();

        let starving = self.models[model].demand.unassigned_since.is_some_and(|waiting| since(waiting, now) >= TURN);
        let unserved = self.holders(model) == 0;
        let may_go = |held: &usize| {
            let replica = &machine.replicas[held];
            let elsewhere = self.serving(*held).filter(|other| other.contract.id != machine.contract.id).count();
            let had_its_turn = starving && since(replica.since, now) >= TURN;
            let yields = replica.spare || had_its_turn || (unserved && elsewhere > 0);
            match replica.phase {
                Phase::Closing => true,
                Phase::Open => {
                    yields && elsewhere >= self.models[*held].service.replication.min && !planned.contains(held)
                }
                Phase::Loading => false,
            }
        };
        let mut victims: Vec<usize> =
            staying.copied().filter(|_| bytes > machine.shape.memory_bytes).filter(may_go).collect();
        victims.sort_by_key(|held| (machine.replicas[held].phase != Phase::Closing, machine.replicas[held].needed_at));
        victims.retain(|&held| {
            let too_much = bytes > machine.shape.memory_bytes;
            bytes -= if too_much { machine.bytes(held) } else { 0 };
            too_much
        });
        (bytes <= machine.shape.memory_bytes).then_some(victims)
    }

    /// The replicas that count towards `max_replicas`. One that is being replaced does not.
    pub(super) fn holders(&self, model: usize) -> usize {
        let holds =
            |machine: &Machine| machine.replicas.get(&model).is_some_and(|replica| replica.phase != Phase::Closing);
        self.machines().filter(|machine| machine.is_working() && machine.retiring.is_none() && holds(machine)).count()
    }

    pub(super) fn speed_on(&self, machine: &Machine, model: usize) -> Option<Speed> {
        let own = machine.serves(model).then(|| machine.replicas[&model].speed());
        own.or(self.pools[machine.contract.pool].models[model].speed).or_else(|| self.best_speed(model))
    }
}
