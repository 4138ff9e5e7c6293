//! Speculation, as clients and operators see it.

use aloft_testkit::http::Client;
use aloft_testkit::tiny;
use serde_json::{Value, json};

use crate::process::{POOL, Serving, aloft, project};

fn accepted_tokens(server: &Serving, model: &str) -> f64 {
    let (metrics, name) =
        (server.admin.get("/metrics").body, format!("aloft_accepted_draft_tokens_total{{model=\"{model}\""));
    metrics
        .lines()
        .filter(|line| line.starts_with(&name))
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

fn ask(client: &Client, model: &str, settings: &Value) -> Value {
    let request =
        json!({ "model": model, "prompt": "abc", "max_tokens": 200, "seed": 3, "ignore_eos": true, "logprobs": 2 });
    let mut reply = client.post("/v1/completions", &tiny::merged(request, settings)).ok();
    json!([reply["choices"].take(), reply["usage"]["completion_tokens"].take()])
}

#[test]
fn it_changes_no_answer_shows_in_the_metrics_and_can_be_turned_off() {
    // A step must take long enough for drafts to pay.
    let (large, small) =
        (tiny::folder(&json!({ "hidden_size": 256, "intermediate_size": 2048 }), 0), tiny::folder(&json!({}), 0));
    let model = |name: &str, more: &str| format!("[models.{name}]\nsource = {:?}\n{more}\n", large.path());
    let models = [
        model("on", ""),
        model("off", "speculation = 'off'"),
        model("drafted", &format!("draft = {:?}", small.path())),
    ];
    let project =
        project(&format!("[cache]\nsize = 0\n{}[pools.local]\nthreads = 1\nmemory = '256 MiB'\n", models.concat()));
    let server = Serving::start(project.path(), &[]);
    let off = server.client.with_header("x-aloft-speculation", "off");
    (0..2).for_each(|_| drop(ask(&off, "on", &json!({}))));
    assert_eq!(accepted_tokens(&server, "on"), 0.0);

    let text = ask(&off, "on", &json!({}))[0][0]["text"].take();
    let stop = String::from_iter(text.as_str().unwrap().chars().skip(90).take(3));
    for settings in
        [json!({}), json!({ "stop": stop }), json!({ "n": 2, "presence_penalty": 1 }), json!({ "temperature": 0 })]
    {
        let expected = ask(&server.client, "off", &settings);
        for model in ["on", "on", "drafted"] {
            assert_eq!(ask(&server.client, model, &settings), expected, "{model} {settings}");
        }
    }
    assert!(accepted_tokens(&server, "on") > 0.0 && accepted_tokens(&server, "off") == 0.0);
    let bad = server.client.with_header("x-aloft-speculation", "maybe");
    assert_eq!(bad.post("/v1/completions", &json!({ "model": "on", "prompt": "a" })).status, 400);
}

#[test]
fn a_draft_with_another_tokenizer_is_refused() {
    let (draft, mut tokenizer) = (tiny::folder(&json!({}), 0), tiny::tokenizer());
    tokenizer["model"]["vocab"]
        .as_object_mut()
        .unwrap()
        .values_mut()
        .for_each(|id| *id = (258 - id.as_u64().unwrap()).into());
    tiny::write_json(draft.path(), "tokenizer.json", &tokenizer);
    let project = project(&format!("[models.m]\nsource = '.'\ndraft = {:?}\n{POOL}", draft.path()));
    let output = aloft(project.path(), &["check"]).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("its tokenizer is not the model's"), "{output:?}");
}
