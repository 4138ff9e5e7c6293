//! One layer's part in a step.

use aloft_types::arithmetic::DeltaRule;

use super::plan::StatePlan;
use super::states::PagedStates;
use crate::simd::LANES;

/// What every task of one layer's step has.
pub struct Layer<'a> {
    pub rule: &'a DeltaRule,
    pub plan: &'a StatePlan,
    pub states: PagedStates<'a>,
    pub qkvz: &'a [f32],
    pub rows: usize,
}

/// One head of queries, of keys or of values.
#[derive(Clone, Copy)]
pub struct Head {
    pub dim: usize,
    /// Among a token's numbers, and among its padded vectors.
    pub first_channel: usize,
    pub first_vector: usize,
}

impl Head {
    pub fn vectors(&self) -> usize {
        self.dim.div_ceil(LANES)
    }
}

impl Layer<'_> {
    /// Counting queries, then keys, then values.
    pub fn head(&self, index: usize) -> Head {
        let heads = &self.rule.heads;
        let (keys, values) = (index.min(2 * heads.keys), index.saturating_sub(2 * heads.keys));
        Head {
            dim: if index < 2 * heads.keys { heads.key_dim } else { heads.value_dim },
            first_channel: keys * heads.key_dim + values * heads.value_dim,
            first_vector: keys * heads.key_dim.div_ceil(LANES) + values * heads.value_dim.div_ceil(LANES),
        }
    }

    pub fn row(&self, row: usize) -> &[f32] {
        let width = self.qkvz.len() / self.rows;
        &self.qkvz[row * width..][..width]
    }
}
