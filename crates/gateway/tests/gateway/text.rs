use aloft_testkit::scripted::Scripted;
use aloft_testkit::tiny::{self, piece};
use aloft_types::TokenId;
use serde_json::{Value, json};

use crate::harness::Server;

/// The text, the finish reason and the tokens counted. Streaming must not change the text.
fn answer(script: &[TokenId], changes: Value) -> (String, String, u64) {
    let server = Server::start(Scripted::saying(script), "[cache]\nsize = 0");
    let whole = server.chat(changes.clone());
    assert_eq!(server.chat(tiny::merged(changes, &json!({ "stream": true }))).texts(), whole.texts());
    let body = whole.ok();
    let reason = body["choices"][0]["finish_reason"].as_str().unwrap();
    (whole.texts().remove(0), reason.into(), body["usage"]["completion_tokens"].as_u64().unwrap())
}

#[test]
fn an_emoji_in_four_byte_tokens_streams_as_it_folds() {
    let script = tiny::bytes("a🙂");
    assert_eq!(answer(&script, json!({})), ("a🙂".into(), "stop".into(), 6));
    assert_eq!(answer(&script, json!({ "max_tokens": 3 })), ("a\u{fffd}".into(), "length".into(), 3));
}

#[test]
fn a_stop_string_across_tokens_is_held_back_until_it_is_settled() {
    let script = [piece("go H"), piece("AL"), piece("T!"), 97, 98];
    assert_eq!(answer(&script, json!({ "stop": "HALT" })), ("go ".into(), "stop".into(), 3));
    assert_eq!(answer(&script, json!({ "stop": "HALT", "max_tokens": 3 })), ("go ".into(), "stop".into(), 3));
    assert_eq!(answer(&script[..2], json!({ "stop": "HALT" })), ("go HAL".into(), "stop".into(), 3));
}

#[test]
fn ignore_eos_and_logit_bias_carry_on_past_the_end_token() {
    let script = tiny::bytes("ab");
    assert_eq!(answer(&script, json!({ "ignore_eos": true, "max_tokens": 5 })), ("abab".into(), "length".into(), 5));
    assert_eq!(
        answer(&script, json!({ "logit_bias": { "122": 100 }, "max_tokens": 4 })),
        ("zzzz".into(), "length".into(), 4)
    );
}

#[test]
fn a_stop_token_ends_an_answer_and_any_stop_may_be_kept() {
    let script = tiny::bytes("abc");
    for (changes, text) in [
        (json!({ "stop_token_ids": [98] }), "a"),
        (json!({ "stop_token_ids": [98], "ignore_eos": true }), "a"),
        (json!({ "stop_token_ids": [98], "include_stop_str_in_output": true }), "ab"),
        (json!({ "stop": "ab", "include_stop_str_in_output": true }), "ab"),
    ] {
        assert_eq!(answer(&script, changes), (text.into(), "stop".into(), 2));
    }
    let script = [97, tiny::BOS, 98];
    assert_eq!(answer(&script, json!({})).0, "ab");
    assert_eq!(answer(&script, json!({ "skip_special_tokens": false })).0, "a<s>b");
}

#[test]
fn only_a_grammar_ends_an_answer_before_min_tokens() {
    // Kept from its script, the model says `z` and starts again.
    let held = |changes| {
        answer(&tiny::bytes("ab"), tiny::merged(json!({ "min_tokens": 3, "logit_bias": { "122": 10 } }), &changes)).0
    };
    assert_eq!(held(json!({})), "abzab");
    assert_eq!(held(json!({ "stop": "b" })), "abza");
    assert_eq!(held(json!({ "stop_token_ids": [98] })), "aza");
    assert_eq!(held(json!({ "regex": "ab" })), "ab");
    assert_eq!(held(json!({ "regex": "ab", "temperature": 1, "seed": 1, "repetition_penalty": 10 })), "ab");
}
