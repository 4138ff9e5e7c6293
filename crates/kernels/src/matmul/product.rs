//! The loops of a product: threads share out strips, and each strip meets a tile of rows at a time.

use std::ops::Range;

use super::Matrix;
use super::activation::activate;
use super::format::{Format, PANELS, block_of};
use crate::elementwise::padded;
use crate::memory::Divided;
use crate::pool::Pool;
use crate::rows_per_task;
use crate::simd::{CACHE_LINE, Kernel, LANES, Simd, prefetch, with_const_rows};

/// Where there are too few strips for the threads, they share out rows too, in groups of at least this many.
const LEAST_GROUP_ROWS: usize = 4;
/// More tasks even out the threads; fewer keep each one's reads sequential.
const TASKS_PER_THREAD: usize = 4;
/// The bytes that a tile fetches ahead when it has a strip to itself. A whole strip would leave each task's first one cold.
const LONE_TILE_LEAD: usize = 8_192;

/// Adds the product of `input`'s rows with `matrix` to `output`.
pub struct Product<'a, F: Format> {
    pub pool: &'a Pool,
    pub matrix: &'a Matrix,
    pub blocks: &'a [F::Block],
    pub input: &'a [f32],
    /// Added before the activation. It may be empty.
    pub addend: &'a [f32],
    pub output: &'a mut [f32],
}

impl<F: Format> Kernel for Product<'_, F> {
    fn run<S: Simd>(self, simd: S) {
        let Self { pool, matrix, blocks, input, addend, output } = self;
        let rows = input.len() / matrix.inputs;
        let (mut prepared, task_rows) = (pool.zeroed(rows * matrix.strip_blocks()), rows_per_task(matrix.inputs));
        pool.for_each_chunk(&mut prepared, task_rows * matrix.strip_blocks(), |task, prepared| {
            let input = &input[task * task_rows * matrix.inputs..];
            simd.run(Prepare::<F, S> { simd, matrix, input, prepared });
        });

        let (output, wanted) = (&Divided::new(output), pool.threads() * TASKS_PER_THREAD);
        let parts = matrix.strips().min(wanted);
        let groups = (wanted / parts).min(rows / LEAST_GROUP_ROWS).max(1);
        pool.for_each(parts * groups, |task| {
            let (strips, rows) =
                (dwindling_share(matrix.strips(), parts, task / groups), share(rows, groups, task % groups));
            simd.run(Multiply::<F, S> { simd, matrix, blocks, strips, rows, inputs: &prepared, addend, output });
        });
    }
}

/// Part `index` of `total` things cut into `parts` nearly equal runs.
#[inline(always)]
fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}

/// Like [`share`], but each run is shorter than the last, so that the threads finish together.
fn dwindling_share(total: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| total - (total - parts) * (parts - index).pow(2) / parts.pow(2) - (parts - index);
    start(index)..start(index + 1)
}

struct Prepare<'a, F: Format, S: Simd> {
    simd: S,
    matrix: &'a Matrix,
    input: &'a [f32],
    prepared: &'a mut [F::Input<S>],
}

impl<F: Format, S: Simd> Kernel for Prepare<'_, F, S> {
    #[inline(always)]
    fn run<Same: Simd>(self, _: Same) {
        let rows = self.input.chunks_exact(self.matrix.inputs);
        for (row, prepared) in rows.zip(self.prepared.chunks_exact_mut(self.matrix.strip_blocks())) {
            for (index, prepared) in prepared.iter_mut().enumerate() {
                *prepared = F::prepare(self.simd, &block_of(row, index));
            }
        }
    }
}

struct Multiply<'a, F: Format, S: Simd> {
    simd: S,
    matrix: &'a Matrix,
    blocks: &'a [F::Block],
    /// No other task has any of these strips with any of these rows.
    strips: Range<usize>,
    rows: Range<usize>,
    inputs: &'a [F::Input<S>],
    addend: &'a [f32],
    output: &'a Divided<'a, f32>,
}

impl<F: Format, S: Simd> Kernel for Multiply<'_, F, S> {
    #[inline(always)]
    fn run<Same: Simd>(self, _: Same) {
        let tiles = self.rows.len().div_ceil(F::tile_rows::<S>());
        let length = self.matrix.strip_blocks();
        for strip in self.strips.clone() {
            let blocks = &self.blocks[strip * length..][..length];
            // The tiles take turns to fetch the next strip, so memory is busy for as long as they are.
            let lead = if tiles == 1 { LONE_TILE_LEAD.min(size_of_val(blocks)) } else { size_of_val(blocks) };
            let mut ahead = Ahead {
                next: blocks.as_ptr().cast::<u8>().wrapping_add(lead),
                lines_per_block: (size_of::<F::Block>() / CACHE_LINE).div_ceil(tiles.max(1)),
            };
            for tile in 0..tiles {
                let rows = share(self.rows.len(), tiles, tile);
                with_const_rows!(rows.len(), ROWS => self.tile::<ROWS>(strip, blocks, self.rows.start + rows.start, &mut ahead));
            }
        }
    }
}

struct Ahead {
    next: *const u8,
    lines_per_block: usize,
}

impl<F: Format, S: Simd> Multiply<'_, F, S> {
    #[inline(always)]
    fn tile<const ROWS: usize>(&self, strip: usize, blocks: &[F::Block], first_row: usize, ahead: &mut Ahead) {
        let (simd, mut rows) = (self.simd, [&self.inputs[..blocks.len()]; ROWS]);
        for row in 0..ROWS {
            rows[row] = &self.inputs[(first_row + row) * blocks.len()..][..blocks.len()];
        }
        let bias = self.matrix.bias.get(strip).unwrap_or(&[[0.0; LANES]; PANELS]);
        let mut sums = [[simd.load(&bias[0]), simd.load(&bias[1])]; ROWS];
        for index in 0..blocks.len() {
            for _ in 0..ahead.lines_per_block {
                prefetch(ahead.next);
                ahead.next = ahead.next.wrapping_add(CACHE_LINE);
            }
            let mut inputs = [&rows[0][index]; ROWS];
            for row in 0..ROWS {
                inputs[row] = &rows[row][index];
            }
            F::accumulate(simd, &blocks[index], inputs, &mut sums);
        }

        let column = strip * self.matrix.strip_outputs();
        for row in 0..ROWS {
            let [mut first, mut second] = sums[row];
            if !self.addend.is_empty() {
                let addend = &self.addend[(first_row + row) * self.matrix.source_rows()..];
                first = simd.add(first, simd.load(&padded(&addend[self.matrix.panel_rows(strip, 0)])));
                second = simd.add(second, simd.load(&padded(&addend[self.matrix.panel_rows(strip, 1)])));
            }
            if let Some(activation) = self.matrix.activation {
                first = activate(simd, activation, first);
                second = if self.matrix.gated { second } else { activate(simd, activation, second) };
            }
            if self.matrix.gated {
                self.add(first_row + row, column, simd.mul(first, second));
            } else {
                self.add(first_row + row, column, first);
                self.add(first_row + row, column + LANES, second);
            }
        }
    }

    #[inline(always)]
    fn add(&self, row: usize, column: usize, values: S::Floats) {
        let (simd, outputs) = (self.simd, self.matrix.outputs);
        if column >= outputs {
            return;
        }
        // SAFETY: these columns belong to one strip, and only this task has that strip for this row.
        let target = unsafe { self.output.part(row * outputs + column, LANES.min(outputs - column)) };
        if let Some(whole) = target.first_chunk_mut() {
            *whole = simd.to_lanes(simd.add(simd.load(whole), values));
        } else {
            target.iter_mut().zip(simd.to_lanes(values)).for_each(|(sum, value)| *sum += value);
        }
    }
}
