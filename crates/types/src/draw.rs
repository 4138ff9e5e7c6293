//! What is wanted of one row of logits. It says so fully, so that a device can do it and keep the row to itself.

use std::sync::Arc;

use crate::protocol::Score;
use crate::{Sampling, TokenId};

#[derive(Debug, Clone)]
pub struct Draw {
    pub token: Wanted,
    /// Score the token too, with this many alternatives.
    pub alternatives: Option<usize>,
}

#[derive(Debug, Clone)]
pub enum Wanted {
    Given(TokenId),
    Picked(Pick),
}

/// The grammar applies first, then the adjustments, and then the temperature, `min_p`, `top_k` and `top_p`.
#[derive(Debug, Clone)]
pub struct Pick {
    pub settings: Arc<Sampling>,
    pub allowed: Option<Allowed>,
    /// At most one for each token.
    pub adjustments: Vec<Adjustment>,
    /// In `[0, 1)`.
    pub uniform: f64,
}

/// The bias is added, then a repeated token has its `repetition_penalty`, and then the penalty is taken off.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Adjustment {
    pub token: TokenId,
    pub bias: f32,
    pub is_repeated: bool,
    pub penalty: f32,
}

/// The tokens that a grammar lets come next.
#[derive(Debug, Clone)]
pub struct Allowed {
    /// One for each token, from the lowest bit of the first word.
    pub bits: Vec<u32>,
    pub end_token: TokenId,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Drawn {
    pub token: TokenId,
    pub score: Option<Score>,
}

impl Allowed {
    pub fn has(&self, token: TokenId) -> bool {
        self.bits.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
    }

    /// The logits, with minus infinity for each token that may not come next.
    ///
    /// Where the answer may end, a model that would rather say something forbidden is taken to have finished.
    /// Otherwise one that wants to chat after a call would be pushed into call after call.
    pub fn mask(&self, logits: &[f32]) -> Vec<f32> {
        let (mut masked, mut forbidden) = (logits.to_vec(), f32::NEG_INFINITY);
        for (logits, word) in masked.chunks_mut(32).zip(self.bits.iter().chain(std::iter::repeat(&0))) {
            for (_, logit) in logits.iter_mut().enumerate().filter(|(bit, _)| word >> bit & 1 == 0) {
                forbidden = forbidden.max(std::mem::replace(logit, f32::NEG_INFINITY));
            }
        }
        if let Some(end) = masked.get_mut(self.end_token as usize).filter(|end| end.is_finite()) {
            *end = end.max(forbidden);
        }
        masked
    }
}
