//! The low-rank updates that LoRA adapters add to a product, for rows that may each have another adapter.

use std::ops::Range;

use bytemuck::zeroed_vec;
use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor, bail};

use crate::memory::Divided;
use crate::number::Number;
use crate::simd::{CACHE_LINE, Isa, Kernel, LANES, Lanes, Simd, prefetch, with_const_rows};
use crate::{Cpu, rows_of};

const TILE_ROWS: usize = 4;
const ROWS_PER_TASK: usize = 4 * TILE_ROWS;
/// The bytes that are fetched ahead. In decode, each row reads a whole adapter that is in no cache.
const LEAD: usize = 2_048;

/// `up × down` is added to some outputs. Both have a row for each of their outputs.
pub struct LowRankSource {
    pub first_output: usize,
    pub rank: usize,
    pub down: Vec<f32>,
    pub up: Vec<f32>,
}

/// One adapter's updates to one matrix. No two have the same output.
pub struct LowRank(Vec<Part>);

struct Part {
    outputs: Range<usize>,
    inputs: usize,
    rank: usize,
    weights: Packed,
}

enum Packed {
    I8(Factors<i8>),
    I16(Factors<i16>),
    F32(Factors<f32>),
}

/// `down` and then `up`, so that both are read as one stream.
struct Factors<N: Number> {
    /// As `[vector of outputs, pair of inputs]`.
    pairs: Vec<N::Pairs>,
    /// For each output.
    steps: Vec<Lanes>,
}

impl LowRank {
    /// The sources are in the order of their outputs. It keeps 8, 16 or 32 `bits` of each number.
    pub fn new(isa: Isa, sources: &[LowRankSource], bits: usize) -> Result<Self> {
        let part = |source @ LowRankSource { first_output, rank, down, up }: &LowRankSource| {
            let weights = match bits {
                8 => Packed::I8(Factors::new(isa, source)),
                16 => Packed::I16(Factors::new(isa, source)),
                _ => Packed::F32(Factors::new(isa, source)),
            };
            let outputs = *first_output..first_output + up.len() / rank;
            Part { outputs, inputs: down.len() / rank, rank: *rank, weights }
        };
        let parts = Vec::from_iter(sources.iter().map(part));
        if !parts.is_sorted_by(|a, b| a.outputs.end <= b.outputs.start) {
            bail!("two low-rank updates are to the same outputs");
        }
        Ok(Self(parts))
    }
}

impl<N: Number> Factors<N> {
    fn new(isa: Isa, LowRankSource { rank, down, up, .. }: &LowRankSource) -> Self {
        let mut factors = Self { pairs: Vec::new(), steps: Vec::new() };
        isa.run(Append { matrix: down, inputs: down.len() / rank, to: &mut factors });
        isa.run(Append { matrix: up, inputs: *rank, to: &mut factors });
        factors
    }
}

struct Append<'a, N: Number> {
    matrix: &'a [f32],
    inputs: usize,
    to: &'a mut Factors<N>,
}

impl<N: Number> Kernel for Append<'_, N> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { matrix, inputs, to } = self;
        let vectors = (matrix.len() / inputs).div_ceil(LANES);
        let (mut pairs, mut steps) = (zeroed_vec(vectors * inputs.div_ceil(2)), vec![[0.0; LANES]; vectors]);
        let (mut lanes, mut counts) = (zeroed_vec(inputs.div_ceil(LANES)), zeroed_vec(inputs.div_ceil(LANES)));
        for (output, row) in matrix.chunks_exact(inputs).enumerate() {
            let (vector, lane) = (output / LANES, output % LANES);
            steps[vector][lane] = quantize::<S, N>(simd, row, &mut lanes, &mut counts);
            let pairs = &mut pairs[vector * inputs.div_ceil(2)..];
            for (input, &count) in counts.as_flattened()[..inputs].iter().enumerate() {
                *N::place(&mut pairs[input / 2], lane, input % 2) = count;
            }
        }
        (to.pairs, to.steps) = ([&to.pairs[..], &pairs].concat(), [&to.steps[..], &steps].concat());
    }
}

/// Returns the size of a step. `lanes` is scratch.
#[inline(always)]
fn quantize<S: Simd, N: Number>(simd: S, values: &[f32], lanes: &mut [Lanes], counts: &mut [[N; LANES]]) -> f32 {
    let lanes = &mut lanes[..values.len().div_ceil(LANES)];
    lanes[lanes.len() - 1] = [0.0; LANES];
    lanes.as_flattened_mut()[..values.len()].copy_from_slice(values);
    N::count_steps(simd, lanes, N::magnitude(simd, lanes), counts)
}

impl Cpu {
    /// What each run of rows' updates make of `input`, in rows of `width`. All else is zero. The runs are in order.
    pub fn low_rank(&self, input: &Tensor, runs: &[(Range<usize>, &LowRank)], width: usize) -> Result<Tensor> {
        input.apply_op1_no_bwd(&Updates { cpu: self, runs, width })
    }
}

struct Updates<'a> {
    cpu: &'a Cpu,
    runs: &'a [(Range<usize>, &'a LowRank)],
    width: usize,
}

impl CustomOp1 for Updates<'_> {
    fn name(&self) -> &'static str {
        "aloft-low-rank"
    }

    fn cpu_fwd(&self, input: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let Self { cpu, runs, width } = *self;
        let (rows, inputs) = layout.shape().dims2()?;
        let mut tasks = Vec::new();
        for (run, LowRank(parts)) in runs {
            let starts = run.clone().step_by(ROWS_PER_TASK);
            tasks.extend(
                starts
                    .flat_map(|start| parts.iter().map(move |part| (start..run.end.min(start + ROWS_PER_TASK), part))),
            );
        }
        let fits =
            |(own, part): &(Range<usize>, &Part)| own.end <= rows && part.inputs == inputs && part.outputs.end <= width;
        if !(tasks.iter().all(fits) && runs.is_sorted_by(|a, b| a.0.end <= b.0.start)) {
            bail!("the low-rank updates do not match an input of shape {:?}", layout.shape());
        }
        let (input, mut output) = (rows_of(input, layout, inputs)?, cpu.pool.zeroed(rows * width));
        let divided = &Divided::new(&mut output);
        cpu.pool.for_each(tasks.len(), |index| {
            let (rows, part) = tasks[index].clone();
            match &part.weights {
                Packed::I8(weights) => cpu.isa.run(Task { part, weights, rows, input, output: divided, width }),
                Packed::F32(weights) => cpu.isa.run(Task { part, weights, rows, input, output: divided, width }),
                Packed::I16(weights) => cpu.isa.run(Task { part, weights, rows, input, output: divided, width }),
            }
        });
        Ok((CpuStorage::F32(output), (rows, width).into()))
    }
}

struct Task<'a, N: Number> {
    part: &'a Part,
    weights: &'a Factors<N>,
    rows: Range<usize>,
    input: &'a [f32],
    output: &'a Divided<'a, f32>,
    width: usize,
}

/// One row of a tile, as the input of `down` and then of `up`.
struct Row<N: Number> {
    counts: Vec<[N::Operand; LANES]>,
    step: f32,
    /// The result of `down`.
    narrow: Vec<Lanes>,
}

impl<N: Number> Kernel for Task<'_, N> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Part { inputs, rank, .. } = *self.part;
        let Factors { pairs, steps } = self.weights;
        for offset in (0..LEAD).step_by(CACHE_LINE) {
            prefetch(pairs.as_ptr().cast::<u8>().wrapping_add(offset));
        }
        steps.iter().for_each(|steps| prefetch(steps.as_ptr().cast()));
        let mut lanes = zeroed_vec(inputs.max(rank).div_ceil(LANES));
        let row = |_| Row { counts: zeroed_vec(lanes.len()), step: 0.0, narrow: zeroed_vec(rank.div_ceil(LANES)) };
        let mut rows = Vec::from_iter((0..TILE_ROWS.min(self.rows.len())).map(row));
        for first in self.rows.clone().step_by(TILE_ROWS) {
            let count = TILE_ROWS.min(self.rows.end - first);
            with_const_rows!(count, ROWS => self.tile::<S, ROWS>(simd, first, &mut rows.as_chunks_mut().0[0], &mut lanes), 1 2 3 4);
        }
    }
}

impl<N: Number> Task<'_, N> {
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(&self, simd: S, first: usize, rows: &mut [Row<N>; ROWS], lanes: &mut [Lanes]) {
        let Part { ref outputs, inputs, rank, .. } = *self.part;
        let (down, up) = self.weights.pairs.split_at(rank.div_ceil(LANES) * inputs.div_ceil(2));
        let (down_steps, up_steps) = self.weights.steps.split_at(rank.div_ceil(LANES));
        for (row, input) in rows.iter_mut().zip(self.input[first * inputs..].chunks_exact(inputs)) {
            row.step = quantize(simd, input, lanes, &mut row.counts);
        }
        for (vector, pairs) in down.chunks_exact(inputs.div_ceil(2)).enumerate() {
            let sums = multiply(simd, pairs, &down_steps[vector], rows);
            for row in 0..ROWS {
                rows[row].narrow[vector] = sums[row];
            }
        }
        for row in &mut *rows {
            row.step = quantize(simd, &row.narrow.as_flattened()[..rank], lanes, &mut row.counts);
        }
        for (vector, pairs) in up.chunks_exact(rank.div_ceil(2)).enumerate() {
            let (sums, column) = (multiply(simd, pairs, &up_steps[vector], rows), outputs.start + vector * LANES);
            for row in 0..ROWS {
                // SAFETY: no two runs have the same row, and no two of a run's parts the same column.
                let target =
                    unsafe { self.output.part((first + row) * self.width + column, LANES.min(outputs.end - column)) };
                match target.first_chunk_mut() {
                    Some(whole) => *whole = sums[row],
                    None => target.copy_from_slice(&sums[row][..target.len()]),
                }
            }
        }
    }
}

/// For one vector of outputs.
#[inline(always)]
fn multiply<S: Simd, N: Number, const ROWS: usize>(
    simd: S,
    pairs: &[N::Pairs],
    steps: &Lanes,
    rows: &[Row<N>; ROWS],
) -> [Lanes; ROWS] {
    let (mut sums, mut inputs) =
        ([N::zero(simd); ROWS], [&rows[0].counts.as_flattened().as_chunks().0[..pairs.len()]; ROWS]);
    for row in 0..ROWS {
        inputs[row] = &rows[row].counts.as_flattened().as_chunks().0[..pairs.len()];
    }
    for (index, pair) in pairs.iter().enumerate() {
        prefetch(std::ptr::from_ref(pair).cast::<u8>().wrapping_add(LEAD));
        for row in 0..ROWS {
            sums[row] = N::add_products(simd, sums[row], pair, inputs[row][index]);
        }
    }
    let mut results = [[0.0; LANES]; ROWS];
    for row in 0..ROWS {
        let scales = simd.mul(simd.load(steps), simd.splat(rows[row].step));
        results[row] = simd.to_lanes(simd.mul(N::to_floats(simd, sums[row]), scales));
    }
    results
}
