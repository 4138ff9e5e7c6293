//! The backend on plain candle operations. It is written to be plainly right, not fast.

use aloft_checkpoint::{Architecture, Linear, Tensors};
use aloft_types::TokenId;
use aloft_types::model::{Chunk, Model, ModelError, PAGE_TOKENS, Pass, Work};
use candle_core::{DType, Device, Result, Tensor};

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
    gated: bool,
}

pub struct PlainStep {
    cos: Tensor,
    sin: Tensor,
    /// The cache slot of each row.
    slots: Vec<u32>,
    sequences: Vec<PlainSequence>,
}

struct PlainSequence {
    /// The cache slot of every position so far.
    slots: Tensor,
    /// `[row, position]`: minus infinity where the position is in the row's future.
    mask: Tensor,
}

impl Plain {
    pub fn new(device: Device, architecture: &Architecture, kv_pages: usize) -> Result<Self> {
        let Architecture { query_heads, kv_heads, head_dim, .. } = *architecture;
        let empty = || Tensor::zeros((kv_pages * PAGE_TOKENS, kv_heads, head_dim), DType::F32, &device);
        let cache = architecture.layers.iter().map(|_| Ok([empty()?, empty()?])).collect::<Result<_>>()?;
        Ok(Self { device, query_heads, kv_heads, head_dim, cache })
    }

    /// `queries` is `[row, head, dimension]`.
    fn attend_one(&self, queries: &Tensor, layer: usize, sequence: &PlainSequence) -> Result<Tensor> {
        let group = self.query_heads / self.kv_heads;
        let kv_head_of_query =
            Tensor::from_iter((0..self.query_heads).map(|head| (head / group) as u32), &self.device)?;
        let by_head = |tensor: &Tensor| tensor.transpose(0, 1)?.contiguous();
        let gather =
            |cached: &Tensor| by_head(&cached.index_select(&sequence.slots, 0)?.index_select(&kv_head_of_query, 1)?);
        let [keys, values] = &self.cache[layer];

        let scores = (by_head(queries)?.matmul(&gather(keys)?.t()?)? / (self.head_dim as f64).sqrt())?;
        let weights = candle_nn::ops::softmax_last_dim(&scores.broadcast_add(&sequence.mask)?)?;
        weights.matmul(&gather(values)?)?.transpose(0, 1)?.flatten_from(1)
    }
}

impl Backend for Plain {
    type Matrix = PlainMatrix;
    type Step = PlainStep;

    fn device(&self) -> &Device {
        &self.device
    }

    fn load(&mut self, linear: &Linear, tensors: &Tensors) -> Result<PlainMatrix> {
        let weight =
            Tensor::from_vec(read_all(tensors, linear.weights())?, (linear.rows(), linear.inputs), &self.device)?;
        let bias = linear.bias.then(|| Tensor::new(read_all(tensors, linear.biases())?, &self.device)).transpose()?;
        Ok(PlainMatrix { weight, bias, gated: linear.gated })
    }

    fn prepare(&self, chunks: &[Chunk<'_>], rotations: Vec<f32>) -> Result<PlainStep> {
        let (mut slots, mut sequences) = (Vec::new(), Vec::new());
        for chunk in chunks {
            let slot = |position: usize| {
                chunk.pages[position / PAGE_TOKENS] * PAGE_TOKENS as u32 + (position % PAGE_TOKENS) as u32
            };
            let mask_row =
                |own: usize| (0..chunk.end()).map(move |other| if other > own { f32::NEG_INFINITY } else { 0.0 });
            slots.extend(chunk.positions().map(slot));
            sequences.push(PlainSequence {
                slots: Tensor::from_iter((0..chunk.end()).map(slot), &self.device)?,
                mask: Tensor::from_iter(chunk.positions().flat_map(mask_row), &self.device)?
                    .reshape(((), chunk.end()))?,
            });
        }
        let half = self.head_dim / 2;
        let rotations = Tensor::from_vec(rotations, (slots.len(), self.head_dim), &self.device)?;
        let (cos, sin) = (rotations.narrow(1, 0, half)?.contiguous()?, rotations.narrow(1, half, half)?.contiguous()?);
        Ok(PlainStep { cos, sin, slots, sequences })
    }

    fn embed(&self, tokens: &[TokenId], table: &PlainMatrix) -> Result<Tensor> {
        table.weight.embedding(&Tensor::new(tokens, &self.device)?)
    }

    fn rms_norm(&self, input: &Tensor, weight: &Tensor, epsilon: f32) -> Result<Tensor> {
        candle_nn::ops::rms_norm(input, weight, epsilon)
    }

    fn matmul(&self, input: &Tensor, matrix: &PlainMatrix) -> Result<Tensor> {
        let mut output = input.matmul(&matrix.weight.t()?)?;
        if let Some(bias) = &matrix.bias {
            output = output.broadcast_add(bias)?;
        }
        if matrix.gated { candle_nn::ops::swiglu(&output) } else { Ok(output) }
    }

    fn add_matmul(&self, sum: Tensor, input: &Tensor, matrix: &PlainMatrix) -> Result<Tensor> {
        sum + self.matmul(input, matrix)?
    }

    fn attend(&mut self, qkv: &Tensor, layer: usize, step: &PlainStep) -> Result<Tensor> {
        let heads = qkv.reshape((step.slots.len(), (), self.head_dim))?;
        let take = |first: usize, count: usize| heads.narrow(1, first, count)?.contiguous();
        let rotate =
            |heads: Tensor| candle_nn::rotary_emb::rope_thd(&heads.unsqueeze(0)?, &step.cos, &step.sin)?.squeeze(0);
        let queries = rotate(take(0, self.query_heads)?)?;
        let keys = rotate(take(self.query_heads, self.kv_heads)?)?;
        let values = take(self.query_heads + self.kv_heads, self.kv_heads)?;

        for (cached, new) in self.cache[layer].iter().zip([keys, values]) {
            for (row, &slot) in step.slots.iter().enumerate() {
                cached.slice_set(&new.narrow(0, row, 1)?, 0, slot as usize)?;
            }
        }
        let (mut outputs, mut first_row) = (Vec::new(), 0);
        for sequence in &step.sequences {
            let rows = sequence.mask.dim(0)?;
            outputs.push(self.attend_one(&queries.narrow(0, first_row, rows)?, layer, sequence)?);
            first_row += rows;
        }
        Tensor::cat(&outputs, 0)
    }
}

/// candle picks a summation order to suit each shape. With one token a step the shapes never depend
/// on the batch, so neither do the bits.
pub struct OneTokenAtATime<M>(pub M);

impl<M: Model> Model for OneTokenAtATime<M> {
    fn forward(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        _interrupt: &mut dyn FnMut() -> bool,
    ) -> std::result::Result<Pass, ModelError> {
        for chunk in chunks {
            for (start, tokens) in chunk.positions().zip(chunk.tokens.chunks(1)) {
                let logits = usize::from(chunk.logit_positions().contains(&start));
                self.0.forward(&[Chunk { tokens, start, pages: chunk.pages, logits }], emit, &mut || false)?;
            }
        }
        Ok(Pass::Complete)
    }

    fn work(&self) -> Work {
        self.0.work()
    }
}
