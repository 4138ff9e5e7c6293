use std::collections::{BTreeMap, HashMap, HashSet};

use aloft_scheduler::{Arrival, Budget, Planned, Scheduler};
use aloft_types::model::{Chunk, KvLayout, PAGE_TOKENS, PageId};
use aloft_types::protocol::SequenceId;
use aloft_types::{BatchLimits, Priority, TokenId};

pub type Workload = (&'static str, Priority);

pub const APP: Workload = ("app", Priority::Interactive);
pub const OTHER_APP: Workload = ("other-app", Priority::Interactive);
pub const ALERTS: Workload = ("alerts", Priority::Critical);
pub const BATCH: Workload = ("batch", Priority::Background);
pub const OTHER_BATCH: Workload = ("other-batch", Priority::Background);

/// Plays the worker and the model, and checks every step that the scheduler plans.
pub struct World {
    pub scheduler: Scheduler,
    pub limits: BatchLimits,
    pub layout: KvLayout,
    /// In order of arrival.
    pub live: BTreeMap<SequenceId, Live>,
    /// For each slot of the KV cache, the workload, the table or part of a state, and the whole context that it was
    /// computed from. A state is in a page's first slot.
    pub slots: HashMap<(PageId, usize), (Workload, usize, Vec<TokenId>)>,
    arrivals: u64,
    /// Nothing has let a sequence pass an older one.
    pub is_in_order: bool,
    /// So many more rows will give no token, and be asked for again.
    pub misses: usize,
}

pub struct Live {
    workload: Workload,
    tokens: Vec<TokenId>,
    next_logits: usize,
    final_length: usize,
}

impl World {
    pub fn new(tokens: usize, sequences: usize, kv_pages: usize) -> Self {
        Self::with_layout(tokens, sequences, KvLayout::default(), kv_pages)
    }

    pub fn with_layout(tokens: usize, sequences: usize, layout: KvLayout, kv_pages: usize) -> Self {
        let limits = BatchLimits { tokens, sequences };
        Self {
            scheduler: Scheduler::new(limits, layout, kv_pages),
            layout,
            limits,
            live: BTreeMap::new(),
            slots: HashMap::new(),
            arrivals: 0,
            is_in_order: true,
            misses: 0,
        }
    }

    pub fn add(&mut self, tokens: Vec<TokenId>, new_tokens: usize, score_prompt: bool) -> SequenceId {
        self.add_for(APP, tokens, new_tokens, score_prompt)
    }

    pub fn add_for(
        &mut self,
        workload: Workload,
        tokens: Vec<TokenId>,
        new_tokens: usize,
        score_prompt: bool,
    ) -> SequenceId {
        self.arrivals += 1;
        self.is_in_order &= workload == APP;
        let (id, logits_from) = (SequenceId(self.arrivals), if score_prompt { 0 } else { tokens.len() - 1 });
        self.scheduler.add(Arrival {
            id,
            workload: workload.0.into(),
            cache_scope: workload.0.into(),
            priority: workload.1,
            tokens: tokens.clone(),
            logits_from,
            adapter: None,
        });
        self.live
            .insert(id, Live { workload, final_length: tokens.len() + new_tokens, tokens, next_logits: logits_from });
        id
    }

    /// A step that is stopped part-way, and leaves rubbish where it was to write.
    pub fn interrupted_step(&mut self) {
        let plan = self.scheduler.plan();
        for chunk in self.scheduler.chunks(&plan) {
            for table in 0..self.layout.tables() {
                let pages = chunk.table(&self.layout, table);
                chunk.positions().for_each(|at| drop(self.slots.remove(&(pages[at / PAGE_TOKENS], at % PAGE_TOKENS))));
            }
            for (_, state) in saved_states(&chunk) {
                state.iter().for_each(|&page| drop(self.slots.remove(&(page, 0))));
            }
        }
        self.scheduler.undo(&plan);
    }

    /// The tokens that each workload gets in the next `steps` steps.
    pub fn tokens_over(&mut self, steps: usize) -> HashMap<&'static str, usize> {
        let owners: HashMap<_, _> = self.live.iter().map(|(&id, live)| (id, live.workload.0)).collect();
        let mut tokens = HashMap::new();
        (0..steps)
            .flat_map(|_| self.step())
            .for_each(|planned| *tokens.entry(owners[&planned.id]).or_default() += planned.positions.len());
        tokens
    }

    pub fn remove(&mut self, id: SequenceId) {
        self.scheduler.remove(id);
        self.live.remove(&id);
    }

    pub fn step(&mut self) -> Vec<Planned> {
        let plan = self.scheduler.plan();
        // The highest priority always moves; and where one workload has had the engine to itself, its oldest do.
        assert_eq!(plan.first().map(|planned| planned.priority), self.live.values().map(|live| live.workload.1).min());
        let is_planned = |id| plan.iter().any(|planned| planned.id == id);
        if self.is_in_order {
            assert!(self.live.keys().take(plan.len()).all(|&id| is_planned(id)));
        }
        self.run(plan)
    }

    /// A turn that leaves out the priorities above the budget's.
    pub fn turn(&mut self, budget: Budget) {
        self.is_in_order = false;
        let plan = self.scheduler.plan_within(budget);
        let is_background = |planned: &&Planned| planned.priority == Priority::Background;
        let background: usize = plan.iter().filter(is_background).map(|planned| planned.positions.len()).sum();
        assert!(background <= budget.background_tokens);
        assert!(plan.iter().all(|planned| planned.priority >= budget.priority));
        self.run(plan);
    }

    fn run(&mut self, plan: Vec<Planned>) -> Vec<Planned> {
        self.compute(&plan);
        plan.iter().for_each(|planned| self.go_on(planned));
        plan
    }

    fn compute(&mut self, plan: &[Planned]) {
        assert!(plan.len() <= self.limits.sequences);
        assert!(plan.iter().map(|planned| planned.positions.len()).sum::<usize>() <= self.limits.tokens);
        assert!(plan.iter().all(|planned| !planned.positions.is_empty()));
        let (mut held, mut written) = (HashSet::<PageId>::new(), HashMap::new());
        for (planned, chunk) in plan.iter().zip(self.scheduler.chunks(plan)) {
            let live = self.live.get_mut(&planned.id).unwrap();
            assert_eq!(chunk.tokens, &live.tokens[chunk.positions()]);
            let (tables, context) =
                (self.layout.tables(), |part, seen| (live.workload, part, live.tokens[..seen].to_vec()));
            let mut write = |slots: &mut HashMap<_, _>, slot: (PageId, usize), part, seen| {
                assert_eq!(*written.entry(slot.0).or_insert(planned.id), planned.id, "two writers");
                slots.insert(slot, context(part, seen));
            };
            for table in 0..tables {
                let pages = chunk.table(&self.layout, table);
                let slot = |position: usize| (pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
                chunk.positions().for_each(|position| write(&mut self.slots, slot(position), table, position + 1));
                let reach = if table < self.layout.full_tables { usize::MAX } else { self.layout.window };
                for position in (chunk.start + 1).saturating_sub(reach)..chunk.end() {
                    assert!(self.slots[&slot(position)] == context(table, position + 1), "stale or foreign KV");
                }
            }
            assert_eq!([chunk.states.before.len(), chunk.states.after.len()], [self.layout.state_pages; 2]);
            for (part, &page) in (tables..).zip(chunk.states.before).filter(|_| chunk.start > 0) {
                assert!(self.slots[&(page, 0)] == context(part, chunk.start), "stale or foreign state");
            }
            for (seen, state) in saved_states(&chunk) {
                assert!((chunk.start + 1..=chunk.end()).contains(&seen));
                (tables..).zip(state).for_each(|(part, &page)| write(&mut self.slots, (page, 0), part, seen));
            }
            for position in chunk.logit_positions() {
                assert_eq!(position, live.next_logits, "logits are asked for once each, in order");
                live.next_logits += 1;
            }
            held.extend(chunk.pages);
        }
        if plan.len() == self.scheduler.load().running && self.layout == KvLayout::default() {
            assert_eq!(self.scheduler.load().pages_held, held.len(), "a page leaked");
        }
    }

    fn go_on(&mut self, planned: &Planned) {
        let live = self.live.get_mut(&planned.id).unwrap();
        if planned.positions.end < live.tokens.len() {
            return;
        }
        assert_eq!(live.next_logits, live.tokens.len());
        if self.misses > 0 {
            (self.misses, self.is_in_order) = (self.misses - 1, false);
            live.next_logits -= 1;
            return self.scheduler.repeat_last_position(planned.id);
        }
        let token = next_token(&live.tokens);
        live.tokens.push(token);
        if live.tokens.len() >= live.final_length {
            self.remove(planned.id);
        } else {
            self.scheduler.push(planned.id, token);
        }
    }

    /// A step in which each decoding sequence has a draft, whose first `right` tokens are what it will go on with.
    pub fn step_with_drafts(&mut self, right: usize, wrong: usize) {
        let mut plan = self.scheduler.plan();
        let (mut drafted, misses) = (HashMap::new(), std::mem::take(&mut self.misses));
        for part in 0..plan.len() {
            let live = self.live.get_mut(&plan[part].id).unwrap();
            let known = live.tokens.len();
            if plan[part].positions != (known - 1..known) || plan[part].logits == 0 {
                continue;
            }
            for nth in 0..(right + wrong).min(live.final_length.saturating_sub(known + 1)) {
                live.tokens.push((next_token(&live.tokens) + TokenId::from(nth >= right)) % 3);
            }
            let count = self.scheduler.draft(&mut plan, part, live.tokens[known..].iter().copied());
            live.tokens.truncate(known + count);
            drafted.insert(plan[part].id, (known, count.min(right)));
        }
        self.compute(&plan);
        for planned in &plan {
            let Some(&(known, right)) = drafted.get(&planned.id) else {
                self.go_on(planned);
                continue;
            };
            let live = self.live.get_mut(&planned.id).unwrap();
            live.tokens.truncate(known + right);
            live.next_logits = live.tokens.len();
            live.tokens.push(next_token(&live.tokens));
            if live.tokens.len() >= live.final_length {
                self.remove(planned.id);
            } else {
                self.scheduler.verify(planned.id, &live.tokens[known..]);
            }
        }
        self.misses = misses;
    }

    /// Runs until every sequence has ended, and returns the tokens computed.
    pub fn drain(&mut self) -> usize {
        // Nobody starves: at one token a step, this is time enough for all, with room for recomputing.
        let work_bound: usize = self.live.values().map(|live| 3 * live.final_length).sum();
        let computed = (0..work_bound).flat_map(|_| self.step()).map(|planned| planned.positions.len()).sum();
        assert!(self.live.is_empty());
        assert_eq!(self.scheduler.load().pages_held, 0);
        computed
    }
}

/// Equal contexts go on equally, so generated pages are shared too.
fn next_token(context: &[TokenId]) -> TokenId {
    context.iter().sum::<TokenId>() % 3
}

/// Each with the number of tokens that it has seen.
fn saved_states<'a>(chunk: &Chunk<'a>) -> impl Iterator<Item = (usize, &'a [PageId])> {
    let snapshots = chunk.states.snapshots.iter().map(|snapshot| (snapshot.position, &snapshot.pages[..]));
    snapshots.chain([(chunk.end(), chunk.states.after)])
}
