mod layouts;
mod world;

use aloft_scheduler::{Budget, Scheduler};
use aloft_types::model::{KvLayout, PAGE_TOKENS};

use world::{ALERTS, APP, BATCH, OTHER_APP, OTHER_BATCH, World};

#[test]
fn random_arrivals_cancels_drafts_and_preemptions_leak_nothing_and_starve_nobody() {
    let mut preemptions = 0;
    for seed in 0..400 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (budget, kv_pages) = (random.usize(1..80), random.usize(1..14));
        let layout = match seed % 4 {
            0 | 1 => KvLayout::default(),
            2 => KvLayout {
                full_tables: random.usize(..2),
                sliding_tables: 2,
                window: random.usize(2..50),
                state_pages: 0,
            },
            _ => KvLayout { state_pages: random.usize(1..4), ..KvLayout::default() },
        };
        let kv_pages = kv_pages + 2 * layout.state_pages;
        let mut world = World::with_layout(budget, random.usize(1..=budget.min(9)), layout, kv_pages);
        let room = layout.longest_sequence(kv_pages * PAGE_TOKENS).min(20 * PAGE_TOKENS);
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
                28 => world.misses = 1,
                29..36 => world.step_with_drafts(random.usize(..9), random.usize(..9)),
                _ => drop(world.step()),
            }
        }
        world.misses = 0;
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
    let mut world = World::new(48, 8, 40);
    world.is_in_order = false;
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
    world.scheduler = Scheduler::new(world.limits, world.layout, 32).indivisible();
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
