//! Closing a month, explaining a request, the review, and what still works when the registry is broken.

use std::time::Duration;

use aloft_ledger::{Labels, Ledger, Machine, Measures, RequestRow};
use aloft_testkit::eventually;
use aloft_testkit::webhook::Webhook;
use aloft_types::{HourlyRate, Period};
use jiff::Timestamp;
use serde_json::json;
use tempfile::TempDir;

use crate::process::{POOL, Serving, aloft, json_of, project, stdout};

const MODEL: &str = "[models.m]\nsource = '.'\n";
const HOUR: Duration = Duration::from_secs(3600);

/// Last month began with two days at $1 an hour. On the first, two workloads used $3 and $1.
fn with_last_month(registry: &str) -> TempDir {
    let (project, this_month) = (project(registry), Period::Month.around(Timestamp::now()).start);
    let started_at = Period::Month.around(this_month - HOUR).start;
    let machine = Machine {
        id: "old".into(),
        pool: "local".into(),
        tier: "reserved".into(),
        rate: HourlyRate::from_usd(1.0),
        started_at,
    };
    let row = |workload: &str, hours: u64| RequestRow {
        id: workload.into(),
        ended_at: started_at + HOUR * 12,
        labels: Labels {
            workload: workload.into(),
            model: "m".into(),
            pool: "local".into(),
            tier: "reserved".into(),
            owner: String::new(),
        },
        measures: Measures {
            requests: 1,
            used_ns: hours * 3_600_000_000_000,
            used_nano_usd: hours * 1_000_000_000,
            ..Measures::default()
        },
        ..RequestRow::default()
    };
    std::fs::create_dir(project.path().join(".aloft")).unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let ledger = Ledger::open(&project.path().join(".aloft")).await.unwrap();
        ledger.write(&[(machine, started_at + HOUR * 48)], &[row("search", 3), row("ads", 1)]).await.unwrap();
    });
    project
}

fn column_sum(csv: &str, column: &str, keep: impl Fn(&csv::StringRecord) -> bool) -> f64 {
    let mut reader = csv::Reader::from_reader(csv.as_bytes());
    let index = reader.headers().unwrap().iter().position(|name| name == column).unwrap();
    reader.records().map(Result::unwrap).filter(keep).map(|record| record[index].parse::<f64>().unwrap()).sum()
}

#[test]
fn every_export_adds_up_to_the_invoice_and_the_correction_can_be_undone() {
    let project = with_last_month(POOL);
    let run = |line: &str| stdout(&mut aloft(project.path(), &Vec::from_iter(line.split(' '))));
    assert!(
        run("reprice --pool local --month last --invoice-usd 96 --reason invoice")
            .contains("now costs $96.00, and did cost $48.00")
    );
    assert_eq!(column_sum(&run("cost --month last --csv --with-unallocated"), "allocated_usd", |_| true), 96.0);
    assert_eq!(column_sum(&run("cost --month last --csv --original"), "allocated_usd", |_| true), 24.0);
    let focus = run("cost --month last --focus");
    let with = |cell: &'static str| column_sum(&focus, "BilledCost", |record| record.iter().any(|own| own == cell));
    assert_eq!([with("Used"), with("Unused"), with("search")], [8.0, 88.0, 36.0]);

    run("reprice --undo 1");
    assert_eq!(json_of(project.path(), &["cost", "--month", "last"])["billed_usd"], 48.0);
    assert!(json_of(project.path(), &["reprice"])["corrections"][0]["undone_at"].is_string());
    let typo =
        aloft(project.path(), &["reprice", "--pool", "lokal", "--month", "last", "--hourly-usd", "1", "--reason", "x"])
            .output()
            .unwrap();
    assert!(String::from_utf8_lossy(&typo.stderr).contains("these pools have: local"));
}

#[test]
fn the_review_is_sent_once_and_a_workload_gets_only_its_own() {
    let (all, own) = (Webhook::start(), Webhook::start());
    let notifications = format!("[notifications]\nwebhook_url = '{}'\nreview = 'monthly'", all.url);
    let project = with_last_month(&format!(
        "{POOL}{MODEL}[workloads.ads]\n[workloads.search]\nwebhook_url = '{}'\n{notifications}",
        own.url
    ));
    let server = Serving::start(project.path(), &[]);
    let [all_text, own_text] = [&all, &own].map(|webhook| webhook.texts(1).remove(0));
    assert!(all_text.contains("Spent: $48.00, against $0") && all_text.contains("ads on m: from $0"), "{all_text}");
    assert!(
        own_text.contains("Spent: $18.00") && own_text.contains("The forecast for") && !own_text.contains("ads"),
        "{own_text}"
    );
    server.restart(project.path(), || ()).stop();
    let events = json_of(project.path(), &["events"])["events"].take();
    assert!(events.as_array().unwrap().len() == 1 && events[0]["action"] == "review.send", "{events}");
}

#[test]
fn a_reload_is_an_event_and_a_broken_registry_stops_no_revocation_or_report() {
    let project = project(&format!("[server]\ndata_dir = '.aloft'\n{POOL}{MODEL}"));
    let (folder, file) = (project.path(), project.path().join("models.toml"));
    let server = Serving::start(folder, &[]);
    let [first, second] =
        [(); 2].map(|()| stdout(&mut aloft(folder, &["keys", "create", "default"])).trim().to_owned());
    let reply = server
        .client
        .with_key(&first)
        .with_header("x-request-id", "mine")
        .post("/v1/completions", &json!({ "model": "m", "prompt": "hi" }));

    let edited = std::fs::read_to_string(&file).unwrap().replace("0.1", "0.2")
        + "[workloads.ads]\nwebhook_url = 'http://127.0.0.1:1/hunter2'\n";
    std::fs::write(&file, &edited).unwrap();
    let events =
        eventually(|| Some(stdout(&mut aloft(folder, &["events"]))).filter(|events| events.contains("workloads.ads")));
    assert!(
        events.contains("hourly_usd = 0.2 (was 0.1)")
            && events.contains("webhook_url changed")
            && !events.contains("hunter2"),
        "{events}"
    );

    std::fs::write(&file, edited + "budgte = 1\n[oops").unwrap();
    stdout(&mut aloft(folder, &["keys", "revoke", &first]));
    assert_eq!(server.client.with_key(&first).get("/v1/models").status, 401);
    for id in [reply.ok()["id"].as_str().unwrap(), reply.header("x-request-id"), "mine"] {
        let request = json_of(folder, &["request", id]);
        assert_eq!(
            [&request["used_usd"], &request["workers"][0]["pool"]],
            [&reply.ok()["usage"]["cost"], &json!("local")]
        );
    }
    server.stop();
    stdout(&mut aloft(folder, &["keys", "revoke", &second]));
    assert_eq!(json_of(folder, &["cost"])["requests"], 1);
}

#[test]
fn a_plans_pools_apply_to_a_running_gateway_and_each_model_has_its_own() {
    let registry = format!("{MODEL}[models.n]\nsource = '.'\n");
    let project = project(&registry);
    let (folder, server) = (project.path(), Serving::start(project.path(), &[]));
    for (seed, model) in ["m", "n", "m", "n", "m"].into_iter().enumerate() {
        server.client.post("/v1/completions", &json!({ "model": model, "prompt": "hi", "seed": seed })).ok();
    }
    let profile =
        "[profiles.p]\nstep_ms = [[1, 1], [8, 2]]\nprompt_token_ms = 0.01\nbatch_sequences = 8\nbatch_tokens = 64";
    std::fs::write(
        folder.join("s.toml"),
        format!("{profile}\n[pools.local]\ntier = 'reserved'\nhourly_usd = 1\n[pools.cloud]\nhourly_usd = 2"),
    )
    .unwrap();
    let plans = json_of(folder, &["plan", "s.toml", "--ledger", "1h"])["models"].take();
    assert!(
        plans[0]["model"] == "m" && plans[1]["warnings"][0].as_str().unwrap().contains("evidence is thin"),
        "{plans}"
    );

    let pools: String = plans.as_array().unwrap().iter().map(|plan| plan["pools_toml"].as_str().unwrap()).collect();
    std::fs::write(folder.join("models.toml"), registry + &pools).unwrap();
    stdout(&mut aloft(folder, &["reload"]));
}
