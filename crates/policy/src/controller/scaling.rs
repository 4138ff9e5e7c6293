//! When to launch a machine, and when to give one up.

use std::sync::Arc;
use std::time::Duration;

use aloft_types::{Provider, Span, Tier, WhenIdle};
use jiff::Timestamp;

use super::headroom::Margin;
use super::machine::{Contract, Machine, State};
use super::plan::{CapacityView, Plan, Shortfall};
use super::state::{Action, Controller};
use crate::routing_table::{MachineId, Retirement};
use crate::time::since;

/// Each launch is followed by a new plan, so this bounds the work of one tick.
const LAUNCHES_PER_TICK: usize = 16;
/// Between two reports of a model that cannot scale. A demand that hovers at the limit would fill the log.
const QUIET: Duration = Duration::from_secs(60);

impl Controller {
    pub(super) fn keep_minimums(&mut self, now: Timestamp) {
        for pool in 0..self.pools.len() {
            let (least, most) = (self.pools[pool].min_machines(now), self.pools[pool].settings.max_machines);
            let setting =
                if least > self.pools[pool].settings.min_machines { "scheduled minimum of" } else { "min_machines =" };
            let stays = |machine: &&Machine| {
                !matches!(machine.state, State::Draining { .. } | State::Ending) && !machine.must_go()
            };
            let mut staying: Vec<&Machine> = self.in_pool(pool).filter(stays).collect();
            staying.sort_by_key(|machine| {
                (matches!(machine.state, State::Disconnected { .. }), machine.contract.started_at)
            });
            let mut staying: Vec<MachineId> = staying.iter().map(|machine| Arc::clone(&machine.contract.id)).collect();
            for id in staying.split_off(most.min(staying.len())) {
                self.retire(now, &id, format!("its pool is to have at most {most} machines"));
            }
            for (index, id) in staying.iter().enumerate() {
                self.edit(id).kept = index < least;
            }
            for has in staying.len()..least.min(staying.len() + LAUNCHES_PER_TICK) {
                if self.launch_obstacle(now, pool).is_none() {
                    self.launch(now, pool, format!("its pool has {has} of its {setting} {least}"));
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
        for id in excess {
            self.retire(now, &id, format!("it takes the fleet past its max_hourly_usd of {}", max.0));
        }
    }

    /// Launches machines until the demand is covered, or no more can be had.
    pub(super) fn grow(&mut self, now: Timestamp) -> Plan {
        let mut plan = self.plan(now, CapacityView::Coming, Margin::Launch);
        for _ in 0..LAUNCHES_PER_TICK {
            let chosen = plan.shortfalls.iter().find_map(|short| Some((short, self.pool_for(now, short)?)));
            let Some((Shortfall { model, reason, off_peak_only }, pool)) = chosen else { break };
            let id = self.launch(now, pool, format!("{reason}{}", self.why_this_pool(now, *model, pool)));
            self.edit(&id).off_peak_only = *off_peak_only;
            plan = self.plan(now, CapacityView::Coming, Margin::Launch);
        }
        for model in 0..self.models.len() {
            let is_unmet = |short: &&Shortfall| !short.off_peak_only && self.pool_for(now, short).is_none();
            let short = plan.shortfalls.iter().filter(|short| short.model == model).find(is_unmet);
            let scale_blocked = short.map(|_| self.launch_obstacles(now, model, |_| true) + &self.crowding(model));
            let was_blocked = std::mem::replace(&mut self.models[model].scale_blocked, scale_blocked.clone()).is_some();
            if let Some((short, scale_blocked)) = short.zip(scale_blocked).filter(|_| !was_blocked) {
                self.report_scale_blocked(now, model, format!("{}, but {scale_blocked}", short.reason));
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
        self.cancel_surplus_launches(now);
        for (id, machine) in &mut self.machines {
            machine.spare = machine.state == State::Ready && !needed.machines.contains_key(id);
            machine.off_peak_only &= coming.machines.get(id).is_none_or(|planned| planned.is_for_batches);
            if machine.state != State::Ready {
                machine.used_at = now;
            }
            if !machine.spare && !machine.is_launching() {
                (machine.needed_at, machine.idle_reported) = (now, false);
            }
        }
        self.drain_replaced(now, coming);
        for id in self.ids(|machine| machine.spare && !machine.kept && machine.state == State::Ready) {
            let machine = &self.machines[&id];
            let pool = &self.pools[machine.contract.pool].settings;
            if coming.machines.contains_key(&id) {
                continue;
            } else if machine.off_peak_only && !self.is_off_peak(now, machine.contract.pool) {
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

    /// A launch that the demand has done without for half of its pool's `idle_timeout` is not waited for.
    fn cancel_surplus_launches(&mut self, now: Timestamp) {
        let launching = self.ids(Machine::is_launching);
        if launching.is_empty() {
            return;
        }
        let needed = self.plan(now, CapacityView::Coming, Margin::Spare);
        for id in launching {
            let machine = &self.machines[&id];
            let pool_state = &self.pools[machine.contract.pool];
            // A pool's first boot is left to finish, since it measures the pool.
            let may_end = !machine.kept && pool_state.settings.when_idle == WhenIdle::End && pool_state.boot.is_some();
            if !may_end || needed.machines.contains_key(&id) {
                self.edit(&id).needed_at = now;
            } else if since(machine.needed_at, now) >= pool_state.settings.idle_timeout / 2 {
                self.retire(now, &id, "it is not ready yet, and the demand that it was launched for has gone".into());
            }
        }
    }

    /// An on-demand machine is a stopgap. Once it has served for its pool's `idle_timeout`, spot is tried again.
    pub(super) fn move_back_to_spot(&mut self, now: Timestamp, plan: &Plan) {
        for (id, planned) in &plan.machines {
            let machine = &self.machines[id];
            let pool_state = &self.pools[machine.contract.pool];
            let pool = &pool_state.settings;
            let is_stopgap = machine.state == State::Ready
                && machine.contract.tier == Tier::OnDemand
                && pool.when_idle == WhenIdle::End
                && !machine.kept
                && machine.retiring.is_none()
                && since(machine.contract.started_at, now) >= pool_state.expected_boot() + pool.idle_timeout;
            let model = planned.models[0];
            let is_better = |spot: &usize| {
                self.pools[*spot].settings.tier == Tier::Spot
                    && now >= self.pools[*spot].cooldown_until
                    && self.weighed_cost(*spot, model) < self.weighed_cost(machine.contract.pool, model)
                    && planned.models.iter().all(|&model| self.pools[*spot].capacity.fits(model))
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
            let Machine { ref contract, retiring, .. } = self.machines[&id];
            let successors = self
                .in_pool(contract.pool)
                .filter(|other| other.state == State::Ready && other.retiring.is_none())
                .count();
            // In a pool that is at its limit, an outdated machine must go before its successor can come.
            let pool = &self.pools[contract.pool];
            let makes_room = retiring == Some(Retirement::Outdated)
                && self.in_pool(contract.pool).count() >= pool.settings.max_machines
                && !self.in_pool(contract.pool).any(Machine::is_starting);
            let keeps_minimum = makes_room || successors >= pool.min_machines(now);
            if keeps_minimum && !needed.machines.contains_key(&id) && !coming.machines.contains_key(&id) {
                let reason = match retiring {
                    Some(Retirement::Ending) => {
                        format!(
                            "it has run for {}, and others can do its work before it must end",
                            Span(since(contract.started_at, now))
                        )
                    }
                    Some(Retirement::Outdated) => {
                        "its worker is older than the gateway, and others can do its work".into()
                    }
                    _ => "spot machines can do its work for less".into(),
                };
                self.start_draining(now, &id, reason);
            } else if retiring == Some(Retirement::ReplacedBySpot) && !self.machines().any(Machine::is_starting) {
                self.edit(&id).retiring = None;
            }
        }
    }

    /// Names the models that keep it off a machine that it would fit.
    fn crowding(&self, model: usize) -> String {
        let is_crowded = |machine: &&Machine| {
            machine.is_working()
                && machine.capacity.fits(model)
                && !machine.replicas.contains_key(&model)
                && !machine.holds(self.claimed(machine).plus(self.claim(machine, model)))
        };
        let Some(machine) = self.machines().find(is_crowded) else { return String::new() };
        let (own, others, memory_bytes) =
            (self.claim(machine, model), self.claimed(machine), machine.capacity.device.memory_bytes);
        let (needed, taken) = if own.pinned_bytes + others.pinned_bytes > memory_bytes {
            (own.pinned_bytes, others.pinned_bytes)
        } else {
            (own.least_bytes, others.least_bytes)
        };
        let describe = |&other: &usize| {
            let service = &self.models[other].service;
            format!("`{}` (min_replicas = {})", service.name, service.replication.min)
        };
        let [needed, free] = [needed, memory_bytes.saturating_sub(taken)].map(|bytes| bytes.div_ceil(1 << 20));
        let neighbours = machine.replicas.keys().map(describe).collect::<Vec<_>>().join(" and ");
        format!("; it needs {needed} MiB, and {} has {free} MiB beside {neighbours}", machine.contract.id)
    }

    fn report_scale_blocked(&mut self, now: Timestamp, model: usize, reason: String) {
        if since(self.models[model].scale_blocked_at, now) >= QUIET {
            self.models[model].scale_blocked_at = now;
            self.decide(now, "hold", &self.models[model].service.name.clone(), reason);
        }
    }

    fn launch(&mut self, now: Timestamp, pool: usize, reason: String) -> MachineId {
        let serial = self.next_serial();
        let pool_state = &self.pools[pool];
        let id: MachineId = format!("{}-{:08x}", pool_state.settings.name, serial as u32).into();
        let contract = Contract {
            id: Arc::clone(&id),
            pool,
            tier: pool_state.settings.tier,
            rate: pool_state.settings.rate,
            started_at: now,
        };
        let state = State::Booting { deadline: now + pool_state.settings.boot_timeout };
        let mut machine = Machine::new(contract, state, pool_state.capacity.clone(), now);
        machine.on_trial = true;
        self.machines.insert(Arc::clone(&id), machine);
        self.decide(now, "launch", &id, reason);
        self.actions.push(Action::Launch(Arc::clone(&id)));
        id
    }
}
