//! Workers that fail their steps, or hang in one.

use aloft_testkit::eventually;
use aloft_testkit::scripted::Fault;
use aloft_testkit::upstream::{Behaviour, FakeUpstream};
use serde_json::json;

use crate::harness::{CHAT, COMPLETIONS, Server, chat, completion};
use crate::remote::{POOLS, Remote};

fn with_fallback(settings: &str) -> (Server, FakeUpstream) {
    let upstream = FakeUpstream::start(Behaviour::Answers);
    let hosted = format!("[models.hosted]\nupstream = '{}'", upstream.url);
    (Server::babbling(&format!("fallback = 'hosted'\n{settings}\n{hosted}")), upstream)
}

#[test]
fn a_worker_whose_steps_fail_loses_no_request_and_is_ejected_until_a_probe_succeeds() {
    let server = Server::babbling(POOLS);
    let (failing, _sound) = (Remote::join(&server, "owned"), Remote::join(&server, "spot"));
    let expected = server.complete(json!({})).texts();
    let steps_before = failing.model.steps().len();

    failing.model.keep_failing(Fault::Error);
    (0..30).for_each(|_| assert_eq!(server.complete(json!({})).texts(), expected));
    assert!(failing.model.steps().len() - steps_before < 10);
    eventually(|| server.status()["workers"][1]["problem"].as_str()?.contains("scripted fault").then_some(()));

    failing.model.recover();
    eventually(|| server.complete(json!({})).header("x-aloft-worker").starts_with("owned-").then_some(()));
    eventually(|| server.status()["workers"][1]["problem"].is_null().then_some(()));
}

#[test]
fn a_step_that_fails_once_in_mid_stream_changes_nothing_in_the_answer() {
    let server = Server::babbling("[cache]\nsize = 0");
    let expected = server.complete(json!({})).texts();
    server.model().allow_until(16 + 4);
    let stream = server.client.begin(COMPLETIONS, &completion(json!({ "stream": true })));
    server.model().await_steps_begun(16 + 5);
    server.model().inject(Fault::Error);
    server.model().allow_all();
    assert_eq!(stream.finish().texts(), expected);
}

#[test]
fn a_model_whose_steps_fail_falls_back_and_is_still_billed_for_them() {
    let (server, _upstream) = with_fallback("");
    server.model().keep_failing(Fault::Error);
    assert_eq!(server.chat(json!({ "max_tokens": 3 })).ok()["model"], "hosted");
    assert!(server.close());
    let rows = "SELECT model || ' ' || SUM(requests) || ' ' || (SUM(used_nano_usd) > 0) FROM hourly GROUP BY model";
    assert_eq!(server.sql(rows), ["hosted 1 0", "m 0 1"]);
}

#[test]
fn neither_a_timeout_nor_a_fallback_waits_for_a_stuck_worker() {
    let server = Server::babbling("queue_timeout = '1s'");
    server.model().allow_until(0);
    let _stuck = server.client.begin(COMPLETIONS, &completion(json!({ "stream": true })));
    server.model().await_steps_begun(1);
    server.complete(json!({ "prompt": "other" })).error(429, "queue_timeout");

    let (server, _upstream) = with_fallback("queue_timeout = '1s'");
    server.model().allow_until(1);
    let _stuck = server.client.begin(CHAT, &chat(json!({ "stream": true })));
    server.model().await_steps_begun(2);
    assert_eq!(server.chat(json!({ "max_tokens": 3 })).ok()["model"], "hosted");

    // This time it is the request's own first step that never ends.
    let (server, _upstream) = with_fallback("queue_timeout = '1s'");
    server.model().allow_until(0);
    assert_eq!(server.chat(json!({ "max_tokens": 3 })).ok()["model"], "hosted");
    assert_eq!(server.model().steps().len(), 1);
}

#[test]
fn a_request_migrates_without_waiting_for_its_stuck_worker_to_let_go() {
    let server = Server::babbling(POOLS);
    let (stuck, _sound) = (Remote::join(&server, "owned"), Remote::join(&server, "spot"));
    let expected = server.complete(json!({})).texts();
    stuck.model.allow_until(16);
    let stream = server.client.begin(COMPLETIONS, &completion(json!({ "stream": true })));
    stuck.model.await_steps_begun(17);
    // While its worker drains, a request that has had no step is better off elsewhere.
    server.admin.delete(&format!("/admin/workers/{}", server.status()["workers"][1]["id"].as_str().unwrap())).ok();
    assert_eq!(stream.finish().texts(), expected);
    assert_eq!(server.admin.get("/admin/cost").ok()["rows"][0]["requests"], 2);
}

#[test]
#[ignore = "slow"]
fn a_worker_that_leaves_a_cancel_unanswered_is_ejected_until_it_answers_and_its_late_work_is_billed() {
    let server = Server::babbling("");
    server.model().allow_until(0);
    let socket = server.client.post_and_hold(COMPLETIONS, &completion(json!({})));
    server.model().await_steps_begun(1);
    drop(socket);
    eventually(|| server.status()["workers"][0]["problem"].as_str()?.contains("stuck").then_some(()));
    server.client.get("/ready?model=m").error(503, "no_worker");
    assert_eq!(server.log(1)[0]["outcome"], "cancelled");

    server.model().allow_all();
    eventually(|| (server.client.get("/ready?model=m").status == 200).then_some(()));
    assert!(server.close());
    let rows = server.sql("SELECT requests || ' ' || (used_nano_usd > 9e9) FROM requests ORDER BY leg");
    assert_eq!(rows, ["1 0", "0 1"]);
}
