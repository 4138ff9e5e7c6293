use serde_json::json;

use crate::harness::{COMPLETIONS, Server, completion};

const WORKLOADS: &str = "[workloads.batch]\npriority = 'background'\n[workloads.app]\nqueue_timeout = '1 min'";

#[test]
fn an_interactive_request_interrupts_a_background_flood_that_fills_the_queue() {
    let server = Server::babbling(&format!("batch_sequences = 4\nmax_queue = 4\n[cache]\nsize = 0\n{WORKLOADS}"));
    let (batch, app) = (server.client_of("batch"), server.client_of("app"));
    let flood = completion(json!({ "prompt": "p".repeat(40), "n": 8, "temperature": 1, "seed": 1, "stream": true }));
    server.model().allow_until(2);
    let flooding = batch.begin(COMPLETIONS, &flood);
    server.model().await_steps_begun(3);
    batch.post(COMPLETIONS, &completion(json!({}))).error(429, "queue_full");

    let urgent = app.begin(COMPLETIONS, &completion(json!({ "prompt": "u".repeat(30), "stream": true })));
    server.await_generations(2);
    server.model().allow_all();
    urgent.finish().chunks();
    // The third step was given up, and the next is the newcomer's alone.
    assert_eq!(server.model().steps()[2..4], [vec![1; 4], vec![30]]);
    assert_eq!(flooding.finish().texts(), batch.post(COMPLETIONS, &flood).texts());
}

#[test]
fn what_cannot_start_within_its_wait_limit_is_refused_at_once() {
    let server = Server::babbling(&format!("queue_timeout = '2s'\n{WORKLOADS}"));
    let (batch, app) = (server.client_of("batch"), server.client_of("app"));
    server.model().allow_until(0);
    let first = app.begin(COMPLETIONS, &completion(json!({ "stream": true })));
    server.model().await_steps_begun(1);
    // Some three seconds of reading, at the speed that the gateway expects.
    let prompts: Vec<_> = (0..6).map(|index| index.to_string().repeat(490)).collect();
    let backlog = app.begin(COMPLETIONS, &completion(json!({ "prompt": prompts, "stream": true })));

    let refused = batch.post(COMPLETIONS, &completion(json!({})));
    assert!(refused.error(429, "overloaded")["message"].to_string().contains("its limit is 2s"));
    assert_eq!((refused.header("retry-after"), server.generations() <= 2), ("1", true));
    server.model().allow_all();
    assert_eq!([first.finish().status, backlog.finish().status], [200, 200]);
    batch.post(COMPLETIONS, &completion(json!({}))).ok();
}
