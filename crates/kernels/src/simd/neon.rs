//! The dot product and half-precision intrinsics are not yet stable, so those three instructions are spelt out.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;
use half::{bf16, f16};

use super::{Kernel, LANES, Lanes, Pairs, Simd, WEIGHT_OFFSET, WeightQuads, intrinsics};

type Floats = [float32x4_t; 4];
type Ints = [int32x4_t; 4];
type Bytes = [uint8x16_t; 4];

#[derive(Debug, Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// Applies a four-lane intrinsic to each quarter of its arguments.
macro_rules! quarters {
    ($intrinsic:expr, $($arg:expr),*) => {
        [$intrinsic($($arg[0]),*), $intrinsic($($arg[1]),*), $intrinsic($($arg[2]),*), $intrinsic($($arg[3]),*)]
    };
}

#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sums: int32x4_t, weights: uint8x16_t, inputs: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) weights, in(vreg) inputs, options(pure, nomem, nostack));
    }
    sums
}

#[inline(always)]
fn from_halves(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: every 64-bit Arm CPU has it, and it touches only these registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

#[inline(always)]
fn to_halves(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: as in `from_halves`.
    unsafe { asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack)) };
    halves
}

impl Simd for Neon {
    type Floats = Floats;
    type Ints = Ints;
    type Weights = Bytes;

    const FLOAT_ROWS: usize = 3;
    const INT_ROWS: usize = 6;
    const HAS_WIDE_TILES: bool = false;
    const ATTENTION_ROWS: usize = 6;
    const ATTENTION_WIDTH: usize = 1;

    fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "dotprod")]
        fn enabled(simd: Neon, kernel: impl Kernel) {
            kernel.run(simd);
        }
        // SAFETY: `detect` found this feature.
        unsafe { enabled(self, kernel) }
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Floats {
        cast(*lanes)
    }

    #[inline(always)]
    fn load_f16(self, lanes: &[f16; LANES]) -> Floats {
        quarters!(from_halves, cast::<_, [uint16x4_t; 4]>(*lanes))
    }

    #[inline(always)]
    fn to_lanes(self, a: Floats) -> Lanes {
        cast(a)
    }

    #[inline(always)]
    fn to_f16(self, a: Floats) -> [f16; LANES] {
        cast(quarters!(to_halves, a))
    }

    #[inline(always)]
    fn dots<const ROWS: usize>(self, sums: &mut [Ints; ROWS], weights: &WeightQuads, inputs: [&[i8; 4]; ROWS]) {
        // SAFETY: every 64-bit Arm CPU has these, and neither takes a pointer.
        let signed = unsafe { quarters!(veorq_u8, cast::<_, Bytes>(*weights), [vdupq_n_u8(WEIGHT_OFFSET); 4]) };
        for row in 0..ROWS {
            sums[row] = self.dot_small(sums[row], signed, *inputs[row]);
        }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 4] }
        fn load_bf16(lanes: &[bf16; LANES]) -> Floats { cast(quarters!(vshll_n_u16::<16>, cast::<_, [uint16x4_t; 4]>(*lanes))) }
        fn to_i8(a: Floats) -> [i8; LANES] {
            let [a, b, c, d] = quarters!(vmovn_s32, quarters!(vcvtq_s32_f32, a));
            cast([vmovn_s16(vcombine_s16(a, b)), vmovn_s16(vcombine_s16(c, d))])
        }
        fn round_to_i16(a: Floats) -> [i16; LANES] { cast(quarters!(vqmovn_s32, quarters!(vcvtnq_s32_f32, a))) }

        fn add(a: Floats, b: Floats) -> Floats { quarters!(vaddq_f32, a, b) }
        fn sub(a: Floats, b: Floats) -> Floats { quarters!(vsubq_f32, a, b) }
        fn mul(a: Floats, b: Floats) -> Floats { quarters!(vmulq_f32, a, b) }
        fn div(a: Floats, b: Floats) -> Floats { quarters!(vdivq_f32, a, b) }
        fn min(a: Floats, b: Floats) -> Floats { quarters!(vminq_f32, a, b) }
        fn max(a: Floats, b: Floats) -> Floats { quarters!(vmaxq_f32, a, b) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { quarters!(vfmaq_f32, c, a, b) }
        fn low_bits_to_exponent(a: Floats) -> Floats { cast(quarters!(vshlq_n_s32::<23>, cast::<_, Ints>(a))) }
        fn sum(a: Floats) -> f32 { vaddvq_f32(vaddq_f32(vaddq_f32(a[0], a[1]), vaddq_f32(a[2], a[3]))) }
        fn largest(a: Floats) -> f32 { vmaxvq_f32(vmaxq_f32(vmaxq_f32(a[0], a[1]), vmaxq_f32(a[2], a[3]))) }

        fn dot_start(_correction: i32) -> Ints { [vdupq_n_s32(0); 4] }
        fn to_floats(sums: Ints) -> Floats { quarters!(vcvtq_f32_s32, sums) }

        fn bits(quads: &WeightQuads, from: i32, to: i32, mask: u8) -> Bytes {
            let moved = quarters!(vshlq_u8, cast::<_, Bytes>(*quads), [vdupq_n_s8((to - from) as i8); 4]);
            quarters!(vandq_u8, moved, [vdupq_n_u8(mask); 4])
        }
        fn or(a: Bytes, b: Bytes) -> Bytes { quarters!(vorrq_u8, a, b) }
        // It takes any signed byte.
        fn dot_small(sums: Ints, weights: Bytes, inputs: [i8; 4]) -> Ints {
            quarters!(signed_dot, sums, weights, [vdupq_n_s32(cast(inputs)); 4])
        }
        fn carry(sums: Ints, partial: Ints) -> Ints { quarters!(vaddq_s32, sums, partial) }

        fn widen_pairs(pairs: &Pairs<i8>) -> Pairs<i16> { cast(quarters!(vmovl_s8, cast::<_, [int8x8_t; 4]>(*pairs))) }
        fn dot_pairs(sums: Ints, pairs: Pairs<i16>, by: [i16; 2]) -> Ints {
            let [a, b, c, d]: [int16x8_t; 4] = cast(pairs);
            let firsts: [int16x4_t; 4] = cast([vuzp1q_s16(a, b), vuzp1q_s16(c, d)]);
            let seconds: [int16x4_t; 4] = cast([vuzp2q_s16(a, b), vuzp2q_s16(c, d)]);
            let sums = quarters!(vmlal_n_s16, sums, firsts, [by[0]; 4]);
            quarters!(vmlal_n_s16, sums, seconds, [by[1]; 4])
        }
    }
}
