//! The unit of the KV cache, and how many of them a sequence takes.

/// Positions in one page.
pub const PAGE_TOKENS: usize = 16;

pub type PageId = u32;

/// In a sliding table, where no page is held.
pub const NO_PAGE: PageId = PageId::MAX;

/// A sliding table always has room for a chunk of this many tokens. A longer chunk takes pages that are spare.
pub const LEAST_WINDOW_CHUNK: usize = 128;

/// Longer than any model's context.
const UNLIMITED_TOKENS: usize = u32::MAX as usize;

/// How a model's layers use its KV cache.
///
/// The layers are in groups that each fill one page, and a sequence has a *table* of pages for each group. A cache of
/// `kv_pages` has that many pages for each table, but any page may serve any table, or hold part of a state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KvLayout {
    /// These keep every position. They come first.
    pub full_tables: usize,
    /// These keep only the latest `window` positions.
    pub sliding_tables: usize,
    pub window: usize,
    /// Of the state that linear-attention layers keep in place of keys and values. A step reads one state and writes
    /// another, so that it can be undone. A sequence therefore holds two.
    pub state_pages: usize,
}

impl Default for KvLayout {
    fn default() -> Self {
        Self { full_tables: 1, sliding_tables: 0, window: 0, state_pages: 0 }
    }
}

impl KvLayout {
    pub fn tables(&self) -> usize {
        self.full_tables + self.sliding_tables
    }

    /// The first page of a sliding table that the token at `position` attends to.
    pub fn first_in_window(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window.max(1)) / PAGE_TOKENS
    }

    /// The most pages, of all tables together, that a sequence of `tokens` cannot do without.
    pub fn pages_for(&self, tokens: usize) -> usize {
        self.held(tokens, LEAST_WINDOW_CHUNK)
    }

    /// The `kv_pages` that hold some sequences of `tokens`, while one of them is in prefill.
    pub fn kv_pages_for(&self, sequences: usize, tokens: usize) -> usize {
        let decoding = sequences.saturating_sub(1).saturating_mul(self.held(tokens, 1));
        decoding.saturating_add(self.pages_for(tokens)).div_ceil(self.tables())
    }

    /// The longest sequence that fits by itself in a cache with room for `kv_tokens` positions of every table.
    pub fn longest_sequence(&self, kv_tokens: usize) -> usize {
        if self.sliding_tables == 0 && self.state_pages == 0 {
            return kv_tokens;
        }
        let pages =
            (kv_tokens.min(UNLIMITED_TOKENS) / PAGE_TOKENS * self.tables()).saturating_sub(2 * self.state_pages);
        let window_pages = self.window_pages(LEAST_WINDOW_CHUNK);
        if pages / self.tables() < window_pages {
            return pages / self.tables() * PAGE_TOKENS;
        }
        let beside_windows = pages - self.sliding_tables * window_pages;
        beside_windows.checked_div(self.full_tables).map_or(UNLIMITED_TOKENS, |pages| pages * PAGE_TOKENS)
    }

    /// The tokens that a cache of `kv_pages` holds, in sequences of `context`.
    pub fn tokens_held(&self, kv_pages: usize, context: usize) -> usize {
        kv_pages * context.next_multiple_of(PAGE_TOKENS) / self.kv_pages_for(1, context).max(1)
    }

    /// What some sequences with `tokens` between them take of such a cache's `kv_tokens`.
    pub fn kv_tokens_for(&self, sequences: usize, tokens: f64) -> f64 {
        let in_windows = tokens.min((sequences * self.window) as f64);
        let states = (sequences * 2 * self.state_pages * PAGE_TOKENS) as f64;
        (self.full_tables as f64 * tokens + self.sliding_tables as f64 * in_windows + states) / self.tables() as f64
    }

    fn held(&self, tokens: usize, chunk: usize) -> usize {
        let pages = tokens.min(UNLIMITED_TOKENS).div_ceil(PAGE_TOKENS);
        self.full_tables * pages + self.sliding_tables * pages.min(self.window_pages(chunk)) + 2 * self.state_pages
    }

    /// The most that a chunk and its first token's window can span.
    fn window_pages(&self, chunk: usize) -> usize {
        (self.window + chunk).saturating_sub(2).div_ceil(PAGE_TOKENS) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_sequence_is_the_longest_that_fits() {
        for (full_tables, sliding_tables, state_pages) in [(1, 0, 0), (2, 11, 0), (0, 1, 0), (1, 0, 7), (1, 2, 3)] {
            let layout = KvLayout { full_tables, sliding_tables, window: 50, state_pages };
            for kv_pages in 1..60 {
                let longest = layout.longest_sequence(kv_pages * PAGE_TOKENS);
                assert!(longest == 0 || layout.kv_pages_for(1, longest) <= kv_pages, "{layout:?} {kv_pages}");
                assert!(longest == UNLIMITED_TOKENS || layout.kv_pages_for(1, longest + 1) > kv_pages);
            }
        }
    }
}
