use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::NanoUsd;

/// One piece of an answer. Every wire format is rendered from a stream of these.
#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    Delta {
        choice: usize,
        delta: Delta,
    },
    /// The last event of one choice.
    Finish {
        choice: usize,
        reason: FinishReason,
    },
    /// An encoder's answer to one input: its embedding, or its one score.
    Vector {
        choice: usize,
        values: Arc<[f32]>,
    },
    /// A chunk of an upstream's stream, or its whole reply, as a JSON object.
    Passthrough(Arc<str>),
    /// The last event of a whole answer.
    Done(Usage),
}

/// New text, and the logprobs of new tokens. The two need not line up: text is held back while it
/// may be the start of a character or of a stop string.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Delta {
    pub part: Part,
    pub text: String,
    pub logprobs: Vec<TokenLogprob>,
    /// On reasoning: opaque text that the client is to send back with it.
    pub signature: Option<Box<str>>,
}

impl Delta {
    pub fn new(part: Part, text: impl Into<String>) -> Self {
        Self { part, text: text.into(), logprobs: Vec::new(), signature: None }
    }
}

/// What a delta's text is. A call's deltas come together, with no other part between them.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Part {
    #[default]
    Text,
    Reasoning,
    Arguments(Arc<Call>),
}

#[derive(Debug, PartialEq)]
pub struct Call {
    /// Among its choice's calls.
    pub index: usize,
    pub name: String,
    /// An upstream's. Ours are made for each reply, so that a cached answer repeats none.
    pub id: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct TokenLogprob {
    pub bytes: Arc<[u8]>,
    /// `None` for a prompt's first token, which nothing predicts.
    pub logprob: Option<f32>,
    pub top: Vec<Candidate>,
    /// Characters of the choice's text that come before this token.
    pub text_offset: usize,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    pub bytes: Arc<[u8]>,
    pub logprob: f32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FinishReason {
    Stop,
    /// Which of the request's stop strings.
    StopString(usize),
    Length,
    ToolCalls,
    /// By an upstream's content filter.
    Filtered,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// Prompt tokens that a cache spared the engine.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Those of them that went on reasoning.
    pub reasoning_tokens: usize,
    /// `None` where no price is configured.
    pub cost: Option<NanoUsd>,
}

impl Usage {
    pub fn total_tokens(&self) -> usize {
        self.prompt_tokens + self.completion_tokens
    }

    /// The usage of a request that was given this answer without the engine working for it.
    #[must_use]
    pub fn reused(self) -> Self {
        Self { cached_tokens: self.prompt_tokens, cost: self.cost.map(|_| NanoUsd(0)), ..self }
    }
}

/// A whole answer: the event stream, folded.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Answer {
    pub choices: Vec<Choice>,
    pub passthrough: Vec<Arc<str>>,
    pub usage: Usage,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Choice {
    /// Each is a run of deltas of one part, joined.
    pub blocks: Vec<Delta>,
    pub vector: Arc<[f32]>,
    pub finish: Option<FinishReason>,
}

impl Choice {
    pub fn add(&mut self, delta: Delta) {
        match self.blocks.last_mut().filter(|block| block.part == delta.part) {
            Some(block) => {
                block.text.push_str(&delta.text);
                block.logprobs.extend(delta.logprobs);
                block.signature = delta.signature.or(block.signature.take());
            }
            None => self.blocks.push(delta),
        }
    }
}

impl Answer {
    pub fn absorb(&mut self, event: Event) {
        match event {
            Event::Delta { choice, delta } => self.choice(choice).add(delta),
            Event::Finish { choice, reason } => self.choice(choice).finish = Some(reason),
            Event::Vector { choice, values } => self.choice(choice).vector = values,
            Event::Passthrough(part) => self.passthrough.push(part),
            Event::Done(usage) => self.usage = usage,
        }
    }

    fn choice(&mut self, index: usize) -> &mut Choice {
        if self.choices.len() <= index {
            self.choices.resize_with(index + 1, Choice::default);
        }
        &mut self.choices[index]
    }
}
