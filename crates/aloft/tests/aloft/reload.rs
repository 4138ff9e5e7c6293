//! Editing `models.toml` under a running gateway.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use aloft_testkit::upstream::{Behaviour, FakeUpstream};
use aloft_testkit::{eventually, fixture, signal, tiny};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{POOL, Serving, WORKERS, aloft, json_of, project, stdout};

/// It holds one tiny model, and not two.
const SMALL_POOL: &str = "[pools.local]\nmemory = '800 KiB'\nthreads = 1\n";

fn registry(pool: &str, model: &TempDir) -> String {
    format!("[cache]\nsize = 0\n{pool}[models.m]\nsource = {:?}\n", model.path())
}

fn save(folder: &Path, text: &str) {
    fs::write(folder.join("models.toml"), text).unwrap();
}

/// The fingerprint, and the text.
fn ask(server: &Serving, max_tokens: usize) -> (String, String) {
    let request = json!({ "model": "m", "prompt": "hi", "temperature": 0, "max_tokens": max_tokens, "ignore_eos": true, "stream": true });
    let reply = server.client.post("/v1/completions", &request);
    (reply.chunks()[0]["system_fingerprint"].to_string(), reply.texts().remove(0))
}

fn state(server: &Serving) -> Value {
    server.admin.get("/admin/status").ok()["registry"].take()
}

/// Each different answer that four clients got meanwhile. None of their requests may fail.
fn under_load(server: &Serving, meanwhile: impl FnOnce()) -> BTreeSet<(String, String)> {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stopped = AtomicBool::new(false);
    let client =
        || std::iter::repeat_with(|| ask(server, 150)).take_while(|_| !stopped.load(Relaxed)).collect::<BTreeSet<_>>();
    std::thread::scope(|scope| {
        let (clients, stop) = ([(); 4].map(|()| scope.spawn(client)), Stop(&stopped));
        meanwhile();
        drop(stop);
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    })
}

/// Its weights have the right shapes, so it fails only when it is run.
fn poisoned() -> TempDir {
    let folder = tiny::folder(&json!({}), 9);
    let mut bytes = fs::read(folder.path().join("model.safetensors")).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle..].fill(0xff);
    fs::write(folder.path().join("model.safetensors"), bytes).unwrap();
    folder
}

#[test]
#[ignore = "slow"]
fn twenty_swaps_and_broken_edits_under_load_drop_no_request_whether_or_not_both_models_fit() {
    let (models, poisoned) = ([1, 2].map(|seed| tiny::folder(&json!({}), seed)), poisoned());
    let workers = format!("[pools.burst]\nprovider = 'process'\nmin_machines = 2\nmemory = '64 MiB'\n{WORKERS}");
    let sick = FakeUpstream::start(Behaviour::Refuses(503));
    let encoder = format!("fallback = 'e'\n[models.e]\nsource = {:?}", fixture("models/bert"));
    for pool in [POOL, SMALL_POOL, &workers] {
        let project = project(&registry(pool, &models[0]));
        let (server, mut expected) = (Serving::start(project.path(), &[]), Vec::new());
        let answers = under_load(&server, || {
            for swap in 1..=20 {
                expected.push(ask(&server, 150));
                save(project.path(), &registry(pool, &models[swap % 2]));
                server.admin.post("/admin/reload", &json!({})).ok();
                assert_ne!(ask(&server, 150), expected[swap - 1], "the very next request has the new model");
            }
            for (text, complaint) in [
                (registry(pool, &poisoned), "its output is not numbers"),
                (registry(pool, &models[1]) + "contxt = 9", "did you mean `context`"),
                (registry(pool, &models[1]) + "kv_cache = '1 GiB'", "its models need"),
                (format!("{pool}[models.m]\nupstream = '{}'", sick.url), "answered 503"),
                (registry(pool, &models[1]) + &encoder, "mixes `m` and `e`"),
                (String::new(), "names no model"),
            ] {
                save(project.path(), &text);
                let error = server.admin.post("/admin/reload", &json!({})).error(422, "registry_refused");
                assert!(error["message"].to_string().contains(complaint), "{error}");
                assert!(
                    stdout(&mut aloft(project.path(), &["status"])).contains(complaint)
                        && ask(&server, 150) == expected[0]
                );
            }
        });
        // No stream changed its model half-way.
        assert_eq!(answers, expected.into_iter().collect(), "{pool}");
        eventually(|| server.workers_now("ready").iter().all(|worker| worker["models"] == json!(["m"])).then_some(()));
        server.stop();
    }
}

#[test]
fn a_file_that_is_truncated_saved_again_and_again_or_swapped_by_a_link_is_reloaded_once_it_has_settled() {
    let models = [1, 2, 3].map(|seed| tiny::folder(&json!({}), seed));
    let project = project(&registry(POOL, &models[0]));
    let (server, folder) = (Serving::start(project.path(), &[]), project.path());
    let await_model = |model: &TempDir, reloads: u64| {
        eventually(|| {
            (server.admin.get("/admin/status").ok()["models"][0]["source"] == model.path().to_str().unwrap())
                .then_some(())
        });
        eventually(|| (state(&server)["state"] == "current").then_some(()));
        assert_eq!(state(&server)["reloads"], reloads);
    };
    under_load(&server, || {
        for text in [
            String::new(),
            registry(POOL, &models[0]),
            registry(POOL, &models[2]),
            "[mod".into(),
            registry(POOL, &models[1]),
        ] {
            save(folder, &text);
            std::thread::sleep(Duration::from_millis(20));
        }
        await_model(&models[1], 1);

        fs::write(
            folder.join("next.toml"),
            format!("\u{feff}{}", registry(POOL, &models[2]).replace('\n', "\r\n\r\n")),
        )
        .unwrap();
        std::os::unix::fs::symlink("next.toml", folder.join("link")).unwrap();
        fs::rename(folder.join("link"), folder.join("models.toml")).unwrap();
        await_model(&models[2], 2);
    });

    // The file is the same, and the weights are not.
    let before = ask(&server, 20);
    fs::copy(models[0].path().join("model.safetensors"), models[2].path().join("model.safetensors")).unwrap();
    assert!(signal(server.child.id(), "HUP"));
    eventually(|| (state(&server)["reloads"] == 3).then_some(()));
    assert_ne!(ask(&server, 20), before);
}

#[test]
fn pools_prices_and_workloads_change_without_a_restart_and_the_rest_says_that_it_needs_one() {
    let model = "[models.m]\nsource = '.'\n";
    let project = project(&format!("{model}{POOL}"));
    let (server, folder) = (Serving::start(project.path(), &[]), project.path());
    let reload = |text: &str| {
        save(folder, &format!("{model}{text}"));
        aloft(folder, &["reload"]).output().unwrap()
    };
    let request = json!({ "model": "m", "prompt": "hi" });
    let complete = || server.client.post("/v1/completions", &request);
    assert!(complete().ok()["usage"]["cost"].as_f64() > Some(0.0));

    reload(&format!("{POOL}[workloads.default]\nbudget = {{ usd = 0.000000001 }}"));
    complete().error(429, "insufficient_quota");
    let output = reload(&format!("{}[cache]\nttl = '1s'\n[workloads.new]", POOL.replace("0.1", "0")));
    assert_eq!(String::from_utf8_lossy(&output.stdout), "Reloaded. These changes take a restart: [cache].\n");
    assert!(complete().ok()["usage"]["cost"] == 0.0 && server.decided("load").len() == 1);

    let burst = format!("[pools.burst]\nprovider = 'process'\nmemory = '64 MiB'\n{WORKERS}");
    under_load(&server, || {
        assert!(reload(&format!("pools = ['burst']\n{POOL}{burst}")).status.success());
        assert!(complete().header("x-aloft-worker").starts_with("burst-"));
        assert!(reload(POOL).status.success() && complete().header("x-aloft-worker").starts_with("local-"));
        eventually(|| (json_of(folder, &["audit"])["machines"].as_array().unwrap().len() == 1).then_some(()));
    });
    assert!(String::from_utf8_lossy(&reload(&burst).stderr).contains("the embedded pool takes a restart"));

    reload(&format!("{POOL}[workloads.new]"));
    server
        .client
        .with_key(stdout(&mut aloft(folder, &["keys", "create", "new"])).trim())
        .post("/v1/completions", &request)
        .ok();
    server.stop();
    assert_eq!(json_of(folder, &["cost"])["carried_in_nano_usd"], 0);
}
