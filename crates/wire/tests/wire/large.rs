//! Long lists, which must cost no more than their length suggests. Work that grew with its square would take minutes.

use std::time::{Duration, Instant};

use aloft_types::Answer;
use aloft_wire::{Endpoint, Envelope};
use serde_json::{Value, json};

const LENGTH: usize = 50_000;
const TIME_ALLOWED: Duration = Duration::from_secs(30);

fn envelope(endpoint: Endpoint, body: &Value) -> Envelope {
    Envelope::parse(endpoint, body.to_string().as_bytes()).unwrap()
}

#[test]
fn many_turns_of_images_are_joined_in_time() {
    let turn = json!({ "role": "user", "content": [{ "type": "image", "source": { "type": "url", "url": "u" } }] });
    let envelope =
        envelope(Endpoint::Messages, &json!({ "model": "m", "max_tokens": 9, "messages": vec![turn; LENGTH] }));
    let start = Instant::now();
    let (outgoing, _) = envelope.forward("theirs").unwrap();
    assert!(start.elapsed() < TIME_ALLOWED);
    assert_eq!(outgoing.body.matches(r#""url":"u""#).count(), LENGTH);
}

#[test]
fn a_long_stream_of_logprobs_is_folded_in_time() {
    let envelope = envelope(Endpoint::Chat, &json!({ "model": "m" }));
    let chunk = json!({ "choices": [{ "delta": { "content": "a" }, "logprobs": { "content": [{ "token": "a" }] } }] });
    let answer = Answer { passthrough: vec![chunk.to_string().into(); LENGTH], ..Answer::default() };
    let start = Instant::now();
    let reply = envelope.forward("theirs").unwrap().1.whole(&envelope.heading("1", 2, "ours", None), &answer);
    assert!(start.elapsed() < TIME_ALLOWED);
    assert_eq!(reply.matches(r#""token":"a""#).count(), LENGTH);
}
