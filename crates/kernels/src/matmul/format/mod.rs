//! How weights and inputs are laid out in each encoding, and the product of one block of each.
//!
//! A *panel* is 16 outputs, one to a lane. A *strip* is two panels, stored as a run of *blocks* that
//! each cover 32 inputs. A product reads a strip from start to end.

mod dispatch;
mod floats;
mod narrow;
mod q8;

use aloft_types::arithmetic::{BLOCK, Levels};
use bytemuck::{Pod, Zeroable};

pub(crate) use dispatch::with_format;
pub use floats::Floats;
pub use narrow::Narrow;
pub use q8::Q8;

use crate::simd::Simd;

pub const PANELS: usize = 2;
const QUADS: usize = BLOCK / 4;

/// Consecutive inputs of one row, or the weights that one output gives them.
pub type Values = [f32; BLOCK];

pub trait Format {
    type Block: Pod + Send + Sync;
    type Input<S: Simd>: Zeroable + Copy + Send + Sync;

    fn tile_rows<S: Simd>() -> usize {
        S::INT_ROWS
    }

    /// Each place of a zeroed block is packed once.
    fn pack<S: Simd>(simd: S, weights: &Values, block: &mut Self::Block, panel: usize, lane: usize);

    /// Takes a file's own levels, which must be of a kind that this format holds.
    #[inline(always)]
    fn adopt<S: Simd>(simd: S, levels: &Levels, block: &mut Self::Block, panel: usize, lane: usize) {
        Self::pack(simd, &levels.values(), block, panel, lane);
    }

    fn unpack(block: &Self::Block, panel: usize, lane: usize) -> Values;

    fn prepare<S: Simd>(simd: S, inputs: &Values) -> Self::Input<S>;

    /// Adds the block's contribution to the running sums of `ROWS` rows.
    fn accumulate<S: Simd, const ROWS: usize>(
        simd: S,
        block: &Self::Block,
        inputs: [&Self::Input<S>; ROWS],
        sums: &mut [[S::Floats; PANELS]; ROWS],
    );
}

/// Block `index` of `row`, with zeros past the row's end.
#[inline(always)]
pub fn block_of(row: &[f32], index: usize) -> Values {
    let rest = &row[index * BLOCK..];
    if let Some(whole) = rest.first_chunk() {
        return *whole;
    }
    let mut padded = [0.0; BLOCK];
    padded[..rest.len()].copy_from_slice(rest);
    padded
}
