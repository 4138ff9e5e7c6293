//! What coding agents send, in Responses and in Messages. `tests/e2e/test_agents.py` runs the agents themselves.

use aloft_testkit::tiny::merged;
use aloft_testkit::upstream::{Behaviour, FakeUpstream, completion};
use serde_json::{Value, json};

use crate::harness::{CHAT, Server};
use crate::upstreams::{MESSAGES, RESPONSES, ask_at, serve};

const LEFT_OUT: &str = "[An image was left out here, because this model cannot read it.]";

fn post(server: &Server, path: &str, changes: &Value) -> aloft_testkit::http::Reply {
    let turns = json!([{ "role": "user", "content": "hi" }]);
    server
        .client
        .post(path, &merged(json!({ "model": "m", "max_tokens": 9, "messages": turns, "input": turns }), changes))
}

fn last_body(upstream: &FakeUpstream) -> Value {
    upstream.requests().pop().unwrap().1
}

fn calling(name: &str, arguments: &Value) -> Server {
    Server::saying(&format!("<tool_call>\n{}\n</tool_call>", json!({ "name": name, "arguments": arguments })), "")
}

fn deltas(events: &[Value], kind: &str) -> Vec<String> {
    let own = events.iter().filter(|event| event["type"] == format!("response.{kind}.delta"));
    own.map(|event| event["delta"].as_str().unwrap().into()).collect()
}

fn image() -> Value {
    json!({ "type": "image", "source": { "type": "base64", "media_type": "image/png", "data": "AAAA" } })
}

fn returned(content: &Value) -> Value {
    json!({ "messages": [{ "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "a", "content": content }] }] })
}

#[test]
fn claude_codes_attribution_reaches_no_model() {
    let line = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;";
    let (server, upstream) = (Server::saying("yes", ""), FakeUpstream::start(Behaviour::Answers));
    let hosted = serve(&[&upstream], "", "");
    let blocks = [line, "Be kind."].map(|text| json!({ "type": "text", "text": text }));
    for system in [json!(blocks), json!(format!("{line}\nBe kind."))] {
        post(&server, MESSAGES, &json!({ "system": system })).ok();
        assert_eq!(server.prompt(), "|system:Be kind.||user:hi||");
        ask_at(&hosted, MESSAGES, json!({ "system": system })).ok();
        assert_eq!(last_body(&upstream)["messages"][0]["content"], "Be kind.");
    }
    post(&server, MESSAGES, &json!({ "system": line })).ok();
    assert_eq!(server.prompt(), "|user:hi||");
}

#[test]
fn roles_alternate_and_a_later_system_message_stays_in_its_place() {
    let server = Server::saying("yes", "");
    let turns = [("system", "a"), ("user", "b"), ("user", "c"), ("assistant", "d"), ("system", "e"), ("user", "f")]
        .map(|(role, text)| json!({ "role": role, "content": text }));
    for path in [MESSAGES, RESPONSES] {
        post(&server, path, &json!({ "messages": turns, "input": turns })).ok();
        assert_eq!(server.prompt(), "|system:a||user:b\n\nc||assistant:d||user:<system>\ne\n</system>\n\nf||");
    }
}

#[test]
fn a_text_model_is_told_what_it_could_not_read_in_a_tools_result() {
    let server = Server::saying("yes", "");
    let text = json!({ "type": "text", "text": "Seen:" });
    let output = json!({ "type": "function_call_output", "call_id": "a", "output": [text, { "type": "input_image" }] });
    let tool = json!({ "role": "tool", "tool_call_id": "a", "content": [text, { "type": "image_url" }] });
    for (path, request) in [
        (MESSAGES, returned(&json!([text, image()]))),
        (RESPONSES, json!({ "input": [output] })),
        (CHAT, json!({ "messages": [tool] })),
    ] {
        post(&server, path, &request).ok();
        assert_eq!(server.prompt(), format!("|tool:Seen:\n{LEFT_OUT}||"));
    }
    let others = json!([
        { "type": "document", "source": { "type": "base64", "media_type": "application/pdf", "data": "AAAA" } },
        { "type": "document", "source": { "type": "text", "media_type": "text/plain", "data": "Plain." } },
        { "type": "search_result", "title": "Tides", "source": "wiki", "content": [text] },
        { "type": "tool_reference", "tool_name": "f" },
    ]);
    post(&server, MESSAGES, &returned(&others)).ok();
    let file = LEFT_OUT.replace("An image", "A file");
    assert_eq!(server.prompt(), format!("|tool:{file}\nPlain.\nTides (wiki)\nSeen:\nYou can now call: f||"));
}

#[test]
fn an_upstream_that_cannot_see_gets_a_note_for_a_tools_image_and_refuses_a_users() {
    for (status, words) in
        [(400, "qwen is not a multimodal model"), (500, "image input is not supported - hint: mmproj")]
    {
        let upstream = FakeUpstream::scripted(move |exchange| match exchange.body.to_string().contains("image_url") {
            true => exchange.refuse(status, words),
            false => exchange.hello(),
        });
        let server = serve(&[&upstream], "", "");
        let mut request = returned(&json!([image()]));
        ask_at(&server, MESSAGES, request.clone()).ok();
        assert_eq!(last_body(&upstream)["messages"][1]["content"], format!("The result of the call a:\n{LEFT_OUT}"));
        request["messages"][0]["content"].as_array_mut().unwrap().push(image());
        assert_eq!(ask_at(&server, MESSAGES, request).status, 400);
    }
}

#[test]
fn hosted_tools_and_their_earlier_calls_are_left_out_unless_one_is_demanded() {
    let server = Server::saying("yes", "");
    let question = json!({ "role": "user", "content": "hi" });
    let tools = ["web_search", "file_search", "mcp", "tool_search"].map(|kind| json!({ "type": kind }));
    let response =
        post(&server, RESPONSES, &json!({ "tools": tools, "input": [{ "type": "web_search_call" }, question] }));
    assert_eq!((&response.ok()["tools"], &*server.prompt()), (&json!([]), "|user:hi||"));

    let searched =
        json!([{ "type": "server_tool_use" }, { "type": "web_search_tool_result" }, { "type": "text", "text": "a" }]);
    let request = json!({
        "tools": [{ "type": "web_search_20250305", "name": "web_search" }],
        "messages": [question, { "role": "assistant", "content": searched }, question],
    });
    post(&server, MESSAGES, &request).ok();
    assert_eq!(server.prompt(), "|user:hi||assistant:a||user:hi||");
    let demand = merged(request, &json!({ "tool_choice": { "type": "tool", "name": "web_search" } }));
    assert!(post(&server, MESSAGES, &demand).body.contains("`tool_choice` is not supported: it demands a hosted tool"));
}

#[test]
fn a_custom_tool_in_a_namespace_streams_its_text_and_takes_it_back() {
    let input = "*** Begin \"Patch\"\n+é";
    let server = calling("files__patch", &json!({ "input": input }));
    let patch = json!({ "type": "custom", "name": "patch", "format": { "type": "grammar", "syntax": "lark", "definition": "start: LINE+" } });
    let tools = json!([{ "type": "namespace", "name": "files", "description": "On disk.", "tools": [patch] }]);
    let events = post(&server, RESPONSES, &json!({ "tools": tools, "stream": true })).events();
    assert!(["start: LINE+", "On disk."].iter().all(|text| server.prompt().contains(text)));
    let pieces = deltas(&events, "custom_tool_call_input");
    assert!(pieces.len() > 1 && pieces.concat() == input, "{pieces:?}");
    let response = &events.last().unwrap()["response"];
    let call = &response["output"][0];
    assert_eq!(
        ["type", "namespace", "name", "input"].map(|key| &call[key]),
        ["custom_tool_call", "files", "patch", input]
    );
    assert_eq!(response["tools"], tools);

    let output = json!({ "type": "custom_tool_call_output", "call_id": call["call_id"], "output": "done" });
    post(&server, RESPONSES, &json!({ "previous_response_id": response["id"], "input": [output] })).ok();
    assert!(server.prompt().contains(r#"|assistant:{"input": "*** Begin \"Patch\"\n+"#), "{}", server.prompt());
    assert!(server.prompt().ends_with("|tool:done||"));
}

#[test]
fn an_upstream_is_offered_only_functions_and_its_calls_get_their_own_types_back() {
    let upstream = FakeUpstream::scripted(|exchange| {
        let call = |name, arguments| json!({ "id": name, "function": { "name": name, "arguments": arguments } });
        let calls = [call("mcp__docs__find", "{}"), call("patch", r#"{"input": "a\nb"}"#)];
        exchange.json(200, &completion(json!({ "tool_calls": calls }), "tool_calls"));
    });
    let request = json!({
        "tools": [
            { "type": "namespace", "name": "mcp__docs__", "tools": [{ "type": "function", "name": "find" }] },
            { "type": "custom", "name": "patch" },
            { "type": "web_search" },
        ],
        "tool_choice": { "type": "function", "name": "find" },
    });
    let output = ask_at(&serve(&[&upstream], "", ""), RESPONSES, request).ok()["output"].take();
    let sent = last_body(&upstream);
    let names: Vec<_> = sent["tools"].as_array().unwrap().iter().map(|tool| &tool["function"]["name"]).collect();
    assert_eq!(names, ["mcp__docs__find", "patch"]);
    assert_eq!(sent["tool_choice"]["function"]["name"], "mcp__docs__find");
    assert_eq!([&output[0]["namespace"], &output[0]["name"], &output[1]["input"]], ["mcp__docs__", "find", "a\nb"]);
}

#[test]
fn tools_that_a_client_finds_or_adds_later_are_offered() {
    let server = calling("tool_search", &json!({ "query": "tides" }));
    let tools = json!([{ "type": "tool_search", "execution": "client", "parameters": { "type": "object" } }]);
    let call = post(&server, RESPONSES, &json!({ "tools": tools })).ok()["output"][0].take();
    assert_eq!(
        [&call["type"], &call["execution"], &call["arguments"]["query"]],
        ["tool_search_call", "client", "tides"]
    );
    let [tide, moon] = ["tide", "moon"].map(|name| json!({ "type": "function", "name": name }));
    let input = json!([
        { "type": "additional_tools", "role": "developer", "tools": [moon, tide] },
        call,
        { "type": "tool_search_output", "execution": "client", "call_id": call["call_id"], "tools": [tide] },
    ]);
    post(&server, RESPONSES, &json!({ "tools": tools, "input": input })).ok();
    let prompt = server.prompt();
    assert_eq!([r#""name":"tide""#, r#""name":"moon""#].map(|name| prompt.matches(name).count()), [1, 1]);
    assert!(prompt.ends_with(r#"{"query": "tides"}||tool:You can now call: tide||"#), "{prompt}");
}

#[test]
fn reasoning_is_its_own_summary_when_one_is_asked_for_and_is_read_back_from_there() {
    let server = Server::saying("<think>Hm.</think>Yes.", "");
    assert_eq!(post(&server, RESPONSES, &json!({})).ok()["output"][0]["summary"], json!([]));
    let events = post(&server, RESPONSES, &json!({ "reasoning": { "summary": "auto" }, "stream": true })).events();
    assert_eq!(["reasoning_summary_text", "reasoning_text"].map(|kind| deltas(&events, kind).concat()), ["Hm."; 2]);
    let summary = &events.last().unwrap()["response"]["output"][0]["summary"];
    assert_eq!(*summary, json!([{ "type": "summary_text", "text": "Hm." }]));

    let upstream = FakeUpstream::start(Behaviour::Answers);
    let input = json!([{ "type": "reasoning", "summary": summary }, { "role": "assistant", "content": "Yes." }]);
    ask_at(&serve(&[&upstream], "", ""), RESPONSES, json!({ "input": input })).ok();
    assert_eq!(last_body(&upstream)["messages"][0]["reasoning_content"], "Hm.");
}

#[test]
fn messages_effort_reaches_an_upstream_that_takes_it_and_fails_on_no_model() {
    let effort = |level, thinking| json!({ "output_config": { "effort": level }, "thinking": { "type": thinking } });
    post(&Server::babbling(""), MESSAGES, &effort("high", "adaptive")).ok();
    let upstream = FakeUpstream::scripted(|exchange| match exchange.body["reasoning_effort"] == "max" {
        true => exchange.refuse(400, "Unsupported value: 'reasoning_effort' does not support 'max'"),
        false => exchange.hello(),
    });
    let server = serve(&[&upstream], "", "");
    for (level, thinking, sent) in
        [("low", "adaptive", json!("low")), ("low", "disabled", json!("none")), ("max", "adaptive", json!(null))]
    {
        ask_at(&server, MESSAGES, effort(level, thinking)).ok();
        assert_eq!(last_body(&upstream)["reasoning_effort"], sent);
    }
    assert_eq!(ask_at(&server, RESPONSES, json!({ "reasoning": { "effort": "max" } })).status, 400);
}

#[test]
fn a_prompt_that_does_not_fit_is_refused_in_the_words_that_clients_look_for() {
    const WORDS: &str = "prompt is too long, and exceeds the context window: ";
    let upstream = FakeUpstream::scripted(|exchange| exchange.refuse(400, "The input token count is too high."));
    let (server, hosted) = (Server::babbling(""), serve(&[&upstream], "", ""));
    for path in [CHAT, RESPONSES, MESSAGES] {
        for (bytes, counts) in [(600, "608 tokens > 511 maximum"), (60_000, " tokens > 512 maximum")] {
            let turns = json!([{ "role": "user", "content": "a".repeat(bytes) }]);
            let body = post(&server, path, &json!({ "messages": turns, "input": turns, "max_tokens": 1 })).body;
            let words = [WORDS, counts, "this model's maximum context length is 512 tokens"];
            assert!(words.iter().all(|words| body.contains(words)), "{body}");
        }
        assert!(ask_at(&hosted, path, json!({})).body.contains(&format!("{WORDS}The input token count")));
    }
}
