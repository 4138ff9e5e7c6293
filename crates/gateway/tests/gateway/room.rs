//! The room that workloads share for files, batch output and stored responses.

use aloft_testkit::eventually;
use aloft_testkit::http::{Client, Reply, batch_input};
use aloft_testkit::tiny::merged;
use aloft_testkit::upstream::{FakeUpstream, completion};
use serde_json::{Value, json};

use crate::harness::{CHAT, Server, chat};

const MIB: usize = 1 << 20;

fn refusal(reply: &Reply) -> String {
    reply.error(429, "insufficient_quota")["message"].as_str().unwrap().to_owned()
}

fn respond(client: &Client, changes: Value) -> Reply {
    client.post("/v1/responses", &merged(json!({ "model": "m", "input": "hi", "max_output_tokens": 16 }), &changes))
}

fn delete(client: &Client, file: &Value) {
    client.delete(&format!("/v1/files/{}", file["id"].as_str().unwrap())).ok();
}

#[test]
fn one_workload_leaves_room_for_another_and_deleting_frees_its_own_at_once() {
    let server = Server::babbling("[ledger]\nmax_storage = '8 MiB'\n[workloads.a]\n[workloads.b]");
    let [a, b] = ["a", "b"].map(|workload| server.client_of(workload));
    let replies = std::thread::scope(|scope| {
        [(); 6].map(|()| scope.spawn(|| a.upload(&vec![0; 3 * MIB]))).map(|upload| upload.join().unwrap())
    });
    let (kept, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 200);
    assert!(
        kept.len() <= 1 && refused.into_iter().all(|reply| refusal(reply).contains("`max_storage` under [ledger]"))
    );
    kept.iter().for_each(|reply| delete(&a, &reply.ok()));

    let file = a.upload(&vec![0; 3 * MIB]).ok();
    assert!(refusal(&a.upload(&vec![0; 2 * MIB])).contains("the workload `a` stores"));
    b.upload(&vec![0; 2 * MIB]).ok();
    delete(&a, &file);
    a.upload(&vec![0; 2 * MIB]).ok();
}

#[test]
fn with_only_the_reserve_left_requests_are_answered_and_nothing_is_stored() {
    let server = Server::babbling("");
    let (file, stored) = (server.client.upload(b"{}").ok(), respond(&server.client, json!({})).ok());
    let server = server.restarted("[ledger]\nreserve = '64 TiB'");
    let order = json!({ "input_file_id": file["id"], "endpoint": CHAT, "completion_window": "24h" });
    for reply in [
        server.client.upload(b"{}"),
        server.client.post("/v1/batches", &order),
        respond(&server.client, json!({ "store": true })),
        respond(&server.client, json!({ "previous_response_id": stored["id"] })),
    ] {
        assert!(refusal(&reply).contains("no room left on the gateway's disk"));
    }
    assert_eq!(respond(&server.client, json!({})).ok()["store"], false);
    respond(&server.client, json!({ "previous_response_id": stored["id"], "store": false })).ok();
    assert_eq!(server.sql("SELECT id FROM responses").len(), 1);
    delete(&server.client, &file);
}

#[test]
fn stored_responses_take_a_workloads_share_and_no_more() {
    let server = Server::babbling("[ledger]\nmax_storage = '160 KiB'\n[workloads.a]\n[workloads.b]");
    let [a, b] = ["a", "b"].map(|workload| server.client_of(workload));
    let store = || respond(&a, json!({ "store": true }));
    let stored: Vec<_> = std::iter::repeat_with(store).take(200).take_while(|reply| reply.status == 200).collect();
    assert!(!stored.is_empty() && refusal(&store()).contains("the workload `a` stores"));
    respond(&b, json!({ "store": true })).ok();
    for reply in stored {
        a.delete(&format!("/v1/responses/{}", reply.ok()["id"].as_str().unwrap())).ok();
    }
    eventually(|| (store().status == 200).then_some(()));
}

#[test]
fn a_batch_waits_for_room_for_its_output_and_says_so() {
    for (settings, cause) in [
        ("[batches]\nmax_storage = '1100 KiB'", "`max_storage` under [batches]"),
        ("[ledger]\nmax_storage = '2350 KiB'", "`max_storage` under [ledger]"),
    ] {
        let server = Server::babbling(settings);
        let ballast = server.client.upload(&vec![0; MIB]).ok();
        let lines = (0..200).map(|_| chat(json!({ "max_tokens": 1 })));
        let path = server.client.start_batch(CHAT, "24h", &batch_input(CHAT, lines));
        eventually(|| server.client.get(&path).ok()["waiting_for"].as_str()?.contains(cause).then_some(()));
        delete(&server.client, &ballast);
        assert_eq!(server.client.batch_outcome(&path).1.len(), 200);
    }
}

#[test]
fn large_results_stay_within_their_share_so_that_a_cancelled_batch_ends() {
    let upstream = FakeUpstream::scripted(|exchange| {
        exchange.json(200, &completion(json!({ "content": "w".repeat(MIB / 4) }), "stop"))
    });
    let settings = format!(
        "[models.up]\nupstream = '{}'\n[ledger]\nmax_storage = '5 MiB'\n[workloads.a]\n[workloads.b]",
        upstream.url
    );
    let server = Server::babbling(&settings);
    let (a, b) = (server.client_of("a"), server.client_of("b"));
    let path = a.start_batch(CHAT, "24h", &batch_input(CHAT, (0..30).map(|_| chat(json!({ "model": "up" })))));
    eventually(|| a.get(&path).ok()["waiting_for"].as_str()?.contains("`max_storage`").then_some(()));
    b.upload(b"small").ok();

    a.post(&format!("{path}/cancel"), &json!({})).ok();
    let (batch, answers, errors) = a.batch_outcome(&path);
    assert_eq!((batch["status"].as_str(), answers.len() + errors.len()), (Some("cancelled"), 30));
    assert!((1..=10).contains(&answers.len()));
}
