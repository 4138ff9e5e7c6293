use std::time::Duration;

use aloft_policy::{Account, Alert, Arrival, Coverage, Estimate, Patience, Permit, Queue, Reservation, Size};
use aloft_types::model::Speed;
use aloft_types::{Budget, DeviceTime, ErrorKind, NanoUsd, Period, Priority, Usage, Workload};
use jiff::Timestamp;

fn at(time: &str) -> Timestamp {
    time.parse().unwrap()
}

/// Into the queue of a model that has one replica.
fn enter(queue: &mut Queue, max_batch_sequences: usize, workload: &Workload) -> Permit {
    let coverage = Coverage { ready: 1, expected: 1, instances: 1, max_batch_sequences, ..Coverage::default() };
    let arrival =
        Arrival { workload: workload.name.clone(), priority: workload.priority, is_batch_line: false, sequences: 1 };
    queue.enter(&coverage, &arrival).unwrap()
}

fn size(prompt: &[u32], output_tokens: usize) -> Size {
    Size { sequences: 1, input_tokens: prompt.len(), output_tokens, prompts: vec![prompt.into()], ..Size::default() }
}

fn patience(wait_limit: Duration) -> Patience {
    Patience { wait_limit, overflow_limit: wait_limit, may_bridge: false }
}

fn with_budget(nanos: u64, per: Period, now: Timestamp) -> Account {
    let budget = Some(Budget::blocking(NanoUsd(nanos), per));
    Account::new(&Workload { budget, ..Workload::new("w") }, now)
}

#[test]
fn a_budget_renews_at_midnight_utc_whatever_the_zone() {
    for (per, renewal) in [(Period::Month, "2027-01-01T09:00+09:00"), (Period::Day, "2026-12-16T09:00+09:00")] {
        let start = at("2026-12-15T12:00Z");
        let mut account = with_budget(100, per, start);
        account.settle(start, Reservation::default(), 0, NanoUsd(100));
        assert_eq!(account.enter(at(renewal) - Duration::from_nanos(1)).unwrap_err().kind, ErrorKind::OverBudget);
        account.enter(at(renewal)).unwrap();
    }
}

#[test]
fn each_line_is_announced_once_a_period_and_again_after_an_override() {
    let now = at("2026-12-15T12:00Z");
    let mut account = with_budget(100, Period::Month, now);
    let spend = |account: &mut Account, nanos| account.settle(now, Reservation::default(), 0, NanoUsd(nanos));
    assert_eq!(
        [79, 1, 19, 1, 5].map(|nanos| spend(&mut account, nanos)),
        [None, Some(Alert::NearlySpent), None, Some(Alert::Spent), None]
    );
    account.budget_state(now).unwrap().extra = NanoUsd(100);
    assert_eq!([54, 1].map(|nanos| spend(&mut account, nanos)), [None, Some(Alert::NearlySpent)]);
}

#[test]
fn in_any_interleaving_limits_and_budgets_hold_and_nothing_stays_reserved() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (requests, tokens, limit) = (random.u64(1..100), random.u64(100..5_000), random.u64(..20_000));
        let budget = Some(Budget::blocking(NanoUsd(limit), Period::Month));
        let workload = Workload {
            budget,
            requests_per_minute: Some(requests),
            tokens_per_minute: Some(tokens),
            ..Workload::new("w")
        };
        let start = at("2026-12-15T12:00Z");
        let (mut account, mut now, mut in_flight) = (Account::new(&workload, start), start, Vec::new());
        let (mut entered, mut used_tokens, mut spent) = (0, 0, 0);
        for turn in 0.. {
            now += Duration::from_millis(random.u64(..400));
            if turn < 600 && random.bool() {
                let estimate = Estimate {
                    sequences: 1 + random.u64(..3),
                    input_tokens: random.u64(..50),
                    output_tokens: random.u64(..50),
                    cost: NanoUsd(random.u64(..=500)),
                };
                match account.enter(now) {
                    Ok(()) => entered += 1,
                    Err(_) => continue,
                }
                in_flight.extend(account.reserve(now, estimate).map(|reservation| (reservation, estimate)));
            } else if !in_flight.is_empty() {
                let (reservation, estimate) = in_flight.swap_remove(random.usize(..in_flight.len()));
                let (tokens, cost) =
                    (estimate.input_tokens + random.u64(..=estimate.output_tokens), random.u64(..=estimate.cost.0));
                account.settle(now, reservation, tokens, NanoUsd(cost));
                (used_tokens, spent) = (used_tokens + tokens, spent + cost);
            } else if turn >= 600 {
                break;
            }
            let minutes = 1.0 + now.duration_since(start).as_secs_f64() / 60.0;
            assert!(
                entered as f64 <= requests as f64 * minutes && used_tokens as f64 <= tokens as f64 * minutes + 100.0
            );
            assert!(spent <= limit + 500, "at most one request over");
        }
        let budget_state = account.budget_state(now).unwrap();
        assert_eq!((budget_state.spent, budget_state.reserved), (NanoUsd(spent), NanoUsd(0)));
    }
}

#[test]
fn waiting_as_long_as_a_refusal_says_is_enough() {
    let mut now = at("2026-12-15T12:00Z");
    let mut account = Account::new(&Workload { requests_per_minute: Some(7), ..Workload::new("w") }, now);
    for _ in 0..50 {
        if let Err(refusal) = account.enter(now) {
            now += refusal.retry_after.unwrap();
            account.enter(now).unwrap();
        }
    }
    assert_eq!(now.duration_since(at("2026-12-15T12:00Z")).as_secs(), 43 * 60 / 7);
}

#[test]
fn only_work_that_surely_goes_first_counts_towards_a_wait() {
    let second = Duration::from_secs(1);
    let speed = Speed { per_input_token: second, per_output_token: second };
    let workload = |name, priority| Workload { priority, ..Workload::new(name) };
    let (app, peer, batch) = (
        workload("app", Priority::Interactive),
        workload("peer", Priority::Interactive),
        workload("b", Priority::Background),
    );
    let submit = |queue: &mut Queue, workload: &Workload, prompt: &[u32], limit: u32| {
        let permit = enter(queue, 1, workload);
        queue.admit(permit, size(prompt, 100), patience(second * limit)).ok().map(|_| permit)
    };

    // Two prompts of 10 tokens that have 8 in common are 12 seconds of prefill.
    let mut queue = Queue::new("m", 0, Some(99), false, speed);
    let permits =
        [[0; 10], [0, 0, 0, 0, 0, 0, 0, 0, 1, 1]].map(|prompt| submit(&mut queue, &app, &prompt, 99).unwrap());
    assert!(submit(&mut queue, &app, &[], 11).is_none() && submit(&mut queue, &batch, &[], 11).is_none());
    for (workload, limit) in [(&peer, 0), (&batch, 12)] {
        let permit = submit(&mut queue, workload, &[], limit).unwrap();
        queue.leave(permit);
    }

    // Once answers are known to run long, the one that does not fit in the batch counts too.
    permits.into_iter().for_each(|permit| queue.start(permit));
    let usage = Usage { completion_tokens: 100, ..Usage::default() };
    (0..50).for_each(|_| queue.learn(permits[0], &usage, DeviceTime { output: second * 99, ..DeviceTime::default() }));
    assert!(submit(&mut queue, &app, &[], 95).is_none() && submit(&mut queue, &app, &[], 101).is_some());
}

#[test]
fn one_large_request_cannot_run_far_past_a_budget() {
    let now = at("2026-12-15T12:00Z");
    let reserve = |sequences, nanos| {
        with_budget(100, Period::Day, now)
            .reserve(now, Estimate { sequences, input_tokens: 0, output_tokens: 0, cost: NanoUsd(nanos) })
            .is_ok()
    };
    assert_eq!([reserve(1, 500), reserve(4, 120), reserve(16, 500)], [true, true, false]);
}

#[test]
fn cached_prompts_make_no_other_prompt_look_cheap() {
    let second = Duration::from_secs(1);
    let mut queue = Queue::new("m", 0, Some(9), false, Speed { per_input_token: second, per_output_token: second });
    let cached = enter(&mut queue, 9, &Workload::new("chat"));
    let usage = Usage { prompt_tokens: 600, cached_tokens: 595, ..Usage::default() };
    (0..60).for_each(|_| {
        queue.learn(cached, &usage, DeviceTime { input: second * 5, prefill_tokens: 5, ..DeviceTime::default() })
    });
    let mut submit = |workload: &str, token: u32| {
        let permit = enter(&mut queue, 9, &Workload::new(workload));
        queue.admit(permit, size(&[token; 600], 0), patience(second * 100)).ok().map(|admitted| admitted.device_time)
    };
    assert_eq!(
        [submit("fresh", 1), submit("fresh", 2)].map(|time| time.map(|time| time.as_secs_f64().round())),
        [Some(600.0), None]
    );
    assert!(submit("chat", 1).is_some() && submit("chat", 2).is_some());
}
