//! A worker's profile, from the machine time that real requests were billed for.
//!
//! A request streams for the whole of each step and is billed for its share, so the ratio of the two is its batch size.

use std::collections::BTreeMap;

use aloft_types::model::KvLayout;

use super::history::PastRequest;
use crate::profile::Profile;

/// Outside the batch sizes that were seen, a batch twice as large takes this many times as long. A CPU's does, and a GPU's
/// takes less, so savings err low.
const DOUBLING: f64 = 1.8;
const LEAST_BATCH_LIMIT: usize = 64;
const MAX_BATCH: f64 = 1_024.0;
const BATCH_TOKENS: usize = 2_048;
/// For a model that only reads, such as an embedder.
const LEAST_STEP_MS: f64 = 0.01;

#[derive(Default)]
struct Decoding {
    tokens: f64,
    machine_seconds: f64,
    /// Each request's batch size, times its tokens.
    sequences: f64,
}

/// `None` for no requests.
pub fn profile<'a>(requests: impl Iterator<Item = &'a PastRequest>) -> Option<Profile> {
    let (mut prefill_tokens, mut prefill_seconds) = (0, 0.0);
    let mut by_doubling = BTreeMap::<u32, Decoding>::new();
    for request in requests {
        prefill_tokens += request.prefill_tokens();
        prefill_seconds += request.prefill_seconds;
        if request.output_tokens > 1 && request.decode_seconds > 0.0 {
            let batch = (request.streaming_seconds / request.decode_seconds).clamp(1.0, MAX_BATCH);
            let (sums, tokens) =
                (by_doubling.entry(batch.log2().round() as u32).or_default(), (request.output_tokens - 1) as f64);
            sums.tokens += tokens;
            sums.machine_seconds += request.decode_seconds;
            sums.sequences += batch * tokens;
        }
    }
    let step_ms = steps(&by_doubling);
    (prefill_tokens > 0).then(|| Profile {
        batch_sequences: step_ms.last().map_or(1, |&(sequences, _)| sequences),
        step_ms,
        prompt_token_ms: (prefill_seconds * 1e3 / prefill_tokens as f64).max(1e-5),
        prompt_attention_us: 0.0,
        answer_attention_us: 0.0,
        overhead_ms: 0.0,
        batch_tokens: BATCH_TOKENS,
        paced_step_ms: None,
        kv_tokens: None,
        kv_layout: KvLayout::default(),
        gpu: None,
        memory: None,
    })
}

fn steps(by_doubling: &BTreeMap<u32, Decoding>) -> Vec<(usize, f64)> {
    let mut points: Vec<(usize, f64)> = Vec::new();
    for sums in by_doubling.values() {
        let sequences = (sums.sequences / sums.tokens).round();
        let ms = sequences * sums.machine_seconds * 1e3 / sums.tokens;
        let (smaller, least_ms) = points.last().copied().unwrap_or((0, LEAST_STEP_MS));
        if sequences as usize > smaller {
            points.push((sequences as usize, ms.max(least_ms)));
        }
    }
    let scaled = |(from, ms): (usize, f64), to: usize| (to, ms * DOUBLING.powf((to as f64 / from as f64).log2()));
    let first = points.first().copied().unwrap_or((1, LEAST_STEP_MS));
    if points.first().is_none_or(|&(sequences, _)| sequences > 1) {
        points.insert(0, scaled(first, 1));
    }
    while let Some(&last) = points.last().filter(|(sequences, _)| *sequences < LEAST_BATCH_LIMIT) {
        points.push(scaled(last, (last.0 * 2).min(LEAST_BATCH_LIMIT)));
    }
    points
}
