//! How an encoder makes one embedding or one score of a text's rows.

use super::{Linear, NameAndShape, Norm};

#[derive(Debug, Clone, PartialEq)]
pub struct Readout {
    pub pooling: Pooling,
    /// What the pooled row goes through.
    pub stages: Vec<Stage>,
    pub is_score: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pooling {
    First,
    Last,
    Mean,
    Max,
    /// The mean of a row that is normalized next.
    Sum,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Stage {
    Linear(Linear),
    Tanh,
    Norm(Norm),
    /// To a length of 1.
    Normalize,
    /// To this many of its first numbers.
    Truncate(usize),
    /// To one token's logit, less another's.
    Logit {
        head: NameAndShape,
        token: usize,
        less: Option<usize>,
    },
}

impl Readout {
    pub fn embedding(pooling: Pooling) -> Self {
        Self { pooling, stages: Vec::new(), is_score: false }
    }

    pub fn score(pooling: Pooling, stages: Vec<Stage>) -> Self {
        Self { pooling, stages, is_score: true }
    }

    /// Of its result, for rows that are `hidden` wide.
    pub fn width(&self, hidden: usize) -> usize {
        self.stages.iter().fold(hidden, |width, stage| match stage {
            Stage::Linear(linear) => linear.rows(),
            Stage::Truncate(kept) => width.min(*kept),
            Stage::Logit { .. } => 1,
            Stage::Tanh | Stage::Norm(_) | Stage::Normalize => width,
        })
    }

    pub(super) fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.stages.iter().filter_map(|stage| if let Stage::Linear(linear) = stage { Some(linear) } else { None })
    }

    /// Every tensor that is not part of a [`Linear`].
    pub(super) fn vectors(&self) -> impl Iterator<Item = NameAndShape> {
        self.stages.iter().flat_map(|stage| match stage {
            Stage::Norm(norm) => norm.tensors().collect(),
            Stage::Logit { head, .. } => vec![head.clone()],
            _ => Vec::new(),
        })
    }
}
