//! Real encoders, through the real server, against sentence-transformers.

use aloft_testkit::reference::{self, EMBEDDER, RERANKER};
use aloft_testkit::{fixture, read_json};
use base64::Engine;
use serde_json::{Value, from_value, json};
use tempfile::TempDir;

use crate::process::{Serving, json_of, project};

fn serve(precision: &str) -> (Serving, TempDir, Value) {
    let model = |name, repo| {
        reference::checkpoint(repo);
        format!("[models.{name}]\nsource = '{repo}'\nprecision = '{precision}'\n")
    };
    let project = project(&format!(
        "[pools.local]\nhourly_usd = 1\n{}{}[models.chat]\nsource = '.'",
        model("embed", EMBEDDER),
        model("rank", RERANKER)
    ));
    (Serving::start(project.path(), &[]), project, read_json(&fixture("minilm.json")))
}

fn vectors(reply: &Value) -> Vec<Vec<f32>> {
    let data = reply["data"].as_array().unwrap().iter().enumerate();
    data.map(|(index, item)| (item["index"] == index).then(|| from_value(item["embedding"].clone()).unwrap()).unwrap())
        .collect()
}

#[test]
#[ignore = "needs real weights"]
fn embeddings_and_scores_are_those_of_the_reference() {
    for (precision, least_cosine, most_score_error) in [("q8", 0.999, 0.1), ("f32", 0.999_99, 0.001)] {
        let (server, _project, expected) = serve(precision);
        let reply = server.client.post("/v1/embeddings", &json!({ "model": "embed", "input": expected["texts"] })).ok();
        for (ours, theirs) in
            vectors(&reply).iter().zip(from_value::<Vec<Vec<f32>>>(expected["embeddings"].clone()).unwrap())
        {
            // Both have unit length.
            let cosine: f32 = ours.iter().zip(theirs).map(|(a, b)| a * b).sum();
            println!("{precision}: cosine {cosine}");
            assert!((least_cosine..1.000_1).contains(&cosine));
        }

        let mut request =
            json!({ "model": "rank", "query": expected["query"], "documents": expected["texts"], "raw_scores": true });
        let results = server.client.post("/v1/rerank", &request).ok()["results"].take();
        assert_eq!(results.as_array().unwrap().len(), 4);
        for result in results.as_array().unwrap() {
            let error = result["relevance_score"].as_f64().unwrap()
                - expected["scores"][result["index"].as_u64().unwrap() as usize].as_f64().unwrap();
            println!("{precision}: score error {error}");
            assert!(error.abs() < most_score_error);
        }
        (request["raw_scores"], request["top_n"], request["return_documents"]) = (false.into(), 1.into(), true.into());
        let best = server.client.post("/v2/rerank", &request).ok()["results"].take();
        assert!(
            best[1].is_null()
                && best[0]["document"]["text"] == expected["texts"][2]
                && (0.9..1.0).contains(&best[0]["relevance_score"].as_f64().unwrap())
        );
    }
}

#[test]
#[ignore = "needs real weights"]
fn each_input_is_cached_by_itself_and_bad_ones_are_refused_by_name() {
    let (server, project, _) = serve("q8");
    let embed = |changes: Value| {
        server.client.post("/v1/embeddings", &aloft_testkit::tiny::merged(json!({ "model": "embed" }), &changes))
    };
    let [alone, among, again] =
        [json!("b"), json!(["a", "b", "c"]), json!(["c", "a"])].map(|input| embed(json!({ "input": input })));
    let cached = |reply: &aloft_testkit::http::Reply| {
        (reply.header("x-aloft-cache").to_owned(), reply.ok()["usage"]["prompt_tokens_details"]["cached_tokens"].take())
    };
    assert_eq!(
        [&alone, &among, &again].map(cached),
        [("miss".into(), json!(0)), ("miss".into(), json!(3)), ("hit".into(), json!(6))]
    );
    let [a, b, c] = &vectors(&among.ok())[..] else { panic!() };
    assert!(vectors(&again.ok()) == [c.clone(), a.clone()] && again.ok()["usage"]["cost"] == 0.0);
    assert!(json_of(project.path(), &["cost"])["rows"][0]["cache_hits"] == 1);

    // Computed afresh among 2,047 others, it has the same bits.
    let many: Vec<String> =
        (0..2_048).map(|number| if number == 1_000 { "b".into() } else { number.to_string() }).collect();
    let fresh = server
        .client
        .with_header("cache-control", "no-store")
        .post("/v1/embeddings", &json!({ "model": "embed", "input": many, "encoding_format": "base64" }));
    let bytes =
        base64::prelude::BASE64_STANDARD.decode(fresh.ok()["data"][1_000]["embedding"].as_str().unwrap()).unwrap();
    assert!(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).eq(b.iter().copied()));
    let short = vectors(&embed(json!({ "input": "b", "dimensions": 8 })).ok()).remove(0);
    assert!(short.len() == 8 && (short.iter().map(|value| value * value).sum::<f32>() - 1.0).abs() < 1e-5);

    let long = "word ".repeat(600);
    assert_eq!(embed(json!({ "input": long, "truncate": true })).ok()["usage"]["prompt_tokens"], 256);
    for (changes, code, complaint) in [
        (
            json!({ "input": ["a", long] }),
            "context_length_exceeded",
            "`input[1]`: this model's maximum context length is 256 tokens, but the input has 602",
        ),
        (json!({ "input": [[9906, 1917]] }), "unsupported_parameter", "check_embedding_ctx_length=False"),
        (json!({ "input": ["a", ""] }), "invalid_value", "`input[1]` is empty"),
        (json!({ "input": [] }), "invalid_value", "from 1 to 2048"),
        (json!({ "input": "a", "dimensions": 385 }), "invalid_value", "from 1 to 384"),
        (json!({ "input": "a", "model": "chat" }), "unsupported_parameter", "/v1/chat/completions"),
        (json!({ "input": "a", "model": "rank" }), "unsupported_parameter", "/v1/rerank"),
    ] {
        assert!(embed(changes).error(400, code)["message"].as_str().unwrap().contains(complaint), "{complaint}");
    }
}
