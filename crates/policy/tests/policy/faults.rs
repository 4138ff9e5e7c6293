use aloft_policy::{Overflow, RouteRequest};
use aloft_types::{Priority, Tier};
use fastrand::Rng;

use crate::world::{SECOND, World, ask, offer, service};

const SCHEDULES: u64 = 1_000;

fn world(random: &mut Rng) -> World {
    let mut offers = vec![offer("owned", Tier::Reserved, 1.0, random.usize(..3))];
    for (name, tier) in [("on-demand", Tier::OnDemand), ("spot-a", Tier::Spot), ("spot-b", Tier::Spot)] {
        let mut offer = offer(name, tier, 0.5 + random.f64(), random.usize(2..5));
        (offer.boot, offer.speed, offer.memory_bytes) =
            (SECOND * random.u32(1..20), random.u32(1..3), random.u64(4..13));
        offer.pool.min_machines = usize::from(random.u8(..8) == 0);
        (offer.pool.idle_timeout, offer.pool.boot_timeout) = (SECOND * random.u32(5..40), SECOND * 30);
        offer.pool.max_lifetime = random.bool().then(|| SECOND * random.u32(90..200));
        offer.models[2].take_if(|_| tier == Tier::Spot && random.bool());
        offers.push(offer);
    }
    let mut services = vec![service("a", random.usize(..3)), service("b", 0), service("c", 0)];
    services[1].replication.max = random.usize(1..4);
    World::new(offers, services, random.bool().then(|| 11.0 + random.f64() * 4.0))
}

fn misbehave(world: &mut World, random: &mut Rng) {
    let pool = random.usize(1..world.offers.len());
    let connected: Vec<_> =
        world.vms.values().filter(|vm| vm.connected).map(|vm| (vm.contract.id.clone(), vm.contract.pool)).collect();
    match (random.u8(..60), random.choice(connected)) {
        (0, _) => world.restart(),
        (1, _) => world.offers[pool].refuses ^= true,
        (2, _) => world.offers[pool].hangs ^= true,
        (3, _) => world.offers[pool].fails_loads = random.u8(..4) == 0,
        (4 | 5, Some((id, _))) => world.cut(&id, Some(SECOND * random.u32(1..20))),
        (6, Some((id, 1..))) => world.cut(&id, None),
        (7 | 8, Some((id, 1..))) => world.preempt(&id, random.bool()),
        (9, Some((id, 1..))) => world.fleet.controller.drain(world.now, &id),
        _ => {}
    }
}

/// The invariants are in `World::check` and `World::carry_out`.
#[test]
fn under_any_faults_the_limits_hold_every_request_ends_and_the_fleet_shrinks_back() {
    for seed in 0..SCHEDULES {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let (mut world, mut busiest) = (world(&mut random), 0);
        world.run(120, |world| {
            busiest = if random.u8(..20) == 0 { random.usize(..8) } else { busiest };
            for _ in 0..random.usize(..=busiest) {
                let priority =
                    random.choice([Priority::Interactive, Priority::Interactive, Priority::Background]).unwrap();
                let ask = ask(random.choice([0, 0, 0, 1, 2]).unwrap(), random.usize(1..60), random.usize(1..20));
                let overflow = random.choice([Overflow::Queue, Overflow::Hold(SECOND * 30), Overflow::Bridge]).unwrap();
                world.submit(RouteRequest { priority, overflow, ..ask });
            }
            misbehave(world, &mut random);
        });

        world
            .offers
            .iter_mut()
            .for_each(|offer| (offer.refuses, offer.hangs, offer.fails_loads) = (false, false, false));
        let mut patience = 0..60;
        while !world.requests.is_empty() {
            assert!(patience.next().is_some(), "{:#?}", &world.decisions[world.decisions.len().saturating_sub(12)..]);
            world.run(10, |_| ());
        }
        // Bursts are remembered for fifteen boots.
        world.run(320, |_| ());
        let (owned, pinned) = (world.offers[0].pool.max_machines, world.services[0].replication.min);
        let least =
            world.offers.iter().map(|offer| offer.pool.min_machines).sum::<usize>().max(pinned.saturating_sub(owned));
        // A machine may be waiting for its successor, so the count is at its least at some point in a boot.
        let mut fewest = usize::MAX;
        world.run(60, |world| fewest = fewest.min(world.vms.len() - owned));
        assert!(
            fewest <= least,
            "{fewest} > {least}: {:#?}",
            &world.decisions[world.decisions.len().saturating_sub(12)..]
        );
    }
}
