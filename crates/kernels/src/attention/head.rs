//! One KV head's share of a step's queries, keys and values.

use aloft_types::arithmetic::Attending;

use super::AttentionPlan;
use super::cache::Geometry;

/// One KV head, in one layer of a step.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub geometry: &'a Geometry,
    pub plan: &'a AttentionPlan,
    pub qkv: &'a [f32],
    pub how: Attending<'a>,
    pub kv_head: usize,
}

impl Head<'_> {
    /// Head `index` of a row, counting queries, then keys, then values.
    #[inline(always)]
    pub fn given(&self, row: usize, index: usize) -> &[f32] {
        let heads = &self.geometry.heads;
        &self.qkv[row * heads.qkv_width() + index * heads.dim..][..heads.dim]
    }

    /// Writes that head, turned to its row's position, to the start of `rotated`.
    #[inline(always)]
    pub fn rotate(&self, row: usize, index: usize, rotated: &mut [f32]) {
        let (head, half) = (self.given(row, index), self.how.rotations.len() / self.plan.rows / 2);
        let (cos, sin) = self.how.rotations[row * 2 * half..][..2 * half].split_at(half);
        let (x, y) = head[..2 * half].split_at(half);
        let (new_x, new_y) = rotated[..2 * half].split_at_mut(half);
        for at in 0..half {
            new_x[at] = x[at] * cos[at] - y[at] * sin[at];
            new_y[at] = x[at] * sin[at] + y[at] * cos[at];
        }
        if 2 * half < head.len() {
            rotated[2 * half..head.len()].copy_from_slice(&head[2 * half..]);
        }
    }
}
