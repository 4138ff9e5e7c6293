//! How a layer attends, and what comes before that for the backends that do it in separate passes.

use aloft_checkpoint::{self as described, Architecture, KvHeads, Paging, Rope};
use aloft_kernels::Heads;
use aloft_types::arithmetic::{Attending, FARTHEST_BIAS, Scoring};
use aloft_types::model::{Chunk, KvLayout};
use candle_core::{Result, Tensor};

use crate::backend::{Attention, Backend, Loader};

/// Each thing that a page of a model's KV cache may hold: such heads, for so many layers.
pub fn page_contents(architecture: &Architecture) -> Vec<(Heads, usize)> {
    let heads = |KvHeads { count, dim }| Heads { query: architecture.query_heads, kv: count, dim };
    Paging::of(architecture).contents().map(|(kv_heads, layers)| (heads(kv_heads), layers)).collect()
}

/// What `plan` makes of a step for each table, as if the model had only that one.
pub fn for_each_table<T>(
    layout: &KvLayout,
    chunks: &[Chunk<'_>],
    plan: impl Fn(&[Chunk<'_>]) -> Result<T>,
) -> Result<Vec<T>> {
    let of_table = |table: usize| {
        let pages = Vec::from_iter(chunks.iter().map(|chunk| chunk.table(layout, table)));
        plan(&Vec::from_iter(chunks.iter().zip(&pages).map(|(chunk, pages)| Chunk { pages, ..*chunk })))
    };
    (0..layout.tables()).map(of_table).collect()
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
    pub fn load(loader: &Loader<'_, B>, attention: &described::Attention) -> Result<Self> {
        let (architecture, KvHeads { count, dim }) = (&loader.checkpoint.architecture, attention.kv_heads);
        let described::Scoring { scale, growth, cap, sinks, bucket_biases } = &attention.scoring;
        Ok(Self {
            place: loader.paging.place(attention),
            stores: attention.stores,
            heads: Heads { query: architecture.query_heads, kv: count, dim },
            reach: attention.reach,
            scoring: Scoring {
                scale: *scale,
                growth: *growth,
                cap: *cap,
                sinks: loader.values(sinks.as_ref())?,
                offset_biases: offset_biases(&loader.values(bucket_biases.as_ref())?, architecture.query_heads),
            },
            has_gpu_kernel: attention.has_gpu_kernel(loader.context),
            rope: attention.rope,
            head_norms: match &attention.norms {
                [Some(queries), Some(keys), _] if attention.has_head_norms() => {
                    Some(loader.norm_pair([queries, keys])?)
                }
                _ => None,
            },
        })
    }

    pub fn norm_heads(&self, backend: &B, qkv: &Tensor) -> Result<Tensor> {
        let Some([query_norm, key_norm]) = &self.head_norms else { return Ok(qkv.clone()) };
        let [queries, keys, values] = split(qkv, self.heads)?;
        Tensor::cat(&[backend.norm(&queries, query_norm)?, backend.norm(&keys, key_norm)?, values], 1)?.flatten_from(1)
    }

    pub fn attending<'a>(&'a self, rotations: &'a Rotations) -> Attending<'a> {
        let rotations = self.rope.map_or(&[][..], |rope| &rotations.0[rope]);
        Attending { layer: self.place.layer, stores: self.stores, reach: self.reach, scoring: &self.scoring, rotations }
    }
}

/// `buckets` has a row for each of T5's buckets: half for keys up to the query's own, and half for those after it. In each
/// half, near distances have a bucket each, and far ones share by their logarithm.
fn offset_biases(buckets: &[f32], heads: usize) -> Vec<[f32; 2 * FARTHEST_BIAS + 1]> {
    let half = buckets.len() / heads / 2;
    let near = half / 2;
    let bucket = |offset: usize| {
        let distance = offset.abs_diff(FARTHEST_BIAS);
        let share = (distance as f64 / near as f64).log2() / (FARTHEST_BIAS as f64 / near as f64).log2();
        let within = if distance < near { distance } else { (near + (share * near as f64) as usize).min(half - 1) };
        within + if offset > FARTHEST_BIAS { half } else { 0 }
    };
    let of_head = |head: usize| std::array::from_fn(|offset| buckets[bucket(offset) * heads + head]);
    (0..if buckets.is_empty() { 0 } else { heads }).map(of_head).collect()
}
