use aloft_testkit::eventually;
use aloft_testkit::scripted::Fault;
use aloft_testkit::upstream::{Behaviour, FakeUpstream};
use serde_json::{Value, json};

use crate::harness::{COMPLETIONS, Server, completion};

const NO_JOURNAL: &str = "[ledger]\njournal = false";
const FILL_THE_DISK: &str =
    "CREATE TRIGGER full BEFORE INSERT ON requests BEGIN SELECT RAISE(ABORT, 'disk is full'); END";

#[test]
fn every_request_has_a_row_however_it_ended() {
    let server = Server::babbling("");
    server.complete(json!({})).ok();
    server.complete(json!({})).ok();
    server.complete(json!({ "n": 0 })).error(400, "invalid_value");
    server.model().keep_failing(Fault::Error);
    server.complete(json!({ "prompt": "fails" })).error(500, "internal_error");
    server.model().recover();
    let steps = server.model().steps().len();
    server.model().allow_until(steps);
    let socket = server.client.post_and_hold(COMPLETIONS, &completion(json!({ "prompt": "hangs up" })));
    server.model().await_steps_begun(steps + 1);
    drop(socket);
    server.await_cancel();
    server.model().allow_all();

    assert!(server.close());
    let rows = server
        .sql("SELECT outcome || ' ' || COALESCE(cache, '-') || ' ' || (used_nano_usd > 0) FROM requests ORDER BY id");
    assert_eq!(rows, ["ok miss 1", "ok hit 0", "invalid_value - 0", "internal_error miss 1", "cancelled miss 1"]);
}

#[test]
fn the_report_adds_up_what_clients_were_told_and_what_the_caches_saved() {
    let server = Server::babbling("[workloads.default]\nowner = 'ops@example.com'");
    let usage = |ending: &str| server.complete(json!({ "prompt": "p".repeat(64) + ending })).ok()["usage"].take();
    let nanos = |usage: &Value| (usage["cost"].as_f64().unwrap() * 1e9).round() as u64;
    let [first, warm, hit] = ["a", "b", "a"].map(usage);

    let report = server.admin.get("/admin/cost?by=owner,model").ok();
    let [row] = &report["rows"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!([&row["owner"], &row["model"]], ["ops@example.com", "m"]);
    assert_eq!(
        ["requests", "cache_hits", "input_tokens", "output_tokens", "prefix_cached_tokens"]
            .map(|key| row[key].as_u64().unwrap()),
        [3, 1, 195, 48, 64]
    );
    assert_eq!(
        [&row["used_nano_usd"], &row["response_cache_saved_nano_usd"]],
        [nanos(&first) + nanos(&warm) + nanos(&hit), nanos(&first)]
    );
    assert!(
        row["prefix_cache_saved_nano_usd"].as_u64() > Some(0)
            && row["usd_per_million_input_tokens"].as_f64() > Some(0.0)
    );
    assert_eq!(row["allocated_nano_usd"], report["billed_nano_usd"]);
}

#[test]
fn tags_come_from_the_header_and_the_metadata_and_do_not_split_the_cache() {
    let server = Server::babbling("");
    let tagged = |tags: &str, metadata| {
        server.client.with_header("x-aloft-tags", tags).post(COMPLETIONS, &completion(json!({ "metadata": metadata })))
    };
    tagged(" experiment = 42, url=a=b,", json!({ "experiment": "replaced", "seed": 7 })).ok();
    assert_eq!(tagged("", json!({ "experiment": "'); DROP TABLE requests; --" })).header("x-aloft-cache"), "hit");
    server.complete(json!({})).ok();
    assert_eq!(tagged("no-value", json!({})).error(400, "invalid_value")["param"], "x-aloft-tags");

    let keys = |by: &str| {
        let rows = server.admin.get(&format!("/admin/cost?by={by}")).ok()["rows"].take();
        rows.as_array().unwrap().iter().map(|row| row[by].clone()).collect::<Vec<_>>()
    };
    assert_eq!(keys("tag:experiment"), [json!("42"), Value::Null, json!("'); DROP TABLE requests; --")]);
    assert_eq!(keys("tag")[0], r#"experiment=42,seed=7,url="a=b""#);
}

#[test]
fn litellms_list_of_tags_is_read_and_its_other_metadata_ignored() {
    let server = Server::babbling("");
    let metadata = json!({ "tags": ["job:7", "env:a", "env:b", "nightly"], "trace_metadata": { "a": 1 } });
    server.complete(json!({ "metadata": metadata })).ok();
    assert_eq!(server.sql("SELECT tags FROM requests"), [r#"{"env":"a,b","job":"7","nightly":"true"}"#]);
    let guarded = server.complete(json!({ "metadata": { "guardrails": ["pii"] } }));
    assert_eq!(guarded.error(400, "unsupported_parameter")["param"], "metadata.guardrails");
}

#[test]
fn a_clients_request_id_is_kept_beside_ours_even_after_a_fallback() {
    let url = FakeUpstream::start(Behaviour::Refuses(500)).url;
    let server =
        Server::babbling(&format!("[models.down]\nupstream = {{ url = '{url}', retries = 0 }}\nfallback = 'm'"));
    let (awkward, long) = ("'); --\t\"a\"", "x".repeat(300));
    let ask = |header, id, model| {
        let reply = server.client.with_header(header, id).post(COMPLETIONS, &completion(json!({ "model": model })));
        assert_eq!(reply.status, 200);
        reply.header("x-request-id").to_owned()
    };
    let ours = [ask("x-request-id", awkward, "m"), ask("x-client-request-id", &long, "down"), ask("x-other", "a", "m")];
    let theirs = ["'); --\u{fffd}\"a\"", &long[..256], "none"];
    let expected: Vec<_> = ours.iter().zip(theirs).map(|(ours, theirs)| format!("{ours} {theirs}")).collect();
    let rows = "SELECT id || ' ' || COALESCE(client_request_id, 'none') FROM requests WHERE leg = 0 ORDER BY id";
    assert_eq!(server.sql(rows), expected);
    let both = |line: &Value| {
        format!("{} {}", line["request_id"].as_str().unwrap(), line["client_request_id"].as_str().unwrap_or("none"))
    };
    assert_eq!(server.log(3).iter().map(both).collect::<Vec<_>>(), expected);
}

#[test]
fn while_the_database_fails_new_work_is_refused_and_answered_requests_wait_in_the_journal() {
    let server = Server::babbling("");
    server.sql(FILL_THE_DISK);
    server.complete(json!({})).ok();
    assert!(server.webhook.texts(1)[0].contains("disk is full"));
    server.client.get("/ready").error(503, "ledger_unavailable");
    server.complete(json!({ "prompt": "new work" })).error(503, "ledger_unavailable");
    assert!(server.admin.get("/admin/cost").error(503, "ledger_unavailable").to_string().contains("disk is full"));
    assert_eq!(server.status()["ledger"]["waiting_requests"], 1);
    server.sql("DROP TRIGGER full");
    assert!(server.webhook.texts(2)[1].contains("can be written again"));
    eventually(|| (server.client.get("/ready").status == 200).then_some(()));
    assert_eq!(server.sql("SELECT outcome FROM requests"), ["ok"]);
}

#[test]
fn with_no_journal_no_answer_ends_while_the_database_fails_and_no_row_is_lost() {
    let server = Server::babbling(NO_JOURNAL);
    server.sql(FILL_THE_DISK);
    std::thread::scope(|scope| {
        let held = scope.spawn(|| server.complete(json!({})));
        assert!(server.webhook.texts(1)[0].contains("disk is full"));
        server.client.get("/ready").error(503, "ledger_unavailable");
        server.complete(json!({ "prompt": "new work" })).error(503, "ledger_unavailable");
        assert!(!held.is_finished());
        server.sql("DROP TRIGGER full");
        held.join().unwrap().ok();
    });
    assert!(server.webhook.texts(2)[1].contains("can be written again"));
    eventually(|| (server.client.get("/ready").status == 200).then_some(()));
    assert_eq!(server.sql("SELECT outcome FROM requests"), ["ok"]);
}

#[test]
fn rows_that_are_unwritten_at_shutdown_go_to_the_log() {
    let server = Server::babbling(NO_JOURNAL);
    server.sql(FILL_THE_DISK);
    let id = server.complete(json!({ "n": 0 })).header("x-request-id").to_owned();
    assert!(!server.close());
    assert!(crate::harness::logged(|line| line["level"] == "ERROR" && line["row"].to_string().contains(&id)));
}
