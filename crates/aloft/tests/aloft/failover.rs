//! Real weights on real worker processes, which are killed, frozen and given notice.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use aloft_testkit::http::Reply;
use aloft_testkit::reference::{self, SMALL};
use aloft_testkit::signal;
use serde_json::{Value, json};

use crate::process::{Serving, WORKERS, json_of, project, sql};

const STREAMS: usize = 200;

fn request(number: usize, run: &str) -> Value {
    let mut request = json!({
        "model": "m", "prompt": format!("Story {number}: once"), "max_tokens": 8 + number % 9, "seed": number, "ignore_eos": true,
        "stream": true, "stream_options": { "include_usage": true }, "metadata": { "run": run },
    });
    let (field, value) = match number % 6 {
        5 => {
            request["ignore_eos"] = false.into();
            let schema = json!({ "type": "array", "items": { "enum": ["north", "south", 7] }, "minItems": 20 });
            ("response_format", json!({ "type": "json_schema", "json_schema": { "schema": schema } }))
        }
        0 => ("temperature", json!(0)),
        1 => ("n", json!(2)),
        2 => ("frequency_penalty", json!(1.5)),
        3 => ("repetition_penalty", json!(1.3)),
        _ => ("logprobs", json!(2)),
    };
    request[field] = value;
    request
}

/// Each choice's frames. Only their interleaving, ids and cost may differ between two runs.
fn frames(reply: &Reply) -> Vec<Value> {
    let mut frames: Vec<Value> = reply.chunks().iter().filter_map(|chunk| chunk["choices"].get(0).cloned()).collect();
    frames.sort_by_key(|frame| frame["index"].as_u64());
    frames
}

/// `disturb` is called until every stream has ended, with how many have.
fn run(server: &Serving, name: &str, mut disturb: impl FnMut(usize)) -> Vec<Reply> {
    let ended = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        let stream = |number| {
            let reply = server.client.try_post("/v1/completions", &request(number, name));
            ended.fetch_add(1, Relaxed);
            reply.unwrap()
        };
        let streams: Vec<_> = (0..STREAMS).map(|number| scope.spawn(move || stream(number))).collect();
        while ended.load(Relaxed) < STREAMS {
            disturb(ended.load(Relaxed));
            std::thread::sleep(Duration::from_millis(50));
        }
        streams.into_iter().map(|stream| stream.join().unwrap()).collect()
    })
}

#[test]
#[ignore = "needs real weights"]
fn two_hundred_streams_come_through_kills_freezes_and_notices_unchanged_and_are_billed_once() {
    reference::checkpoint(SMALL);
    let project = project(&format!(
        "[cache]\nsize = 0\n[models.m]\nsource = '{SMALL}'\ncontext = 64\nbatch_sequences = 16\n\
         [pools.spot]\nprovider = 'process'\ntier = 'spot'\nhourly_usd = 1\nmin_machines = 3\n{WORKERS}"
    ));
    let server = Serving::start(project.path(), &[]);
    server.workers("ready", 3);
    let undisturbed = run(&server, "undisturbed", |_| ());

    let (mut random, mut frozen) = (fastrand::Rng::with_seed(4), None);
    let mut faults = ["KILL", "STOP", "TERM", "KILL", "TERM", "KILL", "TERM", "STOP", "KILL"]
        .into_iter()
        .zip((5..).step_by(18))
        .peekable();
    let disturbed = run(&server, "disturbed", |ended| {
        let ready = server.workers_now("ready");
        let pid = |worker: &Value| worker["instance"].as_str().unwrap().to_owned();
        // A frozen worker wakes once it has been given up on, with tokens that nobody wants.
        if let Some(worker) = frozen.take_if(|worker: &mut String| ready.iter().all(|other| pid(other) != *worker)) {
            signal(worker, "CONT");
        }
        let busy: Vec<_> = ready.iter().filter(|worker| worker["sequences"] != 0).map(pid).collect();
        if let Some(worker) = random.choice(busy).filter(|worker| frozen.as_ref().is_none_or(|other| other != worker))
            && let Some((fault, _)) =
                faults.next_if(|&(fault, due)| ended >= due && (fault != "STOP" || frozen.is_none()))
            && signal(&worker, fault)
            && fault == "STOP"
        {
            frozen = Some(worker);
        }
    });
    for (number, (reply, expected)) in disturbed.iter().zip(&undisturbed).enumerate() {
        assert_eq!(frames(reply), frames(expected), "stream {number}");
    }
    let causes = [server.decided("lost"), server.decided("end")].concat().join("\n");
    assert!(
        ["connection closed", "nothing was heard", "told to stop"].iter().all(|cause| causes.contains(cause)),
        "{causes}"
    );
    server.stop();

    let rows = json_of(project.path(), &["cost", "--by", "tag:run"])["rows"].take();
    let row = rows.as_array().unwrap().iter().find(|row| row["tag:run"] == "disturbed").unwrap();
    let usages: Vec<Value> = disturbed.iter().map(|reply| reply.chunks().pop().unwrap()["usage"].take()).collect();
    let total = |field: &str, scale: f64| {
        usages.iter().map(|usage| (usage[field].as_f64().unwrap() * scale).round() as u64).sum::<u64>()
    };
    // A frozen worker that wakes reports time which no reply waited for.
    let late = sql(project.path(), "SELECT CAST(used_nano_usd AS TEXT) FROM requests WHERE outcome = 'cancelled'");
    let late: u64 = late.iter().map(|nano_usd| nano_usd.parse::<u64>().unwrap()).sum();
    assert_eq!(
        ["requests", "input_tokens", "output_tokens", "used_nano_usd"].map(|field| row[field].as_u64().unwrap()),
        [STREAMS as u64, total("prompt_tokens", 1.0), total("completion_tokens", 1.0), total("cost", 1e9) + late]
    );
}

#[test]
fn a_frozen_worker_that_has_the_only_place_is_replaced() {
    let project =
        project(&format!("[models.m]\nsource = '.'\n[pools.only]\nprovider = 'process'\nmin_machines = 1\n{WORKERS}"));
    let server = Serving::start(project.path(), &[]);
    assert!(signal(server.workers("ready", 1)[0]["instance"].as_str().unwrap(), "STOP"));
    server.client.post("/v1/completions", &json!({ "model": "m", "prompt": "hi", "stream": true })).chunks();
    assert!(server.decided("end")[0].contains("its successor needs its place"));
    server.stop();
}
