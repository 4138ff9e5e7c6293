use aloft_types::Tier;

use crate::world::{World, offer, service};

/// Four machines under load, whose gateway is then upgraded.
fn upgraded(min_machines: usize, max_machines: usize, launches_outdated: bool) -> World {
    let mut spot = offer("spot", Tier::Spot, 1.0, max_machines);
    spot.pool.min_machines = min_machines;
    let mut world = World::new(vec![spot], vec![service("m", if min_machines == 0 { 4 } else { 1 })], None);
    world.run(60, |world| world.offer_load(3.0));
    world.vms.values_mut().for_each(|vm| vm.is_outdated = true);
    world.offers[0].is_outdated = launches_outdated;
    world.decisions.clear();
    world.restart();
    world.run(5, |_| ());
    world
}

#[test]
fn outdated_machines_are_replaced_one_at_a_time_even_in_a_pool_that_is_full() {
    for (min_machines, max_machines, least_ready) in [(0, 8, 4), (4, 8, 4), (4, 4, 3)] {
        let mut world = upgraded(min_machines, max_machines, false);
        world.run(300, |world| {
            world.offer_load(3.0);
            assert!(world.coverage(0).ready >= least_ready && world.vms.len() <= 5, "{:#?}", world.decisions);
        });
        assert!(world.count("spot") == 4 && world.vms.values().all(|vm| !vm.is_outdated), "{:#?}", world.decisions);
        assert_eq!(world.decided("launch").len(), 4);
    }
}

#[test]
fn a_pool_whose_new_machines_are_outdated_too_is_left_alone_and_reported() {
    let mut world = upgraded(0, 8, true);
    world.run(600, |world| world.offer_load(3.0));
    assert_eq!((world.decided("launch").len(), world.count("spot")), (1, 4));
    assert!(matches!(world.decided("outdated")[..], [told] if told.notable));
}
