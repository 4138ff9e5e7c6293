//! Picks a token. The pick depends only on the logits, the settings, the tokens so far, the seed, the
//! choice and the position, so a sequence can be recomputed or resumed anywhere.

mod logits;
mod pick;

use std::collections::HashMap;
use std::sync::Arc;

use aloft_types::draw::{Adjustment, Allowed, Draw, Drawn, Pick, Wanted};
use aloft_types::protocol::Sequence;
use aloft_types::{Sampling, TokenId};

pub use logits::are_finite;

/// Puts a token behind every other. It is finite, so that the token is still drawn where a grammar allows no other.
const LAST_RESORT_BIAS: f32 = -1e30;

/// `None` if the logits are not numbers.
pub fn draw(draw: &Draw, logits: &[f32]) -> Option<Drawn> {
    are_finite(logits).then(|| {
        let token = match &draw.token {
            Wanted::Given(token) => *token,
            Wanted::Picked(pick) => pick::pick(pick, logits),
        };
        Drawn { token, score: draw.alternatives.map(|alternatives| logits::score(logits, token, alternatives)) }
    })
}

/// One sequence's settings, and what it has said.
#[derive(Clone)]
pub struct Sampler {
    settings: Arc<Sampling>,
    seed: u64,
    choice: usize,
    /// How often each token was generated: 0 for one that is only in the prompt. `None` with no penalty.
    seen: Option<HashMap<TokenId, u32>>,
    end_tokens: Vec<TokenId>,
    /// The first position that may have an end token.
    earliest_end: usize,
}

impl Sampler {
    pub fn new(sequence: &Sequence) -> Self {
        let settings = Arc::clone(&sequence.sampling);
        let penalized =
            settings.presence_penalty != 0.0 || settings.frequency_penalty != 0.0 || settings.repetition_penalty != 1.0;
        let seen = penalized.then(|| sequence.prompt.iter().map(|&token| (token, 0)).collect());
        let mut sampler = Self {
            settings,
            seed: sequence.seed,
            choice: sequence.choice,
            seen,
            end_tokens: sequence.end_tokens.clone(),
            earliest_end: sequence.prompt.len() + sequence.min_tokens,
        };
        for &token in &sequence.generated {
            sampler.remember(token);
        }
        sampler
    }

    /// How to pick the token at `position`.
    pub fn pick(&self, position: usize, allowed: Option<Allowed>) -> Pick {
        let mut adjustments = self.adjustments();
        if position < self.earliest_end {
            let held_back = |&token| Adjustment { token, bias: LAST_RESORT_BIAS, is_repeated: false, penalty: 0.0 };
            adjustments.retain(|adjustment| !self.end_tokens.contains(&adjustment.token));
            adjustments.extend(self.end_tokens.iter().map(held_back));
        }
        Pick { settings: Arc::clone(&self.settings), allowed, adjustments, uniform: self.uniform(position) }
    }

    pub fn remember(&mut self, token: TokenId) {
        if let Some(seen) = &mut self.seen {
            *seen.entry(token).or_default() += 1;
        }
    }

    /// Repetition counts the prompt too; presence and frequency do not.
    fn adjustments(&self) -> Vec<Adjustment> {
        let Sampling { presence_penalty, frequency_penalty, ref logit_bias, .. } = *self.settings;
        let seen = self.seen.iter().flatten().map(|(&token, &count)| Adjustment {
            token,
            bias: logit_bias.get(&token).copied().unwrap_or(0.0),
            is_repeated: true,
            penalty: frequency_penalty * count as f32 + if count > 0 { presence_penalty } else { 0.0 },
        });
        let unseen =
            logit_bias.iter().filter(|(token, _)| self.seen.as_ref().is_none_or(|seen| !seen.contains_key(token)));
        seen.chain(unseen.map(|(&token, &bias)| Adjustment { token, bias, is_repeated: false, penalty: 0.0 })).collect()
    }

    /// A number in `[0, 1)` that is a function of the seed, the choice and the position.
    fn uniform(&self, position: usize) -> f64 {
        let hash = blake3::hash([self.seed, self.choice as u64, position as u64].map(u64::to_le_bytes).as_flattened());
        let bits = u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]);
        (bits >> 11) as f64 / (1u64 << 53) as f64
    }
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
        let (sampler, mut counts) = (sampler(sampling, &[], &[]), [0; 5]);
        for position in 0..DRAWS {
            counts[pick::pick(&sampler.pick(position, None), &PROBABILITIES.map(f32::ln)) as usize] += 1;
        }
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
        let adjusted = |sampling| {
            pick::adjust(&sampler(sampling, &[0, 1], &[2, 3, 3]).pick(0, None), &[4.0, -4.0, 4.0, 4.0, 4.0])
                .into_owned()
        };
        assert_eq!(adjusted(Sampling { presence_penalty: 1.0, ..Sampling::greedy() }), [4.0, -4.0, 3.0, 3.0, 4.0]);
        assert_eq!(adjusted(Sampling { frequency_penalty: 1.0, ..Sampling::greedy() }), [4.0, -4.0, 3.0, 2.0, 4.0]);
        assert_eq!(adjusted(Sampling { repetition_penalty: 2.0, ..Sampling::greedy() }), [2.0, -8.0, 2.0, 2.0, 4.0]);
    }
}
