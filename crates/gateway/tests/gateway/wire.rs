use aloft_testkit::scripted::{Fault, Scripted};
use aloft_testkit::tiny;
use serde_json::{Value, json};

use crate::harness::{CHAT, COMPLETIONS, CONTEXT, Server, chat, completion};

fn saying(text: &str) -> Server {
    Server::start(Scripted::saying(&tiny::bytes(text)), "")
}

#[test]
fn a_reply_carries_its_usage_cost_and_headers_and_is_logged_without_its_prompt() {
    let server = saying("yes");
    let reply = server.chat(json!({ "model": "org/alias", "messages": [{ "role": "user", "content": "a secret" }] }));
    let body = reply.ok();
    assert_eq!(
        body["choices"][0]["message"],
        json!({ "role": "assistant", "content": "yes", "refusal": null, "annotations": [] })
    );
    assert_eq!([&body["choices"][0]["finish_reason"], &body["model"]], ["stop", "m"]);
    assert!(body["system_fingerprint"].as_str().unwrap().ends_with("_q8_portable"));
    assert_eq!(
        [&body["usage"]["prompt_tokens"], &body["usage"]["completion_tokens"], &body["usage"]["total_tokens"]],
        [16, 4, 20]
    );

    let [line] = &server.log(1)[..] else { panic!("one line a request") };
    assert_eq!([&line["request_id"], &line["worker"]], [reply.header("x-request-id"), reply.header("x-aloft-worker")]);
    assert_eq!([&line["model"], &line["outcome"], &line["cache"]], ["m", "ok", "miss"]);
    assert_eq!(line["cost_usd"], body["usage"]["cost"]);
    // This pool costs a dollar a second.
    let number = |key: &str| line[key].as_f64().unwrap();
    assert!(number("cost_usd") > 0.0 && (number("cost_usd") * 1e3 - number("used_ms")).abs() < 0.002);
    assert!((number("usd_per_million_tokens") - number("cost_usd") / 20.0 * 1e6).abs() < 1e-6);
    assert!(number("queue_ms") <= number("first_token_ms") && number("first_token_ms") <= number("total_ms"));
    assert!(!line.to_string().contains("secret"));

    let sent_back =
        json!([{ "role": "user", "content": "a" }, body["choices"][0]["message"], { "role": "user", "content": "b" }]);
    server.chat(json!({ "messages": sent_back })).ok();
}

#[test]
fn cost_is_absent_where_there_is_no_price() {
    let server = Server::babbling("# no price");
    for _ in ["generated", "cached"] {
        assert_eq!(server.complete(json!({})).ok()["usage"].get("cost"), None);
    }
}

#[test]
fn a_stream_has_one_id_one_finish_a_choice_and_usage_only_when_asked() {
    let server = Server::babbling("");
    for (path, include_usage) in [(CHAT, false), (CHAT, true), (COMPLETIONS, false), (COMPLETIONS, true)] {
        let options = json!({ "stream": true, "stream_options": { "include_usage": include_usage }, "temperature": 1 });
        let body = tiny::merged(chat(completion(options)), &json!({ "n": 3, "max_tokens": 5 }));
        let mut chunks = server.client.post(path, &body).chunks();
        assert!(chunks.iter().all(|chunk| chunk["id"] == chunks[0]["id"]));
        if include_usage {
            let last = chunks.pop().unwrap();
            assert_eq!((&last["choices"], &last["usage"]["completion_tokens"]), (&json!([]), &json!(15)));
        }
        assert!(chunks.iter().all(|chunk| chunk["usage"].is_null()));
        for index in 0..3 {
            let own: Vec<&Value> =
                chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|choice| choice["index"] == index).collect();
            let (last, earlier) = own.split_last().unwrap();
            assert!(
                last["finish_reason"] == "length" && earlier.iter().all(|choice| choice["finish_reason"].is_null())
            );
            assert_eq!(own[0]["delta"]["role"] == "assistant", path == CHAT);
        }
    }
    assert!(server.log(4).iter().all(|line| line["completion_tokens"] == 15 && line["cost_usd"].as_f64() > Some(0.0)));
}

#[test]
fn a_prompt_past_the_context_is_a_400_with_both_numbers_even_when_streamed() {
    let server = Server::babbling("");
    for (length, max_tokens) in [(600, 1), (500, 13)] {
        let reply = server.complete(json!({ "prompt": "a".repeat(length), "max_tokens": max_tokens, "stream": true }));
        let message = reply.error(400, "context_length_exceeded")["message"].to_string();
        assert!(message.contains("512") && message.contains(&length.to_string()), "{message}");
    }
    server.complete(json!({ "prompt": "a".repeat(500), "max_tokens": 12 })).ok();
}

#[test]
fn chat_runs_to_the_end_of_the_context_and_completions_to_16() {
    let server = Server::babbling("");
    assert_eq!(server.chat(json!({})).ok()["usage"]["total_tokens"], CONTEXT);
    assert_eq!(server.complete(json!({})).ok()["usage"]["completion_tokens"], 16);
}

#[test]
fn a_failure_in_mid_stream_is_an_error_frame_and_is_not_cached() {
    for (fault, code) in [(Fault::Error, "internal_error"), (Fault::Panic, "no_worker")] {
        let server = Server::babbling("queue_timeout = '1s'");
        server.model().allow_until(2);
        let stream = server.client.begin(COMPLETIONS, &completion(json!({ "stream": true })));
        server.model().await_steps_begun(3);
        server.model().keep_failing(fault);
        server.model().allow_all();

        let reply = stream.finish();
        let frames: Vec<Value> = reply.frames().iter().map(|frame| serde_json::from_str(frame).unwrap()).collect();
        assert_eq!((frames.len(), &frames[2]["error"]["code"]), (3, &json!(code)));
        assert!(frames.iter().all(|frame| frame["choices"][0]["finish_reason"].is_null()));
        if code == "no_worker" {
            server.client.get("/ready?model=m").error(503, code);
            server.complete(json!({})).error(503, code);
        } else {
            server.model().recover();
            assert_eq!(server.complete(json!({})).header("x-aloft-cache"), "miss");
        }
    }
}

#[test]
fn malformed_requests_get_openai_errors_that_name_the_cause() {
    let server = Server::babbling("[server]\nmax_body = '64 KiB'");
    let raw = |body: &[u8]| server.client.send("POST", CHAT, body).finish();
    raw(b"{\"model\": ").error(400, "invalid_json");
    raw(b"[]").error(400, "invalid_json");
    raw(b"{\"model\": \"\xff\"}").error(400, "invalid_json");
    let surrogate = br#"{"model": "m", "messages": [{"role": "user", "content": "\ud800"}]}"#;
    assert_eq!(raw(surrogate).error(400, "invalid_json")["param"], "messages[0].content");
    let nested = format!("{{\"messages\": {}{}}}", "[".repeat(10_000), "]".repeat(10_000));
    assert!(raw(nested.as_bytes()).error(400, "invalid_json")["param"].as_str().unwrap().starts_with("messages[0]"));
    raw(&vec![b' '; 20 << 20]).error(413, "request_too_large");

    assert_eq!(server.chat(json!({ "n": 0 })).error(400, "invalid_value")["param"], "n");
    assert_eq!(server.chat(json!({ "model": "other" })).error(404, "model_not_found")["param"], "model");
    assert_eq!(server.chat(json!({ "logit_bias": { "262": 1 } })).error(400, "invalid_value")["param"], "logit_bias");
    let refused = server.chat(json!({ "messages": [{ "role": "user", "content": "raise" }] }));
    assert!(refused.error(400, "invalid_value")["message"].to_string().contains("roles must alternate"));
    for prompt in [json!(""), json!([1, 262]), json!([[1], []])] {
        assert_eq!(server.complete(json!({ "prompt": prompt })).error(400, "invalid_value")["param"], "prompt");
    }
    server.client.get("/v1/nothing").error(404, "unknown_url");
    server.client.get(CHAT).error(405, "method_not_allowed");
    assert_eq!(server.generations(), 0);
}

#[test]
fn logprobs_are_finite_at_a_tiny_temperature_and_alternatives_come_only_when_asked() {
    let server = saying("é");
    let content = |changes| server.chat(changes).ok()["choices"][0]["logprobs"]["content"].take();
    let alone = content(json!({ "logprobs": true, "temperature": 1e-30 }));
    assert_eq!(alone[0], json!({ "token": "bytes:\\xc3", "logprob": 0.0, "bytes": [0xc3], "top_logprobs": [] }));
    let top = content(json!({ "logprobs": true, "top_logprobs": 2 }))[1]["top_logprobs"].take();
    assert_eq!([&top[0]["bytes"], &top[1]["logprob"], &top[2]], [&json!([0xa9]), &json!(-50.0), &Value::Null]);
    assert_eq!(content(json!({})), Value::Null);

    // Evaluation harnesses count on a logprob for every token of a text completion, the end token too.
    let completion = server.complete(json!({ "logprobs": 0 })).ok();
    assert_eq!(
        (&completion["choices"][0]["logprobs"]["tokens"][2], &completion["choices"][0]["text"]),
        (&json!("<|im_end|>"), &json!("é"))
    );
}

#[test]
fn echo_scores_every_prompt_token_cold_or_warm() {
    let server = Server::babbling("[cache]\nsize = 0");
    let text = "abcdefgh".repeat(5);
    let score =
        || server.complete(json!({ "prompt": tiny::bytes(&text), "echo": true, "logprobs": 1, "max_tokens": 0 })).ok();
    let (cold, warm) = (score(), score());
    assert_eq!(cold["choices"], warm["choices"]);
    let (choice, logprobs) =
        (&cold["choices"][0], cold["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap());
    assert_eq!([&choice["text"], &choice["finish_reason"]], [&*text, "length"]);
    assert!(
        logprobs.len() == 40
            && logprobs[0].is_null()
            && logprobs[1..].iter().all(|logprob| logprob.as_f64().unwrap() < 0.0)
    );
    assert_eq!(choice["logprobs"]["top_logprobs"][1]["b"], logprobs[1]);

    let going_on = server.complete(json!({ "prompt": "aé", "echo": true, "logprobs": 0, "max_tokens": 2 }));
    assert_eq!(going_on.ok()["choices"][0]["logprobs"]["text_offset"], json!([0, 1, 1, 2, 3]));
    assert_eq!(
        going_on.texts()[0],
        format!("aé{}", server.complete(json!({ "prompt": "aé", "max_tokens": 2 })).texts()[0])
    );
    assert_eq!(server.complete(json!({ "max_tokens": 0 })).texts(), [""]);
}

#[test]
fn each_prompt_of_a_list_is_answered_as_it_would_be_alone() {
    let server = Server::babbling("");
    let ask = |prompt| server.complete(json!({ "prompt": prompt, "n": 2, "temperature": 1, "seed": 5 }));
    let together = ask(json!(["one", "three"]));
    assert_eq!(together.texts(), [ask(json!("one")).texts(), ask(json!("three")).texts()].concat());
    assert_ne!(together.texts()[0], together.texts()[1]);
    assert_eq!([&together.ok()["usage"]["prompt_tokens"], &together.ok()["usage"]["completion_tokens"]], [8, 64]);
}

#[test]
fn it_is_healthy_at_once_and_ready_when_its_models_are() {
    let server = Server::unloaded("");
    server.client.get("/health").ok();
    server.client.get("/ready").error(503, "unavailable");
    std::thread::scope(|scope| {
        let early = scope.spawn(|| server.complete(json!({})));
        server.load(Scripted::babbling(), 0);
        early.join().unwrap().ok();
    });
    server.client.get("/ready").ok();
    server.client.get("/ready?model=org%2Falias").ok();
    server.client.get("/ready?model=other").error(404, "model_not_found");
    let listed = server.client.get("/v1/models").ok();
    assert_eq!([&listed["data"][0]["id"], &listed["data"][1]["id"]], ["m", "org/alias"]);
    assert_eq!(server.client.get("/v1/models/org/alias").ok(), listed["data"][1]);
}

#[test]
fn other_hosts_and_origins_are_refused_unless_the_operator_opts_out() {
    let (closed, open) = (Server::babbling(""), Server::babbling("[server]\nallow_unauthenticated = true"));
    let status = |server: &Server, path, (name, value)| server.client.with_header(name, value).get(path).status;
    for header in [("host", "localhost.example.com"), ("origin", "https://example.com"), ("origin", "null")] {
        assert_eq!(
            [
                status(&closed, "/v1/models", header),
                status(&closed, "/ready", header),
                status(&open, "/v1/models", header)
            ],
            [403, 200, 200]
        );
    }
    for header in [("host", "LOCALHOST:1"), ("host", "[::1]:80"), ("origin", "http://127.0.0.1:3000")] {
        assert_eq!(status(&closed, "/v1/models", header), 200);
    }
}
