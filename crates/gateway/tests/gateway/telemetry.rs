use aloft_testkit::eventually;
use aloft_testkit::http::Client;
use serde_json::json;

use crate::harness::{METRICS_KEY, Server, chat};

/// The sum of the series that start with `name` and have `label`.
fn metric(client: &Client, name: &str, label: &str) -> f64 {
    let text = client.get("/metrics").body;
    let series = text.lines().filter(|line| line.starts_with(name) && line.contains(label));
    series.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum()
}

#[test]
fn the_metrics_count_what_clients_were_told() {
    let server = Server::babbling("[workloads.default]\nbudget = { usd = 1000 }");
    let usage = server.complete(json!({})).ok()["usage"].take();
    server.complete(json!({})).ok();
    server.complete(json!({ "model": "a client's \"own\" name" })).error(404, "model_not_found");
    let read = |name, label| metric(&server.client, name, label);
    eventually(|| (read("aloft_requests_total", "") == 3.0 && read("aloft_idle_usd_total", "") > 0.0).then_some(()));

    assert_eq!([read("aloft_requests_total", "\"ok\""), read("aloft_response_cache_total", "hit")], [2.0, 1.0]);
    assert_eq!([read("aloft_tokens_total", "output"), read("aloft_batch_sequences_count", "")], [32.0, 16.0]);
    assert_eq!([read("aloft_first_token_seconds_count", ""), read("aloft_machines", "reserved")], [1.0, 1.0]);
    assert_eq!(
        [read("aloft_used_usd_total", ""), read("aloft_budget_spent_usd", "")],
        [usage["cost"].as_f64().unwrap(); 2]
    );
    assert_eq!(read("aloft_worker_memory_bytes", ""), f64::from(64 << 20));
    assert!(
        read("aloft_busy_seconds_total", "writing") > 0.0 && !server.client.get("/metrics").body.contains("client's")
    );
}

#[test]
fn the_metrics_close_with_the_api_and_their_key_opens_nothing_else() {
    let server = Server::babbling("");
    server.client.with_header("host", "example.com").get("/metrics").error(401, "invalid_api_key");
    let (caller, monitor) = (server.client_of("default"), server.client.with_key(METRICS_KEY));
    assert_eq!(
        [&server.client, &caller, &monitor, &server.admin].map(|client| client.get("/metrics").status),
        [401, 401, 200, 200]
    );
    assert_eq!(["/admin/status", "/v1/models"].map(|path| monitor.get(path).status), [401; 2]);
}

#[test]
fn a_worker_says_what_it_lacks() {
    for (settings, tokens, limit) in [("batch_sequences = 1", 40, "seats"), ("", 400, "kv_cache")] {
        let server = Server::babbling(settings);
        server.complete(json!({ "n": 4, "temperature": 1, "max_tokens": tokens })).ok();
        eventually(|| (metric(&server.client, "aloft_limited_seconds_total", limit) > 0.0).then_some(()));
        let other = if limit == "seats" { "kv_cache" } else { "seats" };
        assert_eq!(metric(&server.client, "aloft_limited_seconds_total", other), 0.0);
    }
}

#[test]
fn the_playground_needs_the_admin_key_and_bills_the_workload_that_it_names() {
    let server = Server::babbling("[server]\nrequire_keys = true\n[workloads.search]");
    server.chat(json!({})).error(401, "invalid_api_key");
    server.client.post("/admin/playground", &chat(json!({}))).error(401, "invalid_api_key");
    server.admin.post("/admin/playground?workload=nobody", &chat(json!({}))).error(404, "not_found");
    let reply = server.admin.post("/admin/playground?workload=search", &chat(json!({ "max_tokens": 4 }))).ok();
    let row = server.admin.get("/admin/cost").ok()["rows"][0].take();
    assert_eq!([&row["workload"], &row["used_usd"]], [&json!("search"), &reply["usage"]["cost"]]);
}
