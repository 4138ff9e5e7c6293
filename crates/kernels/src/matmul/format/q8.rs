use aloft_types::arithmetic::Levels;
use bytemuck::{Pod, Zeroable, cast};
use half::f16;

use super::{Format, PANELS, QUADS, Values};
use crate::simd::{LANES, Lanes, Simd, WEIGHT_OFFSET, WeightQuads, unrolled};

/// Weights and inputs are both whole numbers from -127 to 127, with a scale for each block.
pub struct Q8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q8Block {
    quads: [[WeightQuads; PANELS]; QUADS],
    scales: [[f16; LANES]; PANELS],
}

#[derive(Clone, Copy, Zeroable)]
pub struct Q8Input<Quad> {
    quads: [[Quad; QUADS / 2]; 2],
    scale: f32,
    /// See [`Simd::dot_start`].
    correction: i32,
}

impl Q8Block {
    #[inline(always)]
    fn set(&mut self, quads: [[i8; 4]; QUADS], scale: f16, panel: usize, lane: usize) {
        for at in 0..QUADS {
            self.quads[at][panel][lane] = cast(cast::<_, u32>(quads[at]) ^ u32::from_ne_bytes([WEIGHT_OFFSET; 4]));
        }
        self.scales[panel][lane] = scale;
    }

    /// For `WIDTH` panels from `first`.
    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const WIDTH: usize>(
        &self,
        simd: S,
        first: usize,
        inputs: [&Q8Input<S::Quad>; ROWS],
        sums: &mut [[S::Floats; PANELS]; ROWS],
    ) {
        let mut start = [simd.dot_start(0); ROWS];
        for row in 0..ROWS {
            start[row] = simd.dot_start(inputs[row].correction);
        }
        let mut dots = [start; WIDTH];
        unrolled!(for at in [0, 1, 2, 3, 4, 5, 6, 7] {
            let mut quads = [&inputs[0].quads[0][0]; ROWS];
            for row in 0..ROWS {
                quads[row] = &inputs[row].quads.as_flattened()[at];
            }
            for across in 0..WIDTH {
                simd.dots(&mut dots[across], &self.quads[at][first + across], quads);
            }
        });
        for across in 0..WIDTH {
            let scales = simd.load_f16(&self.scales[first + across]);
            for row in 0..ROWS {
                let (scale, sum) = (simd.mul(scales, simd.splat(inputs[row].scale)), &mut sums[row][first + across]);
                *sum = simd.mul_add(simd.to_floats(dots[across][row]), scale, *sum);
            }
        }
    }
}

impl Format for Q8 {
    type Block = Q8Block;
    type Input<S: Simd> = Q8Input<S::Quad>;

    #[inline(always)]
    fn pack<S: Simd>(simd: S, weights: &Values, block: &mut Q8Block, panel: usize, lane: usize) {
        // The weights are rounded against the scale as it is stored, and that is rounded up so that
        // the largest still fits.
        let exact = scale_of(simd, weights);
        let nearest = f16::from_f32(exact);
        let scale = f16::from_bits(nearest.to_bits() + u16::from(nearest.to_f32() < exact));
        block.set(quantize(simd, weights, scale.to_f32()).0, scale, panel, lane);
    }

    #[inline(always)]
    fn adopt<S: Simd>(_: S, levels: &Levels, block: &mut Q8Block, panel: usize, lane: usize) {
        block.set(cast(levels.levels.map(|level| level.max(-127))), f16::from_f32(levels.scales[0]), panel, lane);
    }

    fn unpack(block: &Q8Block, panel: usize, lane: usize) -> Values {
        let scale = block.scales[panel][lane].to_f32();
        std::array::from_fn(|at| {
            (f32::from(block.quads[at / 4][panel][lane][at % 4]) - f32::from(WEIGHT_OFFSET)) * scale
        })
    }

    #[inline(always)]
    fn prepare<S: Simd>(simd: S, inputs: &Values) -> Self::Input<S> {
        let scale = scale_of(simd, inputs);
        let (quads, [low, high]) = quantize(simd, inputs, scale);
        let [first, second]: [[i8; LANES]; 2] = cast(quads);
        let quads = [simd.quads(first), simd.quads(second)];
        Q8Input { quads, scale, correction: -(simd.sum(simd.add(low, high)) as i32) * i32::from(WEIGHT_OFFSET) }
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize>(
        simd: S,
        block: &Q8Block,
        inputs: [&Self::Input<S>; ROWS],
        sums: &mut [[S::Floats; PANELS]; ROWS],
    ) {
        if S::HAS_WIDE_TILES {
            block.accumulate::<S, ROWS, PANELS>(simd, 0, inputs, sums);
        } else {
            block.accumulate::<S, ROWS, 1>(simd, 0, inputs, sums);
            block.accumulate::<S, ROWS, 1>(simd, 1, inputs, sums);
        }
    }
}

/// The step that makes the largest magnitude 127.
#[inline(always)]
pub(super) fn scale_of<S: Simd>(simd: S, values: &Values) -> f32 {
    let [low, high]: [Lanes; 2] = cast(*values);
    let (low, high) = (simd.load(&low), simd.load(&high));
    let most_negative = simd.sub(simd.splat(0.0), simd.min(low, high));
    simd.largest(simd.max(simd.max(low, high), most_negative)) / 127.0
}

/// `values` in steps of `scale`, as bytes and as floats.
#[inline(always)]
pub(super) fn quantize<S: Simd>(simd: S, values: &Values, scale: f32) -> ([[i8; 4]; QUADS], [S::Floats; 2]) {
    let inverse = simd.splat(if scale.is_normal() { scale.recip() } else { 0.0 });
    let [low, high]: [Lanes; 2] = cast(*values);
    let low = simd.round(simd.mul(simd.load(&low), inverse));
    let high = simd.round(simd.mul(simd.load(&high), inverse));
    (cast([simd.to_i8(low), simd.to_i8(high)]), [low, high])
}
