//! Matrix products: cuBLAS for 16-bit weights, and the launches of `product.cu` for packed ones.

mod low_rank;

use aloft_types::arithmetic::BLOCK;
use candle_core::{DType, Result, Tensor, bail};

use super::launch::{Geometry, words};
use super::matrix::Packing;
use super::{Gpu, Matrix, PANEL_DEPTH, PANEL_ROW_BYTES, Variant, WARP};

/// With no tiled kernel, streaming the weights once for each 16 tokens is quicker than unpacking them up to this.
const MOST_STREAMED_TOKENS: usize = 64;
/// Past this, what cuBLAS gains on the tiled kernels is expected to pay for unpacking the weights.
const MOST_TILED_TOKENS: usize = 1_024;
/// Weights that are unpacked at once.
const UNPACKED: usize = 64 << 20;
const MAX_SPLITS: usize = 8;
/// Each tiled kernel: for tiles of 64 and of 128 tokens, with its warps and its stages of shared memory.
const TILED: [(Variant, [&str; 2], usize, usize); 2] = [
    (Variant::ProductWgmma, ["product_wgmma_64", "product_wgmma_128"], 8, 4),
    (Variant::ProductMma, ["product_mma_64", "product_mma_128"], 4, 3),
];

/// A kernel of `product.cu`, as it is launched for one matrix.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    name: &'static str,
    pub tile_tokens: usize,
    /// Of 32 rows, in each block.
    strips: usize,
    warps: usize,
    shared_bytes: usize,
}

/// Which tokens go through which of a [`Matrix`]'s matrices. `experts.cu` works it out.
pub(super) struct Groups {
    pub tiles: Tensor,
    pub order: Tensor,
}

impl Gpu {
    /// `input × matrixᵀ`.
    pub fn multiply(&self, input: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        let tokens = input.dim(0)?;
        self.expect(input, self.half(), &[tokens, matrix.inputs])?;
        let Some(packing) = matrix.packing else {
            let output = self.empty(tokens, matrix.rows, DType::F32)?;
            self.note_used([input, &matrix.values]);
            return self.driver.multiply(&output, input, &matrix.values).map(|()| output);
        };
        let streamed = self.streamed_kernel(matrix, tokens);
        let tiled = self.tiled_kernel(matrix, tokens);
        match (streamed, tiled) {
            (Some(kernel), _) if tokens <= kernel.tile_tokens => self.multiply_with(kernel, input, matrix, 1),
            (_, Some(kernel)) if tokens <= MOST_TILED_TOKENS => {
                self.multiply_with(kernel, input, matrix, self.splits(kernel, matrix, tokens))
            }
            (Some(kernel), _) if tokens <= MOST_STREAMED_TOKENS => self.multiply_with(kernel, input, matrix, 1),
            _ => self.multiply_unpacked(input, matrix, packing),
        }
    }

    /// A row for each of the groups' tokens. `kernel` must have the tiles that they were made for.
    pub(super) fn multiply_groups(
        &self,
        kernel: Kernel,
        input: &Tensor,
        matrix: &Matrix,
        Groups { tiles, order }: &Groups,
    ) -> Result<Tensor> {
        let (tokens, input_rows) = (order.elem_count(), input.dim(0)?);
        self.expect(input, self.half(), &[input_rows, matrix.inputs])?;
        let Some(Packing(packing)) = matrix.packing.filter(|_| tokens.is_multiple_of(input_rows)) else {
            bail!("a grouped product takes packed weights, and the same number of tokens for each input");
        };
        let output = self.empty(tokens, matrix.rows, DType::F32)?;
        let tensors = [&matrix.values, input, tiles, order].map(Some);
        let words = words![packing, matrix.rows, matrix.inputs, tokens, tokens / input_rows, 1u32];
        self.launch(kernel.name, kernel.geometry(matrix, tiles.dim(0)?, 1), &output, &tensors, &words)?;
        Ok(output)
    }

    /// For tiles of about this many tokens. `None` if it does not take the matrix's shape.
    pub(super) fn streamed_kernel(&self, matrix: &Matrix, tokens: usize) -> Option<Kernel> {
        let (name, tile_tokens) = if tokens <= 8 { ("product_streamed_8", 8) } else { ("product_streamed_16", 16) };
        // A multiprocessor has registers for 16 warps. As two blocks, one loads while the other starts or ends.
        let has_blocks_to_spare = matrix.count > 1 || matrix.rows.div_ceil(BLOCK) > self.features.multiprocessors;
        let warps = if has_blocks_to_spare { 8 } else { 16 };
        let shared_bytes = warps * tile_tokens * BLOCK * size_of::<f32>();
        matrix.inputs.is_multiple_of(2).then_some(Kernel { name, tile_tokens, strips: 1, warps, shared_bytes })
    }

    /// Likewise. `None` too if no such kernel is in use.
    pub(super) fn tiled_kernel(&self, matrix: &Matrix, tokens: usize) -> Option<Kernel> {
        let packing = matrix.packing.filter(|_| matrix.inputs.is_multiple_of(8) && matrix.rows.is_multiple_of(4))?;
        let (size, tile_tokens) = if tokens <= 64 { (0, 64) } else { (1, 128) };
        TILED.into_iter().find_map(|(variant, names, warps, stages)| {
            let stage_bytes = tile_tokens * PANEL_ROW_BYTES + warps * 2 * packing.block_bytes();
            let shared_bytes = stages * stage_bytes.next_multiple_of(1_024);
            let is_usable = self.uses(variant) && shared_bytes <= self.features.shared_bytes;
            is_usable.then_some(Kernel { name: names[size], tile_tokens, strips: warps, warps, shared_bytes })
        })
    }

    /// How many parts to cut the inputs into, so that a product with few tiles still fills the GPU.
    fn splits(&self, kernel: Kernel, matrix: &Matrix, tokens: usize) -> usize {
        // Estimates, in the time of one stage: a block's start and end, the launch that adds the parts, and that
        // launch's reading of a full tile from each multiprocessor.
        const BLOCK_COST: f64 = 6.0;
        const SUM_COST: f64 = 3.0;
        const SUM_COST_PER_WAVE: f64 = 7.0;
        let [tiles, row_blocks, _] = kernel.geometry(matrix, tokens.div_ceil(kernel.tile_tokens), 1).grid;
        let stages = matrix.inputs.div_ceil(PANEL_DEPTH);
        let fullness = tokens as f64 / (tiles * kernel.tile_tokens) as f64;
        let cost = |splits: usize| {
            let waves = (tiles * row_blocks * splits) as f64 / self.features.multiprocessors as f64;
            let summing = if splits > 1 { SUM_COST + SUM_COST_PER_WAVE * waves * fullness } else { 0.0 };
            waves.ceil() * (stages.div_ceil(splits) as f64 + BLOCK_COST) + summing
        };
        (1..=MAX_SPLITS.min(stages)).min_by(|&a, &b| cost(a).total_cmp(&cost(b))).unwrap_or(1)
    }

    fn multiply_with(&self, kernel: Kernel, input: &Tensor, matrix: &Matrix, splits: usize) -> Result<Tensor> {
        const THREADS: usize = 256;
        let (tokens, packing) = (input.dim(0)?, matrix.packing.map_or(0, |packing| packing.0));
        let partials = self.empty(splits * tokens, matrix.rows, DType::F32)?;
        let geometry = kernel.geometry(matrix, tokens.div_ceil(kernel.tile_tokens), splits);
        let words = words![packing, matrix.rows, matrix.inputs, tokens, 1u32, splits];
        self.launch(kernel.name, geometry, &partials, &[Some(&matrix.values), Some(input), None, None], &words)?;
        if splits == 1 {
            return Ok(partials);
        }
        let output = self.empty(tokens, matrix.rows, DType::F32)?;
        let geometry = Geometry::new([output.elem_count().div_ceil(4 * THREADS), 1, 1], THREADS);
        self.launch("sum_splits", geometry, &output, &[Some(&partials)], &words![output.elem_count(), splits])?;
        Ok(output)
    }

    fn multiply_unpacked(&self, input: &Tensor, matrix: &Matrix, Packing(packing): Packing) -> Result<Tensor> {
        // Eight threads take each block.
        const THREADS: usize = 256;
        let &Matrix { ref values, rows, inputs, .. } = matrix;
        let output = self.empty(input.dim(0)?, rows, DType::F32)?;
        self.note_used([input]);
        let at_once = (UNPACKED / inputs).max(1).next_multiple_of(BLOCK);
        for first in (0..rows).step_by(at_once) {
            let count = at_once.min(rows - first);
            let grid = [count.div_ceil(BLOCK), inputs.div_ceil(BLOCK).div_ceil(THREADS / 8), 1];
            let unpacked = self.empty(count, inputs, self.half())?;
            let words = words![packing, first / BLOCK, count, inputs];
            self.launch("unpack", Geometry::new(grid, THREADS), &unpacked, &[Some(values)], &words)?;
            self.driver.multiply(&output.narrow(1, first, count)?, input, &unpacked)?;
        }
        Ok(output)
    }
}

impl Kernel {
    fn geometry(&self, matrix: &Matrix, tiles: usize, splits: usize) -> Geometry {
        let grid = [tiles, matrix.rows.div_ceil(BLOCK * self.strips), splits];
        Geometry { grid, threads: self.warps * WARP, shared_bytes: self.shared_bytes }
    }
}
