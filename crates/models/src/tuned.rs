//! The backend on our own CPU kernels.

use std::sync::Arc;

use aloft_checkpoint::{self as described, Allotment, Architecture, Linear, Rope, Tensors};
use aloft_kernels::{AttentionPlan, Cpu, Heads, KvCache, Matrix, Weights};
use aloft_types::arithmetic::Encoding;
use aloft_types::model::Chunk;
use candle_core::{Device, Result, Tensor, bail};

use crate::backend::{Attention, Backend, Loader, Norm};
use crate::experts::HostRouted;
use crate::heads::{Rotations, heads_of};
use crate::stored::with_source;

pub struct Tuned {
    cpu: Arc<Cpu>,
    weights: Weights,
    heads: Heads,
    ropes: Vec<Rope>,
    cache: KvCache,
}

impl Tuned {
    pub fn new(cpu: Arc<Cpu>, architecture: &Architecture, memory: &Allotment) -> Result<Self> {
        let heads = heads_of(architecture);
        let cache = KvCache::reserve(memory.footprint.kv_bits, architecture.kv_layers(), heads, memory.kv_pages)?;
        if cache.bytes() as u64 != memory.kv_bytes() {
            bail!("the KV cache takes {} bytes, but {} were counted for it", cache.bytes(), memory.kv_bytes());
        }
        let weights = Weights::reserve(memory.footprint.weights as usize)?;
        Ok(Self { cpu, weights, heads, ropes: architecture.ropes(memory.context), cache })
    }
}

impl Backend for Tuned {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Experts = HostRouted<Self>;
    type Step = (AttentionPlan, Rotations);

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn load(&mut self, linear: &Linear, encoding: Encoding, tensors: &Tensors) -> Result<Matrix> {
        with_source(linear, encoding, tensors, |source| self.weights.pack(&self.cpu, source))
    }

    fn load_experts(loader: &mut Loader<'_, Self>, experts: &described::Experts) -> Result<Self::Experts> {
        HostRouted::load(loader, experts)
    }

    fn vector(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn resize_cache(&mut self, kv_pages: usize) -> Result<()> {
        self.cache.resize(kv_pages)
    }

    fn prepare(&self, chunks: &[Chunk<'_>]) -> Result<Self::Step> {
        Ok((AttentionPlan::new(&self.cache, chunks)?, Rotations::new(&self.ropes, chunks)))
    }

    fn embed(&self, rows: &[u32], table: &Matrix) -> Result<Tensor> {
        self.weights.rows(table, rows)
    }

    fn norm(&self, input: &Tensor, norm: &Norm<Self>) -> Result<Tensor> {
        self.cpu.norm(input, &norm.weight, norm.bias.as_deref(), norm.epsilon)
    }

    fn matmul(&self, input: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.cpu.matmul(input, &self.weights, matrix)
    }

    fn add_matmul(&self, sum: Tensor, input: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.cpu.add_matmul(&sum, input, &self.weights, matrix).map(|()| sum)
    }

    fn add_experts(&self, sum: Tensor, input: &Tensor, experts: &Self::Experts) -> Result<Tensor> {
        experts.add_to(self, sum, input)
    }

    fn attend(&mut self, qkv: &Tensor, how: &Attention<Self>, (plan, rotations): &Self::Step) -> Result<Tensor> {
        let qkv = how.norm_heads(self, qkv, self.heads)?;
        self.cpu.attention(&qkv, &mut self.cache, how.attending(rotations), plan)
    }
}
