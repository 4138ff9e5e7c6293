//! A model's defaults for the sampling fields that a request leaves out.

use aloft_testkit::upstream::{Behaviour, FakeUpstream};
use aloft_types::Sampling;
use serde_json::{Value, json};

use crate::harness::Server;
use crate::upstreams::{ask, ask_at, serve};

#[test]
fn a_request_comes_before_the_operator_and_the_operator_before_the_model() {
    let sampled = |settings: &str, mut changes: Value| {
        let server = Server::babbling(settings);
        (changes["max_tokens"], changes["temperature"]) = (1.into(), changes["temperature"].clone());
        server.chat(changes).ok();
        let Sampling { temperature, top_k, repetition_penalty, .. } = *server.sequences()[0].sampling;
        (temperature, top_k, repetition_penalty)
    };
    let both = "generation_config = true\nsampling = { temperature = 0.25, repetition_penalty = 1.5 }";
    assert_eq!(sampled("", json!({})), (1.0, None, 1.0));
    assert_eq!(sampled("generation_config = true", json!({})), (0.5, Some(20), 1.0));
    assert_eq!(sampled(both, json!({})), (0.25, Some(20), 1.5));
    assert_eq!(sampled(both, json!({ "temperature": 2, "top_k": 0, "repeat_penalty": 2 })), (2.0, None, 2.0));
}

#[test]
fn an_upstream_is_sent_the_operators_defaults_in_its_own_words() {
    let upstream = FakeUpstream::start(Behaviour::Answers);
    let settings = "sampling = { temperature = 0.25, top_k = 5, repetition_penalty = 1.5 }";
    let server = serve(&[&upstream], ", kind = 'llama-server'", settings);
    let sent = || {
        let body = upstream.requests().pop().unwrap().1;
        json!([body["temperature"], body["top_k"], body["repeat_penalty"]])
    };
    ask(&server, json!({})).ok();
    assert_eq!(sent(), json!([1, 5, 1.5]));
    ask_at(&server, "/v1/messages", json!({})).ok();
    assert_eq!(sent(), json!([0.25, 5, 1.5]));
}
