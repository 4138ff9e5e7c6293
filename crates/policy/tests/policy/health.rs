use aloft_policy::{Action, FaultSource, Health};
use aloft_types::Tier;
use jiff::Timestamp;

use crate::world::{SECOND, World, ask, offer, service};

#[test]
fn a_replica_is_ejected_by_three_different_requests_and_probed_by_one_at_a_time() {
    let (mut health, now) = (Health::of_replica(), Timestamp::UNIX_EPOCH);
    for is_retry in [false, true, true, true, false] {
        health.fail(now, FaultSource::Unclear, "failed", is_retry);
    }
    assert!(health.is_available(now, 9));
    health.fail(now, FaultSource::Unclear, "failed", false);
    assert!(!health.is_available(now, 0));

    let later = now + SECOND * 2;
    assert_eq!([0, 1].map(|in_flight| health.is_available(later, in_flight)), [true, false]);
    health.fail(later, FaultSource::Unclear, "failed", false);
    assert_eq!([3, 4].map(|seconds| health.is_available(later + SECOND * seconds, 0)), [false, true]);
    health.succeed();
    assert!(health.is_available(later, 9));
}

#[test]
fn a_replica_that_keeps_failing_gets_a_new_machine_if_rented_and_is_loaded_afresh_if_not() {
    for (tier, launches, loads) in [(Tier::Spot, 2, 2), (Tier::Reserved, 0, 2)] {
        let mut world = World::new(vec![offer("pool", tier, 1.0, 1)], vec![service("m", 1)], None);
        world.run(15, |_| ());
        let router = &mut world.fleet.router;
        let request = router.arrive(world.now, ask(0, 1, 1));
        let replica = router.route(world.now, request, &[]).unwrap().replica;
        router.finish(world.now, request);

        world.run(40, |world| {
            if let Some(health) = world.fleet.router.health_mut(replica) {
                health.eject(world.now, "failed a step");
            }
        });
        assert_eq!([world.decided("launch").len(), world.decided("load").len()], [launches, loads]);
        assert!(!world.decided("eject").is_empty() && world.coverage(0).ready == 1);
    }
}

#[test]
fn a_machine_is_not_ended_while_the_router_may_still_send_to_it() {
    let mut world = World::new(vec![offer("owned", Tier::Reserved, 1.0, 1)], vec![service("m", 1)], None);
    let (now, router, controller) = (world.now, &mut world.fleet.router, &mut world.fleet.controller);
    controller.drain(now, "owned-0");
    controller.observe(now, router.report(now));
    // The router has said that the machine is empty, and then uses it, by the table that it still has.
    let request = router.arrive(now, ask(0, 1, 1));
    router.route(now, request, &[]).unwrap();
    for is_finished in [false, false, true] {
        controller.tick(now);
        assert!(router.follow(now, controller.routing_table().into()).is_empty());
        assert!(!controller.take_actions().contains(&Action::End("owned-0".into())));
        if is_finished {
            router.finish(now, request);
        }
        controller.observe(now, router.report(now));
    }
    controller.tick(now);
    assert!(controller.take_actions().contains(&Action::End("owned-0".into())));
}
