//! Real models, and what transformers computes with them in f32.

use aloft_checkpoint::{Checkpoint, Hub};
use aloft_types::{Source, TokenId};
use serde::Deserialize;
use serde_json::Value;

pub const SMALL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const DEFAULT: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";
pub const EMBEDDER: &str = "sentence-transformers/all-MiniLM-L6-v2";
pub const RERANKER: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";

#[derive(Deserialize)]
pub struct Case {
    pub messages: Value,
    pub prompt_ids: Vec<TokenId>,
    pub greedy_ids: Vec<TokenId>,
    pub greedy_text: String,
    pub scored_ids: Vec<TokenId>,
    pub scored_logprobs: Vec<Option<f64>>,
}

pub fn cases(repo: &str) -> Vec<Case> {
    let mut all: Value = crate::read_json(&crate::fixture("smollm2.json"));
    serde_json::from_value(all[repo].take()).unwrap()
}

/// Downloads the model on first use, into the standard hub cache.
pub fn checkpoint(repo: &str) -> Checkpoint {
    Checkpoint::open(&Source::hub(repo), &Hub::from_env()).unwrap_or_else(|error| panic!("{error}"))
}
