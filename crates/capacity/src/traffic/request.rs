//! One request of some traffic, as its time and its lengths.

use std::sync::Arc;

pub const MAX_TOKENS: usize = 1 << 20;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct RequestSpec {
    pub due: f64,
    pub input_tokens: usize,
    pub output_tokens: usize,
    pub prefix: Option<Prefix>,
    /// Its place among a scenario's models. `None` has it dealt by their shares.
    pub model: Option<usize>,
}

/// The start of a prompt, as blocks that other prompts may have too.
#[derive(Debug, Clone, PartialEq)]
pub struct Prefix {
    pub blocks: Arc<[u64]>,
    pub block_tokens: usize,
}
