use std::time::Duration;

use aloft_policy::Servers;
use jiff::Timestamp;

use crate::world::SECOND;

#[test]
fn the_shares_of_a_servers_time_add_up_to_the_time_that_it_was_busy() {
    let (mut random, mut servers, mut now) = (fastrand::Rng::with_seed(3), Servers::new(1), Timestamp::UNIX_EPOCH);
    let (mut entered, mut busy, mut shared) = (Vec::new(), Duration::ZERO, Duration::ZERO);
    for step in 0..2_200 {
        let elapsed = Duration::from_micros(random.u64(..50_000));
        now += elapsed;
        busy += if entered.is_empty() { Duration::ZERO } else { elapsed };
        if step < 2_000 && (entered.is_empty() || random.bool()) {
            entered.push(servers.enter(now, 0));
        } else if !entered.is_empty() {
            shared += servers.clock(now, 0) - entered.swap_remove(random.usize(..entered.len()));
            servers.leave(now, 0);
        }
    }
    assert!(entered.is_empty() && shared <= busy && busy - shared < Duration::from_micros(100));
}

#[test]
fn the_least_busy_healthy_server_is_asked_and_an_ejected_one_comes_back() {
    let (mut servers, now) = (Servers::new(3), Timestamp::UNIX_EPOCH);
    servers.enter(now, 0);
    servers.health_mut(1).eject(now, "down");
    assert_eq!([servers.pick(now, &[]), servers.pick(now, &[2]), servers.pick(now, &[2, 0])], [2, 0, 2]);
    assert_eq!(servers.pick(now + SECOND * 2, &[2]), 1);
    servers.health_mut(1).eject(now + SECOND * 2, "still down");
    assert_eq!([5, 6].map(|seconds| servers.health(1).problem(now + SECOND * seconds)), [Some("still down"), None]);
}
