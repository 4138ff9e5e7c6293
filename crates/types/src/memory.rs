//! A model's memory in plain numbers, so that placement needs to know nothing of architectures.

use crate::model::PAGE_TOKENS;
use crate::settings::BatchLimits;

/// One of a machine's devices. They are all alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeviceSize {
    pub memory_bytes: u64,
    pub is_gpu: bool,
}

/// What one model needs of a device. It depends on that model alone.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MemoryNeeds {
    pub weights_bytes: u64,
    pub kv_page_bytes: u64,
    /// The smallest KV cache that the model is ever left with.
    pub least_pages: usize,
    /// The KV cache that holds one sequence of the model's whole context.
    pub context_pages: usize,
    /// The batch that it runs with on a CPU, or on a GPU with little memory to spare.
    pub least_batch: BatchNeeds,
    /// Larger batches for a GPU, largest first, each with the least memory of a device that it suits.
    pub gpu_batches: Vec<(BatchNeeds, u64)>,
    /// An encoder's sequences hold no KV cache while they wait.
    pub is_encoder: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchNeeds {
    pub limits: BatchLimits,
    pub scratch_bytes: u64,
    /// A larger KV cache than this would go unused.
    pub most_pages: usize,
}

/// What one model is given of a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryShare {
    pub batch: BatchNeeds,
    pub kv_pages: usize,
}

impl MemoryNeeds {
    /// A model that always takes `bytes`, KV cache included.
    pub fn fixed(bytes: u64, kv_tokens: usize, batch_sequences: usize) -> Self {
        let pages = kv_tokens.div_ceil(PAGE_TOKENS);
        let limits = BatchLimits { tokens: batch_sequences, sequences: batch_sequences };
        Self {
            weights_bytes: bytes,
            kv_page_bytes: 0,
            least_pages: pages,
            context_pages: pages,
            least_batch: BatchNeeds { limits, scratch_bytes: 0, most_pages: pages },
            gpu_batches: Vec::new(),
            is_encoder: false,
        }
    }

    /// The least that runs a sequence of `tokens`.
    pub fn least_share(&self, tokens: usize) -> MemoryShare {
        let kv_pages = tokens.div_ceil(PAGE_TOKENS).min(self.context_pages).max(self.least_pages);
        MemoryShare { batch: self.least_batch, kv_pages }
    }

    /// The least memory that runs a sequence of `tokens`.
    pub fn least_bytes(&self, tokens: usize) -> u64 {
        self.bytes(self.least_share(tokens))
    }

    /// The least memory that runs the model's longest sequence.
    pub fn context_bytes(&self) -> u64 {
        self.least_bytes(usize::MAX)
    }

    pub fn bytes(&self, share: MemoryShare) -> u64 {
        self.weights_bytes + share.batch.scratch_bytes + share.kv_pages as u64 * self.kv_page_bytes
    }

    /// The tokens that running and waiting sequences may hold together.
    pub fn kv_tokens(&self, share: MemoryShare) -> usize {
        if self.is_encoder { usize::MAX } else { share.kv_pages * PAGE_TOKENS }
    }
}
