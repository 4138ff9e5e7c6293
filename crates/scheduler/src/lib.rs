//! Decides what each engine step computes. A plain state machine: no tensors, threads or clocks.
//!
//! One token budget covers prefill and decode alike. It goes to priorities in order; within one, to
//! the workload that has had the fewest tokens; and within a workload, in order of arrival. When the
//! batch is full or KV pages run out, a sequence is preempted, and recomputed later.
//!
//! [`TimeShare`] says which of a device's models steps next, and for how long. [`StepSizer`] makes a [`Budget`] of that.

mod claim;
mod draft_budget;
mod lane;
mod pages;
mod preemption;
mod prefill_budget;
mod sequence;
mod step_sizer;
mod time_share;

use aloft_types::model::{Chunk, KvLayout, PAGE_TOKENS, PENDING};
use aloft_types::protocol::SequenceId;
use aloft_types::{BatchLimits, Limit, Named, Priority, TokenId};

pub use draft_budget::DraftBudget;
pub use prefill_budget::PrefillBudget;
pub use sequence::{Arrival, Planned};
pub use step_sizer::{Budget, StepSizer};
pub use time_share::{DEFAULT_SLOWDOWN, Demand, StepTime, TimeShare, Turn};

use lane::Lanes;
use pages::Pages;
use sequence::{Repeat, Sequence};

pub struct Scheduler {
    limits: BatchLimits,
    layout: KvLayout,
    pages: Pages,
    lanes: Lanes,
    running: Vec<Sequence>,
    arrivals: u64,
    preemptions: u64,
    shortage: Option<Limit>,
    /// By priority: it had a turn and could not use it, and nothing has changed since.
    is_stalled: [bool; 3],
    indivisible: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    /// Of its `kv_pages`.
    pub pages_held: usize,
    /// Since the scheduler was made.
    pub preemptions: u64,
    /// What the next in line lacked in the latest plan.
    pub shortage: Option<Limit>,
}

/// A plan in the making.
struct Step {
    plan: Vec<Planned>,
    budget: usize,
    /// The next in line did not fit. None may overtake it, or a large one could wait for ever.
    blocked: bool,
    /// Lanes that did not fit and may be overtaken, because their own paused sequences hold the room.
    passed_over: Vec<usize>,
}

impl Scheduler {
    pub fn new(limits: BatchLimits, layout: KvLayout, kv_pages: usize) -> Self {
        assert!((1..=limits.tokens).contains(&limits.sequences));
        Self {
            limits,
            layout,
            pages: Pages::new(kv_pages * layout.tables()),
            lanes: Lanes::default(),
            running: Vec::new(),
            arrivals: 0,
            preemptions: 0,
            shortage: None,
            is_stalled: [false; 3],
            indivisible: false,
        }
    }

    /// For an encoder, where a position depends on later ones: each sequence is computed in one step,
    /// and shares no page.
    #[must_use]
    pub fn indivisible(self) -> Self {
        Self { indivisible: true, ..self }
    }

    /// A sequence that holds a page past the new end is recomputed, and so are those past the new number of
    /// sequences. The longest must still fit.
    pub fn resize(&mut self, limits: BatchLimits, kv_pages: usize) {
        assert!((1..=limits.tokens).contains(&limits.sequences));
        self.limits = limits;
        self.is_stalled = [false; 3];
        self.shed_sequences();
        let capacity = kv_pages * self.layout.tables();
        let is_cut = |sequence: &Sequence| sequence.claim.pages().any(|page| page as usize >= capacity);
        while let Some(index) = self.running.iter().position(is_cut) {
            self.preempt(index, Repeat::Free);
        }
        self.pages.resize(capacity);
    }

    /// The most tokens that one sequence may ever be planned with.
    pub fn longest_sequence(&self) -> usize {
        let held = self.layout.longest_sequence(self.pages.capacity() / self.layout.tables() * PAGE_TOKENS);
        if self.indivisible { held.min(self.limits.tokens) } else { held }
    }

    pub fn add(&mut self, arrival: Arrival) {
        assert!(arrival.logits_from < arrival.tokens.len() && arrival.tokens.len() <= self.longest_sequence());
        self.arrivals += 1;
        self.is_stalled = [false; 3];
        let lane = self.lanes.join(&arrival.workload, arrival.priority);
        let sequence = Sequence::new(arrival, lane, self.arrivals, self.layout, !self.indivisible);
        self.lanes[lane].waiting.push_back(sequence);
    }

    /// Gives a sequence the token that its last logits led to.
    pub fn push(&mut self, id: SequenceId, token: TokenId) {
        self.change(id, |sequence, pages| sequence.push(token, pages));
    }

    /// Adds a draft to one part of the plan that was just made, as far as there is room. It returns how many tokens of it
    /// fit. [`Self::verify`] must follow the step.
    pub fn draft(&mut self, plan: &mut [Planned], part: usize, tokens: impl Iterator<Item = TokenId>) -> usize {
        let room = self.limits.tokens.saturating_sub(plan.iter().map(|planned| planned.positions.len()).sum());
        let Some(index) = self.position(plan[part].id) else { return 0 };
        let sequence = &mut self.running[index];
        let drafted =
            tokens.take(room).take_while(|&token| sequence.try_draft(token, &mut plan[part], &mut self.pages)).count();
        self.lanes[sequence.lane].served += drafted as u64;
        drafted
    }

    /// In place of [`Self::push`], for a token that [`Self::verify`] may take back some steps later. It is only for a
    /// layout of full tables.
    pub fn push_guess(&mut self, id: SequenceId, token: TokenId) {
        self.change(id, |sequence, _| sequence.push_guess(token));
    }

    /// Gives a sequence at least one token, in place of all its guesses.
    pub fn verify(&mut self, id: SequenceId, tokens: &[TokenId]) {
        self.change(id, |sequence, pages| sequence.verify(tokens, pages));
    }

    /// In place of [`Self::push`], where no token could be drawn. A later step asks for the same logits again.
    /// It must come before the next plan.
    pub fn repeat_last_position(&mut self, id: SequenceId) {
        let mut is_intact = true;
        self.change(id, |sequence, _| is_intact = sequence.repeat_last_position());
        if let Some(index) = self.position(id).filter(|_| !is_intact) {
            self.preempt(index, Repeat::Free);
        }
    }

    /// A paused sequence keeps its place in the batch, but is in no plan.
    pub fn set_paused(&mut self, id: SequenceId, is_paused: bool) {
        self.change(id, |sequence, _| sequence.is_paused = is_paused);
    }

    /// Lets the next step be planned before the token is known that `row` of this step will give. [`Self::push`] must
    /// bring the token before any further plan, and the next step must not be undone.
    pub fn push_pending(&mut self, id: SequenceId, row: usize) {
        if let Some(index) = self.position(id) {
            self.running[index].tokens.push(PENDING | row as TokenId);
        }
    }

    /// Ends a sequence, wherever it is. Its full pages stay cached until the room is needed.
    pub fn remove(&mut self, id: SequenceId) {
        self.is_stalled = [false; 3];
        match self.position(id) {
            Some(index) => self.running.remove(index).release(&mut self.pages),
            None => self.lanes.remove(id),
        }
    }

    /// Plans the next step, and from then on counts it as computed. The caller runs it, and then
    /// either pushes a token to or removes each sequence that it took to the end of its tokens.
    pub fn plan(&mut self) -> Vec<Planned> {
        self.plan_within(Budget { priority: Priority::Critical, tokens: usize::MAX, background_tokens: usize::MAX })
    }

    /// [`Self::plan`], with a smaller budget for this step.
    pub fn plan_within(&mut self, budget: Budget) -> Vec<Planned> {
        for sequence in &mut self.running {
            sequence.newly_admitted = false;
        }
        self.make_room();
        // A lower priority's turn must not take the room that a higher one is waiting for.
        let is_outranked = self.lanes.iter().any(|lane| lane.priority < budget.priority && !lane.waiting.is_empty());
        let blocked = is_outranked && self.shortage.is_some();
        let tokens = budget.tokens.min(self.limits.tokens);
        let mut step = Step { plan: Vec::new(), budget: tokens, blocked, passed_over: Vec::new() };
        for &priority in Priority::ALL.iter().filter(|&&priority| priority >= budget.priority) {
            step.budget = step.budget.min(self.most_tokens(priority, &step.plan, budget));
            self.plan_prefill(priority, &mut step);
            self.plan_decode(priority, &mut step);
        }
        let batch_has_room = self.running.len() < self.limits.sequences;
        let is_short = step.blocked || !step.passed_over.is_empty();
        self.shortage = is_short.then_some(if batch_has_room { Limit::KvCache } else { Limit::BatchSize });
        self.is_stalled[budget.priority as usize] = step.plan.iter().all(|planned| planned.priority != budget.priority);
        step.plan
    }

    /// The model's input for the plan that was just made.
    pub fn chunks(&self, plan: &[Planned]) -> Vec<Chunk<'_>> {
        plan.iter().filter_map(|planned| Some(self.running[self.position(planned.id)?].chunk(planned))).collect()
    }

    /// Takes back the plan that was just made, for a step that was stopped part-way.
    pub fn undo(&mut self, plan: &[Planned]) {
        self.is_stalled = [false; 3];
        for planned in plan {
            if let Some(index) = self.position(planned.id) {
                self.lanes[self.running[index].lane].served -= planned.positions.len() as u64;
                self.running[index].retreat(planned, &mut self.pages);
            }
        }
        // These may count on pages that the step was to fill.
        while let Some(index) = self.running.iter().position(|sequence| sequence.newly_admitted) {
            self.preempt(index, Repeat::Billed);
        }
    }

    /// After a step that failed, no page can be trusted. Running sequences go back to the queue.
    pub fn forget_pages(&mut self) {
        self.is_stalled = [false; 3];
        for index in (0..self.running.len()).rev() {
            self.preempt(index, Repeat::Free);
        }
        self.pages = Pages::new(self.pages.capacity());
    }

    /// The running sequences in decode, which must get a token in every step. Background ones need not.
    pub fn decoding_sequences(&self) -> impl Iterator<Item = (SequenceId, Priority)> {
        let live = self.running.iter().filter(|sequence| sequence.priority != Priority::Background);
        live.filter(|sequence| sequence.is_decoding()).map(|sequence| (sequence.id, sequence.priority))
    }

    /// The highest priority that has a sequence.
    pub fn urgency(&self) -> Option<Priority> {
        let waiting = self.lanes.iter().filter(|lane| !lane.waiting.is_empty()).map(|lane| lane.priority);
        waiting.chain(self.running.iter().map(|sequence| sequence.priority)).min()
    }

    /// Whether a plan for this priority may have something to compute.
    pub fn is_ready(&self, priority: Priority) -> bool {
        let is_waiting = self.lanes.iter().any(|lane| lane.priority == priority && !lane.waiting.is_empty());
        let is_running = self.running.iter().any(|sequence| sequence.priority == priority && !sequence.is_paused);
        (is_waiting || is_running) && !self.is_stalled[priority as usize]
    }

    pub fn load(&self) -> Load {
        Load {
            running: self.running.len(),
            waiting: self.lanes.iter().map(|lane| lane.waiting.len()).sum(),
            pages_held: (self.pages.capacity() - self.pages.available()).div_ceil(self.layout.tables()),
            preemptions: self.preemptions,
            shortage: self.shortage,
        }
    }

    fn position(&self, id: SequenceId) -> Option<usize> {
        self.running.iter().position(|sequence| sequence.id == id)
    }

    fn change(&mut self, id: SequenceId, change: impl FnOnce(&mut Sequence, &mut Pages)) {
        self.is_stalled = [false; 3];
        // A plan that was made while its token was pending may have preempted it.
        let sequence = self.running.iter_mut().find(|sequence| sequence.id == id).or_else(|| self.lanes.find(id));
        if let Some(sequence) = sequence {
            change(sequence, &mut self.pages);
        }
    }

    /// What a priority may add to the `plan` of those above it, whose first tokens must not be put off for long.
    fn most_tokens(&self, priority: Priority, plan: &[Planned], budget: Budget) -> usize {
        let lengths = plan.iter().map(|planned| planned.positions.len());
        let higher_prefill: usize = lengths.filter(|&length| length > 1 || self.indivisible).sum();
        match (priority, higher_prefill) {
            (Priority::Background, 0) => budget.background_tokens,
            (Priority::Background, _) => 0,
            (_, 0) => usize::MAX,
            (_, _) => self.decoding(priority).count() + higher_prefill / 2,
        }
    }

    /// Chunked prefill, with what the budget has left once every decoding sequence has its token.
    fn plan_prefill(&mut self, priority: Priority, step: &mut Step) {
        // Background work may get a few tokens a step, and its decodes must not take them all.
        let most_reserved = if priority == Priority::Background { step.budget / 2 } else { usize::MAX };
        loop {
            let prefilling =
                |lane| self.running.iter().position(|sequence| sequence.lane == lane && sequence.is_prefilling());
            let may_admit = |lane| !step.blocked && !step.passed_over.contains(&lane);
            let wants_turn =
                |lane| prefilling(lane).is_some() || (may_admit(lane) && !self.lanes[lane].waiting.is_empty());
            let Some(lane) = self.lanes.least_served(priority, wants_turn) else { return };
            let spare = step.budget.saturating_sub(self.decoding(priority).count().min(most_reserved));
            match prefilling(lane) {
                Some(index) => {
                    let uncomputed = self.running[index].uncomputed();
                    // An encoder's first text goes in whole, even where the turn is too short for it.
                    let is_first_text = self.indivisible && step.plan.is_empty() && spare > 0;
                    let tokens = if is_first_text { uncomputed } else { spare.min(uncomputed) };
                    if tokens == 0 || (self.indivisible && tokens < uncomputed) {
                        return;
                    }
                    self.advance(index, tokens, step);
                    if self.running[index].uncomputed() > 0 {
                        return;
                    }
                }
                // With the batch full, admitting means preempting, and that frees budget too.
                None if spare > 0 || self.running.len() == self.limits.sequences => {
                    if self.admit(lane, &step.plan) {
                        continue;
                    } else if self.running.iter().any(|sequence| sequence.lane == lane && sequence.is_paused) {
                        step.passed_over.push(lane);
                    } else {
                        step.blocked = true;
                    }
                }
                None => return,
            }
        }
    }

    fn plan_decode(&mut self, priority: Priority, step: &mut Step) {
        let is_planned = |index: &usize| step.plan.iter().any(|planned| planned.id == self.running[*index].id);
        let mut decoding: Vec<usize> = self.decoding(priority).filter(|index| !is_planned(index)).collect();
        decoding.sort_by_key(|&index| (self.lanes[self.running[index].lane].served, self.running[index].arrival));
        decoding.truncate(step.budget);
        for index in decoding {
            self.advance(index, 1, step);
        }
    }

    fn decoding(&self, priority: Priority) -> impl Iterator<Item = usize> {
        (0..self.running.len())
            .filter(move |&index| self.running[index].priority == priority && self.running[index].is_decoding())
    }

    fn advance(&mut self, index: usize, most: usize, step: &mut Step) {
        let sequence = &mut self.running[index];
        let planned = sequence.advance(most, &mut self.pages);
        self.lanes[sequence.lane].served += planned.positions.len() as u64;
        step.budget = step.budget.saturating_sub(planned.positions.len());
        step.plan.push(planned);
    }
}
