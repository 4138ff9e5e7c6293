use std::time::Duration;

use aloft_policy::{BusyTime, Servers, Slots};
use aloft_types::Priority::{Background, Critical, Interactive};
use jiff::Timestamp;

use crate::world::SECOND;

#[test]
fn the_shares_of_a_servers_time_add_up_to_nearly_all_that_it_was_busy_and_never_to_more() {
    let (mut random, mut now) = (fastrand::Rng::with_seed(3), Timestamp::UNIX_EPOCH);
    let (mut server, mut entered, mut busy, mut shared) =
        (BusyTime::new(now), Vec::new(), Duration::ZERO, Duration::ZERO);
    for step in 0..2_200 {
        let elapsed = Duration::from_micros(random.u64(..50_000));
        now += elapsed;
        busy += if entered.is_empty() { Duration::ZERO } else { elapsed };
        if step < 2_000 && (entered.is_empty() || random.bool()) {
            let prompt = random.usize(1..2_000);
            entered.push((server.enter(now, prompt), prompt));
        } else if !entered.is_empty() {
            let (stay, prompt) = entered.swap_remove(random.usize(..entered.len()));
            shared += server.leave(now, stay, prompt, random.usize(..200)).total();
        }
    }
    assert!(entered.is_empty() && shared <= busy && shared > busy.mul_f64(0.95), "{shared:?} of {busy:?}");
}

#[test]
fn requests_that_are_in_flight_together_share_the_time_by_their_work_whichever_ends_first() {
    for prompts in [[30_000, 10], [10, 30_000]] {
        let (start, mut server) = (Timestamp::UNIX_EPOCH, BusyTime::new(Timestamp::UNIX_EPOCH));
        let stays = prompts.map(|prompt| (server.enter(start, prompt), prompt));
        for (stay, prompt) in stays {
            let share = server.leave(start + SECOND * 2, stay, prompt, 5).total().as_secs_f64();
            assert!((share - 2.0 * (prompt + 20) as f64 / 30_050.0).abs() < 1e-6, "{share} for {prompt}");
        }
    }
}

#[test]
fn a_short_request_does_not_pay_for_a_long_answer_that_it_ran_beside() {
    let (start, mut server) = (Timestamp::UNIX_EPOCH, BusyTime::new(Timestamp::UNIX_EPOCH));
    let long = server.enter(start, 0);
    let short = server.enter(start + SECOND * 98, 0);
    let shares = [(short, 20), (long, 1_000)].map(|(stay, output)| server.leave(start + SECOND * 100, stay, 0, output));
    assert!(shares[0].output < SECOND * 2 && shares[0].output + shares[1].output == SECOND * 100, "{shares:?}");
}

#[test]
fn a_free_slot_goes_to_the_highest_priority_then_to_the_workload_with_the_fewest() {
    let (mut slots, [a, b]) = (Slots::new(2, 1), ["a", "b"].map(Into::into));
    let [first, second, third] = [(); 3].map(|()| slots.enter(&a, Interactive).unwrap());
    assert!(slots.enter(&a, Interactive).is_none() && slots.is_waiting(third) && !slots.is_waiting(second));
    let [low, gone, fair, urgent] =
        [Background, Critical, Interactive, Critical].map(|priority| slots.enter(&b, priority).unwrap());
    let order = [gone, first, urgent, fair, third, low].map(|ticket| slots.leave(ticket));
    assert_eq!(order, [None, Some(urgent), Some(fair), Some(third), Some(low), None]);
    let next = slots.enter(&a, Background).unwrap();
    assert!(!slots.is_waiting(next));
}

#[test]
fn the_least_busy_healthy_server_is_asked_and_an_ejected_one_comes_back() {
    let (mut servers, now) = (Servers::new(3), Timestamp::UNIX_EPOCH);
    servers.enter(0);
    servers.health_mut(1).eject(now, "down");
    assert_eq!([&[][..], &[2], &[2, 0]].map(|tried| servers.pick(now, tried, |_| true).unwrap()), [2, 0, 2]);
    assert_eq!([servers.pick(now, &[], |server| server == 1), servers.pick(now, &[], |_| false)], [Some(1), None]);
    assert_eq!(servers.pick(now + SECOND * 2, &[2], |_| true), Some(1));
    servers.health_mut(1).eject(now + SECOND * 2, "still down");
    assert_eq!([5, 6].map(|seconds| servers.health(1).problem(now + SECOND * seconds)), [Some("still down"), None]);
}
