//! What every layer's attention needs to know about a step, worked out once.

use std::ops::Range;

use aloft_types::model::{Chunk, PAGE_TOKENS, PageId};
use candle_core::{Result, bail};

use super::KvCache;

pub struct AttentionPlan {
    /// No two write to the same page.
    pub(super) runs: Vec<Run>,
    pub(super) rows: usize,
    page_tables: Vec<PageId>,
    /// For each row, the cosine and then the sine of each pair of dimensions' angle.
    rotations: Vec<f32>,
    head_dim: usize,
}

/// Consecutive tokens of one sequence that fall in one page. With a KV head, it makes a task.
pub(super) struct Run {
    pub first_row: usize,
    pub positions: Range<usize>,
    page_table: Range<usize>,
}

impl AttentionPlan {
    /// `rotations` holds `head_dim / 2` cosines and as many sines for each token of `chunks`.
    pub fn new(cache: &KvCache, chunks: &[Chunk<'_>], rotations: Vec<f32>) -> Result<Self> {
        let head_dim = cache.geometry.heads.dim;
        let mut plan = Self { runs: Vec::new(), rows: 0, page_tables: Vec::new(), rotations, head_dim };
        for chunk in chunks {
            let Some(pages) = chunk.pages.get(..chunk.end().div_ceil(PAGE_TOKENS)) else {
                bail!("{} pages cannot hold {} positions", chunk.pages.len(), chunk.end());
            };
            let table = plan.page_tables.len();
            plan.page_tables.extend(pages);
            for page in chunk.start / PAGE_TOKENS..pages.len() {
                let positions = chunk.start.max(page * PAGE_TOKENS)..chunk.end().min((page + 1) * PAGE_TOKENS);
                let first_row = plan.rows;
                plan.rows += positions.len();
                plan.runs.push(Run { first_row, positions, page_table: table..table + page + 1 });
            }
        }

        let mut written: Vec<PageId> = plan.runs.iter().map(|run| plan.own_page(run)).collect();
        written.sort_unstable();
        if written.windows(2).any(|pair| pair[0] == pair[1]) {
            bail!("two chunks write to the same KV page");
        }
        if plan.page_tables.iter().any(|&page| page as usize >= cache.geometry.pages) {
            bail!("a page is outside the KV cache of {} pages", cache.geometry.pages);
        }
        if plan.rotations.len() != plan.rows * head_dim {
            bail!("expected rotations for {} rows", plan.rows);
        }
        Ok(plan)
    }

    /// The pages that a run attends to, ending with its own.
    #[inline(always)]
    pub(super) fn pages(&self, run: &Run) -> &[PageId] {
        &self.page_tables[run.page_table.clone()]
    }

    pub(super) fn own_page(&self, run: &Run) -> PageId {
        self.page_tables[run.page_table.end - 1]
    }

    /// Writes `head`, turned to the position of `row`, to the start of `rotated`.
    #[inline(always)]
    pub(super) fn rotate(&self, row: usize, head: &[f32], rotated: &mut [f32]) {
        let half = self.head_dim / 2;
        let (cos, sin) = self.rotations[row * 2 * half..][..2 * half].split_at(half);
        let (x, y) = head[..2 * half].split_at(half);
        let (new_x, new_y) = rotated[..2 * half].split_at_mut(half);
        for at in 0..half {
            new_x[at] = x[at] * cos[at] - y[at] * sin[at];
            new_y[at] = x[at] * sin[at] + y[at] * cos[at];
        }
    }
}
