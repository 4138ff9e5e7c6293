//! An upstream's errors, silences and unfinished answers.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use aloft_testkit::upstream::{Behaviour, FakeUpstream, chunk, completion};
use serde_json::json;

use crate::harness::CHAT;
use crate::upstreams::{MESSAGES, RESPONSES, ask, ask_at, serve, servers};

fn ending_in(reason: &'static str) -> FakeUpstream {
    FakeUpstream::scripted(move |exchange| match exchange.is_stream() {
        true => exchange.stream(&[chunk(json!({ "content": "Hal" }), None), chunk(json!({}), Some(reason))]),
        false => exchange.json(200, &completion(json!({ "content": "Hal" }), reason)),
    })
}

#[test]
fn an_answer_that_the_server_gave_up_is_an_error_in_every_format_and_is_not_cached() {
    for reason in ["abort", "error", "insufficient_system_resource"] {
        let server = serve(&[&ending_in(reason)], ", retries = 0", "");
        for path in [CHAT, MESSAGES, RESPONSES] {
            let streamed = ask_at(&server, path, json!({ "stream": true, "temperature": 0 })).body;
            let looks_whole = ["[DONE]", "message_stop", "response.completed"].iter().any(|end| streamed.contains(end));
            assert!(streamed.contains("Hal") && streamed.contains("upstream_failed") && !looks_whole, "{streamed}");
            let whole = ask_at(&server, path, json!({ "temperature": 0 }));
            assert!(whole.status == 502 && whole.body.contains(reason), "{}", whole.body);
        }
    }
}

#[test]
fn only_an_ending_that_is_known_to_be_good_is_cached() {
    for (reason, again) in [("stop", "hit"), ("length", "hit"), ("repetition", "miss"), ("content_filter", "miss")] {
        let server = serve(&[&ending_in(reason)], "", "");
        for (seed, stream) in [(1, true), (2, false)] {
            assert_eq!(ask(&server, json!({ "seed": seed, "stream": stream })).texts(), ["Hal"]);
            assert_eq!(ask(&server, json!({ "seed": seed })).header("x-aloft-cache"), again, "{reason}");
        }
    }
}

#[test]
fn a_clients_mistake_is_a_400_however_the_server_says_it_and_marks_no_server() {
    let upstream = FakeUpstream::scripted(|exchange| {
        let error =
            json!({ "error": { "message": "logprobs of 25 is too many", "type": "BadRequestError", "code": 400 } });
        match exchange.path {
            "/v1/models" => exchange.list_models(&["theirs"]),
            "/v1/embeddings" => exchange.json(404, &json!({ "detail": "Not Found" })),
            _ if exchange.body["n"] == 2 => exchange.hello(),
            _ if exchange.is_stream() => exchange.stream(&[error]),
            _ => exchange.json(200, &error),
        }
    });
    let server = serve(&[&upstream], "", "fallback = 'm'");
    for stream in [true, false] {
        let error = ask(&server, json!({ "stream": stream, "top_logprobs": 25 })).error(400, "invalid_value");
        assert_eq!(error["message"], "logprobs of 25 is too many");
    }
    ask_at(&server, "/v1/embeddings", json!({})).error(400, "unsupported_parameter");
    assert!(ask(&server, json!({ "stream": true, "n": 2 })).body.contains("fewer choices"));
    assert_eq!(upstream.requests().iter().filter(|(head, _)| head.starts_with("POST")).count(), 4);
    assert!(servers(&server)[0]["last_failure"].is_null());
}

#[test]
fn a_server_that_lacks_the_model_is_not_ready() {
    let upstream = FakeUpstream::scripted(|exchange| match exchange.path {
        "/v1/models" => exchange.list_models(&["other"]),
        _ => exchange.refuse(404, "The model `theirs` does not exist."),
    });
    let server = serve(&[&upstream], "", "");
    // An ejection lasts only seconds.
    aloft_testkit::eventually(|| {
        ask(&server, json!({})).error(502, "upstream_failed");
        (server.client.get("/ready?model=hosted").status == 503).then_some(())
    });
}

#[test]
fn comments_keep_a_stream_alive_up_to_the_timeout() {
    let upstream = FakeUpstream::scripted(|exchange| {
        let (started, is_endless) = (Instant::now(), exchange.body["user"] == "endless");
        exchange.begin_stream();
        while (is_endless || started.elapsed() < Duration::from_millis(2_500)) && exchange.write(": ping\n\n") {
            std::thread::sleep(Duration::from_millis(20));
        }
        exchange.chunks(&[chunk(json!({ "content": "Hello" }), Some("stop"))]);
    });
    let [patient, hasty] =
        ["1h", "2s"].map(|timeout| serve(&[&upstream], &format!(", stream_timeout = '2s', timeout = '{timeout}'"), ""));
    std::thread::scope(|scope| {
        scope.spawn(|| ask(&hasty, json!({ "stream": true, "user": "endless" })).error(504, "upstream_timeout"));
        assert_eq!(ask(&patient, json!({ "stream": true })).texts(), ["Hello"]);
    });
}

#[test]
fn a_retry_after_is_waited_out_if_it_is_short_and_otherwise_passed_on() {
    let refused_at = OnceLock::new();
    let brief = FakeUpstream::scripted(move |exchange| match refused_at.get_or_init(Instant::now).elapsed() {
        elapsed if elapsed < Duration::from_millis(500) => exchange.begin(429, "retry-after-ms: 500"),
        _ => exchange.hello(),
    });
    assert!(ask(&serve(&[&brief], "", ""), json!({})).texts() == ["Hello"] && brief.requests().len() == 2);

    for (header, seconds) in [("retry-after: 60", "60"), ("retry-after: Fri, 01 Jan 2100 00:00:00 GMT", "86400")] {
        let busy = FakeUpstream::scripted(move |exchange| exchange.begin(429, header));
        let reply = ask(&serve(&[&busy], "", ""), json!({}));
        reply.error(429, "upstream_busy");
        assert_eq!((reply.header("retry-after"), busy.requests().len()), (seconds, 1));

        let server = serve(&[&busy, &FakeUpstream::start(Behaviour::Answers)], "", "");
        assert_eq!([(); 2].map(|()| ask(&server, json!({})).status), [200; 2]);
    }
}
