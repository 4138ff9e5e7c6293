use serde_json::json;

use crate::harness::{COMPLETIONS, Server, completion};

const WORKLOADS: &str = "[workloads.search]\n[workloads.ads]";

#[test]
fn once_a_key_has_existed_keys_are_required_and_revoking_works_at_once() {
    let server = Server::babbling(&format!("{WORKLOADS}\n[server]\nallow_unauthenticated = true"));
    server.client.with_key("anything").get("/v1/models").ok();
    let created = server.admin.post("/admin/keys", &json!({ "workload": "search", "name": "staging" })).ok();
    let (key, id) = (created["key"].as_str().unwrap(), created["id"].as_str().unwrap());

    for stranger in [server.client.clone(), server.client.with_key("anything"), server.admin.clone()] {
        stranger.get("/v1/models").error(401, "invalid_api_key");
        stranger.post(COMPLETIONS, &completion(json!({}))).error(401, "invalid_api_key");
        assert_eq!([stranger.get("/health").status, stranger.get("/ready").status], [200, 200]);
    }
    server
        .client
        .with_header("x-api-key", key)
        .with_header("host", "gateway.example.com")
        .post(COMPLETIONS, &completion(json!({})))
        .ok();
    assert_eq!(server.sql("SELECT workload || ' ' || key_id FROM requests"), [format!("search {id}")]);
    let listed = server.admin.get("/admin/keys");
    assert!(listed.ok()["keys"][0]["name"] == "staging" && !listed.body.contains(key));
    assert!(!server.sql("SELECT hash FROM api_keys")[0].contains(&key[key.len() - 16..]));

    server.admin.send("DELETE", &format!("/admin/keys/{id}"), b"").finish().ok();
    server.admin.send("DELETE", "/admin/keys/0123456789ab", b"").finish().error(404, "not_found");
    let refusals = |server: &Server| {
        [server.client.with_key(key), server.client.clone()].map(|client| client.get("/v1/models").status)
    };
    assert_eq!(refusals(&server), [401, 401]);
    assert_eq!(refusals(&server.restarted(WORKLOADS)), [401, 401]);
}

#[test]
fn the_admin_api_takes_only_the_admin_key_and_names_what_is_wrong() {
    let server = Server::babbling(WORKLOADS);
    for client in [server.client.clone(), server.client_of("search")] {
        for (method, path) in [
            ("GET", "keys"),
            ("POST", "keys"),
            ("DELETE", "keys/1"),
            ("GET", "workloads"),
            ("POST", "overrides"),
            ("GET", "cost"),
        ] {
            client.send(method, &format!("/admin/{path}"), b"").finish().error(401, "invalid_api_key");
        }
    }
    assert!(
        server.admin.post("/admin/keys", &json!({ "workload": "serch" })).error(404, "not_found")["message"]
            .to_string()
            .contains("search")
    );
    server.admin.post("/admin/keys", &json!({ "workload": "ads", "name": "a\nb" })).error(400, "invalid_value");
    server.admin.post("/admin/keys", &json!({ "team": "ads" })).error(400, "invalid_json");
    server.admin.post("/admin/overrides", &json!({ "workload": "ads", "usd": 1 })).error(400, "invalid_value");
    for query in ["by=colour", "since=soon", "form=csv"] {
        server.admin.get(&format!("/admin/cost?{query}")).error(400, "invalid_value");
    }
}

#[test]
fn a_key_whose_workload_has_left_the_registry_is_refused() {
    let server = Server::babbling(WORKLOADS);
    let created = server.admin.post("/admin/keys", &json!({ "workload": "ads" })).ok();
    server.restarted("").client.with_key(created["key"].as_str().unwrap()).get("/v1/models").error(403, "forbidden");
}

#[test]
fn workloads_share_neither_answers_nor_prefixes() {
    let server = Server::babbling(WORKLOADS);
    let [search, same_workload, ads] = ["search", "search", "ads"].map(|workload| server.client_of(workload));
    let seen = [search, ads, same_workload].map(|client| {
        let reply = client.post(COMPLETIONS, &completion(json!({ "prompt": "p".repeat(200) })));
        format!("{} {}", reply.header("x-aloft-cache"), reply.ok()["usage"]["prompt_tokens_details"]["cached_tokens"])
    });
    assert_eq!(seen, ["miss 0", "miss 0", "hit 200"]);
}

#[test]
fn a_clients_salt_divides_its_workloads_answers_and_prefixes() {
    let server = Server::babbling("");
    let seen = [("a", 1), ("b", 1), ("a", 2)].map(|(salt, max_tokens)| {
        let reply = server.complete(json!({ "prompt": "p".repeat(200), "cache_salt": salt, "max_tokens": max_tokens }));
        reply.ok()["usage"]["prompt_tokens_details"]["cached_tokens"].take()
    });
    assert_eq!(seen, [0, 0, 192]);
}

#[test]
fn a_revocation_holds_on_a_full_disk_and_is_saved_when_there_is_room() {
    let server = Server::babbling("");
    let created = server.admin.post("/admin/keys", &json!({ "workload": "default" })).ok();
    server.sql("CREATE TRIGGER full BEFORE UPDATE ON api_keys BEGIN SELECT RAISE(ABORT, 'disk is full'); END");
    let refusal =
        server.admin.send("DELETE", &format!("/admin/keys/{}", created["id"].as_str().unwrap()), b"").finish();
    assert!(refusal.error(503, "ledger_unavailable")["message"].to_string().contains("not saved"));
    server.client.with_key(created["key"].as_str().unwrap()).get("/v1/models").error(401, "invalid_api_key");
    server.sql("DROP TRIGGER full");
    aloft_testkit::eventually(|| server.sql("SELECT id FROM api_keys WHERE revoked_at IS NOT NULL").pop());
}
