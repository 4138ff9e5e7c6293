//! For the formats that have one choice, made of blocks that each open, grow and close.

use std::borrow::Cow;

use aloft_types::{Answer, Choice, Delta, Event, FinishReason};

/// For reasoning that needs no signature. Clients take reasoning with none for unfinished, and do not send it back.
pub const PLACEHOLDER_SIGNATURE: &str = "unsigned";

/// A stream's choice so far.
#[derive(Default)]
pub struct Blocks(pub Choice);

/// Each has the index of its block.
pub enum Step<'a> {
    Open(usize),
    Grow(usize, &'a Delta),
    Sign(usize, &'a str),
    Close(usize),
}

impl Blocks {
    pub fn follow<'a>(&mut self, event: &'a Event) -> Vec<Step<'a>> {
        let before = self.0.blocks.len();
        match event {
            Event::Delta { delta, .. } => {
                self.0.add(delta.clone());
                let last = self.0.blocks.len() - 1;
                let turn = [before.checked_sub(1).map(Step::Close), Some(Step::Open(last))];
                let has_content = !(delta.text.is_empty() && delta.logprobs.is_empty());
                let turn = turn.into_iter().flatten().filter(|_| last == before);
                let signature = delta.signature.as_deref().map(|signature| Step::Sign(last, signature));
                turn.chain(has_content.then_some(Step::Grow(last, delta))).chain(signature).collect()
            }
            Event::Finish { reason, .. } => {
                self.0.finish = Some(*reason);
                self.0.blocks.resize(before.max(1), Delta::default());
                (before == 0).then_some(Step::Open(0)).into_iter().chain([Step::Close(before.max(1) - 1)]).collect()
            }
            Event::Vector { .. } | Event::Passthrough(_) | Event::Done(_) => Vec::new(),
        }
    }
}

/// An answer of nothing has one empty text, since programs read the first block without looking.
pub fn of(answer: &Answer) -> (Cow<'_, [Delta]>, Option<FinishReason>) {
    match answer.choices.first() {
        Some(choice) if !choice.blocks.is_empty() => (Cow::Borrowed(&choice.blocks), choice.finish),
        choice => (vec![Delta::default()].into(), choice.and_then(|choice| choice.finish)),
    }
}
