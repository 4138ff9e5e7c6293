//! What a gateway and a worker say to each other. It is tokens only: the gateway owns text.

use std::sync::Arc;

use crate::{DeviceTime, FinishReason, Priority, Sampling, TokenId};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(pub u64);

#[derive(Debug, Clone)]
pub enum Command {
    /// Sequences that join the queue together.
    Start(Vec<Sequence>),
    /// Ends a sequence before the next step. One that has already ended is ignored.
    Cancel(SequenceId),
}

/// All that a worker needs to start a sequence, or to resume one that another began.
#[derive(Debug, Clone)]
pub struct Sequence {
    pub id: SequenceId,
    pub model: String,
    /// Workloads take turns on the engine, and share no cached prefix.
    pub workload: Arc<str>,
    pub priority: Priority,
    pub prompt: Arc<[TokenId]>,
    /// Tokens generated so far. They count towards `max_tokens`.
    pub generated: Vec<TokenId>,
    pub max_tokens: usize,
    pub end_tokens: Vec<TokenId>,
    pub sampling: Arc<Sampling>,
    pub seed: u64,
    /// Which of its prompt's `n` answers this is.
    pub choice: usize,
    /// Report logprobs, with this many alternatives.
    pub logprobs: Option<usize>,
    /// Report the logprobs of the prompt's tokens too.
    pub score_prompt: bool,
}

/// What happened to each sequence during one turn of the worker's loop.
pub type Report = Vec<(SequenceId, Update)>;

#[derive(Debug, Clone, PartialEq)]
pub enum Update {
    /// The sequence left the queue, and found this much of its prompt already computed.
    Started {
        cached_tokens: usize,
    },
    /// The score of the next prompt token, from the second on.
    PromptScore(Score),
    Token {
        id: TokenId,
        score: Option<Score>,
    },
    /// The sequence's share of a step.
    Used(DeviceTime),
    /// Sent exactly once for every sequence, last.
    Ended(Ending),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Ending {
    Finished(FinishReason),
    Cancelled,
    Failed(String),
}

/// A token's logprob under the model, before any bias, penalty or temperature.
#[derive(Debug, Clone, PartialEq)]
pub struct Score {
    pub logprob: f32,
    /// The likeliest tokens at this position, best first.
    pub top: Vec<(TokenId, f32)>,
}
