//! Which of llama-server's slots runs each job.
//!
//! A slot keeps its last prompt, and llama-server has no salt to tell whose that is. So the worker chooses the slots, and
//! lets a job reuse one's cache only after its own workload. Jobs wait here, which also puts them in order of priority.

use std::collections::BTreeMap;
use std::sync::Arc;

use aloft_types::{PrefixHashes, Priority};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::progress::JobId;

#[derive(Default)]
pub struct Slots(Mutex<State>);

#[derive(Default)]
struct State {
    slots: Vec<Slot>,
    waiting: BTreeMap<Turn, Arc<Notify>>,
}

/// The least goes first.
type Turn = (Priority, JobId);

#[derive(Default, Clone)]
struct Slot {
    is_taken: bool,
    /// Whose prompt it has. `None` where that is not certain.
    workload: Option<Arc<str>>,
    prefixes: PrefixHashes,
    last_job: JobId,
}

/// A job's place in the queue, and then its slot, until this is dropped.
pub struct Lease<'a> {
    slots: &'a Slots,
    turn: Turn,
    workload: Arc<str>,
    pub slot: Option<usize>,
    pub may_reuse_cache: bool,
}

impl Slots {
    pub fn set_count(&self, count: usize) {
        self.0.lock().slots.resize(count, Slot::default());
    }

    pub async fn lease(&self, turn: Turn, workload: &Arc<str>, prefixes: PrefixHashes) -> Lease<'_> {
        let mut lease = Lease { slots: self, turn, workload: Arc::clone(workload), slot: None, may_reuse_cache: false };
        let wake = Arc::new(Notify::new());
        self.0.lock().waiting.insert(turn, Arc::clone(&wake));
        while !lease.try_take(&prefixes) {
            wake.notified().await;
        }
        lease
    }
}

impl Lease<'_> {
    /// The server has begun on the job. Until then the slot may still have another workload's prompt.
    pub fn confirm(&self) {
        if let Some(slot) = self.slot {
            self.slots.0.lock().slots[slot].workload = Some(Arc::clone(&self.workload));
        }
    }

    /// Takes the free slot with most of its prompt, or else the one that was used longest ago.
    fn try_take(&mut self, prefixes: &PrefixHashes) -> bool {
        let state = &mut *self.slots.0.lock();
        let is_next = state.waiting.keys().next() == Some(&self.turn);
        let free = state.slots.iter_mut().enumerate().filter(|(_, slot)| is_next && !slot.is_taken);
        let best =
            free.max_by_key(|(_, slot)| (slot.prefixes.shared_pages(prefixes), std::cmp::Reverse(slot.last_job)));
        let Some((index, slot)) = best else { return false };
        let workload = slot.workload.take().filter(|last| *last == self.workload);
        (self.slot, self.may_reuse_cache) = (Some(index), workload.is_some());
        *slot = Slot { is_taken: true, workload, prefixes: prefixes.clone(), last_job: self.turn.1 };
        state.waiting.remove(&self.turn);
        state.wake_next();
        true
    }
}

impl State {
    fn wake_next(&self) {
        if let Some(next) = self.waiting.values().next() {
            next.notify_one();
        }
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut state = self.slots.0.lock();
        state.waiting.remove(&self.turn);
        if let Some(slot) = self.slot {
            state.slots[slot].is_taken = false;
        }
        state.wake_next();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn lease<'a>(
        slots: &'a Slots,
        priority: Priority,
        job: JobId,
        workload: &str,
    ) -> impl Future<Output = Lease<'a>> + use<'a> {
        let workload: Arc<str> = workload.into();
        async move { slots.lease((priority, job), &workload, PrefixHashes::of(&workload, &[7; 64])).await }
    }

    #[test]
    fn a_cache_is_reused_only_by_the_workload_that_is_known_to_have_filled_it() {
        let slots = Slots::default();
        slots.set_count(1);
        let may_reuse = |job, workload, has_begun: bool| {
            let lease = lease(&slots, Priority::Interactive, job, workload).now_or_never().unwrap();
            has_begun.then(|| lease.confirm());
            lease.may_reuse_cache
        };
        assert!(!may_reuse(1, "a", true) && may_reuse(2, "a", true));
        assert!(!may_reuse(3, "b", false) && !may_reuse(4, "b", true) && may_reuse(5, "b", true));
    }

    #[test]
    fn a_free_slot_goes_to_the_highest_priority_and_past_a_job_that_has_left() {
        let slots = Slots::default();
        slots.set_count(1);
        let running = lease(&slots, Priority::Interactive, 1, "a").now_or_never();
        let mut background = Box::pin(lease(&slots, Priority::Background, 2, "a"));
        let mut critical = Box::pin(lease(&slots, Priority::Critical, 3, "a"));
        assert!(background.as_mut().now_or_never().is_none() && critical.as_mut().now_or_never().is_none());
        drop(running);
        assert!(background.as_mut().now_or_never().is_none());
        drop(critical);
        assert!(background.now_or_never().is_some());
    }
}
