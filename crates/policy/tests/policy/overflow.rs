use aloft_policy::{Overflow, RouteRequest};
use aloft_types::memory::MemoryNeeds;
use aloft_types::{NanoUsd, Tier, TokenPrices};

use crate::world::{Offer, SECOND, World, ask, offer, service};

const HOLD: Overflow = Overflow::Hold(SECOND.saturating_mul(30));

/// One machine that is there, and a pool whose boot has been measured.
fn world(max_machines: usize) -> World {
    let spot = Offer { boot: SECOND * 120, ..offer("spot", Tier::Spot, 1.0, max_machines) };
    let mut world = World::new(vec![offer("owned", Tier::Reserved, 1.0, 1), spot], vec![service("m", 1)], None);
    world.run(200, |world| world.offer_load(2.5));
    world.run(4_000, |_| ());
    world.waits.clear();
    world
}

fn in_time(world: &World) -> usize {
    world.waits.iter().filter(|&&wait| wait <= SECOND * 4).count()
}

#[test]
fn in_an_overload_the_excess_is_refused_early_with_the_time_of_the_next_machine_and_the_rest_is_in_time() {
    let [queued, held] = [Overflow::Queue, HOLD].map(|overflow| {
        let mut world = world(8);
        world.run(110, |world| world.offer_load_with(6.0, overflow));
        world
    });
    assert!(queued.shed.is_empty() && in_time(&held) > 3 * in_time(&queued), "{}", in_time(&held));
    assert!(held.waits.iter().chain(held.shed.iter().map(|(wait, _)| wait)).all(|&wait| wait <= SECOND * 35));
    let early: Vec<_> = held.shed.iter().filter(|(wait, _)| *wait <= SECOND * 5).collect();
    assert!(early.len() * 2 > held.shed.len() && early.iter().all(|(_, retry_after)| *retry_after >= SECOND * 20));
}

#[test]
fn a_fleet_that_cannot_grow_refuses_nothing() {
    let mut world = world(0);
    world.run(100, |world| world.offer_load_with(6.0, HOLD));
    assert!(world.shed.is_empty() && world.requests.iter().all(|request| request.machine.is_some()));
}

#[test]
fn a_workload_within_its_fair_share_is_not_held_behind_a_flood() {
    let mut world = world(8);
    world.run(30, |world| world.offer_load_with(8.0, HOLD));
    let request = |is_within_fair_share| RouteRequest { overflow: HOLD, is_within_fair_share, ..ask(0, 20, 20) };
    while world.submit(request(false)).is_some() {}
    assert!(world.submit(request(true)).is_some());
}

#[test]
fn a_request_that_is_too_large_to_find_room_still_runs_when_there_is_no_overload() {
    let mut world = world(8);
    world.offers.iter_mut().for_each(|offer| offer.models[0] = Some(MemoryNeeds::fixed(4, 1_000, 64)));
    world.restart();
    world.run(300, |world| world.offer_load_with(0.5, HOLD));
    world.submit(ask(0, 10, 300));
    assert_eq!(world.submit(RouteRequest { overflow: HOLD, ..ask(0, 20, 970) }), None);
    let large = world.requests.last().unwrap().id;
    world.run(12, |world| world.offer_load_with(0.5, HOLD));
    assert!(
        world.shed.is_empty() && world.requests.iter().any(|request| request.id == large && request.machine.is_some())
    );
}

#[test]
fn with_a_bridge_no_request_waits_for_a_boot_and_the_fleet_still_grows() {
    let spot = Offer { boot: SECOND * 120, ..offer("spot", Tier::Spot, 1.0, 8) };
    let mut world = World::new(vec![spot], vec![service("m", 0)], None);
    world.run(400, |world| world.offer_load_with(5.0, Overflow::Bridge));
    assert!(world.waits.iter().chain(world.shed.iter().map(|(wait, _)| wait)).all(|&wait| wait <= SECOND * 6));
    assert!(world.shed.len() >= 600 && world.count("spot") >= 3);
    let bridged = world.shed.len();
    world.run(100, |world| world.offer_load_with(5.0, Overflow::Bridge));
    assert_eq!(world.shed.len(), bridged);
}

#[test]
fn machines_are_kept_for_bursts_only_where_they_cost_less_than_the_fallback() {
    let kept = |usd_per_million: f64| {
        let mut world = world(8);
        let price = NanoUsd::from_usd(usd_per_million).unwrap();
        world.services[0].fallback_prices = Some(TokenPrices { input: price, cached_input: None, output: price });
        world.fleet.controller.set_service(0, world.services[0].clone());
        for _ in 0..3 {
            world.run(40, |world| world.offer_load_with(8.0, Overflow::Bridge));
            world.run(400, |_| ());
        }
        world.count("spot")
    };
    assert!(kept(3.0) == 0 && kept(3_000.0) >= 2);
}
