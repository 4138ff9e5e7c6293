use std::time::Duration;

use aloft_ledger::report::{Dimension, Query};
use aloft_ledger::{Decision, Error, Ledger, Recorder, RequestRow};
use aloft_types::NanoUsd;
use jiff::Timestamp;
use serde_json::json;
use sqlx::{Connection, SqliteConnection};

use crate::{HOUR, at, machine, on_both, open, report, row};

on_both!(
    the_books_balance_for_any_period_and_any_grouping,
    idle_follows_use_within_a_day_and_is_never_negative,
    a_request_that_crosses_midnight_adds_nothing_to_the_bill,
    #[ignore = "slow"]
    a_million_tiny_charges_add_up_exactly,
    old_rows_go_but_their_cost_stays,
    a_replay_that_is_partly_known_counts_each_row_once,
    a_report_up_to_now_counts_what_ended_as_it_began,
    history_adds_up_to_the_bill_at_every_step_size,
);

async fn the_books_balance_for_any_period_and_any_grouping(ledger: Ledger) {
    let mut random = fastrand::Rng::with_seed(1);
    let start = at("2026-11-29T20:00Z");
    let some_time = |random: &mut fastrand::Rng, from: Timestamp, span: Duration| {
        from + Duration::from_micros(random.u64(..span.as_micros() as u64))
    };
    let (mut rows, mut whole_bill) = (Vec::new(), 0);
    for pool in ["a", "a", "b", "unused"] {
        let machine = machine(pool, random.f64() * 9.0, some_time(&mut random, start, HOUR * 20));
        let lifetime = Duration::from_micros(random.u64(100_000_000_000..200_000_000_000));
        whole_bill += machine.rate.unwrap().cost(lifetime).0;
        let own: Vec<_> = (0..if pool == "unused" { 0 } else { 300 })
            .map(|index| RequestRow {
                tags: random.choice(["", r#"{"x":"1"}"#, r#"{"x":"2","y":"3"}"#]).unwrap().into(),
                ..row(
                    rows.len() + index,
                    &machine,
                    ["w", "v"][index % 2],
                    some_time(&mut random, machine.started_at, lifetime),
                    random.u64(..999),
                )
            })
            .collect();
        // Twice, as after a commit whose fate was unknown.
        for _ in 0..2 {
            ledger.write(&[(machine.clone(), machine.started_at + lifetime)], &own).await.unwrap();
        }
        rows.extend(own);
    }

    let end = start + HOUR * 99;
    for by in ["workload", "day,pool", "tag", "tag:x,owner,model,tier"].repeat(15) {
        let cut = some_time(&mut random, start, HOUR * 60);
        let span = random.choice([HOUR / 9, HOUR * 2, HOUR * 30]).unwrap();
        let until = some_time(&mut random, cut, span);
        let mut billed = 0;
        for (since, until) in [(start, cut), (cut, until), (until, end)] {
            let report = report(&ledger, by, since, until).await;
            let (bill, requests) = (report.all_machines(), report.all_requests());
            let within = rows.iter().filter(|row| (since..until).contains(&row.ended_at));
            assert_eq!(requests.measures.requests, within.clone().count() as u64);
            assert_eq!(
                [bill.used.0, requests.used().0],
                [within.map(|row| row.measures.used_nano_usd).sum::<u64>(); 2]
            );
            assert_eq!([bill.used.0 + bill.idle().0, requests.allocated.0 + bill.unallocated.0], [bill.billed.0; 2]);
            billed += bill.billed.0;
        }
        assert_eq!(billed, whole_bill);
    }
}

async fn idle_follows_use_within_a_day_and_is_never_negative(ledger: Ledger) {
    let midnight = at("2026-12-01T00:00Z");
    let machine = machine("a", 1.0, midnight);
    let noon = midnight + HOUR * 12;
    let rows = [row(0, &machine, "large", noon, 3_000_000_000), row(1, &machine, "small", noon, 1_000_000_000)];
    ledger.write(&[(machine.clone(), midnight + HOUR * 30)], &rows).await.unwrap();

    let two_days = report(&ledger, "workload", midnight, midnight + HOUR * 48).await;
    assert_eq!(
        two_days.ranked_rows().iter().map(|(_, figures)| figures.allocated.usd()).collect::<Vec<_>>(),
        [18.0, 6.0]
    );
    let bill = two_days.all_machines();
    assert_eq!([bill.billed, bill.idle(), bill.unallocated].map(NanoUsd::usd), [30.0, 26.0, 6.0]);

    let one_hour = report(&ledger, "workload", noon, noon + HOUR).await;
    assert_eq!(
        [one_hour.all_machines().billed, one_hour.all_machines().idle(), one_hour.carried_in].map(NanoUsd::usd),
        [4.0, 0.0, 3.0]
    );
}

async fn a_request_that_crosses_midnight_adds_nothing_to_the_bill(ledger: Ledger) {
    let evening = at("2026-12-01T20:00Z");
    let (machine, end) = (machine("a", 1.0, evening), evening + HOUR * 5);
    ledger.write(&[(machine.clone(), end)], &[row(0, &machine, "w", end, 3_000_000_000)]).await.unwrap();
    let report = report(&ledger, "day", evening, end + HOUR).await;
    assert_eq!(
        [report.all_machines().billed, report.all_machines().idle(), report.carried_in].map(NanoUsd::usd),
        [5.0, 2.0, 0.0]
    );
}

#[tokio::test]
async fn writing_to_a_deleted_file_is_an_error() {
    let ((ledger, folder), now) = (open().await, Timestamp::now());
    std::fs::remove_file(folder.path().join("aloft.db")).unwrap();
    assert!(matches!(ledger.write(&[(machine("a", 1.0, now), now)], &[]).await, Err(Error::Replaced(_))));
}

async fn a_million_tiny_charges_add_up_exactly(ledger: Ledger) {
    let start = at("2026-12-01T00:00Z");
    let machine = machine("a", 0.1, start);
    let charge = machine.rate.unwrap().cost(Duration::from_micros(250));
    for first in (0..1_000_000).step_by(10_000) {
        let rows = (first..first + 10_000)
            .map(|index| row(format!("{index:07}"), &machine, "w", start + HOUR / 7_000 * index, charge.0));
        ledger.write(&[(machine.clone(), start + HOUR * 200)], &rows.collect::<Vec<_>>()).await.unwrap();
    }
    let json = report(&ledger, "workload", start, start + HOUR * 200).await.to_json();
    assert_eq!((charge.0, &json["used_nano_usd"], &json["used_usd"]), (7, &7_000_000.into(), &0.007.into()));
    assert_eq!(ledger.spent("w", &(start..start + HOUR * 200)).await.unwrap(), NanoUsd(7_000_000));
}

async fn old_rows_go_but_their_cost_stays(ledger: Ledger) {
    let now = Timestamp::now();
    let old = machine("a", 1.0, at("2026-01-01T00:00Z"));
    ledger
        .write(&[(old.clone(), old.started_at + HOUR)], &[row(0, &old, "w", old.started_at + HOUR / 4, 5)])
        .await
        .unwrap();
    let second_half = async || report(&ledger, "workload", old.started_at + HOUR / 2, now + HOUR).await;
    assert_eq!(second_half().await.all_requests().used(), NanoUsd(0));

    let recorder = Recorder::start(ledger.clone(), HOUR);
    recorder.record(vec![row(1, &old, "w", now, 100)]).await.unwrap();
    assert!(recorder.close().await);
    // Only the whole hour is known now, and the report says so.
    let widened = second_half().await;
    assert_eq!((widened.period.start, widened.all_requests().used()), (old.started_at, NanoUsd(105)));
    assert_eq!(ledger.prune(now + HOUR, 9).await.unwrap(), 1);
}

async fn a_replay_that_is_partly_known_counts_each_row_once(ledger: Ledger) {
    let start = at("2026-12-01T00:00Z");
    let machine = machine("a", 1.0, start);
    let tagged = |id| RequestRow { tags: r#"{"x":"1"}"#.into(), ..row(id, &machine, "w", start, 1) };
    ledger.write(&[], &(0..300).chain([500]).map(tagged).collect::<Vec<_>>()).await.unwrap();
    let mut replay: Vec<_> = (0..700).chain([699, 699]).map(tagged).collect();
    replay.push(RequestRow { leg: 1, ..tagged(0) });
    ledger.write(&[], &replay).await.unwrap();
    for by in ["workload", "tag:x"] {
        assert_eq!(report(&ledger, by, start, start + HOUR).await.all_requests().used(), NanoUsd(701));
    }
}

async fn a_report_up_to_now_counts_what_ended_as_it_began(ledger: Ledger) {
    let asked_at = at("2025-12-01T00:30Z");
    let machine = machine("a", 1.0, asked_at);
    let rows = [row(0, &machine, "w", asked_at - HOUR / 9, 1), row(1, &machine, "w", asked_at + HOUR / 9_000, 2)];
    ledger.write(&[], &rows).await.unwrap();
    for (until, used) in [(None, 3), (Some("2025-12-01T00:30"), 1)] {
        let report = ledger.report(&Query::parse(None, None, until, asked_at).unwrap()).await.unwrap();
        assert_eq!((report.all_requests().used().0, report.period.contains(&rows[1].ended_at)), (used, used == 3));
    }
}

async fn history_adds_up_to_the_bill_at_every_step_size(ledger: Ledger) {
    let start = Timestamp::from_second(Timestamp::now().as_second() / 86_400 * 86_400).unwrap();
    let (steady, spot) = (
        machine("a", 1.0, start),
        aloft_ledger::Machine { tier: "spot".into(), ..machine("b", 0.3, start + HOUR / 2) },
    );
    let rows: Vec<_> = (0..50).map(|index| row(index, &steady, "w", start + HOUR / 60 * index, 1_000)).collect();
    ledger.write(&[(steady, start + HOUR * 2), (spot, start + HOUR)], &rows).await.unwrap();
    let recorder = Recorder::start(ledger.clone(), HOUR * 99);
    let decision =
        Decision { at: start + HOUR / 2, action: "launch".into(), subject: "b".into(), reason: "why".into() };
    [decision.clone(), decision].into_iter().for_each(|twice| recorder.record_decision(twice));
    recorder.flush().await.unwrap();

    for (hours, step_seconds) in [(2, 60), (24, 3600), (720, 6 * 3600)] {
        let history = ledger.history(&(start..start + HOUR * hours), None).await.unwrap().to_json();
        let sum = |read: fn(&serde_json::Value) -> Option<f64>| {
            (history["points"].as_array().unwrap().iter().filter_map(read).sum::<f64>() * 1e6).round() / 1e6
        };
        assert_eq!(
            (&history["step_seconds"], &history["decisions"][0]["reason"]),
            (&json!(step_seconds), &json!("why"))
        );
        assert_eq!([sum(|point| point["billed_usd"].as_f64()), sum(|point| point["requests"].as_f64())], [2.15, 50.0]);
        assert_eq!(sum(|point| Some(point["machines"]["spot"].as_f64()? * point["seconds"].as_f64()?)), 1800.0);
    }
}

#[tokio::test]
async fn a_ledger_from_a_newer_version_is_refused() {
    let (_ledger, folder) = open().await;
    let mut connection = SqliteConnection::connect(&folder.path().join("aloft.db").to_string_lossy()).await.unwrap();
    sqlx::query("UPDATE _sqlx_migrations SET version = 999 WHERE version = 1").execute(&mut connection).await.unwrap();
    assert!(matches!(Ledger::open(folder.path()).await, Err(Error::TooNew)));
}

#[test]
fn times_are_in_utc_unless_they_say_otherwise() {
    // In UTC+9 it is already January.
    let now = at("2027-01-01T08:30+09:00");
    for (text, expected) in [
        ("month", "2026-12-01T00:00Z"),
        ("Today", "2026-12-31T00:00Z"),
        ("last-month", "2026-11-01T00:00Z"),
        ("yesterday", "2026-12-30T00:00Z"),
        ("2026-10", "2026-10-01T00:00Z"),
        ("7d", "2026-12-24T23:30Z"),
        ("90 min", "2026-12-31T22:00Z"),
        ("2026-12-05", "2026-12-05T00:00Z"),
        ("2026-12-05 10:15", "2026-12-05T10:15Z"),
        ("2026-12-05T09:00+09:00", "2026-12-05T00:00Z"),
    ] {
        assert_eq!(Query::parse(None, Some(text), None, now).unwrap().since, Some(at(expected)), "{text}");
    }
    for text in ["12/05/2026", "7", "1M", "2027-02-01", "99999999y"] {
        assert!(Query::parse(None, Some(text), None, now).is_err(), "{text}");
    }
    assert_eq!(
        Query::parse(Some("Day, tag:Run,day"), None, None, now).unwrap().by,
        [Dimension::Day, Dimension::Tag("Run".into())]
    );
}
