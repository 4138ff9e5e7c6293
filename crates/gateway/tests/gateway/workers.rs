//! Joining, failover and draining.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use aloft_link::LINK_PATH;
use aloft_testkit::eventually;
use aloft_testkit::scripted::{Controls, Fault, Scripted};
use aloft_types::{Capability, GpuReading};
use aloft_worker::GpuMonitor;
use aloft_worker::remote::ExitReason;
use serde_json::{Value, json};

use crate::harness::{COMPLETIONS, PROVIDERS_ASKED, SLOW_PROVIDER, Server, completion, flag_schema};
use crate::remote::{POOLS, Remote, token};

#[test]
fn a_request_that_is_cut_at_any_step_goes_on_as_if_it_had_not_been_and_each_tier_is_billed_its_part() {
    // Three steps of prompt, which is scored, and then answers that may stop in mid-string.
    let request = completion(json!({
        "prompt": "p".repeat(40), "echo": true, "logprobs": 2, "n": 2, "max_tokens": 6, "stop": ["e", "zz"],
        "temperature": 1, "seed": 5, "frequency_penalty": 1,
    }));
    let server = Server::babbling(&format!("batch_tokens = 32\n{POOLS}"));
    let spot = Remote::join(&server, "spot");
    let undisturbed = server.client.post(COMPLETIONS, &request).ok();
    let (steps, mut told) = (spot.model.steps().len(), vec![undisturbed["usage"]["cost"].as_f64().unwrap()]);

    for cut in 0..steps {
        let mut owned = Remote::join(&server, "owned");
        owned.model.allow_until(cut);
        let reply = std::thread::scope(|scope| {
            let reply = scope.spawn(|| server.client.post(COMPLETIONS, &request));
            // How many steps follow a stop string depends on when its cancel arrives.
            eventually(|| (owned.model.steps().len() > cut || reply.is_finished()).then_some(()));
            owned.notice.take();
            reply.join().unwrap()
        });
        assert!(reply.header("x-aloft-worker").starts_with("owned-"));
        assert_eq!(
            (&reply.ok()["choices"], owned.thread.join().unwrap()),
            (&undisturbed["choices"], ExitReason::Notice),
            "cut at {cut}"
        );
        assert_eq!(reply.ok()["usage"]["total_tokens"], undisturbed["usage"]["total_tokens"]);
        told.push(reply.ok()["usage"]["cost"].as_f64().unwrap());
        eventually(|| (server.status()["models"][0]["replicas"] == 1).then_some(()));
    }
    let report = server.admin.get("/admin/cost?by=tier").ok();
    let column = |name: &str| {
        report["rows"].as_array().unwrap().iter().map(|row| row[name].as_u64().unwrap()).collect::<Vec<_>>()
    };
    assert!(column("used_nano_usd").len() == 2 && column("used_nano_usd").iter().all(|&used| used > 0));
    assert_eq!(report["used_nano_usd"], told.iter().map(|usd| (usd * 1e9).round() as u64).sum::<u64>());
    let completion_tokens = undisturbed["usage"]["completion_tokens"].as_u64().unwrap();
    assert_eq!(
        ["requests", "output_tokens"].map(|name| column(name).iter().sum::<u64>()),
        [1, completion_tokens].map(|each| each * told.len() as u64)
    );
}

#[test]
fn a_request_that_crashes_workers_is_given_up_on_before_it_takes_them_all() {
    let server = Server::babbling(POOLS);
    let workers = [(); 4].map(|()| Remote::join(&server, "owned"));
    workers.iter().for_each(|worker| worker.model.inject(Fault::Panic));
    server.complete(json!({})).error(503, "workers_lost");
    assert_eq!(server.status()["models"][0]["replicas"], 1);
}

#[test]
#[ignore = "slow"]
fn neither_a_step_longer_than_the_heartbeat_limit_nor_bad_requests_cost_a_worker_its_place() {
    let server = Server::babbling(POOLS);
    let (slow, other) = (Remote::join(&server, "owned"), Remote::join(&server, "spot"));
    slow.model.allow_until(0);
    let stream = server.client.begin(COMPLETIONS, &completion(json!({ "stream": true })));
    (0..50).for_each(|_| _ = server.complete(json!({ "max_tokens": 9_999 })).error(400, "context_length_exceeded"));
    std::thread::sleep(Duration::from_secs(8));
    slow.model.allow_all();
    assert_eq!((stream.finish().texts()[0].len(), slow.model.steps().len(), other.model.steps().len()), (16, 16, 0));
    assert!(!server.status()["decisions"].to_string().contains("lost"));
}

#[test]
fn a_queue_moves_to_a_worker_that_joins_and_a_drained_worker_is_dismissed() {
    let server = Server::babbling(&format!("batch_sequences = 1\n{POOLS}"));
    let busy = Remote::join(&server, "owned");
    busy.model.allow_until(1);
    let begin = |prompt| server.client.begin(COMPLETIONS, &completion(json!({ "prompt": prompt, "stream": true })));
    let (running, queued) = (begin("first"), begin("second"));
    let idle = Remote::join(&server, "spot");
    eventually(|| (server.status()["workers"][2]["sequences"] == 1).then_some(()));
    busy.model.allow_until(2);
    assert_eq!((queued.finish().texts()[0].len(), idle.model.steps().len()), (16, 16));

    let id = server.status()["workers"][1]["id"].as_str().unwrap().to_owned();
    server.admin.send("DELETE", &format!("/admin/workers/{id}"), b"").finish().ok();
    assert_eq!(server.status()["workers"][1]["state"], "draining");
    busy.model.allow_all();
    assert_eq!((running.finish().texts()[0].len(), busy.thread.join().unwrap()), (16, ExitReason::ShutDown));
}

#[test]
fn only_a_live_token_for_the_pool_and_the_same_protocol_get_in() {
    let server = Server::babbling(POOLS);
    let owned = token(&server, "owned");
    assert!(Remote::dial(&server, "spot", &owned).failure().contains("is for the pool `owned`"));
    assert!(
        Remote::dial(&server, "owned", &json!({ "key": "aloft-launch-owned-0-0" }))
            .failure()
            .contains("unknown or revoked")
    );
    let refusal = server.client.with_header("x-aloft-protocol", "0").get(LINK_PATH).error(400, "invalid_value");
    assert!(refusal["message"].to_string().contains("speaks protocol 0"));
    server.client.get("/fleet/files/00/0").error(401, "invalid_api_key");

    let worker = Remote::dial(&server, "owned", &owned);
    eventually(|| (server.client.get("/ready?model=m").status == 200).then_some(()));
    // A join token neither closes the API, nor opens it once it is closed.
    server.complete(json!({})).ok();
    let api_key = server.admin.post("/admin/keys", &json!({ "workload": "default" })).ok();
    server.client.with_key(owned["key"].as_str().unwrap()).get("/v1/models").error(401, "invalid_api_key");
    assert!(Remote::dial(&server, "owned", &api_key).failure().contains("unknown or revoked"));
    server.admin.send("DELETE", &format!("/admin/keys/{}", owned["id"].as_str().unwrap()), b"").finish().ok();
    assert!(worker.failure().contains("revoked"));
}

#[test]
fn a_machine_with_two_cards_steps_both_at_once_and_each_costs_half_of_its_price() {
    let (server, models) = (Server::babbling(POOLS), vec![Scripted::babbling(), Scripted::babbling()]);
    let cards: Vec<Controls> = models.iter().map(Scripted::controls).collect();
    let reading = |index| GpuReading {
        index,
        memory_bytes: Some(80),
        memory_used_bytes: Some(70),
        utilization: Some(0.5),
        power_watts: (index == 1).then_some(310.5),
    };
    let gauge: GpuMonitor = Arc::new(move || vec![reading(0), reading(1)]);
    let _remote = Remote::dial_with(&server, "owned", &token(&server, "owned"), models, Some(gauge));
    eventually(|| (server.status()["models"][0]["replicas"] == 1).then_some(()));

    cards.iter().for_each(|card| card.allow_until(0));
    let (started, held) = (std::time::Instant::now(), Duration::from_millis(300));
    let costs = std::thread::scope(|scope| {
        let ask = |prompt| server.complete(json!({ "prompt": prompt })).ok()["usage"]["cost"].as_f64().unwrap();
        let replies = ["one", "two"].map(|prompt| scope.spawn(move || ask(prompt)));
        cards.iter().for_each(|card| card.await_steps_begun(1));
        std::thread::sleep(held);
        cards.iter().for_each(Controls::allow_all);
        replies.map(|reply| reply.join().unwrap())
    });
    // The machine costs a dollar a second.
    let possible = held.as_secs_f64() / 2.0..=started.elapsed().as_secs_f64() / 2.0;
    assert!(costs.iter().all(|cost| possible.contains(cost)), "{costs:?} are not in {possible:?}");

    let is_read = |worker: &&Value| worker["devices"] == 2 && worker["gpus"][1]["power_watts"] == 310.5;
    eventually(|| server.status()["workers"].as_array().unwrap().iter().find(is_read).cloned());
    let metrics = server.admin.get("/metrics").body;
    let series = |name| metrics.lines().filter(|line| line.starts_with(name)).count();
    assert_eq!(
        ["aloft_gpu_memory_used_bytes{", "aloft_gpu_power_watts{gpu=\"1\"", "aloft_gpu_power"].map(series),
        [2, 1, 1]
    );
}

#[test]
fn a_lost_card_stops_its_machine_and_the_request_goes_on_elsewhere() {
    let server = Server::babbling(POOLS);
    let cards = vec![Scripted::babbling(), Scripted::babbling()];
    let broken = Remote::dial_with(&server, "owned", &token(&server, "owned"), cards, None);
    eventually(|| (server.status()["models"][0]["replicas"] == 1).then_some(()));
    let sound = Remote::join(&server, "spot");
    broken.model.inject(Fault::Lost);
    assert_eq!((server.complete(json!({})).texts()[0].len(), sound.model.steps().len()), (16, 16));
    assert_eq!(broken.failure(), "the worker crashed");
}

#[test]
fn a_worker_is_sent_no_work_that_it_has_not_listed() {
    let server = Server::babbling(POOLS);
    let older = Remote::join_with(&server, "owned", [Capability::Generate].into_iter().collect());
    assert_eq!(server.status()["workers"][1]["capabilities"], json!(["generate"]));
    let format = json!({ "type": "json_schema", "json_schema": { "name": "flag", "schema": flag_schema() } });
    let requests = [
        json!({ "logprobs": 1 }),
        json!({ "logprobs": 0, "echo": true }),
        json!({ "response_format": format }),
        json!({ "min_tokens": 1 }),
    ];
    for (request, lacking) in requests.iter().zip(["logprobs", "prompt-logprobs", "grammar", "min-tokens"]) {
        let error = server.complete(request.clone()).error(503, "no_worker");
        assert!(error["message"].to_string().contains(lacking), "{error}");
    }

    let _newer = Remote::join(&server, "spot");
    for request in requests {
        assert!(server.complete(request).header("x-aloft-worker").starts_with("spot-"));
    }
    assert!(older.model.steps().is_empty());
    assert!(server.complete(json!({})).header("x-aloft-worker").starts_with("owned-"));
}

#[test]
fn neither_tokens_nor_new_requests_wait_for_the_control_plane() {
    let server = Server::babbling("[pools.slow]\nprovider = 'manual'\n");
    let model = server.model();
    model.allow_until(1);
    let stream = server.client.begin(COMPLETIONS, &completion(json!({ "stream": true })));
    std::thread::scope(|scope| {
        let (provider, asked) = (SLOW_PROVIDER.lock(), PROVIDERS_ASKED.load(SeqCst));
        scope.spawn(|| server.load(Scripted::babbling(), 0));
        eventually(|| (PROVIDERS_ASKED.load(SeqCst) > asked).then_some(()));
        model.allow_all();
        assert_eq!(stream.finish().texts()[0].len(), 16);
        server.complete(json!({ "prompt": "new" })).ok();
        drop(provider);
    });
}
