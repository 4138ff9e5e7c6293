//! One sequence's tokens, and its claim on the KV cache.

use std::ops::Range;
use std::sync::Arc;

use aloft_types::model::{PAGE_TOKENS, PENDING, PageId};
use aloft_types::protocol::SequenceId;
use aloft_types::{Priority, TokenId};

use crate::pages::{Pages, Prefix};

/// A sequence as it is handed to the scheduler.
pub struct Arrival {
    pub id: SequenceId,
    /// Workloads take turns.
    pub workload: Arc<str>,
    /// Sequences share a page only if this is the same.
    pub cache_scope: Arc<str>,
    pub priority: Priority,
    pub tokens: Vec<TokenId>,
    /// Steps will ask for logits at every position from this one on, once each.
    pub logits_from: usize,
}

/// One sequence's part in a step.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Planned {
    pub id: SequenceId,
    pub priority: Priority,
    pub positions: Range<usize>,
    /// Logits are wanted for this many of the last positions.
    pub logits: usize,
    /// This many of the first positions were computed before, and lost through no fault of its workload.
    pub repeated: usize,
}

/// Who pays for computing a preempted sequence again.
#[derive(Clone, Copy, PartialEq)]
pub enum Repeat {
    Billed,
    Free,
}

pub struct Sequence {
    pub id: SequenceId,
    pub priority: Priority,
    pub lane: usize,
    /// Counts up from the first sequence to arrive.
    pub arrival: u64,
    /// It claimed its pages for the latest plan.
    pub newly_admitted: bool,
    pub is_paused: bool,
    pub tokens: Vec<TokenId>,
    /// Positions that are in the KV cache, or will be when the planned step has run.
    computed: usize,
    /// Positions that are not to be billed again.
    paid: usize,
    /// The first position whose logits are still wanted. No page from there on can be reused.
    logits_from: usize,
    pub pages: Vec<PageId>,
    /// `None` if its pages are not to be shared.
    root: Option<Prefix>,
    /// One for each full page of `tokens`.
    prefixes: Vec<Prefix>,
}

impl Sequence {
    pub fn new(
        Arrival { id, cache_scope, priority, tokens, logits_from, .. }: Arrival,
        lane: usize,
        arrival: u64,
        shares: bool,
    ) -> Self {
        let mut sequence = Self {
            id,
            priority,
            lane,
            arrival,
            newly_admitted: false,
            is_paused: false,
            tokens,
            computed: 0,
            paid: 0,
            logits_from,
            pages: Vec::new(),
            root: shares.then(|| Prefix::root(&cache_scope)),
            prefixes: Vec::new(),
        };
        sequence.name_full_pages();
        sequence
    }

    /// It takes the place of a pending token, if there is one.
    pub fn push(&mut self, token: TokenId, pages: &mut Pages) {
        self.tokens.pop_if(|last| *last & PENDING != 0);
        self.tokens.push(token);
        self.name_full_pages();
        // A step that was planned with the token pending could not name the page that it fills.
        if self.uncomputed() == 0 {
            self.publish(&(self.computed - 1..self.computed), pages);
        }
    }

    pub fn uncomputed(&self) -> usize {
        self.tokens.len() - self.computed
    }

    pub fn is_prefilling(&self) -> bool {
        !self.is_paused && self.uncomputed() > 1
    }

    pub fn is_decoding(&self) -> bool {
        !self.is_paused && self.uncomputed() == 1
    }

    /// What it has computed so far will not be billed again.
    pub fn mark_paid(&mut self) {
        self.paid = self.paid.max(self.computed);
    }

    /// For a sequence whose last position has just given its logits.
    pub fn repeat_last_position(&mut self) {
        self.mark_paid();
        self.logits_from = self.tokens.len() - 1;
        self.computed = self.computed.min(self.logits_from);
    }

    pub fn missing_pages(&self) -> usize {
        self.tokens.len().div_ceil(PAGE_TOKENS) - self.pages.len()
    }

    /// Takes a page for every token, reusing what it can, if that leaves `headroom` pages available.
    pub fn try_claim(&mut self, pages: &mut Pages, headroom: usize) -> bool {
        let reusable = self.prefixes.iter().take(self.logits_from / PAGE_TOKENS);
        let found: Vec<PageId> = reusable.map_while(|prefix| pages.find(prefix)).collect();
        let already_held = found.iter().filter(|&&page| pages.is_held(page)).count();
        if self.missing_pages() - already_held + headroom > pages.available() {
            return false;
        }
        for &page in &found {
            pages.share(page);
        }
        self.computed = found.len() * PAGE_TOKENS;
        self.pages = found;
        self.newly_admitted = true;
        self.try_grow(pages)
    }

    /// Takes pages for the tokens that have none. False when the cache runs out.
    pub fn try_grow(&mut self, pages: &mut Pages) -> bool {
        let missing = self.missing_pages();
        self.pages.extend(std::iter::from_fn(|| pages.allocate()).take(missing));
        self.missing_pages() == 0
    }

    /// Counts up to `most` more positions as computed. Pages that this fills are published at once, so
    /// requests that arrive together share their prefix within the very step that computes it.
    pub fn advance(&mut self, most: usize, pages: &mut Pages) -> Planned {
        let positions = self.computed..self.computed + most.min(self.uncomputed());
        self.publish(&positions, pages);
        let logits = positions.end.saturating_sub(self.logits_from);
        self.computed = positions.end;
        self.logits_from += logits;
        let repeated = self.paid.min(positions.end).saturating_sub(positions.start);
        Planned { id: self.id, priority: self.priority, positions, logits, repeated }
    }

    /// Takes back [`Self::advance`].
    pub fn retreat(&mut self, planned: &Planned, pages: &mut Pages) {
        for page in filled_pages(&planned.positions) {
            pages.unpublish(self.pages[page]);
        }
        self.computed = planned.positions.start;
        self.logits_from -= planned.logits;
    }

    /// The last page goes first: a prefix's end is of no use without its start.
    pub fn release(&mut self, pages: &mut Pages) {
        for page in self.pages.drain(..).rev() {
            pages.release(page);
        }
        self.computed = 0;
    }

    fn publish(&self, positions: &Range<usize>, pages: &mut Pages) {
        let named = filled_pages(positions).take_while(|&page| page < self.prefixes.len());
        for page in named {
            pages.publish(self.pages[page], self.prefixes[page]);
        }
    }

    fn name_full_pages(&mut self) {
        let Some(root) = &self.root else { return };
        for page in self.tokens.chunks_exact(PAGE_TOKENS).skip(self.prefixes.len()) {
            self.prefixes.push(self.prefixes.last().unwrap_or(root).followed_by(page));
        }
    }
}

fn filled_pages(positions: &Range<usize>) -> Range<usize> {
    positions.start / PAGE_TOKENS..positions.end / PAGE_TOKENS
}
