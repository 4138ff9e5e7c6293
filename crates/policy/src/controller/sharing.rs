//! Sharing each machine's memory among its replicas, as they come and go.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::machine::{Claim, Machine, Phase};
use super::state::{Action, Controller};
use crate::memory::{self, Resident};

/// Where two models want memory that holds only one, each has it for at least this long.
pub(super) const TURN: Duration = Duration::from_secs(10);
/// Where a long sequence is at stake, an evicted replica's requests get this long to finish. A long prefill that was
/// cut off at every turn would never end.
pub(super) const EVICTION_GRACE: Duration = Duration::from_secs(300);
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
    /// for every replica, one of them takes memory from its neighbours, or has those that load on demand unloaded.
    /// The model whose requests have waited longest goes first, and no running sequence loses its memory.
    pub(super) fn make_room_for_long_sequences(&mut self, now: Timestamp) {
        let mut waiting: Vec<usize> = (0..self.models.len()).collect();
        waiting.retain(|&model| self.models[model].demand.load.longest_unassigned > 0);
        waiting.sort_by_key(|&model| self.waiting_rank(model));
        for model in waiting {
            let tokens = self.models[model].demand.load.longest_unassigned;
            let room = |machine: &&Machine| {
                let others = self.claimed(machine).minus(self.claim(machine, model));
                let free_bytes = machine.capacity.device.memory_bytes.saturating_sub(others.least_bytes);
                (machine.has_cache_for(model, tokens), free_bytes)
            };
            let Some(machine) = self.serving(model).max_by_key(room) else { continue };
            let Some(needs) = machine.capacity.needs(model) else { continue };
            let more_bytes = needs.least_bytes(tokens).saturating_sub(self.claim(machine, model).least_bytes);
            let more = Claim { least_bytes: more_bytes, pinned_bytes: 0 };
            let id = Arc::clone(&machine.contract.id);
            if machine.holds(self.claimed(machine).plus(more)) {
                self.reserve_kv_tokens(now, &id, model, tokens);
            } else {
                self.evict_beside(now, &id, model, more);
            }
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

    /// The least has waited longest for a replica.
    fn waiting_rank(&self, model: usize) -> (bool, Timestamp, usize) {
        let load = &self.models[model].demand.load;
        (load.longest_unassigned == 0, load.unassigned_since.unwrap_or(Timestamp::MAX), model)
    }

    /// It holds until the router's next report, which has the sequence itself if it has been assigned by then.
    fn reserve_kv_tokens(&mut self, now: Timestamp, id: &str, model: usize, tokens: usize) {
        let machine = self.edit(id);
        if !machine.has_cache_for(model, tokens) {
            machine.reshare_by(now);
        }
        if let Some(replica) = machine.replicas.get_mut(&model) {
            replica.load.longest_sequence = replica.load.longest_sequence.max(tokens);
        }
    }

    /// Closes the neighbours of `model` that were needed longest ago, so that it can have `more`. It closes none if
    /// that would not be enough.
    fn evict_beside(&mut self, now: Timestamp, id: &str, model: usize, more: Claim) {
        let machine = &self.machines[id];
        let mut claim = machine.staying_models().fold(more, |sum, own| sum.plus(self.claim(machine, own)));
        let may_go = |&other: &usize| {
            machine.replicas[&other].phase == Phase::Open
                && !self.models[other].is_pinned()
                && self.waiting_rank(other) > self.waiting_rank(model)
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
        if machine.holds(claim) {
            for other in evicted {
                let why = format!("a long request for `{}` needs its memory", self.models[model].service.name);
                self.close(now, id, other, why, EVICTION_GRACE);
            }
        }
    }

    /// Whether a replica's sequences need more than its smallest KV cache.
    pub(super) fn has_long_sequence(&self, machine: &Machine, model: usize) -> bool {
        machine.capacity.needs(model).is_some_and(|needs| self.claim(machine, model).least_bytes > needs.least_bytes(0))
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
