//! What a deployment's ledger says of a recent period.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;

#[derive(Debug, Default)]
pub struct History {
    pub start: Timestamp,
    pub seconds: f64,
    /// The live ones that were answered, in order.
    pub requests: Vec<PastRequest>,
    /// The live ones that were turned away for want of capacity. Their sizes are not known.
    pub refused_requests: u64,
    /// The machine time that went on anything else, such as batches.
    pub other_seconds: f64,
    pub pools: BTreeMap<String, PastPool>,
    /// The memory that each model takes apart from its KV cache. Empty where that is not known.
    pub weights: BTreeMap<String, u64>,
}

#[derive(Debug, Clone, Default)]
pub struct PastRequest {
    pub due: f64,
    /// The one that it was first sent to, and the one that answered.
    pub model: Arc<str>,
    pub answered_by: Arc<str>,
    pub workload: Arc<str>,
    pub pool: Arc<str>,
    pub input_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    /// Its shares of a machine's time.
    pub prefill_seconds: f64,
    pub decode_seconds: f64,
    /// From its first token to its last.
    pub streaming_seconds: f64,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct PastPool {
    /// At the end of the period.
    pub machines: usize,
    pub machine_seconds: f64,
    pub used_seconds: f64,
    pub billed_usd: f64,
    /// From launch until ready.
    pub boot: Option<f64>,
    /// Of a spot machine.
    pub mean_lifetime: Option<f64>,
    pub memory: Option<u64>,
}

impl History {
    /// The machine time of the requests that each model answered.
    pub(super) fn seconds_by_model(&self) -> BTreeMap<&str, f64> {
        let mut seconds = BTreeMap::new();
        for request in &self.requests {
            *seconds.entry(&*request.answered_by).or_default() += request.machine_seconds();
        }
        seconds
    }

    pub(super) fn pool(&self, name: &str) -> PastPool {
        self.pools.get(name).copied().unwrap_or_default()
    }
}

impl PastRequest {
    pub(super) fn prefill_tokens(&self) -> usize {
        self.input_tokens.saturating_sub(self.cached_tokens).max(1)
    }

    pub(super) fn machine_seconds(&self) -> f64 {
        self.prefill_seconds + self.decode_seconds
    }
}
