//! Anthropic's format.

use aloft_testkit::http::Reply;
use aloft_testkit::scripted::Fault;
use aloft_testkit::tiny::merged;
use aloft_testkit::upstream::{Behaviour, FakeUpstream};
use serde_json::{Value, json};

use crate::harness::{CONTEXT, Server, call, flag_schema};

fn body(changes: Value) -> Value {
    merged(json!({ "model": "m", "max_tokens": 500, "messages": [{ "role": "user", "content": "hi" }] }), &changes)
}

fn ask(server: &Server, changes: Value) -> Reply {
    server.client.post("/v1/messages", &body(changes))
}

#[test]
fn reasoning_text_and_a_call_are_three_blocks_each_opened_and_closed() {
    let server = Server::saying(&format!("<think>Hm.</think>On it.\n{}", call(r#"{"on": true}"#)), "");
    let request = json!({ "tools": [{ "name": "f", "input_schema": flag_schema() }], "thinking": { "type": "enabled", "budget_tokens": 1024 } });
    let whole = ask(&server, request.clone()).ok();
    let content = &whole["content"];
    assert_eq!(
        [&content[0]["thinking"], &content[1]["text"], &content[2]["input"]],
        [&json!("Hm."), &json!("On it."), &json!({ "on": true })]
    );
    assert_eq!((&whole["stop_reason"], &whole["usage"]["cache_read_input_tokens"]), (&json!("tool_use"), &json!(0)));

    let events = ask(&server, merged(request.clone(), &json!({ "stream": true }))).events();
    let mut steps: Vec<String> =
        events.iter().map(|event| format!("{} {}", event["type"].as_str().unwrap(), event["index"])).collect();
    steps.dedup();
    let blocks =
        (0..3).flat_map(|index| ["start", "delta", "stop"].map(|step| format!("content_block_{step} {index}")));
    assert_eq!(steps[1..10], blocks.collect::<Vec<_>>());
    assert_eq!([&steps[..1], &steps[10..]].concat(), ["message_start null", "message_delta null", "message_stop null"]);
    assert_eq!(
        events.iter().filter_map(|event| event["delta"]["partial_json"].as_str()).collect::<String>(),
        r#"{"on": true}"#
    );
    let count = |key: &str| events[events.len() - 2]["usage"][key].as_u64().unwrap();
    assert!(
        count("cache_read_input_tokens") > 0
            && count("input_tokens") + count("cache_read_input_tokens") == whole["usage"]["input_tokens"]
    );
    assert_eq!(
        server.client.post("/v1/messages/count_tokens", &body(request)).ok()["input_tokens"],
        whole["usage"]["input_tokens"]
    );

    let result = json!({ "type": "tool_result", "tool_use_id": content[2]["id"], "content": [{ "type": "text", "text": "no" }], "is_error": true });
    let turns = json!([{ "role": "user", "content": "hi" }, { "role": "assistant", "content": content }, { "role": "user", "content": [result, { "type": "text", "text": "so?" }] }]);
    ask(&server, json!({ "messages": turns, "system": [{ "type": "text", "text": "Be kind." }] })).ok();
    assert_eq!(
        server.prompt(),
        r#"|system:Be kind.||user:hi||assistant:On it.{"on": true}||tool:Error: no||user:so?||"#
    );
}

#[test]
fn each_way_of_ending_has_its_own_reason_and_a_last_turn_is_carried_on() {
    let ending = |reply: Reply| {
        (reply.ok()["stop_reason"].take(), reply.ok()["stop_sequence"].take(), reply.ok()["content"][0]["text"].take())
    };
    let server = Server::saying("one two", "");
    assert_eq!(
        ending(ask(&server, json!({ "stop_sequences": ["x", "tw"] }))),
        (json!("stop_sequence"), json!("tw"), json!("one "))
    );
    assert_eq!(ending(ask(&server, json!({ "max_tokens": 2 }))), (json!("max_tokens"), json!(null), json!("on")));
    let begun = json!([{ "role": "user", "content": "hi" }, { "role": "assistant", "content": "one" }]);
    assert_eq!(ending(ask(&server, json!({ "messages": begun }))), (json!("end_turn"), json!(null), json!(" two")));
    assert_eq!(
        ending(ask(&Server::babbling(""), json!({ "max_tokens": CONTEXT * 9 }))).0,
        "model_context_window_exceeded"
    );
}

#[test]
fn every_error_has_anthropics_shape() {
    let server = Server::babbling("");
    let image = json!([{ "role": "user", "content": [{ "type": "image" }] }]);
    let strict = json!([{ "name": "f", "input_schema": { "not": {} }, "strict": true }]);
    let mut replies = vec![
        (ask(&server, json!({ "max_tokens": null })), "invalid_request_error", json!("max_tokens")),
        (ask(&server, json!({ "messages": image })), "invalid_request_error", json!("messages[0].content[0]")),
        (ask(&server, json!({ "tools": strict })), "invalid_request_error", json!("tools")),
        (ask(&server, json!({ "thinking": { "type": "enabled" } })), "invalid_request_error", json!("thinking")),
        (
            ask(&server, json!({ "tools": [{ "type": "bash_20250124" }] })),
            "invalid_request_error",
            json!("tools[0].type"),
        ),
        (ask(&server, json!({ "model": "nope" })), "not_found_error", json!("model")),
        (server.client.send("POST", "/v1/messages", b"{").finish(), "invalid_request_error", json!(null)),
        (server.client.get("/v1/messages"), "invalid_request_error", json!(null)),
    ];
    server.model().keep_failing(Fault::Error);
    let last = ask(&server, json!({ "stream": true })).events().pop().unwrap();
    assert_eq!((&last["type"], &last["error"]["type"]), (&json!("error"), &json!("api_error")));
    server.client_of("default");
    replies.push((ask(&server, json!({})), "authentication_error", json!(null)));
    for (reply, kind, param) in replies {
        let body: Value = serde_json::from_str(&reply.body).unwrap();
        assert_eq!(
            (&body["type"], &body["error"]["type"], &body["error"]["param"]),
            (&json!("error"), &json!(kind), &param),
            "{body}"
        );
        assert_eq!(body["request_id"], reply.header("request-id"));
    }
}

#[test]
fn an_upstream_is_asked_for_a_chat_completion() {
    let upstream = FakeUpstream::start(Behaviour::Answers);
    let server =
        Server::babbling(&format!("[models.hosted]\nupstream = {{ url = '{}', model = 'theirs' }}", upstream.url));
    let request = json!({ "model": "hosted", "system": "Be kind.", "top_k": 5, "metadata": { "user_id": "u" } });
    let whole = ask(&server, request.clone()).ok();
    assert_eq!((&whole["content"][0]["text"], &whole["usage"]["output_tokens"]), (&json!("Hello"), &json!(500)));
    let messages = json!([{ "role": "system", "content": "Be kind." }, { "role": "user", "content": "hi" }]);
    let (head, sent) = upstream.requests().remove(0);
    assert!(head.starts_with("POST /v1/chat/completions"));
    assert_eq!(sent, json!({ "model": "theirs", "messages": messages, "max_tokens": 500, "top_k": 5 }));

    upstream.behave(Behaviour::Closes(1));
    let events = ask(&server, merged(request, &json!({ "stream": true }))).events();
    assert_eq!(
        events.iter().map(|event| &event["type"]).collect::<Vec<_>>(),
        ["message_start", "content_block_start", "content_block_delta", "error"]
    );
}
