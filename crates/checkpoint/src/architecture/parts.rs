//! The pieces that every architecture is made of.

use aloft_types::arithmetic::{Activation, BLOCK, Encoding};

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
    /// What holds it as a GGUF file has it.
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

/// By root mean square, or with a `bias` a layer norm.
#[derive(Debug, Clone, PartialEq)]
pub struct Norm {
    /// Less `.weight`.
    pub name: String,
    pub width: usize,
    pub epsilon: f32,
    pub bias: bool,
    /// Added to each stored weight.
    pub offset: f32,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Mlp {
    pub up: Linear,
    pub down: Linear,
}

impl Linear {
    pub(super) fn new(parts: impl IntoIterator<Item = (String, usize)>, inputs: usize, bias: bool) -> Self {
        let parts = parts.into_iter().collect();
        Self { parts, inputs, bias, activation: None, gated: false, role: Role::Ordinary, stored: Encoding::F32 }
    }

    pub(super) fn table(name: &str, rows: usize, inputs: usize, role: Role) -> Self {
        Self::new([(name.into(), rows)], inputs, false).in_role(role)
    }

    pub(super) fn in_role(self, role: Role) -> Self {
        Self { role, ..self }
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
    pub(crate) fn bytes(&self, encoding: Encoding) -> u64 {
        (self.rows().next_multiple_of(BLOCK) * self.inputs.div_ceil(BLOCK) * encoding.block_bytes()) as u64
    }
}

impl Norm {
    pub fn weight(&self) -> NameAndShape {
        (format!("{}.weight", self.name), vec![self.width])
    }

    pub fn bias(&self) -> Option<NameAndShape> {
        self.bias.then(|| (format!("{}.bias", self.name), vec![self.width]))
    }
}

impl Mlp {
    pub(super) fn linears(&self) -> [&Linear; 2] {
        [&self.up, &self.down]
    }
}
