//! Weights of 4 to 6 bits. They meet 8-bit inputs, as q8's do.

use aloft_types::arithmetic::{BLOCK, Levels};
use bytemuck::{Pod, Zeroable, cast};
use half::f16;

use super::q8::{quantize, scale_of};
use super::{Format, PANELS, QUADS, Values};
use crate::simd::{LANES, Lanes, Simd, WeightQuads, unrolled};

/// Rounds of refitting a block's grid to the codes that it gave.
const REFITS: usize = 4;

/// A weight is a code of `4 + PLANES` bits. A block has two factors: a scale and an offset, or with
/// `HALVES` a scale for each half, whose middle code then stands for zero.
pub struct Narrow<const PLANES: usize, const HALVES: bool>;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct NarrowBlock<Planes> {
    /// A byte's low half belongs to the block's first half, and its high half to the second.
    nibbles: [[WeightQuads; PANELS]; QUADS / 2],
    /// Each further bit of the codes. A byte has that bit for each of the eight quads.
    planes: Planes,
    factors: [[[u8; 2 * LANES]; PANELS]; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct NarrowInput {
    quads: [[i8; 4]; QUADS],
    scale: f32,
    /// What the codes' offset adds: for each half, or in the first place for the whole block.
    offsets: [f32; 2],
}

type Block<const PLANES: usize> = NarrowBlock<[[WeightQuads; PANELS]; PLANES]>;

impl<const PLANES: usize, const HALVES: bool> Narrow<PLANES, HALVES> {
    const MIDDLE: u8 = 8 << PLANES;
    const TOP: f32 = (2 * Self::MIDDLE - 1) as f32;

    #[inline(always)]
    fn set(codes: [u8; BLOCK], factors: [f32; 2], block: &mut Block<PLANES>, panel: usize, lane: usize) {
        let quads: [u32; QUADS] = cast(codes);
        for at in 0..QUADS / 2 {
            let [low, high] = [quads[at] & 0x0f0f_0f0f, quads[at + QUADS / 2] & 0x0f0f_0f0f];
            block.nibbles[at][panel][lane] = cast(low | high << 4);
        }
        let mut planes = block.planes;
        for plane in 0..PLANES {
            planes[plane][panel][lane] =
                cast((0..QUADS).map(|at| (quads[at] >> (4 + plane) & 0x0101_0101) << at).sum::<u32>());
        }
        block.planes = planes;
        for index in 0..2 {
            block.factors[index][panel].as_chunks_mut().0[lane] = f16::from_f32(factors[index]).to_ne_bytes();
        }
    }

    #[inline(always)]
    fn unpack_quad<S: Simd>(simd: S, block: &Block<PLANES>, panel: usize, quad: usize) -> S::Weights {
        let (planes, half) = (block.planes, quad / (QUADS / 2));
        let mut codes = simd.bits(&block.nibbles[quad % (QUADS / 2)][panel], 4 * half as i32, 0, 15);
        for plane in 0..PLANES {
            codes = simd.or(codes, simd.bits(&planes[plane][panel], quad as i32, 4 + plane as i32, 16 << plane));
        }
        codes
    }

    /// Adds the term of one of a block's two factors.
    #[inline(always)]
    fn scale<S: Simd, const ROWS: usize>(
        simd: S,
        block: &Block<PLANES>,
        panel: usize,
        half: usize,
        inputs: [&NarrowInput; ROWS],
        dots: &mut [S::Ints; ROWS],
        sums: &mut [[S::Floats; PANELS]; ROWS],
    ) {
        let factor = simd.load_f16(&cast(block.factors[if HALVES { half } else { 1 - half }][panel]));
        for row in 0..ROWS {
            let (scale, offset) = (simd.splat(inputs[row].scale), simd.splat(inputs[row].offsets[half]));
            let term = match (HALVES, half) {
                (true, _) => {
                    simd.mul_add(simd.to_floats(std::mem::replace(&mut dots[row], simd.dot_start(0))), scale, offset)
                }
                (false, 0) => offset,
                (false, _) => simd.mul(simd.to_floats(dots[row]), scale),
            };
            sums[row][panel] = simd.mul_add(term, factor, sums[row][panel]);
        }
    }

    /// The nearest codes on the grid `scale * code + offset`.
    #[inline(always)]
    fn codes<S: Simd>(simd: S, weights: S::Floats, scale: f32, offset: f32) -> S::Floats {
        let inverse = simd.splat(if scale.is_normal() { scale.recip() } else { 0.0 });
        let exact = simd.mul(simd.sub(weights, simd.splat(offset)), inverse);
        simd.round(simd.min(simd.splat(Self::TOP), simd.max(simd.splat(0.0), exact)))
    }

    /// Starts from the grid that spans the weights, and moves it by least squares.
    #[inline(always)]
    fn fit<S: Simd>(simd: S, [low, high]: [S::Floats; 2]) -> [f32; 2] {
        let least = -simd.largest(simd.sub(simd.splat(0.0), simd.min(low, high)));
        let (mut scale, mut offset) = ((simd.largest(simd.max(low, high)) - least) / Self::TOP, least);
        let mean = simd.sum(simd.add(low, high)) / BLOCK as f32;
        for _ in 0..REFITS {
            let [first, second] = [Self::codes(simd, low, scale, offset), Self::codes(simd, high, scale, offset)];
            let sum = simd.sum(simd.add(first, second));
            let spread = simd.sum(simd.mul_add(first, first, simd.mul(second, second))) - sum * sum / BLOCK as f32;
            if spread > 0.0 {
                scale = (simd.sum(simd.mul_add(first, low, simd.mul(second, high))) - sum * mean) / spread;
                offset = mean - scale * sum / BLOCK as f32;
            }
        }
        [scale, offset]
    }
}

impl<const PLANES: usize, const HALVES: bool> Format for Narrow<PLANES, HALVES> {
    type Block = Block<PLANES>;
    type Input<S: Simd> = NarrowInput;

    #[inline(always)]
    fn pack<S: Simd>(simd: S, weights: &Values, block: &mut Self::Block, panel: usize, lane: usize) {
        let lanes: [Lanes; 2] = cast(*weights);
        let (halves, middle) = ([simd.load(&lanes[0]), simd.load(&lanes[1])], f32::from(Self::MIDDLE));
        // The grid reaches further below zero than above, so the largest weight is put at that end.
        let extreme =
            |half: &Lanes| half.iter().fold(0.0_f32, |most, &next| if next.abs() > most.abs() { next } else { most });
        let factors = if HALVES { lanes.map(|half| -extreme(&half) / middle) } else { Self::fit(simd, halves) };
        let factors = factors.map(|factor| f16::from_f32(factor).to_f32());
        let mut codes = [[0; LANES]; 2];
        for half in 0..2 {
            let [scale, offset] = if HALVES { [factors[half], -middle * factors[half]] } else { factors };
            codes[half] = simd.to_i8(Self::codes(simd, halves[half], scale, offset));
        }
        Self::set(cast(codes), factors, block, panel, lane);
    }

    #[inline(always)]
    fn adopt<S: Simd>(_: S, levels: &Levels, block: &mut Self::Block, panel: usize, lane: usize) {
        let Levels { levels, scales, offsets } = *levels;
        let shift = if HALVES || levels.iter().any(|&level| level < 0) { Self::MIDDLE } else { 0 };
        let factors = if HALVES { scales } else { [scales[0], offsets[0] - f32::from(shift) * scales[0]] };
        Self::set(levels.map(|level| shift.wrapping_add_signed(level)), factors, block, panel, lane);
    }

    fn unpack(block: &Self::Block, panel: usize, lane: usize) -> Values {
        let factors = block.factors.map(|factor| f16::from_ne_bytes(factor[panel].as_chunks().0[lane]).to_f32());
        let planes = block.planes;
        std::array::from_fn(|at| {
            let (quad, byte, half) = (at / 4, at % 4, at / LANES);
            let high = (0..PLANES).map(|plane| (planes[plane][panel][lane][byte] >> quad & 1) << (4 + plane));
            let code = f32::from((block.nibbles[quad % 4][panel][lane][byte] >> (4 * half) & 15) + high.sum::<u8>());
            if HALVES { factors[half] * (code - f32::from(Self::MIDDLE)) } else { factors[0] * code + factors[1] }
        })
    }

    #[inline(always)]
    fn prepare<S: Simd>(simd: S, inputs: &Values) -> NarrowInput {
        let scale = scale_of(simd, inputs);
        let (quads, [low, high]) = quantize(simd, inputs, scale);
        let (low, high, middle) = (simd.sum(low) * scale, simd.sum(high) * scale, f32::from(Self::MIDDLE));
        NarrowInput { quads, scale, offsets: if HALVES { [-middle * low, -middle * high] } else { [low + high, 0.0] } }
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize>(
        simd: S,
        block: &Self::Block,
        inputs: [&NarrowInput; ROWS],
        sums: &mut [[S::Floats; PANELS]; ROWS],
    ) {
        unrolled!(for panel in [0, 1] {
            let mut dots = [simd.dot_start(0); ROWS];
            let mut partial = dots;
            unrolled!(for quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                let (codes, half) = (Self::unpack_quad(simd, block, panel, quad), quad / (QUADS / 2));
                let ends_half = (quad + 1).is_multiple_of(QUADS / 2);
                for row in 0..ROWS {
                    partial[row] = simd.dot_small(partial[row], codes, inputs[row].quads[quad]);
                }
                if (ends_half && (HALVES || half == 1)) || (quad + 1).is_multiple_of(S::SMALL_DOTS >> PLANES) {
                    for row in 0..ROWS {
                        (dots[row], partial[row]) = (simd.carry(dots[row], partial[row]), simd.dot_start(0));
                    }
                }
                if ends_half {
                    Self::scale(simd, block, panel, half, inputs, &mut dots, sums);
                }
            });
        });
    }
}
