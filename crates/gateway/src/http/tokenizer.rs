//! `/tokenize` and `/detokenize`. They cost nothing, and count only against the limit on requests.

use aloft_types::ApiError;
use aloft_wire::tokenizer::TokenizerRequest;
use axum::Router;
use axum::body::Body;
use axum::extract::{Extension, State};
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::post;

use super::app::App;
use super::failure::Failure;
use super::inference::json_body;
use crate::accounts::Caller;

type Reader = fn(&[u8]) -> Result<TokenizerRequest, ApiError>;

/// vLLM and llama-server have them beside `/v1`, and SGLang under it too.
pub fn routes() -> Router<App> {
    let handler = |read: Reader| post(move |app, caller, headers, body| handle(read, app, caller, headers, body));
    Router::new()
        .route("/tokenize", handler(TokenizerRequest::tokenize))
        .route("/v1/tokenize", handler(TokenizerRequest::tokenize))
        .route("/detokenize", handler(TokenizerRequest::detokenize))
        .route("/v1/detokenize", handler(TokenizerRequest::detokenize))
}

async fn handle(
    read: Reader,
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Failure> {
    let request = app.bodies.parse(&headers, body, caller.workload.resources(), read).await;
    caller.enter()?;
    let request = request?;
    let catalog = app.catalog.get().await?;
    let name = match &request.model {
        Some(name) => name.clone(),
        None => catalog.only_name(&caller.workload.settings)?.to_owned(),
    };
    catalog.check_access(&name, &caller.workload.settings)?;
    drop(catalog);
    let backend = app.catalog.backend(&name).await?;
    Ok(json_body(backend.run_tokenizer(request, &caller.workload).await?))
}
