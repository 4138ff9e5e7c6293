//! What every layer's attention needs to know about a step, worked out once.

use std::cmp::Reverse;
use std::ops::Range;

use aloft_types::model::{Chunk, PAGE_TOKENS, PageId};
use candle_core::{Result, bail};

use super::KvCache;

/// More sequences in a task would read their common prefix less often, but leave threads with nothing to do.
const BUNDLE_TOKENS: usize = 4;

pub struct AttentionPlan {
    /// No two write to the same page.
    pub(super) runs: Vec<Run>,
    /// Of `runs` that begin with the same page. With a KV head, each makes a task.
    pub(super) bundles: Vec<Range<usize>>,
    pub(super) rows: usize,
    page_tables: Vec<PageId>,
    /// Of the cache that the plan was checked against.
    pub(super) kv_pages: usize,
}

/// Consecutive tokens of one sequence that fall in one page.
pub(super) struct Run {
    pub first_row: usize,
    pub positions: Range<usize>,
    /// Of its sequence, at the end of this step.
    pub length: usize,
    /// Where its sequence's pages start in `page_tables`.
    table: usize,
}

impl Run {
    /// With each one's position.
    #[inline(always)]
    pub fn rows(&self) -> impl Iterator<Item = (usize, usize)> {
        (self.first_row..).zip(self.positions.clone())
    }
}

impl AttentionPlan {
    pub fn new(cache: &KvCache, chunks: &[Chunk<'_>]) -> Result<Self> {
        let kv_pages = cache.pages();
        let mut plan = Self { runs: Vec::new(), bundles: Vec::new(), rows: 0, page_tables: Vec::new(), kv_pages };
        for chunk in chunks {
            let pages = checked_pages(chunk, kv_pages)?;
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
        plan.bundle();
        Ok(plan)
    }

    fn bundle(&mut self) {
        let first_page = |run: &Run| self.page_tables[run.table];
        // Long ones first, so that the threads finish together.
        self.runs.sort_unstable_by_key(|run| (first_page(run), Reverse(run.positions.end)));
        let mut tokens = 0;
        for (index, run) in self.runs.iter().enumerate() {
            tokens += run.positions.len();
            match self.bundles.last_mut() {
                Some(last) if tokens <= BUNDLE_TOKENS && first_page(&self.runs[last.start]) == first_page(run) => {
                    last.end += 1
                }
                _ => {
                    self.bundles.push(index..index + 1);
                    tokens = run.positions.len();
                }
            }
        }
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

/// The chunk's pages as far as its end, in a cache of `kv_pages`.
pub fn checked_pages<'a>(chunk: &Chunk<'a>, kv_pages: usize) -> Result<&'a [PageId]> {
    match chunk.pages.get(..chunk.end().div_ceil(PAGE_TOKENS)) {
        Some(pages) if pages.iter().all(|&page| (page as usize) < kv_pages) => Ok(pages),
        Some(_) => bail!("a page is outside the KV cache of {kv_pages} pages"),
        None => bail!("{} pages cannot hold {} positions", chunk.pages.len(), chunk.end()),
    }
}
