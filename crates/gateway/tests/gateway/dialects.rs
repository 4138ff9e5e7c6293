//! Other vendors' paths, headers and encodings.

use std::io::Write;

use aloft_testkit::tiny::merged;
use aloft_testkit::upstream::FakeUpstream;
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use serde_json::{Value, json};

use crate::harness::{CHAT, Server, chat};
use crate::upstreams::serve;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn encoder() -> FakeUpstream {
    FakeUpstream::scripted(|exchange| {
        let data = [json!({ "index": 0, "embedding": [0.5, -0.5, 0.0, 0.25] })];
        let results = [json!({ "index": 0, "relevance_score": 0.5 })];
        exchange.json(200, &json!({ "data": data, "results": results, "usage": { "prompt_tokens": 3 } }));
    })
}

fn last_body(upstream: &FakeUpstream) -> Value {
    upstream.requests().pop().unwrap().1
}

#[test]
fn routes_answer_without_v1_and_at_azures_paths_and_still_need_a_key() {
    let server = Server::babbling("");
    let key = server.admin.post("/admin/keys", &json!({ "workload": "default" })).ok()["key"].take();
    let client = server.client.with_header("api-key", key.as_str().unwrap());
    for (path, model) in [
        ("/chat/completions", json!("m")),
        ("/openai/v1/chat/completions", json!("m")),
        ("/openai/deployments/m/chat/completions?api-version=2024-10-21", json!("gpt-35-turbo")),
        ("/openai/deployments/org%2Falias/chat/completions", Value::Null),
        ("/openai/deployments/org/alias/chat/completions", Value::Null),
    ] {
        let request = chat(json!({ "model": model, "max_tokens": 1 }));
        assert_eq!(client.post(path, &request).ok()["model"], "m", "{path}");
        server.client.post(path, &request).error(401, "invalid_api_key");
    }
    assert_eq!(client.get("/models/org/alias").ok(), client.get("/v1/models/org/alias").ok());
    client.get("/openai/files?limit=0").error(400, "invalid_value");
    client.post("/openai/deployments/absent/completions", &json!({})).error(404, "model_not_found");
    client.get("/openai/admin/status").error(404, "unknown_url");
    assert!(client.post("/messages", &json!({})).body.starts_with(r#"{"type":"error""#));
}

#[test]
fn a_compressed_body_is_read_within_the_limit() {
    let server = Server::babbling("[server]\nmax_body = '1 MiB'");
    let send = |encoding, body: &[u8]| {
        server.client.with_header("content-encoding", encoding).send("POST", CHAT, body).finish()
    };
    let padded = |bytes| chat(json!({ "max_tokens": 1, "padding": " ".repeat(bytes) })).to_string().into_bytes();
    let (body, mut deflated) = (padded(900 << 10), ZlibEncoder::new(Vec::new(), Compression::fast()));
    deflated.write_all(&body).unwrap();
    send("gzip", &gzip(&body)).ok();
    send("GZIP", &[gzip(&body[..9]), gzip(&body[9..])].concat()).ok();
    send("deflate", &deflated.finish().unwrap()).ok();

    send("gzip", &gzip(&padded(1 << 20))).error(413, "request_too_large");
    for corrupt in [&body[..], &gzip(&body)[..100]] {
        assert!(send("gzip", corrupt).error(400, "invalid_json")["message"].to_string().contains("Content-Encoding"));
    }
    assert_eq!(send("br", b"{}").error(400, "unsupported_parameter")["param"], "content-encoding");
    server.client.with_header("content-encoding", "gzip").upload(b"{}").error(400, "unsupported_parameter");
}

#[test]
fn coheres_routes_work_on_an_upstream() {
    let upstream = encoder();
    let server = serve(&[&upstream], "", "");
    let embed =
        |path, changes| server.client.post(path, &merged(json!({ "model": "hosted", "texts": ["a"] }), &changes));
    let floats = json!([[0.5, -0.5, 0.0, 0.25]]);
    let reply = embed("/v1/embed", json!({ "input_type": "search_query" })).ok();
    assert_eq!((&reply["embeddings"], &reply["meta"]["billed_units"]["input_tokens"]), (&floats, &json!(3)));
    assert_eq!(last_body(&upstream), json!({ "input": ["a"], "model": "theirs" }));
    assert_eq!(embed("/v2/embed", json!({})).ok()["embeddings"], json!({ "float": floats }));
    assert_eq!(
        embed("/v2/embed", json!({ "embedding_types": ["ubinary", "binary"] })).ok()["embeddings"],
        json!({ "binary": [[16]], "ubinary": [[0b1001_0000]] })
    );
    let ranking = embed("/v2/rerank", json!({ "query": "q", "documents": ["a"] })).ok();
    assert_eq!(ranking["meta"]["tokens"]["input_tokens"], 3);

    let asked = upstream.requests().len();
    for (changes, param) in [
        (json!({ "truncate": "START" }), "truncate"),
        (json!({ "embedding_types": ["int8"] }), "embedding_types[0]"),
        (json!({ "images": ["data:,"] }), "images"),
    ] {
        let reply = embed("/v2/embed", changes);
        let error = reply.error(400, "unsupported_parameter");
        assert_eq!(error["param"], param);
        assert_eq!(serde_json::from_str::<Value>(&reply.body).unwrap()["message"], error["message"]);
    }
    assert_eq!(upstream.requests().len(), asked);
}

#[test]
fn an_upstream_that_is_vllm_is_asked_to_truncate_unless_the_request_says_otherwise() {
    let upstream = encoder();
    for (setting, path, changes, expected) in [
        ("", "/v1/rerank", json!({}), Value::Null),
        ("", "/v2/rerank", json!({}), json!(-1)),
        ("", "/v1/embed", json!({}), json!(-1)),
        ("", "/v1/embeddings", json!({ "truncate": true }), json!(-1)),
        ("truncate = true", "/v1/embeddings", json!({}), json!(-1)),
        ("truncate = true", "/v1/embeddings", json!({ "truncate": false }), Value::Null),
        ("truncate = true", "/v1/embeddings", json!({ "truncate_prompt_tokens": 9 }), json!(9)),
        ("truncate = true", "/v2/embed", json!({ "truncate": "NONE" }), Value::Null),
    ] {
        let request = json!({ "model": "hosted", "input": "a", "texts": ["a"], "query": "q", "documents": ["a"] });
        serve(&[&upstream], ", kind = 'vllm'", setting).client.post(path, &merged(request, &changes)).ok();
        assert_eq!(last_body(&upstream)["truncate_prompt_tokens"], expected, "{setting} {path} {changes}");
    }
}

#[test]
fn cl100k_ids_are_decoded_under_an_openai_name_unless_the_model_is_openais() {
    let upstream = encoder();
    let openai = format!("[models.text-embedding-3-large]\nupstream = '{}'", upstream.url);
    let server = serve(&[&upstream], "", &format!("aliases = ['text-embedding-ada-002']\n{openai}"));
    let embed = |path, model, input: &Value| server.client.post(path, &json!({ "model": model, "input": input }));
    let (ids, text) = (json!([[9906, 1917]]), json!(["Hello world"]));
    for (path, model, input, expected) in [
        ("/v1/embeddings", "text-embedding-ada-002", &ids, &text),
        ("/openai/deployments/hosted/embeddings", "text-embedding-3-small", &json!([9906]), &json!(["Hello"])),
        ("/v1/embeddings", "text-embedding-3-large", &ids, &ids),
        ("/v1/embeddings", "hosted", &ids, &ids),
    ] {
        embed(path, model, input).ok();
        assert_eq!(last_body(&upstream)["input"], *expected, "{model}");
    }
    // The second is 128 spaces, over and over.
    for (input, cause) in [(json!([[200_000]]), "200000"), (json!(vec![58_040; 1_000]), "32 bytes")] {
        let error = embed("/v1/embeddings", "text-embedding-ada-002", &input).error(400, "invalid_value");
        assert!(error["message"].to_string().contains(cause), "{error}");
    }
}
