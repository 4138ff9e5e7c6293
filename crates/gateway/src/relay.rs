//! Carrying one request's sequences to their end, on as many workers as it takes.
//!
//! A crash, a freeze, a notice and a move to an emptier machine all look alike from here: the updates
//! stop with some choices unfinished, and those start again elsewhere from the tokens that they have.

use std::sync::Arc;
use std::time::Duration;

use aloft_types::protocol::Update;
use aloft_types::{ApiError, DeviceTime, ErrorKind};
use tokio::time::{Instant, sleep_until};

use crate::choice::Choice;
use crate::dispatch::{Attempt, Host, Job};
use crate::generate::Generation;
use crate::served::Seats;
use crate::transcript::Origin;

/// Workers in a row that may be lost while running a request, with no token to show for it. Past
/// that the request is the likely cause.
const MAX_FRUITLESS_LOSSES: usize = 3;
/// For any reason.
const MAX_ATTEMPTS: usize = 32;
/// Once a request has begun it may go this long without a step, as after preemption, however short
/// its wait limit is.
const LEAST_PAUSE_LIMIT: Duration = Duration::from_secs(300);
/// A batch's line is then tried again, on whichever version of its model is current.
const LINE_WAIT_LIMIT: Duration = Duration::from_secs(60);

pub struct Relay<'a, 'm> {
    generation: &'a Generation<'a>,
    job: Job<'a>,
    seats: &'a Seats<'a>,
    choices: &'a mut [Choice<'m>],
    shares: Vec<Share>,
    has_begun: bool,
}

/// One machine's part.
pub struct Share {
    pub host: Arc<Host>,
    pub used: DeviceTime,
    pub output_tokens: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Waiting {
    ForWorker,
    /// For its first step.
    InQueue,
    ForStep,
}

/// How an attempt went, short of an error.
#[derive(Default)]
struct Stint {
    started: bool,
    tokens: usize,
    vectors: usize,
    /// Sequences that the worker let go of.
    ended: usize,
}

impl<'a, 'm> Relay<'a, 'm> {
    pub fn new(
        generation: &'a Generation<'a>,
        job: Job<'a>,
        seats: &'a Seats<'a>,
        choices: &'a mut [Choice<'m>],
    ) -> Self {
        Self { generation, job, seats, choices, shares: Vec::new(), has_begun: false }
    }

    pub async fn run(&mut self) -> Result<(), ApiError> {
        let mut fruitless_losses = 0;
        for _ in 0..MAX_ATTEMPTS {
            let remainder: Vec<_> = self.choices.iter_mut().filter_map(Choice::remainder).collect();
            let sequences = remainder.len();
            let attempt = tokio::select! {
                biased;
                error = self.generation.interruption(Waiting::ForWorker) => return Err(error),
                attempt = self.job.start(remainder) => attempt,
            };
            let stint = self.gather(attempt).await?;
            if self.choices.iter().all(|choice| choice.finished) {
                return Ok(());
            } else if stint.tokens + stint.vectors > 0 {
                fruitless_losses = 0;
            } else if stint.started && stint.ended < sequences {
                fruitless_losses += 1;
            }
            if fruitless_losses == MAX_FRUITLESS_LOSSES {
                let message = format!(
                    "{fruitless_losses} workers in a row were lost while running this request, so it is not tried again"
                );
                return Err(ApiError::new(ErrorKind::WorkersLost, message));
            }
        }
        Err(ApiError::retryable(
            ErrorKind::WorkersLost,
            format!("this request has been on {MAX_ATTEMPTS} workers without finishing"),
        ))
    }

    pub fn finish(self) -> Vec<Share> {
        self.shares
    }

    /// Returns only once the worker has let go of every sequence or is lost, so that all its work is counted.
    async fn gather(&mut self, Attempt { host, mut updates }: Attempt) -> Result<Stint, ApiError> {
        let Generation { model, flight, record, admitted, .. } = self.generation;
        // Until it is accepted a request can still go to the fallback, so with one it must first leave the queue.
        let origin = Origin::of(model, &host);
        if model.settings.fallback.is_none() {
            flight.accept(origin.clone());
        }
        let share = self.shares.iter().position(|share| share.host.bill.id == host.bill.id).unwrap_or_else(|| {
            self.shares.push(Share { host, used: Default::default(), output_tokens: 0 });
            self.shares.len() - 1
        });
        let (mut stint, mut failure, mut batch, mut events) = (Stint::default(), None, Vec::new(), Vec::new());
        loop {
            let waiting = if self.has_begun { Waiting::ForStep } else { Waiting::InQueue };
            let mut outcome = tokio::select! {
                biased;
                count = updates.recv_many(&mut batch, 1024) => if count == 0 { break } else { Ok(()) },
                error = self.generation.interruption(waiting), if failure.is_none() => Err(error),
            };
            for (number, update) in batch.drain(..) {
                match &update {
                    Update::Started { .. } => {
                        stint.started = true;
                        if !std::mem::replace(&mut self.has_begun, true) {
                            flight.accept(origin.clone());
                            self.seats.start();
                            record.note(|facts| facts.queued = Some(admitted.elapsed()));
                        }
                    }
                    Update::Token { .. } if !self.choices[number].finished => {
                        record.note_first_token();
                        stint.tokens += 1;
                    }
                    Update::Vector(_) => stint.vectors += 1,
                    Update::Used(time) => self.shares[share].used += *time,
                    Update::Ended(_) => stint.ended += 1,
                    Update::Token { .. } | Update::PromptScore(_) => {}
                }
                match self.choices[number].apply(update, &mut events) {
                    Ok(true) => self.job.cancel_one(number),
                    Ok(false) => {}
                    Err(error) => outcome = outcome.and(Err(error)),
                }
            }
            if failure.is_none() {
                flight.write(&mut events);
                failure = outcome.err().inspect(|_| self.job.cancel());
            }
        }
        self.shares[share].output_tokens += stint.tokens;
        failure.map_or(Ok(stint), Err)
    }
}

impl Generation<'_> {
    /// Completes if every client leaves, the gateway stops, or the wait runs out.
    pub async fn interruption(&self, waiting: Waiting) -> ApiError {
        let (since, limit) = match waiting {
            Waiting::InQueue => (self.admitted, self.wait_limit()),
            Waiting::ForWorker => (Instant::now(), self.wait_limit()),
            Waiting::ForStep => (Instant::now(), self.wait_limit().max(LEAST_PAUSE_LIMIT)),
        };
        tokio::select! {
            error = self.flight.interruption(self.record) => error,
            () = sleep_until(since + limit) => if waiting == Waiting::ForWorker {
                self.model.no_worker(Some(limit))
            } else {
                let message = format!("the request waited {limit:?} in the queue for `{}`; try again later", self.model.name());
                ApiError::retryable(ErrorKind::QueueTimeout, message)
            },
        }
    }

    pub fn wait_limit(&self) -> Duration {
        let own = self.record.tenant().workload.queue_timeout.unwrap_or(self.model.settings.queue_timeout);
        if self.record.is_batch_line() { LINE_WAIT_LIMIT } else { own }
    }
}
