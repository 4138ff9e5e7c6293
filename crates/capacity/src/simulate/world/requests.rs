//! A request's path, in the gateway's order.

use std::time::Duration;

use aloft_policy::{RequestId, Size, Unrouted};
use aloft_types::model::PAGE_TOKENS;
use aloft_types::{DeviceTime, ErrorKind, PrefixHashes, Usage};
use jiff::Timestamp;

use super::{ModelState, Scaler, World, fit};
use crate::outcome::Outcome;
use crate::simulate::engine::{Request, Steps};
use crate::simulate::events::Event;
use crate::simulate::setting::Fit;
use crate::traffic::{Prefix, RequestSpec};

impl World<'_> {
    pub(super) fn arrive(&mut self, model: usize, spec: RequestSpec) {
        if let Scaler::Threshold(threshold) = &mut self.scaler {
            threshold.count_request();
        }
        let ModelState { queue, patience, context, .. } = &mut self.models[model];
        let permit = match queue.enter(&self.fleet.router.table().coverage(model), &self.arrival) {
            Ok(permit) => permit,
            Err(error) => return self.refuse(model, &spec, error.kind),
        };
        let RequestSpec { input_tokens, output_tokens, .. } = spec;
        let admitted = if input_tokens + output_tokens > *context {
            Err(ErrorKind::ContextLengthExceeded)
        } else {
            let prefixes = spec.prefix.as_ref().map(|prefix| prefixes(prefix, input_tokens)).unwrap_or_default();
            let size = Size { sequences: 1, input_tokens, output_tokens, prefixes, ..Size::default() };
            queue.admit(permit, size, *patience).map_err(|error| error.kind)
        };
        match admitted {
            Ok(admitted) => {
                let id = self.fleet.router.arrive(self.events.clock(), admitted.request);
                let request = Request::new(id, model, permit, spec);
                self.fleet.router.require_kv_tokens(id, request.kv_tokens());
                self.assign_or_wait(request);
            }
            Err(kind) => {
                queue.leave(permit);
                self.refuse(model, &spec, kind);
            }
        }
    }

    fn refuse(&mut self, model: usize, spec: &RequestSpec, kind: ErrorKind) {
        if kind.is_refusal_for_capacity() {
            self.fleet.router.count_refusal(model);
        }
        self.fall_back(model, spec, kind);
    }

    fn assign_or_wait(&mut self, request: Request) {
        let Some((request, until)) = self.try_assign(request) else { return };
        match until {
            Some(until) => self.events.schedule_at(until, Event::Review(request.id)),
            None => self.hurry(),
        }
        let deadline = self.events.now() + self.wait_limit(request.model);
        self.unassigned.insert(request.id, (request, deadline));
    }

    pub(super) fn ask_again(&mut self, id: RequestId) {
        if let Some((request, deadline)) = self.unassigned.remove(&id)
            && let Some((request, _)) = self.try_assign(request)
        {
            self.unassigned.insert(id, (request, deadline));
        }
    }

    pub(super) fn send_dispatched(&mut self) {
        for id in self.fleet.router.take_dispatched() {
            self.ask_again(id);
        }
    }

    /// Gives the request back if no replica can take it, with the time at which it is to ask again.
    fn try_assign(&mut self, request: Request) -> Option<(Request, Option<Timestamp>)> {
        let now = self.events.now();
        loop {
            let route = match self.fleet.router.route(self.events.clock(), request.id, &[]) {
                Ok(route) => route,
                Err(Unrouted::Waiting { until }) => return Some((request, until)),
                Err(Unrouted::Shed { .. }) => {
                    self.fail(request, ErrorKind::Overloaded);
                    return None;
                }
            };
            let number = self.cloud.number(&route.machine);
            let Some(number) = number.filter(|&number| self.cloud.machines[number].worker.has(request.model)) else {
                // It has gone since the table was made.
                self.fleet.router.suspend(route.replica);
                continue;
            };
            if self.queue_deadline(&request) <= now {
                self.fail(request, ErrorKind::QueueTimeout);
                return None;
            }
            self.assigned.insert(request.id, (number, request.model));
            if let Some(end) = self.cloud.machines[number].worker.add(now, request) {
                self.events.schedule(end, Event::StepsEnd(number));
            }
            return None;
        }
    }

    fn wait_limit(&self, model: usize) -> f64 {
        self.models[model].patience.wait_limit.as_secs_f64()
    }

    pub(super) fn take_from_worker(&mut self, id: RequestId) -> Option<Request> {
        let (number, _) = self.assigned.remove(&id)?;
        self.cloud.machines[number].worker.take(id)
    }

    /// The request has left its replica, and goes on from the tokens that it has.
    pub(super) fn migrate(&mut self, mut request: Request) {
        let clock = self.events.clock();
        if request.generated > request.reported {
            self.fleet.router.advance(clock, request.id, 0, request.generated - request.reported);
            request.reported = request.generated;
        }
        self.fleet.router.release(clock, request.id);
        self.assign_or_wait(request);
    }

    /// By when it must have its first step.
    fn queue_deadline(&self, request: &Request) -> f64 {
        if request.has_begun { f64::INFINITY } else { request.spec.due + self.wait_limit(request.model) }
    }

    /// Fails the requests that have waited too long for a replica or for a first step.
    pub(super) fn enforce_deadlines(&mut self) {
        let now = self.events.now();
        // No request that has yet to come can time out before this.
        let mut next = (0..self.models.len()).map(|model| now + self.wait_limit(model)).fold(f64::MAX, f64::min);
        let mut expired = Vec::new();
        for machine in self.cloud.running() {
            for request in machine.worker.waiting() {
                match self.queue_deadline(request) {
                    deadline if deadline <= now => expired.push(request.id),
                    deadline => next = next.min(deadline),
                }
            }
        }
        for id in expired {
            if let Some(request) = self.take_from_worker(id) {
                self.fail(request, ErrorKind::QueueTimeout);
            }
        }
        let expired: Vec<_> = self.unassigned.extract_if(.., |_, (_, deadline)| *deadline <= now).collect();
        for (_, (request, _)) in expired {
            self.fail(request, ErrorKind::NoWorker);
        }
        for (request, deadline) in self.unassigned.values() {
            let first_step = self.queue_deadline(request);
            next = next.min(if first_step > now { first_step } else { *deadline });
        }
        self.events.schedule(next, Event::Deadline);
    }

    pub(super) fn end_steps(&mut self, number: usize) {
        let now = self.events.now();
        let clock = self.events.clock();
        let machine = &mut self.cloud.machines[number];
        if !machine.is_up {
            return;
        }
        let prefilled = |request: &Request, tokens| {
            self.models[request.model].queue.start(request.permit);
            self.fleet.router.advance(clock, request.id, tokens, 0);
            // Decode begins. The router may have expected more prefill, where it did not know of a cached prefix.
            if request.spec.prefix.is_some() && request.pending_prefill_tokens() == 0 {
                self.fleet.router.advance(clock, request.id, 0, 0);
            }
        };
        let mut finished = Vec::new();
        // The event of steps that have been cut short is still due, and ends nothing.
        let Some((model, steps)) = machine.worker.end(now, prefilled, &mut finished) else { return };
        let step_time = Duration::from_secs_f64(steps.seconds);
        self.fleet.controller.observe_equal_steps(&machine.id, model, steps.count, steps.tokens, step_time);
        if let Some(end) = machine.worker.begin(now) {
            self.events.schedule(end, Event::StepsEnd(number));
        }
        for request in finished {
            self.finish(number, request, steps);
        }
    }

    fn finish(&mut self, number: usize, request: Request, last_steps: Steps) {
        let now = self.events.now();
        let clock = self.events.clock();
        let Request { id, model, permit, first_token_at, cached_tokens, reported, .. } = request;
        let RequestSpec { due, input_tokens, output_tokens, .. } = request.spec;
        self.fleet.router.advance(clock, id, 0, output_tokens - reported);
        self.fleet.router.finish(clock, id);
        self.assigned.remove(&id);

        let Fit { profile, throughput, .. } = fit(self.setting, self.cloud.machines[number].pool, model);
        let usage =
            Usage { prompt_tokens: input_tokens, cached_tokens, completion_tokens: output_tokens, ..Usage::default() };
        let prefill_tokens = input_tokens - cached_tokens;
        let time = DeviceTime {
            input: Duration::from_secs_f64(profile.prefill_seconds(cached_tokens, prefill_tokens)),
            output: Duration::from_secs_f64(last_steps.seconds / last_steps.tokens as f64 * output_tokens as f64),
            prefill_tokens,
            ..DeviceTime::default()
        };
        self.models[model].queue.learn(permit, &usage, time);
        self.models[model].queue.leave(permit);

        if due >= self.start {
            self.cloud.machines[number].used_seconds += throughput.recip();
            let latency = |at: f64| at - due + profile.overhead_ms / 1e3;
            let outcome = Outcome {
                due: due - self.start,
                first_token: latency(first_token_at.unwrap_or(now)),
                last_token: latency(now),
                input_tokens,
                cached_tokens,
                output_tokens,
                ..Outcome::default()
            };
            self.record(model, &outcome);
        }
    }

    fn fail(&mut self, request: Request, kind: ErrorKind) {
        self.fleet.router.finish(self.events.clock(), request.id);
        self.models[request.model].queue.leave(request.permit);
        if request.first_token_at.is_none() {
            self.fall_back(request.model, &request.spec, kind);
        } else {
            self.record_failure(request.model, &request.spec, kind);
        }
    }

    fn fall_back(&mut self, model: usize, spec: &RequestSpec, kind: ErrorKind) {
        let Some(fallback) =
            self.setting.fallback_of(model).filter(|_| kind.allows_fallback() && spec.due >= self.start)
        else {
            return self.record_failure(model, spec, kind);
        };
        let RequestSpec { due, input_tokens, output_tokens, .. } = *spec;
        self.fallback.requests += 1;
        self.fallback.billed_usd += fallback.prices().cost(input_tokens, 0, output_tokens).usd();
        let first_token = self.events.now() - due + fallback.first_token;
        let last_token = first_token + fallback.per_token * (output_tokens - 1) as f64;
        let due = due - self.start;
        self.record(
            model,
            &Outcome { due, first_token, last_token, input_tokens, output_tokens, ..Outcome::default() },
        );
    }
}

fn prefixes(prefix: &Prefix, input_tokens: usize) -> PrefixHashes {
    let pages = (prefix.blocks.len() * prefix.block_tokens).min(input_tokens) / PAGE_TOKENS;
    let block_of = |page: usize| prefix.blocks[((page + 1) * PAGE_TOKENS - 1) / prefix.block_tokens];
    (0..pages).map(|page| block_of(page).rotate_left(24) ^ page as u64).collect()
}
