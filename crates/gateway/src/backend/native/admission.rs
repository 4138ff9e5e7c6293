//! From a request to sequences that the router may place: a place in the queue, tokens, and a check of the wait.

use std::sync::Arc;
use std::time::Duration;

use aloft_policy::{Arrival, Size};
use aloft_types::protocol::Sequence;
use aloft_types::{
    ApiError, Capability, EngineKind, ErrorKind, Input, NanoUsd, PrefixHashes, Priority, Request, Span, TokenId,
};
use tokio::time::sleep_until;

use super::choice::Choice;
use super::failover::Failover;
use super::model::NativeModel;
use super::prompt::{self, Fitted, Tokenized};
use super::run::Generation;
use super::token_choice::TokenChoice;
use crate::accounts::WorkloadState;
use crate::backend::request::{Context, UNCAPPED_ESTIMATE_TOKENS};
use crate::metering::Drafting;
use crate::stream::Origin;

impl NativeModel {
    /// `is_streamed` says that someone can see the time between its tokens.
    pub async fn admit<'a>(
        self: &'a Arc<Self>,
        request: &'a Arc<Request>,
        is_streamed: bool,
        context: Context<'a>,
    ) -> Result<Failover<'a>, ApiError> {
        let arrival = context.arrival(request.sequences());
        let mut generation = Generation::new(self, context, self.enter_queue(&arrival, plural_field(request))?);
        let Tokenized { prompts, output_format, grammar, unenforced } = tokio::select! {
            tokenized = prompt::tokenize(self, request, context.meter.resources().cpu) => tokenized?,
            error = context.interruption() => return Err(error),
            () = sleep_until(generation.queue_deadline()) => return Err(generation.queue_timeout()),
        };
        context.writer.note_unenforced(unenforced.header());

        let per_token =
            (is_streamed && arrival.priority != Priority::Background).then_some(self.settings.slo.per_token);
        let Drafting { is_allowed, may_be_remembered } =
            context.meter.update(|stats| stats.drafting).unwrap_or_default();
        let may_speculate = is_allowed && self.settings.may_speculate();
        let template =
            Sequence { per_token, grammar, may_speculate, may_be_remembered, ..self.sequence(request, &arrival) };
        let (mut choices, is_managed) = (Vec::new(), self.engine().is_some());
        for prompt in &prompts {
            let seed = request.seed.unwrap_or_else(|| fastrand::u64(..));
            for choice in 0..request.choices {
                let (prompt, max_tokens) = (Arc::clone(&prompt.tokens), prompt.max_tokens);
                let sequence = Sequence { prompt, max_tokens, seed, choice, ..template.clone() };
                choices.push(TokenChoice::new(
                    self.text(),
                    is_managed,
                    request,
                    output_format,
                    choices.len(),
                    sequence,
                ));
            }
        }
        if matches!(request.input, Input::Texts(_)) {
            self.take_cached_vectors(&prompts, &mut choices, context);
        }

        let first_choices = choices.iter().step_by(request.choices);
        let unanswered = prompts.iter().zip(first_choices).filter(|(_, choice)| !choice.is_finished());
        let unanswered: Vec<&Fitted> = unanswered.map(|(prompt, _)| prompt).collect();
        generation.choices.extend(choices.into_iter().map(|choice| Box::new(choice) as Box<dyn Choice>));
        if unanswered.is_empty() {
            return Ok(Failover::answered(generation));
        }
        // llama-server leaves some tokens out of its stream, and the worker finds them by their bytes.
        let needs_vocabulary = template.grammar.is_some() || self.engine() == Some(EngineKind::LlamaServer);
        let vocabulary = needs_vocabulary.then(|| self.text().token_bytes()).flatten();
        Failover::admit(generation, size(request, &template, &unanswered), vocabulary)
    }

    /// The fleet scales on offered load. A client's retry was counted when it was first refused.
    pub fn count_refusal(&self, error: &ApiError, Context { meter, .. }: Context<'_>) {
        let is_live = meter.priority() != Priority::Background && !meter.is_batch_line();
        let is_first = meter.update(|stats| !stats.is_retry).unwrap_or(false);
        if is_live && is_first && error.kind.is_refusal_for_capacity() {
            self.workers.count_refusal(self.version.slot);
        }
    }

    /// For a request that the router has given up on.
    pub(super) fn shed(&self, retry_after: Duration) -> ApiError {
        let message = format!(
            "`{}` is overloaded until more machines are ready; try again in {}",
            self.name(),
            Span(retry_after)
        );
        ApiError::new(ErrorKind::Overloaded, message).retry_after(retry_after)
    }

    /// The tokens of a chat's prompt. It takes a place in the queue, since that is what bounds tokenizing.
    pub async fn count_tokens(
        self: &Arc<Self>,
        request: &Arc<Request>,
        workload: &WorkloadState,
    ) -> Result<usize, ApiError> {
        let _permit = self.enter_queue(&workload.arrival(request.sequences()), plural_field(request))?;
        prompt::count(self, request, workload.resources().cpu).await
    }

    /// What all of a request's sequences have in common.
    fn sequence(&self, request: &Request, arrival: &Arrival) -> Sequence {
        Sequence {
            workload: Arc::clone(&arrival.workload),
            cache_salt: request.cache_salt.as_deref().map(Arc::from),
            priority: arrival.priority,
            background_slowdown: self.settings.background_slowdown,
            min_tokens: request.min_tokens,
            end_tokens: self.end_tokens(request),
            sampling: Arc::new(request.sampling.clone()),
            is_seeded: request.seed.is_some(),
            logprobs: request.logprobs,
            score_prompt: request.echo && request.logprobs.is_some(),
            ..self.blank_sequence()
        }
    }

    /// With `ignore_eos` there are none, which is how a managed engine is told. The gateway then finds any stop token.
    fn end_tokens(&self, request: &Request) -> Vec<TokenId> {
        if request.ignore_eos {
            return Vec::new();
        }
        let infill = self.text().infill().filter(|_| request.suffix.is_some());
        let of_infill = infill.map_or(&[][..], |infill| &infill.end_tokens);
        let mut tokens = [self.text().end_tokens(), of_infill, &request.stop_tokens].concat();
        tokens.sort_unstable();
        tokens.dedup();
        tokens
    }

    /// Finishes each choice whose input has been encoded before.
    fn take_cached_vectors(&self, prompts: &[Fitted], choices: &mut [TokenChoice<'_>], context: Context<'_>) {
        let Context { writer, meter } = context;
        let mut events = Vec::new();
        let mut found = Vec::new();
        for (prompt, choice) in prompts.iter().zip(choices) {
            if let Some(known) = writer.look_up_vector(&self.cache_key(&meter.workload().settings.name, &prompt.tokens))
            {
                choice.finish_from_cache(Arc::clone(&known.values), &mut events);
                found.push(known);
            }
        }
        writer.write(&mut events);
        if found.len() == prompts.len() {
            meter.update(|stats| stats.saved = NanoUsd(found.iter().map(|known| known.cost.0).sum()));
            writer.accept(Origin { is_cached: true, ..found[0].origin.clone() });
        }
    }
}

/// The field to blame when a request has too many sequences.
fn plural_field(request: &Request) -> &'static str {
    if request.choices > 1 { "n" } else { request.input.param() }
}

fn size(request: &Request, sequence: &Sequence, prompts: &[&Fitted]) -> Size {
    let most_tokens = request.max_tokens.unwrap_or(UNCAPPED_ESTIMATE_TOKENS);
    let capabilities = [
        sequence.grammar.is_some().then_some(Capability::Grammar),
        sequence.logprobs.is_some().then_some(Capability::Logprobs),
        sequence.score_prompt.then_some(Capability::PromptLogprobs),
        (sequence.min_tokens > 0).then_some(Capability::MinTokens),
        sequence.adapter.is_some().then_some(Capability::Adapters),
    ];
    Size {
        sequences: prompts.len() * request.choices,
        input_tokens: prompts.iter().map(|prompt| prompt.tokens.len()).sum(),
        output_tokens: prompts.iter().map(|prompt| prompt.max_tokens.min(most_tokens) * request.choices).sum(),
        prompts: prompts.iter().map(|prompt| Arc::clone(&prompt.tokens)).collect(),
        prefixes: match request.input {
            Input::Texts(_) => PrefixHashes::default(),
            _ => PrefixHashes::of(&sequence.cache_scope(), &prompts[0].tokens),
        },
        capabilities: capabilities.into_iter().flatten().collect(),
        adapter: sequence.adapter.clone(),
    }
}
