//! Waiting for one of an upstream's `max_requests`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aloft_policy::{Slots, Ticket};
use aloft_types::{ApiError, ErrorKind, Priority};
use parking_lot::Mutex;
use tokio::sync::oneshot;

pub struct Queue {
    name: String,
    capacity: usize,
    state: Mutex<State>,
}

struct State {
    slots: Slots,
    waiting: HashMap<Ticket, oneshot::Sender<()>>,
}

/// A request's place, until this is dropped.
pub struct Slot<'a> {
    queue: &'a Queue,
    ticket: Ticket,
    pub has_waited: bool,
}

impl Queue {
    pub fn new(&aloft_registry::Upstream { ref name, max_requests, max_queue, .. }: &aloft_registry::Upstream) -> Self {
        let state = State { slots: Slots::new(max_requests, max_queue), waiting: HashMap::new() };
        Self { name: name.clone(), capacity: max_requests + max_queue, state: Mutex::new(state) }
    }

    pub async fn wait(&self, workload: &Arc<str>, priority: Priority, limit: Duration) -> Result<Slot<'_>, ApiError> {
        let (slot, turn) = self.enter(workload, priority)?;
        if let Some(turn) = turn
            && tokio::time::timeout(limit, turn).await.is_err()
        {
            let message = format!("the request waited {limit:?} in the queue for `{}`; try again later", self.name);
            return Err(ApiError::retryable(ErrorKind::QueueTimeout, message));
        }
        Ok(slot)
    }

    pub fn waiting(&self) -> usize {
        self.state.lock().waiting.len()
    }

    /// The receiver is there if the request has to wait.
    fn enter(
        &self,
        workload: &Arc<str>,
        priority: Priority,
    ) -> Result<(Slot<'_>, Option<oneshot::Receiver<()>>), ApiError> {
        let mut state = self.state.lock();
        let Some(ticket) = state.slots.enter(workload, priority) else {
            let message =
                format!("the queue for `{}` is full ({} requests); try again shortly", self.name, self.capacity);
            return Err(ApiError::retryable(ErrorKind::QueueFull, message));
        };
        let turn = state.slots.is_waiting(ticket).then(|| {
            let (sender, turn) = oneshot::channel();
            state.waiting.insert(ticket, sender);
            turn
        });
        Ok((Slot { queue: self, ticket, has_waited: turn.is_some() }, turn))
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        state.waiting.remove(&self.ticket);
        if let Some(next) = state.slots.leave(self.ticket).and_then(|next| state.waiting.remove(&next)) {
            // A request that has just given up passes the slot on when its own is dropped.
            let _ = next.send(());
        }
    }
}
