//! The `command` provider, against a cloud that stops wherever it is told to.

use std::path::Path;

use aloft_testkit::cloud::{Cloud, Point};
use aloft_testkit::eventually;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{Serving, WORKERS, aloft, json_of, project, stdout};

fn setup(prepare: impl FnOnce(&Cloud)) -> (Cloud, TempDir, Serving) {
    let cloud = Cloud::start(Path::new(env!("CARGO_BIN_EXE_aloft")));
    prepare(&cloud);
    let pool = format!("[pools.cloud]\nhourly_usd = 3600\nmax_machines = 4\n{WORKERS}{}", cloud.provider());
    let project = project(&format!("[models.m]\nsource = '.'\n{pool}"));
    let server = Serving::start(project.path(), &[]);
    (cloud, project, server)
}

/// Waits until the cloud, the gateway and its audit agree on one machine, and returns its instance.
fn settled(cloud: &Cloud, server: &Serving) -> Value {
    let instance = eventually(|| {
        let (ready, audit) = (server.workers_now("ready"), server.admin.get("/admin/audit").ok());
        let running: Vec<Value> =
            cloud.state().machines.iter().map(|machine| machine.order["instance"].clone()).collect();
        (ready.len() == 1 && running == [ready[0]["instance"].clone()] && audit["hourly_usd"] == 3600.0)
            .then(|| running[0].clone())
    });
    server.client.post("/v1/completions", &json!({ "model": "m", "prompt": "hi" })).ok();
    instance
}

#[test]
fn a_gateway_killed_at_any_step_of_a_launch_ends_up_with_one_machine() {
    for point in [Point::BeforeActing, Point::BeforeAnswering] {
        let (cloud, project, server) = setup(|cloud| cloud.state().trap = Some(("launch", point)));
        cloud.await_trap();
        let id = server.workers("booting", 1)[0]["id"].clone();
        let server = server.restart(project.path(), || ());
        assert!(settled(&cloud, &server) == "i-1" && cloud.state().machines[0].order["machine"] == id, "{point:?}");
    }

    let (cloud, project, server) = setup(|cloud| cloud.state().boots_slowly = true);
    eventually(|| server.workers("booting", 1)[0]["instance"].as_str().map(drop));
    let server = server.restart(project.path(), || ());
    let booting = || json_of(project.path(), &["cost"])["unallocated_usd"].as_f64().unwrap();
    // Its boot is on the bill, at a dollar a second.
    eventually(|| (booting() > 1.0).then_some(()));
    cloud.state().boot_all();
    assert_eq!(settled(&cloud, &server), "i-1");
    let server = server.restart(project.path(), || ());
    assert_eq!((settled(&cloud, &server), cloud.state().created), (json!("i-1"), 1));
}

#[test]
#[ignore = "slow"]
fn a_gateway_killed_at_any_step_of_a_termination_finishes_it() {
    for point in [Some(Point::BeforeActing), Some(Point::BeforeAnswering), None] {
        let (cloud, project, server) = setup(|_| ());
        settled(&cloud, &server);
        // Its successor is the only other launch that there should be.
        cloud.state().trap = Some(("terminate", point.unwrap_or(Point::BeforeAnswering)));
        cloud.state().ends_slowly = point.is_none();
        stdout(&mut aloft(project.path(), &["drain", server.workers("ready", 1)[0]["id"].as_str().unwrap()]));
        cloud.await_trap();
        eventually(|| (cloud.state().created == 2).then_some(()));
        let server = server.restart(project.path(), || cloud.state().ends_slowly = false);
        assert_eq!((settled(&cloud, &server), cloud.state().created), (json!("i-2"), 2), "{point:?}");
    }
}

#[test]
fn what_carries_this_deployments_id_is_adopted_or_ended_and_nothing_else_is_touched() {
    let (cloud, project, server) = setup(|_| ());
    settled(&cloud, &server);
    let ours = cloud.state().machines[0].order.clone();
    let server = server.restart(project.path(), || {
        for (deployment, machine) in [
            (&json!("another"), &ours["machine"]),
            (&ours["deployment"], &ours["machine"]),
            (&ours["deployment"], &json!("unknown")),
        ] {
            cloud.state().add(json!({ "deployment": deployment, "pool": "cloud", "machine": machine }));
        }
    });
    eventually(|| (cloud.state().machines.len() == 2 && server.decided("orphan").len() == 2).then_some(()));
    assert_eq!(cloud.state().machines.pop().unwrap().order["deployment"], "another");
    assert_eq!(settled(&cloud, &server), "i-1");
}

#[test]
fn a_launch_that_is_refused_or_garbled_is_explained_cleaned_up_and_tried_again() {
    let (cloud, project, server) =
        setup(|cloud| cloud.state().launch_answer = Some((r#"{"refused": "sold out"}"#.into(), false)));
    assert!(eventually(|| server.decided("end").pop()).contains("sold out"));
    assert_eq!(json_of(project.path(), &["cost"])["billed_nano_usd"], 0);
    cloud.state().launch_answer = Some(("Launching...".into(), true));
    eventually(|| server.decided("end")[0].contains("did not print the JSON").then_some(()));
    cloud.state().launch_answer = None;
    assert_ne!(settled(&cloud, &server), "i-1");
}
