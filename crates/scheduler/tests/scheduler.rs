use std::collections::{BTreeMap, HashMap, HashSet};

use aloft_scheduler::{Arrival, Budget, Planned, Scheduler};
use aloft_types::model::{PAGE_TOKENS, PageId};
use aloft_types::protocol::SequenceId;
use aloft_types::{BatchLimits, Priority, TokenId};

type Workload = (&'static str, Priority);

const APP: Workload = ("app", Priority::Interactive);
const OTHER_APP: Workload = ("other-app", Priority::Interactive);
const ALERTS: Workload = ("alerts", Priority::Critical);
const BATCH: Workload = ("batch", Priority::Background);
const OTHER_BATCH: Workload = ("other-batch", Priority::Background);

/// Plays the worker and the model, and checks every step that the scheduler plans.
struct World {
    scheduler: Scheduler,
    limits: BatchLimits,
    /// In order of arrival.
    live: BTreeMap<SequenceId, Live>,
    /// For each slot of the KV cache, the workload and the whole context that it was computed from.
    slots: HashMap<(PageId, usize), (Workload, Vec<TokenId>)>,
    arrivals: u64,
    /// Nothing has let a sequence pass an older one.
    is_in_order: bool,
}

struct Live {
    workload: Workload,
    tokens: Vec<TokenId>,
    next_logits: usize,
    final_length: usize,
}

impl World {
    fn new(tokens: usize, sequences: usize, kv_pages: usize) -> Self {
        let limits = BatchLimits { tokens, sequences };
        Self {
            scheduler: Scheduler::new(limits, kv_pages),
            limits,
            live: BTreeMap::new(),
            slots: HashMap::new(),
            arrivals: 0,
            is_in_order: true,
        }
    }

    fn add(&mut self, tokens: Vec<TokenId>, new_tokens: usize, score_prompt: bool) -> SequenceId {
        self.add_for(APP, tokens, new_tokens, score_prompt)
    }

    fn add_for(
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
        });
        self.live
            .insert(id, Live { workload, final_length: tokens.len() + new_tokens, tokens, next_logits: logits_from });
        id
    }

    /// A step that is stopped part-way, and leaves rubbish where it was to write.
    fn interrupted_step(&mut self) {
        let plan = self.scheduler.plan();
        for chunk in self.scheduler.chunks(&plan) {
            chunk
                .positions()
                .for_each(|at| drop(self.slots.remove(&(chunk.pages[at / PAGE_TOKENS], at % PAGE_TOKENS))));
        }
        self.scheduler.undo(&plan);
    }

    /// The tokens that each workload gets in the next `steps` steps.
    fn tokens_over(&mut self, steps: usize) -> HashMap<&'static str, usize> {
        let owners: HashMap<_, _> = self.live.iter().map(|(&id, live)| (id, live.workload.0)).collect();
        let mut tokens = HashMap::new();
        (0..steps)
            .flat_map(|_| self.step())
            .for_each(|planned| *tokens.entry(owners[&planned.id]).or_default() += planned.positions.len());
        tokens
    }

    fn remove(&mut self, id: SequenceId) {
        self.scheduler.remove(id);
        self.live.remove(&id);
    }

    fn step(&mut self) -> Vec<Planned> {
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
    fn turn(&mut self, budget: Budget) {
        self.is_in_order = false;
        let plan = self.scheduler.plan_within(budget);
        let is_background = |planned: &&Planned| planned.priority == Priority::Background;
        let background: usize = plan.iter().filter(is_background).map(|planned| planned.positions.len()).sum();
        assert!(background <= budget.background_tokens);
        assert!(plan.iter().all(|planned| planned.priority >= budget.priority));
        self.run(plan);
    }

    fn run(&mut self, plan: Vec<Planned>) -> Vec<Planned> {
        assert!(plan.len() <= self.limits.sequences);
        assert!(plan.iter().map(|planned| planned.positions.len()).sum::<usize>() <= self.limits.tokens);
        assert!(plan.iter().all(|planned| !planned.positions.is_empty()));
        let (mut held, mut written) = (HashSet::<PageId>::new(), HashMap::new());
        for (planned, chunk) in plan.iter().zip(self.scheduler.chunks(&plan)) {
            let live = self.live.get_mut(&planned.id).unwrap();
            let slot = |position: usize| (chunk.pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
            assert_eq!(chunk.tokens, &live.tokens[chunk.positions()]);
            for position in chunk.positions() {
                assert_eq!(*written.entry(slot(position).0).or_insert(planned.id), planned.id, "two writers");
                self.slots.insert(slot(position), (live.workload, live.tokens[..=position].to_vec()));
            }
            for position in 0..chunk.end() {
                let (workload, context) = &self.slots[&slot(position)];
                assert!(*workload == live.workload && *context == live.tokens[..=position], "stale or foreign KV");
            }
            for position in chunk.logit_positions() {
                assert_eq!(position, live.next_logits, "logits are asked for once each, in order");
                live.next_logits += 1;
            }
            held.extend(chunk.pages);
        }
        if plan.len() == self.scheduler.load().running {
            assert_eq!(self.scheduler.load().pages_held, held.len(), "a page leaked");
        }

        for planned in &plan {
            let live = self.live.get_mut(&planned.id).unwrap();
            if planned.positions.end == live.tokens.len() {
                assert_eq!(live.next_logits, live.tokens.len());
                // Equal contexts go on equally, so generated pages are shared too.
                let token = live.tokens.iter().sum::<TokenId>() % 3;
                live.tokens.push(token);
                if live.tokens.len() >= live.final_length {
                    self.remove(planned.id);
                } else {
                    self.scheduler.push(planned.id, token);
                }
            }
        }
        plan
    }

    /// Runs until every sequence has ended, and returns the tokens computed.
    fn drain(&mut self) -> usize {
        // Nobody starves: at one token a step, this is time enough for all, with room for recomputing.
        let work_bound: usize = self.live.values().map(|live| 3 * live.final_length).sum();
        let computed = (0..work_bound).flat_map(|_| self.step()).map(|planned| planned.positions.len()).sum();
        assert!(self.live.is_empty());
        assert_eq!(self.scheduler.load().pages_held, 0);
        computed
    }
}

#[test]
fn random_arrivals_cancels_and_preemptions_leak_nothing_and_starve_nobody() {
    let mut preemptions = 0;
    for seed in 0..400 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (budget, kv_pages) = (random.usize(1..80), random.usize(1..14));
        let mut world = World::new(budget, random.usize(1..=budget.min(9)), kv_pages);
        let room = kv_pages * PAGE_TOKENS;
        let workloads = &[APP, OTHER_APP, BATCH, OTHER_BATCH, ALERTS][..random.usize(1..=5)];
        for _ in 0..200 {
            match random.u8(..50) {
                0..10 => {
                    let longest = random.usize(1..room);
                    let (length, family) = (random.usize(1..=longest), random.u32(..2));
                    let shared = random.usize(..=length);
                    let tokens = (0..length).map(|at| if at < shared { family } else { random.u32(..3) }).collect();
                    world.add_for(
                        *random.choice(workloads).unwrap(),
                        tokens,
                        random.usize(..=(room - length).min(60)),
                        random.u8(..5) == 0,
                    );
                }
                10..13 => random.choice(world.live.keys().copied()).into_iter().for_each(|id| world.remove(id)),
                13 if random.bool() => {
                    world.scheduler.forget_pages();
                    world.slots.clear();
                }
                14..18 => world.interrupted_step(),
                18..28 if workloads.len() > 1 => world.turn(Budget {
                    priority: random.choice(workloads).unwrap().1,
                    tokens: random.usize(1..40),
                    background_tokens: random.usize(..20),
                }),
                _ => drop(world.step()),
            }
        }
        let before = world.scheduler.load().preemptions;
        world.drain();
        preemptions += world.scheduler.load().preemptions - before;
        // Every page came back: a sequence that needs them all still runs.
        world.add(vec![7; room], 0, false);
        assert_eq!(world.drain(), room);
    }
    assert!(preemptions > 100, "the runs must reach preemption, and did {preemptions} times");
}

#[test]
fn requests_that_arrive_together_compute_their_shared_prefix_once() {
    for budget in [24, 512] {
        let mut world = World::new(budget, 16, 64);
        for own in 1..=8 {
            world.add([vec![0; 160], vec![own; 5]].concat(), 1, false);
        }
        assert_eq!(world.drain(), 160 + 8 * 5);
    }
}

#[test]
fn a_running_sequence_gets_a_token_in_every_step_of_a_long_prefill() {
    let mut world = World::new(32, 4, 64);
    world.add(vec![1; 4], 100, false);
    world.step();
    world.add(vec![2; 310], 1, false);
    for _ in 0..10 {
        assert_eq!(world.step().iter().map(|planned| planned.positions.len()).collect::<Vec<_>>(), [31, 1]);
    }
}

#[test]
fn the_least_recently_used_prefix_is_evicted_first() {
    let mut world = World::new(64, 4, 5);
    let mut run = |token| {
        world.add(vec![token; 33], 1, false);
        world.drain()
    };
    assert_eq!([run(1), run(2), run(1), run(3), run(1), run(2)], [33, 33, 1, 33, 1, 33]);
}

#[test]
fn urgent_work_preempts_background_work_at_once() {
    for (batch_sequences, kv_pages) in [(4, 64), (16, 12)] {
        let mut world = World::new(64, batch_sequences, kv_pages);
        (0..20).for_each(|own| _ = world.add_for(BATCH, vec![own; 20], 25, false));
        world.tokens_over(4);
        world.add_for(APP, vec![99; 60], 5, false);
        assert_eq!(world.tokens_over(1), [("app", 60)].into());
        // Background work joins its steps once it decodes.
        let shared = world.tokens_over(1);
        assert!(shared["app"] == 1 && shared["batch"] > 0, "{shared:?}");
        world.drain();
    }
}

#[test]
fn a_flood_gets_no_more_tokens_than_a_workload_that_comes_after_it() {
    // Short of room in the batch, of pages, and of budget for prefill.
    for (batch_sequences, kv_pages, prompt, answer) in [(8, 999, 4, 900), (64, 60, 40, 100), (64, 999, 500, 1)] {
        let mut world = World::new(64, batch_sequences, kv_pages);
        (0..200).for_each(|own| _ = world.add_for(APP, vec![own; prompt], answer, false));
        world.tokens_over(50);
        (0..40).for_each(|own| _ = world.add_for(OTHER_APP, vec![own; prompt], answer, false));
        assert!(world.tokens_over(3).contains_key("other-app"), "it starts at once");
        let tokens = world.tokens_over(300);
        assert!((0.8..1.25).contains(&(tokens["other-app"] as f64 / tokens["app"] as f64)), "{tokens:?}");
    }
}

#[test]
fn a_cache_may_shrink_and_grow_between_any_two_steps() {
    let mut random = fastrand::Rng::with_seed(12);
    // Shrinking preempts by where a page is, not by age.
    let mut world = World { is_in_order: false, ..World::new(48, 8, 40) };
    for _ in 0..2_000 {
        world.add(vec![random.u32(..3); random.usize(1..50)], random.usize(1..30), false);
        let pages = random.usize(5..40);
        world.limits.sequences = 1 + pages % 4;
        world.scheduler.resize(world.limits, pages);
        world.slots.retain(|(page, _), _| (*page as usize) < pages);
        while !world.live.is_empty() && (world.live.len() > 6 || random.bool()) {
            world.step();
            assert!(world.scheduler.load().pages_held <= pages);
        }
    }
    world.drain();
}

#[test]
fn an_encoders_texts_are_packed_whole_and_share_no_page() {
    let mut world = World::new(100, 8, 32);
    world.scheduler = Scheduler::new(world.limits, 32).indivisible();
    [40, 40, 40, 1, 59, 100].into_iter().for_each(|length| _ = world.add(vec![7; length], 0, false));
    let steps = [(); 3].map(|()| world.step().into_iter().map(|planned| planned.positions).collect::<Vec<_>>());
    assert_eq!(
        steps.map(|step| step.into_iter().map(|positions| positions.len()).collect::<Vec<_>>()),
        [vec![40, 40], vec![40, 59, 1], vec![100]]
    );
}

#[test]
fn the_budget_follows_the_time_that_steps_take() {
    let mut prefill_budget = aloft_scheduler::PrefillBudget::default();
    let millis = std::time::Duration::from_millis;
    // Tokens grow slower along a prompt, and then a new prompt begins.
    for micros_each in (500..4_000).step_by(50).chain([500; 12]) {
        let tokens = prefill_budget.budget(4, millis(100));
        let time = std::time::Duration::from_micros(tokens as u64 * micros_each);
        assert!(time <= millis(100), "{time:?} at {micros_each}");
        prefill_budget.observe(tokens - 4, tokens, time);
    }
    assert!(prefill_budget.budget(4, millis(100)) > 160);
    assert_eq!(prefill_budget.budget(40, millis(1)), 80);
}
