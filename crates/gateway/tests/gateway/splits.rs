//! A name that is shared among models.

use std::collections::HashSet;

use aloft_testkit::upstream::{Behaviour, FakeUpstream};
use serde_json::{Value, json};

use crate::harness::Server;
use crate::upstreams::{BY_TOKEN, ask, serve};

fn split(upstream: &FakeUpstream) -> Server {
    serve(&[upstream], ", retries = 0", &format!("{BY_TOKEN}\n[models.ab]\nsplit = {{ m = 1, hosted = 1 }}"))
}

fn arm(server: &Server, user: usize) -> Value {
    ask(server, json!({ "model": "ab", "user": user.to_string() })).ok()["model"].take()
}

#[test]
fn a_user_keeps_one_arm_and_the_report_sets_the_arms_side_by_side() {
    let upstream = FakeUpstream::start(Behaviour::Answers);
    let server = split(&upstream);
    let [first, again] = [(); 2].map(|()| Vec::from_iter((0..16).map(|user| arm(&server, user))));
    assert!(first == again && HashSet::<&Value>::from_iter(&first).len() == 2);
    ask(&server, json!({})).ok();

    let arms = server.admin.get("/admin/splits/ab").ok()["arms"].take();
    for arm in arms.as_array().unwrap() {
        assert_eq!(arm["requests"], 2 * first.iter().filter(|model| **model == arm["model"]).count());
        assert!(
            arm["failed_requests"] == 0 && arm["total_ms"]["p95"].is_number() && arm["used_usd"].as_f64() > Some(0.0)
        );
    }
}

#[test]
fn a_failing_arm_costs_no_request_and_is_taken_out_with_a_notification() {
    let upstream = FakeUpstream::scripted(|exchange| exchange.refuse(500, "broken"));
    let server = split(&upstream);
    assert!((0..32).all(|user| arm(&server, user) == "m"));
    assert!(server.webhook.texts(1)[0].contains("`hosted` is failing, so it is taken out of the split `ab`"));
    assert!(server.status()["splits"][0]["dropped"]["hosted"].is_string());
    let failed = server.admin.get("/admin/splits/ab").ok()["arms"][0]["failed_requests"].as_u64().unwrap();
    assert!((3..6).contains(&failed), "{failed}");
}
