//! How many tokens a step can take, and still end in time for the answers in it.

use std::time::Duration;

/// The share of the time that is planned for. Steps vary, and the gateway needs some.
const MARGIN: f64 = 0.85;
/// Fewer would spend the step waiting for the weights.
const LEAST_PROMPT_TOKENS: usize = 16;

/// Learnt from the latest steps that read a prompt, since a token grows dearer along its prompt.
#[derive(Default)]
pub struct PrefillBudget {
    seconds_per_token: Option<f64>,
}

impl PrefillBudget {
    /// `tokens` counts the answers' too.
    pub fn observe(&mut self, prompt_tokens: usize, tokens: usize, time: Duration) {
        if prompt_tokens >= LEAST_PROMPT_TOKENS {
            let latest = time.as_secs_f64() / tokens as f64;
            self.seconds_per_token = Some(self.seconds_per_token.map_or(latest, |known| known.midpoint(latest)));
        }
    }

    /// Prompts always get as many as the answers, or a full worker would admit nobody for a long time.
    pub fn budget(&self, answers: usize, limit: Duration) -> usize {
        let in_time = self.seconds_per_token.map_or(0.0, |each| limit.as_secs_f64() * MARGIN / each);
        (in_time as usize).max(answers + answers.max(LEAST_PROMPT_TOKENS))
    }
}
