use serde_json::json;

use crate::harness::{COMPLETIONS, CONTEXT, Server, completion};

#[test]
fn a_hang_up_stops_work_within_a_step_frees_every_page_and_is_billed() {
    // The prompt takes four steps: step 2 is in prefill and step 6 in decode.
    for (held_step, stream) in [(2, false), (2, true), (6, false), (6, true)] {
        let server = Server::babbling("batch_tokens = 16");
        server.model().allow_until(held_step - 1);
        let request = completion(json!({ "prompt": "p".repeat(64), "max_tokens": 200, "stream": stream }));
        let socket = server.client.post_and_hold(COMPLETIONS, &request);
        server.model().await_steps_begun(held_step);
        drop(socket);
        server.await_cancel();
        server.model().allow_all();

        let line = server.log(1).remove(0);
        assert_eq!(server.model().steps().len(), held_step);
        assert!(line["outcome"] == "cancelled" && line["cost_usd"].as_f64() > Some(0.0), "{line}");
        assert_eq!(
            [&line["prompt_tokens"], &line["completion_tokens"]],
            [64.min(16 * held_step), held_step.saturating_sub(3)]
        );
        server.complete(json!({ "prompt": "q".repeat(CONTEXT - 1), "max_tokens": 1 })).ok();
    }
}

#[test]
fn a_request_that_hangs_up_in_the_queue_is_never_run() {
    for stream in [false, true] {
        let server = Server::babbling("batch_sequences = 1\nmax_queue = 1");
        server.model().allow_until(0);
        let running = server.client.begin(COMPLETIONS, &completion(json!({ "stream": true })));
        let queued =
            server.client.post_and_hold(COMPLETIONS, &completion(json!({ "prompt": "other", "stream": stream })));
        server.await_generations(2);
        drop(queued);
        server.await_cancel();
        server.model().allow_all();

        running.finish().chunks();
        assert!(server.log(2).iter().any(|line| line["outcome"] == "cancelled" && line["cost_usd"] == 0.0));
        assert_eq!(server.model().steps().len(), 16);
        server.complete(json!({ "n": 2 })).ok();
    }
}

#[test]
fn a_full_queue_answers_429_with_retry_after() {
    let server = Server::babbling("batch_sequences = 2\nmax_queue = 1");
    server.model().allow_until(0);
    let running = server.client.begin(COMPLETIONS, &completion(json!({ "stream": true, "n": 2 })));
    let overflow = json!({ "prompt": ["a", "b"], "stream": true });
    let refused = server.complete(overflow.clone());
    assert_eq!(
        (&refused.error(429, "queue_full")["type"], refused.header("retry-after")),
        (&json!("rate_limit_error"), "1")
    );
    // One that no empty queue could take is told so, and not to retry.
    server.complete(json!({ "n": 4 })).error(400, "invalid_value");

    server.model().allow_all();
    running.finish().chunks();
    server.complete(overflow).chunks();
}

#[test]
fn the_wait_in_the_queue_has_a_limit() {
    let server = Server::babbling("batch_sequences = 1\nqueue_timeout = '1s'");
    server.model().allow_until(0);
    let running = server.client.begin(COMPLETIONS, &completion(json!({ "stream": true })));
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| server.complete(json!({ "prompt": "other" })));
        server.await_cancel();
        server.model().allow_all();
        waiting.join().unwrap().error(429, "queue_timeout");
    });
    assert_eq!(running.finish().texts()[0].len(), 16);
}

#[test]
fn a_client_that_stops_reading_holds_nobody_up() {
    let server = Server::babbling("");
    // Some ten megabytes of frames: more than the sockets can buffer.
    let request = completion(json!({ "stream": true, "n": 32, "max_tokens": 400, "logprobs": 20 }));
    let stalled = server.client.begin(COMPLETIONS, &request);
    // Sequences are served in order, so this one ends only if the stalled client's went on.
    server.complete(json!({ "prompt": "q".repeat(CONTEXT - 1), "max_tokens": 1 })).ok();
    assert!(stalled.finish().texts().iter().all(|text| text.len() == 400));
}

#[test]
fn shutting_down_ends_a_stream_with_an_error_and_bills_it() {
    let server = Server::babbling("");
    server.model().allow_until(2);
    let stream = server.client.begin(COMPLETIONS, &completion(json!({ "stream": true })));
    server.model().await_steps_begun(3);
    std::thread::scope(|scope| {
        let closing = scope.spawn(|| server.close());
        server.await_cancel();
        server.model().allow_all();
        assert!(stream.finish().frames().last().unwrap().contains("shutting down") && closing.join().unwrap());
    });
    assert_eq!(server.sql("SELECT outcome FROM requests WHERE used_nano_usd > 0"), ["unavailable"]);
}

#[test]
fn in_a_tiny_kv_cache_all_that_can_fit_is_answered_as_if_alone() {
    let server = Server::babbling("[cache]\nsize = 0");
    server.complete(json!({ "max_tokens": CONTEXT })).error(400, "context_length_exceeded");
    let large = json!({ "prompt": "L".repeat(300), "max_tokens": 200, "stream": true });
    let small = (0..24).map(|index| json!({ "prompt": index.to_string(), "max_tokens": 90, "stream": true }));
    let mut requests: Vec<_> = small.map(completion).collect();
    requests.insert(12, completion(large));

    server.model().allow_until(0);
    let pending: Vec<_> = requests.iter().map(|request| server.client.begin(COMPLETIONS, request)).collect();
    server.model().allow_all();
    let together: Vec<_> = pending.into_iter().map(|pending| pending.finish().texts()).collect();
    assert!(server.model().steps().iter().any(|chunks| chunks.len() >= 12));
    assert_eq!(
        together,
        requests.iter().map(|request| server.client.post(COMPLETIONS, request).texts()).collect::<Vec<_>>()
    );
}

#[test]
fn a_reused_prefix_is_reported_and_not_computed_again() {
    let server = Server::babbling("");
    let cached_tokens = |ending: &str, n: usize| {
        let reply = server.complete(json!({ "prompt": "p".repeat(100) + ending, "max_tokens": 1, "n": n }));
        reply.ok()["usage"]["prompt_tokens_details"]["cached_tokens"].take()
    };
    assert_eq!([cached_tokens("a", 3), cached_tokens("b", 1)], [0, 96]);
    assert_eq!(server.model().steps(), [vec![101, 5, 5], vec![5]]);
}
