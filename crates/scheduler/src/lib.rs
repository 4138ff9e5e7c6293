//! Decides what each engine step computes. A plain state machine: no tensors, threads or clocks.
//!
//! One token budget covers prefill and decode alike. It goes to priorities in order; within one, to
//! the workload that has had the fewest tokens; and within a workload, in order of arrival. When the
//! batch is full or KV pages run out, a sequence is preempted, and recomputed later.

mod lane;
mod pages;
mod preemption;
mod prefill_budget;
mod sequence;

use aloft_types::model::{Chunk, PAGE_TOKENS, PENDING};
use aloft_types::protocol::SequenceId;
use aloft_types::{BatchLimits, Limit, Named, Priority, TokenId};

pub use prefill_budget::PrefillBudget;
pub use sequence::{Arrival, Planned};

use lane::Lanes;
use pages::Pages;
use sequence::Sequence;

/// Background work joins a step that has other work only up to this many tokens in all. So small a
/// step waits on memory, not arithmetic, and the extra rows hardly slow it.
const SHARED_STEP_TOKENS: usize = 12;

pub struct Scheduler {
    limits: BatchLimits,
    pages: Pages,
    lanes: Lanes,
    running: Vec<Sequence>,
    arrivals: u64,
    preemptions: u64,
    shortage: Option<Limit>,
    indivisible: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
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
}

impl Scheduler {
    pub fn new(limits: BatchLimits, kv_pages: usize) -> Self {
        assert!((1..=limits.tokens).contains(&limits.sequences));
        Self {
            limits,
            pages: Pages::new(kv_pages),
            lanes: Lanes::default(),
            running: Vec::new(),
            arrivals: 0,
            preemptions: 0,
            shortage: None,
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
        self.shed_sequences();
        let is_cut = |sequence: &Sequence| sequence.pages.iter().any(|&page| page as usize >= kv_pages);
        while let Some(index) = self.running.iter().position(is_cut) {
            self.preempt(index);
        }
        self.pages.resize(kv_pages);
    }

    /// The most tokens that one sequence may ever be planned with.
    pub fn longest_sequence(&self) -> usize {
        let held = self.pages.capacity() * PAGE_TOKENS;
        if self.indivisible { held.min(self.limits.tokens) } else { held }
    }

    pub fn add(&mut self, arrival: Arrival) {
        assert!(arrival.logits_from < arrival.tokens.len() && arrival.tokens.len() <= self.longest_sequence());
        self.arrivals += 1;
        let lane = self.lanes.join(&arrival.workload, arrival.priority);
        self.lanes[lane].waiting.push_back(Sequence::new(arrival, lane, self.arrivals, !self.indivisible));
    }

    /// Gives a sequence the token that its last logits led to.
    pub fn push(&mut self, id: SequenceId, token: TokenId) {
        // A plan that was made while the token was pending may have preempted it.
        let sequence = self.running.iter_mut().find(|sequence| sequence.id == id).or_else(|| self.lanes.find(id));
        if let Some(sequence) = sequence {
            sequence.push(token, &mut self.pages);
        }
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
        match self.position(id) {
            Some(index) => self.running.remove(index).release(&mut self.pages),
            None => self.lanes.remove(id),
        }
    }

    /// Plans the next step, and from then on counts it as computed. The caller runs it, and then
    /// either pushes a token to or removes each sequence that it took to the end of its tokens.
    pub fn plan(&mut self) -> Vec<Planned> {
        self.plan_within(self.limits.tokens)
    }

    /// [`Self::plan`], with a smaller budget for this step.
    pub fn plan_within(&mut self, tokens: usize) -> Vec<Planned> {
        let budget = tokens.min(self.limits.tokens);
        for sequence in &mut self.running {
            sequence.newly_admitted = false;
        }
        self.make_room();
        let mut step = Step { plan: Vec::new(), budget, blocked: false };
        for &priority in Priority::ALL {
            let spent = budget - step.budget;
            if priority == Priority::Background && spent > 0 {
                step.budget = step.budget.min(SHARED_STEP_TOKENS.saturating_sub(spent));
            }
            self.plan_prefill(priority, &mut step);
            self.plan_decode(priority, &mut step);
        }
        let batch_has_room = self.running.len() < self.limits.sequences;
        self.shortage = step.blocked.then_some(if batch_has_room { Limit::KvCache } else { Limit::BatchSize });
        step.plan
    }

    /// The model's input for the plan that was just made.
    pub fn chunks(&self, plan: &[Planned]) -> Vec<Chunk<'_>> {
        let chunk = |planned: &Planned| {
            let Sequence { tokens, pages, .. } = &self.running[self.position(planned.id)?];
            let Planned { ref positions, logits, .. } = *planned;
            Some(Chunk { tokens: &tokens[positions.clone()], start: positions.start, pages, logits })
        };
        plan.iter().filter_map(chunk).collect()
    }

    /// Takes back the plan that was just made, for a step that was stopped part-way.
    pub fn undo(&mut self, plan: &[Planned]) {
        for planned in plan {
            if let Some(index) = self.position(planned.id) {
                self.running[index].retreat(planned, &mut self.pages);
            }
        }
        // These may count on pages that the step was to fill.
        while let Some(index) = self.running.iter().position(|sequence| sequence.newly_admitted) {
            self.preempt(index);
        }
    }

    /// After a step that failed, no page can be trusted. Running sequences go back to the queue.
    pub fn forget_pages(&mut self) {
        for index in (0..self.running.len()).rev() {
            self.preempt(index);
        }
        self.pages = Pages::new(self.pages.capacity());
    }

    /// The running sequences in decode, which must get a token in every step. Background ones need not.
    pub fn decoding_sequences(&self) -> impl Iterator<Item = SequenceId> {
        let live = self.running.iter().filter(|sequence| sequence.priority != Priority::Background);
        live.filter(|sequence| sequence.uncomputed() == 1).map(|sequence| sequence.id)
    }

    /// The highest priority that has a sequence.
    pub fn urgency(&self) -> Option<Priority> {
        let waiting = self.lanes.iter().filter(|lane| !lane.waiting.is_empty()).map(|lane| lane.priority);
        waiting.chain(self.running.iter().map(|sequence| sequence.priority)).min()
    }

    pub fn load(&self) -> Load {
        Load {
            running: self.running.len(),
            waiting: self.lanes.iter().map(|lane| lane.waiting.len()).sum(),
            pages_held: self.pages.capacity() - self.pages.available(),
            preemptions: self.preemptions,
            shortage: self.shortage,
        }
    }

    fn position(&self, id: SequenceId) -> Option<usize> {
        self.running.iter().position(|sequence| sequence.id == id)
    }

    /// Chunked prefill, with what the budget has left once every decoding sequence has its token.
    fn plan_prefill(&mut self, priority: Priority, step: &mut Step) {
        loop {
            let prefilling =
                |lane| self.running.iter().position(|sequence| sequence.lane == lane && sequence.uncomputed() > 1);
            let wants_turn =
                |lane| prefilling(lane).is_some() || !(step.blocked || self.lanes[lane].waiting.is_empty());
            let Some(lane) = self.lanes.least_served(priority, wants_turn) else { return };
            let spare = step.budget.saturating_sub(self.decoding(priority).count());
            match prefilling(lane) {
                Some(index) if spare >= if self.indivisible { self.running[index].uncomputed() } else { 1 } => {
                    self.advance(index, spare, step);
                    if self.running[index].uncomputed() > 0 {
                        return;
                    }
                }
                // With the batch full, admitting means preempting, and that frees budget too.
                None if spare > 0 || self.running.len() == self.limits.sequences => {
                    step.blocked = !self.admit(lane, &step.plan)
                }
                _ => return,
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
            .filter(move |&index| self.running[index].priority == priority && self.running[index].uncomputed() == 1)
    }

    fn advance(&mut self, index: usize, most: usize, step: &mut Step) {
        let sequence = &mut self.running[index];
        let planned = sequence.advance(most, &mut self.pages);
        self.lanes[sequence.lane].served += planned.positions.len() as u64;
        step.budget -= planned.positions.len();
        step.plan.push(planned);
    }
}
