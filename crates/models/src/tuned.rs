//! The backend on our own CPU kernels.

use std::sync::Arc;

use aloft_checkpoint::{Allotment, Architecture, Linear, StoredTensor, Tensors};
use aloft_kernels::{AttentionPlan, Cpu, Heads, KvCache, Matrix, MatrixSource, Weights};
use aloft_types::model::Chunk;
use aloft_types::{Precision, TokenId};
use candle_core::{Device, Error, Result, Tensor, bail};

use crate::backend::{Backend, find, read_all};

pub struct Tuned {
    cpu: Arc<Cpu>,
    weights: Weights,
    cache: KvCache,
}

impl Tuned {
    pub fn new(cpu: Arc<Cpu>, architecture: &Architecture, precision: Precision, memory: &Allotment) -> Result<Self> {
        let heads = Heads { query: architecture.query_heads, kv: architecture.kv_heads, dim: architecture.head_dim };
        let cache = KvCache::reserve(precision, architecture.layers.len(), heads, memory.kv_pages)?;
        if cache.bytes() as u64 != memory.kv_bytes() {
            bail!("the KV cache takes {} bytes, but {} were counted for it", cache.bytes(), memory.kv_bytes());
        }
        Ok(Self { cpu, weights: Weights::reserve(precision, memory.footprint.weights as usize)?, cache })
    }
}

impl Backend for Tuned {
    type Matrix = Matrix;
    type Step = AttentionPlan;

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn load(&mut self, linear: &Linear, tensors: &Tensors) -> Result<Matrix> {
        let (parts, bias) = (find(tensors, linear.weights())?, read_all(tensors, linear.biases())?);
        let source = MatrixSource {
            rows: linear.rows(),
            inputs: linear.inputs,
            gated: linear.gated,
            bias: linear.bias.then_some(&bias),
            read: &|row, values| read_stacked(&parts, row * linear.inputs, values),
        };
        self.weights.pack(&self.cpu, &source)
    }

    fn prepare(&self, chunks: &[Chunk<'_>], rotations: Vec<f32>) -> Result<AttentionPlan> {
        AttentionPlan::new(&self.cache, chunks, rotations)
    }

    fn embed(&self, tokens: &[TokenId], table: &Matrix) -> Result<Tensor> {
        self.weights.rows(table, tokens)
    }

    fn rms_norm(&self, input: &Tensor, weight: &Tensor, epsilon: f32) -> Result<Tensor> {
        self.cpu.rms_norm(input, weight, epsilon)
    }

    fn matmul(&self, input: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.cpu.matmul(input, &self.weights, matrix)
    }

    fn add_matmul(&self, sum: Tensor, input: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.cpu.add_matmul(&sum, input, &self.weights, matrix).map(|()| sum)
    }

    fn attend(&mut self, qkv: &Tensor, layer: usize, plan: &AttentionPlan) -> Result<Tensor> {
        self.cpu.attention(qkv, &mut self.cache, layer, plan)
    }
}

/// Fills `values` from element `first` of `parts` laid end to end.
fn read_stacked(parts: &[StoredTensor<'_>], mut first: usize, mut values: &mut [f32]) -> Result<()> {
    for part in parts {
        let start = first.min(part.elements());
        let (here, rest) = values.split_at_mut(values.len().min(part.elements() - start));
        part.read(start, here).map_err(Error::wrap)?;
        (first, values) = (first - start, rest);
    }
    Ok(())
}
