use std::time::Duration;

use aloft_ledger::{Labels, Ledger, Machine, Measures, RequestRow};
use aloft_types::HourlyRate;
use jiff::Timestamp;
use tempfile::TempDir;

use crate::process::{aloft, stdout};

const HOUR: Duration = Duration::from_secs(3600);

/// Three days at $2 an hour, over a month's end in UTC. The third has no use.
fn ledger() -> TempDir {
    let folder = TempDir::new().unwrap();
    let started_at: Timestamp = "2026-11-30T00:00Z".parse().unwrap();
    let machine = Machine {
        id: "m".into(),
        pool: "local".into(),
        tier: "reserved".into(),
        rate: HourlyRate::from_usd(2.0),
        started_at,
    };
    let row = |hour: u32, workload: &str, hours_used: u64, tags: &str| RequestRow {
        id: hour.to_string(),
        ended_at: started_at + HOUR * hour,
        labels: Labels {
            workload: workload.into(),
            owner: format!("{workload}@example.com"),
            model: "chat".into(),
            pool: "local".into(),
            tier: "reserved".into(),
        },
        tags: tags.into(),
        measures: Measures {
            requests: 10_000 * hours_used,
            cache_hits: 500,
            input_tokens: 5_000_000 * hours_used,
            prefix_tokens: 1_000_000 * hours_used,
            computed_input_tokens: 4_000_000 * hours_used,
            output_tokens: 1_000_000 * hours_used,
            useful_tokens: 1_000_000 * hours_used,
            used_ns: 3_600_000_000_000 * hours_used,
            used_nano_usd: 2_000_000_000 * hours_used,
            input_nano_usd: 500_000_000 * hours_used,
            saved_nano_usd: 100_000_000,
            failures: 0,
        },
        ..RequestRow::default()
    };
    let rows = [
        row(10, "search", 6, r#"{"run":"=1+1"}"#),
        row(23, "ads", 2, r#"{"run":"a,\"b\"\u001b[2J"}"#),
        row(30, "search", 4, ""),
    ];
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        Ledger::open(folder.path())
            .await
            .unwrap()
            .write(&[(machine.clone(), started_at + HOUR * 72)], &rows)
            .await
            .unwrap();
    });
    folder
}

#[test]
fn the_bill_in_every_form_is_in_utc_and_treats_tags_as_text() {
    let folder = ledger();
    let cost = |arguments: &str| {
        let mut command = aloft(folder.path(), &["cost", "--data-dir", ".", "--until", "2026-12-08"]);
        format!(
            "$ aloft cost {arguments}\n{}",
            stdout(command.args(arguments.split(' ')).env("TZ", "JST-9")).replace('\u{1b}', "<ESC>")
        )
    };
    let forms = [
        "--by workload,owner",
        "--by day,tag:run",
        "--by tag:run --csv",
        "--since 2026-12-01 --json",
        "--focus",
        "--since 2026-12-07",
        "--by workload,tag:run --limit 1",
    ];
    insta::assert_snapshot!(forms.map(cost).join("\n"));
}

#[test]
fn no_tag_becomes_a_formula_or_a_command_to_the_terminal() {
    let guarded =
        [" =1+1", "\n=1+1", "\r\n@x", "\t-1", "\u{1b}[2J", "\u{9b}2J", "\u{feff}+1", "\u{202e}=1", "＝1", "\"=1"];
    let others = [("a;=1+1", "a;'=1+1"), ("a; b", "a; b"), ("é-1", "é-1")];
    let mut expected: Vec<_> = guarded.iter().map(|&tag| (tag, format!("'{tag}"))).collect();
    expected.extend(others.map(|(tag, cell)| (tag, cell.to_owned())));

    let folder = TempDir::new().unwrap();
    let row = |(index, (tag, _)): (u64, &(&str, String))| RequestRow {
        id: index.to_string(),
        ended_at: Timestamp::now() - HOUR,
        tags: serde_json::json!({ "run": tag }).to_string(),
        measures: Measures { requests: 1, used_nano_usd: 99 - index, ..Measures::default() },
        ..RequestRow::default()
    };
    let rows: Vec<_> = (0..).zip(&expected).map(row).collect();
    let write = async { Ledger::open(folder.path()).await.unwrap().write(&[], &rows).await.unwrap() };
    tokio::runtime::Runtime::new().unwrap().block_on(write);
    let cost = |form: &[&str]| stdout(aloft(folder.path(), &["cost", "--data-dir", ".", "--by", "tag:run"]).args(form));

    let (table, json, csv) = (cost(&[]), cost(&["--json"]), cost(&["--csv"]));
    assert!(!(table + &json).contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r', '\t']));
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    let records: Vec<_> = csv::Reader::from_reader(csv.as_bytes()).into_records().map(Result::unwrap).collect();
    for (index, (tag, cell)) in expected.iter().enumerate() {
        assert_eq!((json["rows"][index]["tag:run"].as_str().unwrap(), &records[index][0]), (*tag, &**cell));
    }
}
