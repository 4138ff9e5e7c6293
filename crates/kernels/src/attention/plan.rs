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
    /// Of the cache that the plan was checked against.
    pub(super) kv_pages: usize,
}

/// Consecutive tokens of one sequence that fall in one page. With a KV head, it makes a task.
pub(super) struct Run {
    pub first_row: usize,
    pub positions: Range<usize>,
    /// Of its sequence, at the end of this step.
    pub length: usize,
    /// Where its sequence's pages start in `page_tables`.
    table: usize,
}

impl AttentionPlan {
    pub fn new(cache: &KvCache, chunks: &[Chunk<'_>]) -> Result<Self> {
        let mut plan = Self { runs: Vec::new(), rows: 0, page_tables: Vec::new(), kv_pages: cache.geometry.pages };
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
                plan.runs.push(Run { first_row, positions, length: chunk.end(), table });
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
        Ok(plan)
    }

    /// Those of the run's sequence, from its first.
    #[inline(always)]
    pub(super) fn pages(&self, run: &Run) -> &[PageId] {
        &self.page_tables[run.table..][..run.length.div_ceil(PAGE_TOKENS)]
    }

    pub(super) fn own_page(&self, run: &Run) -> PageId {
        self.pages(run)[run.positions.start / PAGE_TOKENS]
    }
}
