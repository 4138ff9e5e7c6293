use std::collections::{BTreeMap, HashMap, HashSet};

use aloft_scheduler::{Planned, Scheduler};
use aloft_types::model::{PAGE_TOKENS, PageId};
use aloft_types::protocol::SequenceId;
use aloft_types::{BatchLimits, TokenId};

/// Plays the worker and the model, and checks every step that the scheduler plans.
struct World {
    scheduler: Scheduler,
    limits: BatchLimits,
    /// In order of arrival.
    live: BTreeMap<SequenceId, Live>,
    /// For each slot of the KV cache, the whole context that it was computed from.
    slots: HashMap<(PageId, usize), Vec<TokenId>>,
    arrivals: u64,
}

struct Live {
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
        }
    }

    fn add(&mut self, tokens: Vec<TokenId>, new_tokens: usize, score_prompt: bool) -> SequenceId {
        self.arrivals += 1;
        let (id, next_logits) = (SequenceId(self.arrivals), if score_prompt { 0 } else { tokens.len() - 1 });
        self.scheduler.add(id, tokens.clone(), next_logits);
        self.live.insert(id, Live { final_length: tokens.len() + new_tokens, tokens, next_logits });
        id
    }

    fn remove(&mut self, id: SequenceId) {
        self.scheduler.remove(id);
        self.live.remove(&id);
    }

    fn step(&mut self) -> Vec<Planned> {
        let plan = self.scheduler.plan();
        assert!(plan.len() <= self.limits.sequences);
        assert!(plan.iter().map(|planned| planned.positions.len()).sum::<usize>() <= self.limits.tokens);
        // Nobody starves: each step advances the oldest sequences, and skips none of them.
        assert_eq!(plan.is_empty(), self.live.is_empty());
        assert!(
            plan.iter().zip(self.live.keys()).all(|(planned, &id)| planned.id == id && !planned.positions.is_empty())
        );

        let (mut held, mut written) = (HashSet::<PageId>::new(), HashMap::new());
        for (planned, chunk) in plan.iter().zip(self.scheduler.chunks(&plan)) {
            let live = self.live.get_mut(&planned.id).unwrap();
            let slot = |position: usize| (chunk.pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
            assert_eq!(chunk.tokens, &live.tokens[chunk.positions()]);
            for position in chunk.positions() {
                assert_eq!(*written.entry(slot(position).0).or_insert(planned.id), planned.id, "two writers");
                self.slots.insert(slot(position), live.tokens[..=position].to_vec());
            }
            assert!(
                (0..chunk.end()).all(|position| self.slots[&slot(position)] == live.tokens[..=position]),
                "stale KV"
            );
            for position in chunk.logit_positions() {
                assert_eq!(position, live.next_logits, "logits are asked for once each, in order");
                live.next_logits += 1;
            }
            held.extend(chunk.pages);
        }
        assert_eq!(self.scheduler.load().pages_held, held.len(), "a page leaked");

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
        let work_bound: usize = self.live.values().map(|live| live.final_length).sum();
        let computed = (0..work_bound).flat_map(|_| self.step()).map(|planned| planned.positions.len()).sum();
        assert!(self.live.is_empty());
        assert_eq!(self.scheduler.load().pages_held, 0);
        computed
    }
}

#[test]
fn random_arrivals_cancels_and_preemptions_leak_nothing_and_starve_nobody() {
    let mut preemptions = 0;
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (budget, kv_pages) = (random.usize(1..80), random.usize(1..14));
        let mut world = World::new(budget, random.usize(1..=budget.min(9)), kv_pages);
        let room = kv_pages * PAGE_TOKENS;
        for _ in 0..200 {
            match random.u8(..50) {
                0..10 => {
                    let longest = random.usize(1..room);
                    let (length, family) = (random.usize(1..=longest), random.u32(..2));
                    let shared = random.usize(..=length);
                    let tokens = (0..length).map(|at| if at < shared { family } else { random.u32(..3) }).collect();
                    world.add(tokens, random.usize(..=(room - length).min(60)), random.u8(..5) == 0);
                }
                10..13 => random.choice(world.live.keys().copied()).into_iter().for_each(|id| world.remove(id)),
                13 if random.bool() => {
                    world.scheduler.forget_pages();
                    world.slots.clear();
                }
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
        assert_eq!(world.step().iter().map(|planned| planned.positions.len()).collect::<Vec<_>>(), [1, 31]);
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
