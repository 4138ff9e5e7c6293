//! Generating one answer: admit it, fan it out to a worker, gather the updates, and price the work.

use std::sync::Arc;
use std::time::Duration;

use aloft_policy::{Estimate, Size};
use aloft_types::protocol::{Sequence, Update};
use aloft_types::{ApiError, DeviceTime, ErrorKind, Request, Usage};
use tokio::time::{Instant, sleep_until};

use crate::ServedModel;
use crate::cache::Flight;
use crate::catalog::Seats;
use crate::choice::{Choice, cancelled};
use crate::link::Updates;
use crate::prompt::{self, Fitted};
use crate::record::Record;

/// What an answer with no `max_tokens` is taken to need. Its whole context would tie up far more of
/// a budget than it is likely to use.
const UNCAPPED_ESTIMATE_TOKENS: usize = 512;

/// Once a request has begun it may go this long without a step, as after preemption, however short
/// its wait limit is.
const LEAST_PAUSE_LIMIT: Duration = Duration::from_secs(300);

/// Runs as a task of its own, so that it outlives the client that asked while others still read.
pub async fn generate(model: Arc<ServedModel>, request: Request, flight: Flight, record: Record) {
    let generation = Generation { model: &model, flight: &flight, record: &record, admitted: Instant::now() };
    let outcome = generation.run(Arc::new(request)).await;
    let unread = record.tenant().backlog.hold(flight.heap_bytes());
    record.note(|facts| facts.unread = Some(unread));
    match outcome {
        Ok(usage) => flight.finish(usage),
        Err(error) => flight.fail(error),
    }
}

struct Generation<'a> {
    model: &'a Arc<ServedModel>,
    flight: &'a Flight,
    record: &'a Record,
    admitted: Instant,
}

impl Generation<'_> {
    async fn run(&self, request: Arc<Request>) -> Result<Usage, ApiError> {
        let (model, tenant) = (self.model, self.record.tenant());
        let seats = model.seat(&tenant.workload, &request)?;
        let prompts = tokio::select! {
            prompts = prompt::fit(model, &request, &tenant.tokenizing_turn) => prompts?,
            error = self.interruption(true) => return Err(error),
        };
        self.reserve(&seats, &request, &prompts)?;

        let sequences = self.sequences(&request, &prompts);
        let mut choices: Vec<Choice<'_>> = sequences
            .iter()
            .enumerate()
            .map(|(index, sequence)| Choice::new(model, &request, index, sequence))
            .collect();
        let updates = model.worker.start(sequences)?;
        self.flight.accept();
        let outcome = self.gather(updates, &mut choices, &seats).await;

        let (mut usage, mut used) = (Usage::default(), DeviceTime::default());
        for (prompt, choices) in prompts.iter().zip(choices.chunks(request.choices)) {
            // A prompt counts once however many choices it has, and only as far as it was read.
            let (cached, length) = (choices[0].cached_tokens, prompt.tokens.len());
            usage.prompt_tokens +=
                if outcome.is_ok() { length } else { length.min(cached + choices[0].used.tokens_read) };
            usage.cached_tokens += cached;
            usage.completion_tokens += choices.iter().map(|choice| choice.completion_tokens).sum::<usize>();
            choices.iter().for_each(|choice| used += choice.used);
        }
        usage.cost = model.worker.pool.rate.map(|rate| rate.cost(used.total()));
        self.record.note(|facts| (facts.usage, facts.used) = (Some(usage), Some(used)));
        outcome.map(|()| seats.learn(&usage, used)).map(|()| usage)
    }

    /// Checks that the request can start in time, and sets aside the tokens and money that it may use.
    fn reserve(&self, seats: &Seats<'_>, request: &Request, prompts: &[Fitted]) -> Result<(), ApiError> {
        let most = request.max_tokens.unwrap_or(UNCAPPED_ESTIMATE_TOKENS);
        let output_tokens = prompts.iter().map(|prompt| prompt.max_tokens.min(most) * request.choices).sum();
        let size = Size { prompts: prompts.iter().map(|prompt| Arc::clone(&prompt.tokens)).collect(), output_tokens };
        let time = seats.weigh(size, self.wait_limit())?;
        let reservation = self.record.tenant().reserve(Estimate {
            sequences: request.sequences() as u64,
            input_tokens: prompts.iter().map(|prompt| prompt.tokens.len() as u64).sum(),
            output_tokens: output_tokens as u64,
            cost: self.model.worker.pool.rate.map(|rate| rate.cost(time)).unwrap_or_default(),
        })?;
        self.record.note(|facts| facts.reservation = reservation);
        Ok(())
    }

    /// Every choice of the first prompt, then every choice of the next.
    fn sequences(&self, request: &Request, prompts: &[Fitted]) -> Vec<Sequence> {
        let (model, workload) = (self.model, &self.record.tenant().workload);
        let sampling = Arc::new(request.sampling.clone());
        let end_tokens = if request.ignore_eos { &[] } else { model.loaded.text.end_tokens() };
        let mut sequences = Vec::new();
        for prompt in prompts {
            let seed = request.seed.unwrap_or_else(|| fastrand::u64(..));
            sequences.extend((0..request.choices).map(|choice| Sequence {
                id: model.worker.new_sequence_id(),
                model: model.name().to_owned(),
                workload: Arc::clone(&workload.name),
                priority: workload.priority,
                prompt: Arc::clone(&prompt.tokens),
                generated: Vec::new(),
                max_tokens: prompt.max_tokens,
                end_tokens: end_tokens.to_vec(),
                sampling: Arc::clone(&sampling),
                seed,
                choice,
                logprobs: request.logprobs,
                score_prompt: request.echo && request.logprobs.is_some(),
            }));
        }
        sequences
    }

    /// Returns only once the worker has let go of every sequence, so that all its work is counted.
    async fn gather(
        &self,
        mut updates: Updates,
        choices: &mut [Choice<'_>],
        seats: &Seats<'_>,
    ) -> Result<(), ApiError> {
        let (mut queued, mut failure, mut batch, mut events) = (true, None, Vec::new(), Vec::new());
        loop {
            let mut outcome = tokio::select! {
                biased;
                count = updates.recv_many(&mut batch, 1024) => if count == 0 { break } else { Ok(()) },
                error = self.interruption(queued), if failure.is_none() => Err(error),
            };
            for (index, update) in batch.drain(..) {
                if matches!(update, Update::Started { .. }) && std::mem::take(&mut queued) {
                    seats.start();
                    self.record.note(|facts| facts.queued = Some(self.admitted.elapsed()));
                }
                if matches!(update, Update::Token { .. }) {
                    self.record.note_first_token();
                }
                outcome = outcome.and(choices[index].apply(update, &mut events));
            }
            if failure.is_none() {
                self.flight.write(&mut events);
                failure = outcome.err().inspect(|_| choices.iter().for_each(Choice::cancel));
            }
        }
        let lost = choices.iter().any(|choice| !choice.ended);
        failure.or(lost.then(|| self.model.worker.lost())).map_or(Ok(()), Err)
    }

    /// Completes if every client leaves, the gateway stops, or the engine has no time for the request.
    async fn interruption(&self, queued: bool) -> ApiError {
        let limit = if queued { self.wait_limit() } else { self.wait_limit().max(LEAST_PAUSE_LIMIT) };
        let waiting_since = if queued { self.admitted } else { Instant::now() };
        tokio::select! {
            () = self.flight.abandoned() => cancelled(),
            () = self.record.stopping() => ApiError::passing(ErrorKind::Unavailable, "the gateway is shutting down"),
            () = sleep_until(waiting_since + limit) => {
                let message = format!("the request waited {limit:?} in the queue for `{}`; try again later", self.model.name());
                ApiError::passing(ErrorKind::QueueTimeout, message)
            }
        }
    }

    fn wait_limit(&self) -> Duration {
        self.record.tenant().workload.queue_timeout.unwrap_or(self.model.settings.queue_timeout)
    }
}
