//! The distributions of lengths and gaps.

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde::Deserialize;

use super::request::MAX_TOKENS;

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a length must be a number of tokens, or like { median = 100, mean = 150, max = 1000 }"
)]
pub enum Lengths {
    Fixed(usize),
    /// Log-normal, and then cut.
    Skewed {
        median: f64,
        mean: f64,
        max: usize,
    },
}

impl Lengths {
    pub(crate) fn check(&self) -> Result<()> {
        let (median, mean, max) = match *self {
            Self::Fixed(tokens) => (tokens as f64, tokens as f64, tokens),
            Self::Skewed { median, mean, max } => (median, mean, max),
        };
        let is_in_order = 1.0 <= median && median <= mean && mean <= max as f64 && max <= MAX_TOKENS;
        ensure!(is_in_order, "a length must be from 1 to {MAX_TOKENS} tokens, with `median` ≤ `mean` ≤ `max`");
        Ok(())
    }

    pub(crate) fn longest(&self) -> usize {
        match *self {
            Self::Fixed(tokens) => tokens,
            Self::Skewed { max, .. } => max,
        }
    }

    pub fn draw(&self, random: &mut Rng) -> usize {
        match *self {
            Self::Fixed(tokens) => tokens,
            Self::Skewed { median, mean, max } => {
                let tokens = median * ((2.0 * (mean / median).ln()).sqrt() * normal(random)).exp();
                ((tokens + 0.5) as usize).clamp(1, max)
            }
        }
    }
}

/// Of mean 1.
pub fn exponential(random: &mut Rng) -> f64 {
    -(1.0 - random.f64()).ln()
}

/// Of mean 1, and standard deviation `burstiness`.
pub fn gap(random: &mut Rng, burstiness: f64) -> f64 {
    if burstiness == 1.0 { exponential(random) } else { gamma(random, burstiness.powi(-2)) * burstiness.powi(2) }
}

fn normal(random: &mut Rng) -> f64 {
    (2.0 * exponential(random)).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}

/// By Marsaglia and Tsang's method.
fn gamma(random: &mut Rng, shape: f64) -> f64 {
    if shape < 1.0 {
        return gamma(random, shape + 1.0) * random.f64().powf(shape.recip());
    }
    let scale = shape - 1.0 / 3.0;
    loop {
        let spread = normal(random);
        let cube = (1.0 + spread / (9.0 * scale).sqrt()).powi(3);
        if cube > 0.0 && -exponential(random) < spread * spread / 2.0 + scale * (1.0 - cube + cube.ln()) {
            return scale * cube;
        }
    }
}
