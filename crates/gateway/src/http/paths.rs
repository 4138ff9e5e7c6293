//! Other paths to the routes under `/v1`: LiteLLM's, which leave it out, and Azure OpenAI's.

use aloft_wire::{Dialect, Endpoint};
use axum::http::Request;
use percent_encoding::percent_decode_str;

/// What may follow `/v1`.
const FIRST_SEGMENTS: [&str; 10] =
    ["chat", "completions", "responses", "messages", "embeddings", "embed", "rerank", "models", "files", "batches"];

/// Gives a request the path that the router knows.
pub fn normalize<Body>(request: &mut Request<Body>) {
    if request.uri().path().starts_with("/v1/") {
        return;
    }
    let Some((route, dialect)) = under_v1(request.uri().path()) else { return };
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    if let Ok(uri) = format!("/v1{route}{query}").parse() {
        *request.uri_mut() = uri;
        request.extensions_mut().insert(dialect);
    }
}

fn under_v1(path: &str) -> Option<(&str, Dialect)> {
    if let Some(rest) = path.strip_prefix("/openai/deployments/") {
        // A name may have slashes of its own.
        let split = |endpoint: Endpoint| Some((rest.strip_suffix(endpoint.path())?, endpoint.path()));
        let (name, route) = Endpoint::ALL.into_iter().filter_map(split).max_by_key(|(_, route)| route.len())?;
        return Some((route, Dialect::Azure { deployment: percent_decode_str(name).decode_utf8_lossy().into() }));
    }
    let route = path.strip_prefix("/openai/v1").or(path.strip_prefix("/openai")).unwrap_or(path);
    let first = route.strip_prefix('/')?.split('/').next()?;
    FIRST_SEGMENTS.contains(&first).then_some((route, Dialect::Plain))
}
