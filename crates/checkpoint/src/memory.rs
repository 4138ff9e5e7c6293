//! Counting memory before anything loads. The loader reserves exactly what is counted here.

use aloft_types::memory::{BatchNeeds, MemoryNeeds, MemoryShare};
use aloft_types::model::{KvLayout, LOGIT_ROWS, PAGE_TOKENS};
use aloft_types::{BatchLimits, BatchSettings, KvPrecision, Named, Precision};
use bytesize::{ByteSize, GIB};

use crate::{Architecture, Encodings, Paging, Task};

/// A model with no `context` setting gives up context to fit, but keeps at least this much.
const LEAST_CONTEXT: usize = 1024;
/// The default limits on a GPU, largest first, each with the least memory that it is for. A model gets the first whose
/// scratch fits beside its context. Only the largest GPUs are quick enough for the first.
const GPU_BATCHES: [(BatchLimits, u64); 3] = [
    (BatchLimits { tokens: 8_192, sequences: 512 }, 60 * GIB),
    (BatchLimits { tokens: 2_048, sequences: 256 }, 0),
    (BatchLimits { tokens: 1_024, sequences: 128 }, 0),
];

/// Bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Footprint {
    pub weights: u64,
    /// Activations and logits of the largest step.
    pub scratch: u64,
    /// One page of each table.
    pub kv_page: u64,
    /// Of each number in a page.
    pub kv_bits: usize,
    pub kv_layout: KvLayout,
}

impl Footprint {
    pub fn of(
        architecture: &Architecture,
        precision: Precision,
        kv_precision: KvPrecision,
        batch: BatchLimits,
    ) -> Self {
        let Architecture { hidden, vocabulary, stack, .. } = architecture;
        let layers = || stack.layers.iter();
        let qkv = layers().map(|layer| layer.mixer.width()).max();
        let mlp = layers().map(|layer| layer.feed_forward.width()).max();
        let layer_inputs = stack.layer_inputs.as_ref().map_or(0, |inputs| 3 * inputs.table.inputs);
        let per_token = 4 * hidden + 2 * qkv.unwrap_or_default() + 2 * mlp.unwrap_or_default() + layer_inputs;
        let logits = if architecture.task() == Task::Generate { 2 * LOGIT_ROWS * vocabulary } else { 0 };
        let (kv_bits, paging) = (kv_precision.bits(precision), Paging::of(architecture));
        let kv_layout = paging.layout(kv_bits);
        Self {
            weights: Encodings::new(architecture, precision).bytes(&architecture.linears())
                + architecture.vector_bytes(),
            scratch: (4 * (batch.tokens * per_token + logits)) as u64,
            kv_page: (kv_layout.tables() * paging.page_bytes(kv_bits)) as u64,
            kv_bits,
            kv_layout,
        }
    }

    /// The longest sequence that a KV cache of this size holds.
    pub fn longest_sequence(&self, kv_pages: usize) -> usize {
        self.kv_layout.longest_sequence(kv_pages * PAGE_TOKENS)
    }
}

/// What one model asks of a machine.
#[derive(Debug, Clone, Copy)]
pub struct Demand<'a> {
    pub name: &'a str,
    pub architecture: &'a Architecture,
    pub precision: Precision,
    pub kv_precision: KvPrecision,
    pub context: Option<usize>,
    /// A fixed size for the KV cache, in place of a share of the spare memory.
    pub kv_bytes: Option<u64>,
    pub batch: BatchSettings,
    /// These are counted with the model's own. A draft model comes with its precision, and has as many KV pages.
    pub draft: Option<(&'a Architecture, Precision)>,
    pub adapter_bytes: u64,
}

/// What one model is given.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allotment {
    pub footprint: Footprint,
    pub batch: BatchLimits,
    pub kv_pages: usize,
    /// The longest sequence. It always fits in the KV cache by itself.
    pub context: usize,
}

impl Allotment {
    /// The estimate for a managed engine, once its `needs` are those for its device.
    pub fn of_engine(needs: &MemoryNeeds, context: usize) -> Self {
        let BatchNeeds { limits, scratch_bytes, .. } = needs.least_batch;
        let footprint = Footprint {
            weights: needs.weights_bytes,
            scratch: scratch_bytes,
            kv_page: needs.kv_page_bytes,
            kv_bits: 16,
            kv_layout: needs.kv_layout,
        };
        let kv_pages = needs.context_pages;
        Self { footprint, batch: limits, kv_pages, context: context.min(kv_pages * PAGE_TOKENS) }
    }

    pub fn kv_bytes(&self) -> u64 {
        self.kv_pages as u64 * self.footprint.kv_page
    }

    /// What the KV cache holds, in sequences of the whole context.
    pub fn kv_tokens(&self) -> usize {
        self.footprint.kv_layout.tokens_held(self.kv_pages, self.context)
    }

    pub fn total_bytes(&self) -> u64 {
        self.footprint.weights + self.footprint.scratch + self.kv_bytes()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{problem}\n  help: {remedy}")]
pub struct DoesNotFit {
    pub problem: String,
    pub remedy: String,
}

impl Demand<'_> {
    /// An encoder's sequences hold their pages for one step.
    fn full_batch_pages(&self, batch: BatchLimits, layout: KvLayout, context: usize) -> usize {
        match self.architecture.task() {
            Task::Generate => batch.sequences * layout.kv_pages_for(1, context),
            Task::Embed | Task::Rerank => 2 * (batch.tokens.div_ceil(PAGE_TOKENS) + batch.sequences),
        }
    }

    /// The limits of a step where these are the defaults, and the memory that goes with them.
    fn batch_with(&self, defaults: BatchLimits) -> (BatchLimits, Footprint) {
        let context = self.context.unwrap_or(self.architecture.max_context);
        let batch = self.architecture.batch(self.batch.or(defaults), context);
        (batch, self.footprint(batch))
    }

    fn footprint(&self, batch: BatchLimits) -> Footprint {
        let mut all = Footprint::of(self.architecture, self.precision, self.kv_precision, batch);
        all.weights += self.adapter_bytes;
        if let Some((draft, precision)) = self.draft {
            let Footprint { weights, scratch, kv_page, .. } = Footprint::of(draft, precision, self.kv_precision, batch);
            (all.weights, all.scratch, all.kv_page) =
                (all.weights + weights, all.scratch + scratch, all.kv_page + kv_page);
        }
        all
    }

    /// What the model needs of any device. It is an error if its settings contradict each other.
    pub fn needs(&self) -> Result<MemoryNeeds, DoesNotFit> {
        let least = self.least()?;
        let kv_layout = least.footprint.kv_layout;
        let context = self.context.unwrap_or(self.architecture.max_context);
        let batch_needs = |defaults: BatchLimits| {
            let (limits, footprint) = self.batch_with(defaults);
            let most_pages = if self.kv_bytes.is_some() {
                least.kv_pages
            } else {
                self.full_batch_pages(limits, kv_layout, context)
            };
            BatchNeeds { limits, scratch_bytes: footprint.scratch, most_pages }
        };
        // At f32 a GPU runs the plain path, whose attention needs small steps.
        let gpu_batches = GPU_BATCHES.into_iter().filter(|_| self.precision != Precision::F32);
        Ok(MemoryNeeds {
            weights_bytes: least.footprint.weights,
            kv_page_bytes: least.footprint.kv_page,
            kv_layout,
            least_pages: least.kv_pages,
            context_pages: if self.kv_bytes.is_some() { least.kv_pages } else { kv_layout.kv_pages_for(1, context) },
            least_batch: batch_needs(BatchLimits::default()),
            gpu_batches: gpu_batches.map(|(defaults, device_bytes)| (batch_needs(defaults), device_bytes)).collect(),
            is_encoder: self.architecture.task() != Task::Generate,
            engine: None,
        })
    }

    /// What to load the model with, once it has been given `share`.
    pub fn allotment(&self, MemoryShare { batch, kv_pages }: MemoryShare) -> Allotment {
        let footprint = self.footprint(batch.limits);
        let context = self.context.unwrap_or(self.architecture.max_context).min(footprint.longest_sequence(kv_pages));
        Allotment { footprint, batch: batch.limits, kv_pages, context }
    }

    fn least(&self) -> Result<Allotment, DoesNotFit> {
        let (name, longest) = (self.name, self.architecture.max_context);
        let (batch, footprint) = self.batch_with(BatchLimits::default());
        if let Some(context) = self.context.filter(|&context| context > longest) {
            return Err(DoesNotFit {
                problem: format!("model `{name}` has context = {context}, but it was trained for {longest} tokens"),
                remedy: format!("set `context = {longest}` or less"),
            });
        }
        let kv_pages = match self.kv_bytes {
            Some(bytes) => (bytes / footprint.kv_page) as usize,
            None => footprint.kv_layout.kv_pages_for(1, self.context.unwrap_or(longest.min(LEAST_CONTEXT))),
        };
        let held = footprint.longest_sequence(kv_pages);
        let needed = self.context.unwrap_or(1);
        if held < needed {
            let bytes = rounded_up(footprint.kv_layout.kv_pages_for(1, needed) as u64 * footprint.kv_page);
            let shorter = if held > 0 { format!(", or `context = {held}`") } else { String::new() };
            return Err(DoesNotFit {
                problem: format!(
                    "model `{name}` has a kv_cache that holds {held} tokens, which is less than one context"
                ),
                remedy: format!("set `kv_cache = \"{bytes}\"`{shorter}"),
            });
        }
        Ok(Allotment { footprint, batch, kv_pages, context: self.context.unwrap_or(longest.min(held)) })
    }
}

/// Checks that some models fit together in `budget`. If not, it says what would.
pub fn check_fit(demands: &[Demand<'_>], budget: u64) -> Result<(), DoesNotFit> {
    let least = demands.iter().map(Demand::least).collect::<Result<Vec<_>, _>>()?;
    let needed: u64 = least.iter().map(Allotment::total_bytes).sum();
    if needed <= budget {
        return Ok(());
    }
    let mut problem = format!("its memory is {}, and its models need {}", ByteSize(budget), ByteSize(needed));
    let mut remedies = vec![format!("set the pool's `memory = \"{}\"` on a machine that has it", rounded_up(needed))];
    for (demand, allotment) in demands.iter().zip(least) {
        let (name, Footprint { weights, scratch, kv_page, .. }) = (demand.name, allotment.footprint);
        let [weights, scratch, kv] = [weights, scratch, allotment.kv_bytes()].map(ByteSize);
        let tokens = allotment.kv_tokens();
        problem += &format!("\n  `{name}`: weights {weights}, scratch {scratch}, KV cache {kv} for {tokens} tokens");

        if demand.adapter_bytes > 0 {
            problem += &format!("; {} of those weights is room for adapters", ByteSize(demand.adapter_bytes));
            remedies.push(format!("a smaller `adapter_memory` for `{name}`"));
        }

        let others = needed - allotment.total_bytes();
        let fits = |&precision: &Precision| {
            Demand { precision, ..*demand }.least().is_ok_and(|smaller| others + smaller.total_bytes() <= budget)
        };
        let highest = Precision::CONVERSIONS.into_iter().rfind(fits);
        remedies.extend(highest.map(|precision| format!("`precision = \"{}\"` for `{name}`", precision.name())));
        let pages = budget.saturating_sub(needed - allotment.kv_bytes()) / kv_page;
        let context = allotment.footprint.longest_sequence(pages as usize).min(demand.architecture.max_context);
        if context > 0 {
            let no_fixed_size = if demand.kv_bytes.is_some() { " and no `kv_cache`" } else { "" };
            remedies.push(format!("`context = {context}`{no_fixed_size} for `{name}`"));
        }
    }
    Err(DoesNotFit { problem, remedy: remedies.join(", or ") })
}

/// A size to paste into `models.toml`, which must not be a little short.
pub fn rounded_up(bytes: u64) -> String {
    format!("{} MiB", bytes.div_ceil(bytesize::MIB))
}
