//! `/tokenize` and `/detokenize`.

use aloft_testkit::tiny::{BOS, merged};
use aloft_testkit::upstream::{Behaviour, FakeUpstream};
use serde_json::{Value, json};

use crate::harness::{Server, chat};
use crate::upstreams::serve;

#[test]
fn text_becomes_tokens_and_back_in_the_shapes_of_vllm_and_llama_server() {
    let server = Server::babbling("");
    let post = |path, body: Value| server.client.post(path, &body);
    assert_eq!(
        post("/tokenize", json!({ "model": "m", "prompt": "<s>a ", "return_token_strs": true })).ok(),
        json!({ "count": 3, "max_model_len": 512, "tokens": [BOS, 97, 32], "token_strs": ["<s>", "a", "Ġ"] })
    );
    assert_eq!(
        post("/tokenize", json!({ "content": "aé", "with_pieces": true })).ok()["tokens"],
        json!([{ "id": 97, "piece": "a" }, { "id": 195, "piece": [195] }, { "id": 169, "piece": [169] }])
    );
    assert_eq!(
        post("/v1/detokenize", json!({ "tokens": [BOS, 195, 169] })).ok(),
        json!({ "prompt": "<s>é", "content": "<s>é" })
    );
    assert_eq!(post("/tokenize", json!({ "prompt": "a".repeat(600) })).ok()["count"], 600);
    assert_eq!(post("/detokenize", json!({ "tokens": [262] })).error(400, "invalid_value")["param"], "tokens");
    assert_eq!(post("/tokenize", json!({})).error(400, "invalid_value")["param"], "prompt");
    let error = post("/tokenize", json!({ "prompt": "a ".repeat(65_537) })).error(400, "invalid_value");
    assert!(error["message"].to_string().contains("131072 tokens"));
}

#[test]
fn messages_become_the_prompt_that_the_model_gets() {
    let server = Server::babbling("");
    let request = chat(json!({ "max_tokens": 1 }));
    server.chat(request.clone()).ok();
    assert_eq!(server.client.post("/tokenize", &request).ok()["tokens"], json!(server.sequences()[0].prompt[..]));
}

#[test]
fn an_upstream_is_asked_in_its_own_shape() {
    let vllm = FakeUpstream::scripted(|exchange| match exchange.path {
        _ if exchange.body["model"] != "theirs" => exchange.refuse(404, "no such model"),
        "/tokenize" => exchange.json(200, &json!({ "count": 2, "max_model_len": 9, "tokens": [7, 7] })),
        _ => exchange.json(200, &json!({ "prompt": "hi" })),
    });
    let llama = FakeUpstream::scripted(|exchange| match exchange.path {
        "/apply-template" => exchange.json(200, &json!({ "prompt": "hi" })),
        "/detokenize" => exchange.json(200, &json!({ "content": "hi" })),
        _ => exchange.json(200, &json!({ "tokens": vec![7; exchange.body["content"].as_str().map_or(0, str::len)] })),
    });
    let post = |server: &Server, path, body| server.client.post(path, &merged(body, &json!({ "model": "hosted" })));
    for upstream in [&vllm, &llama] {
        let server = serve(&[upstream], "", "");
        for body in [json!({ "prompt": "hi" }), json!({ "content": "hi" }), chat(json!({}))] {
            assert_eq!(post(&server, "/tokenize", body).ok()["tokens"], json!([7, 7]));
        }
        assert_eq!(post(&server, "/detokenize", json!({ "tokens": [7] })).ok()["prompt"], "hi");
        let pieces = post(&server, "/tokenize", json!({ "prompt": "hi", "with_pieces": true }));
        assert_eq!(pieces.error(400, "unsupported_parameter")["param"], "with_pieces");
    }
    let server = serve(&[&FakeUpstream::start(Behaviour::Refuses(404))], "", "");
    post(&server, "/tokenize", json!({ "prompt": "hi" })).error(400, "unsupported_parameter");
    let unnamed = server.client.post("/tokenize", &json!({ "prompt": "hi" }));
    assert_eq!(unnamed.error(400, "invalid_value")["param"], "model");
}
