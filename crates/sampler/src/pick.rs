//! Picking on the host. The GPU's kernel is checked against this.

use std::borrow::Cow;

use aloft_types::draw::{Adjustment, Pick};
use aloft_types::{Sampling, TokenId};

use crate::logits;

pub fn pick(pick: &Pick, logits: &[f32]) -> TokenId {
    let logits = adjust(pick, logits);
    if pick.settings.is_greedy() { logits::best(&logits) } else { sample(&logits, &pick.settings, pick.uniform) }
}

pub fn adjust<'a>(pick: &Pick, logits: &'a [f32]) -> Cow<'a, [f32]> {
    let mut logits = pick.allowed.as_ref().map_or(Cow::Borrowed(logits), |allowed| allowed.mask(logits).into());
    let repetition = pick.settings.repetition_penalty;
    for &Adjustment { token, bias, is_repeated, penalty } in &pick.adjustments {
        if let Some(logit) = logits.to_mut().get_mut(token as usize) {
            *logit += bias;
            if is_repeated {
                *logit = if *logit > 0.0 { *logit / repetition } else { *logit * repetition };
            }
            *logit -= penalty;
        }
    }
    logits
}

/// Temperature, then `min_p`, `top_k` and `top_p`.
fn sample(logits: &[f32], settings: &Sampling, uniform: f64) -> TokenId {
    let Sampling { temperature, top_p, top_k, min_p, .. } = *settings;
    let highest = logits::highest(logits);
    // The likeliest token weighs exactly 1, so it passes every filter.
    let weight = |&logit: &f32| logits::exp((logit - highest) / temperature);
    let weights: Vec<f32> = logits.iter().map(weight).map(|weight| if weight < min_p { 0.0 } else { weight }).collect();

    let drawn = match top_k {
        None if top_p >= 1.0 => choose((0..).zip(weights.iter().copied()), uniform),
        None => {
            let total = f64::from(logits::sum(&weights));
            // Lighter tokens cannot add up to the mass that `top_p` leaves out, so they need no sorting.
            let floor = (total * f64::from(1.0 - top_p) / weights.len() as f64) as f32;
            let mut heavy: Vec<_> = (0..).zip(weights.iter().copied()).filter(|&(_, weight)| weight >= floor).collect();
            heavy.sort_unstable_by(logits::best_first);
            choose(nucleus(&heavy, total * f64::from(top_p)), uniform)
        }
        Some(count) => {
            let top = logits::likeliest(&weights, count);
            choose(nucleus(&top, mass(top.iter().copied()) * f64::from(top_p)), uniform)
        }
    };
    drawn.unwrap_or_else(|| logits::best(logits))
}

fn mass(tokens: impl Iterator<Item = (TokenId, f32)>) -> f64 {
    tokens.map(|(_, weight)| f64::from(weight)).sum()
}

/// The fewest of `ranked`, and at least one, whose weights reach `wanted`.
fn nucleus(ranked: &[(TokenId, f32)], wanted: f64) -> impl Iterator<Item = (TokenId, f32)> + Clone {
    let last = reach(ranked.iter().copied(), |mass| mass >= wanted).map_or(ranked.len(), |(index, _)| index);
    ranked.iter().copied().take(last + 1)
}

fn choose(tokens: impl Iterator<Item = (TokenId, f32)> + Clone, uniform: f64) -> Option<TokenId> {
    let target = uniform * mass(tokens.clone());
    reach(tokens, |mass| mass > target).map(|(_, token)| token)
}

/// The index and the token at which the running sum of weights becomes `enough`.
fn reach(tokens: impl Iterator<Item = (TokenId, f32)>, enough: impl Fn(f64) -> bool) -> Option<(usize, TokenId)> {
    let mut mass = 0.0;
    tokens.enumerate().find_map(|(index, (token, weight))| {
        mass += f64::from(weight);
        enough(mass).then_some((index, token))
    })
}
