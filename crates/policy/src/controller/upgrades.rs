//! Replacing rented machines whose workers are older than the gateway, a few at a time.

use jiff::Timestamp;

use super::machine::{Machine, State};
use super::state::Controller;
use crate::routing_table::Retirement;

/// One in this many of a pool's machines is replaced at a time, and at least one.
const MACHINES_PER_REPLACEMENT: usize = 10;

impl Controller {
    /// Says whether the worker that has just joined is older than the gateway.
    pub fn set_outdated(&mut self, now: Timestamp, id: &str, is_outdated: bool) {
        let Some(machine) = self.machines.get_mut(id) else { return };
        machine.is_outdated = is_outdated;
        let pool = machine.contract.pool;
        if !machine.on_trial || std::mem::replace(&mut self.pools[pool].launches_outdated, is_outdated) || !is_outdated
        {
            return;
        }
        for id in self.ids(|other| other.contract.pool == pool && other.retiring == Some(Retirement::Outdated)) {
            self.edit(&id).retiring = None;
        }
        let reason = "its new machines run an older aloft than the gateway, so its old ones are not replaced; \
                      upgrade the aloft that they start with, and then drain one";
        self.notify(now, "outdated", &self.pools[pool].settings.name.clone(), reason.into());
    }

    /// A machine that is chosen serves until others can do its work, as one does near its `max_lifetime`.
    pub(super) fn replace_outdated(&mut self, now: Timestamp) {
        let is_due = |machine: &Machine| {
            let pool = &self.pools[machine.contract.pool];
            let may_replace = pool.settings.provider.rents() && !pool.launches_outdated;
            machine.is_outdated && may_replace && machine.state == State::Ready && machine.retiring.is_none()
        };
        for id in self.ids(is_due) {
            let pool = self.machines[&id].contract.pool;
            let is_changing = |machine: &&Machine| machine.state != State::Ready || machine.retiring.is_some();
            let most = (self.in_pool(pool).count() / MACHINES_PER_REPLACEMENT).max(1);
            if self.in_pool(pool).filter(is_changing).count() < most {
                self.edit(&id).retiring = Some(Retirement::Outdated);
                self.decide(now, "replace", &id, "its worker is older than the gateway".into());
            }
        }
    }
}
