//! The pieces that every architecture is made of.

use aloft_types::arithmetic::{Activation, BLOCK, Clamp, Encoding};

pub type NameAndShape = (String, Vec<usize>);

/// One matrix product, over the rows of one or more stored matrices.
#[derive(Debug, Clone, PartialEq)]
pub struct Linear {
    /// Each matrix's name, less `.weight`, and its row count.
    pub parts: Vec<(String, usize)>,
    pub inputs: usize,
    pub bias: bool,
    pub activation: Option<Activation>,
    /// Only the first half of the rows is activated, and it multiplies the second.
    pub gated: bool,
    pub role: Role,
    /// What holds it as its file has it.
    pub stored: Encoding,
}

/// How much a matrix loses by rounding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Ordinary,
    /// Gives the queries, keys and values.
    Attention,
    MlpOutput,
    Logits,
    /// It is small, and one wrong bit changes much.
    Exact,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Norm {
    /// Less `.weight`. `None` for one whose weights are all 1.
    pub name: Option<String>,
    pub width: usize,
    pub epsilon: f32,
    /// It is a layer norm, and not one by root mean square.
    pub is_centred: bool,
    pub bias: bool,
    /// A weight is `scale * (stored + offset)`.
    pub offset: f32,
    pub scale: f32,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Mlp {
    pub up: Linear,
    /// Takes the place of an activation and a gate in `up`.
    pub clamp: Option<Clamp>,
    pub down: Linear,
}

impl Linear {
    pub(crate) fn new(parts: impl IntoIterator<Item = (String, usize)>, inputs: usize, bias: bool) -> Self {
        let parts = parts.into_iter().collect();
        Self { parts, inputs, bias, activation: None, gated: false, role: Role::Ordinary, stored: Encoding::F32 }
    }

    pub(super) fn table(name: &str, rows: usize, inputs: usize, role: Role) -> Self {
        Self::new([(name.into(), rows)], inputs, false).in_role(role)
    }

    pub(crate) fn in_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// That of its first part, which no other of a model's has.
    pub fn name(&self) -> &str {
        &self.parts[0].0
    }

    pub fn rows(&self) -> usize {
        self.parts.iter().map(|(_, rows)| rows).sum()
    }

    pub fn weights(&self) -> impl Iterator<Item = NameAndShape> {
        self.parts.iter().map(|(name, rows)| (format!("{name}.weight"), vec![*rows, self.inputs]))
    }

    pub fn biases(&self) -> impl Iterator<Item = NameAndShape> {
        self.parts.iter().filter(|_| self.bias).map(|(name, rows)| (format!("{name}.bias"), vec![*rows]))
    }

    pub(crate) fn size(&self) -> u64 {
        (self.rows() * self.inputs) as u64
    }

    /// Its rows and its inputs are both padded to whole blocks.
    pub fn bytes(&self, encoding: Encoding) -> u64 {
        (self.rows().next_multiple_of(BLOCK) * self.inputs.div_ceil(BLOCK) * encoding.block_bytes()) as u64
    }
}

impl Norm {
    pub(super) fn rms(name: String, width: usize, epsilon: f32) -> Self {
        Self { name: Some(name), width, epsilon, is_centred: false, bias: false, offset: 0.0, scale: 1.0 }
    }

    pub fn weight(&self) -> Option<NameAndShape> {
        self.tensor("weight")
    }

    pub fn bias(&self) -> Option<NameAndShape> {
        self.tensor("bias").filter(|_| self.bias)
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = NameAndShape> {
        self.weight().into_iter().chain(self.bias())
    }

    fn tensor(&self, suffix: &str) -> Option<NameAndShape> {
        self.name.as_ref().map(|name| (format!("{name}.{suffix}"), vec![self.width]))
    }
}

impl Mlp {
    pub(super) fn linears(&self) -> [&Linear; 2] {
        [&self.up, &self.down]
    }

    pub(super) fn size(&self) -> u64 {
        self.up.size() + self.down.size()
    }
}
