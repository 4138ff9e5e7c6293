//! The backend on plain candle operations, in f32 on any device.

use std::ops::Range;

use aloft_checkpoint::{self as described, Allotment, Architecture, Linear, Rope, Tensors};
use aloft_kernels::gpu::Gpu;
use aloft_kernels::{Heads, StatePlan};
use aloft_types::arithmetic::{Activation, DeltaRule, Encoding};
use aloft_types::model::{AdapterLoader, Chunk, KvLayout, Model, ModelError, PAGE_TOKENS, Pass, States, Work};
use candle_core::{DType, Device, Result, Tensor};

use crate::backend::{Attention, Backend, Loader, Norm, label};
use crate::experts::HostRouted;
use crate::heads::{Rotations, for_each_table, page_contents, split};
use crate::lora::{Adapters, CandleFormat};
use crate::stored::read_all;
use crate::{plain_delta, reference};

pub struct Plain {
    device: Device,
    ropes: Vec<Rope>,
    adapters: Adapters<CandleFormat>,
    layout: KvLayout,
    /// Keys and values by turns, each as `[page, position, number]`. A page's layers take the pairs in turn, and lie side
    /// by side where there are more of them. One tensor for all could be too large for candle's 32-bit indexes.
    cache: Vec<Tensor>,
    /// On a GPU, the stream that `device` is. No other model may have it meanwhile.
    _gpu: Option<Gpu>,
}

pub struct PlainMatrix {
    label: (String, usize),
    weight: Tensor,
    bias: Option<Tensor>,
    activation: Option<Activation>,
    gated: bool,
}

pub struct PlainStep {
    tables: Vec<PlainTable>,
    states: StatePlan,
    rotations: Rotations,
}

struct PlainTable {
    /// The cache slot of each row.
    slots: Vec<u32>,
    sequences: Vec<PlainSequence>,
}

struct PlainSequence {
    /// The cache slot of every position so far.
    slots: Tensor,
    /// Those of its rows.
    positions: Range<usize>,
}

impl Plain {
    pub fn new(device: Device, architecture: &Architecture, memory: &Allotment) -> Result<Self> {
        let (layout, contents) = (memory.footprint.kv_layout, page_contents(architecture));
        let divides_all = |pairs: &usize| contents.iter().all(|(_, layers)| layers.is_multiple_of(*pairs));
        let pairs = (1..=contents[0].1).rfind(divides_all).unwrap_or(1);
        let width = contents.iter().map(|(heads, layers)| layers / pairs * heads.kv * heads.dim).max().unwrap_or(0);
        let empty = |_| Tensor::zeros((memory.kv_pages * layout.tables(), PAGE_TOKENS, width), DType::F32, &device);
        let cache = (0..2 * pairs).map(empty).collect::<Result<_>>()?;
        let adapters = Adapters::new(CandleFormat { device: device.clone(), dtype: DType::F32, gpu: None });
        Ok(Self { device, adapters, ropes: architecture.ropes(memory.context), layout, cache, _gpu: None })
    }

    pub fn on_gpu(gpu: Gpu, architecture: &Architecture, memory: &Allotment) -> Result<Self> {
        let plain = Self::new(gpu.device().clone(), architecture, memory)?;
        Ok(Self { _gpu: Some(gpu), ..plain })
    }

    fn plan_table(&self, chunks: &[Chunk<'_>]) -> Result<PlainTable> {
        let (mut slots, mut sequences) = (Vec::new(), Vec::new());
        for chunk in chunks {
            let slot = |position: usize| {
                chunk.pages[position / PAGE_TOKENS] * PAGE_TOKENS as u32 + (position % PAGE_TOKENS) as u32
            };
            slots.extend(chunk.positions().map(slot));
            let all_slots = Tensor::from_iter((0..chunk.end()).map(slot), &self.device)?;
            sequences.push(PlainSequence { slots: all_slots, positions: chunk.positions() });
        }
        Ok(PlainTable { slots, sequences })
    }
}

impl Backend for Plain {
    type Matrix = PlainMatrix;
    type Vector = Tensor;
    type Experts = HostRouted<Self>;
    type AdapterFormat = CandleFormat;
    type Step = PlainStep;

    fn device(&self) -> &Device {
        &self.device
    }

    fn adapters(&self) -> &Adapters<CandleFormat> {
        &self.adapters
    }

    fn load(&mut self, linear: &Linear, _: Encoding, tensors: &Tensors) -> Result<PlainMatrix> {
        let weight =
            Tensor::from_vec(read_all(tensors, linear.weights())?, (linear.rows(), linear.inputs), &self.device)?;
        let bias = linear.bias.then(|| Tensor::new(read_all(tensors, linear.biases())?, &self.device)).transpose()?;
        Ok(PlainMatrix { label: label(linear), weight, bias, activation: linear.activation, gated: linear.gated })
    }

    fn load_experts(loader: &mut Loader<'_, Self>, experts: &described::Experts) -> Result<Self::Experts> {
        HostRouted::load(loader, experts)
    }

    fn vector(&self, values: Vec<f32>) -> Result<Tensor> {
        Tensor::new(values, &self.device)
    }

    fn kv_layout(&self) -> KvLayout {
        self.layout
    }

    fn resize_cache(&mut self, kv_pages: usize) -> Result<()> {
        let pages = kv_pages * self.layout.tables();
        for cached in &mut self.cache {
            let kept = cached.dim(0)?.min(pages);
            *cached = cached.narrow(0, 0, kept)?.copy()?.pad_with_zeros(0, 0, pages - kept)?;
        }
        Ok(())
    }

    fn prepare(&self, chunks: &[Chunk<'_>]) -> Result<PlainStep> {
        Ok(PlainStep {
            tables: for_each_table(&self.layout, chunks, |chunks| self.plan_table(chunks))?,
            states: StatePlan::new(chunks)?,
            rotations: Rotations::new(&self.ropes, chunks),
        })
    }

    fn embed(&self, rows: &[u32], table: &PlainMatrix) -> Result<Tensor> {
        table.weight.embedding(&Tensor::new(rows, &self.device)?)
    }

    fn norm(&self, input: &Tensor, norm: &Norm<Self>) -> Result<Tensor> {
        reference::norm(input, &norm.weight, norm.bias.as_ref(), norm.epsilon)
    }

    fn matmul(&self, input: &Tensor, matrix: &PlainMatrix) -> Result<Tensor> {
        let product = self.adapters.add_to(input.matmul(&matrix.weight.t()?)?, &matrix.label, input)?;
        reference::finish(product, matrix.bias.as_ref(), matrix.activation, matrix.gated)
    }

    fn add_experts(&self, sum: Tensor, routed: &Tensor, input: &Tensor, experts: &Self::Experts) -> Result<Tensor> {
        experts.add_to(self, sum, routed, input)
    }

    fn attend(&mut self, qkv: &Tensor, how: &Attention<Self>, step: &PlainStep) -> Result<Tensor> {
        let [queries, keys, values] = split(&how.norm_heads(self, qkv)?, how.heads)?;
        let rotate = |heads| reference::rotate(heads, how.attending(&step.rotations).rotations);
        let (queries, keys) = (rotate(queries)?, rotate(keys)?);

        let (Heads { kv, dim, .. }, table, pairs) =
            (how.heads, &step.tables[how.place.table], self.cache.as_chunks::<2>().0);
        let (cache, column) = (&pairs[how.place.layer % pairs.len()], how.place.layer / pairs.len() * kv * dim);
        for (cached, new) in cache.iter().zip([keys, values]).filter(|_| how.stores) {
            for (row, &slot) in table.slots.iter().enumerate() {
                cached.flatten_all()?.slice_set(
                    &new.get(row)?.flatten_all()?,
                    0,
                    slot as usize * cached.dim(2)? + column,
                )?;
            }
        }
        let (mut outputs, mut first_row) = (Vec::new(), 0);
        for PlainSequence { slots, positions } in &table.sequences {
            let read = |cached: &Tensor| {
                cached.flatten_to(1)?.index_select(slots, 0)?.narrow(1, column, kv * dim)?.reshape(((), kv, dim))
            };
            let [keys, values] = cache.each_ref().map(read);
            let queries = queries.narrow(0, first_row, positions.len())?;
            outputs.push(reference::attend([&queries, &keys?, &values?], positions.clone(), how.reach, &how.scoring)?);
            first_row += positions.len();
        }
        Tensor::cat(&outputs, 0)
    }

    fn delta_rule(&mut self, inputs: [&Tensor; 2], rule: &DeltaRule, step: &PlainStep) -> Result<Tensor> {
        plain_delta::delta_rule(inputs, &self.cache, rule, &step.states)
    }
}

/// candle picks a summation order to suit each shape. With one token a step, or one text for an encoder,
/// the shapes never depend on the batch, so neither do the bits.
pub struct Unbatched(pub Box<dyn Model>);

impl Model for Unbatched {
    fn forward(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        _interrupt: &mut dyn FnMut() -> bool,
    ) -> std::result::Result<Pass, ModelError> {
        for chunk in chunks {
            if self.is_encoder() {
                self.0.forward(&[*chunk], emit, &mut || false)?;
                continue;
            }
            for (start, tokens) in chunk.positions().zip(chunk.tokens.chunks(1)) {
                let logits = usize::from(chunk.logit_positions().contains(&start));
                let before = if start == chunk.start { chunk.states.before } else { chunk.states.after };
                let states = States { before, ..chunk.states };
                self.0.forward(&[Chunk { tokens, start, logits, states, ..*chunk }], emit, &mut || false)?;
            }
        }
        Ok(Pass::Complete)
    }

    fn resize_cache(&mut self, kv_pages: usize) -> std::result::Result<(), ModelError> {
        self.0.resize_cache(kv_pages)
    }

    fn vocabulary(&self) -> usize {
        self.0.vocabulary()
    }

    fn kv_layout(&self) -> KvLayout {
        self.0.kv_layout()
    }

    fn adapter_loader(&self) -> Option<AdapterLoader> {
        self.0.adapter_loader()
    }

    fn work(&self) -> Work {
        self.0.work()
    }

    fn is_encoder(&self) -> bool {
        self.0.is_encoder()
    }
}
