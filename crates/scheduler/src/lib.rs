//! Decides what each engine step computes. A plain state machine: no tensors, threads or clocks.
//!
//! Sequences are served in order of arrival, under one token budget for prompts and answers alike.
//! When KV pages run out, the newest sequence gives up its own and is recomputed later. So the oldest
//! always moves, and every sequence in time becomes the oldest.

mod pages;
mod sequence;

use std::collections::VecDeque;
use std::ops::Range;

use aloft_types::model::{Chunk, PAGE_TOKENS};
use aloft_types::protocol::SequenceId;
use aloft_types::{BatchLimits, TokenId};

use pages::Pages;
use sequence::Sequence;

pub struct Scheduler {
    limits: BatchLimits,
    pages: Pages,
    /// Oldest first, and all older than any that wait. Only the last can be part-way through a prompt.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    preemptions: u64,
}

/// One sequence's part in a step.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Planned {
    pub id: SequenceId,
    pub positions: Range<usize>,
    /// Logits are wanted for this many of the last positions.
    pub logits: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    pub pages_held: usize,
    /// Since the scheduler was made.
    pub preemptions: u64,
}

impl Scheduler {
    pub fn new(limits: BatchLimits, kv_pages: usize) -> Self {
        assert!((1..=limits.tokens).contains(&limits.sequences));
        Self { limits, pages: Pages::new(kv_pages), running: Vec::new(), waiting: VecDeque::new(), preemptions: 0 }
    }

    /// The most tokens that one sequence may ever be planned with.
    pub fn longest_sequence(&self) -> usize {
        self.pages.capacity() * PAGE_TOKENS
    }

    /// Queues a sequence. Steps will ask for logits at every position from `logits_from` on, once each.
    pub fn add(&mut self, id: SequenceId, tokens: Vec<TokenId>, logits_from: usize) {
        assert!(logits_from < tokens.len() && tokens.len() <= self.longest_sequence());
        self.waiting.push_back(Sequence::new(id, tokens, logits_from));
    }

    /// Gives a running sequence the token that its last logits led to.
    pub fn push(&mut self, id: SequenceId, token: TokenId) {
        if let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == id) {
            sequence.push(token);
        }
    }

    /// Ends a sequence, wherever it is. Its full pages stay cached until the room is needed.
    pub fn remove(&mut self, id: SequenceId) {
        match self.running.iter().position(|sequence| sequence.id == id) {
            Some(index) => self.running.remove(index).release(&mut self.pages),
            None => self.waiting.retain(|sequence| sequence.id != id),
        }
    }

    /// Plans the next step, and from then on counts it as computed. The caller runs it, and then
    /// either pushes a token to or removes each sequence that it took to the end of its tokens.
    pub fn plan(&mut self) -> Vec<Planned> {
        self.make_room();
        let mut plan = Vec::new();
        let mut budget = self.limits.tokens;
        while budget > 0 && (plan.len() < self.running.len() || self.admit()) {
            let sequence = &mut self.running[plan.len()];
            let start = sequence.computed;
            let count = budget.min(sequence.tokens.len() - start);
            sequence.advance(count, &mut self.pages);
            let logits = sequence.computed.saturating_sub(sequence.logits_from);
            sequence.logits_from += logits;
            plan.push(Planned { id: sequence.id, positions: start..start + count, logits });
            budget -= count;
        }
        plan
    }

    /// The model's input for the plan that was just made.
    pub fn chunks(&self, plan: &[Planned]) -> Vec<Chunk<'_>> {
        let planned = plan.iter().zip(&self.running).map(|(planned, sequence)| Chunk {
            tokens: &sequence.tokens[planned.positions.clone()],
            start: planned.positions.start,
            pages: &sequence.pages,
            logits: planned.logits,
        });
        planned.collect()
    }

    /// After a step that failed, no page can be trusted. Running sequences go back to the queue.
    pub fn forget_pages(&mut self) {
        while self.preempt_newest() {}
        self.pages = Pages::new(self.pages.capacity());
    }

    pub fn load(&self) -> Load {
        Load {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages_held: self.pages.capacity() - self.pages.available(),
            preemptions: self.preemptions,
        }
    }

    /// Finds a page for each running sequence that has outgrown its last.
    fn make_room(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.try_grow(&mut self.pages) {
                index += 1;
            } else {
                self.preempt_newest();
            }
        }
    }

    fn preempt_newest(&mut self) -> bool {
        let Some(mut sequence) = self.running.pop() else { return false };
        sequence.release(&mut self.pages);
        self.waiting.push_front(sequence);
        self.preemptions += 1;
        true
    }

    /// Starts the oldest waiting sequence. None overtakes it, or a large one could wait for ever.
    fn admit(&mut self) -> bool {
        // A spare page for each running sequence, so that the newcomer is not preempted at once.
        let headroom = self.running.len();
        let has_seat = self.running.len() < self.limits.sequences;
        let admitted = self.waiting.pop_front_if(|next| has_seat && next.try_claim(&mut self.pages, headroom));
        admitted.map(|sequence| self.running.push(sequence)).is_some()
    }
}
