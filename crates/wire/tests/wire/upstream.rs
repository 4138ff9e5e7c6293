use aloft_types::{Answer, ErrorKind, Event, NanoUsd, Usage};
use aloft_wire::upstream::{Stream, UsageCounter, refusal};
use aloft_wire::{Endpoint, Envelope};
use serde_json::{Value, json};

const USAGE: Usage =
    Usage { prompt_tokens: 5, cached_tokens: 0, completion_tokens: 4, reasoning_tokens: 0, cost: Some(NanoUsd(9)) };

fn envelope(body: &str) -> Envelope {
    Envelope::parse(Endpoint::Chat, body.as_bytes()).unwrap()
}

fn chunks() -> Vec<Value> {
    let call = |index: usize, name: Option<&str>, arguments: &str| json!({ "tool_calls": [{ "index": index, "id": name, "type": "function", "function": { "name": name, "arguments": arguments } }] });
    let deltas = [
        json!({ "role": "assistant", "content": "", "reasoning": "é" }),
        json!({ "role": "assistant", "content": "Hi", "reasoning": "!" }),
        call(0, Some("f"), "{"),
        call(1, Some("g"), "[]"),
        call(0, None, "}"),
    ];
    let chunks = deltas.map(|delta| json!({ "choices": [{ "index": 0, "delta": delta, "finish_reason": null }] }));
    let end = json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": "tool_calls" }] });
    chunks
        .into_iter()
        .chain([
            end,
            json!({ "choices": [], "usage": { "prompt_tokens": 5, "cost": 1, "own": 2 }, "timings": { "ms": 3 } }),
        ])
        .collect()
}

fn rendered(parts: &[Value], stream: bool) -> Vec<Value> {
    let envelope =
        envelope(&json!({ "model": "m", "stream": stream, "stream_options": { "include_usage": true } }).to_string());
    let (heading, mut reply, mut answer) =
        (envelope.heading("1", 2, "ours", None), envelope.forward("theirs").unwrap().1, Answer::default());
    let events: Vec<_> =
        parts.iter().map(|part| Event::Passthrough(part.to_string().into())).chain([Event::Done(USAGE)]).collect();
    let frames: Vec<String> =
        events.iter().flat_map(|event| reply.frames(&heading, event)).map(|frame| frame.data).collect();
    events.into_iter().for_each(|event| answer.absorb(event));
    let texts = if stream { frames[..frames.len() - 1].to_vec() } else { vec![reply.whole(&heading, &answer)] };
    texts.iter().map(|text| serde_json::from_str(text).unwrap()).collect()
}

#[test]
fn a_stream_is_the_same_however_its_bytes_are_cut_and_is_whole_only_once_it_has_finished() {
    let text: String = chunks().iter().map(|chunk| format!(": ping\r\nevent: x\r\ndata:{chunk}\r\n\r\n")).collect();
    let (bytes, mut random) = ([text.as_bytes(), b"data: [DONE]\n\n"].concat(), fastrand::Rng::with_seed(2));
    for _ in 0..200 {
        let (mut stream, mut read) = (Stream::new(1), Vec::new());
        for piece in bytes.chunks(random.usize(1..90)) {
            stream.read(piece, &mut read).unwrap();
            assert_eq!(stream.is_whole(), read.len() >= 6);
        }
        assert!(read == chunks() && stream.is_closed());
    }
    for (bytes, complaint) in [
        ("data: {\"error\": {\"message\": \"full\"}}\n", "failed: full"),
        ("data: {]\n", "not JSON"),
        ("data: 7\n", "failed"),
    ] {
        assert!(Stream::new(1).read(bytes.as_bytes(), &mut Vec::new()).unwrap_err().message.contains(complaint));
    }
}

#[test]
fn chunks_fold_into_the_reply_that_unfolds_into_them_with_every_field_kept() {
    let whole = rendered(&chunks(), false).remove(0);
    let call = |name: &str, arguments: &str| json!({ "id": name, "type": "function", "function": { "name": name, "arguments": arguments } });
    let message = json!({ "role": "assistant", "content": "Hi", "reasoning": "é!", "tool_calls": [call("f", "{}"), call("g", "[]")] });
    assert_eq!(whole["choices"], json!([{ "index": 0, "finish_reason": "tool_calls", "message": message }]));
    assert_eq!([&whole["model"], &whole["id"], &whole["object"]], ["ours", "chatcmpl-1", "chat.completion"]);
    assert!(whole["timings"]["ms"] == 3 && whole["usage"]["own"] == 2 && whole["usage"]["cost"] == 9e-9);
    assert_eq!(rendered(&rendered(std::slice::from_ref(&whole), true), false), [whole]);
}

#[test]
fn a_request_keeps_its_fields_and_is_the_same_question_in_any_order_streamed_or_not() {
    let outgoing = |body: &str| envelope(body).forward("theirs").unwrap().0;
    let plain = outgoing(r#"{"model": "m", "temperature": 0, "mirostat": 2, "metadata": {"team": "a"}}"#);
    let streamed = outgoing(r#"{"mirostat": 2, "stream": true, "temperature": 0, "model": "alias"}"#);
    assert_eq!(&*plain.body, r#"{"mirostat":2,"model":"theirs","temperature":0}"#);
    assert!(
        plain.identity.is_some()
            && plain.identity == streamed.identity
            && streamed.body.contains(r#""include_usage":true"#)
    );
    assert_ne!(plain.identity, outgoing(r#"{"model": "m", "temperature": 0, "mirostat": 1}"#).identity);
    assert_eq!(
        [outgoing(r#"{"model": "m"}"#).identity, outgoing(r#"{"model": "m", "seed": -1}"#).identity],
        [None, None]
    );
}

#[test]
fn calls_that_an_upstream_interleaves_become_whole_blocks() {
    let body = br#"{"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}"#;
    let envelope = Envelope::parse(Endpoint::Messages, body).unwrap();
    let (heading, (_, mut reply), mut answer) =
        (envelope.heading("1", 2, "ours", None), envelope.forward("theirs").unwrap(), Answer::default());
    let events: Vec<_> =
        chunks().iter().map(|part| Event::Passthrough(part.to_string().into())).chain([Event::Done(USAGE)]).collect();
    let frames = events
        .iter()
        .flat_map(|event| reply.frames(&heading, event))
        .map(|frame| serde_json::from_str::<Value>(&frame.data).unwrap());
    let arguments: Vec<_> = frames
        .filter_map(|frame| Some(format!("{}{}", frame["index"], frame["delta"]["partial_json"].as_str()?)))
        .collect();
    assert_eq!(arguments, ["2{", "2}", "3[]"]);

    events.into_iter().for_each(|event| answer.absorb(event));
    let whole: Value = serde_json::from_str(&reply.whole(&heading, &answer)).unwrap();
    let essence = ["/content/0/thinking", "/content/1/text", "/content/2/id", "/content/3/input", "/stop_reason"]
        .map(|path| whole.pointer(path));
    assert_eq!(json!(essence), json!(["é!", "Hi", "f", { "invalid_json": "[]" }, "tool_use"]));
}

/// What a client of `endpoint` gets for the upstream's `parts`, when it does not stream.
fn reply_to(endpoint: Endpoint, request: Value, parts: &[Value]) -> Value {
    let envelope = Envelope::parse(endpoint, request.to_string().as_bytes()).unwrap();
    let passthrough = parts.iter().map(|part| part.to_string().into()).collect();
    let answer = Answer { passthrough, usage: USAGE, ..Answer::default() };
    let text = envelope.forward("theirs").unwrap().1.whole(&envelope.heading("1", 2, "ours", None), &answer);
    serde_json::from_str(&text).unwrap()
}

fn sent(endpoint: Endpoint, request: Value) -> Value {
    let envelope = Envelope::parse(endpoint, request.to_string().as_bytes()).unwrap();
    serde_json::from_str(&envelope.forward("theirs").unwrap().0.body).unwrap()
}

fn question() -> Value {
    json!({ "model": "m", "max_tokens": 9, "messages": [{ "role": "user", "content": "hi" }], "input": "hi" })
}

fn stream_of(deltas: &[Value]) -> Vec<Value> {
    deltas.iter().map(|delta| json!({ "choices": [{ "index": 0, "delta": delta }] })).collect()
}

#[test]
fn however_a_server_streams_its_calls_every_format_has_the_calls_of_its_whole_reply() {
    let call = |index: Option<u8>, id: Option<&str>, name: Option<&str>, arguments: Value| json!({ "tool_calls": [{ "index": index, "id": id, "type": "function", "function": { "name": name, "arguments": arguments } }] });
    let (a, b, tide, moon) = (Some("a"), Some("b"), Some("tide"), Some("moon"));
    let (first, second, start, end) = (Some(0), Some(1), || json!("{\"x\":"), || json!("1}"));
    let last = |index| call(index, b, moon, json!("{}"));
    let whole = |id, name, arguments| json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } });
    let message = json!({ "role": "assistant", "content": null, "tool_calls": [whole(a, tide, "{\"x\":1}"), whole(b, moon, "{}")] });
    let whole = [json!({ "choices": [{ "index": 0, "message": message }] })];
    for (habit, deltas) in [
        ("repeats the name", [call(first, a, tide, start()), call(first, a, tide, end()), last(second)]),
        (
            "splits the name",
            [call(first, a, Some("ti"), json!("")), call(first, None, Some("de"), json!({ "x": 1 })), last(second)],
        ),
        ("has one index", [call(first, a, tide, start()), call(first, None, None, end()), last(first)]),
        ("has no index", [call(None, a, tide, start()), call(None, None, Some(""), end()), last(None)]),
        (
            "has an id for each delta",
            [call(first, a, tide, start()), call(first, Some("c"), None, end()), last(second)],
        ),
    ] {
        let chunks = stream_of(&[&[json!({ "role": "assistant", "content": "" })], &deltas[..]].concat());
        for endpoint in [Endpoint::Chat, Endpoint::Messages, Endpoint::Responses] {
            assert_eq!(reply_to(endpoint, question(), &chunks), reply_to(endpoint, question(), &whole), "{habit}");
        }
        // An SDK joins the names that have one index.
        let mut names = [String::new(), String::new()];
        for frame in rendered(&chunks, true) {
            let call = &frame["choices"][0]["delta"]["tool_calls"][0];
            names[call["index"].as_u64().unwrap_or(0) as usize] += call["function"]["name"].as_str().unwrap_or("");
        }
        assert_eq!(names, ["tide", "moon"], "{habit}");
    }
}

#[test]
fn a_call_keeps_its_id_and_gains_no_block_unless_there_is_something_to_send_back() {
    let calls = json!([{ "id": "call_1", "function": { "name": "f", "arguments": "{}" } }]);
    let message = json!({ "tool_calls": calls, "prefix": false, "token_id": 7, "own": { "refusal": null } });
    let blocks = reply_to(Endpoint::Messages, question(), &stream_of(&[message]))["content"].take();
    assert!(blocks[0]["id"] == "call_1" && blocks[1].is_null(), "{blocks}");
}

#[test]
fn content_in_parts_is_the_text_and_the_reasoning() {
    let thinking = |text| json!({ "type": "thinking", "thinking": [{ "type": "text", "text": text }] });
    let deltas = [json!([thinking("Hm")]), json!([thinking(".")]), json!("Hel"), json!("lo")];
    let chunks = stream_of(&deltas.map(|content| json!({ "content": content })));
    let parts = json!([thinking("Hm."), { "type": "text", "text": "Hello" }]);
    assert_eq!(reply_to(Endpoint::Chat, question(), &chunks)["choices"][0]["message"]["content"], parts);
    for parts in [chunks, vec![json!({ "choices": [{ "message": { "content": parts } }] })]] {
        let blocks = reply_to(Endpoint::Messages, question(), &parts)["content"].take();
        assert_eq!([&blocks[0]["thinking"], &blocks[1]["text"]], ["Hm.", "Hello"]);
        let items = reply_to(Endpoint::Responses, question(), &parts)["output"].take();
        assert_eq!([&items[0]["content"][0]["text"], &items[1]["content"][0]["text"]], ["Hm.", "Hello"]);
    }
}

#[test]
fn embeddings_and_rankings_have_the_form_that_was_asked_for() {
    // 3, 4 and 12, as little-endian floats.
    let (floats, encoded) = (json!([3.0, 4.0, 12.0]), json!("AABAQAAAgEAAAEBB"));
    let embed = |mut request: Value, given: &Value| {
        request["model"] = "m".into();
        reply_to(Endpoint::Embeddings, request, &[json!({ "data": [{ "embedding": given }] })])["data"][0]["embedding"]
            .take()
    };
    for given in [&floats, &encoded] {
        assert_eq!(embed(json!({ "encoding_format": "base64" }), given), encoded);
        assert_eq!(embed(json!({}), given), floats);
        assert_eq!(embed(json!({ "dimensions": 2 }), given), json!([0.6_f32, 0.8_f32]));
    }

    let request = json!({ "model": "m", "documents": ["a", "b"], "top_n": 1, "return_documents": true });
    let results = json!([{ "index": 0, "relevance_score": 0.25 }, { "index": 1, "relevance_score": 0.5 }]);
    let ranked = reply_to(Endpoint::Rerank, request, &[json!({ "results": results })]);
    assert_eq!(ranked["results"], json!([{ "index": 1, "relevance_score": 0.5, "document": { "text": "b" } }]));
}

#[test]
fn reasoning_tokens_are_counted_once_whether_or_not_the_output_includes_them() {
    let request = envelope(r#"{"model": "m"}"#).forward("theirs").unwrap().0;
    for (output, reasoning, total) in
        [(5, Some(900), Some(915)), (5, None, Some(915)), (5, Some(900), None), (905, Some(900), Some(915))]
    {
        let details = json!({ "reasoning_tokens": reasoning });
        let mut counter = UsageCounter::default();
        counter.add(&json!({ "usage": { "prompt_tokens": 10, "completion_tokens": output, "total_tokens": total, "completion_tokens_details": details } }));
        let usage = counter.usage(&request);
        assert_eq!((usage.completion_tokens, usage.reasoning_tokens, usage.total_tokens()), (905, 900, 915));
    }
}

#[test]
fn each_servers_words_for_a_long_prompt_are_understood() {
    for body in [
        json!({ "object": "error", "message": "The input (9000 tokens) is longer than the model's context length (8192 tokens)." }),
        json!({ "message": "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens)." }),
        json!({ "error": { "message": "The decoder prompt (length 9000) is longer than the maximum model length of 8192." } }),
        json!({ "error": { "message": "", "type": "exceed_context_size_error" } }),
        json!([{ "error": { "message": "The input token count (9000) exceeds the maximum number of tokens allowed" } }]),
    ] {
        assert_eq!(refusal(400, body.to_string().as_bytes()).kind, ErrorKind::ContextLengthExceeded, "{body}");
    }
}

#[test]
fn images_keep_their_place_among_the_text_and_are_refused_by_alofts_own_engine() {
    let (text, url) = (|text| json!({ "type": "text", "text": text }), "data:image/png;base64,AAAA");
    let image = json!({ "type": "image", "source": { "type": "base64", "media_type": "image/png", "data": "AAAA" } });
    let messages = json!({ "model": "m", "max_tokens": 9, "messages": [
        { "role": "user", "content": "a" },
        { "role": "user", "content": [image, text("b")] },
        { "role": "assistant", "content": [{ "type": "tool_use", "id": "c", "name": "f", "input": {} }] },
        { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "c", "content": [text("a"), image, text("b")] }] },
    ] });
    let parts = json!([{ "type": "input_text", "text": "a" }, { "type": "input_image", "image_url": url }, { "type": "input_text", "text": "b" }]);
    let responses = json!({ "model": "m", "input": [
        { "role": "user", "content": parts },
        { "type": "function_call", "call_id": "c", "name": "f", "arguments": "{}" },
        { "type": "function_call_output", "call_id": "c", "output": parts },
    ] });
    let expected = json!([text("a"), { "type": "image_url", "image_url": { "url": url } }, text("b")]);
    for (endpoint, request) in [(Endpoint::Messages, messages), (Endpoint::Responses, responses)] {
        let refusal = Envelope::parse(endpoint, request.to_string().as_bytes()).unwrap().translate(0).err().unwrap();
        assert_eq!(refusal.kind, ErrorKind::Unsupported);
        let messages = sent(endpoint, request)["messages"].take();
        assert_eq!(messages[0], json!({ "role": "user", "content": expected }));
        assert_eq!(messages[2], json!({ "role": "tool", "content": expected, "tool_call_id": "c" }));
    }

    let stored =
        json!({ "model": "m", "input": [{ "role": "user", "content": [{ "type": "input_image", "file_id": "f" }] }] });
    let refusal =
        Envelope::parse(Endpoint::Responses, stored.to_string().as_bytes()).unwrap().forward("m").err().unwrap();
    assert_eq!(refusal.param.unwrap(), "input[0].content[0].file_id");
}
