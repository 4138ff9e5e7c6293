//! Local and manual workers, as an operator meets them.

use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use aloft_testkit::reference::{self, SMALL};
use aloft_testkit::webhook::Webhook;
use aloft_testkit::{eventually, signal};
use jiff::Timestamp;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{POOL, Serving, WORKERS, aloft, json_of, project, stdout};

const MANUAL: &str = "[pools.mine]\nprovider = 'manual'\nhourly_usd = 2\nthreads = 1\n";

/// `aloft worker` in a folder of its own. It is killed when dropped.
struct Manual(Child, TempDir);

impl Manual {
    fn start(server: &Serving, gateway_folder: &Path, arguments: &[&str]) -> Self {
        let (token, folder) =
            (stdout(&mut aloft(gateway_folder, &["keys", "create", "--pool", "mine"])), TempDir::new().unwrap());
        let url = format!("ws://{}", server.client.address);
        let mut worker = aloft(folder.path(), &["worker", "--join", &url, "--pool", "mine", "--model-cache", "cache"]);
        Self(worker.args(arguments).env("ALOFT_JOIN_TOKEN", token).stderr(Stdio::null()).spawn().unwrap(), folder)
    }
}

impl Drop for Manual {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn complete(server: &Serving, model: &str) -> Value {
    server.client.post("/v1/completions", &json!({ "model": model, "prompt": "hi", "temperature": 1 })).ok()
}

#[test]
#[ignore = "needs real weights"]
fn a_burst_rents_a_second_worker_quiet_gives_it_back_and_the_bill_shows_both_tiers() {
    reference::checkpoint(SMALL);
    let webhook = Webhook::start();
    let project = project(&format!(
        "[models.m]\nsource = '{SMALL}'\ncontext = 256\nbatch_sequences = 4\n[pools.local]\nhourly_usd = 0.1\nthreads = 1\n\
         [pools.burst]\nprovider = 'process'\ntier = 'spot'\nhourly_usd = 0.04\nidle_timeout = '1s'\n{WORKERS}\
         [notifications]\nwebhook_url = '{}'",
        webhook.url
    ));
    let (server, overflowed) = (Serving::start(project.path(), &[]), AtomicBool::new(false));
    assert!(server.decided("launch").is_empty());
    let client = || {
        for _ in (0..100).take_while(|_| !overflowed.load(Relaxed)) {
            let reply =
                server.client.post("/v1/completions", &json!({ "model": "m", "prompt": "Once", "ignore_eos": true }));
            reply.ok();
            overflowed.fetch_or(reply.header("x-aloft-worker").starts_with("burst-"), Relaxed);
        }
    };
    std::thread::scope(|scope| (0..16).for_each(|_| _ = scope.spawn(client)));
    assert!(overflowed.load(Relaxed) && webhook.texts(1)[0].contains("has not been needed for 1 s at $0.04 an hour"));
    eventually(|| (json_of(project.path(), &["audit"])["hourly_usd"] == 0.1).then_some(()));
    assert!(stdout(&mut aloft(project.path(), &["status"])).contains("wants the device time of"));
    server.stop();

    let report = json_of(project.path(), &["cost", "--by", "tier"]);
    for list in ["rows", "pools"] {
        let mut tiers: Vec<_> = report[list]
            .as_array()
            .unwrap()
            .iter()
            .filter(|row| row["used_nano_usd"] != 0)
            .map(|row| &row["tier"])
            .collect();
        tiers.sort_by_key(|tier| tier.as_str());
        assert_eq!(tiers, ["reserved", "spot"]);
    }
    assert_eq!(report["carried_in_nano_usd"], 0);
}

#[test]
fn a_worker_gets_a_folder_that_it_lacks_from_the_gateway_and_checks_it() {
    // To each process this path is its own working folder, so the worker does not have the gateway's.
    let project = project(&format!("[models.m]\nsource = '/proc/self/cwd'\n{MANUAL}"));
    let server = Serving::start(project.path(), &[]);
    let worker = Manual::start(&server, project.path(), &["--memory", "32MiB", "--instance", "rack-7"]);
    complete(&server, "m");
    let listed = json_of(project.path(), &["status"])["workers"][0].take();
    assert_eq!(
        [&listed["instance"], &listed["device"], &listed["state"], &listed["tier"]],
        ["rack-7", "cpu", "ready", "reserved"]
    );
    assert!(listed["memory_bytes"] == 32 << 20 && worker.1.path().join("cache").exists());

    let weights = project.path().join("model.safetensors");
    let mut bytes = std::fs::read(&weights).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(weights, bytes).unwrap();
    let _second = Manual::start(&server, project.path(), &[]);
    assert!(eventually(|| server.decided("failed").pop()).contains("does not match its digest"));
    complete(&server, "m");
}

#[test]
fn a_worker_rejoins_a_restarted_gateway_and_ends_its_machine_when_none_comes_back() {
    let project = project(&format!("[models.m]\nsource = '.'\n{MANUAL}orphan_timeout = '6s'"));
    let server = Serving::start(project.path(), &[]);
    let mut worker = Manual::start(&server, project.path(), &["--shutdown", "touch powered-off"]);
    let id = server.workers("ready", 1)[0]["id"].clone();
    let server = server.restart(project.path(), || ());
    assert_eq!(server.workers("ready", 1)[0]["id"], id);
    complete(&server, "m");
    drop(server);
    assert!(!worker.0.wait().unwrap().success() && worker.1.path().join("powered-off").exists());
}

#[test]
fn process_workers_are_adopted_after_a_kill_replaced_at_their_max_lifetime_and_ended_at_shutdown() {
    let pool = format!("[pools.burst]\nprovider = 'process'\nmin_machines = 1\nmax_machines = 2\n{WORKERS}");
    let project = project(&format!("[models.m]\nsource = '.'\n{pool}"));
    let server = Serving::start(project.path(), &[]);
    let first = server.workers("ready", 1).remove(0);
    let server = server.restart(project.path(), || {
        let audit = json_of(project.path(), &["audit"]);
        assert!(audit["machines"][0]["orphaned"] == true && audit["machines"][0]["instance"] == first["instance"]);
    });
    assert!(server.workers("ready", 1)[0]["id"] == first["id"] && server.decided("launch").is_empty());
    server.stop();
    assert_eq!(json_of(project.path(), &["audit"])["machines"], json!([]));

    std::fs::write(project.path().join("models.toml"), format!("[models.m]\nsource = '.'\n{pool}max_lifetime = '8s'"))
        .unwrap();
    let server = Serving::start(project.path(), &[]);
    eventually(|| complete(&server, "m").is_object().then(|| server.decided("drain").pop()).flatten());
    assert!(server.decided("replace")[0].contains("max_lifetime"));
    server.stop();
}

#[test]
fn models_that_do_not_fit_together_load_on_demand_and_unload_when_idle() {
    let on_demand = "source = '.'\nmin_replicas = 0\nidle_timeout = '2s'\n";
    let project =
        project(&format!("{}[models.a]\n{on_demand}[models.b]\n{on_demand}", POOL.replace("64 MiB", "800 KiB")));
    let server = Serving::start(project.path(), &[]);
    let loaded = || server.workers("ready", 1)[0]["models"].clone();
    assert_eq!(loaded(), json!([]));
    server.client.get("/ready").ok();
    server.client.get("/ready?model=a").error(503, "no_worker");
    for model in ["a", "b", "a"] {
        complete(&server, model);
        assert!([json!([model]), json!([])].contains(&loaded()));
    }
    eventually(|| (loaded() == json!([])).then_some(()));
    assert!(server.decided("unload").len() == 3 && server.decided("unload")[0].contains("has not been needed"));
}

#[test]
fn the_daily_audit_goes_to_the_webhook_and_marks_idle_machines() {
    let (webhook, at) = (Webhook::start(), Timestamp::now() + Duration::from_secs(10));
    let settings =
        format!("[fleet]\naudit_at = '{}'\n[notifications]\nwebhook_url = '{}'", at.strftime("%T"), webhook.url);
    let project = project(&format!("[models.m]\nsource = '.'\n{MANUAL}idle_timeout = '1ms'\n{settings}"));
    let server = Serving::start(project.path(), &[]);
    let mut worker = Manual::start(&server, project.path(), &["--shutdown", "touch powered-off"]);
    let audit = webhook.texts(1).remove(0);
    assert!(audit.contains("Idle or orphaned: 1, at $2.00 an hour") && audit.contains("\nmine-"), "{audit}");
    assert!(stdout(&mut aloft(project.path(), &["audit"])).contains("IDLE for"));

    assert!(signal(worker.0.id(), "TERM") && worker.0.wait().unwrap().success());
    assert!(!worker.1.path().join("powered-off").exists());
    eventually(|| (json_of(project.path(), &["audit"])["machines"] == json!([])).then_some(()));
}

#[test]
fn with_no_worker_left_a_stream_and_a_new_request_get_a_clear_error_at_the_deadline() {
    let project = project(&format!("[models.m]\nsource = '.'\nqueue_timeout = '3s'\n{MANUAL}"));
    let server = Serving::start(project.path(), &[]);
    let worker = Manual::start(&server, project.path(), &["--instance", "rack-1"]);
    let id = server.workers("ready", 1)[0]["id"].clone();
    assert!(signal(worker.0.id(), "STOP"));
    let request = json!({ "model": "m", "prompt": "hi", "stream": true });
    let reply = server.client.post("/v1/completions", &request);
    assert!(reply.frames().last().unwrap().contains("error") && !reply.body.contains("[DONE]"), "{}", reply.body);
    server.workers("ready", 0);
    let error = server.client.post("/v1/completions", &request).error(503, "no_worker");
    assert!(error["message"].to_string().contains("is manual, and has 0 connected"), "{error}");

    assert!(signal(worker.0.id(), "CONT"));
    assert_eq!(server.workers("ready", 1)[0]["id"], id);
    server.client.post("/v1/completions", &request).chunks();

    // Started again, it is still one machine.
    drop(worker);
    server.workers("ready", 0);
    let mut worker = Manual::start(&server, project.path(), &["--instance", "rack-1"]);
    server.workers("ready", 1);
    assert_eq!(json_of(project.path(), &["audit"])["hourly_usd"], 2.0);
    json_of(project.path(), &["drain", "rack-1"]);
    assert!(worker.0.wait().unwrap().success());
}

#[test]
fn a_worker_gets_a_gguf_file_that_it_lacks_from_the_gateway() {
    let project = project(&format!("[models.m]\nsource = '/proc/self/cwd/m.gguf'\n{MANUAL}"));
    std::fs::copy(aloft_testkit::fixture("sentencepiece.gguf"), project.path().join("m.gguf")).unwrap();
    let server = Serving::start(project.path(), &[]);
    let worker = Manual::start(&server, project.path(), &[]);
    assert!(
        complete(&server, "m")["system_fingerprint"].to_string().contains("_stored_")
            && worker.1.path().join("cache").exists()
    );
}

#[test]
fn a_machine_is_billed_through_an_outage_and_stays_in_the_audit_when_its_pool_is_gone() {
    let registry = |pool: &str| {
        format!("[models.m]\nsource = '.'\n[pools.{pool}]\nprovider = 'process'\nhourly_usd = 3600\n{WORKERS}")
    };
    let project = project(&registry("first"));
    let server = Serving::start(project.path(), &[]);
    let kill = |server: &Serving| {
        let worker = server.workers("ready", 1).remove(0);
        move || assert!(signal(worker["instance"].as_str().unwrap(), "KILL"))
    };
    let kill_first = kill(&server);
    let server = server.restart(project.path(), || {
        kill_first();
        std::thread::sleep(Duration::from_secs(3));
    });
    let (kill_second, id) = (kill(&server), server.workers("ready", 1)[0]["id"].clone());
    assert!(json_of(project.path(), &["cost"])["billed_usd"].as_f64() > Some(3.0));

    let _server = server.restart(project.path(), || {
        kill_second();
        std::fs::write(
            project.path().join("models.toml"),
            registry("other").replace("source", "min_replicas = 0\nsource"),
        )
        .unwrap();
    });
    let machines = || json_of(project.path(), &["audit"])["machines"].take();
    assert!(machines()[0]["id"] == id && machines()[0]["orphaned"] == true);
    json_of(project.path(), &["drain", id.as_str().unwrap()]);
    assert_eq!(machines(), json!([]));
}
