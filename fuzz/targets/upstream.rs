//! Another server's bytes, as a stream, a whole reply and a refusal, and then as each format renders them.
#![no_main]

use aloft_fuzz::assert_json;
use aloft_types::{Answer, ApiError, ErrorKind, Event};
use aloft_wire::managed::Transcript;
use aloft_wire::upstream::{self, Stream, UsageCounter};
use aloft_wire::{Endpoint, Envelope};
use serde_json::{Value, json};

aloft_fuzz::mutate_json!("upstream.txt");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let streamed = read(bytes, usize::MAX);
    assert_eq!(streamed, read(bytes, 1 + bytes.len() % 23));
    let (chunks, _) = streamed;
    fail_over(&chunks);
    for endpoint in Endpoint::ALL {
        if endpoint.generates() && !chunks.is_empty() {
            render(endpoint, &chunks);
        }
        if let Ok(reply) = upstream::whole(endpoint, bytes) {
            upstream::is_cacheable(&reply);
            render(endpoint, &[reply]);
        }
    }
    let refusal = upstream::refusal(400, bytes);
    upstream::is_unknown_model(&refusal);
    let (mut outgoing, _) = request(Endpoint::Messages).forward("theirs").unwrap();
    while let Some(amendment) = outgoing.amendment_for(&refusal) {
        outgoing.amend(amendment);
    }
});

/// The chunks, and whether they make a whole answer.
fn read(bytes: &[u8], piece_bytes: usize) -> (Vec<Value>, Result<bool, ApiError>) {
    let (mut stream, mut chunks) = (Stream::new(1), Vec::new());
    let outcome = bytes.chunks(piece_bytes).try_for_each(|piece| stream.read(piece, &mut chunks));
    (chunks, outcome.map(|()| stream.is_whole()))
}

/// It suits every endpoint.
fn request(endpoint: Endpoint) -> Envelope {
    let body = br#"{"model": "m", "max_tokens": 999, "messages": [{"role": "user", "content": "hi"}], "input": "hi",
        "stream": true, "stream_options": {"include_usage": true}, "stop_sequences": ["stop"], "dimensions": 2,
        "documents": ["a", {"text": "b"}], "return_documents": true}"#;
    Envelope::parse(endpoint, body).unwrap()
}

/// The cache serves any parts both streamed and folded.
fn render(endpoint: Endpoint, parts: &[Value]) {
    let envelope = request(endpoint);
    let heading = envelope.heading("1", 2, "ours", None);
    let (outgoing, mut render) = envelope.forward("theirs").unwrap();
    let mut counter = UsageCounter::default();
    parts.iter().for_each(|part| counter.add(part));
    let passthrough = parts.iter().map(|part| upstream::text(part).into()).collect();
    let answer = Answer { passthrough, usage: counter.usage(&outgoing), ..Answer::default() };
    let folded = render.whole(&heading, &answer);
    assert_json(&folded);
    if endpoint == Endpoint::Messages {
        send_back(&folded);
    }

    let mut frames = render.opening_frames(&heading);
    for event in answer.passthrough.iter().cloned().map(Event::Passthrough).chain([Event::Done(answer.usage)]) {
        frames.extend(render.frames(&heading, &event));
    }
    frames.extend(render.failure_frames(&heading, &ApiError::new(ErrorKind::UpstreamFailed, "it failed")));
    for frame in frames.iter().filter(|frame| frame.data != "[DONE]") {
        assert!(!frame.data.contains(['\r', '\n']));
        assert_json(&frame.data);
    }
    // A response is stored after it was streamed.
    if endpoint == Endpoint::Responses {
        assert_json(&render.whole(&heading, &answer));
    }
}

/// The next turn holds this reply, with all that was echoed in it.
fn send_back(reply: &str) {
    let Ok(reply) = serde_json::from_str::<Value>(reply) else { return };
    let body = json!({ "model": "m", "max_tokens": 9, "messages": [reply] });
    if let Ok(envelope) = Envelope::parse(Endpoint::Messages, body.to_string().as_bytes()) {
        assert_eq!(envelope.forward("theirs").err(), None);
    }
}

/// A managed engine that says the same again has not diverged.
fn fail_over(chunks: &[Value]) {
    let mut transcript = Transcript::default();
    for _attempt in 0..2 {
        transcript.start_again();
        for choice in chunks.iter().map(|chunk| &chunk["choices"][0]) {
            transcript.keep_new(&mut choice.clone()).unwrap();
            if !choice["finish_reason"].is_null() {
                break;
            }
        }
    }
}
