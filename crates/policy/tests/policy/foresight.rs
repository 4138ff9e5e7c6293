use std::time::Duration;

use aloft_policy::{PoolMeasurements, Preemptions, SEASON_SLOT};
use aloft_types::{Schedule, Tier, Window};
use jiff::Timestamp;
use jiff::civil::time;
use jiff::tz::{TimeZone, offset};

use crate::world::{Offer, SECOND, World, offer, service};

const DAY: Duration = Duration::from_secs(86_400);

/// It is midnight on a Tuesday, and the pool's boot and speed are known.
fn world() -> World {
    let spot = Offer { boot: SECOND * 120, ..offer("spot", Tier::Spot, 1.0, 20) };
    let mut world = World::new(vec![spot], vec![service("m", 0)], None);
    let controller = &mut world.fleet.controller;
    controller.restore_pool(0, PoolMeasurements { boot: Some(SECOND * 120), ..PoolMeasurements::default() });
    controller.restore_speed(0, 0, World::SPEED);
    world
}

fn run_until(world: &mut World, time: &str) {
    let until: Timestamp = format!("2026-12-01T{time}Z").parse().unwrap();
    world.run(until.duration_since(world.now).as_secs() as usize, |_| ());
}

/// The replicas that are ready at 01:00, when ten requests a second began then on each of `days_ago`.
fn ready_for_a_rise_seen(days_ago: &[u32], days_of_history: u32) -> usize {
    let mut world = world();
    let one_o_clock: Timestamp = "2026-12-01T01:00Z".parse().unwrap();
    world.fleet.controller.recall_traffic("m", world.now - DAY * days_of_history, 1, 1);
    for (&days, slot) in days_ago.iter().flat_map(|days| (0..12).map(move |slot| (days, slot))) {
        world.fleet.controller.recall_traffic("m", one_o_clock - DAY * days + SEASON_SLOT * slot, 60_000, 60_000);
    }
    run_until(&mut world, "00:45");
    assert_eq!(world.count("spot"), 0);
    run_until(&mut world, "01:00");
    let ready = world.coverage(0).ready;
    run_until(&mut world, "01:15");
    assert_eq!(world.count("spot"), 0, "a rise that does not come is not waited for");
    ready
}

#[test]
fn machines_are_ready_before_a_rise_that_comes_daily_or_weekly_and_not_before_one_that_came_once() {
    assert!((5..=7).contains(&ready_for_a_rise_seen(&[1, 2], 2)));
    assert!((5..=7).contains(&ready_for_a_rise_seen(&[7, 14], 14)));
    assert!((5..=7).contains(&ready_for_a_rise_seen(&[1, 4, 5, 6, 7], 8)));
    assert_eq!(ready_for_a_rise_seen(&[1], 3), 0);
    assert_eq!(ready_for_a_rise_seen(&[7], 14), 0);
    // As on a Saturday.
    assert_eq!(ready_for_a_rise_seen(&[1, 2, 3, 4, 5, 8], 8), 0);
}

#[test]
fn a_scheduled_minimum_is_ready_when_its_window_opens_in_its_own_zone_and_goes_after_it() {
    let window = Window { days: [true; 7], start: time(2, 30, 0, 0), end: time(2, 40, 0, 0) };
    let schedule = Schedule { minimums: vec![(window, 3)], zone: TimeZone::fixed(offset(2)) };
    for is_of_pool in [false, true] {
        let mut world = world();
        if is_of_pool {
            world.offers[0].pool.schedule = schedule.clone();
            world.reload();
        } else {
            world.services[0].schedule = schedule.clone();
            world.fleet.controller.set_service(0, world.services[0].clone());
        }
        let mut machines_at = |time| {
            run_until(&mut world, time);
            (world.vms.values().filter(|vm| vm.connected).count(), world.coverage(0).ready)
        };
        let open = (3, if is_of_pool { 0 } else { 3 });
        assert_eq!(["00:27", "00:30:05", "00:39", "00:43"].map(&mut machines_at), [(0, 0), open, open, (0, 0)]);
        assert!(world.decided("launch")[0].reason.contains("scheduled minimum of 3"));
    }
}

#[test]
fn each_preemption_counts_once_and_a_pool_that_has_many_is_passed_over() {
    let mut world = World::new(vec![offer("a", Tier::Spot, 1.0, 4)], vec![service("m", 1)], None);
    world.run(20, |_| ());
    let doomed = world.ids("a").remove(0);
    world.fleet.controller.preemption_notice(world.now, &doomed);
    world.preempt(&doomed, true);
    assert_eq!(world.fleet.controller.pool_measurements(0).preemptions.count, 1.0);

    let mut world =
        World::new(vec![offer("a", Tier::Spot, 1.0, 4), offer("b", Tier::Spot, 1.1, 4)], vec![service("m", 0)], None);
    for (pool, count) in [(0, 40.0), (1, 0.0)] {
        let preemptions = Preemptions { count, machine_seconds: 36_000.0 };
        world.fleet.controller.restore_pool(pool, PoolMeasurements { boot: Some(SECOND * 120), preemptions });
    }
    world.run(5, |world| world.offer_load(1.0));
    assert_eq!([world.count("a"), world.count("b")], [0, 1]);
}
