//! Sliding windows, and the states of linear attention.

use aloft_types::model::KvLayout;

use crate::world::World;

const SLIDING: KvLayout = KvLayout { full_tables: 1, sliding_tables: 5, window: 64, state_pages: 0 };
const LINEAR: KvLayout = KvLayout { full_tables: 1, sliding_tables: 0, window: 0, state_pages: 40 };

#[test]
fn sliding_layers_keep_only_their_windows() {
    // Keeping every position, these would take 200 pages.
    let kv_pages = SLIDING.kv_pages_for(4, 800) + 4;
    assert!(kv_pages < 65);
    let mut world = World::with_layout(256, 4, SLIDING, kv_pages);
    (0..4).for_each(|own| _ = world.add(vec![own; 700], 100, false));
    assert_eq!(world.drain(), 4 * 799);
    assert_eq!(world.scheduler.load().preemptions, 0);
}

#[test]
fn a_prefix_is_reused_as_far_as_its_window_is_cached() {
    let mut world = World::with_layout(256, 4, SLIDING, 64);
    let mut run = |own| {
        world.add([vec![0; 320], vec![own; 200]].concat(), 1, false);
        world.drain()
    };
    assert_eq!([run(1), run(2), run(2)], [520, 200, 8]);
}

#[test]
fn a_state_is_saved_for_the_next_turn_for_a_repeat_and_where_prompts_part() {
    let mut world = World::with_layout(256, 4, LINEAR, 1_000);
    let mut run = |tokens: &[u32], answer| {
        world.add(tokens.to_vec(), answer, false);
        world.drain() + 1 - answer
    };
    let prompt = |own: u32| [vec![0; 160], vec![own; 99]].concat();
    assert_eq!(run(&prompt(3), 50), 259);
    assert_eq!(run(&prompt(3), 1), 259 - 240);
    // The next turn lacks the last few tokens of the prompt. After it, the answer goes on with zeros, as these do.
    assert_eq!(run(&[&prompt(3)[..254], &[4; 40]].concat(), 1), 294 - 240);
    assert_eq!(run(&[prompt(3), vec![0; 50], vec![4; 9]].concat(), 1), 318 - 304);
    // The second to share only the system prompt finds where they part, and the third starts from there.
    assert_eq!([run(&prompt(6), 1), run(&prompt(9), 1)], [259, 99]);
}

#[test]
fn requests_that_arrive_together_compute_a_shared_prefix_only_twice() {
    let mut world = World::with_layout(512, 16, LINEAR, 2_000);
    (1..=8).for_each(|own| _ = world.add([vec![0; 160], vec![own; 30]].concat(), 1, false));
    assert_eq!(world.drain(), 2 * 160 + 8 * 30);
}
