//! One attempt on one replica: its updates in, events out, until it ends or the request stops waiting for it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use aloft_fleet::Host;
use aloft_policy::FaultSource;
use aloft_policy::Patience;
use aloft_types::protocol::{ADAPTER_FAILED, Ending, Update};
use aloft_types::{ApiError, DeviceTime, ErrorKind, Event};
use aloft_wire::upstream::refusal;
use tokio::time::{Instant, sleep, sleep_until};

use super::choice::{Choice, Flow};
use super::model::{NativeModel, QueuePermit};
use crate::backend::request::{Context, Fault, Retry};
use crate::metering::MachineUsage;
use crate::workers::{Attempt, Delivery, InFlight};

/// Once a request has begun it may go this long without a step, as after preemption, however short
/// its wait limit is, unless it can still fall back.
const LEAST_PAUSE_LIMIT: Duration = Duration::from_secs(300);
/// A batch's line is then tried again, on whichever version of its model is current.
const LINE_WAIT_LIMIT: Duration = Duration::from_secs(60);
/// A worker reports the last of a cancelled request's time after its step. The request waits this long for that, so
/// that its cost is whole. What comes later is billed apart. It waits less if a client is waiting for more tokens.
const USAGE_WAIT: Duration = Duration::from_secs(10);
const USAGE_WAIT_BEFORE_RETRY: Duration = Duration::from_secs(1);

/// What a request keeps from one attempt to the next.
pub struct Generation<'a> {
    pub model: &'a NativeModel,
    pub context: Context<'a>,
    pub permit: QueuePermit<'a>,
    /// Every choice of the first prompt, then every choice of the next.
    pub choices: Vec<Box<dyn Choice + 'a>>,
    pub machines: Vec<MachineTime>,
    /// The tokens and the vectors so far.
    pub outputs: usize,
    /// For a first step, or for a replica.
    wait_limit: Duration,
    admitted_at: Instant,
    has_begun: bool,
}

/// One machine's part so far.
pub struct MachineTime {
    pub host: Arc<Host>,
    pub used: DeviceTime,
    pub output_tokens: usize,
}

struct Run<'r, 'a> {
    generation: &'r mut Generation<'a>,
    in_flight: &'r InFlight<'a>,
    attempt: Attempt,
    /// Its place in [`Generation::machines`].
    machine: usize,
    has_started: bool,
    is_accepted: bool,
    /// Sequences that the worker has yet to let go of.
    unended: usize,
    /// The first thing to go wrong.
    fault: Option<Fault>,
    /// The replica was not as the routing table had it.
    is_stale: bool,
    /// An engine has not continued the answer that the client has had the start of.
    is_garbled: bool,
    /// Decode steps that the router has not been told of. `None` while prefill is under way.
    untold_decodes: Option<usize>,
    heard_at: Instant,
    /// Set once there is nothing more to wait for but usage.
    leave_at: Option<Instant>,
}

impl<'a> Generation<'a> {
    pub fn new(model: &'a NativeModel, context: Context<'a>, permit: QueuePermit<'a>) -> Self {
        let own_limit = context.meter.workload().settings.queue_timeout.unwrap_or(model.settings.queue_timeout);
        Self {
            model,
            context,
            permit,
            choices: Vec::new(),
            machines: Vec::new(),
            outputs: 0,
            wait_limit: if context.meter.is_batch_line() { LINE_WAIT_LIMIT } else { own_limit },
            admitted_at: Instant::now(),
            has_begun: false,
        }
    }

    pub fn patience(&self) -> Patience {
        let (settings, workload) = (&self.model.settings, &self.context.meter.workload().settings);
        Patience {
            wait_limit: self.wait_limit,
            overflow_limit: workload.queue_timeout.unwrap_or(settings.overflow_timeout),
            may_bridge: settings.fallback_prices.is_some() && self.may_fall_back(),
        }
    }

    pub fn queue_deadline(&self) -> Instant {
        self.admitted_at + self.wait_limit
    }

    pub fn queue_timeout(&self) -> ApiError {
        let (limit, name) = (if self.has_begun { self.pause_limit() } else { self.wait_limit }, self.model.name());
        let message = format!("the request waited {limit:?} in the queue for `{name}`; try again later");
        ApiError::retryable(ErrorKind::QueueTimeout, message)
    }

    /// Completes when the request has waited too long for a replica.
    pub async fn no_replica(&self) -> ApiError {
        if !self.has_begun || self.may_fall_back() {
            sleep_until(self.queue_deadline()).await;
            return self.model.no_worker(Some(self.wait_limit));
        }
        sleep(self.wait_limit).await;
        // A machine that could hold the model is only busy with another's sequences, and an answer that has begun waits
        // for its turn there as it would after a preemption.
        let limit = if self.model.coverage().fits { self.pause_limit() } else { self.wait_limit };
        sleep(limit - self.wait_limit).await;
        self.model.no_worker(Some(limit))
    }

    /// Follows an attempt at this many `sequences` to its end.
    pub async fn run(&mut self, in_flight: &InFlight<'a>, attempt: Attempt, sequences: usize) -> Result<(), Fault> {
        // Until it is accepted a request can still fall back, so with a fallback that waits for its first output.
        // A managed engine may yet refuse it.
        let is_accepted = self.model.settings.fallback.is_none() && self.model.engine().is_none();
        if is_accepted {
            self.context.writer.accept(self.model.origin(&attempt.host));
        }
        let machine =
            self.machines.iter().position(|known| known.host.bill.id == attempt.host.bill.id).unwrap_or_else(|| {
                self.machines.push(MachineTime {
                    host: Arc::clone(&attempt.host),
                    used: DeviceTime::default(),
                    output_tokens: 0,
                });
                self.machines.len() - 1
            });
        let mut run = Run {
            generation: self,
            in_flight,
            attempt,
            machine,
            has_started: false,
            is_accepted,
            unended: sequences,
            fault: None,
            is_stale: false,
            is_garbled: false,
            untold_decodes: None,
            heard_at: Instant::now(),
            leave_at: None,
        };
        let has_let_go = run.listen().await;
        run.conclude(has_let_go)
    }

    /// Whether a fallback would take the request, if it failed now.
    pub fn may_fall_back(&self) -> bool {
        self.model.settings.fallback.is_some() && self.outputs == 0 && !self.context.meter.is_batch_line()
    }

    fn pause_limit(&self) -> Duration {
        if self.may_fall_back() { self.wait_limit } else { self.wait_limit.max(LEAST_PAUSE_LIMIT) }
    }

    fn is_finished(&self) -> bool {
        self.choices.iter().all(|choice| choice.is_finished())
    }
}

impl Run<'_, '_> {
    /// True if the worker has let go of every sequence, or is lost. False if the request stopped waiting for that.
    async fn listen(&mut self) -> bool {
        let mut interruption = pin!(self.generation.context.interruption());
        let mut is_interrupted = false;
        let mut timer = pin!(sleep_until(self.deadline()));
        let mut deliveries = Vec::new();
        loop {
            tokio::select! {
                biased;
                is_open = self.attempt.receive(&mut deliveries) => {
                    if !is_open {
                        return true;
                    }
                    self.absorb(deliveries.drain(..));
                }
                error = &mut interruption, if !is_interrupted => {
                    is_interrupted = true;
                    self.fault = None;
                    self.fail(Fault::fatal(error));
                }
                () = &mut timer => {
                    if self.deadline() <= Instant::now() {
                        if self.leave_at.is_none() {
                            self.fail(Fault::fatal(self.generation.queue_timeout()));
                        }
                        return false;
                    }
                    timer.as_mut().reset(self.deadline());
                }
            }
            // Each token puts the deadline off. The timer catches up only when it fires, since timers share a lock.
            if self.deadline() < timer.deadline() {
                timer.as_mut().reset(self.deadline());
            }
        }
    }

    fn deadline(&self) -> Instant {
        match self.leave_at {
            Some(leave_at) => leave_at,
            None if self.generation.has_begun => self.heard_at + self.generation.pause_limit(),
            None => self.generation.queue_deadline(),
        }
    }

    fn absorb(&mut self, deliveries: impl Iterator<Item = Delivery>) {
        self.heard_at = Instant::now();
        let mut events: Vec<Event> = Vec::new();
        let (mut prefilled, mut decoded) = (0, 0);
        for delivery in deliveries {
            let Delivery::Update(number, update) = delivery else {
                self.fail(migration());
                continue;
            };
            if let Update::Used(time) = &update {
                prefilled += time.prefill_tokens;
                decoded += usize::from(time.prefill_tokens == 0) + time.accepted_tokens;
            }
            self.note(number, &update);
            self.apply(number, update, &mut events);
        }

        let Generation { model, context, .. } = *self.generation;
        let is_sure = self.has_started && model.settings.fallback.is_none();
        if !self.is_accepted && (is_sure || self.generation.outputs > 0 || !events.is_empty()) {
            self.is_accepted = true;
            context.writer.accept(model.origin(&self.attempt.host));
        }
        context.writer.write(&mut events);
        if self.generation.is_finished() {
            self.leave_within(USAGE_WAIT);
        }
        self.tell_router(prefilled, decoded);
    }

    fn apply(&mut self, number: usize, update: Update, events: &mut Vec<Event>) {
        // Nothing may follow what a choice could not take.
        if self.is_garbled && matches!(update, Update::Chunk { .. }) {
            return;
        }
        let generation = &mut *self.generation;
        let choice = &mut generation.choices[number];
        let tokens_before = choice.completion_tokens();
        let outcome = choice.apply(update, events);
        let tokens = choice.completion_tokens().saturating_sub(tokens_before);
        if tokens > 0 && generation.outputs == 0 {
            generation.context.meter.note_first_token();
        }
        generation.outputs += tokens;
        generation.machines[self.machine].output_tokens += tokens;
        match outcome {
            Ok(Flow::Continue) => {}
            Ok(Flow::Stop) => self.attempt.cancel_one(number),
            Err(error) => {
                (self.is_garbled, self.fault) = (true, None);
                self.fail(Fault::fatal(error));
            }
        }
    }

    fn note(&mut self, number: usize, update: &Update) {
        let generation = &mut *self.generation;
        let is_wanted = !generation.choices[number].is_finished();
        match update {
            Update::Started { .. } => {
                self.has_started = true;
                if !std::mem::replace(&mut generation.has_begun, true) {
                    generation.permit.start();
                    generation.context.meter.update(|stats| stats.queued = Some(generation.admitted_at.elapsed()));
                }
            }
            Update::Vector(_) => generation.outputs += 1,
            Update::Used(time) => generation.machines[self.machine].used += *time,
            Update::Ended(ending) => {
                self.unended -= 1;
                self.is_stale |= matches!(ending, Ending::NotLoaded | Ending::NoRoom);
                if let Some(fault) = fault_of(ending).filter(|_| is_wanted) {
                    let is_amended = fault.retry == Retry::Never && generation.choices[number].amend(&fault.error);
                    self.fail(if is_amended { migration() } else { fault });
                }
            }
            Update::Token { .. } | Update::Chunk { .. } | Update::PromptScore(_) => {}
        }
    }

    /// The router needs to know how prefill goes, and when it is over. Later tokens do not take its lock.
    fn tell_router(&mut self, prefilled: usize, decoded: usize) {
        if prefilled > 0 {
            self.in_flight.advance(prefilled, self.untold_decodes.take().unwrap_or(0));
        }
        match &mut self.untold_decodes {
            Some(untold) => *untold += decoded,
            None if decoded > 0 => {
                self.in_flight.advance(0, decoded);
                self.untold_decodes = Some(0);
            }
            None => {}
        }
    }

    fn fail(&mut self, fault: Fault) {
        self.attempt.cancel();
        self.leave_within(if fault.retry == Retry::Never { USAGE_WAIT } else { USAGE_WAIT_BEFORE_RETRY });
        self.fault.get_or_insert(fault);
    }

    fn leave_within(&mut self, time: Duration) {
        let time = Instant::now() + time;
        self.leave_at = Some(self.leave_at.map_or(time, |planned| planned.min(time)));
    }

    fn conclude(self, has_let_go: bool) -> Result<(), Fault> {
        let Self { generation, in_flight, attempt, .. } = self;
        if let Some(decoded @ 1..) = self.untold_decodes {
            in_flight.advance(0, decoded);
        }
        let replica = attempt.replica;
        if !has_let_go {
            bill_later(generation, attempt);
        }
        let was_lost = has_let_go && self.unended > 0;
        let fault = match self.fault {
            Some(fault) if fault.retry == Retry::Never => fault,
            _ if generation.is_finished() => return Ok(()),
            Some(fault) if fault.retry != Retry::Migrate => fault,
            _ if was_lost && self.has_started => {
                let error = ApiError::new(ErrorKind::WorkersLost, "was lost while running a request");
                Fault { error, source: FaultSource::Other, retry: Retry::Anywhere }
            }
            _ => migration(),
        };
        in_flight.release((self.is_stale || was_lost).then_some(replica));
        Err(fault)
    }
}

/// Answering and billing have separate lifetimes: no client waits for a worker that is stuck.
fn bill_later(generation: &Generation<'_>, mut attempt: Attempt) {
    attempt.cancel();
    let routing = Arc::clone(&generation.model.workers.routing);
    let extra = generation.context.meter.late_usage();
    tokio::spawn(async move {
        let bill = attempt.host.bill.clone();
        let used = attempt.collect_late_usage(&routing).await;
        if let Some(extra) = extra {
            extra.record(&MachineUsage::timed(bill, used, 0));
        }
    });
}

fn fault_of(ending: &Ending) -> Option<Fault> {
    Some(match ending {
        Ending::Finished(_) | Ending::Cancelled => return None,
        Ending::NotLoaded | Ending::NoRoom => migration(),
        Ending::ReplicaFault(problem) => Fault {
            error: ApiError::new(ErrorKind::ModelFailed, format!("failed a step: {problem}")),
            source: FaultSource::Unclear,
            retry: Retry::Anywhere,
        },
        Ending::BadSequence(problem) if problem.starts_with(ADAPTER_FAILED) => {
            // The cause names the server's files, so it is for the operator alone.
            tracing::error!(problem, "a worker cannot run a request");
            Fault::fatal(ApiError::new(
                ErrorKind::ModelFailed,
                "this adapter cannot be loaded; the gateway's log says why",
            ))
        }
        Ending::BadSequence(problem) => {
            Fault::fatal(ApiError::new(ErrorKind::Internal, format!("the worker refused this request: {problem}")))
        }
        Ending::Refused { status, body } => Fault::fatal(refusal(*status, body.as_bytes())),
        Ending::Unenforceable(problem) => {
            let message = format!("the schema or grammar is too complex to enforce on this answer: {problem}");
            Fault::fatal(ApiError::new(ErrorKind::Unsupported, message))
        }
    })
}

fn migration() -> Fault {
    let error = ApiError::retryable(ErrorKind::WorkersLost, "this request has moved too often without finishing");
    Fault { error, source: FaultSource::Other, retry: Retry::Migrate }
}
