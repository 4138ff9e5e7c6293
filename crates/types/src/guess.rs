//! A drafted token, before the model has been asked about it.

use crate::TokenId;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Guess {
    pub token: TokenId,
    pub basis: Basis,
    /// That it is accepted, together with every guess before it in its draft.
    pub chance: f32,
}

/// What a guess rests on. Acceptance is measured for each kind of these.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Basis {
    /// The latest `length` tokens have come before, and this one followed them.
    Repeat { length: usize, is_from_another_answer: bool },
    /// The grammar allows no other text. It may allow other tokens for that text, above all at its end.
    Forced { is_last: bool },
    /// The draft model gave it this probability.
    Model { probability: f32 },
}
