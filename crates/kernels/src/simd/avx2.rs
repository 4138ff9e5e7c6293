use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::{Kernel, LANES, Lanes, Pairs, Simd, WeightQuads, intrinsics};

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

#[derive(Debug, Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

/// Applies an eight-lane intrinsic to both halves of its arguments.
macro_rules! halves {
    ($intrinsic:expr, $($arg:expr),*) => {
        [$intrinsic($($arg[0]),*), $intrinsic($($arg[1]),*)]
    };
}

/// Folds sixteen lanes into one with an eight-lane intrinsic.
macro_rules! fold {
    ($intrinsic:ident, $a:expr) => {{
        let eight = $intrinsic($a[0], $a[1]);
        let four = $intrinsic(eight, _mm256_permute2f128_ps::<1>(eight, eight));
        let two = $intrinsic(four, _mm256_permute_ps::<0b1110>(four));
        _mm256_cvtss_f32($intrinsic(two, _mm256_permute_ps::<1>(two)))
    }};
}

/// Keeps the compiler from regrouping a chain of sums into a tree, which has too many terms for the registers.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: it has no instructions.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

impl Simd for Avx2 {
    type Floats = Floats;
    type Ints = Ints;
    type Weights = Ints;

    const FLOAT_ROWS: usize = 3;
    const INT_ROWS: usize = 5;
    const HAS_WIDE_TILES: bool = false;
    const ATTENTION_ROWS: usize = 6;
    const ATTENTION_WIDTH: usize = 1;
    const SMALL_DOTS: usize = 8;
    const HAS_SHORT_SUMS: bool = true;

    fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled(simd: Avx2, kernel: impl Kernel) {
            kernel.run(simd);
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(self, kernel) }
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Floats {
        cast(*lanes)
    }

    #[inline(always)]
    fn to_lanes(self, a: Floats) -> Lanes {
        cast(a)
    }

    #[inline(always)]
    fn dots<const ROWS: usize>(self, sums: &mut [Ints; ROWS], weights: &WeightQuads, inputs: [&[i8; 4]; ROWS]) {
        for row in 0..ROWS {
            sums[row] = self.carry(sums[row], self.dot_small(self.dot_start(0), cast(*weights), *inputs[row]));
        }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn load_f16(lanes: &[f16; LANES]) -> Floats { halves!(_mm256_cvtph_ps, cast::<_, [__m128i; 2]>(*lanes)) }
        fn load_bf16(lanes: &[bf16; LANES]) -> Floats {
            cast(halves!(_mm256_slli_epi32::<16>, halves!(_mm256_cvtepu16_epi32, cast::<_, [__m128i; 2]>(*lanes))))
        }
        fn to_f16(a: Floats) -> [f16; LANES] { cast(halves!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>, a)) }
        fn to_i8(a: Floats) -> [i8; LANES] {
            let [a, b, c, d]: [__m128i; 4] = cast(halves!(_mm256_cvtps_epi32, a));
            cast(_mm_packs_epi16(_mm_packs_epi32(a, b), _mm_packs_epi32(c, d)))
        }
        fn round_to_i16(a: Floats) -> [i16; LANES] {
            let [low, high] = halves!(_mm256_cvtps_epi32, a);
            cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(low, high)))
        }

        fn add(a: Floats, b: Floats) -> Floats { halves!(_mm256_add_ps, a, b) }
        fn sub(a: Floats, b: Floats) -> Floats { halves!(_mm256_sub_ps, a, b) }
        fn mul(a: Floats, b: Floats) -> Floats { halves!(_mm256_mul_ps, a, b) }
        fn div(a: Floats, b: Floats) -> Floats { halves!(_mm256_div_ps, a, b) }
        fn min(a: Floats, b: Floats) -> Floats { halves!(_mm256_min_ps, a, b) }
        fn max(a: Floats, b: Floats) -> Floats { halves!(_mm256_max_ps, a, b) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { halves!(_mm256_fmadd_ps, a, b, c) }
        fn low_bits_to_exponent(a: Floats) -> Floats { cast(halves!(_mm256_slli_epi32::<23>, cast::<_, Ints>(a))) }
        fn sum(a: Floats) -> f32 { fold!(_mm256_add_ps, a) }
        fn largest(a: Floats) -> f32 { fold!(_mm256_max_ps, a) }

        fn dot_start(correction: i32) -> Ints { [_mm256_set1_epi32(correction); 2] }
        fn to_floats(sums: Ints) -> Floats { halves!(_mm256_cvtepi32_ps, sums) }

        fn bits(quads: &WeightQuads, from: i32, to: i32, mask: u8) -> Ints {
            let lowered = halves!(_mm256_srl_epi32, cast::<_, Ints>(*quads), [_mm_cvtsi32_si128((from - to).max(0)); 2]);
            let moved = halves!(_mm256_sll_epi32, lowered, [_mm_cvtsi32_si128((to - from).max(0)); 2]);
            halves!(_mm256_and_si256, moved, [_mm256_set1_epi8(mask as i8); 2])
        }
        fn or(a: Ints, b: Ints) -> Ints { halves!(_mm256_or_si256, a, b) }
        fn dot_small(partial: Ints, weights: Ints, inputs: [i8; 4]) -> Ints {
            let pairs = halves!(_mm256_maddubs_epi16, weights, [_mm256_set1_epi32(cast(inputs)); 2]);
            halves!(in_order, halves!(_mm256_add_epi16, partial, pairs))
        }
        fn carry(sums: Ints, partial: Ints) -> Ints {
            halves!(in_order, halves!(_mm256_add_epi32, sums, halves!(_mm256_madd_epi16, partial, [_mm256_set1_epi16(1); 2])))
        }

        fn widen_pairs(pairs: &Pairs<i8>) -> Pairs<i16> { cast(halves!(_mm256_cvtepi8_epi16, cast::<_, [__m128i; 2]>(*pairs))) }
        fn dot_pairs(sums: Ints, pairs: Pairs<i16>, by: [i16; 2]) -> Ints {
            let products = halves!(_mm256_madd_epi16, cast::<_, Ints>(pairs), [_mm256_set1_epi32(cast(by)); 2]);
            halves!(in_order, halves!(_mm256_add_epi32, sums, products))
        }
    }
}
