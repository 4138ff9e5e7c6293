//! Batches on real processes, which are killed.

use aloft_testkit::http::batch_input;
use aloft_testkit::{eventually, signal};
use serde_json::{Value, json};

use crate::process::{Serving, WORKERS, json_of, project, sql};

const COMPLETIONS: &str = "/v1/completions";
const LINES: usize = 2_000;

fn request(number: usize) -> Value {
    json!({ "model": "m", "prompt": format!("Story {number}"), "max_tokens": 48, "seed": number, "ignore_eos": true })
}

#[test]
#[ignore = "slow"]
fn two_thousand_lines_come_through_killed_gateways_and_workers_once_each() {
    let project = project(&format!(
        "[models.m]\nsource = '.'\n[pools.spot]\nprovider = 'process'\ntier = 'spot'\nhourly_usd = 1\nmin_machines = 1\n{WORKERS}"
    ));
    let mut server = Serving::start(project.path(), &[]);
    let path = server.client.start_batch(COMPLETIONS, "24h", &batch_input(COMPLETIONS, (0..LINES).map(request)));
    let answered = |server: &Serving| server.client.get(&path).ok()["request_counts"]["completed"].as_u64().unwrap();
    for is_gateway in [true, false, true] {
        let before = answered(&server);
        assert!(eventually(|| Some(answered(&server)).filter(|&count| count > before + 50)) < LINES as u64);
        if is_gateway {
            server = server.restart(project.path(), || ());
        } else {
            assert!(signal(server.workers("ready", 1)[0]["instance"].as_str().unwrap(), "KILL"));
        }
    }
    let (batch, output, errors) = server.client.batch_outcome(&path);
    let ids: Vec<String> = (0..LINES).map(|number| number.to_string()).collect();
    assert!(errors.is_empty() && output.iter().map(|line| line["custom_id"].as_str().unwrap()).eq(&ids));
    for number in (0..LINES).step_by(37) {
        let live = server.client.post(COMPLETIONS, &request(number)).ok();
        assert_eq!(live["choices"], output[number]["response"]["body"]["choices"]);
    }
    server.stop();

    let rows = json_of(project.path(), &["cost", "--by", "tag:batch"])["rows"].take();
    let row = rows.as_array().unwrap().iter().find(|row| row["tag:batch"] == batch["id"]).unwrap();
    assert_eq!(
        [&row["requests"], &row["output_tokens"], &row["used_usd"]],
        [&json!(LINES), &json!(LINES * 48), &batch["usage"]["cost"]]
    );
    let query = "SELECT custom_id FROM requests WHERE custom_id IS NOT NULL AND leg = 0 ORDER BY 0 + custom_id";
    assert_eq!(sql(project.path(), query), ids);
}

#[test]
fn a_batch_rents_nothing_until_it_is_off_peak() {
    let registry = |batches: &str| {
        format!(
            "[models.m]\nsource = '.'\nmin_replicas = 0\n[pools.spot]\nprovider = 'process'\ntier = 'spot'\nhourly_usd = 1\n{WORKERS}\
             [batches]\noff_peak = 'Mon-Sun'\n{batches}"
        )
    };
    let project = project(&registry("max_spot_hourly_usd = 0.5"));
    let server = Serving::start(project.path(), &[]);
    let path = server.client.start_batch(COMPLETIONS, "100s", &batch_input(COMPLETIONS, (0..3).map(request)));
    eventually(|| {
        server.client.get(&path).ok()["waiting_for"].as_str().filter(|cause| cause.contains("only off-peak")).map(drop)
    });
    assert!(server.decided("launch").is_empty());

    std::fs::write(project.path().join("models.toml"), registry("max_spot_hourly_usd = 1")).unwrap();
    assert_eq!(server.client.batch_outcome(&path).1.len(), 3);
    assert!(matches!(&server.decided("launch")[..], [reason] if reason.contains("it is off-peak")));
    server.stop();
}
