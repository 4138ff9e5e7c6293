//! What became of one request, measured or simulated.

/// Its times run from when the request was due, not from when it was sent.
#[derive(Debug, Clone, Default)]
pub struct Outcome {
    pub due: f64,
    pub first_token: f64,
    pub last_token: f64,
    pub input_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    pub cost_usd: Option<f64>,
    pub error: Option<String>,
}

impl Outcome {
    /// The mean, after the first. `None` for an answer of one token.
    pub fn per_token(&self) -> Option<f64> {
        (self.output_tokens > 1).then(|| (self.last_token - self.first_token) / (self.output_tokens - 1) as f64)
    }
}
