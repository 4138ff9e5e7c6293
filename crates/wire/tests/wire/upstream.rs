use aloft_types::{Answer, Event, NanoUsd, Usage};
use aloft_wire::upstream::Stream;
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
        assert!(Stream::new(1).read(bytes.as_bytes(), &mut Vec::new()).unwrap_err().contains(complaint));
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
    assert_eq!(plain.body, r#"{"mirostat":2,"model":"theirs","temperature":0}"#);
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
