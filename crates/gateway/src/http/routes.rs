//! Every route, and the layers in front of each.

use std::any::Any;
use std::sync::Arc;

use aloft_types::{ApiError, ErrorKind};
use aloft_wire::Endpoint;
use axum::Router;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use tower::ServiceBuilder;
use tower_http::catch_panic::CatchPanicLayer;

use super::app::{App, Parts};
use super::body::BodyLimit;
use super::failure::Failure;
use super::unknown::{unknown_url, wrong_method};
use super::{admin, batches, files, inference, layers, responses, status, ui, workers};

pub fn router(parts: Arc<Parts>, settings: &aloft_registry::Server) -> Router {
    let app = App {
        parts,
        bodies: BodyLimit(settings.max_body_bytes as usize),
        allow_unauthenticated: settings.allow_unauthenticated,
        cors_origins: settings.cors_origins.clone().into(),
    };
    let handler =
        |endpoint| post(move |app, id, caller, request| inference::handle(endpoint, app, id, caller, request));
    let counter = |endpoint| post(move |app, caller, body| inference::count_tokens(endpoint, app, caller, body));
    let api = Endpoint::ALL
        .into_iter()
        .fold(Router::new(), |api, endpoint| api.route(&format!("/v1{}", endpoint.path()), handler(endpoint)))
        // Where Cohere's newer SDK asks.
        .route("/v2/rerank", handler(Endpoint::Rerank))
        .route("/v1/messages/count_tokens", counter(Endpoint::Messages))
        .route("/v1/responses/input_tokens", counter(Endpoint::Responses))
        .merge(responses::routes())
        .merge(files::routes())
        .merge(batches::routes())
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model));
    Router::new()
        .merge(api.route_layer(from_fn_with_state(app.clone(), layers::identify)))
        .merge(admin::routes().route_layer(from_fn_with_state(app.clone(), layers::admin_only)))
        .merge(workers::routes())
        .merge(ui::routes())
        .route("/metrics", get(status::metrics).route_layer(from_fn_with_state(app.clone(), layers::monitors_only)))
        .route("/health", get(status::health))
        .route("/ready", get(status::ready))
        .route("/openapi.json", get(status::openapi))
        .fallback(unknown_url)
        .method_not_allowed_fallback(wrong_method)
        .layer(
            ServiceBuilder::new()
                .option_layer(layers::cors(&app.cors_origins))
                .layer(from_fn(layers::request_id))
                .layer(CatchPanicLayer::custom(panicked)),
        )
        .with_state(app)
}

fn panicked(_: Box<dyn Any + Send>) -> Response {
    Failure::from(ApiError::new(ErrorKind::Internal, "the gateway failed on this request; its log says where"))
        .into_response()
}
