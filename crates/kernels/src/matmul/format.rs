//! How weights and inputs are laid out at each precision, and the product of one block of each.
//!
//! A *panel* is 16 outputs, one to a lane. A *strip* is two panels, stored as a run of *blocks* that
//! each cover 32 inputs. A product reads a strip from start to end.

use bytemuck::{Pod, Zeroable, cast};
use half::f16;

use crate::simd::{LANES, Lanes, Simd, WEIGHT_OFFSET, WeightQuads};

pub const PANELS: usize = 2;
pub const BLOCK_INPUTS: usize = 32;
const QUADS: usize = BLOCK_INPUTS / 4;

/// Consecutive inputs of one row, or the weights that one output gives them.
pub type Values = [f32; BLOCK_INPUTS];

pub trait Format {
    type Block: Pod + Send + Sync;
    type Input: Pod + Send + Sync;

    fn pack<S: Simd>(simd: S, weights: &Values, block: &mut Self::Block, panel: usize, lane: usize);

    fn unpack(block: &Self::Block, panel: usize, lane: usize) -> Values;

    fn prepare<S: Simd>(simd: S, inputs: &Values) -> Self::Input;

    /// Adds the block's contribution to the running sums of `ROWS` rows.
    fn accumulate<S: Simd, const ROWS: usize>(
        simd: S,
        block: &Self::Block,
        inputs: [&Self::Input; ROWS],
        sums: &mut [[S::Floats; PANELS]; ROWS],
    );
}

pub struct F32;

impl Format for F32 {
    type Block = [[Lanes; PANELS]; BLOCK_INPUTS];
    type Input = Values;

    #[inline(always)]
    fn pack<S: Simd>(_: S, weights: &Values, block: &mut Self::Block, panel: usize, lane: usize) {
        for at in 0..BLOCK_INPUTS {
            block[at][panel][lane] = weights[at];
        }
    }

    fn unpack(block: &Self::Block, panel: usize, lane: usize) -> Values {
        std::array::from_fn(|at| block[at][panel][lane])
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
        for at in 0..BLOCK_INPUTS {
            for panel in 0..PANELS {
                let weights = simd.load(&block[at][panel]);
                for row in 0..ROWS {
                    sums[row][panel] = simd.mul_add(weights, simd.splat(inputs[row][at]), sums[row][panel]);
                }
            }
        }
    }
}

/// Weights and inputs are both whole numbers from -127 to 127, with a scale for each block.
pub struct Q8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q8Block {
    quads: [[WeightQuads; PANELS]; QUADS],
    scales: [[f16; LANES]; PANELS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q8Input {
    quads: [[i8; 4]; QUADS],
    scale: f32,
    /// See [`Simd::dot_start`].
    correction: i32,
}

impl Format for Q8 {
    type Block = Q8Block;
    type Input = Q8Input;

    #[inline(always)]
    fn pack<S: Simd>(simd: S, weights: &Values, block: &mut Q8Block, panel: usize, lane: usize) {
        // The weights are rounded against the scale as it is stored, and that is rounded up so that
        // the largest still fits.
        let exact = scale_of(simd, weights);
        let nearest = f16::from_f32(exact);
        let scale = f16::from_bits(nearest.to_bits() + u16::from(nearest.to_f32() < exact));
        let (quads, _) = quantize(simd, weights, scale.to_f32());
        for at in 0..QUADS {
            block.quads[at][panel][lane] = cast(cast::<_, u32>(quads[at]) ^ u32::from_ne_bytes([WEIGHT_OFFSET; 4]));
        }
        block.scales[panel][lane] = scale;
    }

    fn unpack(block: &Q8Block, panel: usize, lane: usize) -> Values {
        let scale = block.scales[panel][lane].to_f32();
        std::array::from_fn(|at| {
            (f32::from(block.quads[at / 4][panel][lane][at % 4]) - f32::from(WEIGHT_OFFSET)) * scale
        })
    }

    #[inline(always)]
    fn prepare<S: Simd>(simd: S, inputs: &Values) -> Q8Input {
        let scale = scale_of(simd, inputs);
        let (quads, sum) = quantize(simd, inputs, scale);
        Q8Input { quads, scale, correction: -sum * i32::from(WEIGHT_OFFSET) }
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize>(
        simd: S,
        block: &Q8Block,
        inputs: [&Q8Input; ROWS],
        sums: &mut [[S::Floats; PANELS]; ROWS],
    ) {
        let mut dots = [[simd.dot_start(0); PANELS]; ROWS];
        for row in 0..ROWS {
            dots[row] = [simd.dot_start(inputs[row].correction); PANELS];
        }
        for at in 0..QUADS {
            for panel in 0..PANELS {
                let weights = simd.load_weights(&block.quads[at][panel]);
                for row in 0..ROWS {
                    dots[row][panel] = simd.dot(dots[row][panel], weights, inputs[row].quads[at]);
                }
            }
        }
        for panel in 0..PANELS {
            let scales = simd.load_f16(&block.scales[panel]);
            for row in 0..ROWS {
                let scale = simd.mul(scales, simd.splat(inputs[row].scale));
                sums[row][panel] = simd.mul_add(simd.to_floats(dots[row][panel]), scale, sums[row][panel]);
            }
        }
    }
}

/// The step that makes the largest magnitude 127.
#[inline(always)]
fn scale_of<S: Simd>(simd: S, values: &Values) -> f32 {
    let [low, high]: [Lanes; 2] = cast(*values);
    let (low, high) = (simd.load(&low), simd.load(&high));
    let most_negative = simd.sub(simd.splat(0.0), simd.min(low, high));
    simd.largest(simd.max(simd.max(low, high), most_negative)) / 127.0
}

/// `values` in steps of `scale`, and their sum.
#[inline(always)]
fn quantize<S: Simd>(simd: S, values: &Values, scale: f32) -> ([[i8; 4]; QUADS], i32) {
    let inverse = simd.splat(if scale.is_normal() { scale.recip() } else { 0.0 });
    let [low, high]: [Lanes; 2] = cast(*values);
    let low = simd.round(simd.mul(simd.load(&low), inverse));
    let high = simd.round(simd.mul(simd.load(&high), inverse));
    (cast([simd.to_i8(low), simd.to_i8(high)]), simd.sum(simd.add(low, high)) as i32)
}

/// Block `index` of `row`, with zeros past the row's end.
#[inline(always)]
pub fn block_of(row: &[f32], index: usize) -> Values {
    let rest = &row[index * BLOCK_INPUTS..];
    if let Some(whole) = rest.first_chunk() {
        return *whole;
    }
    let mut padded = [0.0; BLOCK_INPUTS];
    padded[..rest.len()].copy_from_slice(rest);
    padded
}

/// Evaluates `$body` with `$name` as the [`Format`] of a precision.
macro_rules! with_format {
    ($precision:expr, $name:ident => $body:expr) => {
        match $precision {
            aloft_types::Precision::Q8 => {
                type $name = $crate::matmul::format::Q8;
                $body
            }
            aloft_types::Precision::F32 => {
                type $name = $crate::matmul::format::F32;
                $body
            }
        }
    };
}
pub(crate) use with_format;
