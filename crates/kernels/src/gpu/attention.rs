//! The KV cache, and the launches of `rope.cu` and `attention.cu`.

use aloft_types::arithmetic::Reach;
use aloft_types::model::PAGE_TOKENS;
use candle_core::{DType, Result, Tensor, bail};

use super::launch::{Geometry, words};
use super::plan::{TILE_PAIRS, Tiles};
use super::{Gpu, Plan, RmsNorm, WARP};
use crate::Heads;

const BLOCK_WARPS: usize = 4;
/// Contexts are split until each multiprocessor has this many warps, which hides the wait for memory.
const WARPS_PER_MULTIPROCESSOR: usize = 16;
/// At once. candle counts the numbers of a copy in 32 bits.
const COPIED_PAGES: usize = 1_024;
const MAX_SPLITS: usize = 128;
/// For heads up to each size.
const KERNELS: [(usize, &str, &str); 3] =
    [(64, "prefill_64", "decode_64"), (128, "prefill_128", "decode_128"), (256, "prefill_256", "decode_256")];

pub struct Cache {
    pub(super) heads: Heads,
    pages: usize,
    layers: Vec<Tensor>,
}

/// Of one layer's queries and keys.
pub struct Rotation {
    /// Radians a position, for each pair of dimensions that turns.
    pub frequencies: Tensor,
    pub magnitude: f32,
}

impl Cache {
    pub fn new(gpu: &Gpu, layers: usize, heads: Heads, pages: usize) -> Result<Self> {
        let mut cache = Self { heads, pages, layers: Vec::new() };
        cache.layers =
            (0..layers).map(|_| Tensor::zeros(&cache.dims(), gpu.half, &gpu.device)).collect::<Result<_>>()?;
        Ok(cache)
    }

    pub fn heads(&self) -> Heads {
        self.heads
    }

    pub fn pages(&self) -> usize {
        self.pages
    }

    /// As `[page, KV head, keys or values, number]`. The order of the numbers is in `rope.cu`.
    pub fn layer(&self, index: usize) -> &Tensor {
        &self.layers[index]
    }

    /// A layer at a time, so that it never needs room for two caches. The pages that stay keep their contents.
    pub fn resize(&mut self, pages: usize) -> Result<()> {
        let kept = std::mem::replace(&mut self.pages, pages).min(pages);
        let dims = self.dims();
        for layer in &mut self.layers {
            let resized = Tensor::zeros(&dims, layer.dtype(), layer.device())?;
            for first in (0..kept).step_by(COPIED_PAGES) {
                resized.slice_set(&layer.narrow(0, first, COPIED_PAGES.min(kept - first))?, 0, first)?;
            }
            *layer = resized;
        }
        Ok(())
    }

    /// Whether [`Gpu::attend`] takes heads of this size.
    pub fn has_kernel(&self) -> bool {
        self.kernels().is_some()
    }

    pub(super) fn dims(&self) -> [usize; 4] {
        [self.pages, self.heads.kv, 2, PAGE_TOKENS * self.heads.dim]
    }

    fn kernels(&self) -> Option<(usize, &'static str, &'static str)> {
        KERNELS.into_iter().find(|&(most, ..)| self.heads.dim <= most && self.heads.dim.is_multiple_of(8))
    }
}

impl Gpu {
    /// Norms and rotates each head of the queries and the keys, stores the keys and the values, and returns the queries.
    pub fn rotate_and_store(
        &self,
        qkv: &Tensor,
        norms: Option<[RmsNorm<'_>; 2]>,
        rotation: Option<&Rotation>,
        (cache, layer): (&Cache, usize),
        plan: &Plan,
    ) -> Result<Tensor> {
        let (Heads { query, kv, dim }, layer) = (cache.heads, cache.layer(layer));
        let pairs = rotation.map_or(0, |rotation| rotation.frequencies.elem_count()).min(dim / 2);
        self.expect(layer, self.half, &plan.cache_dims)?;
        self.expect(qkv, DType::F32, &[plan.rows, (query + 2 * kv) * dim])?;
        rotation.iter().try_for_each(|rotation| self.expect(&rotation.frequencies, DType::F32, &[pairs]))?;
        norms.iter().flatten().try_for_each(|norm| self.expect(norm.weight, DType::F32, &[dim]))?;

        let queries = self.empty(plan.rows, query * dim, self.half)?;
        let geometry = Geometry::new([plan.rows, (query + 2 * kv).div_ceil(BLOCK_WARPS), 1], BLOCK_WARPS * WARP);
        let [query_norm, key_norm] = [0, 1].map(|which| norms.map(|norms| norms[which].weight));
        let frequencies = rotation.map(|rotation| &rotation.frequencies);
        let tensors = [Some(layer), Some(qkv), Some(&plan.words), frequencies, query_norm, key_norm];
        let (magnitude, epsilon) =
            (rotation.map_or(1.0, |rotation| rotation.magnitude), norms.map_or(0.0, |[norm, _]| norm.epsilon));
        self.launch(
            "rotate_and_store",
            geometry,
            &queries,
            &tensors,
            &words![query, kv, dim, pairs, magnitude, epsilon],
        )?;
        Ok(queries)
    }

    pub fn attend(
        &self,
        queries: &Tensor,
        reach: Reach,
        scale: f32,
        (cache, layer): (&Cache, usize),
        plan: &Plan,
    ) -> Result<Tensor> {
        let (Heads { query, kv, dim }, layer) = (cache.heads, cache.layer(layer));
        let Some((_, prefill, decode)) = cache.kernels() else { bail!("no kernel takes heads of {dim}") };
        self.expect(layer, self.half, &plan.cache_dims)?;
        self.expect(queries, self.half, &[plan.rows, query * dim])?;
        let reach = match reach {
            Reach::Causal => usize::MAX,
            Reach::Window(size) => size.max(1),
            Reach::Everywhere => 0,
        };

        let (lone, prompts, pairs) = (plan.lone_tiles, plan.prompt_tiles, (query / kv).min(TILE_PAIRS));
        // It must not depend on the contexts, since a graph is replayed as they grow.
        let splits = (self.multiprocessors * WARPS_PER_MULTIPROCESSOR).div_ceil(lone.count.max(1) * kv);
        let splits = splits.min(MAX_SPLITS).next_multiple_of(BLOCK_WARPS);
        let partials = (lone.count > 0).then(|| self.empty(lone.count * kv * pairs * splits, dim + 2, DType::F32));
        let (output, partials) = (self.empty(plan.rows, query * dim, self.half)?, partials.transpose()?);
        let launch = |kernel, tiles: Tiles, grid, threads| {
            let tensors = [Some(queries), Some(layer), Some(&plan.words), partials.as_ref()];
            let words = words![tiles.start, tiles.count, query, kv, dim, reach, splits, scale];
            self.launch(kernel, Geometry::new(grid, threads), &output, &tensors, &words)
        };
        launch(prefill, prompts, [prompts.count.div_ceil(BLOCK_WARPS), kv, 1], BLOCK_WARPS * WARP)?;
        launch(decode, lone, [lone.count, kv, splits / BLOCK_WARPS], BLOCK_WARPS * WARP)?;
        launch("combine_splits", lone, [lone.count, kv, pairs], dim.next_multiple_of(WARP))?;
        Ok(output)
    }
}
