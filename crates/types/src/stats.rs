//! What a worker says of how it is doing.

use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Named;

/// Sent at most once a second while a worker is busy, and whenever it comes to rest.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkerStats {
    /// Since the last of these.
    pub activity: Activity,
    /// For each version of a model, the pages that sequences hold now.
    pub kv_pages: Vec<(String, usize)>,
}

/// Sums over some steps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    pub steps: u64,
    pub sequences: u64,
    pub prefill: Duration,
    pub decode: Duration,
    /// The same time again, by each step's [`Limit`].
    pub limited: [Duration; 4],
    pub preemptions: u64,
}

/// What kept a step from doing more.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    /// Most of its time went on reading the weights, so more sequences would have been almost free.
    Bandwidth,
    Compute,
    /// Sequences waited because the batch had all that it may.
    BatchSize,
    /// Sequences waited for pages.
    KvCache,
}

impl Named for Limit {
    const ALL: &[Self] = &[Self::Bandwidth, Self::Compute, Self::BatchSize, Self::KvCache];

    fn name(self) -> &'static str {
        match self {
            Self::Bandwidth => "bandwidth",
            Self::Compute => "compute",
            Self::BatchSize => "seats",
            Self::KvCache => "kv_cache",
        }
    }
}

impl AddAssign for Activity {
    fn add_assign(&mut self, other: Self) {
        self.steps += other.steps;
        self.sequences += other.sequences;
        self.prefill += other.prefill;
        self.decode += other.decode;
        for (own, more) in self.limited.iter_mut().zip(other.limited) {
            *own += more;
        }
        self.preemptions += other.preemptions;
    }
}
