//! What comes before attention, for the backends that do it in separate passes.

use aloft_checkpoint::{Architecture, Rope};
use aloft_kernels::Heads;
use aloft_types::arithmetic::Attending;
use aloft_types::model::Chunk;
use candle_core::{Result, Tensor};

use crate::backend::{Attention, Backend};

pub fn heads_of(architecture: &Architecture) -> Heads {
    Heads { query: architecture.query_heads, kv: architecture.kv_heads, dim: architecture.head_dim }
}

/// The queries, the keys and the values, each as `[row, head, dimension]`.
pub fn split(qkv: &Tensor, Heads { query, kv, dim }: Heads) -> Result<[Tensor; 3]> {
    let heads = qkv.reshape((qkv.dim(0)?, (), dim))?;
    let take = |first: usize, count: usize| heads.narrow(1, first, count)?.contiguous();
    Ok([take(0, query)?, take(query, kv)?, take(query + kv, kv)?])
}

/// For each of a model's ropes, as [`Attending`] has them.
pub struct Rotations(Vec<Vec<f32>>);

impl Rotations {
    pub fn new(ropes: &[Rope], chunks: &[Chunk<'_>]) -> Self {
        let of = |rope: &Rope| chunks.iter().flat_map(Chunk::positions).flat_map(|at| rope.rotation(at)).collect();
        Self(ropes.iter().map(of).collect())
    }
}

impl<B: Backend> Attention<B> {
    pub fn norm_heads(&self, backend: &B, qkv: &Tensor, heads: Heads) -> Result<Tensor> {
        let Some([query_norm, key_norm]) = &self.head_norms else { return Ok(qkv.clone()) };
        let [queries, keys, values] = split(qkv, heads)?;
        Tensor::cat(&[backend.norm(&queries, query_norm)?, backend.norm(&keys, key_norm)?, values], 1)?.flatten_from(1)
    }

    pub fn attending<'a>(&self, rotations: &'a Rotations) -> Attending<'a> {
        let rotations = self.rope.map_or(&[][..], |rope| &rotations.0[rope]);
        Attending { layer: self.layer, reach: self.reach, scale: self.scale, rotations }
    }
}
