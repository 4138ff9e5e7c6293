//! Every route, and the layers in front of each.

use std::sync::Arc;

use aloft_wire::{Dialect, Endpoint};
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};
use axum::{Extension, Router};

use super::app::{App, Parts};
use super::body::BodyLimit;
use super::unknown::{unknown_url, wrong_method};
use super::{admin, batches, files, inference, layers, responses, status, tokenizer, ui, workers};

pub fn router(parts: Arc<Parts>, settings: &aloft_registry::Server) -> Router {
    let app = App {
        parts,
        bodies: BodyLimit(settings.max_body_bytes as usize),
        allow_unauthenticated: settings.allow_unauthenticated,
        cors_origins: settings.cors_origins.clone().into(),
    };
    // These identify their callers themselves, since each layer costs a request about 2% of its CPU.
    let handler = |endpoint| post(move |app, id, request| inference::handle(endpoint, app, id, request));
    let counter = |endpoint| {
        post(move |app, caller, headers, body| inference::count_tokens(endpoint, app, caller, headers, body))
    };
    let inference = Endpoint::ALL
        .into_iter()
        .fold(Router::new(), |api, endpoint| api.route(&format!("/v1{}", endpoint.path()), handler(endpoint)))
        .route("/v1/embed", handler(Endpoint::Embeddings).layer(Extension(Dialect::CohereV1)))
        .route("/v2/embed", handler(Endpoint::Embeddings).layer(Extension(Dialect::CohereV2)))
        .route("/v2/rerank", handler(Endpoint::Rerank).layer(Extension(Dialect::CohereV2)));
    let api = Router::new()
        .route("/v1/messages/count_tokens", counter(Endpoint::Messages))
        .route("/v1/responses/input_tokens", counter(Endpoint::Responses))
        .merge(responses::routes())
        .merge(tokenizer::routes())
        .merge(files::routes())
        .merge(batches::routes())
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model));
    let routes = inference
        .merge(api.route_layer(from_fn_with_state(app.clone(), layers::identify)))
        .merge(admin::routes().route_layer(from_fn_with_state(app.clone(), layers::operators_only)))
        .merge(workers::routes())
        .merge(ui::routes())
        .route("/metrics", get(status::metrics).route_layer(from_fn_with_state(app.clone(), layers::monitors_only)))
        .route("/health", get(status::health))
        .route("/ready", get(status::ready))
        .route("/openapi.json", get(status::openapi))
        .fallback(unknown_url)
        .method_not_allowed_fallback(wrong_method);
    match layers::cors(&app.cors_origins) {
        Some(cors) => routes.layer(cors).with_state(app),
        None => routes.with_state(app),
    }
}
