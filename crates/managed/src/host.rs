//! What a worker's machine offers its engines.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use aloft_types::Source;
use aloft_types::protocol::Files;

use crate::busy_clock::BusyClock;

/// Finds a model's files, fetching those that the engine would not. It may block.
pub type Locator = Arc<dyn Fn(&Files) -> Result<Source, String> + Send + Sync>;

/// Finds the folder that has an adapter's files, and fetches them if it must. It may block.
pub type AdapterLocator = Arc<dyn Fn(&Files) -> Result<PathBuf, String> + Send + Sync>;

pub struct Host {
    /// With none, engines run on the CPU.
    pub gpus: Vec<Gpu>,
    pub threads: usize,
    pub locate: Locator,
    pub locate_adapter: AdapterLocator,
    pub clock: Arc<BusyClock>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gpu {
    /// As `CUDA_VISIBLE_DEVICES` takes it.
    pub id: String,
    pub memory_bytes: u64,
}

impl Host {
    /// The devices of each engine of a model that takes this many GPUs.
    pub(crate) fn groups(&self, gpus: usize) -> Vec<Range<usize>> {
        let groups = self.gpus.len().max(1).checked_div(gpus).unwrap_or(0);
        (0..groups).map(|group| group * gpus..(group + 1) * gpus).collect()
    }
}
