use aloft_policy::{RouteRequest, since};
use aloft_types::memory::MemoryNeeds;
use aloft_types::{Priority, Tier, WhenIdle};

use crate::world::{Offer, SECOND, World, ask, offer, service};

fn owned() -> Offer {
    offer("owned", Tier::Reserved, 1.0, 1)
}

fn spot(name: &str) -> Offer {
    offer(name, Tier::Spot, 1.0, 8)
}

fn world(offers: impl Into<Vec<Offer>>, min_replicas: usize) -> World {
    World::new(offers.into(), vec![service("m", min_replicas)], None)
}

#[test]
fn one_request_at_zero_workers_is_one_launch_however_long_the_boot_and_the_fleet_returns_to_zero() {
    let mut world = world([Offer { boot: SECOND * 180, ..spot("spot") }], 0);
    assert_eq!((world.submit(ask(0, 2_000, 20)), world.count("spot")), (None, 0));
    // Three times its idle_timeout goes by while it boots.
    world.run(220, |_| ());
    assert_eq!((world.answered, world.decided("launch").len(), world.count("spot")), (1, 1, 1));
    world.run(60, |_| ());
    assert!(world.vms.is_empty() && world.decided("drain")[0].notable);
}

#[test]
fn a_load_that_sits_at_any_threshold_does_not_flap() {
    for tenths in 10..45 {
        let mut world = world([owned(), Offer { boot: SECOND * 180, ..spot("spot") }], 1);
        world.run(900, |world| world.offer_load(f64::from(tenths) / 10.0));
        world.decisions.clear();
        world.run(3_000, |world| world.offer_load(f64::from(tenths) / 10.0));
        assert!(
            world.decided("launch").is_empty() || world.decided("drain").is_empty(),
            "at {tenths}: {:#?}",
            world.decisions
        );
        assert!(world.coverage(0).waiting <= 5, "at {tenths}, more than a second's requests wait");
    }
}

#[test]
fn a_machine_with_four_devices_takes_the_load_of_about_four() {
    let rents = |devices, rate| {
        let mut offers = [owned(), spot("spot")];
        offers[0].devices = devices;
        let mut world = world(offers, 1);
        world.run(300, |world| world.offer_load(rate));
        world.reload();
        world.run(300, |world| world.offer_load(rate));
        assert!(world.coverage(0).waiting <= 10);
        world.count("spot") > 0
    };
    assert_eq!([rents(1, 0.7), rents(4, 2.8), rents(1, 2.0), rents(4, 8.0)], [false, false, true, true]);
}

#[test]
fn demand_is_work_and_memory_and_not_requests_or_busy_time() {
    let rented = |seconds_apart: i64, ask: RouteRequest, kv_tokens| {
        let mut offers = [owned(), spot("spot")];
        offers.iter_mut().for_each(|offer| offer.models[0] = Some(MemoryNeeds::fixed(4, kv_tokens, 64)));
        let mut world = world(offers, 1);
        world.run(300, |world| _ = (world.now.as_second() % seconds_apart == 0).then(|| world.submit(ask.clone())));
        world.decided("launch").first().map(|launch| launch.reason.clone())
    };
    // Long answers keep the machine busy all the time, with room to spare.
    assert_eq!(rented(10, ask(0, 5, 200), 100_000), None);
    assert!(rented(10, ask(0, 5, 200), 400).unwrap().contains("KV memory"));
    assert_eq!(rented(1, ask(0, 10, 10), 100_000), None);
    assert!(rented(1, ask(0, 150, 10), 100_000).unwrap().contains("device time"));
    assert_eq!(rented(1, RouteRequest { priority: Priority::Background, ..ask(0, 150, 10) }, 100_000), None);
}

#[test]
fn a_queue_that_stays_late_asks_for_a_machine_whatever_the_estimates_say() {
    let mut world = world([owned(), spot("spot")], 1);
    world.offers.iter_mut().for_each(|offer| offer.models[0] = Some(MemoryNeeds::fixed(4, 100_000, 1)));
    world.restart();
    world.run(3, |_| ());
    // Answers have been short of their limits, and now two run to them.
    for _ in 0..200 {
        let request_id =
            world.fleet.router.arrive(world.now, RouteRequest { priority: Priority::Background, ..ask(0, 1, 1_000) });
        world.fleet.router.advance(world.now, request_id, 1, 0);
        world.fleet.router.finish(world.now, request_id);
    }
    (0..2).for_each(|_| _ = world.submit(ask(0, 1, 1_000)));
    world.run(40, |_| ());
    assert!(world.decided("launch")[0].reason.contains("slo.first_token") && world.count("spot") == 1);
    assert_ne!(world.requests[0].machine, world.requests[1].machine);
}

#[test]
fn on_a_ramp_a_slow_pool_is_launched_in_earlier_than_a_quick_one() {
    let rate_at_launch = |boot| {
        let mut slow = Offer { boot, ..spot("spot") };
        slow.pool.min_machines = 1;
        let (mut world, mut due) = (world([slow], 1), 0.0);
        world.run(400, |_| ());
        (1..).map(|second| f64::from(second) / 100.0).find(|rate| {
            due += rate;
            (0..due as usize).for_each(|_| _ = world.submit(ask(0, 20, 20)));
            due %= 1.0;
            world.run(1, |_| ());
            world.count("spot") > 1
        })
    };
    let [slow, quick] = [180, 2].map(|seconds| rate_at_launch(SECOND * seconds).unwrap());
    assert!(slow < quick - 0.2, "{slow} {quick}");
}

#[test]
fn pools_are_chosen_by_cost_per_token_and_spot_is_spread() {
    let fast = Offer { speed: 4, ..offer("fast", Tier::OnDemand, 2.0, 9) };
    let mut world = world([offer("slow", Tier::OnDemand, 1.0, 9), fast], 1);
    (1..40).for_each(|rate| world.run(20, |world| world.offer_load(f64::from(rate) / 2.0)));
    assert!(world.count("slow") == 1 && world.count("fast") >= 2, "{:#?}", world.decided("launch"));

    let world = self::world([offer("on-demand", Tier::OnDemand, 1.0, 9), spot("a"), spot("b")], 4);
    assert_eq!(["on-demand", "a", "b"].map(|pool| world.count(pool)), [0, 2, 2]);
}

#[test]
fn on_demand_stands_in_for_spot_that_is_lost_or_refused_and_gives_way_when_it_is_back() {
    let mut world = world([offer("on-demand", Tier::OnDemand, 3.0, 2), spot("spot")], 1);
    world.run(20, |_| ());
    world.offers[1].refuses = true;
    world.preempt(&world.ids("spot")[0], true);
    world.run(200, |world| world.offer_load(0.5));
    assert_eq!([world.count("on-demand"), world.count("spot")], [1, 0]);
    assert!(world.decided("launch")[2].reason.contains("no capacity") && world.decided("failing").len() == 1);

    world.offers[1].refuses = false;
    world.run(330, |world| {
        world.offer_load(0.5);
        assert!(world.coverage(0).ready > 0);
    });
    assert_eq!([world.count("on-demand"), world.count("spot")], [0, 1]);

    let mut refused = spot("spot");
    refused.refuses = true;
    let world = self::world([offer("on-demand", Tier::OnDemand, 3.0, 2), refused], 1);
    assert!(world.count("on-demand") == 1 && world.decided("launch")[1].reason.contains("no capacity"));
}

#[test]
fn a_lost_spot_machine_is_replaced_from_another_spot_pool_and_then_from_its_own() {
    for (others, counts) in [(vec![spot("b")], [0, 0, 1]), (vec![], [0, 1, 0])] {
        let mut world = world([vec![offer("on-demand", Tier::OnDemand, 3.0, 2), spot("a")], others].concat(), 1);
        world.run(20, |_| ());
        world.preempt(&world.ids("a")[0], true);
        world.run(20, |_| ());
        assert_eq!(["on-demand", "a", "b"].map(|pool| world.count(pool)), counts);
    }
}

#[test]
fn one_burst_is_forgotten_and_two_are_kept_ready_for_a_while() {
    let mut world = world([owned(), Offer { boot: SECOND * 60, ..spot("spot") }], 1);
    let after_a_burst = |world: &mut World| {
        world.run(90, |world| world.offer_load(8.0));
        world.run(400, |_| ());
        world.count("spot")
    };
    assert_eq!(after_a_burst(&mut world), 0);
    assert!(after_a_burst(&mut world) >= 2);
    world.run(900, |_| ());
    assert_eq!(world.count("spot"), 0);
}

#[test]
fn a_step_in_the_load_during_a_first_boot_launches_at_most_half_as_many_again_as_it_needs() {
    let mut world = world([owned(), Offer { boot: SECOND * 120, ..offer("spot", Tier::Spot, 1.0, 100) }], 1);
    world.run(60, |world| world.offer_load(0.5));
    let mut most = 0;
    world.run(900, |world| {
        world.offer_load(20.0);
        most = most.max(world.count("spot"));
    });
    assert!(most * 2 <= world.count("spot") * 3, "{most}, and then {}", world.count("spot"));
}

#[test]
fn refused_requests_are_rented_for() {
    let mut world = world([owned(), spot("spot")], 1);
    world.run(300, |world| {
        world.offer_load(1.0);
        (0..4).for_each(|_| world.fleet.router.count_refusal(0));
    });
    assert!(world.count("spot") >= 2, "{}", world.count("spot"));
}

#[test]
fn a_launch_whose_demand_has_gone_is_cancelled() {
    let mut world = world([owned(), Offer { boot: SECOND * 200, ..spot("spot") }], 1);
    world.run(300, |world| world.offer_load(3.0));
    world.run(4_000, |_| ());
    let joined = world.decided("join").len();
    world.run(30, |world| world.offer_load(4.0));
    assert!(world.count("spot") > 0);
    world.run(160, |_| ());
    assert_eq!((world.count("spot"), world.decided("join").len()), (0, joined));
}

#[test]
fn the_limits_hold_back_a_flood_and_say_so() {
    for (max_hourly_usd, machines, reason) in [(None, 8, "max_machines = 8"), (Some(3.5), 2, "max_hourly_usd of $3.50")]
    {
        let mut world = World::new(vec![owned(), spot("spot")], vec![service("m", 1)], max_hourly_usd);
        world.run(40, |world| world.offer_load(40.0));
        assert!(world.count("spot") == machines && world.decided("hold")[0].reason.contains(reason));
    }
}

#[test]
fn a_pool_that_chooses_to_is_told_of_an_idle_machine_once_and_keeps_it() {
    let mut patient = spot("spot");
    patient.pool.when_idle = WhenIdle::Notify;
    let mut world = world([patient], 0);
    world.submit(ask(0, 1, 1));
    world.run(600, |_| ());
    let [told] = world.decided("idle")[..] else { panic!("{:#?}", world.decisions) };
    assert!(told.notable && told.reason.contains("$1.00 an hour") && world.count("spot") == 1);
}

#[test]
fn max_lifetime_replaces_a_machine_without_a_gap() {
    let mut mortal = spot("spot");
    (mortal.pool.max_lifetime, mortal.pool.min_machines) = (Some(SECOND * 100), 1);
    let mut world = world([mortal], 1);
    world.services[0].replication.max = 1;
    world.restart();
    world.run(15, |_| ());
    world.run(1_000, |world| {
        world.offer_load(1.0);
        assert!(world.coverage(0).ready > 0 && world.count("spot") <= 2);
    });
    assert!(world.decided("drain").len() >= 10);
}

#[test]
fn a_machine_that_has_had_notice_serves_until_its_successor_is_ready() {
    let mut world = world([Offer { boot: SECOND * 60, ..spot("spot") }], 1);
    world.run(70, |_| ());
    let doomed = world.ids("spot").remove(0);
    world.fleet.controller.preemption_notice(world.now, &doomed);
    world.run(90, |world| {
        world.offer_load(1.0);
        assert!(world.coverage(0).ready > 0);
    });
    assert!(matches!(&world.ids("spot")[..], [successor] if *successor != doomed));
}

#[test]
fn machines_that_never_join_are_ended_and_tried_less_and_less_often() {
    let mut broken = Offer { hangs: true, ..spot("spot") };
    broken.pool.boot_timeout = SECOND * 30;
    let mut world = world([broken], 1);
    world.run(3_600, |world| assert!(world.count("spot") <= 1));
    let gaps: Vec<_> =
        world.decided("launch").windows(2).map(|pair| since(pair[0].at, pair[1].at).as_secs() - 30).collect();
    assert_eq!(gaps[..10], [2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
    assert!(world.decided("end")[0].reason.contains("boot_timeout"));
}

#[test]
fn machines_past_a_lowered_limit_are_drained() {
    let mut world = world([owned(), spot("spot")], 5);
    world.run(15, |world| world.offer_load(4.0));
    world.offers[1].pool.max_machines = 3;
    world.reload();
    assert_eq!(world.count("spot"), 3);
    world.max_rate = aloft_types::HourlyRate::from_usd(2.5);
    world.reload();
    world.run(30, |_| ());
    assert!(world.count("spot") == 1 && world.requests.is_empty());
}

#[test]
fn a_worker_that_is_away_is_waited_for_only_as_long_as_a_new_one_would_take() {
    let mut world = world([offer("spot", Tier::Spot, 1.0, 1)], 1);
    world.run(15, |_| ());
    world.cut(&world.ids("spot")[0], None);
    world.submit(ask(0, 5, 5));
    world.run(10, |world| assert!(world.decided("end").is_empty()));
    world.run(19, |_| ());
    assert_eq!(world.answered, 1);
}
