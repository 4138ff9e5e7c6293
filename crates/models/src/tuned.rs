//! The backend on our own CPU kernels.

use std::sync::Arc;

use aloft_checkpoint::{self as described, Allotment, Architecture, Linear, Rope, Tensors};
use aloft_kernels::{AttentionPlan, Cpu, KvCache, Matrix, Weights};
use aloft_types::arithmetic::{Clamp, Encoding};
use aloft_types::model::Chunk;
use candle_core::{Device, Result, Tensor, bail};

use crate::backend::{Attention, Backend, Loader, Norm};
use crate::experts::HostRouted;
use crate::heads::{Rotations, caches_of};
use crate::stored::with_source;

pub struct Tuned {
    cpu: Arc<Cpu>,
    weights: Weights,
    ropes: Vec<Rope>,
    caches: Vec<KvCache>,
}

impl Tuned {
    pub fn new(cpu: Arc<Cpu>, architecture: &Architecture, memory: &Allotment) -> Result<Self> {
        let reserve = |(heads, layers)| KvCache::reserve(memory.footprint.kv_bits, layers, heads, memory.kv_pages);
        let caches = caches_of(architecture).into_iter().map(reserve).collect::<Result<Vec<_>>>()?;
        let bytes: usize = caches.iter().map(KvCache::bytes).sum();
        if bytes as u64 != memory.kv_bytes() {
            bail!("the KV cache takes {bytes} bytes, but {} were counted for it", memory.kv_bytes());
        }
        let weights = Weights::reserve(memory.footprint.weights as usize)?;
        Ok(Self { cpu, weights, ropes: architecture.ropes(memory.context), caches })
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
        self.caches.iter_mut().try_for_each(|cache| cache.resize(kv_pages))
    }

    fn prepare(&self, chunks: &[Chunk<'_>]) -> Result<Self::Step> {
        // A plan depends only on the pages, which all the caches have alike.
        Ok((AttentionPlan::new(&self.caches[0], chunks)?, Rotations::new(&self.ropes, chunks)))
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

    fn soft_cap(&self, input: &Tensor, cap: f32) -> Result<Tensor> {
        self.cpu.soft_cap(input, cap)
    }

    fn clamped_gate(&self, input: &Tensor, clamp: Clamp) -> Result<Tensor> {
        self.cpu.clamped_gate(input, clamp)
    }

    fn add_experts(&self, sum: Tensor, routed: &Tensor, input: &Tensor, experts: &Self::Experts) -> Result<Tensor> {
        experts.add_to(self, sum, routed, input)
    }

    fn attend(&mut self, qkv: &Tensor, how: &Attention<Self>, (plan, rotations): &Self::Step) -> Result<Tensor> {
        let qkv = how.norm_heads(self, qkv)?;
        self.cpu.attention(&qkv, &mut self.caches[how.cache], how.attending(rotations), plan)
    }
}
