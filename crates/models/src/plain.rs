//! The backend on plain candle operations, in f32 on any device.

use std::ops::Range;

use aloft_checkpoint::{self as described, Allotment, Architecture, Linear, Rope, Tensors};
use aloft_kernels::Heads;
use aloft_kernels::gpu::Gpu;
use aloft_types::arithmetic::{Activation, Encoding};
use aloft_types::model::{Chunk, Model, ModelError, PAGE_TOKENS, Pass, Work};
use candle_core::{DType, Device, Result, Tensor};

use crate::backend::{Attention, Backend, Loader, Norm};
use crate::experts::HostRouted;
use crate::heads::{Rotations, caches_of, split};
use crate::reference;
use crate::stored::read_all;

pub struct Plain {
    device: Device,
    ropes: Vec<Rope>,
    /// In each, every layer's keys and values, as `[slot, kv head, dimension]`.
    caches: Vec<Vec<[Tensor; 2]>>,
    /// On a GPU, the stream that `device` is. No other model may have it meanwhile.
    _gpu: Option<Gpu>,
}

pub struct PlainMatrix {
    weight: Tensor,
    bias: Option<Tensor>,
    activation: Option<Activation>,
    gated: bool,
}

pub struct PlainStep {
    /// The cache slot of each row.
    slots: Vec<u32>,
    sequences: Vec<PlainSequence>,
    rotations: Rotations,
}

struct PlainSequence {
    /// The cache slot of every position so far.
    slots: Tensor,
    /// Those of its rows.
    positions: Range<usize>,
}

impl Plain {
    pub fn new(device: Device, architecture: &Architecture, memory: &Allotment) -> Result<Self> {
        let cache = |(heads, layers): (Heads, usize)| {
            let empty = || Tensor::zeros((memory.kv_pages * PAGE_TOKENS, heads.kv, heads.dim), DType::F32, &device);
            (0..layers).map(|_| Ok([empty()?, empty()?])).collect::<Result<_>>()
        };
        let caches = caches_of(architecture).into_iter().map(cache).collect::<Result<_>>()?;
        Ok(Self { device, ropes: architecture.ropes(memory.context), caches, _gpu: None })
    }

    pub fn on_gpu(gpu: Gpu, architecture: &Architecture, memory: &Allotment) -> Result<Self> {
        let plain = Self::new(gpu.device().clone(), architecture, memory)?;
        Ok(Self { _gpu: Some(gpu), ..plain })
    }
}

impl Backend for Plain {
    type Matrix = PlainMatrix;
    type Vector = Tensor;
    type Experts = HostRouted<Self>;
    type Step = PlainStep;

    fn device(&self) -> &Device {
        &self.device
    }

    fn load(&mut self, linear: &Linear, _: Encoding, tensors: &Tensors) -> Result<PlainMatrix> {
        let weight =
            Tensor::from_vec(read_all(tensors, linear.weights())?, (linear.rows(), linear.inputs), &self.device)?;
        let bias = linear.bias.then(|| Tensor::new(read_all(tensors, linear.biases())?, &self.device)).transpose()?;
        Ok(PlainMatrix { weight, bias, activation: linear.activation, gated: linear.gated })
    }

    fn load_experts(loader: &mut Loader<'_, Self>, experts: &described::Experts) -> Result<Self::Experts> {
        HostRouted::load(loader, experts)
    }

    fn vector(&self, values: Vec<f32>) -> Result<Tensor> {
        Tensor::new(values, &self.device)
    }

    fn resize_cache(&mut self, kv_pages: usize) -> Result<()> {
        for cached in self.caches.iter_mut().flatten().flatten() {
            let kept = cached.dim(0)?.min(kv_pages * PAGE_TOKENS);
            *cached = cached.narrow(0, 0, kept)?.copy()?.pad_with_zeros(0, 0, kv_pages * PAGE_TOKENS - kept)?;
        }
        Ok(())
    }

    fn prepare(&self, chunks: &[Chunk<'_>]) -> Result<PlainStep> {
        let (mut slots, mut sequences) = (Vec::new(), Vec::new());
        for chunk in chunks {
            let slot = |position: usize| {
                chunk.pages[position / PAGE_TOKENS] * PAGE_TOKENS as u32 + (position % PAGE_TOKENS) as u32
            };
            slots.extend(chunk.positions().map(slot));
            let all_slots = Tensor::from_iter((0..chunk.end()).map(slot), &self.device)?;
            sequences.push(PlainSequence { slots: all_slots, positions: chunk.positions() });
        }
        Ok(PlainStep { slots, sequences, rotations: Rotations::new(&self.ropes, chunks) })
    }

    fn embed(&self, rows: &[u32], table: &PlainMatrix) -> Result<Tensor> {
        table.weight.embedding(&Tensor::new(rows, &self.device)?)
    }

    fn norm(&self, input: &Tensor, norm: &Norm<Self>) -> Result<Tensor> {
        reference::norm(input, &norm.weight, norm.bias.as_ref(), norm.epsilon)
    }

    fn matmul(&self, input: &Tensor, matrix: &PlainMatrix) -> Result<Tensor> {
        reference::finish(input.matmul(&matrix.weight.t()?)?, matrix.bias.as_ref(), matrix.activation, matrix.gated)
    }

    fn add_experts(&self, sum: Tensor, routed: &Tensor, input: &Tensor, experts: &Self::Experts) -> Result<Tensor> {
        experts.add_to(self, sum, routed, input)
    }

    fn attend(&mut self, qkv: &Tensor, how: &Attention<Self>, step: &PlainStep) -> Result<Tensor> {
        let [queries, keys, values] = split(&how.norm_heads(self, qkv)?, how.heads)?;
        let rotate = |heads| reference::rotate(heads, how.attending(&step.rotations).rotations);
        let (queries, keys) = (rotate(queries)?, rotate(keys)?);

        let cache = &self.caches[how.cache][how.layer];
        for (cached, new) in cache.iter().zip([keys, values]).filter(|_| how.stores) {
            for (row, &slot) in step.slots.iter().enumerate() {
                cached.slice_set(&new.narrow(0, row, 1)?, 0, slot as usize)?;
            }
        }
        let (mut outputs, mut first_row) = (Vec::new(), 0);
        for PlainSequence { slots, positions } in &step.sequences {
            let [keys, values] = cache.each_ref().map(|cached| cached.index_select(slots, 0));
            let queries = queries.narrow(0, first_row, positions.len())?;
            outputs.push(reference::attend([&queries, &keys?, &values?], positions.clone(), how.reach, &how.scoring)?);
            first_row += positions.len();
        }
        Tensor::cat(&outputs, 0)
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
                self.0.forward(&[Chunk { tokens, start, pages: chunk.pages, logits }], emit, &mut || false)?;
            }
        }
        Ok(Pass::Complete)
    }

    fn resize_cache(&mut self, kv_pages: usize) -> std::result::Result<(), ModelError> {
        self.0.resize_cache(kv_pages)
    }

    fn work(&self) -> Work {
        self.0.work()
    }

    fn is_encoder(&self) -> bool {
        self.0.is_encoder()
    }
}
