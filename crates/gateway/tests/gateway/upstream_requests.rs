//! What an upstream is sent, and in which order.

use std::sync::mpsc;

use aloft_testkit::eventually;
use aloft_testkit::tiny::merged;
use aloft_testkit::upstream::{Behaviour, FakeUpstream, chunk, completion};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::harness::{CHAT, Server};
use crate::upstreams::{MESSAGES, RESPONSES, ask, ask_at, hosted, serve};

const WORKLOADS: &str = "[workloads.app]\npriority = 'critical'\n[workloads.bulk]\npriority = 'background'";

fn last_body(upstream: &FakeUpstream) -> Value {
    upstream.requests().pop().unwrap().1
}

#[test]
fn headers_and_the_query_reach_the_server_and_their_secrets_reach_nobody_else() {
    let upstream = FakeUpstream::scripted(|exchange| exchange.refuse(500, exchange.head));
    let options = ", headers = { X-Team = 'a b' }, headers_env = { api-key = 'CARGO_PKG_NAME' }, \
        query = { api-version = '2024-10-21' }, query_env = { code = 'CARGO_PKG_DESCRIPTION' }, retries = 0";
    let server = serve(&[&upstream], options, "");
    let reply = ask(&server, json!({}));
    let (head, _) = upstream.requests().remove(0);
    assert!(head.starts_with("POST /v1/chat/completions?api-version=2024-10-21&code=HTTP+routes%2C"), "{head}");
    assert!(head.contains("x-team: a b") && head.contains("api-key: aloft-gateway") && !head.contains("authorization"));
    for shown in [reply.body, server.status().to_string()] {
        assert!(shown.contains("api-key: [secret]") && shown.contains("code=[secret] HTTP"), "{shown}");
    }
}

#[test]
fn a_salt_and_the_workloads_priority_go_only_to_a_kind_that_takes_them() {
    let upstream = FakeUpstream::start(Behaviour::Answers);
    for (kind, priorities) in
        [("vllm", [-1, 1]), ("sglang", [100, -100]), ("llama-server", [-7; 2]), ("generic", [-7; 2])]
    {
        let server = serve(&[&upstream], &format!(", kind = '{kind}'"), WORKLOADS);
        let sent = [("app", None), ("bulk", None), ("app", None), ("app", Some("own"))].map(|(workload, salt)| {
            server.client_of(workload).post(CHAT, &hosted(json!({ "priority": -7, "cache_salt": salt }))).ok();
            last_body(&upstream)
        });
        assert_eq!([&sent[0]["priority"], &sent[1]["priority"]], priorities);
        let [app, bulk, again, own] = sent.map(|mut body| body["cache_salt"].take());
        if priorities[0] == -7 {
            assert!(app.is_null() && own == "own");
        } else {
            assert!(app.is_string() && app == again && app != bulk && own != app && own != "own");
        }
    }
}

#[test]
fn a_server_that_refuses_priorities_is_sent_none() {
    let upstream = FakeUpstream::scripted(|exchange| match exchange.body["priority"].is_null() {
        true => exchange.hello(),
        false => exchange.refuse(400, "Got priority -1 but Priority scheduling is not enabled."),
    });
    let server = serve(&[&upstream], ", kind = 'vllm'", WORKLOADS);
    let app = server.client_of("app");
    assert_eq!([(); 2].map(|()| app.post(CHAT, &hosted(json!({}))).status), [200; 2]);
    assert!(upstream.requests().len() == 3 && last_body(&upstream)["cache_salt"].is_string());
}

#[test]
fn the_cap_goes_in_the_field_that_the_server_reads() {
    for (refused, read, requests) in
        [("max_completion_tokens", "max_tokens", 2), ("max_tokens", "max_completion_tokens", 3)]
    {
        let upstream = FakeUpstream::scripted(move |exchange| match exchange.body[refused].is_null() {
            true => exchange.hello(),
            false => exchange.refuse(400, &format!("Unsupported parameter: '{refused}'. Use '{read}' instead.")),
        });
        let server = serve(&[&upstream], "", "");
        for path in [MESSAGES, RESPONSES] {
            ask_at(&server, path, json!({ "max_output_tokens": 5 })).ok();
            assert_eq!(last_body(&upstream)[read], 5);
        }
        assert_eq!(upstream.requests().len(), requests);
        assert_eq!(ask(&server, json!({ "max_tokens": 5, "max_completion_tokens": 5 })).status, 400);
    }
}

#[test]
fn a_cap_that_the_server_has_no_room_for_is_lowered_and_no_other_is() {
    for (complaint, lowered) in [
        (
            "max_tokens=32000 cannot be greater than max_model_len=8192. Please request fewer output tokens.",
            Some(json!(null)),
        ),
        (
            "maximum context length is 8192 tokens. However, you requested 32031 (31 in the messages, 32000 in the completion)",
            Some(json!(null)),
        ),
        ("max_tokens is too large: 32000. This model supports at most 16384 completion tokens.", Some(json!(16384))),
        ("The input (9000 tokens) is longer than the model's context length (8192 tokens).", None),
        ("max_tokens must be greater than 64000", None),
    ] {
        let upstream = FakeUpstream::scripted(move |exchange| match exchange.body["max_tokens"] == 32_000 {
            true => exchange.refuse(400, complaint),
            false => exchange.hello(),
        });
        let server = serve(&[&upstream], "", "");
        let reply = ask_at(&server, MESSAGES, json!({ "max_tokens": 32_000 }));
        assert_eq!((reply.status == 200).then(|| last_body(&upstream)["max_tokens"].take()), lowered, "{complaint}");
        // In chat completions the cap is the client's own wording, and aloft's own models refuse it too.
        assert_eq!(ask(&server, json!({ "max_tokens": 32_000 })).status, 400);
    }
}

/// The content blocks of a streamed message, put together as an SDK does it.
fn streamed_blocks(events: Vec<Value>) -> Value {
    let mut blocks: Vec<Value> = Vec::new();
    for event in events {
        blocks.extend(event.get("content_block").cloned());
        for key in ["thinking", "signature", "text"] {
            if let (Some(more), Some(block)) = (event["delta"][key].as_str(), blocks.last_mut()) {
                block[key] = format!("{}{more}", block[key].as_str().unwrap()).into();
            }
        }
    }
    blocks.into()
}

/// Calls for a tool, and then answers the call, in each way that a client can. `check` is run after each.
fn tool_loops(server: &Server, check: impl Fn()) {
    let question = json!({ "role": "user", "content": "hi" });
    let find =
        |list: &Value, kind: &str| list.as_array().unwrap().iter().find(|item| item["type"] == kind).unwrap().clone();
    for stream in [false, true] {
        let reply = ask_at(server, MESSAGES, json!({ "stream": stream }));
        let blocks = if stream { streamed_blocks(reply.events()) } else { reply.ok()["content"].take() };
        let result =
            json!([{ "type": "tool_result", "tool_use_id": find(&blocks, "tool_use")["id"], "content": "high" }]);
        let turns =
            json!([question, { "role": "assistant", "content": blocks }, { "role": "user", "content": result }]);
        ask_at(server, MESSAGES, json!({ "messages": turns })).ok();
        check();

        let reply = ask_at(server, RESPONSES, json!({ "stream": stream }));
        let response = if stream { reply.events().pop().unwrap()["response"].take() } else { reply.ok() };
        let stored = server.client.get(&format!("{RESPONSES}/{}", response["id"].as_str().unwrap())).ok();
        assert_eq!(stored["output"], response["output"]);
        let call_id = find(&response["output"], "function_call")["call_id"].take();
        let result = json!({ "type": "function_call_output", "call_id": call_id, "output": "high" });
        let items =
            [vec![question.clone()], response["output"].as_array().unwrap().clone(), vec![result.clone()]].concat();
        for request in [json!({ "input": items }), json!({ "input": [result], "previous_response_id": response["id"] })]
        {
            ask_at(server, RESPONSES, request).ok();
            check();
        }
    }
}

#[test]
fn whatever_a_server_gave_with_a_call_is_returned_to_it_in_a_tool_loop() {
    let call = json!({ "id": "call_1", "type": "function", "function": { "name": "tide", "arguments": "{}" } });
    let signature = json!({ "extra_content": { "google": { "thought_signature": "c2ln+/=" } } });
    let details = json!({ "reasoning_details": [{ "type": "reasoning.encrypted", "data": "secret" }] });
    let thinking = json!([{ "type": "thinking", "thinking": [{ "type": "text", "text": "Hm." }] }]);
    let none = || json!({});
    // What a message has before its call, what the call has, and what each gets after the call's arguments.
    for (early, of_call, late, late_of_call) in [
        (json!({ "reasoning_content": "Hm." }), none(), none(), none()),
        (merged(json!({ "reasoning": "Hm." }), &details), none(), none(), none()),
        (json!({ "content": thinking }), none(), none(), none()),
        (details.clone(), signature.clone(), none(), none()),
        (json!({ "reasoning": "Hm." }), none(), details, signature),
    ] {
        let calls = |fields: Value| json!({ "tool_calls": [merged(fields, &json!({ "index": 0 }))] });
        let call = merged(call.clone(), &of_call);
        let last = merged(calls(late_of_call.clone()), &late);
        let chunks = [chunk(early.clone(), None), chunk(calls(call.clone()), None), chunk(last, Some("tool_calls"))];
        let message = json!({ "role": "assistant", "content": "", "tool_calls": [merged(call, &late_of_call)] });
        let message = merged(merged(message, &early), &late);
        let whole = completion(message.clone(), "tool_calls");
        let upstream = FakeUpstream::scripted(move |exchange| match exchange.is_stream() {
            true => exchange.stream(&chunks),
            false => exchange.json(200, &whole),
        });
        tool_loops(&serve(&[&upstream], "", ""), || {
            let messages = last_body(&upstream)["messages"].take();
            assert_eq!((&messages[1], &messages[2]["tool_call_id"]), (&message, &json!("call_1")));
        });
    }
}

#[test]
fn a_server_that_refuses_earlier_reasoning_or_a_tools_image_gets_the_conversation_in_a_form_that_it_takes() {
    let upstream = FakeUpstream::scripted(|exchange| match &exchange.body["messages"] {
        messages if messages[1]["reasoning_content"].is_string() => {
            exchange.refuse(400, "property 'reasoning_content' is unsupported");
        }
        messages if messages[2]["content"].is_array() => {
            exchange.refuse(400, "Image URLs are only allowed for messages with role 'user'");
        }
        _ => exchange.hello(),
    });
    let calls = ["a", "b"].map(|id| json!({ "type": "tool_use", "id": id, "name": "f", "input": {} }));
    let image = json!({ "type": "image", "source": { "type": "base64", "media_type": "image/png", "data": "AAAA" } });
    let results = [("a", json!([image])), ("b", json!("none"))]
        .map(|(id, content)| json!({ "type": "tool_result", "tool_use_id": id, "content": content }));
    let turns = json!([
        { "role": "user", "content": "hi" },
        { "role": "assistant", "content": [{ "type": "thinking", "thinking": "Hm.", "signature": "" }, calls[0], calls[1]] },
        { "role": "user", "content": results },
    ]);
    ask_at(&serve(&[&upstream], "", ""), MESSAGES, json!({ "messages": turns })).ok();
    let messages = last_body(&upstream)["messages"].take();
    assert_eq!([2, 3, 4].map(|index| &messages[index]["role"]), ["tool", "tool", "user"]);
    assert_eq!(messages[4]["content"][1]["image_url"]["url"], "data:image/png;base64,AAAA");
}

#[test]
fn tokens_are_counted_by_a_server_that_can_and_are_otherwise_estimated() {
    let vllm = FakeUpstream::scripted(|exchange| match (exchange.path, exchange.body["messages"].is_array()) {
        ("/tokenize", true) => exchange.json(200, &json!({ "count": 31 })),
        _ => exchange.refuse(404, "Not Found"),
    });
    let llama = FakeUpstream::scripted(|exchange| match exchange.path {
        "/apply-template" => exchange.json(200, &json!({ "prompt": "<user>hi" })),
        _ => exchange.json(200, &json!({ "tokens": vec![7; exchange.body["content"].as_str().map_or(0, str::len)] })),
    });
    let hosted = FakeUpstream::start(Behaviour::Refuses(404));
    for (upstream, kind, count) in [
        (&vllm, "vllm", 31),
        (&vllm, "generic", 31),
        (&llama, "llama-server", 8),
        (&llama, "generic", 8),
        (&hosted, "generic", 2),
    ] {
        let server = serve(&[upstream], &format!(", kind = '{kind}'"), "");
        for path in ["/v1/messages/count_tokens", "/v1/responses/input_tokens"] {
            assert_eq!(ask_at(&server, path, json!({})).ok()["input_tokens"], count, "{kind}");
        }
    }
    assert_eq!(hosted.requests().len(), 1);
}

#[test]
fn past_max_requests_a_request_waits_and_a_critical_one_goes_first() {
    let (release, released) = mpsc::channel();
    let released = Mutex::new(released);
    let upstream = FakeUpstream::scripted(move |exchange| {
        let _ = released.lock().recv();
        exchange.hello();
    });
    let impatient = "[workloads.hasty]\nqueue_timeout = '50 ms'";
    let server = serve(&[&upstream], ", max_requests = 4", &format!("max_queue = 1\n{WORKLOADS}\n{impatient}"));
    let [app, bulk, hasty] = ["app", "bulk", "hasty"].map(|workload| server.client_of(workload));
    let await_queue = |length| eventually(|| (server.status()["upstreams"][0]["queued"] == length).then_some(()));
    let await_requests = |count| eventually(|| (upstream.requests().len() == count).then_some(()));
    std::thread::scope(|scope| {
        // A failure drops it, which lets every request go.
        let release = release;
        for _ in 0..5 {
            scope.spawn(|| bulk.post(CHAT, &hosted(json!({ "user": "bulk" }))).ok());
        }
        await_queue(1);
        await_requests(4);
        bulk.post(CHAT, &hosted(json!({}))).error(429, "queue_full");
        hasty.post(CHAT, &hosted(json!({}))).error(429, "queue_timeout");
        scope.spawn(|| app.post(CHAT, &hosted(json!({ "user": "app" }))).ok());
        await_queue(2);
        release.send(()).unwrap();
        await_requests(5);
        assert_eq!(last_body(&upstream)["user"], "app");
    });
}
