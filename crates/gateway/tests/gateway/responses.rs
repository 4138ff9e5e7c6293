use aloft_testkit::eventually;
use aloft_testkit::http::{Client, Reply};
use aloft_testkit::scripted::Fault;
use aloft_testkit::tiny::merged;
use serde_json::{Value, json};

use crate::harness::{Server, call, flag_schema};

fn ask(client: &Client, changes: Value) -> Reply {
    client.post("/v1/responses", &merged(json!({ "model": "m", "input": "hi" }), &changes))
}

fn path(response: &Value) -> String {
    format!("/v1/responses/{}", response["id"].as_str().unwrap())
}

#[test]
fn a_stream_has_every_event_in_order_and_ends_in_what_is_stored() {
    let server = Server::saying(&format!("<think>Hm.</think>On it.{}", call(r#"{"on": true}"#)), "");
    let tools = json!([{ "type": "function", "name": "f", "parameters": flag_schema(), "strict": true }]);
    let events =
        ask(&server.client, json!({ "input": [{ "role": "user", "content": "hi" }], "tools": tools, "stream": true }))
            .events();
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    let mut names: Vec<_> = events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]).collect();
    names.dedup();
    let text = |kind| {
        format!("output_item.added content_part.added {kind}.delta {kind}.done content_part.done output_item.done")
    };
    let arguments = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
    assert_eq!(
        names.join(" "),
        format!("created in_progress {} {} {arguments} completed", text("reasoning_text"), text("output_text"))
    );

    let response = &events.last().unwrap()["response"];
    let done =
        events.iter().filter(|event| event["type"] == "response.output_item.done").map(|event| event["item"].clone());
    assert_eq!(response["output"], done.collect::<Value>());
    assert_eq!(
        (&response["output"][1]["content"][0]["text"], &response["output"][2]["arguments"]),
        (&json!("On it."), &json!(r#"{"on": true}"#))
    );
    assert_eq!(server.client.get(&path(response)).ok(), *response);

    let result =
        json!({ "type": "function_call_output", "call_id": response["output"][2]["call_id"], "output": "lit" });
    let references = (0..3).map(|index| json!({ "type": "item_reference", "id": response["output"][index]["id"] }));
    let around =
        |items: Vec<Value>| [vec![json!({ "role": "user", "content": "hi" })], items, vec![result.clone()]].concat();
    for request in [
        json!({ "previous_response_id": response["id"], "input": [result] }),
        json!({ "input": around(response["output"].as_array().unwrap().clone()) }),
        json!({ "input": around(references.collect()) }),
    ] {
        ask(&server.client, request).ok();
        assert_eq!(server.prompt(), r#"|user:hi||assistant:On it.{"on": true}||tool:lit||"#);
    }
}

#[test]
fn a_stored_response_is_its_workloads_alone_and_outlives_a_restart_and_its_ancestors() {
    const WORKLOADS: &str = "[workloads.a]\n[workloads.b]";
    let server = Server::saying("yes", WORKLOADS);
    let [a, b] = ["a", "b"].map(|workload| server.client_of(workload));
    let first = ask(&a, json!({ "instructions": "Once." })).ok();
    let follow = |client, earlier: &Value| {
        ask(client, json!({ "previous_response_id": earlier["id"], "input": "more", "max_output_tokens": 3 }))
    };
    let second = follow(&a, &first).ok();
    for reply in
        [b.get(&path(&first)), b.delete(&path(&first)), b.get(&(path(&first) + "/input_items")), follow(&b, &first)]
    {
        reply.error(404, "not_found");
    }
    ask(&b, json!({ "input": [{ "type": "item_reference", "id": first["output"][0]["id"] }] })).error(404, "not_found");
    a.get(&path(&ask(&a, json!({ "store": false })).ok())).error(404, "not_found");
    assert_eq!(a.delete(&path(&first)).ok()["deleted"], true);
    assert_eq!(follow(&a, &first).error(404, "not_found")["param"], "previous_response_id");

    let server = server.restarted(WORKLOADS);
    let a = server.client_of("a");
    let third = follow(&a, &second).ok();
    assert_eq!(server.prompt(), "|user:hi||assistant:yes||user:more||assistant:yes||user:more||");
    assert_eq!(
        (&third["status"], &third["incomplete_details"]["reason"]),
        (&json!("incomplete"), &json!("max_output_tokens"))
    );
    let page = a.get(&(path(&third) + "/input_items?order=asc&limit=2")).ok();
    let rest =
        a.get(&format!("{}/input_items?order=asc&after={}", path(&third), page["last_id"].as_str().unwrap())).ok();
    assert_eq!(
        (&page["has_more"], &rest["has_more"], &rest["data"][0]["content"][0]["text"]),
        (&json!(true), &json!(false), &json!("more"))
    );
}

#[test]
fn responses_go_with_their_retention_or_their_room_or_are_never_stored() {
    for settings in ["retention = '1ms'", "max_storage = '10 B'"] {
        let server = Server::saying("yes", "");
        let response = ask(&server.client, json!({})).ok();
        let server = server.restarted(&format!("[responses]\n{settings}"));
        eventually(|| server.sql("SELECT id FROM responses").is_empty().then_some(()));
        server.client.get(&path(&response)).error(404, "not_found");
    }
    let server = Server::saying("yes", "[responses]\nstore = false");
    assert_eq!(ask(&server.client, json!({ "store": true })).ok()["store"], false);
    assert!(server.sql("SELECT id FROM responses").is_empty());
}

#[test]
fn a_refusal_names_this_formats_field_and_a_failure_is_no_answer() {
    let server = Server::babbling("");
    for (request, param) in [
        (json!({ "input": null }), "input"),
        (json!({ "input": "a".repeat(600) }), "input"),
        (json!({ "input": [{ "role": "user", "content": [{ "type": "input_image" }] }] }), "input[0].content[0]"),
        (json!({ "input": [{ "type": "computer_call" }] }), "input[0].type"),
        (json!({ "tools": [{ "type": "local_shell" }] }), "tools[0].type"),
        (json!({ "tools": [{ "type": "web_search" }], "tool_choice": { "type": "web_search" } }), "tool_choice"),
        (json!({ "tools": [{ "type": "web_search" }], "tool_choice": "required" }), "tool_choice"),
        (json!({ "tools": [{ "type": "namespace", "name": "a b", "tools": [{ "name": "f" }] }] }), "tools[0].name"),
        (
            json!({ "tools": [{ "type": "custom", "name": "f", "format": { "type": "grammar" } }] }),
            "tools[0].format.syntax",
        ),
        (
            json!({ "text": { "format": { "type": "json_schema", "schema": { "not": {} }, "strict": true } } }),
            "text.format",
        ),
        (json!({ "reasoning": { "effort": "high" } }), "reasoning.effort"),
        (json!({ "background": true }), "background"),
    ] {
        let reply = ask(&server.client, request);
        assert_eq!(
            (reply.status, &serde_json::from_str::<Value>(&reply.body).unwrap()["error"]["param"]),
            (400, &json!(param))
        );
    }
    server.model().keep_failing(Fault::Error);
    let events = ask(&server.client, json!({ "stream": true })).events();
    assert_eq!(
        (&events[2]["error"]["code"], &events[3]["response"]["status"]),
        (&json!("internal_error"), &json!("failed"))
    );
    server.client.get(&path(&events[0]["response"])).error(404, "not_found");
}
