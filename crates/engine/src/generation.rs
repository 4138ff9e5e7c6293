//! What one sequence makes of the logits that the model gives it.

use std::borrow::Cow;
use std::ops::Range;
use std::time::Duration;

use aloft_grammar::{Guesser, Masks};
use aloft_sampler::Sampler;
use aloft_types::draw::{Allowed, Draw, Drawn, Wanted};
use aloft_types::guess::{Basis, Guess};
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
    /// The guesses in the step that is under way, each with the draw for the row that follows it.
    draft: Vec<(Guess, Draw)>,
    /// The position of the first of them, and how many have been accepted so far.
    draft_start: usize,
    accepted: usize,
}

pub enum Outcome {
    Continue,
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
            draft: Vec::new(),
            draft_start: 0,
            accepted: 0,
        }
    }

    pub fn sequence(&self) -> &Sequence {
        &self.sequence
    }

    pub fn masks(&self) -> Option<&Masks> {
        self.masks.as_ref()
    }

    /// The most guesses that `max_tokens` leaves a use for.
    pub fn room_for_drafts(&self) -> usize {
        self.sequence.max_tokens.saturating_sub(self.sequence.generated.len() + 1)
    }

    /// `masks` is empty, or has the one that follows each guess. With no guesses, it ends the last draft.
    pub fn set_draft(&mut self, guesses: &[Guess], masks: Vec<Allowed>) {
        (self.draft_start, self.accepted) = (self.length(), 0);
        self.draft.clear();
        let (mut sampler, mut masks) = (Cow::Borrowed(&self.sampler), masks.into_iter());
        for (position, &guess) in (self.draft_start..).zip(guesses) {
            sampler.to_mut().remember(guess.token);
            let token = Wanted::Picked(sampler.pick(position + 1, masks.next()));
            self.draft.push((guess, Draw { token, alternatives: self.sequence.logprobs }));
        }
    }

    pub fn has_draft(&self) -> bool {
        !self.draft.is_empty()
    }

    /// Whether the row at `position` follows a guess that has not been accepted.
    pub fn is_wasted(&self, position: usize) -> bool {
        self.has_draft() && position >= self.draft_start + self.accepted
    }

    /// Each guess that the last step got as far as, and whether it was right.
    pub fn checked(&self) -> impl Iterator<Item = (Basis, bool)> {
        self.draft
            .iter()
            .enumerate()
            .take(self.accepted + 1)
            .map(|(index, (guess, _))| (guess.basis, index < self.accepted))
    }

    /// How a draft model is to draw, after it has `guessed` some tokens. It has the same random number as the real draw,
    /// so two models that agree on the odds agree on the token.
    pub fn draw_after(&self, guessed: &[TokenId]) -> Draw {
        let mut sampler = self.sampler.clone();
        guessed.iter().for_each(|&token| sampler.remember(token));
        Draw { token: Wanted::Picked(sampler.pick(self.length() + guessed.len(), None)), alternatives: Some(0) }
    }

    /// Those that the last step gave it.
    pub fn new_tokens(&self) -> &[TokenId] {
        &self.sequence.generated[self.sequence.generated.len() - 1 - self.accepted..]
    }

    /// After [`Outcome::Continue`].
    pub fn go_on(&mut self, guesser: Option<Guesser>) {
        if let Some(masks) = &self.masks {
            masks.advance(self.new_tokens(), guesser);
        }
        self.set_draft(&[], Vec::new());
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
            0 => DeviceTime {
                output: time,
                drafted_tokens: self.draft.len(),
                accepted_tokens: self.accepted,
                ..DeviceTime::default()
            },
            prefill_tokens => DeviceTime { input: time, prefill_tokens, ..DeviceTime::default() },
        }
    }

    /// The length that the sequence may reach.
    pub fn most_tokens(&self) -> usize {
        self.sequence.prompt.len() + self.sequence.max_tokens
    }

    pub fn is_last(&self, position: usize) -> bool {
        position + 1 == self.length()
    }

    fn length(&self) -> usize {
        self.sequence.prompt.len() + self.sequence.generated.len()
    }

    /// Whether `max_tokens` leaves room for another token after the next.
    pub fn may_go_on(&self) -> bool {
        self.sequence.generated.len() + 1 < self.sequence.max_tokens
    }

    /// What it wants of the logits that follow `position`.
    pub fn draw(&mut self, position: usize, wait: &mut MaskWait) -> Draw {
        let Sequence { prompt, generated, max_tokens, logprobs, priority, .. } = &self.sequence;
        if let Some((_, draw)) = position.checked_sub(self.draft_start).and_then(|index| self.draft.get(index)) {
            return draw.clone();
        } else if let Some(&next) = prompt.get(position + 1) {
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

    /// Takes what came of [`Self::draw`]. There is an outcome once that follows the last token, had its
    /// mask, and is not the draft's next guess.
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
                let is_guessed = self.draft.get(self.accepted).is_some_and(|(guess, _)| guess.token == token);
                self.accepted += usize::from(is_guessed);
                return (!is_guessed).then_some(Outcome::Continue);
            }
        }
        Some(Outcome::End(Ending::Finished(FinishReason::Length)))
    }
}
