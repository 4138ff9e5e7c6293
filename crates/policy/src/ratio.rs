//! A moving average that weighs each observation by its size.

/// How much of the past each finished request leaves standing.
const DECAY: f64 = 0.9;
/// The measurement at load counts as much as a request of this many tokens.
const SEED_TOKENS: f64 = 32.0;

/// One decaying sum over another.
#[derive(Clone, Copy)]
pub struct Ratio(f64, f64);

impl Ratio {
    pub fn seeded(value: f64) -> Self {
        Self(value * SEED_TOKENS, SEED_TOKENS)
    }

    pub fn get(&self) -> f64 {
        self.0 / self.1
    }

    pub fn observe(&mut self, amount: f64, per: usize) {
        if per > 0 {
            *self = Self(self.0 * DECAY + amount, self.1 * DECAY + per as f64);
        }
    }
}
