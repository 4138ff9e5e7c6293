//! A model's memory in plain numbers, so that placement needs to know nothing of architectures.

use crate::capabilities::Capability;
use crate::engine::EngineKind;
use crate::model::{KvLayout, PAGE_TOKENS};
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
    /// Of one page for each of its tables.
    pub kv_page_bytes: u64,
    pub kv_layout: KvLayout,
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
    /// With a managed engine, the sizes above are for each of its devices, and its KV cache cannot be resized.
    pub engine: Option<EngineNeeds>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EngineNeeds {
    pub kind: EngineKind,
    pub gpus: usize,
    /// The smallest KV cache that it can start with.
    pub least_pages: usize,
    /// The least memory of all the models that share a device with it, itself included. `None` keeps it to its least.
    pub together_bytes: Option<u64>,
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
            kv_layout: KvLayout::default(),
            least_pages: pages,
            context_pages: pages,
            least_batch: BatchNeeds { limits, scratch_bytes: 0, most_pages: pages },
            gpu_batches: Vec::new(),
            is_encoder: false,
            engine: None,
        }
    }

    /// What a managed engine takes of a device with this much memory. It cannot give memory back, so its share is
    /// settled in advance: models that fit together divide the device in proportion to their least needs, and one that
    /// does not fit beside the others takes a whole device, a half, a third, or whichever such part is enough.
    #[must_use]
    pub fn on_device(&self, memory_bytes: u64) -> Self {
        let Some(EngineNeeds { least_pages, together_bytes, .. }) = self.engine else { return self.clone() };
        let fixed_bytes = self.weights_bytes + self.least_batch.scratch_bytes;
        let least_bytes = fixed_bytes + least_pages as u64 * self.kv_page_bytes;
        let share_bytes = match together_bytes {
            None => least_bytes,
            Some(together) if together <= memory_bytes => {
                (u128::from(memory_bytes) * u128::from(least_bytes) / u128::from(together.max(least_bytes))) as u64
            }
            Some(_) => memory_bytes / (memory_bytes / least_bytes).max(1),
        };
        let pages = (share_bytes.saturating_sub(fixed_bytes) / self.kv_page_bytes) as usize;
        let pages = pages.min(self.least_batch.most_pages).max(least_pages);
        Self { least_pages: pages, context_pages: pages, ..self.clone() }
    }

    /// What a worker must list to be given the model.
    pub fn capability(&self) -> Capability {
        match self.engine {
            Some(engine) => engine.kind.capability(),
            None if self.is_encoder => Capability::Encode,
            None => Capability::Generate,
        }
    }

    /// The devices that one instance of the model takes together.
    pub fn gpus(&self) -> usize {
        self.engine.map_or(1, |engine| engine.gpus)
    }

    /// The largest KV cache that it can use with this `batch`.
    pub fn most_pages(&self, batch: BatchNeeds) -> usize {
        if self.engine.is_some() { self.context_pages } else { batch.most_pages }
    }

    /// The least that runs a sequence of `tokens`.
    pub fn least_share(&self, tokens: usize) -> MemoryShare {
        let kv_pages = self.kv_layout.kv_pages_for(1, tokens).min(self.context_pages).max(self.least_pages);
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

    /// The longest sequence that a KV cache of this size holds.
    pub fn longest_sequence(&self, kv_pages: usize) -> usize {
        self.kv_layout.longest_sequence(kv_pages * PAGE_TOKENS)
    }

    /// The tokens that running and waiting sequences may hold together. See [`KvLayout::kv_tokens_for`].
    pub fn kv_tokens(&self, share: MemoryShare) -> usize {
        if self.is_encoder { usize::MAX } else { share.kv_pages * PAGE_TOKENS }
    }
}
