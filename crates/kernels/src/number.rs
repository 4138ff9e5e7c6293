//! The numbers that attention and adapters multiply. A head, or an adapter's row, is stored as so many *steps* of one size, which is kept beside it.
//!
//! Whole numbers are multiplied two pairs at a time, so they go twice as fast as floats and need no widening. A 16-bit
//! head has a length of at most 2^15 steps. That makes it as exact as f16, and no product of two can overflow.

use bytemuck::Pod;

use crate::simd::{LANES, Lanes, Pairs, Simd};

pub trait Number: Pod + Send + Sync {
    /// What queries and softmax's weights become, to be multiplied with this.
    type Operand: Number;
    /// Two numbers for each lane.
    type Pairs: Pod + Send + Sync;
    type Sums<S: Simd>: Copy;

    /// The steps in a [`Self::magnitude`].
    const STEPS: f32;

    #[inline(always)]
    fn magnitude<S: Simd>(simd: S, head: &[Lanes]) -> f32 {
        let mut squares = simd.splat(0.0);
        for lanes in head {
            squares = simd.mul_add(simd.load(lanes), simd.load(lanes), squares);
        }
        simd.sum(squares).sqrt()
    }

    fn nearest<S: Simd>(simd: S, steps: S::Floats) -> [Self; LANES];
    fn place(pairs: &mut Self::Pairs, lane: usize, which: usize) -> &mut Self;

    fn zero<S: Simd>(simd: S) -> Self::Sums<S>;
    fn add_products<S: Simd>(
        simd: S,
        sums: Self::Sums<S>,
        pairs: &Self::Pairs,
        by: [Self::Operand; 2],
    ) -> Self::Sums<S>;
    fn to_floats<S: Simd>(simd: S, sums: Self::Sums<S>) -> S::Floats;

    /// Returns the size of a step.
    #[inline(always)]
    fn count_steps<S: Simd>(simd: S, values: &[Lanes], magnitude: f32, counts: &mut [[Self; LANES]]) -> f32 {
        let step = magnitude * Self::STEPS.recip();
        let inverse = simd.splat(if step.is_normal() { step.recip() } else { 0.0 });
        for at in 0..values.len() {
            counts[at] = Self::nearest(simd, simd.mul(simd.load(&values[at]), inverse));
        }
        step
    }
}

impl Number for f32 {
    type Operand = f32;
    type Pairs = [Lanes; 2];
    type Sums<S: Simd> = S::Floats;

    const STEPS: f32 = 1.0;

    #[inline(always)]
    fn nearest<S: Simd>(simd: S, steps: S::Floats) -> Lanes {
        simd.to_lanes(steps)
    }

    #[inline(always)]
    fn place(pairs: &mut [Lanes; 2], lane: usize, which: usize) -> &mut f32 {
        &mut pairs[which][lane]
    }

    #[inline(always)]
    fn zero<S: Simd>(simd: S) -> S::Floats {
        simd.splat(0.0)
    }

    #[inline(always)]
    fn add_products<S: Simd>(simd: S, sums: S::Floats, pairs: &[Lanes; 2], by: [f32; 2]) -> S::Floats {
        let sums = simd.mul_add(simd.load(&pairs[0]), simd.splat(by[0]), sums);
        simd.mul_add(simd.load(&pairs[1]), simd.splat(by[1]), sums)
    }

    #[inline(always)]
    fn to_floats<S: Simd>(_: S, sums: S::Floats) -> S::Floats {
        sums
    }
}

/// What the whole numbers have in common.
macro_rules! whole {
    () => {
        type Operand = i16;
        type Pairs = Pairs<Self>;
        type Sums<S: Simd> = S::Ints;

        const STEPS: f32 = Self::MAX as f32;

        #[inline(always)]
        fn place(pairs: &mut Pairs<Self>, lane: usize, which: usize) -> &mut Self {
            &mut pairs[lane][which]
        }

        #[inline(always)]
        fn zero<S: Simd>(simd: S) -> S::Ints {
            simd.dot_start(0)
        }

        #[inline(always)]
        fn to_floats<S: Simd>(simd: S, sums: S::Ints) -> S::Floats {
            simd.to_floats(sums)
        }
    };
}

impl Number for i16 {
    whole!();

    #[inline(always)]
    fn nearest<S: Simd>(simd: S, steps: S::Floats) -> [i16; LANES] {
        simd.round_to_i16(steps)
    }

    #[inline(always)]
    fn add_products<S: Simd>(simd: S, sums: S::Ints, pairs: &Pairs<i16>, by: [i16; 2]) -> S::Ints {
        simd.dot_pairs(sums, *pairs, by)
    }
}

impl Number for i8 {
    whole!();

    /// With so few steps none can be spared, and a head this coarse cannot overflow.
    #[inline(always)]
    fn magnitude<S: Simd>(simd: S, head: &[Lanes]) -> f32 {
        let mut squares = simd.splat(0.0);
        for lanes in head {
            squares = simd.max(squares, simd.mul(simd.load(lanes), simd.load(lanes)));
        }
        simd.largest(squares).sqrt()
    }

    #[inline(always)]
    fn nearest<S: Simd>(simd: S, steps: S::Floats) -> [i8; LANES] {
        simd.to_i8(simd.round(steps))
    }

    #[inline(always)]
    fn add_products<S: Simd>(simd: S, sums: S::Ints, pairs: &Pairs<i8>, by: [i16; 2]) -> S::Ints {
        simd.dot_pairs(sums, simd.widen_pairs(pairs), by)
    }
}
