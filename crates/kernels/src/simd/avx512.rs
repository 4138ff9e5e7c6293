use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::{Kernel, LANES, Lanes, Pairs, Simd, WeightQuads, intrinsics};

#[derive(Debug, Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    type Floats = __m512;
    type Ints = __m512i;
    type Weights = __m512i;

    const FLOAT_ROWS: usize = 6;
    const INT_ROWS: usize = 6;
    const HAS_WIDE_TILES: bool = true;
    const ATTENTION_ROWS: usize = 6;
    const ATTENTION_WIDTH: usize = 4;

    fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        fn enabled(simd: Avx512, kernel: impl Kernel) {
            kernel.run(simd);
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(self, kernel) }
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> __m512 {
        cast(*lanes)
    }

    #[inline(always)]
    fn to_lanes(self, a: __m512) -> Lanes {
        cast(a)
    }

    #[inline(always)]
    fn dots<const ROWS: usize>(self, sums: &mut [__m512i; ROWS], weights: &WeightQuads, inputs: [&[i8; 4]; ROWS]) {
        for row in 0..ROWS {
            sums[row] = self.dot_small(sums[row], cast(*weights), *inputs[row]);
        }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load_f16(lanes: &[f16; LANES]) -> __m512 { _mm512_cvtph_ps(cast(*lanes)) }
        fn load_bf16(lanes: &[bf16; LANES]) -> __m512 { cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(*lanes)))) }
        fn to_f16(a: __m512) -> [f16; LANES] { cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)) }
        fn to_i8(a: __m512) -> [i8; LANES] { cast(_mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(a))) }
        fn round_to_i16(a: __m512) -> [i16; LANES] { cast(_mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(a))) }

        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn low_bits_to_exponent(a: __m512) -> __m512 { cast(_mm512_slli_epi32::<23>(cast(a))) }
        fn sum(a: __m512) -> f32 { _mm512_reduce_add_ps(a) }
        fn largest(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }

        fn dot_start(correction: i32) -> __m512i { _mm512_set1_epi32(correction) }
        // It takes any unsigned byte.
        fn dot_small(sums: __m512i, weights: __m512i, inputs: [i8; 4]) -> __m512i {
            _mm512_dpbusd_epi32(sums, weights, _mm512_set1_epi32(cast(inputs)))
        }
        fn carry(sums: __m512i, partial: __m512i) -> __m512i { _mm512_add_epi32(sums, partial) }
        fn to_floats(sums: __m512i) -> __m512 { _mm512_cvtepi32_ps(sums) }

        fn bits(quads: &WeightQuads, from: i32, to: i32, mask: u8) -> __m512i {
            let moved = _mm512_rorv_epi32(cast(*quads), _mm512_set1_epi32((from - to) & 31));
            _mm512_and_si512(moved, _mm512_set1_epi8(mask as i8))
        }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }

        fn widen_pairs(pairs: &Pairs<i8>) -> Pairs<i16> { cast(_mm512_cvtepi8_epi16(cast(*pairs))) }
        fn dot_pairs(sums: __m512i, pairs: Pairs<i16>, by: [i16; 2]) -> __m512i {
            _mm512_dpwssd_epi32(sums, cast(pairs), _mm512_set1_epi32(cast(by)))
        }
    }
}
