//! Generating one answer: admit it, have it relayed, and price the work.

use std::sync::Arc;

use aloft_policy::fleet::{Ask, Prefixes};
use aloft_policy::{Estimate, Size};
use aloft_types::protocol::{Sequence, SequenceId};
use aloft_types::{ApiError, DeviceTime, NanoUsd, Request, Usage};
use tokio::time::Instant;

use crate::ServedModel;
use crate::cache::Flight;
use crate::catalog::Seats;
use crate::choice::Choice;
use crate::prompt::{self, Fitted};
use crate::record::{Leg, Record};
use crate::relay::{Relay, Waiting};

/// What an answer with no `max_tokens` is taken to need. Its whole context would tie up far more of
/// a budget than it is likely to use.
const UNCAPPED_ESTIMATE_TOKENS: usize = 512;

/// Runs as a task of its own, so that it outlives the client that asked while others still read.
pub async fn generate(model: Arc<ServedModel>, request: Request, flight: Flight, record: Record) {
    let generation = Generation { model: &model, flight: &flight, record: &record, admitted: Instant::now() };
    let outcome = generation.run(Arc::new(request)).await;
    let unread = record.tenant().backlog.hold(flight.heap_bytes());
    record.note(|facts| facts.unread = Some(unread));
    match outcome {
        Ok((usage, is_repeatable)) => flight.finish(usage, is_repeatable),
        Err(error) => flight.fail(error),
    }
}

pub struct Generation<'a> {
    pub model: &'a Arc<ServedModel>,
    pub flight: &'a Flight,
    pub record: &'a Record,
    pub admitted: Instant,
}

impl Generation<'_> {
    /// Also says whether the answer is all of one fingerprint, and so would come again.
    async fn run(&self, request: Arc<Request>) -> Result<(Usage, bool), ApiError> {
        let (model, tenant) = (self.model, self.record.tenant());
        let seats = model.seat(&tenant.workload, &request)?;
        let prompts = tokio::select! {
            prompts = prompt::fit(model, &request, &tenant.tokenizing_turn) => prompts?,
            error = self.interruption(Waiting::InQueue) => return Err(error),
        };
        let job = model.dispatcher.open_job(self.reserve(&seats, &request, &prompts)?);
        let sequences = self.sequences(&request, &prompts).into_iter().enumerate();
        let choices = sequences.map(|(index, sequence)| Choice::new(model, &request, index, sequence)).collect();
        let mut relay = Relay::new(self, job, &seats, choices);
        let outcome = relay.run().await;
        let (choices, legs) = relay.finish();

        let mut usage = Usage::default();
        for (prompt, choices) in prompts.iter().zip(choices.chunks(request.choices)) {
            // A prompt counts once however many choices it has, and only as far as it was read.
            let (cached, length) = (choices[0].cached_tokens.unwrap_or(0), prompt.tokens.len());
            usage.prompt_tokens += if outcome.is_ok() { length } else { length.min(cached + choices[0].tokens_read) };
            usage.cached_tokens += cached;
            usage.completion_tokens += choices.iter().map(Choice::completion_tokens).sum::<usize>();
        }
        let is_priced = legs.iter().any(|leg| leg.host.rate.is_some()) || (legs.is_empty() && model.rate.is_some());
        usage.cost = is_priced.then(|| NanoUsd(legs.iter().map(|leg| leg.cost().0).sum()));
        let mut used = DeviceTime::default();
        legs.iter().for_each(|leg| used += leg.used);
        let is_like_the_first = |leg: &Leg| model.fingerprint(&leg.host) == model.fingerprint(&legs[0].host);
        let is_repeatable = legs.iter().skip(1).all(is_like_the_first);
        self.record.note(|facts| (facts.usage, facts.legs) = (Some(usage), legs));
        outcome.map(|()| seats.learn(&usage, used)).map(|()| (usage, is_repeatable))
    }

    /// Checks that the request can start in time, and sets aside the tokens and money that it may use.
    fn reserve(&self, seats: &Seats<'_>, request: &Request, prompts: &[Fitted]) -> Result<Ask, ApiError> {
        let (most, tenant) = (request.max_tokens.unwrap_or(UNCAPPED_ESTIMATE_TOKENS), self.record.tenant());
        let input_tokens = prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        let output_tokens = prompts.iter().map(|prompt| prompt.max_tokens.min(most) * request.choices).sum();
        let size = Size { prompts: prompts.iter().map(|prompt| Arc::clone(&prompt.tokens)).collect(), output_tokens };
        let time = seats.weigh(size, self.wait_limit())?;
        let reservation = tenant.reserve(Estimate {
            sequences: request.sequences() as u64,
            input_tokens: input_tokens as u64,
            output_tokens: output_tokens as u64,
            cost: self.model.rate.map(|rate| rate.cost(time)).unwrap_or_default(),
        })?;
        self.record.note(|facts| facts.reservation = reservation);
        Ok(Ask {
            model: self.model.index,
            priority: tenant.workload.priority,
            sequences: request.sequences(),
            input_tokens,
            output_tokens,
            prefixes: Prefixes::of(&tenant.workload.name, &prompts[0].tokens),
        })
    }

    /// Every choice of the first prompt, then every choice of the next.
    fn sequences(&self, request: &Request, prompts: &[Fitted]) -> Vec<Sequence> {
        let (model, workload) = (self.model, &self.record.tenant().workload);
        let sampling = Arc::new(request.sampling.clone());
        let end_tokens = if request.ignore_eos { &[] } else { model.text.end_tokens() };
        let mut sequences = Vec::new();
        for prompt in prompts {
            let seed = request.seed.unwrap_or_else(|| fastrand::u64(..));
            sequences.extend((0..request.choices).map(|choice| Sequence {
                id: SequenceId::default(),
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
}
