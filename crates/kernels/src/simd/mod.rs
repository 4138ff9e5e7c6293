//! Sixteen-lane vectors on each instruction set. A kernel is written once, against [`Simd`].

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod element;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use half::{bf16, f16};

pub use element::Element;
pub use isa::Isa;

pub const LANES: usize = 16;
pub type Lanes = [f32; LANES];

/// Four 8-bit weights for each lane, each stored as its value plus [`WEIGHT_OFFSET`].
pub type WeightQuads = [[u8; 4]; LANES];
/// VNNI multiplies unsigned bytes by signed ones, so weights are stored unsigned.
pub const WEIGHT_OFFSET: u8 = 128;

/// Two numbers for each lane.
pub type Pairs<T> = [[T; 2]; LANES];

/// The most rows, and vectors across, that any ISA's tile holds.
pub const MAX_TILE_ROWS: usize = 6;
pub const MAX_TILE_WIDTH: usize = 4;

/// A value of an implementing type proves that the CPU has its instructions.
pub trait Simd: Copy + Sync {
    type Floats: Copy;
    type Ints: Copy;
    type Weights: Copy;

    /// Tile sizes that fit this ISA's registers. They change speed, never results.
    const FLOAT_ROWS: usize;
    const INT_ROWS: usize;
    /// Whether a tile of whole numbers covers both panels at once.
    const HAS_WIDE_TILES: bool;
    const ATTENTION_ROWS: usize;
    const ATTENTION_WIDTH: usize;
    /// How often [`Self::dot_small`] may add 4-bit weights to one partial sum.
    const SMALL_DOTS: usize = usize::MAX;

    /// Whether a partial sum is two of 16 bits, each of which takes two neighbouring products at a time, and wraps. Those
    /// two products saturate, so with 8-bit weights their inputs may add up to at most ±128.
    const HAS_SHORT_SUMS: bool = false;

    /// Runs a kernel with this ISA's instructions.
    fn run(self, kernel: impl Kernel);

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, lanes: &Lanes) -> Self::Floats;
    fn load_f16(self, lanes: &[f16; LANES]) -> Self::Floats;
    fn load_bf16(self, lanes: &[bf16; LANES]) -> Self::Floats;
    fn to_lanes(self, a: Self::Floats) -> Lanes;
    fn to_f16(self, a: Self::Floats) -> [f16; LANES];
    /// Each lane must hold a whole number that fits.
    fn to_i8(self, a: Self::Floats) -> [i8; LANES];
    /// Each lane must fit.
    fn round_to_i16(self, a: Self::Floats) -> [i16; LANES];

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// Shifts each lane's lowest bits up into the exponent field.
    fn low_bits_to_exponent(self, a: Self::Floats) -> Self::Floats;
    fn sum(self, a: Self::Floats) -> f32;
    fn largest(self, a: Self::Floats) -> f32;

    /// Starts integer dot products. `correction` is the inputs' sum times `-WEIGHT_OFFSET`, for ISAs
    /// that multiply the weights as they are stored.
    fn dot_start(self, correction: i32) -> Self::Ints;
    /// For each row, adds to each lane the dot product of its four weights with that row's inputs.
    fn dots<const ROWS: usize>(self, sums: &mut [Self::Ints; ROWS], weights: &WeightQuads, inputs: [&[i8; 4]; ROWS]);
    fn to_floats(self, sums: Self::Ints) -> Self::Floats;

    /// Each byte's bits from `from` up, moved to `to` and cut down to `mask`.
    fn bits(self, quads: &WeightQuads, from: i32, to: i32, mask: u8) -> Self::Weights;
    fn or(self, a: Self::Weights, b: Self::Weights) -> Self::Weights;
    /// A dot product with weights that are plain numbers, into partial sums. All ISAs take weights under 64.
    fn dot_small(self, partial: Self::Ints, weights: Self::Weights, inputs: [i8; 4]) -> Self::Ints;
    fn carry(self, sums: Self::Ints, partial: Self::Ints) -> Self::Ints;

    fn widen_pairs(self, pairs: &Pairs<i8>) -> Pairs<i16>;
    /// Adds to each lane the dot product of its pair with `by`.
    fn dot_pairs(self, sums: Self::Ints, pairs: Pairs<i16>, by: [i16; 2]) -> Self::Ints;

    /// Rounds to the nearest whole number. Holds below 2^22.
    #[inline(always)]
    fn round(self, a: Self::Floats) -> Self::Floats {
        self.sub(self.add(a, self.splat(ROUNDER)), self.splat(ROUNDER))
    }

    /// `e^a`, to about two ulps, and exactly zero from -88 down.
    #[inline(always)]
    fn exp(self, a: Self::Floats) -> Self::Floats {
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = -2.121_944_4e-4;
        const EXPONENT_BIAS: f32 = 127.0;
        let a = self.min(self.splat(88.0), self.max(self.splat(-88.0), a));
        // a = n ln 2 + r. The rounding leaves n, plus the bias, in the sum's lowest bits.
        let rounder = self.splat(ROUNDER + EXPONENT_BIAS);
        let biased = self.mul_add(a, self.splat(std::f32::consts::LOG2_E), rounder);
        let n = self.sub(biased, rounder);
        let r = self.mul_add(n, self.splat(-LN_2_LOW), self.mul_add(n, self.splat(-LN_2_HIGH), a));
        let mut series = self.splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.mul_add(series, r, self.splat(coefficient));
        }
        self.mul(series, self.low_bits_to_exponent(biased))
    }
}

/// Adding 1.5 × 2^23 pushes every fractional bit out of an f32.
const ROUNDER: f32 = 12_582_912.0;

/// Work to be compiled once for each ISA. `run` and all that it calls must be `#[inline(always)]`,
/// or they are compiled without the ISA's instructions.
pub trait Kernel {
    fn run<S: Simd>(self, simd: S);
}

pub const CACHE_LINE: usize = 64;

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every 64-bit Arm CPU has this instruction, and a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Evaluates `$body` with `$rows`, from 1 to [`MAX_TILE_ROWS`], as the constant `$name`.
macro_rules! with_const_rows {
    ($rows:expr, $name:ident => $body:expr) => {
        with_const_rows!($rows, $name => $body, 1 2 3 4 5 6)
    };
    ($rows:expr, $name:ident => $body:expr, $($count:literal)*) => {
        match $rows {
            $($count => {
                const $name: usize = $count;
                $body
            })*
            rows => unreachable!("no tile has {rows} rows"),
        }
    };
}
pub(crate) use with_const_rows;

/// A loop that is written out in full, so that its index is a constant. The compiler gives up on long bodies.
macro_rules! unrolled {
    (for $name:ident in [$($value:literal),*] $body:block) => {$({
        let $name: usize = $value;
        $body
    })*};
}
pub(crate) use unrolled;

/// Defines [`Simd`] methods whose bodies are the implementing ISA's intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $result {
            // SAFETY: `self` exists only on a CPU that has these instructions, and none of them takes
            // a pointer.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

#[cfg(test)]
mod tests {
    use super::*;

    struct Exp<'a>(&'a mut Lanes);

    impl Kernel for Exp<'_> {
        fn run<S: Simd>(self, simd: S) {
            *self.0 = simd.to_lanes(simd.exp(simd.load(self.0)));
        }
    }

    #[test]
    fn exp_is_accurate_and_masks_to_zero() {
        for isa in Isa::available() {
            for step in -860..860 {
                let inputs: Lanes = std::array::from_fn(|lane| step as f32 / 10.0 + lane as f32 / 160.0);
                let mut outputs = inputs;
                isa.run(Exp(&mut outputs));
                for (input, output) in inputs.into_iter().zip(outputs) {
                    assert!((output / input.exp() - 1.0).abs() < 5e-7, "{isa:?}: exp({input}) = {output}");
                }
            }
            let mut masked = [f32::NEG_INFINITY; LANES];
            isa.run(Exp(&mut masked));
            assert_eq!(masked, [0.0; LANES]);
        }
    }
}
