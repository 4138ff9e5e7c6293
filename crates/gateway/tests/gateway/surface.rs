//! What the server says of itself to browsers and to code generators.

use aloft_testkit::http::Reply;
use serde_json::json;

use crate::harness::{CHAT, Server, chat};

const SITE: &str = "https://app.example.com";

fn allowed(reply: &Reply) -> Option<&str> {
    reply.headers.contains_key("access-control-allow-origin").then(|| reply.header("access-control-allow-origin"))
}

#[test]
fn only_the_named_sites_may_call_the_api_and_none_the_admin_api() {
    let server = Server::babbling("[server]\ncors_origins = ['HTTPS://App.example.com:443/']");
    let (page, other) =
        (server.client.with_header("origin", SITE), server.client.with_header("origin", "https://example.com"));
    let request = chat(json!({ "max_tokens": 1 }));
    let (answer, refusal) = (page.post(CHAT, &request), other.post(CHAT, &request));
    assert_eq!(
        [(answer.status, allowed(&answer)), (refusal.status, allowed(&refusal))],
        [(200, Some(SITE)), (403, None)]
    );

    server.client_of("default");
    let asking = page
        .with_header("access-control-request-method", "POST")
        .with_header("access-control-request-headers", "x-api-key");
    let preflight = asking.send("OPTIONS", "/v1/messages", b"").finish();
    assert_eq!(
        (preflight.status, allowed(&preflight), preflight.header("access-control-allow-headers")),
        (200, Some(SITE), "x-api-key")
    );
    assert_eq!(
        (allowed(&page.post(CHAT, &request)), allowed(&asking.send("OPTIONS", "/admin/keys", b"").finish())),
        (Some(SITE), None)
    );
}

#[test]
fn there_is_no_cors_unless_it_is_set_and_a_star_needs_keys() {
    let request = chat(json!({ "max_tokens": 1 }));
    assert_eq!(
        allowed(&Server::babbling("").client.with_header("origin", "http://localhost:3000").post(CHAT, &request)),
        None
    );
    let server = Server::babbling("[server]\ncors_origins = '*'");
    server.client.with_header("origin", SITE).post(CHAT, &request).error(403, "forbidden");
    let answer = server.client_of("default").with_header("origin", SITE).post(CHAT, &request);
    assert_eq!((answer.status, allowed(&answer)), (200, Some(SITE)));
}

#[test]
fn every_operation_in_the_openapi_document_is_a_route_and_needs_the_key_that_it_says() {
    let server = Server::babbling("");
    server.client_of("default");
    let document = server.client.get("/openapi.json").ok();
    for (path, operations) in document["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            let reply = server.client.send(&method.to_uppercase(), &path.replace(['{', '}'], ""), b"").finish();
            assert_eq!(reply.status, if operation["security"] == json!([]) { 200 } else { 401 }, "{method} {path}");
        }
    }
}
