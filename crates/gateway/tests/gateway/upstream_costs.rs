//! What an upstream's requests and servers cost.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use aloft_testkit::eventually;
use aloft_testkit::upstream::{Behaviour, FakeUpstream, completion};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::harness::{CHAT, METRICS_KEY};
use crate::upstreams::{BY_TOKEN, ask, hosted, serve, servers};

fn reporting(usage: Value) -> FakeUpstream {
    let mut reply = completion(json!({ "content": "Hello" }), "stop");
    reply["usage"] = usage;
    FakeUpstream::scripted(move |exchange| exchange.json(200, &reply))
}

#[test]
fn reasoning_that_is_left_out_of_the_output_is_billed() {
    let details = json!({ "reasoning_tokens": 900 });
    let usage = json!({ "prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 915, "completion_tokens_details": details });
    let usage = ask(&serve(&[&reporting(usage)], "", BY_TOKEN), json!({})).ok()["usage"].take();
    assert!(usage["completion_tokens"] == 905 && usage["total_tokens"] == 915 && usage["cost"] == 0.00907, "{usage}");
}

#[test]
fn cached_tokens_have_their_own_price_and_save_only_what_that_takes_off() {
    let usage = json!({ "prompt_tokens": 100_000, "completion_tokens": 0, "prompt_tokens_details": { "cached_tokens": 90_000 } });
    let upstream = reporting(usage);
    for (price, cost, saving) in [("", 0.2, 0.0), ("cached_input_usd_per_million = 0.2", 0.038, 0.162)] {
        let server = serve(&[&upstream], "", &format!("{BY_TOKEN}\n{price}"));
        assert_eq!(ask(&server, json!({})).ok()["usage"]["cost"], cost);
        let bill = server.admin.get("/admin/cost").ok();
        let figures = ["used_usd", "prefix_cache_saved_usd", "response_cache_saved_usd"].map(|key| &bill[key]);
        assert_eq!(figures, [cost, saving, 0.0]);
    }
}

#[test]
fn an_hourly_server_is_one_machine_however_many_models_name_it() {
    let upstream = FakeUpstream::start(Behaviour::Answers);
    let terms = "hourly_usd = 360\ntier = 'spot'";
    let audit_at = (Timestamp::now() + Duration::from_secs(10)).strftime("%T");
    let adapter = format!("[models.adapter]\nupstream = '{}/'\n{terms}", upstream.url);
    let server = serve(&[&upstream], "", &format!("{terms}\n{adapter}\n[fleet]\naudit_at = '{audit_at}'"));
    let [base, adapter] = ["hosted", "adapter"].map(|model| ask(&server, json!({ "model": model })));
    assert_eq!(base.header("x-aloft-worker"), adapter.header("x-aloft-worker"));

    let (status, audit) = (server.status(), server.admin.get("/admin/audit").ok());
    assert_eq!([&status["hourly_usd"], &audit["hourly_usd"], &status["upstream_hourly_usd"]], [3960.0, 3960.0, 360.0]);
    assert!(audit["machines"][1]["tier"] == "spot" && audit["machines"][1]["instance"] == upstream.url, "{audit}");
    let metrics = server.client.with_key(METRICS_KEY).get("/metrics").body;
    for line in
        ["aloft_fleet_hourly_usd 3960", "aloft_machines{pool=\"upstream:hosted\",state=\"ready\",tier=\"spot\"} 1"]
    {
        assert!(metrics.lines().any(|own| own == line), "{line}");
    }
    let pools = server.admin.get("/admin/cost").ok()["pools"].take();
    let billed: Vec<_> = pools.as_array().unwrap().iter().filter(|pool| pool["tier"] == "spot").collect();
    assert!(billed.len() == 1 && billed[0]["pool"] == "upstream:hosted", "{pools}");
    assert!(server.webhook.texts(1)[0].contains("Machines running: 2, at $3960.00 an hour"));
}

#[test]
fn a_drained_server_finishes_its_requests_gets_no_more_and_stops_costing() {
    let upstreams = [(); 2].map(|()| FakeUpstream::start(Behaviour::Stalls(1)));
    let server = serve(&upstreams.each_ref(), "", "hourly_usd = 360");
    let stream = server.client.begin(CHAT, &hosted(json!({ "stream": true })));
    let busy = usize::from(upstreams[0].requests().is_empty());
    let drain = |index: usize| {
        server.admin.delete(&format!("/admin/workers/{}", servers(&server)[index]["id"].as_str().unwrap())).ok()
    };
    drain(busy);
    upstreams[1 - busy].behave(Behaviour::Answers);
    assert_eq!([(); 3].map(|()| ask(&server, json!({})).status), [200; 3]);
    assert!(upstreams[busy].requests().len() == 1 && upstreams[busy].hang_ups() == 0);
    assert!(servers(&server)[busy]["state"] == "draining" && server.status()["upstream_hourly_usd"] == 720.0);

    drop(stream);
    eventually(|| (servers(&server)[busy]["state"] == "drained").then_some(()));
    assert_eq!(server.status()["upstream_hourly_usd"], 360.0);
    drain(1 - busy);
    ask(&server, json!({})).error(503, "no_worker");
    assert_eq!(server.client.get("/ready?model=hosted").status, 503);
}

#[test]
fn a_long_prompt_pays_for_more_of_an_hourly_server_than_a_short_one_beside_it() {
    let short_has_ended = Arc::new(Barrier::new(2));
    let held = Arc::clone(&short_has_ended);
    let upstream = FakeUpstream::scripted(move |exchange| {
        let mut reply = completion(json!({ "content": "Hello" }), "stop");
        let tokens = exchange.body["messages"][0]["content"].as_str().unwrap().len() / 4;
        reply["usage"] = json!({ "prompt_tokens": tokens, "completion_tokens": 1 });
        if tokens > 10 {
            held.wait();
        }
        exchange.json(200, &reply);
    });
    let server = serve(&[&upstream], "", "hourly_usd = 3600");
    let cost = |tokens: usize| {
        let messages = json!([{ "role": "user", "content": "word".repeat(tokens) }]);
        ask(&server, json!({ "messages": messages })).ok()["usage"]["cost"].as_f64().unwrap()
    };
    let (long, short) = std::thread::scope(|scope| {
        let long = scope.spawn(|| cost(30_000));
        eventually(|| upstream.requests().pop());
        let short = cost(10);
        short_has_ended.wait();
        (long.join().unwrap(), short)
    });
    assert!(short > 0.0 && long > short * 1_000.0, "{long} and {short}");
}
