//! Arithmetic on a row of logits.
//!
//! It uses basic IEEE operations in a fixed order, so every machine gets the same bits, and loops
//! that the compiler can vectorize, because a row is as long as the vocabulary.

use std::cmp::Ordering;

use aloft_types::TokenId;
use aloft_types::protocol::Score;

const LANES: usize = 16;

pub fn are_finite(logits: &[f32]) -> bool {
    logits.iter().fold(true, |all, logit| all & logit.is_finite())
}

pub fn highest(logits: &[f32]) -> f32 {
    fold(logits, f32::NEG_INFINITY, |logit| logit, |a, b| if b > a { b } else { a })
}

pub fn sum(values: &[f32]) -> f32 {
    fold(values, 0.0, |value| value, |a, b| a + b)
}

/// The first of the likeliest tokens.
pub fn best(logits: &[f32]) -> TokenId {
    let highest = highest(logits);
    logits.iter().position(|&logit| logit == highest).unwrap_or(0) as TokenId
}

pub fn score(logits: &[f32], token: TokenId, alternatives: usize) -> Score {
    let highest = highest(logits);
    let log_total = f64::from(fold(logits, 0.0, |logit| exp(logit - highest), |a, b| a + b)).ln() as f32;
    let logprob = |logit: f32| logit - highest - log_total;
    let top = likeliest(logits, alternatives).into_iter().map(|(token, logit)| (token, logprob(logit)));
    Score { logprob: logits.get(token as usize).map_or(f32::NEG_INFINITY, |&logit| logprob(logit)), top: top.collect() }
}

/// The `count` highest values and their tokens, best first.
pub fn likeliest(values: &[f32], count: usize) -> Vec<(TokenId, f32)> {
    if count == 0 {
        return Vec::new();
    }
    let (mut kept, mut floor) = (Vec::new(), f32::NEG_INFINITY);
    for (token, &value) in (0..).zip(values) {
        if value > floor {
            kept.push((token, value));
            if kept.len() / 2 >= count {
                floor = kept.select_nth_unstable_by(count - 1, best_first).1.1;
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(best_first);
    kept.truncate(count);
    kept
}

/// A total order: ties go to the lower token.
pub fn best_first(a: &(TokenId, f32), b: &(TokenId, f32)) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// `e^x` for `x <= 0`, exactly zero from -88 down. The C library's would differ between machines.
#[inline]
pub fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that number's biased exponent in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let x = if x > -88.0 { x } else { -88.0 };
    let biased = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = biased - ROUNDER;
    let r = x - n * (355.0 / 512.0) + n * 2.121_944_4e-4;
    let series =
        [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0].iter().fold(1.0 / 720.0, |sum, term| sum * r + term);
    series * f32::from_bits(biased.to_bits() << 23)
}

#[inline]
fn fold(values: &[f32], start: f32, map: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (groups, tail) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for group in groups {
        for (lane, &value) in lanes.iter_mut().zip(group) {
            *lane = combine(*lane, map(value));
        }
    }
    lanes.into_iter().chain(tail.iter().map(|&value| map(value))).fold(start, &combine)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scores_match_a_direct_computation() {
        let mut random = fastrand::Rng::with_seed(2);
        for length in [1, 15, 16, 17, 1_000] {
            // Few distinct values, so that there are ties.
            let logits: Vec<f32> = (0..length).map(|_| random.i32(-200..200) as f32 / 4.0).collect();
            let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            let mut ranked: Vec<(TokenId, f32)> = (0..).zip(logits.iter().copied()).collect();
            ranked.sort_by(best_first);

            let score = score(&logits, 0, 20);
            assert!((f64::from(score.logprob) - (f64::from(logits[0]) - log_total)).abs() < 1e-4);
            assert!(score.top.iter().map(|top| top.0).eq(ranked.iter().take(20).map(|top| top.0)));
            assert_eq!(best(&logits), ranked[0].0);
        }
    }
}
