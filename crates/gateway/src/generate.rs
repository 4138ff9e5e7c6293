//! Generating one answer: admit it, fan it out to a worker, gather the updates, and price the work.

use std::sync::Arc;
use std::time::Duration;

use aloft_types::protocol::{Sequence, Update};
use aloft_types::{ApiError, ErrorKind, Request, Usage};
use tokio::time::{Instant, sleep_until};

use crate::ServedModel;
use crate::cache::Flight;
use crate::choice::{Choice, cancelled};
use crate::link::Updates;
use crate::prompt::{Fitted, Tokenizing};
use crate::record::Record;

/// Runs as a task of its own, so that it outlives the client that asked while others still read.
pub async fn generate(
    model: Arc<ServedModel>,
    request: Request,
    tokenizing: Tokenizing,
    flight: Flight,
    record: Record,
) {
    let generation = Generation { model: &model, flight: &flight, record: &record, admitted: Instant::now() };
    match generation.run(Arc::new(request), tokenizing).await {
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
    async fn run(&self, request: Arc<Request>, tokenizing: Tokenizing) -> Result<Usage, ApiError> {
        let model = self.model;
        let _seats = model.admit(request.sequences())?;
        let prompts = tokio::select! {
            prompts = tokenizing.prompts(model, &request) => prompts?,
            error = self.interruption(true) => return Err(error),
        };
        let sequences = sequences(model, &request, &prompts);
        let mut choices: Vec<Choice<'_>> = sequences
            .iter()
            .enumerate()
            .map(|(index, sequence)| Choice::new(model, &request, index, sequence))
            .collect();
        let updates = model.worker.start(sequences)?;
        self.flight.accept();
        let outcome = self.gather(updates, &mut choices).await;

        let used: Duration = choices.iter().filter_map(|choice| choice.used).sum();
        let usage = Usage {
            prompt_tokens: prompts.iter().map(|prompt| prompt.tokens.len()).sum(),
            // A prompt counts once, however many choices it has.
            cached_tokens: choices.iter().step_by(request.choices).map(|choice| choice.cached_tokens).sum(),
            completion_tokens: choices.iter().map(|choice| choice.completion_tokens).sum(),
            cost: model.worker.rate.map(|rate| rate.cost(used)),
        };
        self.record.note(|facts| (facts.usage, facts.used) = (Some(usage), Some(used)));
        outcome.map(|()| usage)
    }

    /// Returns only once the worker has let go of every sequence, so that all its work is counted.
    async fn gather(&self, mut updates: Updates, choices: &mut [Choice<'_>]) -> Result<(), ApiError> {
        let (mut queued, mut failure, mut events) = (true, None, Vec::new());
        loop {
            let outcome = tokio::select! {
                biased;
                error = self.interruption(queued), if failure.is_none() => Err(error),
                update = updates.recv() => {
                    let Some((index, update)) = update else { break };
                    if matches!(update, Update::Started { .. }) && std::mem::take(&mut queued) {
                        self.record.note(|facts| facts.queued = Some(self.admitted.elapsed()));
                    }
                    if matches!(update, Update::Token { .. }) {
                        self.record.note_first_token();
                    }
                    choices[index].apply(update, &mut events)
                }
            };
            match outcome {
                _ if failure.is_some() => events.clear(),
                Ok(()) => self.flight.write(&mut events),
                Err(error) => {
                    choices.iter().for_each(Choice::cancel);
                    failure = Some(error);
                }
            }
        }
        let lost = choices.iter().any(|choice| choice.used.is_none());
        failure.or(lost.then(|| self.model.worker.lost())).map_or(Ok(()), Err)
    }

    /// Completes if every client leaves, or if the request is still `queued` at its time limit.
    async fn interruption(&self, queued: bool) -> ApiError {
        let limit = self.model.settings.queue_timeout;
        tokio::select! {
            () = self.flight.abandoned() => cancelled(),
            () = sleep_until(self.admitted + limit), if queued => {
                let message = format!("the request waited {limit:?} in the queue for `{}`; try again later", self.model.name());
                ApiError::new(ErrorKind::QueueTimeout, message)
            }
        }
    }
}

/// Every choice of the first prompt, then every choice of the next.
fn sequences(model: &ServedModel, request: &Request, prompts: &[Fitted]) -> Vec<Sequence> {
    let sampling = Arc::new(request.sampling.clone());
    let end_tokens = if request.ignore_eos { &[] } else { model.text.end_tokens() };
    let mut sequences = Vec::new();
    for prompt in prompts {
        let seed = request.seed.unwrap_or_else(|| fastrand::u64(..));
        sequences.extend((0..request.choices).map(|choice| Sequence {
            id: model.worker.new_sequence_id(),
            model: model.name().to_owned(),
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
