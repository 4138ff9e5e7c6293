//! A choice whose text is the gateway's work: a worker's tokens in, events out.

use std::sync::Arc;

use aloft_text::{Detokenizer, ModelText, Parser, SpecialTokens, StopScanner};
use aloft_types::protocol::{Ending, Score, Sequence, Update};
use aloft_types::{ApiError, Delta, Event, FinishReason, Input, OutputFormat, Request, TokenId, Usage};

use super::choice::{Choice, Flow, Prefill};

/// A replica that shares its machine may not hold the model's whole context. It must have room for at least this many
/// more tokens, or for as many again as the choice has, so that a long answer moves only a few times.
const LEAST_ROOM_TOKENS: usize = 256;

pub struct TokenChoice<'a> {
    index: usize,
    /// With every token so far, so that it is all that another worker needs to go on.
    sequence: Sequence,
    request: &'a Request,
    detokenizer: Detokenizer<'a>,
    /// For an answer that may hold reasoning or calls.
    parser: Option<Parser<'a>>,
    /// The prompt, until it has been written out.
    echo: Option<Echo<'a>>,
    /// A managed engine's KV cache always holds its whole context.
    is_managed: bool,
    finished: bool,
    prefill: Prefill,
    reasoning_tokens: usize,
    /// What an encoder made of it.
    vector: Option<Arc<[f32]>>,
}

struct Echo<'a> {
    text: Option<&'a str>,
    scores: Option<Vec<Score>>,
}

impl<'a> TokenChoice<'a> {
    pub fn new(
        text: &'a ModelText,
        is_managed: bool,
        request: &'a Request,
        output_format: OutputFormat,
        index: usize,
        sequence: Sequence,
    ) -> Self {
        let parser = request.conversation().and_then(|chat| Parser::new(&chat.tools, &request.format, output_format));
        let vocabulary = text.vocabulary();
        let (detokenizer, text) = match &request.input {
            Input::Chat(chat) if !chat.prefill.is_empty() => (Detokenizer::continuing(vocabulary), None),
            Input::Chat(_) | Input::Texts(_) => (Detokenizer::fresh(vocabulary), None),
            Input::Prompts(prompts) => (Detokenizer::continuing(vocabulary), prompts[index / request.choices].text()),
        };
        let written = if request.keeps_special_tokens {
            SpecialTokens::All
        } else if parser.is_some() || sequence.grammar.is_some() {
            SpecialTokens::Marks
        } else {
            SpecialTokens::None
        };
        Self {
            index,
            request,
            detokenizer: detokenizer.writing(written),
            parser,
            echo: request.echo.then(|| Echo { text, scores: sequence.score_prompt.then(Vec::new) }),
            sequence,
            is_managed,
            finished: false,
            prefill: Prefill::default(),
            reasoning_tokens: 0,
            vector: None,
        }
    }

    /// Ends it with a vector from the cache.
    pub fn finish_from_cache(&mut self, values: Arc<[f32]>, events: &mut Vec<Event>) {
        self.prefill.cached_tokens = Some(self.sequence.prompt.len());
        self.conclude(values, events);
    }

    /// The token that ends an answer is counted, but is no part of its text unless the request keeps it. It has a logprob
    /// in text completions, whose clients count on one for each token, and none in chat, as at OpenAI.
    ///
    /// That token, or the last that there is room for, ends the choice here, since the worker may be lost before it says so itself.
    fn token(&mut self, id: TokenId, score: Option<Score>, events: &mut Vec<Event>) -> Flow {
        let Request { min_tokens, stop_tokens, keeps_stop, suffix, .. } = self.request;
        if self.completion_tokens() == *min_tokens {
            self.watch_for_stops();
        }
        let is_stop_token = self.completion_tokens() >= *min_tokens && stop_tokens.contains(&id);
        let is_end = is_stop_token || self.sequence.end_tokens.contains(&id);
        self.sequence.generated.push(id);
        self.write_echo(events);
        if !is_end || *keeps_stop {
            let (delta, was_thinking) = (self.detokenizer.push(id, score), self.is_thinking());
            self.write(delta, events);
            self.reasoning_tokens += usize::from(was_thinking || self.is_thinking());
        } else if self.request.conversation().is_none() {
            self.write(self.detokenizer.unwritten(id, score), events);
        }
        let early =
            self.detokenizer.stopped().map(FinishReason::StopString).or_else(|| self.parser.as_ref()?.early_end());
        if is_end || early.is_some() {
            self.finish(early.unwrap_or(FinishReason::Stop), events);
        } else if self.remaining_tokens() == 0 {
            self.finish(FinishReason::Length, events);
        }
        // A worker may stop only at the model's own end tokens, as llama-server does.
        let may_run_on = is_stop_token || (is_end && suffix.is_some());
        if early.is_some() || may_run_on { Flow::Stop } else { Flow::Continue }
    }

    /// With a parser, stop strings apply only to the text that it finds.
    fn watch_for_stops(&mut self) {
        let stops = StopScanner::new(self.request.stop.clone(), self.request.keeps_stop);
        match &mut self.parser {
            Some(parser) => parser.stop_at(stops),
            None => self.detokenizer.stop_at(stops),
        }
    }

    fn remaining_tokens(&self) -> usize {
        self.sequence.max_tokens.saturating_sub(self.completion_tokens())
    }

    fn is_thinking(&self) -> bool {
        self.parser.as_ref().is_some_and(Parser::is_thinking)
    }

    fn finish(&mut self, reason: FinishReason, events: &mut Vec<Event>) {
        self.write_echo(events);
        let held_back = self.detokenizer.finish();
        self.write(held_back, events);
        let (rest, reason) = self.parser.as_mut().map_or((Vec::new(), reason), |parser| parser.finish(reason));
        events.extend(rest.into_iter().map(|delta| Event::Delta { choice: self.index, delta }));
        events.push(Event::Finish { choice: self.index, reason });
        self.finished = true;
    }

    fn conclude(&mut self, values: Arc<[f32]>, events: &mut Vec<Event>) {
        events.push(Event::Vector { choice: self.index, values });
        self.finished = true;
    }

    fn write_echo(&mut self, events: &mut Vec<Event>) {
        if let Some(Echo { text, scores }) = self.echo.take() {
            let delta = self.detokenizer.echo(&self.sequence.prompt, text, scores);
            self.write(delta, events);
        }
    }

    fn write(&mut self, delta: Delta, events: &mut Vec<Event>) {
        let event = |delta| Event::Delta { choice: self.index, delta };
        match &mut self.parser {
            _ if delta == Delta::default() => {}
            Some(parser) => events.extend(parser.push(delta).into_iter().map(event)),
            None => events.push(event(delta)),
        }
    }
}

impl Choice for TokenChoice<'_> {
    fn is_finished(&self) -> bool {
        self.finished
    }

    fn can_resume(&self) -> bool {
        true
    }

    fn least_kv_tokens(&self) -> usize {
        let generated = self.completion_tokens();
        let room = self.remaining_tokens().min(LEAST_ROOM_TOKENS.max(generated));
        if self.is_managed { 0 } else { self.sequence.prompt.len() + generated + room }
    }

    /// A prompt that was being scored is scored afresh.
    fn remainder(&mut self, kv_tokens: usize) -> Sequence {
        let scores = self.echo.as_mut().and_then(|echo| echo.scores.as_mut());
        self.sequence.score_prompt = scores.map(Vec::clear).is_some();
        let room = if self.is_managed { usize::MAX } else { kv_tokens.saturating_sub(self.sequence.prompt.len()) };
        Sequence { max_tokens: self.sequence.max_tokens.min(room), ..self.sequence.clone() }
    }

    fn apply(&mut self, update: Update, events: &mut Vec<Event>) -> Result<Flow, ApiError> {
        self.prefill.note(&update);
        match update {
            _ if self.finished => {}
            Update::PromptScore(score) => {
                if let Some(Echo { scores: Some(scores), .. }) = &mut self.echo {
                    scores.push(score);
                }
            }
            Update::Token { id, score } => return Ok(self.token(id, score, events)),
            Update::Vector(values) => {
                self.vector = Some(Arc::clone(&values));
                self.conclude(values, events);
            }
            // It has only filled its replica's KV cache.
            Update::Ended(Ending::Finished(FinishReason::Length))
                if !self.is_managed && self.remaining_tokens() > 0 => {}
            Update::Ended(Ending::Finished(reason)) => self.finish(reason, events),
            Update::Started { .. } | Update::Used(_) | Update::Chunk { .. } | Update::Ended(_) => {}
        }
        Ok(Flow::Continue)
    }

    fn completion_tokens(&self) -> usize {
        self.sequence.generated.len()
    }

    fn usage(&self, is_whole: bool) -> Usage {
        let prompt =
            (self.sequence.choice == 0).then(|| self.prefill.usage(Some(self.sequence.prompt.len()), is_whole));
        let (completion_tokens, reasoning_tokens) = (self.completion_tokens(), self.reasoning_tokens);
        Usage { completion_tokens, reasoning_tokens, ..prompt.unwrap_or_default() }
    }

    fn vector(&self) -> Option<(&[TokenId], Arc<[f32]>)> {
        Some((&self.sequence.prompt, self.vector.clone()?))
    }
}
