use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use aloft_types::arithmetic::Activation;

use crate::simd::Simd;

#[inline(always)]
pub fn activate<S: Simd>(simd: S, activation: Activation, x: S::Floats) -> S::Floats {
    match activation {
        Activation::Silu => times_sigmoid(simd, x, x),
        // (1 + tanh z) / 2 is the sigmoid of 2z.
        Activation::GeluTanh => {
            let cubic = simd.mul_add(simd.mul(x, x), simd.splat(0.044_715), simd.splat(1.0));
            times_sigmoid(simd, x, simd.mul(simd.mul(x, cubic), simd.splat(FRAC_2_SQRT_PI * SQRT_2)))
        }
        Activation::Gelu => gelu(simd, x),
    }
}

#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, x: S::Floats, z: S::Floats) -> S::Floats {
    simd.div(x, simd.add(simd.splat(1.0), simd.exp(simd.sub(simd.splat(0.0), z))))
}

/// `max(x, 0) - |x| erfc(|x| / √2) / 2`, by Abramowitz and Stegun's formula 7.1.26.
#[inline(always)]
fn gelu<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    let magnitude = simd.max(x, simd.sub(zero, x));
    let t = simd.div(one, simd.mul_add(magnitude, simd.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
    let mut series = zero;
    for coefficient in [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = simd.mul(simd.add(series, simd.splat(coefficient)), t);
    }
    let erfc = simd.mul(series, simd.exp(simd.mul(simd.mul(x, x), simd.splat(-0.5))));
    simd.mul_add(simd.mul(magnitude, erfc), simd.splat(-0.5), simd.max(x, zero))
}
