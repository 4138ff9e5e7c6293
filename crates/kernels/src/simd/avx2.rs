use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::{Kernel, LANES, Lanes, Simd, WEIGHT_OFFSET, WeightQuads, intrinsics};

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

    pub fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled(simd: Avx2, kernel: impl Kernel) {
            kernel.run(simd);
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(self, kernel) }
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

impl Simd for Avx2 {
    type Floats = Floats;
    type Ints = Ints;
    type Weights = Ints;

    const MATMUL_ROWS: usize = 3;
    const ATTENTION_ROWS: usize = 3;
    const ATTENTION_WIDTH: usize = 2;

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Floats {
        cast(*lanes)
    }

    #[inline(always)]
    fn to_lanes(self, a: Floats) -> Lanes {
        cast(a)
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

        fn load_weights(quads: &WeightQuads) -> Ints {
            halves!(_mm256_xor_si256, cast::<_, Ints>(*quads), [_mm256_set1_epi8(WEIGHT_OFFSET as i8); 2])
        }
        fn dot_start(_correction: i32) -> Ints { [_mm256_setzero_si256(); 2] }
        // `maddubs` saturates at 16 bits, which offset weights would reach. So the weights are signed
        // here, and take over the inputs' signs.
        fn dot(sums: Ints, weights: Ints, inputs: [i8; 4]) -> Ints {
            let inputs = _mm256_set1_epi32(cast(inputs));
            let signed = halves!(_mm256_sign_epi8, weights, [inputs; 2]);
            let pairs = halves!(_mm256_maddubs_epi16, [_mm256_abs_epi8(inputs); 2], signed);
            let quads = halves!(_mm256_madd_epi16, pairs, [_mm256_set1_epi16(1); 2]);
            halves!(_mm256_add_epi32, sums, quads)
        }
        fn to_floats(sums: Ints) -> Floats { halves!(_mm256_cvtepi32_ps, sums) }

        fn bits(quads: &WeightQuads, from: i32, to: i32, mask: u8) -> Ints {
            let lowered = halves!(_mm256_srl_epi32, cast::<_, Ints>(*quads), [_mm_cvtsi32_si128((from - to).max(0)); 2]);
            let moved = halves!(_mm256_sll_epi32, lowered, [_mm_cvtsi32_si128((to - from).max(0)); 2]);
            halves!(_mm256_and_si256, moved, [_mm256_set1_epi8(mask as i8); 2])
        }
        fn or(a: Ints, b: Ints) -> Ints { halves!(_mm256_or_si256, a, b) }
        fn dot_small(sums: Ints, weights: Ints, inputs: [i8; 4]) -> Ints {
            let pairs = halves!(_mm256_maddubs_epi16, weights, [_mm256_set1_epi32(cast(inputs)); 2]);
            halves!(_mm256_add_epi32, sums, halves!(_mm256_madd_epi16, pairs, [_mm256_set1_epi16(1); 2]))
        }
    }
}
