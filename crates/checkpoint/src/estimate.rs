//! What a model needs at each precision for a given load, and the nearest settings that fit a machine.

use aloft_types::model::PAGE_TOKENS;
use aloft_types::{BatchLimits, KvPrecision, Precision};
use bytesize::{GIB, MIB};

use crate::{Architecture, Footprint, Task};

/// The program itself, and then the tokenizer for each token that it knows. `loadtest/memory.py` checks both.
const PROCESS_BYTES: u64 = 22 * MIB;
const BYTES_PER_VOCABULARY_TOKEN: u64 = 600;

/// What their drivers report, which is a little under what is on the box.
pub const GPUS: [(&str, u64); 11] = [
    ("T4", 15 * GIB),
    ("L4", 22 * GIB),
    ("A10G", 22 * GIB),
    ("RTX-4090", 23 * GIB),
    ("RTX-5090", 31 * GIB),
    ("A100-40GB", 39 * GIB),
    ("L40S", 44 * GIB),
    ("A100-80GB", 79 * GIB),
    ("H100", 79 * GIB),
    ("H200", 139 * GIB),
    ("B200", 178 * GIB),
];

/// What models may take of a GPU. The rest is for the driver, cuBLAS, graphs and logits.
pub fn usable_gpu_bytes(gpu_bytes: u64) -> u64 {
    gpu_bytes.saturating_sub((gpu_bytes / 10).max(2 * GIB))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Load {
    pub precision: Precision,
    pub kv_precision: KvPrecision,
    pub context: usize,
    /// Sequences of that length, all at once.
    pub concurrency: usize,
    pub batch: BatchLimits,
}

/// Bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Estimate {
    pub weights: u64,
    pub kv_cache: u64,
    pub scratch: u64,
    /// Outside a pool's `memory`.
    pub process: u64,
}

impl Estimate {
    pub fn total(&self) -> u64 {
        self.weights + self.kv_cache + self.scratch + self.process
    }
}

impl Load {
    pub fn estimate(&self, architecture: &Architecture) -> Estimate {
        let batch = architecture.batch(self.batch, self.context);
        let Footprint { weights, scratch, kv_page, kv_layout, .. } =
            Footprint::of(architecture, self.precision, self.kv_precision, batch);
        // An encoder keeps nothing between steps.
        let kv_pages = if architecture.task() == Task::Generate {
            kv_layout.kv_pages_for(self.concurrency, self.context)
        } else {
            batch.tokens.div_ceil(PAGE_TOKENS)
        };
        let process = PROCESS_BYTES + BYTES_PER_VOCABULARY_TOKEN * architecture.vocabulary as u64;
        Estimate { weights, scratch, process, kv_cache: kv_page.saturating_mul(kv_pages as u64).min(u64::MAX / 2) }
    }

    /// Loads that fit, each giving up as little as it can of one thing. Where none does, of several.
    pub fn nearest(self, architecture: &Architecture, bytes: u64) -> Vec<Self> {
        let fits = |load: &Self| load.estimate(architecture).total() <= bytes;
        let fewer = |load: Self| largest(load.concurrency, |concurrency| Self { concurrency, ..load }, fits);
        let shorter = |load: Self| {
            largest(load.context / PAGE_TOKENS, |pages| Self { context: pages * PAGE_TOKENS, ..load }, fits)
        };
        let lower = || {
            let all = Precision::CONVERSIONS.into_iter().rev().map(|precision| Self { precision, ..self });
            all.filter(|load| load.estimate(architecture).weights < self.estimate(architecture).weights)
        };
        // A lower precision that is not enough by itself may still hold more sequences.
        let holds_more = |load: &Self| fewer(self).is_some_and(|own| load.concurrency > own.concurrency);
        let coarser = lower().find(fits).or_else(|| lower().next_back().and_then(fewer).filter(holds_more));
        let one_thing: Vec<Self> = [coarser, fewer(self), shorter(self)].into_iter().flatten().collect();
        let several = [self]
            .into_iter()
            .chain(lower())
            .filter_map(|load| fewer(load).or(shorter(Self { concurrency: 1, ..load })));
        if one_thing.is_empty() { several.collect() } else { one_thing }
    }
}

/// The load for the largest number from 1 to `most` that fits.
fn largest(most: usize, load: impl Fn(usize) -> Load, fits: impl Fn(&Load) -> bool) -> Option<Load> {
    let (mut fitting, mut too_many) = (0, most + 1);
    while too_many - fitting > 1 {
        let middle = fitting.midpoint(too_many);
        if fits(&load(middle)) { fitting = middle } else { too_many = middle }
    }
    (fitting > 0).then(|| load(fitting))
}
