//! Generating one answer: admit it, have it relayed, and price the work.

use std::sync::Arc;

use aloft_policy::fleet::{PrefixHashes, RouteRequest};
use aloft_policy::{Estimate, Size};
use aloft_types::protocol::{Sequence, SequenceId};
use aloft_types::{ApiError, DeviceTime, Input, NanoUsd, Priority, Request, Usage, Workload};
use tokio::time::Instant;

use crate::cache::{Flight, KnownVector};
use crate::choice::Choice;
use crate::prompt::{self, Fitted, Prepared};
use crate::record::{Leg, Record};
use crate::relay::{Relay, Share, Waiting};
use crate::served::{Seats, ServedModel};
use crate::transcript::Origin;

/// What an answer with no `max_tokens` is taken to need. Its whole context would tie up far more of
/// a budget than it is likely to use.
pub const UNCAPPED_ESTIMATE_TOKENS: usize = 512;

/// Runs as a task of its own, so that it outlives the client that asked while others still read.
pub async fn generate(model: Arc<ServedModel>, request: Request, is_streamed: bool, flight: Flight, record: Record) {
    let generation =
        Generation { model: &model, flight: &flight, record: &record, is_streamed, admitted: Instant::now() };
    let outcome = generation.run(Arc::new(request)).await;
    flight.end(outcome, &record);
}

pub struct Generation<'a> {
    pub model: &'a Arc<ServedModel>,
    pub flight: &'a Flight,
    pub record: &'a Record,
    /// Only then can anyone see the time between its tokens.
    pub is_streamed: bool,
    pub admitted: Instant,
}

impl Generation<'_> {
    /// Also says whether the answer is to be cached whole.
    async fn run(&self, request: Arc<Request>) -> Result<(Usage, bool), ApiError> {
        let (model, tenant) = (self.model, self.record.tenant());
        let seats = model.seat(&Workload { priority: self.record.priority(), ..tenant.workload.clone() }, &request)?;
        let Prepared { prompts, output_format, grammar } = tokio::select! {
            prepared = prompt::prepare(model, &request, &tenant.tokenizing_turn) => prepared?,
            error = self.interruption(Waiting::InQueue) => return Err(error),
        };
        let sequences = self.sequences(&request, &prompts, grammar.as_ref()).into_iter().enumerate();
        let mut choices: Vec<_> =
            sequences.map(|(index, sequence)| Choice::new(model, &request, output_format, index, sequence)).collect();
        let is_encoding = matches!(request.input, Input::Texts(_));
        if is_encoding {
            self.recall_vectors(&prompts, &mut choices);
        }

        let unanswered =
            prompts.iter().zip(choices.chunks(request.choices)).filter(|(_, choices)| !choices[0].finished);
        let (outcome, shares) = match &unanswered.map(|(prompt, _)| prompt).collect::<Vec<_>>()[..] {
            [] => (Ok(()), Vec::new()),
            unanswered => {
                let token_bytes = grammar.and_then(|_| model.text.token_bytes());
                let job = model.dispatcher.open_job(self.reserve(&seats, &request, unanswered)?, token_bytes);
                let mut relay = Relay::new(self, job, &seats, &mut choices);
                (relay.run().await, relay.finish())
            }
        };
        let usage = self.settle(&prompts, &choices, &shares, outcome.is_ok());
        outcome?;

        let mut used = DeviceTime::default();
        shares.iter().for_each(|share| used += share.used);
        seats.learn(&usage, used);
        // An answer that crossed from one kind of worker to another would not come again.
        let is_repeatable =
            shares.iter().all(|share| model.fingerprint(&share.host) == model.fingerprint(&shares[0].host));
        if let Some(first) = shares.first().filter(|_| is_encoding && is_repeatable) {
            self.keep_vectors(&prompts, &choices, &Origin::of(model, &first.host), &usage);
        }
        Ok((usage, is_repeatable && !is_encoding))
    }

    fn settle(&self, prompts: &[Fitted], choices: &[Choice<'_>], shares: &[Share], is_whole: bool) -> Usage {
        let mut usage = Usage::default();
        for (prompt, choices) in prompts.iter().zip(choices.chunks(choices.len() / prompts.len())) {
            // A prompt counts once however many choices it has, and only as far as it was read.
            let (cached, length) = (choices[0].cached_tokens.unwrap_or(0), prompt.tokens.len());
            usage.prompt_tokens += if is_whole { length } else { length.min(cached + choices[0].prefill_tokens) };
            usage.cached_tokens += cached;
            usage.completion_tokens += choices.iter().map(Choice::completion_tokens).sum::<usize>();
            usage.reasoning_tokens += choices.iter().map(|choice| choice.reasoning_tokens).sum::<usize>();
        }
        let legs: Vec<Leg> =
            shares.iter().map(|share| Leg::timed(share.host.bill.clone(), share.used, share.output_tokens)).collect();
        let is_priced =
            legs.iter().any(|leg| leg.machine.rate.is_some()) || (legs.is_empty() && self.model.rate.is_some());
        usage.cost = is_priced.then(|| NanoUsd(legs.iter().map(|leg| leg.cost.0).sum()));
        self.record.note(|facts| (facts.usage, facts.legs) = (Some(usage), legs));
        usage
    }

    /// Ends each choice whose input has been encoded before.
    fn recall_vectors(&self, prompts: &[Fitted], choices: &mut [Choice<'_>]) {
        let (workload, mut events, mut recalled) = (&self.record.tenant().workload.name, Vec::new(), Vec::new());
        for (prompt, choice) in prompts.iter().zip(choices) {
            if let Some(known) = self.flight.recall(&self.model.cache_key(workload, &prompt.tokens)) {
                choice.recall(Arc::clone(&known.values), &mut events);
                recalled.push(known);
            }
        }
        self.flight.write(&mut events);
        if recalled.len() == prompts.len() {
            self.record.note(|facts| facts.saved = NanoUsd(recalled.iter().map(|known| known.cost.0).sum()));
            self.flight.accept(Origin { is_recalled: true, ..recalled[0].origin.clone() });
        }
    }

    fn keep_vectors(&self, prompts: &[Fitted], choices: &[Choice<'_>], origin: &Origin, usage: &Usage) {
        let (workload, computed) =
            (&self.record.tenant().workload.name, (usage.prompt_tokens - usage.cached_tokens) as u64);
        self.flight.keep(prompts.iter().zip(choices).filter_map(|(Fitted { tokens, .. }, choice)| {
            let cost = usage.cost.unwrap_or_default().share(tokens.len() as u64, computed);
            Some((
                self.model.cache_key(workload, tokens),
                KnownVector { values: choice.vector.clone()?, cost, origin: origin.clone() },
            ))
        }));
    }

    /// Checks that the request can start in time, and sets aside the tokens and money that it may use.
    fn reserve(&self, seats: &Seats<'_>, request: &Request, prompts: &[&Fitted]) -> Result<RouteRequest, ApiError> {
        let (most, tenant) = (request.max_tokens.unwrap_or(UNCAPPED_ESTIMATE_TOKENS), self.record.tenant());
        let input_tokens = prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        let output_tokens = prompts.iter().map(|prompt| prompt.max_tokens.min(most) * request.choices).sum();
        let size = Size::of(prompts.iter().map(|prompt| Arc::clone(&prompt.tokens)).collect(), output_tokens);
        let time = seats.weigh(size, self.wait_limit())?;
        let sequences = prompts.len() * request.choices;
        self.record.reserve(Estimate {
            sequences: sequences as u64,
            input_tokens: input_tokens as u64,
            output_tokens: output_tokens as u64,
            cost: self.model.rate.map(|rate| rate.cost(time)).unwrap_or_default(),
        })?;
        Ok(RouteRequest {
            model: self.model.version.slot,
            priority: self.record.priority(),
            is_batch_line: self.record.is_batch_line(),
            sequences,
            input_tokens,
            output_tokens,
            prefixes: match request.input {
                Input::Texts(_) => PrefixHashes::default(),
                _ => PrefixHashes::of(&tenant.workload.name, &prompts[0].tokens),
            },
        })
    }

    /// Every choice of the first prompt, then every choice of the next.
    fn sequences(&self, request: &Request, prompts: &[Fitted], grammar: Option<&Arc<str>>) -> Vec<Sequence> {
        let (model, workload) = (self.model, &self.record.tenant().workload);
        let sampling = Arc::new(request.sampling.clone());
        let end_tokens = if request.ignore_eos { &[] } else { model.text.end_tokens() };
        let mut sequences = Vec::new();
        for prompt in prompts {
            let seed = request.seed.unwrap_or_else(|| fastrand::u64(..));
            sequences.extend((0..request.choices).map(|choice| {
                Sequence {
                    id: SequenceId::default(),
                    model: model.version.id.clone(),
                    workload: Arc::clone(&workload.name),
                    priority: self.record.priority(),
                    per_token: (self.is_streamed && self.record.priority() != Priority::Background)
                        .then_some(model.settings.slo.per_token),
                    prompt: Arc::clone(&prompt.tokens),
                    generated: Vec::new(),
                    max_tokens: prompt.max_tokens,
                    end_tokens: end_tokens.to_vec(),
                    sampling: Arc::clone(&sampling),
                    grammar: grammar.cloned(),
                    seed,
                    choice,
                    logprobs: request.logprobs,
                    score_prompt: request.echo && request.logprobs.is_some(),
                }
            }));
        }
        sequences
    }
}
