//! Picks a token. The pick depends only on the logits, the settings, the tokens so far, the seed, the
//! choice and the position, so a sequence can be recomputed or resumed anywhere.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use aloft_types::protocol::Sequence;
use aloft_types::{Sampling, TokenId};

use crate::logits;

pub struct Sampler {
    settings: Arc<Sampling>,
    seed: u64,
    choice: usize,
    /// How often each token was generated: 0 for one that is only in the prompt. `None` with no penalty.
    seen: Option<HashMap<TokenId, u32>>,
}

impl Sampler {
    pub fn new(sequence: &Sequence) -> Self {
        let settings = Arc::clone(&sequence.sampling);
        let penalized =
            settings.presence_penalty != 0.0 || settings.frequency_penalty != 0.0 || settings.repetition_penalty != 1.0;
        let seen = penalized.then(|| sequence.prompt.iter().map(|&token| (token, 0)).collect());
        let mut sampler = Self { settings, seed: sequence.seed, choice: sequence.choice, seen };
        sequence.generated.iter().for_each(|&token| sampler.remember(token));
        sampler
    }

    pub fn sample(&mut self, logits: &[f32], position: usize) -> TokenId {
        let logits = self.adjust(logits);
        let token = if self.settings.is_greedy() { logits::best(&logits) } else { self.draw(&logits, position) };
        self.remember(token);
        token
    }

    fn remember(&mut self, token: TokenId) {
        if let Some(seen) = &mut self.seen {
            *seen.entry(token).or_default() += 1;
        }
    }

    /// Bias, then penalties. Repetition counts the prompt too; presence and frequency do not.
    fn adjust<'a>(&self, logits: &'a [f32]) -> Cow<'a, [f32]> {
        let Sampling { presence_penalty, frequency_penalty, repetition_penalty, ref logit_bias, .. } = *self.settings;
        let mut logits = Cow::Borrowed(logits);
        for (&token, bias) in logit_bias {
            if let Some(logit) = logits.to_mut().get_mut(token as usize) {
                *logit += bias;
            }
        }
        for (&token, &count) in self.seen.iter().flatten() {
            if let Some(logit) = logits.to_mut().get_mut(token as usize) {
                *logit = if *logit > 0.0 { *logit / repetition_penalty } else { *logit * repetition_penalty };
                *logit -= frequency_penalty * count as f32 + if count > 0 { presence_penalty } else { 0.0 };
            }
        }
        logits
    }

    /// Temperature, then `min_p`, `top_k` and `top_p`.
    fn draw(&self, logits: &[f32], position: usize) -> TokenId {
        let Sampling { temperature, top_p, top_k, min_p, .. } = *self.settings;
        let highest = logits::highest(logits);
        // The likeliest token weighs exactly 1, so it passes every filter.
        let weight = |&logit: &f32| logits::exp((logit - highest) / temperature);
        let weights: Vec<f32> =
            logits.iter().map(weight).map(|weight| if weight < min_p { 0.0 } else { weight }).collect();

        let drawn = match top_k {
            None if top_p >= 1.0 => pick((0..).zip(weights.iter().copied()), self.uniform(position)),
            None => {
                let total = f64::from(logits::sum(&weights));
                // Lighter tokens cannot add up to the mass that `top_p` leaves out, so they need no sorting.
                let floor = (total * f64::from(1.0 - top_p) / weights.len() as f64) as f32;
                let mut heavy: Vec<_> =
                    (0..).zip(weights.iter().copied()).filter(|&(_, weight)| weight >= floor).collect();
                heavy.sort_unstable_by(logits::best_first);
                pick(nucleus(&heavy, total * f64::from(top_p)), self.uniform(position))
            }
            Some(count) => {
                let top = logits::likeliest(&weights, count);
                pick(nucleus(&top, mass(top.iter().copied()) * f64::from(top_p)), self.uniform(position))
            }
        };
        drawn.unwrap_or_else(|| logits::best(logits))
    }

    /// A number in `[0, 1)` that is a function of the seed, the choice and the position.
    fn uniform(&self, position: usize) -> f64 {
        let hash = blake3::hash([self.seed, self.choice as u64, position as u64].map(u64::to_le_bytes).as_flattened());
        let bits = u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]);
        (bits >> 11) as f64 / (1u64 << 53) as f64
    }
}

fn mass(tokens: impl Iterator<Item = (TokenId, f32)>) -> f64 {
    tokens.map(|(_, weight)| f64::from(weight)).sum()
}

/// The fewest of `ranked`, and at least one, whose weights reach `wanted`.
fn nucleus(ranked: &[(TokenId, f32)], wanted: f64) -> impl Iterator<Item = (TokenId, f32)> + Clone {
    let last = reach(ranked.iter().copied(), |mass| mass >= wanted).map_or(ranked.len(), |(index, _)| index);
    ranked.iter().copied().take(last + 1)
}

fn pick(tokens: impl Iterator<Item = (TokenId, f32)> + Clone, uniform: f64) -> Option<TokenId> {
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

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    fn sampler(sampling: Sampling, prompt: &[TokenId], generated: &[TokenId]) -> Sampler {
        let sequence = aloft_testkit::sequence(0, prompt, 1);
        Sampler::new(&Sequence { generated: generated.to_vec(), sampling: Arc::new(sampling), ..sequence })
    }

    #[track_caller]
    fn assert_draws(sampling: Sampling, weights: [f32; 5]) {
        const DRAWS: usize = 20_000;
        let (mut sampler, mut counts) = (sampler(sampling, &[], &[]), [0; 5]);
        (0..DRAWS).for_each(|position| counts[sampler.sample(&PROBABILITIES.map(f32::ln), position) as usize] += 1);
        for (count, weight) in counts.into_iter().zip(weights) {
            assert_eq!(count == 0, weight == 0.0, "{counts:?}");
            assert!((count as f32 / DRAWS as f32 - weight / weights.iter().sum::<f32>()).abs() < 0.015, "{counts:?}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let plain = Sampling::default;
        assert_draws(plain(), PROBABILITIES);
        assert_draws(Sampling { temperature: 0.5, ..plain() }, PROBABILITIES.map(|p| p * p));
        assert_draws(Sampling { top_k: Some(2), ..plain() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_draws(Sampling { top_k: Some(usize::MAX), ..plain() }, PROBABILITIES);
        assert_draws(Sampling { top_p: 0.8, ..plain() }, [0.0, 0.4, 0.0, 0.3, 0.15]);
        assert_draws(Sampling { top_k: Some(3), top_p: 0.8, ..plain() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_draws(Sampling { min_p: 0.2, ..plain() }, [0.1, 0.4, 0.0, 0.3, 0.15]);
        assert_draws(Sampling { logit_bias: [(1, -100.0)].into(), ..plain() }, [0.1, 0.0, 0.05, 0.3, 0.15]);
    }

    #[test]
    fn extreme_settings_leave_the_likeliest_token() {
        let plain = Sampling::default;
        for sampling in [
            Sampling { temperature: 1e-40, ..plain() },
            Sampling { top_p: 0.0, ..plain() },
            Sampling { top_k: Some(1), ..plain() },
            Sampling { min_p: 1.0, ..plain() },
        ] {
            assert_draws(sampling, [0.0, 1.0, 0.0, 0.0, 0.0]);
        }
    }

    #[test]
    fn each_penalty_counts_its_own_tokens() {
        let adjusted =
            |sampling| sampler(sampling, &[0, 1], &[2, 3, 3]).adjust(&[4.0, -4.0, 4.0, 4.0, 4.0]).into_owned();
        assert_eq!(adjusted(Sampling { presence_penalty: 1.0, ..Sampling::greedy() }), [4.0, -4.0, 3.0, 3.0, 4.0]);
        assert_eq!(adjusted(Sampling { frequency_penalty: 1.0, ..Sampling::greedy() }), [4.0, -4.0, 3.0, 2.0, 4.0]);
        assert_eq!(adjusted(Sampling { repetition_penalty: 2.0, ..Sampling::greedy() }), [2.0, -8.0, 2.0, 2.0, 4.0]);
    }
}
