use aloft_policy::RouteRequest;
use aloft_types::PrefixHashes;
use aloft_types::Tier;

use crate::world::{Offer, World, ask, offer, service};

fn resident(world: &World) -> Vec<usize> {
    world.vms["owned-0"].resident.keys().copied().collect()
}

#[test]
fn reserved_machines_fill_first_and_share_the_load_unless_one_has_the_prefix() {
    let mut spot = offer("spot", Tier::Spot, 1.0, 1);
    spot.pool.min_machines = 1;
    let mut world = World::new(vec![spot, offer("owned", Tier::Reserved, 1.0, 2)], vec![service("m", 1)], None);
    world.run(15, |_| ());
    let long = |workload| RouteRequest { prefixes: PrefixHashes::of(workload, &[7; 160]), ..ask(0, 160, 500) };
    assert_eq!([long("a"), long("b")].map(|ask| world.submit(ask).unwrap().to_string()), ["owned-0", "owned-1"]);
    world.run(3, |_| ());
    assert_eq!(
        [long("b"), long("b"), long("a")].map(|ask| world.submit(ask).unwrap().to_string()),
        ["owned-1", "owned-1", "owned-0"]
    );

    // A step has time for 41 sequences, of which 28 are comfortable.
    let machines: Vec<_> = (0..90).map(|_| world.submit(ask(0, 1, 500)).unwrap()).collect();
    assert_eq!(machines.iter().position(|machine| machine.starts_with("spot")), Some(2 * 28 - 5));
}

#[test]
fn models_share_a_machine_load_on_demand_and_give_their_memory_back() {
    let services = vec![service("kept", 1), service("b", 0), service("c", 0)];
    let mut world = World::new(vec![offer("owned", Tier::Reserved, 1.0, 1)], services, None);
    assert_eq!(resident(&world), [0]);
    for (model, expected) in [(1, [0, 1]), (2, [0, 2])] {
        world.submit(ask(model, 5, 5));
        world.run(5, |_| ());
        assert_eq!((resident(&world), world.requests.len()), (expected.into(), 0));
    }
    world.run(65, |_| ());
    assert_eq!(resident(&world), [0]);
}

#[test]
fn two_busy_models_that_do_not_fit_together_take_turns() {
    let mut small = offer("owned", Tier::Reserved, 1.0, 1);
    small.memory_bytes = 4;
    let mut world = World::new(vec![small], vec![service("a", 0), service("b", 0)], None);
    world.run(600, |world| {
        (0..2).for_each(|model| _ = world.submit(ask(model, 5, 5)));
        assert!(world.requests.len() < 50);
    });
    assert!((20..=60).contains(&world.decided("load").len()));
}

#[test]
fn a_model_that_cannot_load_is_reported_once_and_keeps_no_machine_running() {
    let broken = Offer { fails_loads: true, ..offer("spot", Tier::Spot, 1.0, 8) };
    let (mut world, mut machine_seconds) = (World::new(vec![broken], vec![service("m", 1)], None), 0);
    world.run(7_200, |world| machine_seconds += world.vms.len());
    assert!(machine_seconds < 150 && world.coverage(0).obstacle.unwrap().contains("failed to load"));
    assert_eq!(world.decided("failed").iter().filter(|decision| decision.notable).count(), 1);
}

#[test]
fn a_model_that_is_kept_out_by_a_pinned_one_says_which() {
    let mut small = offer("owned", Tier::Reserved, 1.0, 1);
    small.memory_bytes = 4;
    let mut world = World::new(vec![small], vec![service("kept", 1), service("b", 0)], None);
    world.submit(ask(1, 5, 5));
    world.run(20, |_| ());
    assert!(world.coverage(1).obstacle.unwrap().contains("beside `kept` (min_replicas = 1)"));
}
