//! The pages that one sequence holds: a table for each group of layers, and the states of linear-attention layers.

use std::ops::Range;

use aloft_types::model::{KvLayout, LEAST_WINDOW_CHUNK, NO_PAGE, PAGE_TOKENS, PageId, Snapshot, States};

use crate::pages::{Name, Pages, Prefix};

#[derive(Default)]
pub struct Claim {
    layout: KvLayout,
    /// As in a [`Chunk`](aloft_types::model::Chunk).
    tables: Vec<PageId>,
    /// The part of each sliding table that is held.
    window: Range<usize>,
    /// After the positions that count as computed. It may be a snapshot, which others share.
    state: Vec<PageId>,
    /// Before the latest chunk. The next chunk writes over it.
    earlier_state: Vec<PageId>,
    /// Those that the latest chunk saves. They are held until it has run.
    snapshots: Vec<Snapshot>,
}

/// What the cache has of a sequence's start, in pages.
pub struct Cached {
    /// As far as the full tables go.
    pub known: usize,
    /// As far as the windows and a state are there too.
    pub usable: usize,
}

impl Claim {
    pub fn new(layout: KvLayout) -> Self {
        Self { layout, ..Self::default() }
    }

    pub fn layout(&self) -> &KvLayout {
        &self.layout
    }

    pub fn tables(&self) -> &[PageId] {
        &self.tables
    }

    /// For the latest chunk.
    pub fn states(&self) -> States<'_> {
        States { before: &self.earlier_state, after: &self.state, snapshots: &self.snapshots }
    }

    pub fn count(&self) -> usize {
        let in_tables = self.layout.full_tables * self.length() + self.layout.sliding_tables * self.window.len();
        in_tables + self.state.len() + self.earlier_state.len()
    }

    pub fn pages(&self) -> impl DoubleEndedIterator<Item = PageId> {
        let snapshots = self.snapshots.iter().flat_map(|snapshot| &snapshot.pages);
        let all = self.tables.iter().chain(&self.state).chain(&self.earlier_state).chain(snapshots);
        all.copied().filter(|&page| page != NO_PAGE)
    }

    pub fn look_up(&self, prefixes: &[Prefix], pages: &Pages) -> Cached {
        let has = |prefix: Prefix, mut parts: Range<usize>| parts.all(|part| pages.find(&(prefix, part)).is_some());
        let known = prefixes.iter().take_while(|&&prefix| has(prefix, 0..self.layout.full_tables)).count();
        let is_usable = |&length: &usize| {
            let window = &prefixes[self.layout.first_in_window(length * PAGE_TOKENS)..length];
            has(prefixes[length - 1], self.state_parts()) && window.iter().all(|&prefix| has(prefix, self.sliding()))
        };
        Cached { known, usable: (1..=known).rfind(is_usable).unwrap_or(0) }
    }

    /// Takes the cached pages of these usable `prefixes`, if the cache would then have room for `needed` pages in all.
    pub fn try_share(&mut self, prefixes: &[Prefix], needed: usize, pages: &mut Pages) -> bool {
        let window = self.layout.first_in_window(prefixes.len() * PAGE_TOKENS)..prefixes.len();
        let find = |name: Name| pages.find(&name).expect("a usable prefix has all its pages");
        let mut tables = Vec::new();
        for (index, &prefix) in prefixes.iter().enumerate() {
            let is_kept = |table: usize| table < self.layout.full_tables || window.contains(&index);
            tables.extend(
                (0..self.layout.tables()).map(|table| if is_kept(table) { find((prefix, table)) } else { NO_PAGE }),
            );
        }
        let already_held = tables.iter().filter(|&&page| page != NO_PAGE && pages.is_held(page)).count();
        if needed > pages.available() + already_held {
            return false;
        }
        let state = prefixes.last().map(|&last| self.state_parts().map(|part| find((last, part))).collect());
        (self.tables, self.window, self.state) = (tables, window, state.unwrap_or_default());
        self.pages().for_each(|page| pages.share(page));
        true
    }

    /// Gives back what no chunk from `computed` on will read.
    pub fn trim(&mut self, computed: usize, pages: &mut Pages) {
        let first = self.layout.first_in_window(computed).clamp(self.window.start, self.window.end);
        for index in self.window.start..first {
            for table in self.sliding() {
                pages.release(std::mem::replace(self.entry(index, table), NO_PAGE));
            }
        }
        self.window.start = first;
        self.snapshots.drain(..).flat_map(|snapshot| snapshot.pages).for_each(|page| pages.release(page));
        if self.earlier_state.iter().any(|&page| !pages.is_private(page)) {
            self.earlier_state.drain(..).for_each(|page| pages.release(page));
        }
    }

    /// Takes the pages that a sequence needs before it can compute `uncomputed`. False when the cache runs out.
    pub fn try_grow(&mut self, uncomputed: Range<usize>, pages: &mut Pages) -> bool {
        while self.length() < uncomputed.end.div_ceil(PAGE_TOKENS) {
            let Some(new) = pages.allocate_all(self.layout.full_tables) else { return false };
            self.tables.extend(new.into_iter().chain(self.sliding().map(|_| NO_PAGE)));
        }
        for state in [&mut self.state, &mut self.earlier_state].into_iter().filter(|state| state.is_empty()) {
            let Some(new) = pages.allocate_all(self.layout.state_pages) else { return false };
            *state = new;
        }
        let least_end = uncomputed.end.min(uncomputed.start + LEAST_WINDOW_CHUNK);
        self.extend_window(least_end, pages) == least_end
    }

    /// Takes pages for the sliding tables as far as `end`, while there are any. It returns how far they reach.
    pub fn extend_window(&mut self, end: usize, pages: &mut Pages) -> usize {
        while self.window.end * PAGE_TOKENS < end
            && let Some(new) = pages.allocate_all(self.layout.sliding_tables)
        {
            for (table, page) in self.sliding().zip(new) {
                *self.entry(self.window.end, table) = page;
            }
            self.window.end += 1;
        }
        end.min(self.window.end * PAGE_TOKENS)
    }

    /// For a new chunk, or to take the latest one back.
    pub fn swap_states(&mut self) {
        std::mem::swap(&mut self.state, &mut self.earlier_state);
    }

    /// Offers each table's page at `index` to later sequences.
    pub fn publish(&self, index: usize, prefix: Prefix, pages: &mut Pages) {
        for (table, &page) in self.row(index).iter().enumerate().filter(|(_, page)| **page != NO_PAGE) {
            pages.publish(page, (prefix, table));
        }
    }

    /// Withdraws what the latest chunk was to fill: the pages at `indexes`, and its snapshots.
    pub fn unpublish(&self, indexes: Range<usize>, pages: &mut Pages) {
        let snapshots = self.snapshots.iter().flat_map(|snapshot| &snapshot.pages);
        indexes.flat_map(|index| self.row(index)).chain(snapshots).for_each(|&page| pages.unpublish(page));
    }

    /// Has the latest chunk save its state at `position`, which `prefix` names. False if the cache has that, or is full.
    pub fn save_state(&mut self, position: usize, prefix: Prefix, pages: &mut Pages) -> bool {
        let is_missing = self.state_parts().any(|part| pages.find(&(prefix, part)).is_none());
        let Some(new) = is_missing.then(|| pages.allocate_all(self.layout.state_pages)).flatten() else { return false };
        for (part, &page) in self.state_parts().zip(&new) {
            pages.publish(page, (prefix, part));
        }
        self.snapshots.push(Snapshot { position, pages: new });
        true
    }

    /// Has the latest chunk keep its state at `position` too, in case it must go back there. False if the cache is full.
    pub fn keep_state(&mut self, position: usize, pages: &mut Pages) -> bool {
        let Some(new) = pages.allocate_all(self.layout.state_pages) else { return false };
        self.snapshots.extend((!new.is_empty()).then_some(Snapshot { position, pages: new }));
        true
    }

    /// Goes back to a state from [`Self::keep_state`].
    pub fn restore_state(&mut self, position: usize) {
        if let Some(kept) = self.snapshots.iter_mut().rfind(|snapshot| snapshot.position == position) {
            std::mem::swap(&mut self.state, &mut kept.pages);
        }
    }

    /// Frees a snapshot that nobody is using.
    pub fn discard_state(&self, prefix: Prefix, pages: &mut Pages) {
        self.state_parts().for_each(|part| pages.discard(&(prefix, part)));
    }

    /// The last page goes first: a prefix's end is of no use without its start.
    pub fn release(&mut self, pages: &mut Pages) {
        self.pages().rev().for_each(|page| pages.release(page));
        *self = Self::new(self.layout);
    }

    /// Of each table.
    fn length(&self) -> usize {
        self.tables.len() / self.layout.tables()
    }

    fn row(&self, index: usize) -> &[PageId] {
        &self.tables[index * self.layout.tables()..][..self.layout.tables()]
    }

    fn entry(&mut self, index: usize, table: usize) -> &mut PageId {
        &mut self.tables[index * self.layout.tables() + table]
    }

    fn sliding(&self) -> Range<usize> {
        self.layout.full_tables..self.layout.tables()
    }

    /// Under a prefix, a snapshot's pages are numbered after the tables'.
    fn state_parts(&self) -> Range<usize> {
        self.layout.tables()..self.layout.tables() + self.layout.state_pages
    }
}
