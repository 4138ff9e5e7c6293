//! The sampling kernel against the host's sampler.

use std::collections::HashMap;
use std::sync::Arc;

use aloft_kernels::Heads;
use aloft_kernels::gpu::{Cache, Samples};
use aloft_types::Sampling;
use aloft_types::draw::{Adjustment, Allowed, Draw, Drawn, Pick, Wanted};
use aloft_types::model::{Chunk, PENDING};
use candle_core::{Result, Tensor, bail};

use super::{Check, worst};

const VOCABULARY: usize = 4_500;
/// Of each setting.
const DRAWS: usize = 24;
/// Tokens that are far likelier than the rest, in their order.
const LIKELY: [u32; 6] = [4_499, 7, 1_031, 0, 2_055, 3_000];

impl Check {
    pub(super) fn sampling(&self) -> Result<f32> {
        let mut logits = self.numbers(VOCABULARY);
        for (rank, token) in (0u8..).zip(LIKELY) {
            logits[token as usize] = 14.0 - 0.4 * f32::from(rank);
        }
        let plain = Sampling::default;
        for settings in [
            Sampling { temperature: 0.7, ..plain() },
            Sampling { top_k: Some(2), ..plain() },
            Sampling { top_k: Some(4), top_p: 0.7, ..plain() },
            Sampling { top_p: 0.6, ..plain() },
            Sampling { min_p: 0.4, ..plain() },
        ] {
            self.shares(&logits, settings)?;
        }
        let error = self.greedy_picks(&logits)?;
        self.pending_tokens(&logits)?;
        logits[77] = f32::NAN;
        if self.both_ways(&logits, &[Draw { token: Wanted::Given(0), alternatives: None }])?[0].0.is_some() {
            bail!("it drew from logits that are not numbers");
        }
        Ok(error)
    }

    /// A plan takes its tokens from draws that the host has not seen.
    fn pending_tokens(&self, logits: &[f32]) -> Result<()> {
        let (gpu, given) = (self.gpu(), |token| Draw { token: Wanted::Given(token), alternatives: Some(1) });
        let samples = self.sample(logits, &[given(11), given(22)])?;
        let cache = Cache::new(gpu, 1, Heads { query: 1, kv: 1, dim: 8 }, 1)?;
        let chunk = Chunk { tokens: &[PENDING | 1, 5, PENDING], start: 0, pages: &[0], logits: 0, ..Chunk::default() };
        let tokens =
            gpu.plan(&[chunk], 0, &cache, VOCABULARY, Some(&samples))?.tokens().to_tensor()?.to_vec1::<u32>()?;
        if tokens != [22, 5, 11] {
            bail!("a step was given the tokens {tokens:?}, and not those that were drawn");
        }
        Ok(())
    }

    fn sample(&self, logits: &[f32], draws: &[Draw]) -> Result<Samples> {
        let rows = |_, count| Tensor::from_vec(logits.repeat(count), (count, VOCABULARY), self.gpu().device());
        self.gpu().sample(draws, VOCABULARY, &rows)
    }

    /// The kernel's and the host's, for each draw.
    fn both_ways(&self, logits: &[f32], draws: &[Draw]) -> Result<Vec<(Option<Drawn>, Option<Drawn>)>> {
        let ours = self.sample(logits, draws)?.wait()?;
        Ok(ours.into_iter().zip(draws.iter().map(|draw| aloft_sampler::draw(draw, logits))).collect())
    }

    /// The two lay the tokens out in different orders. Evenly spaced draws still give each token its share, to within one.
    fn shares(&self, logits: &[f32], settings: Sampling) -> Result<()> {
        let settings = Arc::new(settings);
        let draw = |index: usize| {
            let uniform = (index as f64 + 0.5) / DRAWS as f64;
            let pick = Pick { settings: Arc::clone(&settings), allowed: None, adjustments: Vec::new(), uniform };
            Draw { token: Wanted::Picked(pick), alternatives: None }
        };
        let mut surplus = HashMap::<_, i32>::new();
        for (ours, host) in self.both_ways(logits, &Vec::from_iter((0..DRAWS).map(draw)))? {
            *surplus.entry(ours.map(|drawn| drawn.token)).or_default() += 1;
            *surplus.entry(host.map(|drawn| drawn.token)).or_default() -= 1;
        }
        if surplus.values().any(|count| count.abs() > 1) {
            bail!("its draws do not follow {settings:?}");
        }
        Ok(())
    }

    /// Each case has a different winner. It returns the largest difference in a logprob.
    fn greedy_picks(&self, logits: &[f32]) -> Result<f32> {
        let settings = Arc::new(Sampling { repetition_penalty: 1.2, ..Sampling::greedy() });
        let pick = |allowed, adjustments: &[(u32, f32, bool, f32)]| {
            let adjustments = adjustments.iter().map(|&(token, bias, is_repeated, penalty)| Adjustment {
                token,
                bias,
                is_repeated,
                penalty,
            });
            Wanted::Picked(Pick {
                settings: Arc::clone(&settings),
                allowed,
                adjustments: adjustments.collect(),
                uniform: 0.5,
            })
        };
        let allowing = |tokens: &[u32]| {
            let mut bits = vec![0; 100];
            for &token in tokens.iter() {
                bits[token as usize / 32] |= 1 << (token % 32);
            }
            Some(Allowed { bits, end_token: 40 })
        };
        let cases = [
            (Wanted::Given(123), Some(0)),
            (pick(None, &[]), Some(5)),
            (pick(None, &[(LIKELY[0], 0.0, true, 0.0), (LIKELY[1], 0.0, false, 1.0)]), None),
            (pick(None, &[(9, 100.0, false, 0.0), (VOCABULARY as u32, 200.0, false, 0.0)]), Some(2)),
            (pick(allowing(&[5, LIKELY[4]]), &[(9, 100.0, false, 0.0)]), None),
            (pick(allowing(&[40, LIKELY[4]]), &[]), Some(1)),
        ];
        let draws = cases.map(|(token, alternatives)| Draw { token, alternatives });
        worst(self.both_ways(logits, &draws)?.into_iter().map(|(ours, host)| {
            let ((tokens, logprobs), expected) = (flatten(ours), flatten(host));
            if tokens != expected.0 || logprobs.len() != expected.1.len() || !aloft_sampler::are_finite(&logprobs) {
                bail!("it gave the tokens {tokens:?}, not {:?}", expected.0);
            }
            Ok(logprobs.iter().zip(expected.1).fold(0.0, |worst, (ours, host)| (ours - host).abs().max(worst)))
        }))
    }
}

/// Its token and its alternatives, and their logprobs.
fn flatten(drawn: Option<Drawn>) -> (Vec<u32>, Vec<f32>) {
    match drawn {
        Some(Drawn { token, score: Some(score) }) => [(token, score.logprob)].into_iter().chain(score.top).unzip(),
        other => (other.into_iter().map(|drawn| drawn.token).collect(), Vec::new()),
    }
}
