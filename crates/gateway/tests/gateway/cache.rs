use std::collections::HashSet;

use aloft_testkit::scripted::Scripted;
use aloft_testkit::{eventually, tiny};
use serde_json::json;

use crate::harness::{CHAT, COMPLETIONS, Server, chat, completion};

#[test]
fn any_field_that_affects_the_answer_makes_a_miss_and_nothing_else_does() {
    let server = Server::babbling("");
    let base = chat(completion(json!({ "temperature": 1, "seed": 1, "max_tokens": 4 })));
    let state = |path, changes| {
        server.client.post(path, &tiny::merged(base.clone(), &changes)).header("x-aloft-cache").to_owned()
    };
    let on_both = json!({
        "model": "m", "temperature": 0.5, "seed": 2, "max_tokens": 5, "n": 2, "top_p": 0.5, "top_k": 3, "min_p": 0.1,
        "stop": "q", "presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 2, "ignore_eos": true,
        "logit_bias": { "97": 1 }, "min_tokens": 1, "stop_token_ids": [97], "include_stop_str_in_output": true,
        "skip_special_tokens": false, "regex": "[a-z]+",
    });
    let on_chat = json!({ "messages": [{ "role": "system", "content": "hi" }], "logprobs": true });
    for (path, own) in [(CHAT, on_chat), (COMPLETIONS, json!({ "prompt": "ho", "logprobs": 1, "echo": true }))] {
        for (key, value) in tiny::merged(on_both.clone(), &own).as_object().unwrap() {
            assert_eq!(
                [state(path, json!({ key: value })), state(path, json!({ key: value }))],
                ["miss", "hit"],
                "{key}"
            );
        }
    }
    assert_eq!(state(CHAT, json!({ "model": "org/alias", "user": "someone", "top_p": 1 })), "hit");
    let reordered = br#"{"max_tokens":4,"seed":1,"messages":[{"content":"hi","role":"user"}],"model":"m"}"#;
    assert_eq!(server.client.send("POST", CHAT, reordered).finish().header("x-aloft-cache"), "hit");
}

#[test]
fn streamed_and_whole_requests_hit_each_other_and_a_hit_is_free() {
    let server = Server::babbling("");
    for (seed, stream_first) in [(1, true), (2, false)] {
        let ask = |stream: bool| {
            server.chat(json!({ "stream": stream, "temperature": 1, "seed": seed, "n": 2, "max_tokens": 9 }))
        };
        let (first, second) = (ask(stream_first), ask(!stream_first));
        assert_eq!([first.header("x-aloft-cache"), second.header("x-aloft-cache")], ["miss", "hit"]);
        assert_eq!(first.texts(), second.texts());
        let usage = ask(false).ok()["usage"].take();
        assert_eq!((&usage["cost"], &usage["completion_tokens"]), (&json!(0.0), &json!(18)));
    }
    assert_eq!(server.generations(), 2);
}

#[test]
fn a_sampled_request_with_no_seed_is_never_cached() {
    let server = Server::babbling("");
    let replies = [(); 5].map(|()| server.complete(json!({ "temperature": 1 })));
    assert!(replies.iter().all(|reply| reply.header("x-aloft-cache") == "bypass"));
    assert_eq!(replies.iter().map(|reply| reply.texts()).collect::<HashSet<_>>().len(), 5);
}

#[test]
fn cache_control_is_honoured() {
    let server = Server::babbling("");
    let state = |control| {
        let reply = server.client.with_header("cache-control", control).post(COMPLETIONS, &completion(json!({})));
        reply.header("x-aloft-cache").to_owned()
    };
    assert_eq!(
        ["no-cache, No-Store", "", "no-store", "no-cache", ""].map(state),
        ["bypass", "miss", "bypass", "bypass", "hit"]
    );
    server.load(Scripted::babbling(), 1);
    assert_eq!(["no-cache", ""].map(state), ["bypass", "hit"]);
    assert_eq!(server.generations(), 5);
}

#[test]
fn twenty_identical_requests_share_one_generation_though_the_first_hangs_up() {
    let server = Server::babbling("");
    server.model().allow_until(3);
    let first = server.client.post_and_hold(COMPLETIONS, &completion(json!({})));
    server.model().await_steps_begun(4);
    let others: Vec<_> =
        (0..19).map(|_| server.client.begin(COMPLETIONS, &completion(json!({ "stream": true })))).collect();
    first.shutdown(std::net::Shutdown::Write).unwrap();
    // The server closes its side once it has let go of the request.
    assert_eq!(std::io::read_to_string(first).unwrap_or_default(), "");
    server.model().allow_all();

    let texts: Vec<_> = others.into_iter().map(|pending| pending.finish().texts()).collect();
    assert!(texts.iter().all(|text| *text == texts[0] && text[0].len() == 16));
    assert_eq!((server.generations(), server.model().steps().len()), (1, 16));
    let paid: Vec<_> = server.log(20).into_iter().filter(|line| line["cost_usd"] != 0.0).collect();
    assert!(paid.len() == 1 && paid[0]["outcome"] == "cancelled", "{paid:?}");
}

#[test]
fn other_weights_under_the_same_name_share_neither_cache() {
    let server = Server::start(Scripted::saying(&tiny::bytes("old")), "");
    let ask = || server.complete(json!({ "prompt": "p".repeat(100) }));
    assert_eq!(ask().texts(), ["old"]);
    server.load(Scripted::saying(&tiny::bytes("new")), 1);
    let reply = ask();
    assert_eq!(
        (reply.texts().remove(0), &reply.ok()["usage"]["prompt_tokens_details"]["cached_tokens"]),
        ("new".into(), &json!(0))
    );
}

#[test]
fn the_cache_keeps_to_its_size_and_its_ttl() {
    let server = Server::babbling("[cache]\nsize = '16 KiB'");
    let state =
        |prompt: usize| server.complete(json!({ "prompt": prompt.to_string() })).header("x-aloft-cache").to_owned();
    assert!((0..20).all(|prompt| state(prompt) == "miss"));
    assert_eq!([state(19), state(0)], ["hit", "miss"]);

    let server = Server::babbling("[cache]\nttl = '50ms'");
    server.complete(json!({})).ok();
    eventually(|| (server.complete(json!({})).header("x-aloft-cache") == "miss").then_some(()));
}
