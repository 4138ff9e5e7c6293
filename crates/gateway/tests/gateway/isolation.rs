//! What one workload can take of the gateway's memory and connections, and what that leaves for the others.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use aloft_testkit::eventually;
use aloft_testkit::http::Client;
use aloft_testkit::upstream::{Behaviour, FakeUpstream, chunk, completion};
use serde_json::{Value, json};

use crate::harness::{CHAT, ROOMY, Server, chat};

const MIB: usize = 1 << 20;

/// The gateway has 16 MiB for requests, so one workload's share is 8.
struct Neighbours {
    server: Server,
    noisy: Client,
    noisy_key: String,
    quiet: Client,
}

impl Neighbours {
    fn start(upstream: &FakeUpstream, server_settings: &str) -> Self {
        let server = Server::babbling(&format!(
            "{ROOMY}[models.up]\nupstream = '{}'\ninput_usd_per_million = 1\noutput_usd_per_million = 1\n\
             [server]\nmax_body = '1 MiB'\nrequest_memory = '16 MiB'\n{server_settings}\n\
             [workloads.noisy]\n[workloads.quiet]",
            upstream.url
        ));
        let key = server.admin.post("/admin/keys", &json!({ "workload": "noisy" })).ok()["key"].take();
        let noisy_key = key.as_str().unwrap().to_owned();
        Self { noisy: server.client.with_key(&noisy_key), noisy_key, quiet: server.client_of("quiet"), server }
    }

    /// Sends the head of a request and the `start` of its body, and leaves the connection open.
    fn begin(&self, path: &str, length: usize, start: &str) -> TcpStream {
        let mut socket = TcpStream::connect(self.noisy.address).unwrap();
        let key = &self.noisy_key;
        let headers = format!("authorization: Bearer {key}\r\ncontent-type: multipart/form-data; boundary=b");
        let request =
            format!("POST {path} HTTP/1.1\r\nhost: x\r\n{headers}\r\ncontent-length: {length}\r\n\r\n{start}");
        socket.write_all(request.as_bytes()).unwrap();
        socket
    }

    fn send_unread(&self, body: &Value) -> TcpStream {
        let body = body.to_string();
        self.begin(CHAT, body.len(), &body)
    }

    fn noisy_bytes(&self) -> usize {
        let metrics = self.server.admin.get("/metrics").body;
        let value =
            metrics.lines().find_map(|line| line.strip_prefix("aloft_request_memory_bytes{workload=\"noisy\"} "));
        value.unwrap().parse().unwrap()
    }

    fn await_noisy_bytes(&self, is_expected: impl Fn(usize) -> bool) {
        eventually(|| is_expected(self.noisy_bytes()).then_some(()));
    }

    fn assert_others_are_served(&self) {
        self.quiet.post(CHAT, &chat(json!({ "max_tokens": 2, "padding": "p".repeat(MIB / 2) }))).ok();
        self.quiet.get("/health").ok();
        self.server.admin.post("/admin/keys", &json!({ "workload": "quiet" })).ok();
    }
}

fn status(socket: &mut TcpStream) -> u16 {
    let mut line = [0; 12];
    socket.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    socket.read_exact(&mut line).unwrap();
    str::from_utf8(&line[9..]).unwrap().parse().unwrap()
}

fn zeros(count: usize) -> Value {
    vec![0; count].into()
}

#[test]
fn stalled_bodies_and_uploads_stop_only_their_own_workload() {
    let neighbours = Neighbours::start(&FakeUpstream::start(Behaviour::Answers), "");
    for (path, count) in [(CHAT, 8), ("/v1/files", 2)] {
        let stalled: Vec<_> = (0..count).map(|_| neighbours.begin(path, MIB, "{")).collect();
        neighbours.await_noisy_bytes(|bytes| bytes == 8 * MIB);
        // It is refused before it has sent its body.
        assert_eq!(status(&mut neighbours.begin(path, MIB, "{")), 429);
        let error = neighbours.noisy.post(CHAT, &chat(json!({}))).error(429, "queue_full");
        assert!(error["message"].as_str().unwrap().contains("8.0 MiB"), "{error}");
        neighbours.assert_others_are_served();

        drop(stalled);
        neighbours.await_noisy_bytes(|bytes| bytes == 0);
        neighbours.noisy.post(CHAT, &chat(json!({ "max_tokens": 2 }))).ok();
        // A client can have its reply a moment before that reply's memory is freed.
        neighbours.await_noisy_bytes(|bytes| bytes == 0);
    }
}

#[test]
fn requests_that_wait_for_an_upstream_count_at_their_parsed_size() {
    let upstream = FakeUpstream::start(Behaviour::Stalls(0));
    let neighbours = Neighbours::start(&upstream, "");
    let image = json!({ "type": "image_url", "image_url": { "url": format!("data:,{}", "A".repeat(MIB * 7 / 8)) } });
    let with_image = json!({ "messages": [{ "role": "user", "content": [image] }] });
    for mut large in [with_image, json!({ "ids": zeros(24_000) })] {
        (large["model"], large["temperature"]) = ("up".into(), 1.into());
        let (large, asked_before) = (chat(large), upstream.requests().len());
        let waiting = [(); 2].map(|()| neighbours.send_unread(&large));
        eventually(|| (upstream.requests().len() == asked_before + 2).then_some(()));
        neighbours.noisy.post(CHAT, &large).error(429, "queue_full");
        neighbours.assert_others_are_served();
        drop(waiting);
        neighbours.await_noisy_bytes(|bytes| bytes == 0);
    }
}

#[test]
fn a_request_that_could_never_fit_is_told_so_even_when_stored_items_make_it_large() {
    let neighbours = Neighbours::start(&FakeUpstream::start(Behaviour::Answers), "");
    let too_large = |path, body: Value| {
        let error = neighbours.noisy.post(path, &body).error(413, "request_too_large");
        assert!(error["message"].as_str().unwrap().contains("`request_memory`"), "{error}");
    };
    too_large(CHAT, chat(json!({ "ids": zeros(100_000) })));

    let turn = |previous: &Value| {
        let item = json!({ "role": "user", "content": "hi", "extra": zeros(20_000) });
        json!({ "model": "m", "max_output_tokens": 16, "input": [item], "previous_response_id": previous })
    };
    let first = neighbours.noisy.post("/v1/responses", &turn(&Value::Null)).ok();
    let second = neighbours.noisy.post("/v1/responses", &turn(&first["id"])).ok();
    too_large("/v1/responses", turn(&second["id"]));
    neighbours.assert_others_are_served();
    neighbours.await_noisy_bytes(|bytes| bytes == 0);
}

#[test]
fn an_unread_stream_holds_its_upstream_back_and_then_arrives_whole() {
    const CHUNKS: usize = 1_000;
    let sent = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&sent);
    let upstream = FakeUpstream::scripted(move |exchange| {
        exchange.begin_stream();
        let line = format!("data: {}\n\n", chunk(json!({ "content": "w".repeat(64 << 10) }), None));
        for _ in 0..CHUNKS {
            counter.fetch_add(exchange.write(&line).into(), SeqCst);
        }
        exchange.chunks(&[chunk(json!({}), Some("stop"))]);
    });
    let neighbours = Neighbours::start(&upstream, "");
    let mut unread = neighbours.send_unread(&chat(json!({ "model": "up", "stream": true, "temperature": 1 })));
    neighbours.await_noisy_bytes(|bytes| bytes > MIB);
    let held_at = eventually(|| {
        let before = sent.load(SeqCst);
        std::thread::sleep(Duration::from_millis(300));
        (sent.load(SeqCst) == before).then_some(before)
    });
    // The sockets' own buffers take the rest.
    assert!(held_at < CHUNKS && neighbours.noisy_bytes() < 3 * MIB, "{held_at}");
    neighbours.assert_others_are_served();

    let (mut buffer, mut received, mut tail) = (vec![0; MIB], 0, Vec::new());
    while !tail.ends_with(b"\r\n0\r\n\r\n") {
        let count = unread.read(&mut buffer).unwrap();
        received += count;
        tail.extend(&buffer[..count]);
        tail.drain(..tail.len().saturating_sub(100));
    }
    assert!(received > CHUNKS * (64 << 10) && String::from_utf8_lossy(&tail).contains("[DONE]"));
}

#[test]
fn an_answer_that_outgrows_the_budget_ends_in_an_error_and_is_billed() {
    let upstream = FakeUpstream::scripted(|exchange| {
        let content = json!({ "content": "w".repeat(MIB) });
        match exchange.is_stream() {
            true => exchange.stream(&vec![chunk(content, None); 24]),
            false => exchange.json(200, &completion(json!({ "content": "w".repeat(13 * MIB) }), "stop")),
        }
    });
    let neighbours = Neighbours::start(&upstream, "");
    neighbours.noisy.post(CHAT, &chat(json!({ "model": "up" }))).error(413, "request_too_large");
    // A greedy stream is kept whole, for the cache.
    let stream = neighbours.noisy.post(CHAT, &chat(json!({ "model": "up", "stream": true })));
    assert!(stream.frames().last().unwrap().contains("of the gateway's memory"));
    neighbours.await_noisy_bytes(|bytes| bytes == 0);
    let report = neighbours.server.admin.get("/admin/cost?by=workload").ok();
    assert!(report["rows"][0]["used_usd"].as_f64().unwrap() > 0.0, "{report}");
}

#[test]
fn the_unread_frames_of_a_cached_answer_count() {
    let upstream = FakeUpstream::scripted(|exchange| {
        exchange.stream(&[chunk(json!({ "content": "w".repeat(7 * MIB) }), Some("stop"))]);
    });
    let neighbours = Neighbours::start(&upstream, "");
    let request = chat(json!({ "model": "up", "stream": true }));
    neighbours.noisy.post(CHAT, &request).chunks();
    neighbours.await_noisy_bytes(|bytes| bytes == 0);
    let unread = neighbours.send_unread(&request);
    neighbours.await_noisy_bytes(|bytes| bytes >= 7 * MIB);
    drop(unread);
    neighbours.await_noisy_bytes(|bytes| bytes == 0);
}

#[test]
fn a_batch_waits_for_memory_and_refuses_only_a_line_that_could_never_fit() {
    let neighbours = Neighbours::start(&FakeUpstream::start(Behaviour::Answers), "");
    let line = |count| chat(json!({ "model": "up", "ids": zeros(count) }));
    let input = aloft_testkit::http::batch_input(CHAT, [line(20_000), line(20_000), line(40_000)]);
    let (_, answers, errors) = neighbours.noisy.batch_outcome(&neighbours.noisy.start_batch(CHAT, "1h", &input));
    assert_eq!((answers.len(), &errors[0]["response"]["status_code"]), (2, &json!(413)), "{errors:?}");
}

#[test]
fn a_workload_that_takes_every_connection_leaves_room_for_the_others() {
    let neighbours = Neighbours::start(&FakeUpstream::start(Behaviour::Answers), "max_connections = 4");
    let _stalled: Vec<_> = (0..400).map(|_| neighbours.begin(CHAT, 10, "{")).collect();
    assert_eq!(status(&mut neighbours.begin(CHAT, 10, "{")), 429);
    neighbours.assert_others_are_served();
}

#[test]
fn a_flood_of_long_tags_waits_for_the_ledgers_writer_and_nobody_else_does() {
    let neighbours = Neighbours::start(&FakeUpstream::start(Behaviour::Answers), "");
    let (sent, stalled_writer) = (AtomicUsize::new(0), neighbours.server.lock_ledger());
    std::thread::scope(|scope| {
        // Each is worth 65 rows, so two windows take 64 of them.
        scope.spawn(|| {
            for number in 0..80 {
                let tags: Value = (0..32).map(|key| (key.to_string(), format!("{number:0500}"))).collect();
                neighbours
                    .noisy
                    .post(CHAT, &chat(json!({ "model": "none", "metadata": tags })))
                    .error(404, "model_not_found");
                sent.fetch_add(1, SeqCst);
            }
        });
        eventually(|| (sent.load(SeqCst) >= 64).then_some(()));
        neighbours.quiet.post(CHAT, &chat(json!({ "max_tokens": 2 }))).ok();
        assert_eq!(sent.load(SeqCst), 64);
        drop(stalled_writer);
    });
    assert_eq!(neighbours.server.sql("SELECT CAST(COUNT(*) AS TEXT) FROM requests WHERE LENGTH(tags) > 16000"), ["80"]);
}
