//! The launches of `rope.cu`, `attention.cu` and `prefill.cu`.

use aloft_types::arithmetic::Reach;
use candle_core::{DType, Result, Tensor, bail};

use super::launch::{Geometry, words};
use super::plan::{LONG_TILE_PAIRS, SHORT_TILE_PAIRS, Section, Shape};
use super::{Cache, Gpu, PANEL_ROW_BYTES, Plan, RmsNorm, Variant, WARP};
use crate::Heads;

const ROPE_WARPS: usize = 4;

/// The kernels for heads of up to `dim`.
struct Kernels {
    dim: usize,
    simple: &'static str,
    split: &'static str,
    /// Each with its stages of shared memory.
    tiled: &'static [(Variant, &'static str, usize)],
}

const KERNELS: [Kernels; 3] = [
    Kernels {
        dim: 64,
        simple: "attend_64",
        split: "attend_split_64",
        tiled: &[(Variant::PrefillWgmma, "prefill_wgmma_64", 4), (Variant::PrefillMma, "prefill_mma_64", 3)],
    },
    Kernels {
        dim: 128,
        simple: "attend_128",
        split: "attend_split_128",
        tiled: &[(Variant::PrefillWgmma, "prefill_wgmma_128", 4), (Variant::PrefillMma, "prefill_mma_128", 3)],
    },
    Kernels {
        dim: 256,
        simple: "attend_256",
        split: "attend_split_256",
        tiled: &[(Variant::PrefillMma, "prefill_mma_256", 2)],
    },
];

/// Of one layer's queries and keys.
pub struct Rotation {
    /// Radians a position, for each pair of dimensions that turns.
    pub frequencies: Tensor,
    pub magnitude: f32,
}

impl Cache {
    /// Whether [`Gpu::attend`] takes heads of this size.
    pub fn has_kernel(&self) -> bool {
        self.kernels().is_some()
    }

    fn kernels(&self) -> Option<&'static Kernels> {
        KERNELS.iter().find(|kernels| self.heads.dim <= kernels.dim && self.heads.dim.is_multiple_of(8))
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
        let (Heads { query, kv, dim }, rows) = (cache.heads, plan.rows());
        let pairs = rotation.map_or(0, |rotation| rotation.frequencies.elem_count()).min(dim / 2);
        self.expect(qkv, DType::F32, &[rows, (query + 2 * kv) * dim])?;
        rotation.iter().try_for_each(|rotation| self.expect(&rotation.frequencies, DType::F32, &[pairs]))?;
        norms.iter().flatten().try_for_each(|norm| self.expect(norm.weight, DType::F32, &[dim]))?;

        let queries = self.empty(rows, query * dim, self.half())?;
        let geometry = Geometry::new([rows, (query + 2 * kv).div_ceil(ROPE_WARPS), 1], ROPE_WARPS * WARP);
        let [query_norm, key_norm] = [0, 1].map(|which| norms.map(|norms| norms[which].weight));
        let (caches, frequencies) =
            (plan.cache_addresses(cache, layer)?, rotation.map(|rotation| &rotation.frequencies));
        let tensors = [Some(caches), Some(qkv), Some(&plan.words), frequencies, query_norm, key_norm];
        let magnitude = rotation.map_or(1.0, |rotation| rotation.magnitude);
        let words = words![layer, query, kv, dim, pairs, magnitude, norms.map_or(0.0, |[norm, _]| norm.epsilon)];
        self.launch("rotate_and_store", geometry, &queries, &tensors, &words)?;
        Ok(queries)
    }

    /// `scale` must be positive.
    pub fn attend(
        &self,
        queries: &Tensor,
        reach: Reach,
        scale: f32,
        (cache, layer): (&Cache, usize),
        plan: &Plan,
    ) -> Result<Tensor> {
        let Heads { query, kv, dim } = cache.heads;
        let Shape { rows, short_tiles, long_tiles, splits, short_pairs, .. } = plan.shape;
        let Some(kernels) = cache.kernels() else { bail!("no kernel takes heads of {dim}") };
        self.expect(queries, self.half(), &[rows, query * dim])?;
        let reach = match reach {
            Reach::Causal => usize::MAX,
            Reach::Window(size) => size.max(1),
            Reach::Everywhere => 0,
            Reach::Around(_) => bail!("no kernel has a window on both sides"),
        };

        let (output, caches) = (self.empty(rows, query * dim, self.half())?, plan.cache_addresses(cache, layer)?);
        let is_split = self.uses(Variant::DecodeSplit) && short_tiles.count > 0;
        let partials =
            is_split.then(|| self.empty(splits.count * kv * short_pairs, dim + 4, DType::F32)).transpose()?;
        let launch = |kernel, tiles: Section, geometry| {
            let tensors = [Some(queries), Some(caches), Some(&plan.words), partials.as_ref()];
            let words = words![layer, tiles.start, splits.start, short_pairs, query, kv, dim, reach, scale];
            self.launch(kernel, geometry, &output, &tensors, &words)
        };
        let blocks = |each: Section, warps: usize| Geometry::new([each.count * kv, 1, 1], warps * WARP);

        let (kernel, shared_bytes) = self.prefill_kernel(kernels);
        launch(
            kernel,
            long_tiles,
            Geometry { shared_bytes, ..blocks(long_tiles, LONG_TILE_PAIRS / SHORT_TILE_PAIRS) },
        )?;
        if is_split {
            launch(kernels.split, short_tiles, blocks(splits, 1))?;
            // A large batch has few splits for each tile, and enough blocks to fill the GPU.
            let warps = if short_tiles.count * kv > self.features.multiprocessors { 4 } else { 16 };
            launch("combine_splits", short_tiles, blocks(short_tiles, warps))?;
        } else {
            launch(kernels.simple, short_tiles, blocks(short_tiles, 1))?;
        }
        Ok(output)
    }

    /// With the shared memory that it needs.
    fn prefill_kernel(&self, kernels: &Kernels) -> (&'static str, usize) {
        let stage_bytes = 2 * kernels.dim * PANEL_ROW_BYTES;
        let usable = kernels.tiled.iter().filter(|(variant, ..)| self.uses(*variant));
        let mut sized = usable.map(|&(_, name, stages)| (name, stages * stage_bytes));
        sized.find(|&(_, bytes)| bytes <= self.features.shared_bytes).unwrap_or((kernels.simple, 0))
    }
}
