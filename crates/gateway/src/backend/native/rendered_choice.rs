//! A choice whose text is a managed engine's work: the engine's chunks in, and out again but for what they repeat.

use std::sync::Arc;

use aloft_types::protocol::{Sequence, Update};
use aloft_types::{ApiError, ErrorKind, Event, Usage};
use aloft_wire::managed::{Diverged, Rendered, Transcript, without_cap, without_tool_images};
use serde_json::Value;

use super::choice::{Choice, Flow, Prefill};

pub struct RenderedChoice<'a> {
    index: usize,
    request: &'a Rendered,
    /// With every token so far, where the engine names them.
    sequence: Sequence,
    transcript: Transcript,
    finished: bool,
    prefill: Prefill,
    /// The chunks that the client has had, each of a token at least.
    chunks: usize,
    /// The engine's own `usage`.
    counted: Value,
}

impl<'a> RenderedChoice<'a> {
    pub fn new(request: &'a Rendered, index: usize, sequence: Sequence) -> Self {
        let (transcript, prefill, counted) = Default::default();
        Self { index, request, sequence, transcript, finished: false, prefill, chunks: 0, counted }
    }

    fn read(&mut self, json: Arc<str>, events: &mut Vec<Event>) -> Result<(), ApiError> {
        let mut chunk: Value = serde_json::from_str(&json).unwrap_or_default();
        if let Some(usage) =
            chunk.as_object_mut().and_then(|fields| fields.shift_remove("usage")).filter(Value::is_object)
        {
            self.counted = usage;
        }
        if chunk.get("choices").is_none() {
            // The whole reply of an encoder.
            self.finished = true;
            events.push(Event::Passthrough(json));
        } else if let Some(choice) = chunk.pointer_mut("/choices/0").filter(|_| !self.finished)
            && self.transcript.keep_new(choice).map_err(diverged)?
        {
            choice["index"] = self.index.into();
            self.finished = !choice["finish_reason"].is_null();
            self.chunks += usize::from(!self.transcript.is_empty() && !self.finished);
            events.push(Event::Passthrough(chunk.to_string().into()));
        }
        Ok(())
    }

    fn count(&self, path: &str) -> Option<usize> {
        self.counted.pointer(path)?.as_u64().map(|count| count.min(u32::MAX.into()) as usize)
    }
}

impl Choice for RenderedChoice<'_> {
    fn is_finished(&self) -> bool {
        self.finished
    }

    /// The logprobs of tokens that are said again would be out of step with them.
    fn can_resume(&self) -> bool {
        !self.request.has_logprobs || (self.transcript.is_empty() && self.sequence.generated.is_empty())
    }

    fn least_kv_tokens(&self) -> usize {
        0
    }

    fn remainder(&mut self, _kv_tokens: usize) -> Sequence {
        self.transcript.start_again();
        self.sequence.clone()
    }

    fn apply(&mut self, update: Update, events: &mut Vec<Event>) -> Result<Flow, ApiError> {
        self.prefill.note(&update);
        if let Update::Chunk { json, tokens } = update {
            self.sequence.generated.extend(tokens);
            self.read(json, events)?;
        }
        Ok(Flow::Continue)
    }

    /// Only the engine knows how much of the context the prompt leaves, and whether its model can see.
    fn amend(&mut self, refusal: &ApiError) -> bool {
        let amended = self.sequence.request.as_deref().and_then(|job| match refusal.kind {
            ErrorKind::ContextLengthExceeded if self.request.cap_yields => without_cap(job),
            ErrorKind::InvalidValue => without_tool_images(job, refusal),
            _ => None,
        });
        amended.map(|job| self.sequence.request = Some(Arc::new(job))).is_some()
    }

    fn completion_tokens(&self) -> usize {
        let seen = if self.sequence.generated.is_empty() { self.chunks } else { self.sequence.generated.len() };
        self.count("/completion_tokens").unwrap_or(0).max(seen)
    }

    fn usage(&self, is_whole: bool) -> Usage {
        let length = self.count("/prompt_tokens").or_else(|| self.count("/total_tokens"));
        let prompt = (self.sequence.choice == 0).then(|| self.prefill.usage(length, is_whole));
        Usage {
            completion_tokens: self.completion_tokens(),
            reasoning_tokens: self.count("/completion_tokens_details/reasoning_tokens").unwrap_or(0),
            ..prompt.unwrap_or_default()
        }
    }
}

fn diverged(_: Diverged) -> ApiError {
    let message = "this request had to move to another engine, which did not continue the same answer; send it again";
    ApiError::retryable(ErrorKind::WorkersLost, message)
}
