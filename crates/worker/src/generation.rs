//! What one sequence makes of the logits that the model gives it.

use std::ops::Range;
use std::time::Duration;

use aloft_grammar::Constraint;
use aloft_types::protocol::{Ending, Report, Sequence, SequenceId, Update};
use aloft_types::{DeviceTime, FinishReason, TokenId};

use crate::logits;
use crate::sampler::Sampler;

pub struct Generation {
    sequence: Sequence,
    sampler: Sampler,
    constraint: Option<Constraint>,
    started: bool,
}

pub enum Outcome {
    Continue(TokenId),
    End(Ending),
}

impl Generation {
    pub fn new(sequence: Sequence, constraint: Option<Constraint>) -> Self {
        Self { sampler: Sampler::new(&sequence), sequence, constraint, started: false }
    }

    pub fn per_token(&self) -> Option<Duration> {
        self.sequence.per_token
    }

    /// Something to report the first time that the sequence is in a step, which begins at `position`.
    pub fn start(&mut self, position: usize) -> Option<(SequenceId, Update)> {
        let started = Update::Started { cached_tokens: position.min(self.sequence.prompt.len()) };
        (!std::mem::replace(&mut self.started, true)).then_some((self.sequence.id, started))
    }

    /// Books the `time` of a chunk at `positions`.
    pub fn spent(&self, positions: &Range<usize>, time: Duration) -> DeviceTime {
        match positions.end.min(self.sequence.prompt.len()).saturating_sub(positions.start) {
            0 => DeviceTime { output: time, ..DeviceTime::default() },
            tokens_read => DeviceTime { input: time, tokens_read, ..DeviceTime::default() },
        }
    }

    /// Takes an encoder's one row.
    pub fn absorb_vector(&mut self, _position: usize, vector: &[f32], report: &mut Report) -> Option<Outcome> {
        report.push((self.sequence.id, Update::Vector(vector.into())));
        Some(Outcome::End(Ending::Finished(FinishReason::Stop)))
    }

    /// Takes the logits that follow `position`. There is an outcome once they follow the last token.
    pub fn absorb(&mut self, position: usize, logits: &[f32], report: &mut Report) -> Option<Outcome> {
        let Sequence { id, prompt, generated, max_tokens, end_tokens, logprobs, .. } = &mut self.sequence;
        if let Some(&next) = prompt.get(position + 1) {
            report.push((*id, Update::PromptScore(logits::score(logits, next, logprobs.unwrap_or(0)))));
        }
        if position + 1 < prompt.len() + generated.len() {
            return None;
        }

        if generated.len() < *max_tokens {
            let masked = match self.constraint.as_mut().map(|constraint| constraint.mask(logits)).transpose() {
                Ok(masked) => masked,
                Err(problem) => return Some(Outcome::End(Ending::Unenforceable(problem))),
            };
            let token = self.sampler.sample(masked.as_deref().unwrap_or(logits), position + 1);
            generated.push(token);
            report
                .push((*id, Update::Token { id: token, score: logprobs.map(|top| logits::score(logits, token, top)) }));
            if end_tokens.contains(&token) {
                return Some(Outcome::End(Ending::Finished(FinishReason::Stop)));
            }
            if let Some(Err(problem)) = self.constraint.as_mut().map(|constraint| constraint.advance(token)) {
                return Some(Outcome::End(Ending::Unenforceable(problem)));
            }
            if generated.len() < *max_tokens {
                return Some(Outcome::Continue(token));
            }
        }
        Some(Outcome::End(Ending::Finished(FinishReason::Length)))
    }
}
