//! The backend on our own CPU kernels.

use std::ops::Range;
use std::sync::Arc;

use aloft_checkpoint::{Allotment, Architecture, Linear, StoredTensor, Tensors};
use aloft_kernels::{AttentionPlan, Cpu, Heads, KvCache, Matrix, MatrixSource, Rows, Weights};
use aloft_types::arithmetic::{Attending, Encoding};
use aloft_types::model::Chunk;
use candle_core::{Device, Error, Result, Tensor, bail};

use crate::backend::{Backend, find, read_all};

pub struct Tuned {
    cpu: Arc<Cpu>,
    weights: Weights,
    cache: KvCache,
}

impl Tuned {
    pub fn new(cpu: Arc<Cpu>, architecture: &Architecture, memory: &Allotment) -> Result<Self> {
        let heads = Heads { query: architecture.query_heads, kv: architecture.kv_heads, dim: architecture.head_dim };
        let cache = KvCache::reserve(memory.footprint.kv_bits, architecture.kv_layers(), heads, memory.kv_pages)?;
        if cache.bytes() as u64 != memory.kv_bytes() {
            bail!("the KV cache takes {} bytes, but {} were counted for it", cache.bytes(), memory.kv_bytes());
        }
        Ok(Self { cpu, weights: Weights::reserve(memory.footprint.weights as usize)?, cache })
    }
}

impl Backend for Tuned {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Step = AttentionPlan;

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn load(&mut self, linear: &Linear, encoding: Encoding, tensors: &Tensors) -> Result<Matrix> {
        let (parts, bias) = (find(tensors, linear.weights())?, read_all(tensors, linear.biases())?);
        let source = MatrixSource {
            rows: linear.rows(),
            inputs: linear.inputs,
            encoding,
            activation: linear.activation,
            gated: linear.gated,
            bias: linear.bias.then_some(&bias),
            read: &|rows| {
                if parts.iter().all(|part| part.has_levels_of(encoding)) {
                    read_stacked(&parts, rows, StoredTensor::levels).map(Rows::Levels)
                } else {
                    read_stacked(&parts, rows, StoredTensor::values).map(Rows::Values)
                }
            },
        };
        self.weights.pack(&self.cpu, &source)
    }

    fn vector(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn resize_cache(&mut self, kv_pages: usize) -> Result<()> {
        self.cache.resize(kv_pages)
    }

    fn prepare(&self, chunks: &[Chunk<'_>]) -> Result<AttentionPlan> {
        AttentionPlan::new(&self.cache, chunks)
    }

    fn embed(&self, rows: &[u32], table: &Matrix) -> Result<Tensor> {
        self.weights.rows(table, rows)
    }

    fn norm(&self, input: &Tensor, weight: &Vec<f32>, bias: Option<&Vec<f32>>, epsilon: f32) -> Result<Tensor> {
        self.cpu.norm(input, weight, bias.map(Vec::as_slice), epsilon)
    }

    fn matmul(&self, input: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.cpu.matmul(input, &self.weights, matrix)
    }

    fn add_matmul(&self, sum: Tensor, input: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.cpu.add_matmul(&sum, input, &self.weights, matrix).map(|()| sum)
    }

    fn attend(&mut self, qkv: &Tensor, how: Attending<'_>, plan: &AttentionPlan) -> Result<Tensor> {
        self.cpu.attention(qkv, &mut self.cache, how, plan)
    }
}

/// `rows` of `parts` laid end to end.
fn read_stacked<'a, T>(
    parts: &[StoredTensor<'a>],
    rows: Range<usize>,
    read: impl Fn(&StoredTensor<'a>, Range<usize>) -> std::result::Result<Vec<T>, aloft_checkpoint::Error>,
) -> Result<Vec<T>> {
    let (mut all, mut before) = (Vec::new(), 0);
    for part in parts {
        let within = |row: usize| row.saturating_sub(before).min(part.rows());
        all.append(&mut read(part, within(rows.start)..within(rows.end)).map_err(Error::wrap)?);
        before += part.rows();
    }
    Ok(all)
}
