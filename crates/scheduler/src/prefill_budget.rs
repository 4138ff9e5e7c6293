//! Chunked prefill: how many tokens a step can take, and still meet the TPOT of its decoding sequences.

use std::time::Duration;

/// The share of the time that is planned for. Steps vary, and the gateway needs some.
const MARGIN: f64 = 0.85;
/// Fewer would spend the step waiting for the weights.
const MIN_PREFILL_TOKENS: usize = 16;

/// The time for a token, learnt from the latest steps with prefill, since it grows along a prompt.
#[derive(Default)]
pub struct PrefillBudget {
    seconds_per_token: Option<f64>,
}

impl PrefillBudget {
    /// Learns from a step. `tokens` counts prefill and decode together.
    pub fn observe(&mut self, prefill_tokens: usize, tokens: usize, time: Duration) {
        if prefill_tokens >= MIN_PREFILL_TOKENS {
            let latest = time.as_secs_f64() / tokens as f64;
            self.seconds_per_token = Some(self.seconds_per_token.map_or(latest, |known| known.midpoint(latest)));
        }
    }

    /// The tokens for a step. Prefill gets at least as many as decode, or a full worker would admit nobody for long.
    pub fn budget(&self, decode_tokens: usize, limit: Duration) -> usize {
        let in_time = self.seconds_per_token.map_or(0.0, |each| limit.as_secs_f64() * MARGIN / each);
        (in_time as usize).max(decode_tokens + decode_tokens.max(MIN_PREFILL_TOKENS))
    }
}
