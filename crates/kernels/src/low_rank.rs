//! The low-rank updates that LoRA adapters add to a product, for rows that may each have another adapter.

use std::ops::Range;

use bytemuck::zeroed_vec;
use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor, bail};
use half::bf16;

use crate::memory::Divided;
use crate::simd::{Element, Kernel, LANES, Lanes, Simd, prefetch, with_const_rows};
use crate::{Cpu, rows_of};

const TILE_ROWS: usize = 3;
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

/// `down` and then `up`, each as `[vector of outputs, input]`.
enum Packed {
    F32(Vec<Lanes>),
    Bf16(Vec<[bf16; LANES]>),
}

impl LowRank {
    /// The sources are in the order of their outputs. Unless it `is_exact`, it keeps 16 bits of each number.
    pub fn new(sources: &[LowRankSource], is_exact: bool) -> Result<Self> {
        let part = |LowRankSource { first_output, rank, down, up }: &LowRankSource| {
            let (inputs, outputs) = (down.len() / rank, up.len() / rank);
            let vectors = [transposed(down, inputs), transposed(up, *rank)].concat();
            let narrow = |vectors: Vec<Lanes>| vectors.into_iter().map(|lanes| lanes.map(bf16::from_f32)).collect();
            let weights = if is_exact { Packed::F32(vectors) } else { Packed::Bf16(narrow(vectors)) };
            Part { outputs: *first_output..first_output + outputs, inputs, rank: *rank, weights }
        };
        let parts = Vec::from_iter(sources.iter().map(part));
        if !parts.is_sorted_by(|a, b| a.outputs.end <= b.outputs.start) {
            bail!("two low-rank updates are to the same outputs");
        }
        Ok(Self(parts))
    }
}

fn transposed(matrix: &[f32], inputs: usize) -> Vec<Lanes> {
    let mut vectors = vec![[0.0; LANES]; (matrix.len() / inputs).div_ceil(LANES) * inputs];
    for (output, row) in matrix.chunks_exact(inputs).enumerate() {
        vectors[output / LANES * inputs..]
            .iter_mut()
            .zip(row)
            .for_each(|(vector, &weight)| vector[output % LANES] = weight);
    }
    vectors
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
                Packed::F32(weights) => cpu.isa.run(Task { part, weights, rows, input, output: divided, width }),
                Packed::Bf16(weights) => cpu.isa.run(Task { part, weights, rows, input, output: divided, width }),
            }
        });
        Ok((CpuStorage::F32(output), (rows, width).into()))
    }
}

struct Task<'a, E> {
    part: &'a Part,
    weights: &'a [[E; LANES]],
    rows: Range<usize>,
    input: &'a [f32],
    output: &'a Divided<'a, f32>,
    width: usize,
}

impl<E: Element> Kernel for Task<'_, E> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let mut narrow: Vec<Lanes> = zeroed_vec(TILE_ROWS * self.part.rank.div_ceil(LANES));
        for first in self.rows.clone().step_by(TILE_ROWS) {
            let count = TILE_ROWS.min(self.rows.end - first);
            with_const_rows!(count, ROWS => self.tile::<S, ROWS>(simd, first, &mut narrow), 1 2 3);
        }
    }
}

impl<E: Element> Task<'_, E> {
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(&self, simd: S, first: usize, narrow: &mut [Lanes]) {
        let Part { ref outputs, inputs, rank, .. } = *self.part;
        let vectors = rank.div_ceil(LANES);
        let (down, up) = self.weights.split_at(vectors * inputs);
        let mut rows = [&self.input[..0]; ROWS];
        for row in 0..ROWS {
            rows[row] = &self.input[(first + row) * inputs..][..inputs];
        }
        for (vector, weights) in down.chunks_exact(inputs).enumerate() {
            let sums = multiply(simd, weights, rows);
            for row in 0..ROWS {
                narrow[row * vectors + vector] = simd.to_lanes(sums[row]);
            }
        }
        for row in 0..ROWS {
            rows[row] = &narrow[row * vectors..].as_flattened()[..rank];
        }
        for (column, weights) in outputs.clone().step_by(LANES).zip(up.chunks_exact(rank)) {
            let sums = multiply(simd, weights, rows);
            for row in 0..ROWS {
                // SAFETY: no two runs have the same row, and no two of a run's parts the same column.
                let target =
                    unsafe { self.output.part((first + row) * self.width + column, LANES.min(outputs.end - column)) };
                match target.first_chunk_mut() {
                    Some(whole) => *whole = simd.to_lanes(sums[row]),
                    None => target.copy_from_slice(&simd.to_lanes(sums[row])[..target.len()]),
                }
            }
        }
    }
}

/// Even inputs and odd ones are summed apart, so that a lone row does not wait for each multiply-add.
#[inline(always)]
fn multiply<S: Simd, E: Element, const ROWS: usize>(
    simd: S,
    weights: &[[E; LANES]],
    rows: [&[f32]; ROWS],
) -> [S::Floats; ROWS] {
    let (mut sums, (pairs, last)) = ([[simd.splat(0.0); ROWS]; 2], weights.as_chunks::<2>());
    let mut inputs = [&rows[0].as_chunks::<2>().0[..pairs.len()]; ROWS];
    for row in 0..ROWS {
        inputs[row] = &rows[row].as_chunks::<2>().0[..pairs.len()];
    }
    for (index, pair) in pairs.iter().enumerate() {
        prefetch(pair.as_ptr().cast::<u8>().wrapping_add(LEAD));
        for which in 0..2 {
            let weights = E::widen(simd, &pair[which]);
            for row in 0..ROWS {
                sums[which][row] = simd.mul_add(weights, simd.splat(inputs[row][index][which]), sums[which][row]);
            }
        }
    }
    for row in 0..ROWS {
        if let [last] = last {
            sums[0][row] = simd.mul_add(E::widen(simd, last), simd.splat(rows[row][weights.len() - 1]), sums[0][row]);
        }
        sums[0][row] = simd.add(sums[0][row], sums[1][row]);
    }
    sums[0]
}
