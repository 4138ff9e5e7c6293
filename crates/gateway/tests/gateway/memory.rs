//! How a worker's memory is shared among the models that are loaded on it.

use aloft_testkit::eventually;
use aloft_testkit::tiny::merged;
use serde_json::{Value, json};

use crate::harness::{COMPLETIONS, Server, completion};

const MIB: u64 = 1 << 20;
/// The tiny model's longest context, and the KV cache that holds it.
const CONTEXT: u64 = 4096;
const CONTEXT_BYTES: u64 = 864 << 10;

fn idle_models(count: usize) -> String {
    (0..count).map(|number| format!("[models.idle{number}]\nsource = 'unused'\nmin_replicas = 0\n")).collect()
}

fn kv_bytes(server: &Server) -> u64 {
    let memory = &server.status()["workers"][0]["memory"];
    memory["kv_used_bytes"].as_u64().unwrap() + memory["kv_free_bytes"].as_u64().unwrap()
}

fn context(server: &Server) -> Value {
    server.client.get("/v1/models/m").ok()["max_model_len"].take()
}

/// Room for the weights and scratch of two models, and for one and a quarter contexts.
fn tight_memory() -> u64 {
    let memory = &Server::with_memory(16 * MIB, "").status()["workers"][0]["memory"];
    2 * (memory["weights_bytes"].as_u64().unwrap() + memory["scratch_bytes"].as_u64().unwrap()) + CONTEXT_BYTES * 5 / 4
}

fn decisions(server: &Server, action: &str) -> Vec<Value> {
    server.status()["decisions"].as_array().unwrap().iter().filter(|each| each["action"] == action).cloned().collect()
}

#[test]
fn unloaded_models_take_neither_kv_cache_nor_context() {
    let (alone, among_many) = (Server::with_memory(16 * MIB, ""), Server::with_memory(16 * MIB, &idle_models(15)));
    assert_eq!((kv_bytes(&among_many), context(&among_many)), (kv_bytes(&alone), json!(CONTEXT)));
}

#[test]
fn models_whose_full_contexts_do_not_fit_together_are_resident_together_and_each_can_use_all_of_its_own() {
    let server = Server::with_memory(tight_memory(), &format!("[cache]\nsize = 0\n{}", idle_models(1)));
    assert_eq!(context(&server), CONTEXT);
    let long = json!({ "prompt": "p".repeat(2_300), "max_tokens": 500 });
    let alone = server.complete(long.clone()).texts();

    for model in ["idle0", "m", "idle0"] {
        server.complete(json!({ "model": model })).ok();
    }
    assert_eq!(server.status()["workers"][0]["models"], json!(["m", "idle0"]));
    assert!(decisions(&server, "unload").is_empty());

    // It starts in the half of the KV cache that `m` has been left with, and outgrows it.
    assert_eq!(server.complete(long).texts(), alone);
    server.complete(json!({ "prompt": "q".repeat(4_000) })).ok();
}

#[test]
fn a_failed_resize_is_reported_and_fails_no_request() {
    let server = Server::with_memory(16 * MIB, &format!("[cache]\nsize = 0\n{}", idle_models(1)));
    server.model().fail_next_resize();
    for model in ["idle0", "m"] {
        server.complete(json!({ "model": model })).ok();
    }
    let reason = eventually(|| decisions(&server, "failed").pop())["reason"].to_string();
    assert!(reason.contains("`m`") && reason.contains("KV cache") && reason.contains("scripted fault"), "{reason}");
}

#[test]
fn a_stream_that_outgrows_its_kv_cache_and_its_neighbours_both_finish() {
    // The context of `m` takes the memory that the other's weights have.
    let settings = format!("[cache]\nsize = 0\n{}", idle_models(1));
    let server = Server::with_memory(tight_memory() - CONTEXT_BYTES / 2, &settings);
    let long = json!({ "prompt": "p".repeat(1_000), "max_tokens": 1_300 });
    let alone = server.complete(long.clone()).texts();
    let begin = |changes| server.client.begin(COMPLETIONS, &completion(merged(changes, &json!({ "stream": true }))));
    let neighbour = begin(json!({ "model": "idle0", "max_tokens": 1_000, "n": 4 }));
    assert_eq!(begin(long).finish().texts(), alone);
    assert!(neighbour.finish().texts().iter().all(|text| text.len() == 1_000));
}
