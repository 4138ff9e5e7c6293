use aloft_testkit::http::Pending;
use serde_json::{Value, json};

use crate::harness::{CHAT, COMPLETIONS, Server, chat, completion};

fn sampled() -> Value {
    completion(json!({ "temperature": 1, "stream": true }))
}

#[test]
fn requests_a_minute_are_limited_with_openais_headers() {
    let server = Server::babbling("[workloads.default]\nlimits = { requests_per_minute = 2 }");
    let replies = [(); 3].map(|()| server.complete(json!({})));
    assert_eq!(replies.each_ref().map(|reply| reply.header("x-ratelimit-remaining-requests")), ["1", "0", "0"]);
    assert_eq!(replies[0].header("x-ratelimit-limit-requests"), "2");
    assert!(
        replies[0].header("x-ratelimit-reset-requests").ends_with('s')
            && !replies[0].headers.contains_key("x-ratelimit-limit-tokens")
    );
    replies[2].error(429, "rate_limit_exceeded");
    assert!((1..=30).contains(&replies[2].header("retry-after").parse().unwrap()));
}

#[test]
fn tokens_are_set_aside_at_admission_and_what_was_not_used_comes_back() {
    let server = Server::babbling("[workloads.default]\nlimits = { tokens_per_minute = 100 }");
    assert_eq!(server.complete(json!({ "prompt": "p".repeat(101) })).header("x-should-retry"), "false");
    server.model().allow_until(0);
    let stops_at_once =
        completion(json!({ "max_tokens": 90, "stop": "a", "logit_bias": { "97": 100 }, "stream": true }));
    let holder = server.client.begin(COMPLETIONS, &stops_at_once);
    server.complete(json!({ "max_tokens": 80 })).error(429, "rate_limit_exceeded");
    server.model().allow_all();
    holder.finish().chunks();
    let reply = server.complete(json!({ "max_tokens": 80 }));
    assert!(reply.status == 200 && reply.header("x-ratelimit-remaining-tokens").parse::<u32>().unwrap() < 50);
}

#[test]
fn a_budget_for_two_requests_admits_two_of_twenty_at_once() {
    // A request of 2 + 16 tokens is expected to cost $0.018.
    let server = Server::babbling("[workloads.default]\nbudget = { usd = 0.036 }");
    server.model().allow_until(0);
    let pending = std::thread::scope(|scope| {
        [(); 20]
            .map(|()| scope.spawn(|| server.client.begin(COMPLETIONS, &sampled())))
            .map(|thread| thread.join().unwrap())
    });
    server.model().allow_all();
    let (admitted, refused): (Vec<_>, Vec<_>) =
        pending.map(Pending::finish).into_iter().partition(|reply| reply.status == 200);
    assert_eq!(admitted.iter().map(|reply| reply.texts()[0].len()).collect::<Vec<_>>(), [16, 16]);
    assert!(refused.iter().all(|reply| reply.error(429, "insufficient_quota")["type"] == "insufficient_quota"));
    assert_eq!(server.admin.get("/admin/workloads").ok()["workloads"][0]["budget"]["reserved_usd"], 0.0);
}

#[test]
fn a_large_budget_admits_two_uncapped_requests() {
    let server = Server::babbling("[workloads.default]\nbudget = { usd = 200 }");
    server.model().allow_until(0);
    let pending = [(); 2].map(|()| server.client.begin(CHAT, &chat(json!({ "temperature": 1, "stream": true }))));
    server.model().allow_all();
    assert_eq!(pending.map(|pending| pending.finish().status), [200, 200]);
}

#[test]
fn a_spent_budget_blocks_across_restarts_until_a_recorded_override() {
    let settings = "[workloads.default]\nowner = 'Search <!channel>'\nbudget = { usd = 0.000000001 }";
    let server = Server::babbling(settings);
    server.complete(json!({})).ok();
    let notice = server.webhook.texts(1).remove(0);
    assert!(notice.contains("(owner: Search &lt;!channel&gt;) has used all of its budget"), "{notice}");

    let server = server.restarted(settings);
    let refusal = server.complete(json!({}));
    assert!(refusal.error(429, "insufficient_quota")["message"].to_string().contains("aloft budget override default"));
    assert_eq!(refusal.header("x-should-retry"), "false");
    server.admin.post("/admin/overrides", &json!({ "workload": "default", "usd": -1 })).error(400, "invalid_value");
    server
        .admin
        .post("/admin/overrides", &json!({ "workload": "default", "usd": 50, "by": "finance", "reason": "launch" }))
        .ok();
    server.complete(json!({})).ok();
    let notices = server.webhook.texts(2);
    assert!(
        notices[0].contains("has used all")
            && notices[1].contains("given $50.00 more for this period by finance. Reason: launch")
    );

    let server = server.restarted(settings);
    server.complete(json!({})).ok();
    let workload = server.admin.get("/admin/workloads").ok()["workloads"][0].take();
    assert_eq!([&workload["overrides"][0]["by"], &workload["overrides"][0]["reason"]], ["finance", "launch"]);
    assert_eq!(workload["budget"]["spent_nano_usd"], server.admin.get("/admin/cost").ok()["used_nano_usd"]);

    server.admin.post("/admin/overrides", &json!({ "workload": "default", "usd": -50 })).ok();
    server.complete(json!({})).error(429, "insufficient_quota");
}

#[test]
fn the_owner_is_warned_at_80_percent_and_a_budget_that_only_warns_never_blocks() {
    let server = Server::babbling("");
    server.complete(json!({})).ok();
    server.sql("UPDATE hourly SET used_nano_usd = 799999999999");
    let server = server.restarted("[workloads.default]\nowner = 'search@example.com'\nbudget = { usd = 1000 }");
    server.complete(json!({})).ok();
    assert!(
        server.webhook.texts(1)[0]
            .contains("(owner: search@example.com) has used over 80% of its budget for the month")
    );
    server.restarted("[workloads.default]\nbudget = { usd = 1, action = 'warn' }").complete(json!({})).ok();
}
