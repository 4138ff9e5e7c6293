//! A request's side of the fleet: being assigned a replica, and hearing from it.

use std::sync::Arc;
use std::time::Duration;

use aloft_fleet::Host;
use aloft_policy::{Health, ReplicaId, RequestId, Route, RouteRequest, Unrouted, since};
use aloft_types::DeviceTime;
use aloft_types::protocol::{Sequence, SequenceId, TokenBytes, Update};
use jiff::Timestamp;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};

use super::link::{Delivery, Link, Recipient};
use super::routing::{Routing, Workers};

/// A worker obeys a cancel between steps. One that takes longer than this gets no more requests until it does.
const CANCEL_LIMIT: Duration = Duration::from_secs(10);
/// Longer than a worker's own watchdog, which closes the link of one that has hung.
const LATE_USAGE_LIMIT: Duration = Duration::from_secs(150);
const MAX_DELIVERIES_AT_ONCE: usize = 1024;

/// A request that counts as demand, until this is dropped.
pub struct InFlight<'a> {
    workers: &'a Workers,
    id: RequestId,
    model: usize,
    is_batch_line: bool,
}

/// A replica that a request is about to be sent to.
pub struct Assignment {
    pub route: Route,
    link: Arc<Link>,
    recipient: Recipient,
    deliveries: UnboundedReceiver<Delivery>,
}

/// Some of a request's sequences, on one replica. Dropping it cancels them.
pub struct Attempt {
    pub host: Arc<Host>,
    pub replica: ReplicaId,
    link: Arc<Link>,
    /// Each sequence's number in the request, and its id on this link.
    sequences: Vec<(usize, SequenceId)>,
    deliveries: UnboundedReceiver<Delivery>,
    cancelled_at: Option<Instant>,
}

impl Workers {
    pub fn count_refusal(&self, model: usize) {
        self.routing.0.lock().router.count_refusal(model);
    }
}

impl<'a> InFlight<'a> {
    pub fn new(workers: &'a Workers, request: RouteRequest) -> Self {
        let (model, is_batch_line) = (request.model, request.is_batch_line);
        let id = workers.routing.0.lock().router.arrive(Timestamp::now(), request);
        Self { workers, id, model, is_batch_line }
    }

    /// Waits for a replica whose KV cache holds a sequence of `kv_tokens`. Only the router limits the wait, when it sheds
    /// the request in an overload; the error is then the time after which to try again.
    pub async fn assign(&self, kv_tokens: usize, failed_on: &[ReplicaId]) -> Result<Assignment, Duration> {
        let mut has_hurried = false;
        loop {
            let (waiter, next_chance) = oneshot::channel();
            match self.try_assign(kv_tokens, failed_on, waiter) {
                Ok(assignment) => return Ok(assignment),
                Err(Unrouted::Shed { retry_after }) => return Err(retry_after),
                Err(Unrouted::Waiting { until: Some(until) }) => {
                    _ = timeout(since(Timestamp::now(), until), next_chance).await
                }
                Err(Unrouted::Waiting { until: None }) => {
                    if !std::mem::replace(&mut has_hurried, true) {
                        self.workers.control.hurry();
                    }
                    let _ = next_chance.await;
                }
            }
        }
    }

    /// See [`aloft_policy::Router::advance`].
    pub fn advance(&self, prefilled: usize, decoded: usize) {
        let mut state = self.workers.routing.0.lock();
        state.router.advance(Timestamp::now(), self.id, prefilled, decoded);
        state.wake_dispatched();
    }

    /// The request has left its replica, unfinished. `stale` is that replica, if it was not as the table had it.
    pub fn release(&self, stale: Option<ReplicaId>) {
        let router = &mut self.workers.routing.0.lock().router;
        router.release(Timestamp::now(), self.id);
        if let Some(replica) = stale {
            router.suspend(replica);
        }
    }

    /// If there is no replica for it, `waiter` hears when there may be.
    fn try_assign(
        &self,
        kv_tokens: usize,
        failed_on: &[ReplicaId],
        waiter: oneshot::Sender<()>,
    ) -> Result<Assignment, Unrouted> {
        let (state, now) = (&mut *self.workers.routing.0.lock(), Timestamp::now());
        state.router.require_kv_tokens(self.id, kv_tokens);
        loop {
            let route = match state.router.route(now, self.id, failed_on) {
                Ok(route) => route,
                Err(unrouted) => {
                    state.waiting.insert(self.id, (self.model, waiter));
                    return Err(unrouted);
                }
            };
            let Some(link) = state.links.get(&route.machine).cloned() else {
                // Its link has closed since the table was made.
                state.router.suspend(route.replica);
                continue;
            };
            let (sender, deliveries) = unbounded_channel();
            state.attempts.insert(self.id, sender.downgrade());
            let recipient = Recipient { model: self.model, is_batch_line: self.is_batch_line, deliveries: sender };
            return Ok(Assignment { route, link, recipient, deliveries });
        }
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        let mut state = self.workers.routing.0.lock();
        state.attempts.remove(&self.id);
        state.waiting.remove(&self.id);
        state.router.finish(Timestamp::now(), self.id);
        state.wake_dispatched();
    }
}

impl Assignment {
    /// Each sequence comes with its number in the request. `vocabulary` is for a request with a grammar.
    pub fn start(self, sequences: Vec<(usize, Sequence)>, vocabulary: Option<&Arc<TokenBytes>>) -> Attempt {
        let Self { route, link, recipient, deliveries } = self;
        let (host, sequences) = (link.host(), link.start(sequences, vocabulary, recipient));
        Attempt { host, replica: route.replica, link, sequences, deliveries, cancelled_at: None }
    }
}

impl Attempt {
    /// Waits for the next deliveries. False once the worker has let go of every sequence, or is lost.
    pub async fn receive(&mut self, deliveries: &mut Vec<Delivery>) -> bool {
        self.deliveries.recv_many(deliveries, MAX_DELIVERIES_AT_ONCE).await > 0
    }

    pub fn cancel_one(&self, number: usize) {
        self.link.cancel(self.sequences.iter().filter(|(own, _)| *own == number).map(|(_, id)| *id));
    }

    pub fn cancel(&mut self) {
        if self.cancelled_at.is_none() {
            self.cancelled_at = Some(Instant::now());
            self.link.cancel(self.sequences.iter().map(|(_, id)| *id));
        }
    }

    /// For an attempt that its request has stopped waiting for. It returns the time that the worker goes on to report,
    /// and keeps the replica ejected for as long as the cancel is overdue.
    pub async fn collect_late_usage(mut self, routing: &Routing) -> DeviceTime {
        self.cancel();
        let cancelled_at = self.cancelled_at.unwrap_or_else(Instant::now);
        let mut used = DeviceTime::default();
        if timeout_at(cancelled_at + CANCEL_LIMIT, self.sum_usage(&mut used)).await.is_err() {
            routing.update_health(self.replica, Health::begin_stall);
            let _ = timeout_at(cancelled_at + LATE_USAGE_LIMIT, self.sum_usage(&mut used)).await;
            routing.update_health(self.replica, Health::end_stall);
        }
        used
    }

    async fn sum_usage(&mut self, used: &mut DeviceTime) {
        while let Some(delivery) = self.deliveries.recv().await {
            if let Delivery::Update(_, Update::Used(time)) = delivery {
                *used += time;
            }
        }
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.cancel();
    }
}
