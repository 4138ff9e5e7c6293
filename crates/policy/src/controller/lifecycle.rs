//! What happens to a machine between its launch and its end, and the deadlines on each stage.

use std::sync::Arc;
use std::time::Duration;

use aloft_types::{Span, Tier};
use jiff::Timestamp;

use super::machine::{Contract, Machine, MachineCapacity, State};
use super::planner::BLIP;
use super::state::{Action, Controller};
use crate::backoff::Backoff;
use crate::routing_table::Retirement;
use crate::time::since;

/// How long running requests get to finish where they are, before they are moved.
pub(super) const DRAIN_GRACE: Duration = Duration::from_secs(10);
/// How long a worker has to come back.
const REJOIN_LIMIT: Duration = Duration::from_secs(30);
/// Longer, since the gateway before may keep its workers while its last replies finish.
const ADOPTION_LIMIT: Duration = Duration::from_secs(60);
/// A spot pool that has lost one machine is likely to lose the next.
const COOLDOWN: Duration = Duration::from_secs(60);
/// Failures in a row at which a person is told.
const NOTABLE_FAILURES: u32 = 3;

impl Controller {
    /// A machine that an earlier gateway rented. It counts as capacity while it may yet join.
    pub fn adopt(&mut self, now: Timestamp, contract: Contract) {
        let deadline =
            (contract.started_at + self.pools[contract.pool].settings.boot_timeout).max(now + ADOPTION_LIMIT);
        self.decide(now, "adopt", &contract.id, "it was rented before the gateway started".into());
        self.insert(now, contract, State::Booting { deadline });
    }

    /// A machine that is being ended, and counts against the limits until it is gone.
    pub fn adopt_ending(&mut self, now: Timestamp, contract: Contract) {
        self.insert(now, contract, State::Ending);
    }

    /// A machine that aloft did not rent is about to join. False if its pool is full.
    pub fn admit(&mut self, now: Timestamp, contract: Contract) -> bool {
        let present =
            self.in_pool(contract.pool).filter(|other| other.is_connected() && other.contract.id != contract.id);
        let has_room = present.count() < self.pools[contract.pool].settings.max_machines;
        if has_room && !self.machines.contains_key(&contract.id) {
            self.insert(now, contract, State::Booting { deadline: now + REJOIN_LIMIT });
        }
        has_room
    }

    /// False if the machine is not expected. Whatever it had before is forgotten.
    pub fn joined(&mut self, now: Timestamp, id: &str, mut capacity: MachineCapacity, kind: &str) -> bool {
        let Some(machine) = self.machines.get_mut(id) else { return false };
        let pool_state = &mut self.pools[machine.contract.pool];
        let (deadline, reason) = match machine.state {
            State::Booting { deadline } if machine.on_trial => (deadline, "its worker has connected"),
            State::Booting { .. } => (now + pool_state.settings.boot_timeout, "its worker has connected"),
            State::Disconnected { .. } => (now + pool_state.settings.boot_timeout, "its worker has come back"),
            _ => return false,
        };
        capacity.share_out_to_engines();
        pool_state.capacity = capacity.clone();
        (machine.state, machine.capacity, machine.kind) = (State::Loading { deadline }, capacity, kind.into());
        machine.has_new_replicas = true;
        self.update_batch_sizes();
        self.is_table_stale = true;
        self.decide(now, "join", id, reason.into());
        true
    }

    /// Its link broke or fell silent, with this many `requests` on it.
    pub fn disconnected(&mut self, now: Timestamp, id: &str, why: &str, requests: usize) {
        let Some(machine) = self.machines.get(id).filter(|machine| machine.is_connected()) else { return };
        let was_draining = !machine.is_working();
        self.vacate(id);
        self.decide(now, "lost", id, format!("{why}; {requests} requests move"));
        if was_draining {
            self.end(now, id, "it was draining".into());
        } else {
            self.cool_down(now, id);
            self.edit(id).state = State::Disconnected { since: now };
        }
    }

    /// Its cloud will take it back soon. It serves until a successor is ready, or until then.
    pub fn preemption_notice(&mut self, now: Timestamp, id: &str) {
        if self.machines.get(id).is_some_and(Machine::is_working) {
            self.cool_down(now, id);
            self.count_preemption(id);
            self.edit(id).retiring = Some(Retirement::Ending);
            self.decide(now, "replace", id, "its cloud has given notice that it is taking the machine back".into());
        }
    }

    /// Its worker has been told to stop.
    pub fn leaving(&mut self, now: Timestamp, id: &str, requests: usize) {
        if self.machines.get(id).is_some_and(Machine::is_connected) {
            self.vacate(id);
            self.cool_down(now, id);
            self.count_preemption(id);
            self.abandon(now, id, &format!("its worker was told to stop; {requests} requests move"));
        }
    }

    /// Its provider no longer lists it.
    pub fn missing(&mut self, now: Timestamp, id: &str) {
        self.failed(now, id, "its provider no longer has it");
    }

    /// Its provider says that it is not running. A worker that still answers is believed over that.
    pub fn failed(&mut self, now: Timestamp, id: &str, why: &str) {
        if self.machines.get(id).is_some_and(|machine| !machine.is_connected()) {
            self.count_preemption(id);
            self.abandon(now, id, why);
        }
    }

    /// Another worker has joined under its name.
    pub fn superseded(&mut self, now: Timestamp, id: &str) {
        if self.machines.get(id).is_some_and(|machine| !machine.is_connected()) {
            self.end(now, id, "a new worker has joined from the same machine".into());
        }
    }

    pub fn launch_failed(&mut self, now: Timestamp, id: &str, why: &str) {
        self.abandon(now, id, &format!("its provider could not launch it: {why}"));
    }

    /// Nothing of the machine is left, and it costs no more.
    pub fn gone(&mut self, id: &str) {
        self.machines.remove(id);
        self.is_table_stale = true;
    }

    /// At an operator's word.
    pub fn drain(&mut self, now: Timestamp, id: &str) {
        self.retire(now, id, "an operator asked for it".into());
    }

    /// Drains a machine that is working, and ends one that is not.
    pub(super) fn retire(&mut self, now: Timestamp, id: &str, reason: String) {
        match self.machines.get(id) {
            Some(machine) if machine.is_working() => self.start_draining(now, id, reason),
            Some(machine) if !machine.is_connected() => self.end(now, id, reason),
            _ => {}
        }
    }

    pub(super) fn enforce_deadlines(&mut self, now: Timestamp) {
        for id in self.ids(|machine| machine.state != State::Ending) {
            let machine = &self.machines[&id];
            let (pool_state, age) = (&self.pools[machine.contract.pool], since(machine.contract.started_at, now));
            let (pool, boot) = (&pool_state.settings, pool_state.expected_boot());
            let (lifetime, boot_timeout) = (pool.max_lifetime.unwrap_or(Duration::MAX), Span(pool.boot_timeout));
            match machine.state {
                _ if age >= lifetime => {
                    self.end(now, &id, format!("it has reached its max_lifetime of {}", Span(lifetime)))
                }
                State::Booting { deadline } if now >= deadline => {
                    self.abandon(
                        now,
                        &id,
                        &format!("its worker did not join within the boot_timeout of {boot_timeout}"),
                    );
                }
                State::Loading { deadline } if now >= deadline && pool.provider.rents() => {
                    self.abandon(
                        now,
                        &id,
                        &format!("its models did not load within the boot_timeout of {boot_timeout}"),
                    );
                }
                State::Disconnected { since: lost } if since(lost, now) >= REJOIN_LIMIT => {
                    self.abandon(now, &id, &format!("its worker did not come back within {}", Span(REJOIN_LIMIT)));
                }
                // Waiting any longer would cost the requests more than a new machine does.
                State::Disconnected { since: lost }
                    if since(lost, now) >= boot.max(BLIP) && self.is_in_the_way(now, machine) =>
                {
                    self.abandon(
                        now,
                        &id,
                        "its worker is away, requests are waiting, and its successor needs its place",
                    );
                }
                State::Draining { since: began } if self.is_drained(machine) || since(began, now) >= DRAIN_GRACE => {
                    self.end(now, &id, "it has drained".into());
                }
                // Early enough for a successor to boot, with as long again to spare.
                State::Ready
                    if age >= lifetime - (boot * 2 + DRAIN_GRACE).min(lifetime / 2)
                        && machine.retiring != Some(Retirement::Ending) =>
                {
                    self.edit(&id).retiring = Some(Retirement::Ending);
                    self.decide(now, "replace", &id, format!("its max_lifetime of {} is near", Span(lifetime)));
                }
                _ => {}
            }
        }
    }

    pub(super) fn start_draining(&mut self, now: Timestamp, id: &str, reason: String) {
        self.decide(now, "drain", id, reason);
        self.edit(id).state = State::Draining { since: now };
    }

    pub(super) fn end(&mut self, now: Timestamp, id: &str, reason: String) {
        if self.machines[id].state != State::Ending {
            self.vacate(id);
            self.edit(id).state = State::Ending;
            self.decide(now, "end", id, reason);
            self.actions.push(Action::End(id.into()));
        }
    }

    /// Ends a machine that has failed. One that never got ready counts against its pool.
    fn abandon(&mut self, now: Timestamp, id: &str, why: &str) {
        let Some(machine) = self.machines.get(id).filter(|machine| machine.state != State::Ending) else { return };
        let (on_trial, pool_state) = (machine.on_trial, &mut self.pools[machine.contract.pool]);
        if on_trial {
            let before = pool_state.backoff.failures;
            pool_state.backoff.fail(now, Backoff::LAUNCH, &format!("a machine failed: {why}"));
            if before < NOTABLE_FAILURES && pool_state.backoff.failures == NOTABLE_FAILURES {
                let name = pool_state.settings.name.clone();
                let reason = format!(
                    "{NOTABLE_FAILURES} launches in a row have failed, and will be tried less and less often. The latest: {why}"
                );
                self.notify(now, "failing", &name, reason);
            }
        }
        self.end(now, id, why.into());
    }

    fn is_drained(&self, machine: &Machine) -> bool {
        machine.replicas.values().all(|replica| replica.is_drained(self.acknowledged_version))
    }

    fn is_in_the_way(&self, now: Timestamp, machine: &Machine) -> bool {
        let is_stranded = |model: usize| {
            machine.capacity.fits(model)
                && self.models[model].demand.load.unassigned_since.is_some()
                && self.models[model].planned == 0
                && self.serving(model).next().is_none()
                && self.best_pool(now, model, false).is_none()
        };
        self.pools[machine.contract.pool].settings.provider.rents() && (0..self.models.len()).any(is_stranded)
    }

    fn cool_down(&mut self, now: Timestamp, id: &str) {
        let Contract { pool, tier, .. } = self.machines[id].contract;
        if tier == Tier::Spot {
            self.pools[pool].cooldown_until = now + COOLDOWN;
        }
    }

    fn count_preemption(&mut self, id: &str) {
        let machine = self.edit(id);
        let is_wanted = !machine.on_trial && !matches!(machine.state, State::Draining { .. } | State::Ending);
        if machine.contract.tier == Tier::Spot && is_wanted && !std::mem::replace(&mut machine.was_preempted, true) {
            let pool = machine.contract.pool;
            self.pools[pool].preemptions.count += 1.0;
        }
    }

    /// Its requests migrate when the router finds its replicas gone from the table.
    fn vacate(&mut self, id: &str) {
        self.edit(id).replicas.clear();
    }

    fn insert(&mut self, now: Timestamp, contract: Contract, state: State) {
        let (id, capacity) = (Arc::clone(&contract.id), self.pools[contract.pool].capacity.clone());
        self.machines.insert(id, Machine::new(contract, state, capacity, now));
    }
}
