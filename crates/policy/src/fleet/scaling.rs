//! When to launch a machine, and when to give one up.

use std::sync::Arc;
use std::time::Duration;

use aloft_types::{Pool, Provider, Span, Tier, WhenIdle};
use jiff::Timestamp;

use super::headroom::Margin;
use super::machine::{Contract, Machine, Retirement, State};
use super::plan::{CapacityView, Plan, Shortfall};
use super::{Action, Fleet, MachineId, since, span};

/// Each launch is followed by a new plan, so this bounds the work of one tick.
const LAUNCHES_PER_TICK: usize = 16;
/// Between two reports of a model being held back. A demand that hovers at the limit would fill the log.
const QUIET: Duration = Duration::from_secs(60);

impl Fleet {
    pub(super) fn keep_minimums(&mut self, now: Timestamp) {
        for pool in 0..self.pools.len() {
            let Pool { min_machines: least, max_machines: most, .. } = self.pools[pool].settings;
            let stays = |machine: &&Machine| {
                !matches!(machine.state, State::Draining { .. } | State::Ending)
                    && machine.retiring != Some(Retirement::Ending)
            };
            let mut staying: Vec<_> =
                self.in_pool(pool).filter(stays).map(|machine| machine.contract.clone()).collect();
            staying.sort_by_key(|contract| {
                (matches!(self.machines[&contract.id].state, State::Disconnected { .. }), contract.started_at)
            });
            for Contract { id, .. } in staying.split_off(most.min(staying.len())) {
                self.let_go(now, &id, format!("its pool is to have at most {most} machines"));
            }
            staying.iter().enumerate().for_each(|(index, contract)| self.edit(&contract.id).kept = index < least);
            for has in staying.len()..least.min(staying.len() + LAUNCHES_PER_TICK) {
                if self.hindrance(now, pool).is_none() {
                    self.launch(now, pool, format!("its pool has {has} of its min_machines = {least}"));
                }
            }
        }
    }

    /// After `max_hourly_usd` has been lowered, the machines that fill last go first.
    pub(super) fn keep_under_max_rate(&mut self, now: Timestamp) {
        let Some(max) = self.max_rate else { return };
        let mut staying: Vec<_> = self
            .machines()
            .filter(|machine| !matches!(machine.state, State::Draining { .. } | State::Ending))
            .collect();
        staying.sort_by_key(|machine| {
            (self.pools[machine.contract.pool].settings.provider.rents(), machine.rank(), machine.contract.started_at)
        });
        let (mut cost, mut excess) = (0, Vec::new());
        for Machine { contract, .. } in staying {
            let rate = contract.rate.map_or(0, |rate| rate.0.0);
            if cost + rate > max.0.0 && self.pools[contract.pool].settings.provider.rents() {
                excess.push(Arc::clone(&contract.id));
            } else {
                cost += rate;
            }
        }
        excess
            .iter()
            .for_each(|id| self.let_go(now, id, format!("it takes the fleet past its max_hourly_usd of {}", max.0)));
    }

    /// Launches machines until the demand is covered, or no more can be had.
    pub(super) fn grow(&mut self, now: Timestamp) -> Plan {
        let mut plan = self.plan(now, CapacityView::Coming, Margin::Launch);
        for _ in 0..LAUNCHES_PER_TICK {
            let chosen = plan.shortfalls.iter().find_map(|short| Some((short, self.pool_for(now, short)?)));
            let Some((Shortfall { model, reason, off_peak_only }, pool)) = chosen else { break };
            let id = self.launch(now, pool, format!("{reason}{}", self.why_this_pool(now, *model, pool)));
            self.edit(&id).is_bargain = *off_peak_only;
            plan = self.plan(now, CapacityView::Coming, Margin::Launch);
        }
        for model in 0..self.models.len() {
            let is_unmet = |short: &&Shortfall| !short.off_peak_only && self.pool_for(now, short).is_none();
            let short = plan.shortfalls.iter().filter(|short| short.model == model).find(is_unmet);
            let blocked = short.map(|_| self.hindrances(now, model, |_| true) + &self.crowding(model));
            let was_blocked = std::mem::replace(&mut self.models[model].blocked, blocked.clone()).is_some();
            if let Some((short, blocked)) = short.zip(blocked).filter(|_| !was_blocked) {
                self.report_scale_blocked(now, model, format!("{}, but {blocked}", short.reason));
            }
        }
        plan
    }

    fn pool_for(&self, now: Timestamp, shortfall: &Shortfall) -> Option<usize> {
        self.best_pool(now, shortfall.model, shortfall.off_peak_only)
    }

    /// Drains the machines that have been replaced, or that the demand has long done without.
    pub(super) fn shrink(&mut self, now: Timestamp, coming: &Plan) {
        let needed = self.plan(now, CapacityView::Present, Margin::Spare);
        self.release_replicas(now, &needed, coming);
        for (id, machine) in &mut self.machines {
            machine.spare = machine.state == State::Ready && !needed.slots.contains_key(id);
            machine.is_bargain &= coming.slots.get(id).is_none_or(|slot| slot.is_for_chores);
            if machine.state != State::Ready || machine.sequences() > 0 {
                machine.used_at = now;
            }
            if !machine.spare {
                (machine.needed_at, machine.idle_reported) = (now, false);
            }
        }
        self.drain_replaced(now, coming);
        for id in self.ids(|machine| machine.spare && !machine.kept && machine.state == State::Ready) {
            let machine = &self.machines[&id];
            let pool = &self.pools[machine.contract.pool].settings;
            if coming.slots.contains_key(&id) {
                continue;
            } else if machine.is_bargain && !self.is_bargain(now, machine.contract.pool) {
                self.start_draining(now, &id, "it was rented for batches, and off-peak is over".into());
                continue;
            } else if since(machine.needed_at, now) < pool.idle_timeout {
                continue;
            }
            let price = machine.contract.rate.map(|rate| format!(" at {} an hour", rate.0)).unwrap_or_default();
            let idle = format!("it has not been needed for {}{price}", Span(pool.idle_timeout));
            let is_owned =
                pool.provider == Provider::Embedded || (!pool.provider.rents() && pool.tier == Tier::Reserved);
            if pool.when_idle == WhenIdle::End {
                self.notify(now, "drain", &id, format!("{idle}, so it is being ended"));
                self.edit(&id).state = State::Draining { since: now };
            } else if !is_owned && !std::mem::replace(&mut self.edit(&id).idle_reported, true) {
                self.notify(now, "idle", &id, format!("{idle}, and is still running. To end it: aloft drain {id}"));
            }
        }
    }

    /// An on-demand machine is a stopgap. Once it has run for its pool's `idle_timeout`, spot is tried again.
    pub(super) fn move_back_to_spot(&mut self, now: Timestamp, plan: &Plan) {
        for (id, slot) in &plan.slots {
            let machine = &self.machines[id];
            let pool = &self.pools[machine.contract.pool].settings;
            let is_stopgap = machine.state == State::Ready
                && machine.contract.tier == Tier::OnDemand
                && pool.when_idle == WhenIdle::End
                && !machine.kept
                && machine.retiring.is_none()
                && since(machine.contract.started_at, now) >= pool.idle_timeout;
            let model = slot.models[0];
            let is_better = |spot: &usize| {
                self.pools[*spot].settings.tier == Tier::Spot
                    && now >= self.pools[*spot].cooldown_until
                    && self.weighed_cost(*spot, model) < self.weighed_cost(machine.contract.pool, model)
                    && slot.models.iter().all(|&model| self.pools[*spot].shape.rooms[model].is_some())
            };
            if let Some(spot) = is_stopgap.then(|| self.best_pool(now, model, false)).flatten().filter(is_better) {
                self.launch(now, spot, format!("spot may be back, and would replace the on-demand machine {id}"));
                self.edit(id).retiring = Some(Retirement::ReplacedBySpot);
            }
        }
    }

    fn drain_replaced(&mut self, now: Timestamp, coming: &Plan) {
        let retiring = self.ids(|machine| machine.retiring.is_some() && machine.state == State::Ready);
        if retiring.is_empty() {
            return;
        }
        let needed = self.plan(now, CapacityView::Present, Margin::Launch);
        for id in retiring {
            let Machine { contract, retiring, .. } = &self.machines[&id];
            let successors =
                self.in_pool(contract.pool).filter(|other| other.state == State::Ready && other.retiring.is_none());
            let keeps_minimum = successors.count() >= self.pools[contract.pool].settings.min_machines;
            if keeps_minimum && !needed.slots.contains_key(&id) && !coming.slots.contains_key(&id) {
                let reason = match retiring {
                    Some(Retirement::Ending) => {
                        format!(
                            "it has run for {}, and others can do its work before it must end",
                            span(contract.started_at, now)
                        )
                    }
                    _ => "spot machines can do its work for less".into(),
                };
                self.start_draining(now, &id, reason);
            } else if *retiring == Some(Retirement::ReplacedBySpot) && !self.machines().any(Machine::is_starting) {
                self.edit(&id).retiring = None;
            }
        }
    }

    /// Names the models that keep it off a machine that it would fit.
    fn crowding(&self, model: usize) -> String {
        let is_crowded = |machine: &&Machine| {
            machine.is_working()
                && machine.bytes(model) > machine.free_bytes()
                && !machine.replicas.contains_key(&model)
        };
        let Some(machine) = self.machines().find(is_crowded) else { return String::new() };
        let holder = |held: usize| {
            format!(
                "`{}` (min_replicas = {})",
                self.models[held].service.name, self.models[held].service.replication.min
            )
        };
        let mebibytes = |bytes: u64| bytes.div_ceil(1 << 20);
        format!(
            "; it needs {} MiB, and {} has {} MiB beside {}",
            mebibytes(machine.bytes(model)),
            machine.contract.id,
            mebibytes(machine.free_bytes()),
            machine.held().map(holder).collect::<Vec<_>>().join(" and ")
        )
    }

    fn report_scale_blocked(&mut self, now: Timestamp, model: usize, reason: String) {
        if since(self.models[model].scale_blocked_at, now) >= QUIET {
            self.models[model].scale_blocked_at = now;
            self.decide(now, "hold", &self.models[model].service.name.clone(), reason);
        }
    }

    fn launch(&mut self, now: Timestamp, pool: usize, reason: String) -> MachineId {
        self.serial += 1;
        let supply = &self.pools[pool];
        let id: MachineId = format!("{}-{:08x}", supply.settings.name, self.serial as u32).into();
        let contract = Contract {
            id: Arc::clone(&id),
            pool,
            tier: supply.settings.tier,
            rate: supply.settings.rate,
            started_at: now,
        };
        let state = State::Booting { deadline: now + supply.settings.boot_timeout };
        let mut machine = Machine::new(contract, state, supply.shape.clone(), now);
        machine.on_trial = true;
        self.machines.insert(Arc::clone(&id), machine);
        self.decide(now, "launch", &id, reason);
        self.actions.push(Action::Launch(Arc::clone(&id)));
        id
    }
}
