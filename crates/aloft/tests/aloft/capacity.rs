//! `loadtest` against real and fake servers, and what `simulate` and `plan` print.

use std::path::Path;

use aloft_testkit::eventually;
use aloft_testkit::upstream::{Behaviour, FakeUpstream};
use serde_json::{Value, json};

use crate::process::{POOL, Serving, aloft, json_of, project, stdout};

const TWO_WEEKS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../loadtest/two-weeks.toml");
const MANY_MODELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../loadtest/many-models.toml");
const PATIENT: &str = "--first-token 5min";

fn report(folder: &Path, line: &str) -> Value {
    json_of(folder, &line.split(' ').collect::<Vec<_>>())
}

/// The JSON report, if there is one, and the complaint.
fn failure(folder: &Path, line: &str) -> (Value, String) {
    let output = aloft(folder, &line.split(' ').collect::<Vec<_>>()).arg("--json").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    (serde_json::from_slice(&output.stdout).unwrap_or_default(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn a_load_test_counts_what_the_ledger_does_and_can_replay_it() {
    let project = project(&format!("{POOL}[models.m]\nsource = '.'\naliases = ['<i>m']"));
    let (folder, _server) = (project.path(), Serving::start(project.path(), &[]));
    let traffic = "duration = '1s'\n[traffic]\nrate = 20\nshared_prefix = 48\ninput_tokens = 8\noutput_tokens = 5";
    std::fs::write(folder.join("s.toml"), traffic).unwrap();
    let test = report(folder, &format!("loadtest s.toml {PATIENT} --model <i>m --html report.html --hourly-usd 3600"));
    let number = |key: &str| test[key].as_f64().unwrap();
    assert!(number("requests") > 10.0 && number("cached_tokens") > 0.0 && number("slo_attainment") == 1.0, "{test}");
    assert_eq!(number("output_tokens"), number("requests") * 5.0);
    let billed = number("usd_per_million_tokens") * (number("input_tokens") + number("output_tokens")) / 1e6;
    assert!((billed - number("seconds")).abs() < 1e-6);
    let page = std::fs::read_to_string(folder.join("report.html")).unwrap();
    assert!(
        page.contains("<svg") && page.contains("&lt;i&gt;m") && !page.contains("<i>m") && !page.contains("<script")
    );

    // Two more tried the server first.
    let row = report(folder, "cost")["rows"][0].take();
    assert_eq!(
        [row["requests"].as_f64(), row["output_tokens"].as_f64()],
        [Some(number("requests") + 2.0), Some(number("output_tokens") + 4.0)]
    );
    let replay = report(folder, &format!("loadtest --ledger 1d --speed 4 --length-scale 0.5 {PATIENT}"));
    assert_eq!(
        [replay["requests"].as_f64(), replay["output_tokens"].as_f64()],
        [row["requests"].as_f64(), Some(number("requests") * 3.0 + 2.0)]
    );

    let counted =
        report(folder, &format!("loadtest --concurrency 2 --requests 5 --input-tokens 4 --output-tokens 4 {PATIENT}"));
    assert!(counted["requests"] == 5 && counted["short_answers"] == 0, "{counted}");

    let (missed, complaint) = failure(
        folder,
        "loadtest --concurrency 3 --duration 200ms --input-tokens 4 --output-tokens 4 --first-token 1us --chat",
    );
    assert!(
        missed["requests"].as_u64() >= Some(3) && missed["failed"] == 0 && complaint.contains("SLO was not met"),
        "{complaint}"
    );
    assert!(failure(folder, "loadtest --model absent").1.contains("did not answer a first request for `absent`"));
}

#[test]
fn a_batch_runs_beside_the_test_and_is_cancelled_after_it() {
    let project = project(&format!("{POOL}[models.m]\nsource = '.'"));
    let (folder, server) = (project.path(), Serving::start(project.path(), &[]));
    let traffic = "[traffic]\nrate = 5\ninput_tokens = 4\n[batch]\nlines = 20000\ninput_tokens = 4\noutput_tokens = 64";
    std::fs::write(folder.join("s.toml"), traffic).unwrap();
    assert!(report(folder, &format!("loadtest s.toml --duration 2s {PATIENT}"))["batch_lines_per_second"].is_number());
    eventually(|| (server.client.get("/v1/batches").ok()["data"][0]["status"] == "cancelled").then_some(()));
}

#[test]
fn requests_go_when_they_are_due_though_the_server_has_stalled() {
    let (folder, server) = (tempfile::tempdir().unwrap(), FakeUpstream::start(Behaviour::Answers));
    std::fs::write(
        folder.path().join("t.csv"),
        format!("time,input tokens,output tokens\n0,7,3\n{}", "3,7,3\n".repeat(30)),
    )
    .unwrap();
    let line = format!("loadtest --url {} --model m --api-key secret --trace t.csv --timeout 2s", server.url);
    let test = std::thread::scope(|scope| {
        let test = scope.spawn(|| failure(folder.path(), &line).0);
        eventually(|| (server.requests().len() == 3).then_some(()));
        server.behave(Behaviour::Stalls(1));
        eventually(|| (server.requests().len() == 33).then_some(()));
        assert_eq!(server.hang_ups(), 0);
        test.join().unwrap()
    });
    assert_eq!([&test["requests"], &test["errors"]], [&json!(31), &json!({ "timeout": 30 })]);
    assert!(server.requests().iter().all(|(head, body)| head.contains("Bearer secret") && body["ignore_eos"] == true));

    for (behaviour, cause) in [
        (Behaviour::Refuses(401), "wants a key"),
        (Behaviour::Refuses(500), "no thanks"),
        (Behaviour::Closes(1), "unfinished stream"),
    ] {
        server.behave(behaviour);
        assert!(failure(folder.path(), &line).1.contains(cause));
    }
}

#[test]
fn a_sweep_saves_a_profile_that_the_simulator_takes() {
    let project = project(&format!("{POOL}[models.m]\nsource = '.'\nbatch_sequences = 4"));
    let (folder, _server) = (project.path(), Serving::start(project.path(), &[]));
    std::fs::write(folder.join("s.toml"), "duration = '300ms'\n[traffic]\ninput_tokens = 8\noutput_tokens = 32")
        .unwrap();
    // No server is this fast, so the rate only falls.
    let sweep = failure(folder, "loadtest s.toml --sweep --first-token 1us").0["sweep"].take();
    assert!(
        sweep["max_rate"].is_null() && sweep["profile"]["kv_tokens"].is_null() && sweep["trials"][1].is_object(),
        "{sweep}"
    );
    assert!(sweep["limit"] == "prefill" || sweep["limit"] == "generator", "{sweep}");
    let simulated = report(folder, "simulate s.toml --profile profile.toml --duration 1min --policy aloft");
    assert_eq!(simulated["policies"]["aloft"]["slo_attainment"], 1.0);
}

#[test]
#[ignore = "slow"]
fn simulate_reports_each_policy() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("demand.csv"), "start_seconds;share_of_peak\n0;0,3\n1800;0,32\n").unwrap();
    std::fs::write(folder.path().join("spot.csv"), "0,add,a\n0,add,b\n0,add,c\n").unwrap();
    let arguments =
        ["simulate", TWO_WEEKS, "--demand", "demand.csv", "--spot-trace", "spot.csv", "--html", "report.html"];
    let simulated = json_of(folder.path(), &arguments);
    assert_eq!([&simulated["simulated"], &simulated["seconds"]], [&json!(true), &json!(3_600.0)]);
    for policy in ["aloft", "static", "threshold", "clairvoyant"] {
        let figure = |key: &str| simulated["policies"][policy][key].as_f64().unwrap();
        assert!(
            figure("billed_usd") > 4.5
                && figure("slo_attainment") > 0.9
                && (0.5..=1.0).contains(&figure("utilization")),
            "{simulated}"
        );
    }
    for printed in [
        stdout(&mut aloft(folder.path(), &arguments)),
        std::fs::read_to_string(folder.path().join("report.html")).unwrap(),
    ] {
        assert!(printed.contains("Simulated, not measured") && printed.contains("clairvoyant"));
    }
}

#[test]
#[ignore = "slow"]
fn simulate_reports_each_model_and_what_cannot_follow_models_says_so() {
    let project = project("[models.m]\nsource = '.'");
    let arguments = ["simulate", MANY_MODELS, "--duration", "10min"];
    let policies = json_of(project.path(), &arguments)["policies"].take();
    assert_eq!(Vec::from_iter(policies.as_object().unwrap().keys()), ["aloft"]);
    let models = &policies["aloft"]["models"];
    assert!(models["chat"]["traffic"]["requests"].as_u64() > Some(100) && models["retired"]["traffic"].is_null());
    let printed = stdout(&mut aloft(project.path(), &arguments));
    assert!(printed.contains("most replicas") && printed.contains("\nretired "), "{printed}");

    for command in ["simulate --policy clairvoyant", "plan", "loadtest"] {
        let (_, complaint) = failure(project.path(), &format!("{command} {MANY_MODELS}"));
        assert!(complaint.contains("cannot") && complaint.contains("[models]"), "{complaint}");
    }
}

#[test]
fn traffic_that_no_machine_could_serve_is_refused_at_once() {
    let (_, complaint) = failure(project("").path(), &format!("simulate {TWO_WEEKS} --input-tokens 100000"));
    assert!(complaint.contains("100% of requests are too long"), "{complaint}");
}

#[test]
fn a_plan_checks_memory_first_and_prints_pools_that_the_registry_takes() {
    let project = project("");
    let kind = |name: &str, memory: &str, usd: f64| {
        format!(
            "[profiles.{name}]\nstep_ms = [[1, 20], [16, 30]]\nprompt_token_ms = 0.6\nbatch_sequences = 16\nbatch_tokens = 512\nmemory = '{memory}'\n\
             [pools.{name}]\nprofile = '{name}'\nhourly_usd = {usd}\n"
        )
    };
    let scenario = format!(
        "[model]\nsource = '.'\nprecision = 'q8'\n{}{}",
        kind("small", "100 KiB", 0.1),
        kind("large", "1 GiB", 1.0)
    );
    std::fs::write(project.path().join("s.toml"), scenario).unwrap();
    std::fs::remove_file(project.path().join("models.toml")).unwrap();
    let plan = report(project.path(), "plan s.toml");
    assert!(
        plan["left_out"]["small"].as_str().unwrap().contains("more than it has") && plan["pools"][0]["name"] == "large",
        "{plan}"
    );

    let pools = plan["pools_toml"].as_str().unwrap();
    assert!(stdout(&mut aloft(project.path(), &["plan", "s.toml"])).ends_with(pools));
    std::fs::write(project.path().join("models.toml"), format!("[models.m]\nsource = '.'\n{pools}")).unwrap();
    stdout(&mut aloft(project.path(), &["check"]));
}
