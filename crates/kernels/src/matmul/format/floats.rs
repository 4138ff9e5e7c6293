use std::marker::PhantomData;

use aloft_types::arithmetic::BLOCK;

use super::{Format, PANELS, Values};
use crate::simd::{Element, LANES, Simd};

/// Weights are stored as `E`, and multiplied in f32.
pub struct Floats<E>(PhantomData<E>);

impl<E: Element> Format for Floats<E> {
    type Block = [[[E; LANES]; PANELS]; BLOCK];
    type Input<S: Simd> = Values;

    fn tile_rows<S: Simd>() -> usize {
        S::FLOAT_ROWS
    }

    #[inline(always)]
    fn pack<S: Simd>(simd: S, weights: &Values, block: &mut Self::Block, panel: usize, lane: usize) {
        for (half, weights) in weights.as_chunks().0.iter().enumerate() {
            let narrowed = E::narrow(simd, weights);
            for at in 0..LANES {
                block[half * LANES + at][panel][lane] = narrowed[at];
            }
        }
    }

    fn unpack(block: &Self::Block, panel: usize, lane: usize) -> Values {
        std::array::from_fn(|at| block[at][panel][lane].to_f32())
    }

    #[inline(always)]
    fn prepare<S: Simd>(_: S, inputs: &Values) -> Values {
        *inputs
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize>(
        simd: S,
        block: &Self::Block,
        inputs: [&Values; ROWS],
        sums: &mut [[S::Floats; PANELS]; ROWS],
    ) {
        for at in 0..BLOCK {
            for panel in 0..PANELS {
                let weights = E::widen(simd, &block[at][panel]);
                for row in 0..ROWS {
                    sums[row][panel] = simd.mul_add(weights, simd.splat(inputs[row][at]), sums[row][panel]);
                }
            }
        }
    }
}
