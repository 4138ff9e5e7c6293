//! What the code that describes a model and the code that computes it must agree on.

use std::ops::Range;

/// Weights are packed this many inputs at a time.
pub const BLOCK: usize = 32;

/// How one matrix is held in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    /// With a scale and an offset for each block.
    Q4,
    Q5,
    /// With a scale for each half of a block.
    Q4Halves,
    Q6Halves,
    /// With a scale for each block.
    Q8,
    F16,
    Bf16,
    F32,
}

impl Encoding {
    pub fn block_bytes(self) -> usize {
        match self {
            Self::Q4 | Self::Q4Halves => 16 + 4,
            Self::Q5 => 20 + 4,
            Self::Q6Halves => 24 + 4,
            Self::Q8 => 32 + 2,
            Self::F16 | Self::Bf16 => 64,
            Self::F32 => 128,
        }
    }
}

/// A block that a file has already quantized. A weight is `scale * level + offset`, by its half's own.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Levels {
    pub levels: [i8; BLOCK],
    pub scales: [f32; 2],
    pub offsets: [f32; 2],
}

impl Levels {
    pub fn values(&self) -> [f32; BLOCK] {
        let half = |at: usize| at / (BLOCK / 2);
        std::array::from_fn(|at| self.scales[half(at)] * f32::from(self.levels[at]) + self.offsets[half(at)])
    }
}

/// The positions that a query attends to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Its own and all before it.
    Causal,
    /// This many, ending with its own.
    Window(usize),
    /// Its whole sequence.
    Everywhere,
}

impl Reach {
    /// `length` is that of the sequence so far.
    #[inline(always)]
    pub fn of(self, position: usize, length: usize) -> Range<usize> {
        match self {
            Self::Causal => 0..position + 1,
            Self::Window(size) => (position + 1).saturating_sub(size)..position + 1,
            Self::Everywhere => 0..length,
        }
    }
}

/// How one layer attends in one step.
#[derive(Debug, Clone, Copy)]
pub struct Attending<'a> {
    /// Its place in the KV cache.
    pub layer: usize,
    pub reach: Reach,
    /// Of the products of queries and keys.
    pub scale: f32,
    /// For each row, the cosines and then the sines that turn a head's first dimensions. It may be empty.
    pub rotations: &'a [f32],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Gelu,
    /// GELU by its approximation with `tanh`.
    GeluTanh,
}
