//! The backend on plain candle operations. It is written to be plainly right, not fast.

use aloft_checkpoint::{Architecture, Linear, Tensors};
use std::ops::Range;

use aloft_types::arithmetic::{Activation, Attending, Encoding};
use aloft_types::model::{Chunk, Model, ModelError, PAGE_TOKENS, Pass, Work};
use candle_core::{D, DType, Device, Result, Tensor};

use crate::backend::{Backend, read_all};

pub struct Plain {
    device: Device,
    query_heads: usize,
    kv_heads: usize,
    head_dim: usize,
    /// Each layer's keys and values, as `[slot, kv head, dimension]`.
    cache: Vec<[Tensor; 2]>,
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
}

struct PlainSequence {
    /// The cache slot of every position so far.
    slots: Tensor,
    /// Those of its rows.
    positions: Range<usize>,
}

impl Plain {
    pub fn new(device: Device, architecture: &Architecture, kv_pages: usize) -> Result<Self> {
        let Architecture { query_heads, kv_heads, head_dim, .. } = *architecture;
        let empty = || Tensor::zeros((kv_pages * PAGE_TOKENS, kv_heads, head_dim), DType::F32, &device);
        let cache = (0..architecture.kv_layers()).map(|_| Ok([empty()?, empty()?])).collect::<Result<_>>()?;
        Ok(Self { device, query_heads, kv_heads, head_dim, cache })
    }

    /// `queries` is `[row, head, dimension]`.
    fn attend_one(&self, queries: &Tensor, how: Attending<'_>, sequence: &PlainSequence) -> Result<Tensor> {
        let group = self.query_heads / self.kv_heads;
        let kv_head_of_query =
            Tensor::from_iter((0..self.query_heads).map(|head| (head / group) as u32), &self.device)?;
        let by_head = |tensor: &Tensor| tensor.transpose(0, 1)?.contiguous();
        let gather =
            |cached: &Tensor| by_head(&cached.index_select(&sequence.slots, 0)?.index_select(&kv_head_of_query, 1)?);
        let [keys, values] = &self.cache[how.layer];
        let length = sequence.positions.end;
        let mask_row = |own: usize| {
            (0..length)
                .map(move |other| if how.reach.of(own, length).contains(&other) { 0.0 } else { f32::NEG_INFINITY })
        };
        let mask =
            Tensor::from_iter(sequence.positions.clone().flat_map(mask_row), &self.device)?.reshape(((), length))?;

        let scores = (by_head(queries)?.matmul(&gather(keys)?.t()?)? * f64::from(how.scale))?;
        let weights = candle_nn::ops::softmax_last_dim(&scores.broadcast_add(&mask)?)?;
        weights.matmul(&gather(values)?)?.transpose(0, 1)?.flatten_from(1)
    }

    /// `heads` is `[row, head, dimension]`.
    fn rotate(&self, heads: Tensor, rotations: &[f32]) -> Result<Tensor> {
        let half = rotations.len() / heads.dim(0)? / 2;
        if half == 0 {
            return Ok(heads);
        }
        let rotations = Tensor::from_slice(rotations, ((), 2 * half), &self.device)?;
        let (cos, sin) = (rotations.narrow(1, 0, half)?.contiguous()?, rotations.narrow(1, half, half)?.contiguous()?);
        let turned =
            candle_nn::rotary_emb::rope_thd(&heads.narrow(2, 0, 2 * half)?.contiguous()?.unsqueeze(0)?, &cos, &sin)?;
        heads.slice_scatter(&turned.squeeze(0)?, 2, 0)?.contiguous()
    }
}

impl Backend for Plain {
    type Matrix = PlainMatrix;
    type Vector = Tensor;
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

    fn vector(&self, values: Vec<f32>) -> Result<Tensor> {
        Tensor::new(values, &self.device)
    }

    fn resize_cache(&mut self, kv_pages: usize) -> Result<()> {
        for cached in self.cache.iter_mut().flatten() {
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
        Ok(PlainStep { slots, sequences })
    }

    fn embed(&self, rows: &[u32], table: &PlainMatrix) -> Result<Tensor> {
        table.weight.embedding(&Tensor::new(rows, &self.device)?)
    }

    fn norm(&self, input: &Tensor, weight: &Tensor, bias: Option<&Tensor>, epsilon: f32) -> Result<Tensor> {
        match bias {
            Some(bias) => candle_nn::ops::layer_norm(input, weight, bias, epsilon),
            None => candle_nn::ops::rms_norm(input, weight, epsilon),
        }
    }

    fn matmul(&self, input: &Tensor, matrix: &PlainMatrix) -> Result<Tensor> {
        let mut output = input.matmul(&matrix.weight.t()?)?;
        if let Some(bias) = &matrix.bias {
            output = output.broadcast_add(bias)?;
        }
        let activate = |values: &Tensor| match matrix.activation {
            Some(Activation::Silu) => values.silu(),
            Some(Activation::Gelu) => values.gelu_erf(),
            Some(Activation::GeluTanh) => values.gelu(),
            None => Ok(values.clone()),
        };
        match &output.chunk(if matrix.gated { 2 } else { 1 }, D::Minus1)?[..] {
            [gate, gated] => activate(gate)? * gated,
            _ => activate(&output),
        }
    }

    fn add_matmul(&self, sum: Tensor, input: &Tensor, matrix: &PlainMatrix) -> Result<Tensor> {
        sum + self.matmul(input, matrix)?
    }

    fn attend(&mut self, qkv: &Tensor, how: Attending<'_>, step: &PlainStep) -> Result<Tensor> {
        let heads = qkv.reshape((step.slots.len(), (), self.head_dim))?;
        let take = |first: usize, count: usize| heads.narrow(1, first, count)?.contiguous();
        let queries = self.rotate(take(0, self.query_heads)?, how.rotations)?;
        let keys = self.rotate(take(self.query_heads, self.kv_heads)?, how.rotations)?;
        let values = take(self.query_heads + self.kv_heads, self.kv_heads)?;

        for (cached, new) in self.cache[how.layer].iter().zip([keys, values]) {
            for (row, &slot) in step.slots.iter().enumerate() {
                cached.slice_set(&new.narrow(0, row, 1)?, 0, slot as usize)?;
            }
        }
        let (mut outputs, mut first_row) = (Vec::new(), 0);
        for sequence in &step.sequences {
            let rows = sequence.positions.len();
            outputs.push(self.attend_one(&queries.narrow(0, first_row, rows)?, how, sequence)?);
            first_row += rows;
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
