//! One sequence's tokens, and how far they are computed.

use std::ops::Range;
use std::sync::Arc;

use aloft_types::model::{Chunk, KvLayout, LoadedAdapter, PAGE_TOKENS, PENDING};
use aloft_types::protocol::SequenceId;
use aloft_types::{Priority, TokenId};

use crate::claim::{Cached, Claim};
use crate::pages::{Pages, Prefix};

/// A chat template may end a prompt with a few tokens that the next turn's prompt lacks.
const TEMPLATE_TAIL: usize = 8;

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
    /// Its `cache_scope` must be no other adapter's.
    pub adapter: Option<LoadedAdapter>,
}

impl Arrival {
    /// For a scheduler that has one workload and one priority. Logits are wanted of the last token.
    pub fn new(id: SequenceId, cache_scope: Arc<str>, tokens: Vec<TokenId>) -> Self {
        let logits_from = tokens.len().saturating_sub(1);
        Self {
            id,
            workload: "".into(),
            cache_scope,
            priority: Priority::Interactive,
            tokens,
            logits_from,
            adapter: None,
        }
    }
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
    /// So many of the last tokens are guesses. No page with one in it is named.
    guesses: usize,
    /// Positions that are in the KV cache, or will be when the planned step has run.
    computed: usize,
    /// Of the latest chunk.
    chunk_start: usize,
    /// Positions that are not to be billed again.
    paid: usize,
    /// The first position whose logits are still wanted. No page from there on can be reused.
    logits_from: usize,
    adapter: Option<LoadedAdapter>,
    pub claim: Claim,
    /// `None` if its pages are not to be shared.
    root: Option<Prefix>,
    /// One for each full page of `tokens`.
    prefixes: Vec<Prefix>,
    /// In pages: where the next turn of its conversation will part from it, and where it parted from cached prompts.
    prompt_end: usize,
    branch: usize,
    /// The snapshot at its last full page, which the next such replaces.
    latest_snapshot: Option<Prefix>,
}

impl Sequence {
    pub fn new(
        Arrival { id, cache_scope, priority, tokens, logits_from, adapter, .. }: Arrival,
        lane: usize,
        arrival: u64,
        layout: KvLayout,
        shares: bool,
    ) -> Self {
        let mut sequence = Self {
            id,
            priority,
            lane,
            arrival,
            newly_admitted: false,
            is_paused: false,
            prompt_end: tokens.len().saturating_sub(TEMPLATE_TAIL) / PAGE_TOKENS,
            branch: 0,
            latest_snapshot: None,
            tokens,
            guesses: 0,
            computed: 0,
            chunk_start: 0,
            paid: 0,
            logits_from,
            adapter,
            claim: Claim::new(layout),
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

    pub fn push_guess(&mut self, token: TokenId) {
        self.tokens.push(token);
        self.guesses += 1;
    }

    /// Adds a guess to its chunk in the latest plan. False if there is no room.
    pub fn try_draft(&mut self, token: TokenId, planned: &mut Planned, pages: &mut Pages) -> bool {
        let end = self.computed + 1;
        // The state at a page's end may be wanted as a snapshot, which no guess can name.
        let may_fill_page = self.claim.layout().state_pages == 0 || !end.is_multiple_of(PAGE_TOKENS);
        if !(may_fill_page
            && self.claim.try_grow(self.computed..end, pages)
            && self.claim.keep_state(self.computed, pages))
        {
            return false;
        }
        self.push_guess(token);
        (self.computed, self.logits_from) = (end, end);
        (planned.positions.end, planned.logits) = (end, planned.logits + 1);
        true
    }

    /// Puts `tokens` in place of its guesses. What was computed of the right ones stays.
    pub fn verify(&mut self, tokens: &[TokenId], pages: &mut Pages) {
        let known = self.tokens.len() - std::mem::take(&mut self.guesses);
        let right = self.tokens.drain(known..).zip(tokens).take_while(|(guess, token)| guess == *token).count();
        self.tokens.extend(tokens);
        self.logits_from = self.tokens.len() - 1;
        let kept = self.logits_from.min(known + right);
        if kept < self.computed {
            self.computed = kept;
            self.claim.restore_state(kept);
        }
        self.name_full_pages();
        self.publish(&(known.min(self.computed)..self.computed), pages);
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

    /// For a sequence whose latest chunk has just given its last logits. False if all of it must be computed again: a
    /// state can only go back to the chunk's start, and others may already share the pages after that.
    pub fn repeat_last_position(&mut self) -> bool {
        self.mark_paid();
        self.logits_from = self.tokens.len() - 1;
        if self.computed > self.logits_from {
            self.computed = self.logits_from;
            self.claim.swap_states();
            return self.claim.layout().state_pages == 0 || self.chunk_start == self.computed;
        }
        true
    }

    /// Of all its tables and states together, when it has the most.
    pub fn needed_pages(&self) -> usize {
        self.claim.layout().pages_for(self.tokens.len())
    }

    /// Takes the pages that it needs, reusing what it can, if that leaves `headroom` pages of each table available.
    pub fn try_claim(&mut self, pages: &mut Pages, headroom: usize) -> bool {
        let reusable = &self.prefixes[..self.prefixes.len().min(self.logits_from / PAGE_TOKENS)];
        let Cached { known, usable } = self.claim.look_up(reusable, pages);
        let needed = self.needed_pages() + headroom * self.claim.layout().tables();
        if !self.claim.try_share(&reusable[..usable], needed, pages) {
            return false;
        }
        (self.computed, self.branch) = (usable * PAGE_TOKENS, known);
        self.newly_admitted = true;
        self.try_grow(pages)
    }

    /// Once a later step is planned, the latest chunk can no longer be taken back.
    pub fn trim(&mut self, pages: &mut Pages) {
        self.claim.trim(self.computed, pages);
    }

    /// Takes the pages that its next chunk needs. False when the cache runs out.
    pub fn try_grow(&mut self, pages: &mut Pages) -> bool {
        self.claim.try_grow(self.computed..self.tokens.len(), pages)
    }

    /// Counts up to `most` more positions as computed. Pages that this fills are published at once, so
    /// requests that arrive together share their prefix within the very step that computes it.
    pub fn advance(&mut self, most: usize, pages: &mut Pages) -> Planned {
        let positions = self.computed..self.claim.extend_window(self.computed + most.min(self.uncomputed()), pages);
        self.publish(&positions, pages);
        if self.claim.layout().state_pages > 0 {
            self.claim.swap_states();
            self.save_states(&positions, pages);
        }
        let logits = positions.end.saturating_sub(self.logits_from);
        (self.chunk_start, self.computed) = (positions.start, positions.end);
        self.logits_from += logits;
        let repeated = self.paid.min(positions.end).saturating_sub(positions.start);
        Planned { id: self.id, priority: self.priority, positions, logits, repeated }
    }

    /// The model's input for what [`Self::advance`] last gave.
    pub fn chunk(&self, Planned { positions, logits, .. }: &Planned) -> Chunk<'_> {
        Chunk {
            tokens: &self.tokens[positions.clone()],
            start: positions.start,
            pages: self.claim.tables(),
            logits: *logits,
            states: self.claim.states(),
            adapter: self.adapter.as_ref(),
        }
    }

    /// Takes back [`Self::advance`].
    pub fn retreat(&mut self, planned: &Planned, pages: &mut Pages) {
        self.claim.unpublish(filled_pages(&planned.positions), pages);
        self.claim.swap_states();
        self.computed = planned.positions.start;
        self.logits_from -= planned.logits;
        self.drop_guesses();
    }

    pub fn release(&mut self, pages: &mut Pages) {
        self.claim.release(pages);
        self.computed = 0;
        self.drop_guesses();
    }

    fn drop_guesses(&mut self) {
        if self.guesses > 0 {
            self.tokens.truncate(self.tokens.len() - std::mem::take(&mut self.guesses));
            self.logits_from = self.logits_from.min(self.tokens.len() - 1);
        }
    }

    fn publish(&self, positions: &Range<usize>, pages: &mut Pages) {
        for index in filled_pages(positions).take_while(|&index| index < self.prefixes.len()) {
            self.claim.publish(index, self.prefixes[index], pages);
        }
    }

    /// A state takes as much memory as hundreds of positions' keys and values. So one is saved where a later prompt is
    /// likely to part from this one, and otherwise no more often than doubles the memory.
    fn save_states(&mut self, positions: &Range<usize>, pages: &mut Pages) {
        let layout = *self.claim.layout();
        let interval = layout.state_pages.div_ceil(layout.tables());
        for index in filled_pages(positions).take_while(|&index| index < self.prefixes.len()) {
            let (length, prefix) = (index + 1, self.prefixes[index]);
            let is_lasting = [self.prompt_end, self.branch].contains(&length) || length.is_multiple_of(interval);
            if is_lasting {
                self.claim.save_state(length * PAGE_TOKENS, prefix, pages);
            } else if length == self.prefixes.len() {
                if let Some(replaced) = self.latest_snapshot.take() {
                    self.claim.discard_state(replaced, pages);
                }
                self.latest_snapshot = self.claim.save_state(length * PAGE_TOKENS, prefix, pages).then_some(prefix);
            }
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
