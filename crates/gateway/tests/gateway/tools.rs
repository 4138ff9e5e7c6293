//! Tool calls, reasoning and structured output on chat completions.

use aloft_testkit::tiny::merged;
use serde_json::{Value, json};

use crate::harness::{CHAT, ROOMY, Server, call, chat, flag_schema};

fn with_tools(changes: Value) -> Value {
    let tool = |name| json!({ "type": "function", "function": { "name": name, "parameters": flag_schema() } });
    merged(json!({ "tools": [tool("f"), tool("g")] }), &changes)
}

fn with_schema(schema: Value, changes: Value) -> Value {
    merged(
        json!({ "response_format": { "type": "json_schema", "json_schema": { "name": "a", "schema": schema } } }),
        &changes,
    )
}

fn choice(server: &Server, changes: Value) -> Value {
    server.chat(changes).ok()["choices"][0].take()
}

fn is_flag(text: &Value) -> bool {
    serde_json::from_str::<Value>(text.as_str().unwrap()).unwrap()["on"].is_boolean()
}

#[test]
fn two_calls_stream_with_their_own_indexes_and_are_accepted_when_sent_back() {
    let server = Server::saying(&format!("<think>Both.</think>{}\n{}", call(r#"{"on": true}"#), call("{}")), "");
    let chunks = server.chat(with_tools(json!({ "stream": true }))).chunks();
    let deltas: Vec<&Value> =
        chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["tool_calls"].get(0)).collect();
    for (index, arguments) in [r#"{"on": true}"#, "{}"].into_iter().enumerate() {
        let own: Vec<_> = deltas.iter().filter(|delta| delta["index"] == index).collect();
        assert!(own[0]["id"].is_string() && own[0]["type"] == "function" && own[0]["function"]["name"] == "f");
        assert!(own.len() > 2 && own[1..].iter().all(|delta| delta.get("id").is_none()));
        assert_eq!(
            own.iter().map(|delta| delta["function"]["arguments"].as_str().unwrap()).collect::<String>(),
            arguments
        );
    }
    assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], "tool_calls");

    let cached = server.chat(with_tools(json!({})));
    let (message, usage) = (cached.ok()["choices"][0]["message"].take(), cached.ok()["usage"].take());
    assert_eq!(
        (cached.header("x-aloft-cache"), &message["content"], &message["reasoning_content"]),
        ("hit", &json!(null), &json!("Both."))
    );
    assert_eq!(usage["completion_tokens_details"]["reasoning_tokens"], ">Both.</think>".len());
    let ids = [&message["tool_calls"][0]["id"], &message["tool_calls"][1]["id"], &deltas[0]["id"]];
    assert!(ids[0] != ids[1] && ids[0] != ids[2]);

    let result = json!({ "role": "tool", "tool_call_id": ids[0], "content": "lit" });
    server.chat(with_tools(json!({ "messages": [{ "role": "user", "content": "hi" }, message, result] }))).ok();
    assert!(server.prompt().ends_with("|assistant:{\"on\": true}{}||tool:lit||"), "{}", server.prompt());
}

#[test]
fn a_call_that_is_cut_ends_in_length_and_one_call_may_be_all_that_is_wanted() {
    let server = Server::saying(&format!("{}{}", call(r#"{"on": true}"#), call("{}")), "");
    let cut = choice(&server, with_tools(json!({ "max_tokens": 44 })));
    assert_eq!(
        (&cut["finish_reason"], &cut["message"]["tool_calls"][0]["function"]["arguments"]),
        (&json!("length"), &json!(r#"{"on""#))
    );
    let single = choice(&server, with_tools(json!({ "parallel_tool_calls": false })));
    assert_eq!(
        (&single["finish_reason"], single["message"]["tool_calls"].as_array().unwrap().len()),
        (&json!("tool_calls"), 1)
    );
    let none = choice(&server, with_tools(json!({ "tool_choice": "none" })));
    assert!(
        none["finish_reason"] == "stop"
            && none["message"].get("tool_calls").is_none()
            && !server.prompt().contains("functions")
    );
}

#[test]
fn a_stop_string_applies_to_the_text_and_not_to_reasoning_or_calls() {
    let server = Server::saying(&format!("<think>a\nb</think>{} c\nd", call("{\n}")), "");
    let message = choice(&server, with_tools(json!({ "stop": "\n" })))["message"].take();
    let arguments = &message["tool_calls"][0]["function"]["arguments"];
    assert_eq!([&message["reasoning_content"], arguments, &message["content"]], ["a\nb", "{\n}", "c"]);
}

#[test]
fn a_model_that_only_babbles_is_held_to_the_call_that_is_demanded() {
    for format in ["hermes", "llama3", "mistral", "qwen-xml", "deepseek-v3.2", "gemma4", "pythonic"] {
        let server = Server::babbling(&format!("{ROOMY}tool_format = '{format}'"));
        let named = json!({ "type": "function", "function": { "name": "g" } });
        let among = json!({ "type": "allowed_tools", "allowed_tools": { "mode": "required", "tools": [named] } });
        for (tool_choice, names) in [(json!("required"), "fg"), (named, "g"), (among, "g")] {
            let answer =
                choice(&server, with_tools(json!({ "tool_choice": tool_choice, "temperature": 1, "seed": 1 })));
            assert_eq!(
                (&answer["finish_reason"], &answer["message"]["content"]),
                (&json!("tool_calls"), &json!(null)),
                "{format}"
            );
            for call in answer["message"]["tool_calls"].as_array().unwrap() {
                assert!(
                    names.contains(call["function"]["name"].as_str().unwrap())
                        && is_flag(&call["function"]["arguments"])
                );
            }
        }
    }
}

#[test]
fn a_schema_holds_in_a_mixed_batch_and_changes_no_other_answer() {
    let server = Server::babbling(&format!("{ROOMY}[cache]\nsize = 0"));
    let request = |number: u64| {
        let sampled = json!({ "temperature": 1, "seed": number, "max_tokens": 200, "logprobs": true });
        match number % 3 {
            0 => with_schema(flag_schema(), sampled),
            1 => with_schema(json!({ "type": "string", "pattern": "^[a-f]{40}$" }), sampled),
            _ => sampled,
        }
    };
    let alone: Vec<Value> = (0..9).map(|number| choice(&server, request(number))).collect();
    assert!(is_flag(&alone[0]["message"]["content"]) && alone[1]["message"]["content"].as_str().unwrap().len() == 42);

    let steps = server.model().steps().len();
    server.model().allow_until(steps);
    std::thread::scope(|scope| {
        let (server, request) = (&server, &request);
        let crowd: Vec<_> = (0..9).map(|number| scope.spawn(move || choice(server, request(number)))).collect();
        server.await_generations(18);
        server.model().allow_all();
        assert_eq!(crowd.into_iter().map(|client| client.join().unwrap()).collect::<Vec<_>>(), alone);
    });
    assert!(server.model().steps()[steps..].iter().any(|step| step.len() > 3));
}

#[test]
fn reasoning_may_come_before_a_schema_and_json_may_stand_beside_tools() {
    let server = Server::saying(r#"<think>Hm, {"no"}.</think> {"on": false}"#, "");
    for request in [with_schema(flag_schema(), json!({})), with_schema(flag_schema(), with_tools(json!({})))] {
        let message = choice(&server, request)["message"].take();
        assert_eq!(
            (&message["reasoning_content"], &message["content"]),
            (&json!(r#"Hm, {"no"}."#), &json!(r#"{"on": false}"#))
        );
        assert!(server.prompt().contains(&format!(" answer is JSON that follows this schema: {}", flag_schema())));
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_before_a_stream_begins() {
    let server = Server::babbling(ROOMY);
    let mut strict = with_schema(json!({ "type": "array", "uniqueItems": true }), json!({}));
    strict["response_format"]["json_schema"]["strict"] = true.into();
    for (request, param, cause) in [
        (strict, "response_format", "uniqueItems"),
        (with_schema(flag_schema(), json!({ "ignore_eos": true })), "ignore_eos", "past its end"),
        (json!({ "reasoning_effort": "high" }), "reasoning_effort", "does not reason"),
    ] {
        let error = server.chat(merged(request, &json!({ "stream": true }))).error(400, "unsupported_parameter");
        assert!(error["param"] == param && error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    assert_eq!(server.generations(), 0);
    let text = server.complete(with_schema(json!({ "enum": ["yes", "no"] }), json!({}))).texts().remove(0);
    assert!([r#""yes""#, r#""no""#].contains(&&*text));
}

#[test]
fn a_header_says_what_was_not_enforced_in_every_format_and_on_a_cache_hit() {
    let server = Server::babbling(ROOMY);
    let set = json!({ "type": "object", "properties": { "a": { "type": "array", "uniqueItems": true } } });
    let format = json!({ "format": { "type": "json_schema", "name": "a", "schema": set } });
    let function = json!({ "type": "function", "name": "f", "parameters": set });
    let (in_answer, in_tool) = ("response_format#/properties/a/uniqueItems", "tools/f#/properties/a/uniqueItems");
    for (path, changes, expected) in [
        (CHAT, with_schema(flag_schema(), json!({})), None),
        (CHAT, with_schema(set.clone(), json!({})), Some(in_answer)),
        (CHAT, json!({ "tools": [{ "function": function }], "tool_choice": "required" }), Some(in_tool)),
        (CHAT, json!({ "tools": [{ "function": function }] }), Some("tools")),
        ("/v1/responses", json!({ "text": format }), Some(in_answer)),
        ("/v1/responses", json!({ "tools": [function], "tool_choice": "required" }), Some(in_tool)),
        ("/v1/messages", json!({ "output_config": format }), Some(in_answer)),
        (
            "/v1/messages",
            json!({ "tools": [{ "name": "f", "input_schema": set }], "tool_choice": { "type": "any" } }),
            Some(in_tool),
        ),
    ] {
        let request = merged(chat(json!({ "input": "hi", "max_tokens": 4, "max_output_tokens": 4 })), &changes);
        let replies = [false, true]
            .map(|stream| server.client.post(path, &merged(request.clone(), &json!({ "stream": stream }))));
        assert_eq!(replies[1].header("x-aloft-cache"), "hit");
        for reply in replies {
            let header = reply.headers.get("x-aloft-unenforced").map(|value| value.to_str().unwrap());
            assert_eq!((reply.status, header), (200, expected), "{changes}");
        }
    }
}

#[test]
fn harmony_is_parsed_with_or_without_tools() {
    let thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>";
    let answering = Server::saying(&format!("{thought}final<|message|>Hi"), "tool_format = 'harmony'");
    let message = choice(&answering, json!({}))["message"].take();
    assert_eq!([&message["reasoning_content"], &message["content"]], ["Hm", "Hi"]);
    let script = format!(r#"{thought}commentary to=functions.f <|constrain|>json<|message|>{{"on": true}}"#);
    let answer =
        choice(&Server::saying(&script, "tool_format = 'harmony'"), with_tools(json!({ "tool_choice": "required" })));
    assert!(
        answer["finish_reason"] == "tool_calls"
            && is_flag(&answer["message"]["tool_calls"][0]["function"]["arguments"])
    );
}

#[test]
fn an_operators_chat_template_writes_the_prompt() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("chat.jinja");
    std::fs::write(&path, "Q: {{ messages[0].content }}").unwrap();
    let server = Server::babbling(&format!("chat_template = {path:?}"));
    server.chat(json!({ "max_tokens": 1 })).ok();
    assert_eq!(server.prompt(), "Q: hi");
}
