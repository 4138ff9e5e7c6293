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
    /// This many on either side of its own.
    Around(usize),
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
            Self::Around(size) => position.saturating_sub(size)..length.min(position + size + 1),
            Self::Everywhere => 0..length,
        }
    }
}

/// How the product of a query and a key becomes a score, and what the scores share their softmax with.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Scoring {
    pub scale: f32,
    pub growth: Option<Growth>,
    /// Scores approach this, along a `tanh`.
    pub cap: Option<f32>,
    /// Each head's score for a position that has no value. It may be empty.
    pub sinks: Vec<f32>,
    /// For each head, what is added for a key at each offset from its query, up to [`FARTHEST_BIAS`] either way. It may be empty.
    pub offset_biases: Vec<[f32; 2 * FARTHEST_BIAS + 1]>,
}

/// Farther keys have the bias of this distance.
pub const FARTHEST_BIAS: usize = 128;

/// Llama 4's attention temperature: the scale grows with the logarithm of the intervals before a query.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Growth {
    pub rate: f32,
    pub interval: usize,
}

impl Scoring {
    pub fn scaled(scale: f32) -> Self {
        Self { scale, ..Self::default() }
    }

    #[inline(always)]
    pub fn scale_at(&self, position: usize) -> f32 {
        let Some(Growth { rate, interval }) = self.growth else { return self.scale };
        // In f64, so that the rounding to f32 hides the differences between C libraries.
        self.scale * (1.0 + rate * ((position / interval) as f64).ln_1p() as f32)
    }

    #[inline(always)]
    pub fn bias(&self, head: usize, query: usize, key: usize) -> f32 {
        let offset = (key + FARTHEST_BIAS).saturating_sub(query).min(2 * FARTHEST_BIAS);
        self.offset_biases.get(head).map_or(0.0, |biases| biases[offset])
    }
}

/// How one layer attends in one step.
#[derive(Debug, Clone, Copy)]
pub struct Attending<'a> {
    /// Its place in the KV cache.
    pub layer: usize,
    /// Otherwise an earlier layer has stored this step's keys and values there.
    pub stores: bool,
    pub reach: Reach,
    pub scoring: &'a Scoring,
    /// For each row, the cosines and then the sines that turn a head's first dimensions. It may be empty.
    pub rotations: &'a [f32],
}

/// A state is made of vectors of this many numbers, and each head is padded to whole vectors.
pub const STATE_LANES: usize = 16;

/// The heads of a linear-attention layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeltaHeads {
    /// As many as there are heads of queries. It divides `values`.
    pub keys: usize,
    pub values: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Of the convolution over each number's latest positions.
    pub taps: usize,
    /// Value heads take the key heads in turn, as in GGUF. Otherwise neighbours share one.
    pub is_tiled: bool,
}

impl DeltaHeads {
    /// The numbers in a token's queries, keys and values.
    pub fn channels(&self) -> usize {
        2 * self.keys * self.key_dim + self.values * self.value_dim
    }

    pub fn key_head_of(&self, value_head: usize) -> usize {
        if self.is_tiled { value_head % self.keys } else { value_head / (self.values / self.keys) }
    }

    /// The vectors that a token's queries, keys and values fill.
    pub fn channel_vectors(&self) -> usize {
        2 * self.keys * self.key_dim.div_ceil(STATE_LANES) + self.values * self.value_dim.div_ceil(STATE_LANES)
    }

    /// A state is the convolution's latest inputs, and a matrix for each value head.
    pub fn state_vectors(&self) -> usize {
        (self.taps - 1) * self.channel_vectors() + self.values * self.value_dim.div_ceil(STATE_LANES) * self.key_dim
    }
}

/// One layer of linear attention, by the gated delta rule (Yang, Kautz and Hatamizadeh, 2024).
///
/// Queries, keys and values go through a causal convolution and SiLU, and the first two are scaled to unit length. At each
/// token a head's matrix `S` decays, and then takes `S += k (v - Sᵀk)ᵀ * strength`. The output `Sᵀq` is normed, and gated.
#[derive(Debug, Clone, PartialEq)]
pub struct DeltaRule {
    pub heads: DeltaHeads,
    /// Its place among the layers that keep a state.
    pub slot: usize,
    /// For each tap from the oldest on, a weight for each channel.
    pub convolution: Vec<f32>,
    /// A head decays by `exp(-exp(log_decay) * softplus(time step + bias))`.
    pub log_decays: Vec<f32>,
    pub step_biases: Vec<f32>,
    pub norm_weight: Vec<f32>,
    pub norm_epsilon: f32,
}

impl DeltaRule {
    /// Added to the squared length of a query or a key.
    pub const LENGTH_EPSILON: f32 = 1e-6;

    /// A head's writing strength and its decay, from one token's `rates`.
    pub fn strength_and_decay(&self, rates: &[f32], head: usize) -> [f32; 2] {
        // In f64, so that the rounding to f32 hides the differences between C libraries.
        let step = f64::from(rates[self.heads.values + head] + self.step_biases[head]);
        let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
        let strength = (1.0 + f64::from(-rates[head]).exp()).recip();
        [strength as f32, (-f64::from(self.log_decays[head]).exp() * softplus).exp() as f32]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Gelu,
    /// GELU by its approximation with `tanh`.
    GeluTanh,
}

/// gpt-oss's gating: `(up + 1) * gate * sigmoid(alpha * gate)`, with `gate` at most `limit`, and `up` within it either way.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Clamp {
    pub alpha: f32,
    pub limit: f32,
}
