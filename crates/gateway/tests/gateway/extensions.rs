//! The fields that vLLM, SGLang, llama-server and LiteLLM add to OpenAI's.

use aloft_testkit::upstream::{Behaviour, FakeUpstream};
use serde_json::json;

use crate::harness::Server;
use crate::upstreams::{MESSAGES, RESPONSES, ask, ask_at, serve};

#[test]
fn a_pattern_holds_on_every_route() {
    let server = Server::babbling("");
    let choice = json!({ "model": "m", "max_tokens": 9, "structured_outputs": { "choice": ["yes"] } });
    assert_eq!([server.chat(choice.clone()).texts(), server.complete(choice.clone()).texts()], [["yes"], ["yes"]]);
    assert_eq!(ask_at(&server, MESSAGES, choice.clone()).ok()["content"][0]["text"], "yes");
    assert_eq!(ask_at(&server, RESPONSES, choice).ok()["output"][0]["content"][0]["text"], "yes");
}

#[test]
fn the_last_message_is_continued_where_it_ends() {
    let server = Server::babbling("");
    let last = json!({ "role": "assistant", "content": "It is", "prefix": true });
    server.chat(json!({ "messages": [{ "role": "user", "content": "hi" }, last], "max_tokens": 1 })).ok();
    assert_eq!(server.prompt(), "|user:hi||It is");
}

#[test]
fn a_refusal_that_needs_the_model_names_the_field_as_it_was_sent() {
    let server = Server::babbling("");
    for (reply, code, param) in [
        (server.chat(json!({ "guided_regex": "(" })), "unsupported_parameter", "guided_regex"),
        (server.chat(json!({ "thinking": { "type": "enabled" } })), "unsupported_parameter", "thinking"),
        (server.chat(json!({ "stop_token_ids": [262] })), "invalid_value", "stop_token_ids"),
        (server.chat(json!({ "min_tokens": 3, "max_tokens": 2 })), "invalid_value", "min_tokens"),
        (server.complete(json!({ "suffix": "a" })), "unsupported_parameter", "suffix"),
    ] {
        assert_eq!(reply.error(400, code)["param"], param);
    }
}

#[test]
fn an_upstream_gets_them_as_they_are_unless_its_kind_would_ignore_them() {
    let upstream = FakeUpstream::start(Behaviour::Answers);
    let last_body = || upstream.requests().pop().unwrap().1;
    let fields = json!({ "guided_regex": "a", "mirostat": 2 });
    let generic = serve(&[&upstream], "", "");
    for path in ["/v1/chat/completions", MESSAGES, RESPONSES] {
        ask_at(&generic, path, fields.clone()).ok();
        assert_eq!([&last_body()["guided_regex"], &last_body()["mirostat"]], [&json!("a"), &json!(2)]);
    }

    let vllm = serve(&[&upstream], ", kind = 'vllm'", "");
    assert_eq!(ask(&vllm, fields).error(400, "unsupported_parameter")["param"], "mirostat");
    ask(&vllm, json!({ "guided_regex": "a", "novel": 1 })).ok();
    assert_eq!([&last_body()["structured_outputs"]["regex"], &last_body()["novel"]], [&json!("a"), &json!(1)]);
}
