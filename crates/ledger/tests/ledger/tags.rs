//! Reports by tag, when clients send very many different ones.

use std::collections::BTreeMap;

use aloft_ledger::report::{FOLDED, Query, Report};
use aloft_ledger::{Ledger, RequestRow};
use jiff::Timestamp;
use serde_json::{Value, json};
use sqlx::{Connection, SqliteConnection};

use crate::{HOUR, at, machine, on_both, open, report, row};

on_both!(
    a_tag_unique_to_each_request_is_folded_and_no_other_is,
    any_key_and_value_is_found_in_the_sums_and_in_the_rows,
    keys_past_the_limit_are_folded_and_never_taken_for_absent,
    the_cheapest_rows_past_a_reports_limit_are_folded,
);

fn start() -> Timestamp {
    at("2026-12-01T00:00Z")
}

/// One request that costs 1 for each of `tags`, spread over 1,000 seconds.
async fn write(ledger: &Ledger, workload: &str, from: Timestamp, tags: impl IntoIterator<Item = Value>) {
    let machine = machine("a", 1.0, start());
    let tagged = |(index, tags): (u32, Value)| RequestRow {
        tags: if tags.is_null() { String::new() } else { tags.to_string() },
        ..row(format!("{workload} {from} {index}"), &machine, workload, from + HOUR / 3600 * (index % 1000), 1)
    };
    let rows: Vec<_> = (0..).zip(tags).map(tagged).collect();
    ledger.write(&[(machine.clone(), start() + HOUR * 30)], &rows).await.unwrap();
}

/// Each row's used cost, by its keys. It checks that the rows add up to the bill.
pub fn used(report: &Report) -> BTreeMap<String, u64> {
    let (bill, requests) = (report.all_machines(), report.all_requests());
    assert_eq!([requests.used().0, requests.allocated.0 + bill.unallocated.0], [bill.used.0, bill.billed.0]);
    let name =
        |keys: &[Option<String>]| keys.iter().map(|key| key.as_deref().unwrap_or("-")).collect::<Vec<_>>().join(" ");
    report.rows.iter().map(|(keys, figures)| (name(keys), figures.used().0)).collect()
}

pub fn rows<const N: usize>(rows: [(&str, u64); N]) -> BTreeMap<String, u64> {
    rows.map(|(keys, used)| (keys.to_owned(), used)).into()
}

async fn a_tag_unique_to_each_request_is_folded_and_no_other_is(ledger: Ledger) {
    let tags = |index: u32| json!({ "experiment": (index % 2).to_string(), "session": index.to_string() });
    write(&ledger, "noisy", start(), (0..10_400).map(tags)).await;
    // A value that has been kept still is. Another workload, and the next day, have their own limits.
    write(&ledger, "noisy", start() + HOUR, [tags(7), json!({ "experiment": "late" }), Value::Null]).await;
    write(&ledger, "quiet", start() + HOUR, [json!({ "session": "own" })]).await;
    write(&ledger, "noisy", start() + HOUR * 24, [json!({ "session": "next" })]).await;
    let by = async |by| {
        let query = Query::parse(Some(by), None, None, start() + HOUR * 48).unwrap();
        ledger.report(&Query { max_tagged_rows: usize::MAX, ..query }).await.unwrap()
    };

    assert_eq!(used(&by("tag:experiment").await), rows([("-", 3), ("0", 5_200), ("1", 5_201), ("late", 1)]));
    let report = by("tag:session").await;
    let sessions = used(&report);
    assert_eq!([FOLDED, "7", "own", "next", "-"].map(|session| sessions[session]), [400, 2, 1, 1, 2]);
    assert_eq!((sessions.len(), report.folded().measures.requests), (10_004, 400));
    let sets = used(&by("tag").await);
    assert_eq!((sets.len(), sets["experiment=0,session=(folded)"], sets["experiment=1,session=7"]), (1_006, 4_700, 2));
    assert_eq!(used(&by("tag:session,tag:experiment").await)["(folded) 1"], 4_700);
}

async fn any_key_and_value_is_found_in_the_sums_and_in_the_rows(ledger: Ledger) {
    let texts = ["a\"b", "a.b", "$", "[0]", "?", "\\", "\\u0000", "é\n\u{1b}😀", "null", "user", "0"];
    let awkward = texts.map(|text| json!({ text: text, "nul": "\0" }));
    // With a value folded, the database has to pick out the tags.
    write(&ledger, "w", start(), (0..1_001).map(|index| json!({ "session": index.to_string() }))).await;
    write(&ledger, "w", start() + HOUR, awkward.into_iter().chain([Value::Null, Value::Null])).await;
    for text in texts {
        for (until, untagged) in [(start() + HOUR * 2, 1_013), (start() + HOUR + HOUR / 3600 * 12, 1_012)] {
            let by = async |by: String| used(&report(&ledger, &by, start(), until).await);
            assert_eq!(by(format!("tag:{text}")).await, rows([("-", untagged), (text, 1)]));
            assert_eq!(by(format!("tag:{text},tag:x")).await, rows([("- -", untagged), (&format!("{text} -"), 1)]));
        }
    }
}

async fn keys_past_the_limit_are_folded_and_never_taken_for_absent(ledger: Ledger) {
    write(&ledger, "noisy", start(), (0..110).map(|index| json!({ "a": "1", format!("key{index}"): "2" }))).await;
    write(&ledger, "quiet", start(), [json!({ "key105": "3" }), Value::Null]).await;
    let by = async |by| used(&report(&ledger, by, start(), start() + HOUR).await);
    assert_eq!(by("tag:a").await, rows([("-", 2), ("1", 110)]));
    assert_eq!(by("tag:key105").await, rows([("-", 100), (FOLDED, 11), ("3", 1)]));
    assert_eq!(by("tag").await["(folded),a=1"], 11);
}

async fn the_cheapest_rows_past_a_reports_limit_are_folded(ledger: Ledger) {
    // First with few sums, which are read in any order, and then with one folded, when the database sorts them.
    for (workload, sessions) in [("few", 5), ("many", 1_001)] {
        let runs = |count: u32| (0..count).map(|index| json!({ "run": index.to_string() }));
        let from = start() + HOUR * if sessions == 5 { 23 } else { 47 };
        write(&ledger, workload, from, runs(sessions).chain([Value::Null, json!({ "run": "3" })])).await;
        write(&ledger, workload, from + HOUR / 2, [json!({ "run": "4" }), json!({ "run": "4" })]).await;
        let query = Query::parse(Some("workload,tag:run"), None, None, from + HOUR).unwrap();
        let report = ledger.report(&Query { since: Some(from), max_tagged_rows: 2, ..query }).await.unwrap();
        let expected = [("-", 1), (FOLDED, u64::from(sessions) - 2), ("3", 2), ("4", 3)];
        assert_eq!(used(&report), expected.map(|(run, used)| (format!("{workload} {run}"), used)).into());
        assert_eq!(report.to_json()["folded_requests"], sessions - 2);
    }
}

#[tokio::test]
async fn the_sums_keep_each_key_and_user_and_many_users_fold_no_tag() {
    let ((ledger, folder), machine) = (open().await, machine("a", 1.0, start()));
    let request = |index: u32| RequestRow {
        key_id: Some(format!("key {}", index % 2)),
        user: Some(index.to_string()),
        tags: json!({ "late": (index >= 10_000).to_string() }).to_string(),
        ..row(index, &machine, "w", start(), 1)
    };
    // Two users may share a hash, which leaves room for one more.
    ledger.write(&[], &(0..10_020).map(request).collect::<Vec<_>>()).await.unwrap();
    assert_eq!(used(&report(&ledger, "tag", start(), start() + HOUR).await)["late=true"], 20);

    let mut db = SqliteConnection::connect(&folder.path().join("aloft.db").to_string_lossy()).await.unwrap();
    for select in [
        r#"SELECT key_id, value FROM hourly_by_field WHERE field = 'user' AND value IN ('"7"', 'null') ORDER BY 1, 2"#,
        r#"SELECT key_id, end_user FROM hourly_by_tags WHERE end_user IN ('"7"', 'null') ORDER BY 1, 2"#,
    ] {
        let found: Vec<(String, String)> = sqlx::query_as(select).fetch_all(&mut db).await.unwrap();
        let found: Vec<_> = found.iter().map(|(key, user)| (&**key, &**user)).collect();
        assert_eq!(found, [("key 0", "null"), ("key 1", "\"7\""), ("key 1", "null")]);
    }
}
