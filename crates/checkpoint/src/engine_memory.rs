//! Counting a managed engine's memory before it starts. The engine then measures what is left for its KV cache.

use aloft_types::memory::{BatchNeeds, EngineNeeds, MemoryNeeds};
use aloft_types::model::{KvLayout, PAGE_TOKENS};
use aloft_types::{BatchLimits, BatchSettings, EngineKind, KvPrecision, Named, Precision, Task};
use bytesize::{ByteSize, GIB, MIB};

use crate::memory::rounded_up;
use crate::{DoesNotFit, Outline};

/// An engine with no `context` setting shortens its context to fit, but is given room for at least this much.
const LEAST_CONTEXT: usize = 4_096;

/// What one model with a managed engine asks of a machine.
#[derive(Debug, Clone, Copy)]
pub struct EngineDemand<'a> {
    pub name: &'a str,
    pub outline: &'a Outline,
    pub kind: EngineKind,
    pub gpus: usize,
    pub precision: Precision,
    pub kv_precision: KvPrecision,
    pub context: Option<usize>,
    /// On each device.
    pub kv_bytes: Option<u64>,
    pub batch: BatchSettings,
    pub adapter_bytes: u64,
}

impl EngineDemand<'_> {
    /// The least, on each of its devices. `together_bytes` is what lets it grow: see [`MemoryNeeds::on_device`].
    pub fn needs(&self, together_bytes: Option<u64>) -> Result<MemoryNeeds, DoesNotFit> {
        let gpus = self.gpus as u64;
        let kv_page_bytes = (self.kv_token_bytes() * PAGE_TOKENS as u64).div_ceil(gpus);
        let context = self.context.unwrap_or(self.outline.max_context);
        let needed = self.context.unwrap_or(context.min(LEAST_CONTEXT)).div_ceil(PAGE_TOKENS);
        let least_pages = self.kv_bytes.map_or(needed, |bytes| (bytes / kv_page_bytes) as usize);
        if least_pages < self.context.map_or(1, |_| needed) {
            let (name, held) = (self.name, least_pages * PAGE_TOKENS);
            return Err(DoesNotFit {
                problem: format!(
                    "model `{name}` has a kv_cache that holds {held} tokens, which is less than one context"
                ),
                remedy: format!("set `kv_cache = \"{}\"`", rounded_up(needed as u64 * kv_page_bytes)),
            });
        }
        // Activations, graphs and the engine's own process, and the limits that it is likely to choose.
        let (scratch_bytes, usual_limits) = match self.kind {
            EngineKind::Vllm | EngineKind::Sglang => (2 * GIB, BatchLimits { tokens: 2_048, sequences: 256 }),
            EngineKind::LlamaServer => (512 * MIB, BatchLimits { tokens: 2_048, sequences: 16 }),
        };
        let limits = self.batch.or(usual_limits);
        let together_bytes = together_bytes.filter(|_| self.kv_bytes.is_none());
        Ok(MemoryNeeds {
            weights_bytes: (self.weights_bytes() + self.adapter_bytes).div_ceil(gpus),
            kv_page_bytes,
            kv_layout: KvLayout::default(),
            least_pages,
            context_pages: least_pages,
            least_batch: BatchNeeds {
                limits,
                scratch_bytes,
                most_pages: limits.sequences * context.div_ceil(PAGE_TOKENS),
            },
            gpu_batches: Vec::new(),
            is_encoder: self.outline.task != Task::Generate,
            engine: Some(EngineNeeds { kind: self.kind, gpus: self.gpus, least_pages, together_bytes }),
        })
    }

    /// Whether it fits by itself on devices with this much memory. If not, the error says what would.
    pub fn check_fit(&self, memory_bytes: u64) -> Result<(), DoesNotFit> {
        let needs = self.needs(None)?;
        let (name, needed) = (self.name, needs.least_bytes(0));
        if needed <= memory_bytes {
            return Ok(());
        }
        let [weights, scratch, kv] =
            [needs.weights_bytes, needs.least_batch.scratch_bytes, needs.least_pages as u64 * needs.kv_page_bytes];
        let problem = format!(
            "its memory is {}, and `{name}` needs {}\n  weights {}, {} itself {}, KV cache {} for {} tokens",
            ByteSize(memory_bytes),
            ByteSize(needed),
            ByteSize(weights),
            self.kind.name(),
            ByteSize(scratch),
            ByteSize(kv),
            needs.least_pages * PAGE_TOKENS,
        );
        let mut remedies =
            vec![format!("set the pool's `memory = \"{}\"` on a machine that has it", rounded_up(needed))];
        remedies.extend(self.fewest_gpus(memory_bytes).map(|gpus| format!("`gpus = {gpus}` for `{name}`")));
        let pages = memory_bytes.saturating_sub(weights + scratch) / needs.kv_page_bytes;
        if pages > 0 {
            let no_fixed_size = if self.kv_bytes.is_some() { " and no `kv_cache`" } else { "" };
            remedies.push(format!("`context = {}`{no_fixed_size} for `{name}`", pages as usize * PAGE_TOKENS));
        }
        Err(DoesNotFit { problem, remedy: remedies.join(", or ") })
    }

    /// Of the numbers that tensor parallelism usually takes, the least that fits devices with this much memory.
    pub fn fewest_gpus(&self, memory_bytes: u64) -> Option<usize> {
        let fits =
            |&gpus: &usize| Self { gpus, ..*self }.needs(None).is_ok_and(|all| all.least_bytes(0) <= memory_bytes);
        [1, 2, 4, 8].into_iter().find(fits)
    }

    /// Over all its devices.
    pub fn weights_bytes(&self) -> u64 {
        match (self.outline.weight_bits, self.precision) {
            (Some(16), Precision::F32) => self.outline.weights_bytes * 2,
            (Some(32), Precision::Bf16) => self.outline.weights_bytes / 2,
            _ => self.outline.weights_bytes,
        }
    }

    /// Over all its devices.
    pub fn kv_token_bytes(&self) -> u64 {
        self.outline.kv_numbers * self.kv_precision.bits(self.precision) as u64 / 8
    }
}
