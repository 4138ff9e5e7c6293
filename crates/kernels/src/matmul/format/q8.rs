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
pub struct Q8Input {
    quads: [[i8; 4]; QUADS],
    scale: f32,
    /// See [`Simd::dot_start`]. With short sums, each partial sum has its own. Otherwise the first is for the whole block.
    corrections: [i32; QUADS / 2],
}

/// Short sums take two quads before they are carried: one from each half of the block. The four inputs that then meet in
/// 16 bits may have magnitudes that add up to 258, and rounding may add 2.
const MOST_IN_SHORT_SUM: f32 = 256.0;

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
    fn dots<S: Simd, const ROWS: usize, const WIDTH: usize>(
        &self,
        simd: S,
        first: usize,
        inputs: [&Q8Input; ROWS],
    ) -> [[S::Ints; ROWS]; WIDTH] {
        let mut start = [simd.dot_start(0); ROWS];
        for row in 0..ROWS {
            start[row] = simd.dot_start(inputs[row].corrections[0]);
        }
        let mut dots = [start; WIDTH];
        unrolled!(for at in [0, 1, 2, 3, 4, 5, 6, 7] {
            let mut quads = [&inputs[0].quads[0]; ROWS];
            for row in 0..ROWS {
                quads[row] = &inputs[row].quads[at];
            }
            for across in 0..WIDTH {
                simd.dots(&mut dots[across], &self.quads[at][first + across], quads);
            }
        });
        dots
    }

    /// Likewise. A carry takes as long as a product, so this is a third quicker than to carry each quad.
    #[inline(always)]
    fn short_dots<S: Simd, const ROWS: usize, const WIDTH: usize>(
        &self,
        simd: S,
        first: usize,
        inputs: [&Q8Input; ROWS],
    ) -> [[S::Ints; ROWS]; WIDTH] {
        let mut dots = [[simd.dot_start(0); ROWS]; WIDTH];
        unrolled!(for at in [0, 1, 2, 3] {
            for across in 0..WIDTH {
                let low = simd.bits(&self.quads[at][first + across], 0, 0, u8::MAX);
                let high = simd.bits(&self.quads[at + QUADS / 2][first + across], 0, 0, u8::MAX);
                for row in 0..ROWS {
                    let Q8Input { quads, corrections, .. } = inputs[row];
                    let partial = simd.dot_small(simd.dot_start(corrections[at]), low, quads[at]);
                    let partial = simd.dot_small(partial, high, quads[at + QUADS / 2]);
                    dots[across][row] = simd.carry(dots[across][row], partial);
                }
            }
        });
        dots
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const WIDTH: usize>(
        &self,
        simd: S,
        first: usize,
        inputs: [&Q8Input; ROWS],
        sums: &mut [[S::Floats; PANELS]; ROWS],
    ) {
        let dots: [_; WIDTH] =
            if S::HAS_SHORT_SUMS { self.short_dots(simd, first, inputs) } else { self.dots(simd, first, inputs) };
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
    type Input<S: Simd> = Q8Input;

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
    fn prepare<S: Simd>(simd: S, inputs: &Values) -> Q8Input {
        let scale = if S::HAS_SHORT_SUMS { scale_for_short_sums(simd, inputs) } else { scale_of(simd, inputs) };
        let (quads, [low, high]) = quantize(simd, inputs, scale);
        let (sums, mut corrections) = (simd.add(low, high), [0; QUADS / 2]);
        if S::HAS_SHORT_SUMS {
            let sums: [[i16; 2]; QUADS] = cast(simd.round_to_i16(add_neighbours(simd, sums)));
            corrections = cast(sums.map(|[sum, _]| sum.wrapping_mul(-i16::from(WEIGHT_OFFSET))));
        } else {
            corrections[0] = -(simd.sum(sums) as i32) * i32::from(WEIGHT_OFFSET);
        }
        Q8Input { quads, scale, corrections }
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize>(
        simd: S,
        block: &Q8Block,
        inputs: [&Q8Input; ROWS],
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

/// Likewise, or as much larger as keeps every short sum exact, whatever the weights are. That is typically a tenth.
#[inline(always)]
fn scale_for_short_sums<S: Simd>(simd: S, values: &Values) -> f32 {
    let [low, high]: [Lanes; 2] = cast(*values);
    let (low, high) = (simd.load(&low), simd.load(&high));
    let singles = simd.max(magnitudes(simd, low), magnitudes(simd, high));
    let pairs = simd.max(magnitudes(simd, add_neighbours(simd, low)), magnitudes(simd, add_neighbours(simd, high)));
    let fours = add_neighbours(simd, simd.add(magnitudes(simd, low), magnitudes(simd, high)));
    simd.largest(simd.max(simd.max(singles, pairs), simd.mul(fours, simd.splat(127.0 / MOST_IN_SHORT_SUM)))) / 127.0
}

#[inline(always)]
fn magnitudes<S: Simd>(simd: S, values: S::Floats) -> S::Floats {
    simd.max(values, simd.sub(simd.splat(0.0), values))
}

/// Lanes 0 and 1 each get their sum, and so on.
#[inline(always)]
fn add_neighbours<S: Simd>(simd: S, values: S::Floats) -> S::Floats {
    let mut swapped = simd.to_lanes(values);
    for [even, odd] in swapped.as_chunks_mut().0 {
        std::mem::swap(even, odd);
    }
    simd.add(values, simd.load(&swapped))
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
