use std::array::from_fn;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Kernel, LANES, Lanes, Pairs, ROUNDER, Simd, WeightQuads};

/// Plain Rust, which the compiler vectorizes as far as the build's target allows.
#[derive(Debug, Clone, Copy)]
pub struct Portable;

/// Defines [`Simd`] methods by what they give for lane `$lane`.
macro_rules! lanewise {
    ($lane:ident; $(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $result {
            from_fn(|$lane| $body)
        }
    )*};
}

impl Simd for Portable {
    type Floats = Lanes;
    type Ints = [i32; LANES];
    /// Each lane's quad as one integer, so that all the work on it stays within the lane.
    type Weights = [u32; LANES];

    const FLOAT_ROWS: usize = 2;
    const INT_ROWS: usize = 2;
    const HAS_WIDE_TILES: bool = true;
    const ATTENTION_ROWS: usize = 3;
    const ATTENTION_WIDTH: usize = 1;

    lanewise! { i;
        fn load(lanes: &Lanes) -> Lanes { lanes[i] }
        fn load_bf16(lanes: &[bf16; LANES]) -> Lanes { f32::from_bits(u32::from(lanes[i].to_bits()) << 16) }
        fn to_lanes(a: Lanes) -> Lanes { a[i] }
        fn to_f16(a: Lanes) -> [f16; LANES] { f16::from_f32(a[i]) }
        fn to_i8(a: Lanes) -> [i8; LANES] { a[i] as i8 }
        fn round_to_i16(a: Lanes) -> [i16; LANES] { (a[i] + ROUNDER).to_bits() as i16 }

        fn add(a: Lanes, b: Lanes) -> Lanes { a[i] + b[i] }
        fn sub(a: Lanes, b: Lanes) -> Lanes { a[i] - b[i] }
        fn mul(a: Lanes, b: Lanes) -> Lanes { a[i] * b[i] }
        fn div(a: Lanes, b: Lanes) -> Lanes { a[i] / b[i] }
        fn min(a: Lanes, b: Lanes) -> Lanes { if a[i] < b[i] { a[i] } else { b[i] } }
        fn max(a: Lanes, b: Lanes) -> Lanes { if a[i] > b[i] { a[i] } else { b[i] } }
        // Not fused: without the instruction, `f32::mul_add` is a slow library call.
        fn mul_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes { a[i] * b[i] + c[i] }
        fn low_bits_to_exponent(a: Lanes) -> Lanes { f32::from_bits(a[i].to_bits() << 23) }

        // It takes any unsigned byte.
        fn dot_small(sums: [i32; LANES], weights: [u32; LANES], inputs: [i8; 4]) -> [i32; LANES] {
            let product = |at: usize| (weights[i] >> (8 * at) & 0xff) as i32 * i32::from(inputs[at]);
            sums[i] + product(0) + product(1) + product(2) + product(3)
        }
        fn carry(sums: [i32; LANES], partial: [i32; LANES]) -> [i32; LANES] { sums[i] + partial[i] }
        fn to_floats(sums: [i32; LANES]) -> Lanes { sums[i] as f32 }

        fn bits(quads: &WeightQuads, from: i32, to: i32, mask: u8) -> [u32; LANES] {
            u32::from_le_bytes(quads[i]).rotate_right((from - to) as u32 & 31) & u32::from_le_bytes([mask; 4])
        }
        fn or(a: [u32; LANES], b: [u32; LANES]) -> [u32; LANES] { a[i] | b[i] }

        fn widen_pairs(pairs: &Pairs<i8>) -> Pairs<i16> { pairs[i].map(i16::from) }
        fn dot_pairs(sums: [i32; LANES], pairs: Pairs<i16>, by: [i16; 2]) -> [i32; LANES] {
            let product = |at: usize| i32::from(pairs[i][at]) * i32::from(by[at]);
            sums[i].wrapping_add(product(0)).wrapping_add(product(1))
        }
    }

    fn run(self, kernel: impl Kernel) {
        kernel.run(self);
    }

    #[inline(always)]
    fn dots<const ROWS: usize>(self, sums: &mut [Self::Ints; ROWS], weights: &WeightQuads, inputs: [&[i8; 4]; ROWS]) {
        for row in 0..ROWS {
            sums[row] = self.dot_small(sums[row], weights.map(u32::from_le_bytes), *inputs[row]);
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    #[inline(always)]
    fn load_f16(self, lanes: &[f16; LANES]) -> Lanes {
        let mut floats = [0.0; LANES];
        lanes.convert_to_f32_slice(&mut floats);
        floats
    }

    #[inline(always)]
    fn sum(self, a: Lanes) -> f32 {
        a.iter().sum()
    }

    #[inline(always)]
    fn largest(self, a: Lanes) -> f32 {
        a.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn dot_start(self, correction: i32) -> [i32; LANES] {
        [correction; LANES]
    }
}
