//! `/v1/batches`.

use aloft_testkit::eventually;
use aloft_testkit::http::batch_input;
use aloft_testkit::upstream::{Behaviour, FakeUpstream};
use aloft_types::Priority;
use serde_json::{Value, json};

use crate::harness::{CHAT, Server, chat};

fn questions(count: usize) -> String {
    let question =
        |number| chat(json!({ "messages": [{ "role": "user", "content": format!("é {number}") }], "max_tokens": 4 }));
    batch_input(CHAT, (0..count).map(question))
}

fn column(lines: &[Value], pointer: &str) -> Vec<Value> {
    lines.iter().map(|line| line.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[test]
fn good_lines_go_to_the_output_and_bad_ones_to_the_error_file_and_the_cost_is_the_ledgers() {
    let server = Server::babbling("[workloads.default]\nlimits = { requests_per_minute = 2, tokens_per_minute = 20 }");
    let bodies = [
        json!({ "stream": true }),
        json!({ "n": 0 }),
        json!({ "seed": 1 }),
        json!({ "model": "nope" }),
        json!({ "max_tokens": 9_999 }),
    ];
    let bodies = bodies.map(|changes| chat(aloft_testkit::tiny::merged(json!({ "max_tokens": 3 }), &changes)));
    let (batch, output, errors) =
        server.client.batch_outcome(&server.client.start_batch(CHAT, "24h", &batch_input(CHAT, bodies)));
    assert_eq!(
        (&batch["status"], &batch["request_counts"]),
        (&json!("completed"), &json!({ "total": 5, "completed": 2, "failed": 3 }))
    );
    assert_eq!([column(&output, "/custom_id"), column(&errors, "/custom_id")], [vec!["0", "2"], vec!["1", "3", "4"]]);
    assert_eq!(
        column(&errors, "/response/body/error/code"),
        ["invalid_value", "model_not_found", "context_length_exceeded"]
    );
    assert!(server.sequences().iter().all(|sequence| sequence.priority == Priority::Background));

    let row = server.admin.get("/admin/cost?by=tag:batch").ok()["rows"][0].take();
    assert_eq!(
        [&row["tag:batch"], &row["used_usd"], &row["requests"]],
        [&batch["id"], &batch["usage"]["cost"], &json!(5)]
    );
    assert!(batch["usage"]["output_tokens"] == 6 && batch["usage"]["cost"].as_f64() > Some(0.0));
    let live = server.chat(json!({ "max_tokens": 3 }));
    assert_eq!(
        (live.header("x-aloft-cache"), &live.ok()["choices"]),
        ("miss", &output[0]["response"]["body"]["choices"])
    );
}

#[test]
fn a_bom_line_endings_and_blank_lines_change_nothing() {
    let server = Server::babbling("");
    let answers = |input: &str| {
        let (batch, output, _) = server.client.batch_outcome(&server.client.start_batch(CHAT, "24h", input));
        (batch["request_counts"].clone(), column(&output, "/custom_id"), column(&output, "/response/body/choices"))
    };
    let clean = questions(3);
    let expected = answers(&clean);
    assert_eq!(expected.1.len(), 3);
    // The padding puts a CR at the end of one stored part, and its LF at the start of the next.
    let split = format!("{}\r\n{clean}", " ".repeat((256 << 10) - 1));
    for variant in
        [format!("\u{feff}{}", clean.replace('\n', "\r\n \r\n")), clean.replace('\n', "\r"), clean.trim().into(), split]
    {
        assert_eq!(answers(&variant), expected);
    }
}

#[test]
fn a_flawed_file_makes_a_batch_that_fails_with_the_line_number() {
    let server = Server::babbling("[server]\nmax_body = '1 KiB'");
    let good = questions(1);
    let many: String = (0..=50_000).map(|number| good.replace("\"0\"", &format!("\"{number}\""))).collect();
    for (input, code, line) in [
        (format!("{good}\r\n{good}"), "duplicate_custom_id", json!(3)),
        (format!("{good}{{oops\n"), "invalid_json_line", json!(2)),
        (good.replace("chat/", ""), "mismatched_url", json!(1)),
        (good.replace("custom_id", "id"), "invalid_custom_id", json!(1)),
        (good.replace('é', &"é".repeat(600)), "line_too_large", json!(1)),
        ("\n\n".into(), "empty_file", json!(null)),
        (many, "too_many_lines", json!(50_001)),
    ] {
        let (batch, ..) = server.client.batch_outcome(&server.client.start_batch(CHAT, "24h", &input));
        let flaw = &batch["errors"]["data"][0];
        assert_eq!(
            (&batch["status"], &flaw["code"], &flaw["line"]),
            (&json!("failed"), &json!(code), &line),
            "{batch}"
        );
    }
    assert_eq!(server.generations(), 0);
}

#[test]
fn a_batch_that_is_cancelled_or_expires_keeps_what_was_answered() {
    for (window, status) in [("24h", "cancelled"), ("4s", "expired")] {
        let server = Server::babbling("batch_sequences = 1");
        server.model().allow_until(10);
        let path = server.client.start_batch(CHAT, window, &questions(20));
        eventually(|| (server.client.get(&path).ok()["request_counts"]["completed"] == 2).then_some(()));
        let cancel = || server.client.post(&format!("{path}/cancel"), &json!({}));
        if status == "cancelled" {
            assert_eq!(cancel().ok()["status"], "cancelling");
        }
        server.await_cancel();
        server.model().allow_all();
        let (batch, output, errors) = server.client.batch_outcome(&path);
        assert_eq!(
            (&batch["status"], &batch["request_counts"]),
            (&json!(status), &json!({ "total": 20, "completed": 2, "failed": 18 }))
        );
        assert_eq!((output.len(), column(&errors, "/error/code")), (2, vec![json!(format!("batch_{status}")); 18]));
        let row = server.admin.get("/admin/cost").ok()["rows"][0].take();
        assert_eq!([&row["requests"], &row["used_usd"]], [&json!(2), &batch["usage"]["cost"]]);
        assert_eq!(cancel().status, if status == "cancelled" { 200 } else { 409 });
    }
}

#[test]
fn a_batch_leaves_its_workloads_queue_and_seats_to_live_requests() {
    let server = Server::babbling("batch_sequences = 1\nmax_queue = 0");
    server.model().allow_until(1);
    let path = server.client.start_batch(CHAT, "24h", &questions(2));
    server.model().await_steps_begun(2);
    let live = server.client.begin(CHAT, &chat(json!({ "max_tokens": 2, "stream": true })));
    server.model().allow_until(4);
    assert_eq!(live.finish().texts()[0].len(), 2);
    assert_eq!(server.client.get(&path).ok()["request_counts"]["completed"], 0);
    server.model().allow_all();
    assert_eq!(server.client.batch_outcome(&path).1.len(), 2);
}

#[test]
fn a_batch_waits_out_a_spent_budget_and_a_restart_though_its_input_is_deleted() {
    let server = Server::babbling("batch_sequences = 1\n[workloads.default]\nbudget = { usd = 0.000001 }");
    let path = server.client.start_batch(CHAT, "24h", &questions(9));
    let is_barred =
        |batch: &Value| batch["waiting_for"].as_str().is_some_and(|cause| cause.contains("has spent its budget"));
    let batch = eventually(|| Some(server.client.get(&path).ok()).filter(is_barred));
    server.client.delete(&format!("/v1/files/{}", batch["input_file_id"].as_str().unwrap())).ok();

    let server = server.restarted("");
    assert_eq!(server.client.batch_outcome(&path).1.len(), 9);
    assert_eq!(server.sql("SELECT custom_id FROM requests WHERE requests = 1 ORDER BY 1").concat(), "012345678");
    eventually(|| {
        (server.sql("SELECT id FROM files UNION ALL SELECT batch FROM batch_results").len() == 1).then_some(())
    });
}

#[test]
fn lines_for_an_upstream_are_tried_again_and_responses_are_stored() {
    let upstream = FakeUpstream::start(Behaviour::Refuses(429));
    let server = Server::babbling(&format!(
        "[models.hosted]\nupstream = {{ url = '{}', model = 'theirs' }}\nfallback = 'm'",
        upstream.url
    ));
    let input = batch_input("/v1/responses", [json!({ "model": "hosted", "input": "hi" })]);
    let path = server.client.start_batch("/v1/responses", "24h", &input);
    eventually(|| server.client.get(&path).ok()["waiting_for"].as_str().map(drop));
    upstream.behave(Behaviour::Answers);
    let response = server.client.batch_outcome(&path).1[0]["response"]["body"].take();
    assert_eq!((&response["output"][0]["content"][0]["text"], server.generations()), (&json!("Hello"), 0));
    assert_eq!(server.client.get(&format!("/v1/responses/{}", response["id"].as_str().unwrap())).ok(), response);
}

#[test]
fn the_earliest_deadline_goes_first_and_a_model_that_is_stuck_holds_up_no_other() {
    let upstream = FakeUpstream::start(Behaviour::Answers);
    let server = Server::babbling(&format!("batch_sequences = 1\n[models.hosted]\nupstream = '{}'", upstream.url));
    server.model().allow_until(0);
    let mixed =
        (0..40).map(|number| chat(json!({ "model": if number < 20 { "m" } else { "hosted" }, "max_tokens": 1 })));
    let patient = server.client.start_batch(CHAT, "24h", &batch_input(CHAT, mixed));
    eventually(|| (server.client.get(&patient).ok()["request_counts"]["completed"] == 20).then_some(()));

    let urgent = server.client.start_batch(CHAT, "1h", &questions(9));
    eventually(|| {
        server.client.get(&patient).ok()["waiting_for"].as_str().filter(|cause| cause.contains("due sooner")).map(drop)
    });
    server.model().allow_all();
    assert_eq!([urgent, patient].map(|path| server.client.batch_outcome(&path).1.len()), [9, 40]);
    let lengths: Vec<usize> = server.sequences().iter().map(|sequence| sequence.max_tokens).collect();
    assert_eq!(lengths[..10], [1, 1, 4, 4, 4, 4, 4, 4, 4, 4]);
}
