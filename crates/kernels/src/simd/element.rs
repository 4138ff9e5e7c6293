//! Floating-point numbers as weights are stored.

use bytemuck::Pod;
use half::{bf16, f16};

use super::{LANES, Lanes, Simd};

pub trait Element: Pod + Send + Sync {
    fn widen<S: Simd>(simd: S, stored: &[Self; LANES]) -> S::Floats;
    fn narrow<S: Simd>(simd: S, lanes: &Lanes) -> [Self; LANES];
    fn to_f32(self) -> f32;
}

impl Element for f32 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, stored: &Lanes) -> S::Floats {
        simd.load(stored)
    }

    #[inline(always)]
    fn narrow<S: Simd>(_: S, lanes: &Lanes) -> Lanes {
        *lanes
    }

    fn to_f32(self) -> f32 {
        self
    }
}

impl Element for f16 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, stored: &[f16; LANES]) -> S::Floats {
        simd.load_f16(stored)
    }

    /// Saturates, since one infinity would turn every output into NaN.
    #[inline(always)]
    fn narrow<S: Simd>(simd: S, lanes: &Lanes) -> [f16; LANES] {
        const LIMIT: f32 = f16::MAX.to_f32_const();
        simd.to_f16(simd.min(simd.splat(LIMIT), simd.max(simd.splat(-LIMIT), simd.load(lanes))))
    }

    fn to_f32(self) -> f32 {
        self.into()
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, stored: &[bf16; LANES]) -> S::Floats {
        simd.load_bf16(stored)
    }

    #[inline(always)]
    fn narrow<S: Simd>(_: S, lanes: &Lanes) -> [bf16; LANES] {
        lanes.map(bf16::from_f32)
    }

    fn to_f32(self) -> f32 {
        self.into()
    }
}
