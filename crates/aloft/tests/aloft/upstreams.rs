use std::path::Path;

use aloft_testkit::upstream::{Behaviour, FakeUpstream};
use serde_json::{Value, json};

use crate::process::{POOL, Serving, aloft, json_of, project, stdout};

fn ask(server: &Serving) -> u16 {
    let request = json!({ "model": "far", "messages": [{ "role": "user", "content": "hi" }] });
    server.client.post("/v1/chat/completions", &request).status
}

/// The error, if the edit is refused.
fn reload(folder: &Path, server: &Serving, registry: &str) -> Option<String> {
    std::fs::write(folder.join("models.toml"), registry).unwrap();
    let reply = server.admin.post("/admin/reload", &json!({}));
    (reply.status != 200).then(|| reply.error(422, "registry_refused")["message"].to_string())
}

#[test]
fn an_edit_is_rolled_back_when_a_trial_request_fails_and_only_then() {
    let upstream = FakeUpstream::scripted(|exchange| match (exchange.path, exchange.body["model"].as_str()) {
        ("/v1/models", _) => exchange.list_models(&["qwen", "llama"]),
        (_, Some("qwen" | "unlisted")) => exchange.hello(),
        (_, Some("busy")) => exchange.refuse(429, "slow down"),
        ("/v1/embeddings", Some("encoder")) => exchange.json(200, &json!({ "data": [{ "embedding": [1] }] })),
        (_, Some("encoder")) => exchange.refuse(400, "not a chat model"),
        (_, model) => exchange.refuse(404, &format!("The model `{}` does not exist.", model.unwrap())),
    });
    let registry =
        |model: &str| format!("[models.far]\nupstream = {{ url = '{}', model = '{model}' }}\n", upstream.url);
    let project = project(&registry("qwen"));
    let server = Serving::start(project.path(), &[]);

    let problem = reload(project.path(), &server, &registry("qwne")).unwrap();
    assert!(problem.contains("`qwne` does not exist") && problem.contains("its models are qwen, llama"), "{problem}");
    assert_eq!(ask(&server), 200);
    let problem = reload(project.path(), &server, &registry("encoder")).unwrap();
    assert!(problem.contains("use /v1/chat/completions") && problem.contains("only at /v1/embeddings"), "{problem}");
    for model in ["busy", "encoder", "unlisted"] {
        assert_eq!(reload(project.path(), &server, &registry(model)), None, "{model}");
    }
    let asked = upstream.requests().len();
    let with_a_price_and_a_new_name =
        registry("unlisted") + "hourly_usd = 1\n" + &registry("later").replace("far", "new");
    assert_eq!(reload(project.path(), &server, &with_a_price_and_a_new_name), None);
    assert_eq!(upstream.requests().len(), asked);
    server.stop();
}

#[test]
fn an_hourly_server_is_in_status_and_the_audit_keeps_its_bill_over_a_reload_and_returns_from_a_drain() {
    let upstream = FakeUpstream::start(Behaviour::Answers);
    let registry = format!(
        "{POOL}[fleet]\nmax_hourly_usd = 1\n[models.far]\nupstream = '{}'\nhourly_usd = 360\ntier = 'spot'\n",
        upstream.url
    );
    let project = project(&registry);
    let (folder, server) = (project.path(), Serving::start(project.path(), &[]));
    assert_eq!(ask(&server), 200);
    let own = || server.admin.get("/admin/status").ok()["upstreams"][0]["servers"][0].take();
    let id = own()["id"].as_str().unwrap().to_owned();
    let status = stdout(&mut aloft(folder, &["status"]));
    assert!(
        status.contains(&id) && status.contains("$360.00 for upstream servers, and $0.10 for pools, of at most $1.00"),
        "{status}"
    );
    assert!(stdout(&mut aloft(folder, &["audit"])).contains("In all $360.10 an hour"));

    assert_eq!(reload(folder, &server, &(registry.clone() + "max_queue = 1")), None);
    assert_eq!(own()["id"], id);
    stdout(&mut aloft(folder, &["drain", &id]));
    upstream.behave(Behaviour::Refuses(503));
    assert_eq!(reload(folder, &server, &registry), None);
    assert!(own()["state"] == "drained" && ask(&server) == 503);
    upstream.behave(Behaviour::Answers);
    assert_eq!(reload(folder, &server, &registry.replace("= 360", "= 36")), None);
    assert!(ask(&server) == 200 && json_of(folder, &["status"])["hourly_usd"] == 36.1);

    server.stop();
    assert_eq!(json_of(folder, &["audit"])["orphaned_hourly_usd"], 36.0);
}

#[test]
fn check_warns_of_each_upstream_setting_that_would_do_nothing() {
    let project = project(
        "[pools.local]\nhourly_usd = 1\n[workloads.w]\nbudget = { usd = 5 }\npriority = 'critical'\n[models]\n\
        base = { upstream = { url = 'http://a', kind = 'vllm' }, hourly_usd = 2 }\n\
        adapter = { upstream = { url = 'http://a', kind = 'vllm' }, hourly_usd = 1 }\n\
        free = { upstream = { url = 'http://b', headers = { api-key = 'x' }, query_env = { sig = 'ALOFT_UNSET' } }, tier = 'spot' }",
    );
    let report = json_of(project.path(), &["check"]);
    let warnings =
        |index: usize| report["upstreams"][index]["warnings"].as_array().unwrap().iter().map(Value::to_string);
    let expected: [&[&str]; 3] = [
        &[],
        &["billed once, as upstream:base"],
        &[
            "`headers.api-key` looks like a secret",
            "`query_env.sig`",
            "`tier` does nothing",
            "under [models.free]",
            "priorities",
        ],
    ];
    for (index, expected) in expected.into_iter().enumerate() {
        assert_eq!(warnings(index).count(), expected.len(), "{report}");
        assert!(warnings(index).zip(expected).all(|(warning, words)| warning.contains(words)), "{report}");
    }
    assert!(stdout(&mut aloft(project.path(), &["check"])).contains("  warning: budgets do not count its requests"));
}
