//! Requests that find every replica full, on a fleet that can grow.
//!
//! Queueing them on the workers would make each later request late too. So the router holds them, and gives room to
//! those that can still meet the TTFT target first. In an overload, only the excess is then late or refused.

use std::time::Duration;

use jiff::Timestamp;

use super::state::{InFlight, Overflow, RequestId, Router, Unrouted};
use crate::time::since;

/// A request that is late anyway may fill a replica this far. The rest is for those that are not.
const LATE_FULLNESS: f64 = 0.95;
/// A request counts as in time if its estimated TTFT is within this share of the target. The estimate errs low.
const IN_TIME_SHARE: f64 = 0.75;
/// A request that may be bridged is held for this share of the TTFT target. The rest is for its fallback.
const BRIDGE_SHARE: f64 = 0.5;
/// With no overload, a request that is held for this long is too large to find room, and queues on a worker.
const MAX_HOLD_WITHOUT_OVERLOAD: Duration = Duration::from_secs(10);
/// When room comes free, this many requests that do not fit in it are passed over.
const MAX_PASSED_OVER: usize = 8;
/// The bounds of `Retry-After`. OpenAI's clients ignore more than a minute.
const RETRY_AFTER: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];
/// For a machine that is overdue, as the first of a pool always is until a boot has been measured.
const OVERDUE_RETRY_AFTER: Duration = Duration::from_secs(10);

impl Router {
    /// The held requests that have been given a replica since the last call. Each must call [`Self::route`] again.
    pub fn take_dispatched(&mut self) -> Vec<RequestId> {
        std::mem::take(&mut self.dispatched)
    }

    /// A workload within its fair share is never held, since a worker's queue puts it ahead of a flood.
    pub(super) fn may_hold(&self, in_flight: &InFlight) -> bool {
        let (request, routes) = (&in_flight.request, &self.table.models[in_flight.request.model]);
        let is_new = in_flight.arrived_at.is_some() && in_flight.kind.is_none();
        request.overflow != Overflow::Queue
            && !request.is_within_fair_share
            && is_new
            && !routes.open.is_empty()
            && (routes.can_grow || routes.is_growing)
    }

    pub(super) fn hold(&mut self, id: RequestId) {
        let Some(in_flight) = self.requests.get_mut(&id) else { return };
        in_flight.is_held = true;
        self.models[in_flight.request.model].held.in_time.insert((in_flight.request.priority, id));
    }

    pub(super) fn stop_holding(&mut self, id: RequestId) {
        if let Some(in_flight) = self.requests.get_mut(&id).filter(|in_flight| in_flight.is_held) {
            in_flight.is_held = false;
            self.models[in_flight.request.model].held.remove(in_flight.request.priority, id);
        }
    }

    /// `None` if a held request is to queue on a worker after all.
    pub(super) fn review(&mut self, now: Timestamp, id: RequestId) -> Option<Unrouted> {
        let in_flight = &self.requests[&id];
        let arrived_at = in_flight.arrived_at.filter(|_| self.may_hold(in_flight))?;
        let routes = &self.table.models[in_flight.request.model];
        let ttft_target = routes.batching.slo.first_token;
        let deadline = match in_flight.request.overflow {
            Overflow::Queue => return None,
            Overflow::Bridge => arrived_at + ttft_target.mul_f64(BRIDGE_SHARE),
            Overflow::Hold(limit) if routes.is_overloaded => {
                let is_relieved = routes.next_ready_at.is_none_or(|ready_at| ready_at <= arrived_at + limit);
                arrived_at + if is_relieved { limit } else { limit.min(ttft_target) }
            }
            Overflow::Hold(limit) => {
                let until = arrived_at + MAX_HOLD_WITHOUT_OVERLOAD.min(limit / 3);
                return (now < until).then_some(Unrouted::Waiting { until: Some(until) });
            }
        };
        Some(if now < deadline { Unrouted::Waiting { until: Some(deadline) } } else { self.shed(now, id) })
    }

    /// With no replica at all, a request that may be bridged does not wait for a machine to boot.
    pub(super) fn without_replica(&mut self, now: Timestamp, id: RequestId) -> Unrouted {
        let InFlight { request, arrived_at, .. } = &self.requests[&id];
        let is_booting = self.table.models.get(request.model).is_some_and(|routes| routes.next_ready_at.is_some());
        if request.overflow == Overflow::Bridge && arrived_at.is_some() && is_booting {
            self.shed(now, id)
        } else {
            Unrouted::Waiting { until: None }
        }
    }

    /// Gives a replica the held requests that it has room for.
    pub(super) fn dispatch(&mut self, now: Timestamp, place: usize) {
        let model = self.table.replicas[place].model;
        if self.models[model].held.is_empty() || !self.is_healthy(now, place) {
            return;
        }
        let ttft_target = self.table.models[model].batching.slo.first_token.as_secs_f64() * IN_TIME_SHARE;
        let mut passed_over = 0;
        for key in Vec::from_iter(self.models[model].held.in_time.iter().copied()) {
            let in_flight = &self.requests[&key.1];
            let waited = in_flight.arrived_at.map_or(0.0, |arrived_at| since(arrived_at, now).as_secs_f64());
            let score = self.score(in_flight, place);
            let own_seconds = self.table.replicas[place].step_time.seconds(score.load.pending_prefill_tokens);
            if waited + own_seconds > ttft_target {
                let held = &mut self.models[model].held;
                held.late.extend(held.in_time.take(&key));
            } else if score.queueing <= 1.0
                && waited + score.ttft_seconds <= ttft_target
                && self.can_take(place, in_flight)
            {
                self.assign(now, key.1, place, score.load);
                self.dispatched.push(key.1);
            } else if passed_over == MAX_PASSED_OVER {
                return;
            } else {
                passed_over += 1;
            }
        }
        if passed_over == 0 {
            self.dispatch_late(now, place);
        }
    }

    fn dispatch_late(&mut self, now: Timestamp, place: usize) {
        let model = self.table.replicas[place].model;
        loop {
            let oldest = self.models[model].held.late.iter().take(MAX_PASSED_OVER);
            let takeable = oldest.filter(|(_, id)| self.can_take(place, &self.requests[id]));
            let mut scores = takeable.map(|&(_, id)| (id, self.score(&self.requests[&id], place)));
            let Some((id, score)) = scores.find(|(_, score)| score.queueing <= LATE_FULLNESS) else { return };
            self.assign(now, id, place, score.load);
            self.dispatched.push(id);
        }
    }

    fn shed(&mut self, now: Timestamp, id: RequestId) -> Unrouted {
        self.stop_holding(id);
        let request = &self.requests[&id].request;
        let activity = &mut self.models[request.model].activity;
        if request.overflow == Overflow::Bridge {
            activity.bridged += 1;
        } else {
            activity.started += 1;
            activity.started_late += 1;
        }
        let wait = self.table.models[request.model].next_ready_at.map(|ready_at| since(now, ready_at));
        let wait = wait.map(|wait| if wait.is_zero() { OVERDUE_RETRY_AFTER } else { wait });
        Unrouted::Shed { retry_after: wait.unwrap_or_default().clamp(RETRY_AFTER[0], RETRY_AFTER[1]) }
    }
}
