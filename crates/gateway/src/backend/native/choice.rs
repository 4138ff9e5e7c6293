//! One choice of an answer, as failover sees it.

use std::sync::Arc;

use aloft_types::protocol::{Sequence, Update};
use aloft_types::{ApiError, Event, TokenId, Usage};

pub trait Choice: Send + Sync {
    /// The client has had its last event. The worker may still be a step or two ahead.
    fn is_finished(&self) -> bool;

    /// Whether another replica could carry on from what the client has had.
    fn can_resume(&self) -> bool;

    /// The KV cache that a replica must have to take it on.
    fn least_kv_tokens(&self) -> usize;

    /// What is left to do, as far as it fits in `kv_tokens`.
    fn remainder(&mut self, kv_tokens: usize) -> Sequence;

    /// Turns a worker's update into events. An ending that leaves the choice unfinished is the caller's to handle.
    fn apply(&mut self, update: Update, events: &mut Vec<Event>) -> Result<Flow, ApiError>;

    /// Changes a request that an engine has refused, if another attempt might then succeed.
    fn amend(&mut self, _refusal: &ApiError) -> bool {
        false
    }

    fn completion_tokens(&self) -> usize;

    /// A prompt counts once however many choices it has, and in an unfinished answer only as far as it was prefilled.
    fn usage(&self, is_whole: bool) -> Usage;

    /// An input, and what an encoder has just made of it.
    fn vector(&self) -> Option<(&[TokenId], Arc<[f32]>)> {
        None
    }
}

#[derive(PartialEq)]
pub enum Flow {
    Continue,
    /// A stop string, a stop token or a call has ended the choice, so the worker must be told to stop.
    Stop,
}

/// What workers have reported of a choice's prompt.
#[derive(Default)]
pub struct Prefill {
    /// As the first worker to begin on it found.
    pub cached_tokens: Option<usize>,
    pub computed_tokens: usize,
}

impl Prefill {
    pub fn note(&mut self, update: &Update) {
        match update {
            Update::Started { cached_tokens } => _ = self.cached_tokens.get_or_insert(*cached_tokens),
            Update::Used(time) => self.computed_tokens += time.prefill_tokens,
            _ => {}
        }
    }

    /// `length` is the prompt's, where that is known.
    pub fn usage(&self, length: Option<usize>, is_whole: bool) -> Usage {
        let cached = self.cached_tokens.unwrap_or(0);
        let done = cached + self.computed_tokens;
        let prompt_tokens = length.map_or(done, |length| if is_whole { length } else { length.min(done) });
        Usage { prompt_tokens, cached_tokens: cached.min(prompt_tokens), ..Usage::default() }
    }
}
