//! Repricing the past, filters, and copying a ledger.

use std::ops::Range;
use std::time::Duration;

use aloft_ledger::report::{Query, Report};
use aloft_ledger::{CorrectedPrice, Correction, Event, Ledger, Measures, RequestRow};
use aloft_types::{HourlyRate, NanoUsd, Period};
use jiff::Timestamp;

use crate::{HOUR, at, machine, on_both, open, report, row};

on_both! {
    every_grouping_adds_up_under_any_corrections_and_undoing_them_brings_the_original_back,
    a_rate_and_an_invoice_give_the_sums_that_they_name,
    filters_divide_the_bill,
    a_forecast_carries_the_last_week_forward,
    a_copy_reports_the_same_and_needs_an_empty_target,
}

const DOLLAR: u64 = 1_000_000_000;
const START: &str = "2026-03-01T00:00Z";

/// Two pools at $2 an hour for three days. Each hour, one of two workloads uses a quarter of `a`.
async fn fill(ledger: &Ledger) -> Range<Timestamp> {
    let period = at(START)..at(START) + HOUR * 72;
    let [a, b] = ["a", "b"].map(|pool| machine(pool, 2.0, period.start));
    let request = |hour: u32| {
        let plain =
            row(hour, &a, ["search", "ads"][hour as usize % 2], period.start + HOUR * hour + HOUR / 2, DOLLAR / 2);
        let measures = Measures { used_ns: 900 * DOLLAR, input_nano_usd: DOLLAR / 8, ..plain.measures };
        RequestRow { user: Some(format!("u{}", hour % 3)), key_id: Some(format!("k{}", hour % 4)), measures, ..plain }
    };
    ledger.write(&[(a.clone(), period.end), (b, period.end)], &Vec::from_iter((0..72).map(request))).await.unwrap();
    period
}

async fn correct(ledger: &Ledger, pool: &str, period: Range<Timestamp>, price: CorrectedPrice) -> u64 {
    let number = ledger.corrections().await.unwrap().len() as u64 + 1;
    let (actor, reason, pool) = ("ops".into(), "why".into(), pool.into());
    let correction =
        Correction { number, made_at: Timestamp::now(), actor, reason, pool, period, price, undone_at: None };
    ledger.add_correction(&correction, &event()).await.map(|()| number).unwrap()
}

fn event() -> Event {
    Event::new("ops", "correction", "a", String::new())
}

/// Billed, used and allocated.
fn sums(report: &Report) -> [u64; 3] {
    let (bill, all) = (report.all_machines(), report.all_requests());
    assert_eq!([all.allocated.0 + bill.unallocated.0, all.used().0], [bill.billed.0, bill.used.0]);
    [bill.billed.0, bill.used.0, all.allocated.0]
}

async fn every_grouping_adds_up_under_any_corrections_and_undoing_them_brings_the_original_back(ledger: Ledger) {
    let (period, mut random) = (fill(&ledger).await, fastrand::Rng::with_seed(24));
    let original = report(&ledger, "workload", period.start, period.end).await;
    for _ in 0..6 {
        let since = period.start + Duration::from_secs(random.u64(..60 * 3600));
        let price = match random.bool() {
            true => CorrectedPrice::Hourly(HourlyRate(NanoUsd(random.u64(..9 * DOLLAR)))),
            false => CorrectedPrice::Invoice(NanoUsd(random.u64(..99 * DOLLAR))),
        };
        correct(
            &ledger,
            ["a", "a", "b"][random.usize(..3)],
            since..since + Duration::from_secs(random.u64(7_200..12 * 3600)),
            price,
        )
        .await;
        let expected = sums(&report(&ledger, "workload", period.start, period.end).await);
        for by in ["day", "user", "key,month", "pool,tag"] {
            assert_eq!(sums(&report(&ledger, by, period.start, period.end).await), expected, "{by}");
        }
        let history = ledger.history(&period, None).await.unwrap().to_json();
        let charted: f64 =
            history["points"].as_array().unwrap().iter().map(|point| point["billed_usd"].as_f64().unwrap()).sum();
        assert!((charted - NanoUsd(expected[0]).usd()).abs() < 1e-6);
    }
    assert_eq!(
        ledger.report(&Query { is_original: true, ..Query::over(&original.by, period.clone()) }).await.unwrap(),
        original
    );
    for number in 1..=6 {
        ledger.undo_correction(number, &event()).await.unwrap();
    }
    assert_eq!(report(&ledger, "workload", period.start, period.end).await, original);
}

async fn a_rate_and_an_invoice_give_the_sums_that_they_name(ledger: Ledger) {
    let start = fill(&ledger).await.start;
    let day = |number: u32| start + HOUR * 24 * number..start + HOUR * 24 * (number + 1);
    correct(&ledger, "a", day(0), CorrectedPrice::Hourly(HourlyRate(NanoUsd(3 * DOLLAR)))).await;
    correct(&ledger, "a", day(1), CorrectedPrice::Invoice(NanoUsd(12 * DOLLAR))).await;
    // The hourly sums outlive the requests' own rows.
    ledger.prune(start + HOUR * 72, 1_000).await.unwrap();
    for (number, billed) in [(0, 72), (1, 12), (2, 48)] {
        let [bill, used, allocated] = sums(&report(&ledger, "workload", day(number).start, day(number).end).await);
        assert_eq!([bill, used * 4, allocated], [(billed + 48) * DOLLAR, billed * DOLLAR, billed * DOLLAR]);
    }
}

async fn filters_divide_the_bill(ledger: Ledger) {
    let period = fill(&ledger).await;
    let filtered = async |filters: &[&str]| {
        let mut query = Query::over(&["month".parse().unwrap()], period.clone());
        filters.iter().for_each(|filter| query.filter(filter).unwrap());
        let report = ledger.report(&query).await.unwrap();
        (report.all_requests().measures.requests, sums(&report)[0] / DOLLAR)
    };
    assert_eq!(filtered(&["workload=search"]).await, (36, 72));
    assert_eq!(filtered(&["workload=search", "user=u0"]).await, (12, 24));
    assert_eq!(filtered(&["key=k0", "key=k1"]).await, (36, 72));
    assert_eq!(filtered(&["pool=b"]).await, (0, 144));
}

async fn a_forecast_carries_the_last_week_forward(ledger: Ledger) {
    let forecast = ledger.forecast(Period::Month, fill(&ledger).await.end).await.unwrap();
    assert_eq!([forecast.billed.so_far.0, forecast.billed.at_end.0], [3 * 96 * DOLLAR, 31 * 96 * DOLLAR]);
    assert_eq!(forecast.workloads["ads"].used.at_end.0, 31 * 6 * DOLLAR);
}

async fn a_copy_reports_the_same_and_needs_an_empty_target(ledger: Ledger) {
    let ((source, _folder), (back, _other_folder)) = (open().await, open().await);
    let period = fill(&source).await;
    correct(&source, "a", period.clone(), CorrectedPrice::Invoice(NanoUsd(7))).await;
    assert_eq!(source.copy_to(&ledger).await.unwrap(), ledger.copy_to(&back).await.unwrap());
    assert_eq!(
        report(&back, "user,day", period.start, period.end).await,
        report(&source, "user,day", period.start, period.end).await
    );
    assert!(source.copy_to(&ledger).await.unwrap_err().to_string().contains("only into an empty one"));
}
