//! What one sequence makes of the logits that the model gives it.

use std::ops::Range;
use std::time::Duration;

use aloft_grammar::Masks;
use aloft_sampler::Sampler;
use aloft_types::draw::{Draw, Drawn, Wanted};
use aloft_types::protocol::{Ending, Report, Sequence, SequenceId, Update};
use aloft_types::{DeviceTime, FinishReason, TokenId};

use crate::mask_wait::{GRACE, MaskWait};

/// For a row that nothing is wanted of.
pub const NO_DRAW: Draw = Draw { token: Wanted::Given(0), alternatives: None };

pub struct Generation {
    sequence: Sequence,
    sampler: Sampler,
    masks: Option<Masks>,
    /// The mask was not ready for the row that is being drawn.
    has_missed_mask: bool,
    /// Why the grammar could not say what may come next.
    dead_end: Option<String>,
    started: bool,
}

pub enum Outcome {
    Continue(TokenId),
    End(Ending),
}

impl Generation {
    pub fn new(sequence: Sequence, masks: Option<Masks>) -> Self {
        Self {
            sampler: Sampler::new(&sequence),
            sequence,
            masks,
            has_missed_mask: false,
            dead_end: None,
            started: false,
        }
    }

    pub fn per_token(&self) -> Option<Duration> {
        self.sequence.per_token
    }

    pub fn background_slowdown(&self) -> Option<f32> {
        self.sequence.background_slowdown
    }

    pub fn has_missed_mask(&self) -> bool {
        self.has_missed_mask
    }

    /// Whether its next mask is unlikely to come during a step of this length.
    pub fn has_slow_masks(&self, step: Duration) -> bool {
        self.masks.as_ref().is_some_and(|masks| masks.latency() > step.max(GRACE))
    }

    /// False if it has no mask to wait for.
    pub fn wake_when_mask_is_ready(&self) -> bool {
        self.masks.as_ref().is_some_and(Masks::wake_when_ready)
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
            prefill_tokens => DeviceTime { input: time, prefill_tokens, ..DeviceTime::default() },
        }
    }

    /// The length that the sequence may reach.
    pub fn most_tokens(&self) -> usize {
        self.sequence.prompt.len() + self.sequence.max_tokens
    }

    pub fn is_last(&self, position: usize) -> bool {
        position + 1 == self.sequence.prompt.len() + self.sequence.generated.len()
    }

    /// Whether `max_tokens` leaves room for another token after the next.
    pub fn may_go_on(&self) -> bool {
        self.sequence.generated.len() + 1 < self.sequence.max_tokens
    }

    /// What it wants of the logits that follow `position`.
    pub fn draw(&mut self, position: usize, wait: &mut MaskWait) -> Draw {
        let Sequence { prompt, generated, max_tokens, logprobs, priority, .. } = &self.sequence;
        if let Some(&next) = prompt.get(position + 1) {
            return Draw { token: Wanted::Given(next), alternatives: Some(logprobs.unwrap_or(0)) };
        } else if position + 1 < prompt.len() + generated.len() || generated.len() >= *max_tokens {
            return NO_DRAW;
        }
        let allowed = match self.masks.as_ref().map(|masks| wait.take(masks, *priority)) {
            None => None,
            Some(Some(Ok(allowed))) => Some(allowed),
            Some(Some(Err(problem))) => {
                self.dead_end = Some(problem);
                return NO_DRAW;
            }
            Some(None) => {
                self.has_missed_mask = true;
                return NO_DRAW;
            }
        };
        Draw { token: Wanted::Picked(self.sampler.pick(position + 1, allowed)), alternatives: *logprobs }
    }

    /// Takes what came of [`Self::draw`]. There is an outcome once that follows the last token, and had its mask.
    pub fn absorb(&mut self, position: usize, Drawn { token, score }: Drawn, report: &mut Report) -> Option<Outcome> {
        let Sequence { id, prompt, generated, max_tokens, end_tokens, .. } = &mut self.sequence;
        if position + 1 < prompt.len() + generated.len() {
            report.extend(score.map(|score| (*id, Update::PromptScore(score))));
            return None;
        } else if std::mem::take(&mut self.has_missed_mask) {
            return None;
        } else if let Some(problem) = self.dead_end.take() {
            return Some(Outcome::End(Ending::Unenforceable(problem)));
        }

        if generated.len() < *max_tokens {
            generated.push(token);
            self.sampler.remember(token);
            report.push((*id, Update::Token { id: token, score }));
            if end_tokens.contains(&token) {
                return Some(Outcome::End(Ending::Finished(FinishReason::Stop)));
            }
            if generated.len() < *max_tokens {
                if let Some(masks) = &self.masks {
                    masks.advance(token);
                }
                return Some(Outcome::Continue(token));
            }
        }
        Some(Outcome::End(Ending::Finished(FinishReason::Length)))
    }
}
