//! One sequence's tokens, and its claim on the KV cache.

use aloft_types::TokenId;
use aloft_types::model::{PAGE_TOKENS, PageId};
use aloft_types::protocol::SequenceId;

use crate::pages::{Pages, Prefix};

pub struct Sequence {
    pub id: SequenceId,
    pub tokens: Vec<TokenId>,
    /// Positions that are in the KV cache, or will be when the planned step has run.
    pub computed: usize,
    /// The first position whose logits are still wanted. No page from there on can be reused.
    pub logits_from: usize,
    pub pages: Vec<PageId>,
    /// One for each full page of `tokens`.
    prefixes: Vec<Prefix>,
}

impl Sequence {
    pub fn new(id: SequenceId, tokens: Vec<TokenId>, logits_from: usize) -> Self {
        let mut sequence = Self { id, tokens, computed: 0, logits_from, pages: Vec::new(), prefixes: Vec::new() };
        sequence.name_full_pages();
        sequence
    }

    pub fn push(&mut self, token: TokenId) {
        self.tokens.push(token);
        self.name_full_pages();
    }

    pub fn missing_pages(&self) -> usize {
        self.tokens.len().div_ceil(PAGE_TOKENS) - self.pages.len()
    }

    /// Takes a page for every token, reusing what it can, if that leaves `headroom` pages available.
    pub fn try_claim(&mut self, pages: &mut Pages, headroom: usize) -> bool {
        let reusable = &self.prefixes[..self.logits_from / PAGE_TOKENS];
        let found: Vec<PageId> = reusable.iter().map_while(|prefix| pages.find(prefix)).collect();
        let already_held = found.iter().filter(|&&page| pages.is_held(page)).count();
        if self.missing_pages() - already_held + headroom > pages.available() {
            return false;
        }
        found.iter().for_each(|&page| pages.share(page));
        self.computed = found.len() * PAGE_TOKENS;
        self.pages = found;
        self.try_grow(pages)
    }

    /// Takes pages for the tokens that have none. False when the cache runs out.
    pub fn try_grow(&mut self, pages: &mut Pages) -> bool {
        let missing = self.missing_pages();
        self.pages.extend(std::iter::from_fn(|| pages.allocate()).take(missing));
        self.missing_pages() == 0
    }

    /// Counts `count` more positions as computed. Pages that this fills are published at once, so
    /// requests that arrive together share their prefix within the very step that computes it.
    pub fn advance(&mut self, count: usize, pages: &mut Pages) {
        for page in self.computed / PAGE_TOKENS..(self.computed + count) / PAGE_TOKENS {
            pages.publish(self.pages[page], self.prefixes[page]);
        }
        self.computed += count;
    }

    /// The last page goes first: a prefix's end is of no use without its start.
    pub fn release(&mut self, pages: &mut Pages) {
        self.pages.drain(..).rev().for_each(|page| pages.release(page));
        self.computed = 0;
    }

    fn name_full_pages(&mut self) {
        for page in self.tokens.chunks_exact(PAGE_TOKENS).skip(self.prefixes.len()) {
            self.prefixes.push(Prefix::new(self.prefixes.last(), page));
        }
    }
}
