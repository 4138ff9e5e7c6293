//! LoRA adapters, as an operator sets them up.

use std::fs;

use aloft_testkit::{eventually, signal, tiny};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{POOL, Serving, WORKERS, aloft, json_of, project};

const BASE: &str = "[cache]\nsize = 0\n[models.m]\nsource = '.'\n";

fn tables(adapters: &[TempDir]) -> String {
    let table =
        |(index, own): (usize, &TempDir)| format!("[models.a{index}]\nbase = 'm'\nadapter = {:?}\n", own.path());
    adapters.iter().enumerate().map(table).collect()
}

fn request(model: &str, max_tokens: usize) -> Value {
    let prompt = "A prompt that is long enough to fill some pages of the prefix cache";
    json!({ "model": model, "prompt": prompt, "temperature": 0, "max_tokens": max_tokens, "ignore_eos": true, "logprobs": 1 })
}

/// The fingerprint, and the answer.
fn said(reply: &Value) -> (Value, Value) {
    (reply["system_fingerprint"].clone(), reply["choices"].clone())
}

fn ask(server: &Serving, model: &str) -> Value {
    server.client.post("/v1/completions", &request(model, 20)).ok()
}

#[test]
fn more_adapters_than_fit_share_their_base_and_each_has_its_own_answers_cache_and_bill() {
    let adapters = [1, 2, 3, 4, 5].map(|seed| tiny::adapter(&json!({}), seed));
    // Each takes about 3 KiB.
    let project = project(&format!("{BASE}adapter_memory = '8 KiB'\n{}{POOL}", tables(&adapters)));
    let (server, names) = (Serving::start(project.path(), &[]), ["m", "a0", "a1", "a2", "a3", "a4"]);
    let alone = names.map(|name| ask(&server, name));
    for (index, reply) in alone.iter().enumerate() {
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
        let (fingerprint, answer) = said(reply);
        assert!(alone[..index].iter().map(said).all(|other| other.0 != fingerprint && other.1 != answer));
    }
    let begun = [names; 4].concat().into_iter().map(|name| server.client.begin("/v1/completions", &request(name, 20)));
    for (pending, expected) in Vec::from_iter(begun).into_iter().zip(alone.iter().cycle()) {
        assert_eq!(said(&pending.finish().ok()), said(expected));
    }
    assert_eq!(server.client.get("/v1/models").ok()["data"].as_array().unwrap().len(), names.len());
    assert_eq!(server.workers("ready", 1)[0]["models"], json!(["m"]));
    server.stop();

    let rows = json_of(project.path(), &["cost", "--by", "model"])["rows"].take();
    for name in names {
        let row = rows.as_array().unwrap().iter().find(|row| row["model"] == name).unwrap();
        assert!(row["requests"] == 5 && row["used_nano_usd"].as_u64() > Some(0), "{row}");
    }
}

#[test]
fn a_reload_adds_and_swaps_adapters_and_the_base_keeps_its_cache() {
    let (adapters, retrained) = ([1, 2].map(|seed| tiny::adapter(&json!({}), seed)), tiny::adapter(&json!({}), 2));
    let project = project(&format!("{BASE}{POOL}"));
    let server = Serving::start(project.path(), &[]);
    let base = ask(&server, "m");
    fs::write(project.path().join("models.toml"), format!("{BASE}{}{POOL}", tables(&adapters))).unwrap();
    server.admin.post("/admin/reload", &json!({})).ok();
    let [first, second] = ["a0", "a1"].map(|name| said(&ask(&server, name)));

    let weights = |folder: &TempDir| folder.path().join("adapter_model.safetensors");
    fs::copy(weights(&retrained), weights(&adapters[0])).unwrap();
    server.admin.post("/admin/reload", &json!({})).ok();
    assert!(said(&ask(&server, "a0")) == second && first != second);
    let again = ask(&server, "m");
    assert_eq!(said(&again), said(&base));
    assert!(again["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() >= Some(48), "{again}");
}

#[test]
fn an_adapters_requests_go_to_the_worker_that_has_it_and_fail_over_unchanged() {
    let adapters = [tiny::adapter(&json!({}), 1)];
    let pool = format!("[pools.spot]\nprovider = 'process'\nmin_machines = 2\n{WORKERS}");
    let project = project(&format!("{BASE}min_replicas = 2\n{}{pool}", tables(&adapters)));
    let server = Serving::start(project.path(), &[]);
    eventually(|| server.workers("ready", 2).iter().all(|worker| worker["models"] == json!(["m"])).then_some(()));
    let short = |number| json!({ "model": "a0", "prompt": format!("{number}"), "max_tokens": 2 });
    let worker_of = |number| server.client.post("/v1/completions", &short(number)).header("x-aloft-worker").to_owned();
    let chosen = worker_of(0);
    assert!((1..8).all(|number| worker_of(number) == chosen));

    let expected = said(&server.client.post("/v1/completions", &request("a0", 300)).ok());
    let workers = server.workers("ready", 2);
    let pid = workers.iter().find(|worker| worker["id"] == *chosen).unwrap()["instance"].as_str().unwrap();
    assert!(signal(pid, "STOP"));
    assert_eq!(said(&server.client.post("/v1/completions", &request("a0", 300)).ok()), expected);
    assert!(server.decided("lost").len() == 1 && worker_of(9) != chosen);
    signal(pid, "KILL");
    server.stop();
}

#[test]
fn an_adapter_outlives_its_folder_and_falls_back_if_it_cannot_be_loaded() {
    let adapters = [1, 2].map(|seed| tiny::adapter(&json!({}), seed));
    let project = project(&format!("{BASE}{}fallback = 'm'\n{POOL}", tables(&adapters)));
    let server = Serving::start(project.path(), &[]);
    drop(adapters);
    assert_ne!(said(&ask(&server, "a0")), said(&ask(&server, "m")));
    fs::remove_dir_all(project.path().join(".aloft/adapters")).unwrap();
    assert_eq!(ask(&server, "a1")["model"], "m");
}

#[test]
fn check_refuses_by_name_what_would_not_run_as_in_peft() {
    let refusal = |base: &str, changes: Value| {
        let adapters = [tiny::adapter(&changes, 1)];
        let project = project(&format!("{base}{}{POOL}", tables(&adapters)));
        let output = aloft(project.path(), &["check"]).output().unwrap();
        assert!(!output.status.success(), "{changes}");
        String::from_utf8(output.stderr).unwrap()
    };
    let (other, wider) = (tiny::folder(&json!({}), 7), tiny::folder(&json!({ "intermediate_size": 64 }), 0));
    let shorter = tiny::folder(&json!({ "num_hidden_layers": 1 }), 0);
    let on = |folder: &TempDir| format!("[models.m]\nsource = {:?}\n", folder.path());
    for (base, changes, cause) in [
        (BASE.into(), json!({ "use_dora": true }), "`use_dora` is true"),
        (BASE.into(), json!({ "bias": "all" }), "`bias`"),
        (BASE.into(), json!({ "peft_type": "IA3" }), "`peft_type`"),
        (BASE.into(), json!({ "init_lora_weights": "pissa" }), "`init_lora_weights`"),
        (BASE.into(), json!({ "a_key_of_next_year": 1 }), "`a_key_of_next_year`"),
        (BASE.into(), json!({ "rank_pattern": { "q_proj": 8 } }), "a rank of 8"),
        (BASE.into(), json!({ "target_modules": ["q_proj"] }), "`target_modules` leaves out"),
        (BASE.into(), json!({ "base_model_name_or_path": other.path() }), "made for another base"),
        (on(&wider), json!({}), "made for another base"),
        (on(&shorter), json!({}), "a base with more layers"),
        (format!("{BASE}adapter_memory = '1 KiB'\n"), json!({}), "its largest adapter needs"),
    ] {
        let message = refusal(&base, changes);
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn verify_says_how_far_an_adapter_is_from_its_base() {
    let adapters = [tiny::adapter(&json!({}), 1)];
    let project = project(&format!("{BASE}{}{POOL}", tables(&adapters)));
    let report = json_of(project.path(), &["verify", "a0"]);
    assert!(report["reference"]["model"] == "m" && report["rows"][0]["model"] == "a0", "{report}");
    assert!(report["rows"][0]["divergence"].as_f64() > Some(0.1) && report["recommended"].is_null(), "{report}");
}
