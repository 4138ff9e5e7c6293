//! Sharing each machine's memory among its replicas, as they come and go.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::machine::{Claim, Machine, Phase};
use super::state::{Action, Controller};
use crate::memory::{self, Resident};
use crate::time::since;

/// Where two models want memory that holds only one, each has it for at least this long.
pub(super) const TURN: Duration = Duration::from_secs(10);
/// The memory of an unloaded model goes back to the others only after this. It may soon be wanted again, and taking it
/// back would preempt their sequences.
pub(super) const REGROW_DELAY: Duration = Duration::from_secs(10);

impl Controller {
    /// The memory that a model must have on a machine, whether or not it is there yet.
    pub(super) fn claim(&self, machine: &Machine, model: usize) -> Claim {
        let Some(Some(needs)) = machine.capacity.models.get(model) else { return Claim::default() };
        let longest_sequence = machine.replicas.get(&model).map_or(0, |replica| replica.load.longest_sequence);
        let pinned_bytes = if self.models[model].is_pinned() { needs.context_bytes() } else { 0 };
        Claim { least_bytes: needs.least_bytes(longest_sequence), pinned_bytes }
    }

    /// That of all the models on a machine.
    pub(super) fn claimed(&self, machine: &Machine) -> Claim {
        machine.replicas.keys().fold(Claim::default(), |sum, &model| sum.plus(self.claim(machine, model)))
    }

    /// A replica that shares its machine may have less KV cache than its model's context. When a sequence is too long
    /// for every replica, one of them takes memory from its neighbours, or has one that loads on demand unloaded.
    pub(super) fn make_room_for_long_sequences(&mut self, now: Timestamp) {
        for model in 0..self.models.len() {
            let tokens = self.models[model].demand.load.longest_unassigned;
            if tokens == 0 || self.serving(model).any(|machine| machine.kv_tokens(model) >= tokens) {
                continue;
            }
            let room = |machine: &&Machine| {
                let others = self.claimed(machine).minus(self.claim(machine, model));
                machine.capacity.device.memory_bytes.saturating_sub(others.least_bytes)
            };
            let Some(id) = self.serving(model).max_by_key(room).map(|machine| Arc::clone(&machine.contract.id)) else {
                continue;
            };
            let machine = self.edit(&id);
            machine.reshare_by(now);
            machine.replicas.entry(model).and_modify(|replica| replica.load.longest_sequence = tokens);
            self.evict_beside(now, &id, model);
        }
    }

    /// Tells each worker whose replicas, or their shares, have changed.
    pub(super) fn share_memory(&mut self, now: Timestamp) {
        for (id, machine) in self.machines.iter_mut().filter(|(_, machine)| machine.is_connected()) {
            let has_new_shares = machine.reshare_at.take_if(|at| *at <= now).is_some() && reshare(machine);
            if std::mem::take(&mut machine.has_new_replicas) || has_new_shares {
                self.actions.push(Action::SetReplicas(Arc::clone(id), machine.shares().collect()));
            }
        }
    }

    /// Closes the neighbours of `model` that were needed longest ago, until the rest fit.
    fn evict_beside(&mut self, now: Timestamp, id: &str, model: usize) {
        let machine = &self.machines[id];
        let mut claim = machine.staying_models().fold(Claim::default(), |sum, own| sum.plus(self.claim(machine, own)));
        let may_go = |&other: &usize| {
            let replica = &machine.replicas[&other];
            let has_had_its_turn = replica.spare || since(replica.since, now) >= TURN;
            other != model && replica.phase == Phase::Open && !self.models[other].is_pinned() && has_had_its_turn
        };
        let mut neighbours: Vec<usize> = machine.staying_models().filter(may_go).collect();
        neighbours.sort_by_key(|other| machine.replicas[other].needed_at);
        let mut evicted = Vec::new();
        for other in neighbours {
            if !machine.holds(claim) {
                claim = claim.minus(self.claim(machine, other));
                evicted.push(other);
            }
        }
        for other in evicted {
            let why = format!("a long request for `{}` needs its memory", self.models[model].service.name);
            self.close(now, id, other, why);
        }
    }
}

/// Returns whether any share has changed.
fn reshare(machine: &mut Machine) -> bool {
    let models = Arc::clone(&machine.capacity.models);
    let mut replicas = Vec::new();
    let mut residents = Vec::new();
    for (&model, replica) in &mut machine.replicas {
        if let Some(Some(needs)) = models.get(model) {
            residents.push(Resident { needs, longest_sequence: replica.load.longest_sequence });
            replicas.push(replica);
        }
    }
    let mut has_changed = false;
    for (replica, share) in replicas.into_iter().zip(memory::share(&residents, machine.capacity.device)) {
        has_changed |= replica.share != share;
        replica.share = share;
    }
    has_changed
}
