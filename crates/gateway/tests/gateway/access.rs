//! Who may ask for which model, keys' own limits and lives, and the admin API's roles.

use aloft_testkit::eventually;
use aloft_testkit::http::{Client, batch_input};
use serde_json::{Value, json};

use crate::harness::{CHAT, Server, chat};

const WORKLOADS: &str = "[workloads.search]\nbudget = { usd = 100 }\n[workloads.ads]";

fn create(server: &Server, fields: Value) -> (Client, String) {
    let created = server.admin.post("/admin/keys", &fields).ok();
    (server.client.with_key(created["key"].as_str().unwrap()), created["id"].as_str().unwrap().into())
}

fn ask(client: &Client, model: &str) -> u16 {
    client.post(CHAT, &chat(json!({ "model": model, "max_tokens": 2, "temperature": 1, "user": "u1" }))).status
}

fn column(list: &Value, field: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[test]
fn a_workload_has_only_its_own_models_on_every_route() {
    let server = Server::babbling(
        "[models.ab]\nsplit = { m = 1 }\n[workloads.one]\nmodels = ['org/alias']\n[workloads.two]\nmodels = ['ab']",
    );
    let [one, two] = ["one", "two"].map(|workload| server.client_of(workload));
    assert_eq!(
        [&one, &two].map(|client| ["m", "org/alias", "ab"].map(|model| ask(client, model))),
        [[200, 200, 404], [404, 404, 200]]
    );
    assert_eq!(column(&one.get("/v1/models").ok()["data"], "id"), ["m", "org/alias"]);
    let refusals = [
        two.get("/v1/models/m"),
        two.post("/tokenize", &json!({ "model": "m", "prompt": "hi" })),
        two.post("/v1/responses/input_tokens", &json!({ "model": "m", "input": "hi" })),
        two.post(CHAT, &chat(json!({ "model": "none" }))),
    ];
    for refusal in refusals {
        assert!(refusal.error(404, "model_not_found")["message"].as_str().unwrap().ends_with("it may use: ab"));
    }
    let (_, _, errors) = two.batch_outcome(&two.start_batch(CHAT, "24h", &batch_input(CHAT, [chat(json!({}))])));
    assert_eq!(errors[0]["response"]["body"]["error"]["code"], "model_not_found");
}

#[test]
fn a_keys_own_limits_spare_its_workload_and_outlive_a_rotation_and_a_restart() {
    let server = Server::babbling(WORKLOADS);
    let (limited, _) = create(&server, json!({ "workload": "search", "limits": { "requests_per_minute": 1 } }));
    let (poor, id) = create(&server, json!({ "workload": "search", "budget": { "usd": 1e-9 } }));
    assert_eq!(limited.get("/v1/models").header("x-ratelimit-limit-requests"), "1");
    assert_eq!(
        [&limited, &limited, &poor, &poor, &server.client_of("search")].map(|client| ask(client, "m")),
        [200, 429, 200, 429, 200]
    );

    let rotated = server.admin.post(&format!("/admin/keys/{id}/rotate"), &json!({})).ok();
    let refusal = |server: &Server| {
        server
            .client
            .with_key(rotated["key"].as_str().unwrap())
            .post(CHAT, &chat(json!({})))
            .error(429, "insufficient_quota")
    };
    assert!(refusal(&server)["message"].as_str().unwrap().starts_with("this API key has spent"));
    let server = server.restarted(WORKLOADS);
    refusal(&server);
    assert!(column(&server.admin.get("/admin/keys").ok()["keys"], "last_used_at").iter().all(Value::is_string));
}

#[test]
fn a_key_expires_and_so_does_one_that_was_rotated() {
    let server = Server::babbling(WORKLOADS);
    let (brief, _) = create(&server, json!({ "workload": "ads", "expires": "1s" }));
    let (old, id) = create(&server, json!({ "workload": "ads", "name": "prod" }));
    let rotate =
        |id: &str, overlap| server.admin.post(&format!("/admin/keys/{id}/rotate"), &json!({ "overlap": overlap }));
    let successor = rotate(&id, "1h").ok();
    let new = server.client.with_key(successor["key"].as_str().unwrap());
    assert_eq!([ask(&old, "m"), ask(&new, "m"), rotate(&id, "0").status], [200, 200, 409]);
    let third = rotate(successor["id"].as_str().unwrap(), "0").ok();
    assert!(third["name"] == "prod" && third["expires_at"].is_null() && ask(&new, "m") == 401);
    assert!(
        eventually(|| Some(brief.get("/v1/models")).filter(|reply| reply.status == 401)).body.contains("expired at")
    );
    for expires in ["yesterday", "2020-01-01", "3M", "99999999y"] {
        server.admin.post("/admin/keys", &json!({ "workload": "ads", "expires": expires })).error(400, "invalid_value");
    }
}

#[test]
fn a_viewer_changes_nothing_and_a_teams_viewer_sees_no_other_team() {
    let server = Server::babbling(WORKLOADS);
    let (finance, _) = create(&server, json!({ "role": "viewer" }));
    let (lead, _) = create(&server, json!({ "role": "viewer", "workload": "search" }));
    assert_eq!(ask(&server.client, "m"), 200, "only an API key closes the API");
    let ids = ["search", "ads"].map(|workload| {
        server.client_of(workload).post(CHAT, &chat(json!({ "max_tokens": 2 }))).header("x-request-id").to_owned()
    });
    assert_eq!(ask(&finance, "m"), 401);

    let document = server.client.get("/openapi.json").ok();
    for (path, methods) in document["paths"].as_object().unwrap().iter().filter(|(path, _)| path.starts_with("/admin"))
    {
        let path = path.replace("{id}", &ids[1]).replace("{name}", "ab");
        for method in methods.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let [all, own] = [&finance, &lead].map(|client| client.send(&method, &path, b"").finish());
            assert_eq!(all.status, if method == "GET" { 200 } else { 403 }, "{method} {path}");
            assert!([200, 403, 404].contains(&own.status) && (method == "GET" || own.status == 403), "{method} {path}");
            assert!(!own.body.contains("\"ads\"") && !own.body.contains("\"default\""), "{path}: {}", own.body);
        }
    }
    let [own, all] = [&lead, &finance].map(|client| client.get("/admin/cost").ok());
    assert_eq!([&own["requests"], &all["requests"], &own["billed_usd"]], [&json!(1), &json!(3), &own["allocated_usd"]]);
    assert_eq!(lead.get(&format!("/admin/requests/{}", ids[0])).ok()["attempts"], 1);
    assert_eq!(
        [
            lead.get("/admin/cost?where=workload=ads").status,
            lead.get("/metrics").status,
            finance.get("/metrics").status
        ],
        [403, 401, 200]
    );
}

#[test]
fn every_change_is_an_event_with_its_actor_and_no_secret() {
    let server = Server::babbling(WORKLOADS);
    let (dana, dana_id) = create(&server, json!({ "role": "admin", "name": "dana" }));
    let key = dana.post("/admin/keys", &json!({ "workload": "search" })).ok();
    ask(&server.client.with_key(key["key"].as_str().unwrap()), "m");
    dana.post("/admin/overrides", &json!({ "workload": "search", "usd": 5 })).ok();
    let pool = server.status()["pools"][0]["name"].take();
    dana.post("/admin/corrections", &json!({ "pool": pool, "since": "1h", "hourly_usd": 0, "reason": "a credit" }))
        .ok();
    assert_eq!(dana.get("/admin/workloads").ok()["workloads"][2]["budget"]["spent_usd"], 0.0);
    for path in ["corrections/1".into(), format!("keys/{dana_id}")] {
        dana.send("DELETE", &format!("/admin/{path}"), b"").finish().ok();
    }
    dana.get("/admin/events").error(401, "invalid_api_key");

    let events = server.admin.get("/admin/events");
    let actions = ["key.revoke", "correction.undo", "correction.create", "budget.override", "key.create", "key.create"];
    assert_eq!(column(&events.ok()["events"], "action"), actions);
    assert_eq!(column(&events.ok()["events"], "actor"), ["dana", "dana", "dana", "dana", "dana", "admin key"]);
    assert!(!events.body.contains(&key["key"].as_str().unwrap()[21..]));
    assert_eq!(server.admin.get("/admin/cost?by=user,key").ok()["rows"][0]["user"], "u1");
}

#[test]
fn a_budget_can_count_allocated_cost() {
    let server = Server::babbling("");
    ask(&server.client, "m");
    std::thread::sleep(std::time::Duration::from_secs(1));
    // The pool costs a dollar a second, and all of its idle time falls to the one workload.
    let server = server.restarted("[workloads.default]\nbudget = { usd = 0.9, counts = 'allocated' }");
    assert_eq!(ask(&server.client, "m"), 429);
    let budget = server.admin.get("/admin/workloads").ok()["workloads"][0]["budget"].take();
    assert!(
        budget["used_usd"].as_f64() < budget["allocated_usd"].as_f64() && budget["forecast_usd"].as_f64() > Some(0.9),
        "{budget}"
    );
}
