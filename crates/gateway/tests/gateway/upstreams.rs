use aloft_testkit::eventually;
use aloft_testkit::http::Reply;
use aloft_testkit::upstream::{Behaviour, FakeUpstream};
use serde_json::{Value, json};

use crate::harness::{CHAT, Server, chat};

pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";
pub const BY_TOKEN: &str = "input_usd_per_million = 2\noutput_usd_per_million = 10";

/// `options` go in the `upstream` table of the model `hosted`, and `settings` follow it.
pub fn serve(upstreams: &[&FakeUpstream], options: &str, settings: &str) -> Server {
    let urls: Vec<_> = upstreams.iter().map(|upstream| &upstream.url).collect();
    Server::babbling(&format!(
        "[models.hosted]\nupstream = {{ url = {urls:?}, model = 'theirs'{options} }}\n{settings}"
    ))
}

pub fn hosted(changes: Value) -> Value {
    chat(aloft_testkit::tiny::merged(json!({ "model": "hosted", "temperature": 1, "max_tokens": 3 }), &changes))
}

pub fn ask(server: &Server, changes: Value) -> Reply {
    server.client.post(CHAT, &hosted(changes))
}

/// `path` is that of Messages or of Responses.
pub fn ask_at(server: &Server, path: &str, changes: Value) -> Reply {
    let usual =
        json!({ "model": "hosted", "max_tokens": 5, "messages": [{ "role": "user", "content": "hi" }], "input": "hi" });
    server.client.post(path, &aloft_testkit::tiny::merged(usual, &changes))
}

/// The status of the servers of `hosted`.
pub fn servers(server: &Server) -> Value {
    server.status()["upstreams"][0]["servers"].take()
}

fn problems(server: &Server) -> Vec<bool> {
    let status = server.admin.get("/admin/status").ok();
    status["upstreams"][0]["servers"].as_array().unwrap().iter().map(|server| server["problem"].is_string()).collect()
}

#[test]
fn an_upstream_keeps_its_own_fields_and_gets_our_keys_cache_and_ledger() {
    let upstream = FakeUpstream::start(Behaviour::Answers);
    let server =
        serve(&[&upstream], ", api_key_env = 'CARGO_PKG_NAME'", &format!("{BY_TOKEN}\n[workloads.a]\n[workloads.b]"));
    let [a, b] = ["a", "b"].map(|workload| server.client_of(workload));
    ask(&server, json!({})).error(401, "invalid_api_key");

    let mut request = hosted(json!({ "temperature": 0, "tools": [{ "type": "function" }], "mirostat": 2 }));
    let reply = a.post(CHAT, &request).ok();
    assert!(reply["model"] == "hosted" && reply["timings"] == 7 && reply["usage"]["cost"] == 0.007, "{reply}");
    let (head, sent) = upstream.requests().remove(0);
    assert!(head.contains("authorization: Bearer aloft-gateway") && !head.contains("sk-aloft"), "{head}");
    assert!(sent["model"] == "theirs" && sent["mirostat"] == 2 && sent["tools"] == request["tools"]);

    request["stream"] = true.into();
    let [hit, miss] = [&a, &b].map(|client| client.post(CHAT, &request));
    assert_eq!([hit.header("x-aloft-cache"), miss.header("x-aloft-cache")], ["hit", "miss"]);
    assert!(hit.texts() == ["Hello"] && miss.texts() == ["Hello"] && !miss.body.contains("usage"));

    let bill = server.admin.get("/admin/cost?by=tier").ok();
    let own =
        |list: &str| bill[list].as_array().unwrap().iter().find(|row| row["tier"] == "per-token").unwrap().clone();
    assert!(
        own("pools")["billed_nano_usd"] == 14_000_000
            && own("pools")["idle_nano_usd"] == 0
            && bill["carried_in_nano_usd"] == 0
    );
    assert!(own("rows")["allocated_nano_usd"] == 14_000_000 && own("rows")["input_tokens"] == 2_000, "{bill}");
}

#[test]
fn an_upstream_counts_against_budgets_and_limits() {
    let upstream = FakeUpstream::start(Behaviour::Answers);
    let workloads = "[workloads.poor]\nbudget = { usd = 0.01 }\n[workloads.slow]\nlimits = { tokens_per_minute = 100 }";
    let server = serve(&[&upstream], "", &format!("{BY_TOKEN}\n{workloads}"));
    let statuses = |workload| {
        let client = server.client_of(workload);
        [(); 3].map(|()| client.post(CHAT, &hosted(json!({}))).status)
    };
    assert_eq!([statuses("poor"), statuses("slow")], [[200, 200, 429], [200, 429, 429]]);
}

#[test]
fn an_answer_that_breaks_off_is_an_error_and_is_neither_retried_nor_cached() {
    for (behaviour, code) in [(Behaviour::Closes(1), "upstream_failed"), (Behaviour::Stalls(1), "upstream_timeout")] {
        let upstream = FakeUpstream::start(behaviour);
        let server = serve(&[&upstream], ", stream_timeout = '1s'", "");
        let reply = ask(&server, json!({ "stream": true, "temperature": 0 }));
        let [first, last] = reply.frames()[..] else { panic!("{}", reply.body) };
        assert!(first.contains("Hel") && last.contains(code) && upstream.requests().len() == 1, "{}", reply.body);

        upstream.behave(Behaviour::Answers);
        assert_eq!(ask(&server, json!({ "temperature": 0 })).header("x-aloft-cache"), "miss");
    }
}

#[test]
fn a_server_that_fails_before_its_first_byte_is_passed_over_and_ejected_until_it_is_well() {
    for behaviour in
        [503, 500, 404].map(Behaviour::Refuses).into_iter().chain([Behaviour::Closes(0), Behaviour::Stalls(0)])
    {
        let (sick, well) = (FakeUpstream::start(behaviour), FakeUpstream::start(Behaviour::Answers));
        let server = serve(&[&sick, &well], ", stream_timeout = '1s'", "");
        eventually(|| {
            (ask(&server, json!({ "stream": true })).texts() == ["Hello"])
                .then(|| problems(&server))
                .filter(|ejected| ejected[0])
        });
        sick.behave(Behaviour::Answers);
        let asked = sick.requests().len();
        eventually(|| (ask(&server, json!({})).texts() == ["Hello"] && sick.requests().len() > asked).then_some(()));
        assert_eq!(problems(&server), [false, false]);
    }
}

#[test]
fn a_clients_own_errors_are_passed_on_and_never_count_against_a_server() {
    let upstream = FakeUpstream::start(Behaviour::Refuses(400));
    let server = serve(&[&upstream], "", "fallback = 'm'");
    let error = ask(&server, json!({})).error(400, "invalid_value");
    assert!(error["message"] == "no thanks" && error["param"] == "n" && upstream.requests().len() == 1);
    for status in [401, 404, 429, 500] {
        upstream.behave(Behaviour::Refuses(status));
        assert!(ask(&server, json!({})).ok()["model"] == "m" && problems(&server) == [false], "{status}");
    }
    let status = server.admin.get("/admin/status").ok();
    assert_eq!(status["upstreams"][0]["servers"][0]["last_failure"], "answered 500: no thanks");
}

#[test]
fn a_request_that_timed_out_is_billed_and_is_not_given_to_the_same_server_again() {
    let upstream = FakeUpstream::start(Behaviour::Stalls(0));
    let server = serve(&[&upstream], ", timeout = '1s'", BY_TOKEN);
    ask(&server, json!({})).error(504, "upstream_timeout");
    assert_eq!(upstream.requests().len(), 1);
    eventually(|| (server.admin.get("/admin/cost").ok()["used_nano_usd"].as_u64() > Some(0)).then_some(()));
}

#[test]
fn a_fallback_answers_under_its_own_name_and_the_request_is_counted_once() {
    let upstream = FakeUpstream::start(Behaviour::Refuses(503));
    let server =
        serve(&[&upstream], "", &format!("{BY_TOKEN}\nfallback = 'm'\n[workloads.default]\nbudget = {{ usd = 100 }}"));
    assert!(ask(&server, json!({ "stream": true })).chunks().iter().all(|chunk| chunk["model"] == "m"));
    assert_eq!([&server.log(1)[0]["passed_over"], &server.log(1)[0]["passed_over_for"]], ["hosted", "upstream_failed"]);
    assert_eq!(server.sql("SELECT model || ' ' || outcome FROM requests"), ["m ok"]);
    assert_eq!(server.admin.get("/admin/workloads").ok()["workloads"][0]["budget"]["reserved_usd"], 0.0);

    let upstream = FakeUpstream::start(Behaviour::Answers);
    let server = Server::babbling(&format!(
        "batch_sequences = 1\nqueue_timeout = '1s'\nfallback = 'hosted'\n[models.hosted]\nupstream = '{}'",
        upstream.url
    ));
    server.model().allow_until(1);
    let _running = server.client.begin(CHAT, &chat(json!({ "stream": true })));
    std::thread::scope(|scope| {
        let queued = scope.spawn(|| server.chat(json!({ "stream": true, "max_tokens": 5 })));
        server.await_cancel();
        server.model().allow_until(2);
        assert_eq!(queued.join().unwrap().chunks()[0]["model"], "hosted");
    });
    server.model().allow_all();
}

#[test]
fn a_hang_up_is_passed_on_and_an_hourly_servers_time_is_shared() {
    let upstream = FakeUpstream::start(Behaviour::Stalls(1));
    let server = serve(&[&upstream], ", max_requests = 4", "hourly_usd = 3600\nmax_queue = 0");
    let streams = [(); 4].map(|()| server.client.begin(CHAT, &hosted(json!({ "stream": true }))));
    ask(&server, json!({})).error(429, "queue_full");
    drop(streams);
    eventually(|| {
        (upstream.hang_ups() == 4 && server.sql("SELECT id FROM requests WHERE outcome = 'cancelled'").len() == 4)
            .then_some(())
    });

    let bill = server.admin.get("/admin/cost").ok();
    let own = bill["pools"].as_array().unwrap().iter().find(|pool| pool["pool"] == "upstream:hosted").unwrap();
    assert!(
        own["used_nano_usd"].as_u64() > Some(0)
            && own["idle_nano_usd"].as_u64() > Some(0)
            && bill["carried_in_nano_usd"] == 0,
        "{bill}"
    );
}

#[test]
fn a_split_deals_requests_by_weight() {
    let upstream = FakeUpstream::start(Behaviour::Answers);
    let server = serve(
        &[&upstream],
        "",
        "[models.off]\nupstream = 'http://127.0.0.1:1'\n[models.both]\nsplit = { m = 3, off = 0, hosted = 1 }",
    );
    let answered: Vec<Value> =
        (0..200).map(|_| ask(&server, json!({ "model": "both" })).ok()["model"].take()).collect();
    let count = |name: &str| answered.iter().filter(|model| *model == name).count();
    assert!((20..=85).contains(&count("hosted")) && count("hosted") + count("m") == 200);
    server.client.get("/ready?model=both").ok();
    assert_eq!(server.client.get("/v1/models/both").ok()["max_model_len"], 512);
}
