//! The HTTP surface.

mod admin;
mod body;
mod inference;
mod layers;
mod server;
mod status;
mod workers;

use std::any::Any;
use std::sync::Arc;

use aloft_types::{ApiError, ErrorKind};
use aloft_wire::{Endpoint, openai};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use tower::ServiceBuilder;
use tower_http::catch_panic::CatchPanicLayer;

pub use server::serve;

use crate::Gateway;
use body::BodyLimits;

#[derive(Clone)]
struct App {
    gateway: Arc<Gateway>,
    bodies: Arc<BodyLimits>,
    allow_unauthenticated: bool,
}

/// Every route, and the layers in front of each.
fn router(gateway: Arc<Gateway>, settings: &aloft_registry::Server) -> Router {
    let bodies = Arc::new(BodyLimits::new(settings.max_body_bytes));
    let app = App { gateway, bodies, allow_unauthenticated: settings.allow_unauthenticated };
    let handler =
        |endpoint| post(move |app, id, caller, request| inference::handle(endpoint, app, id, caller, request));
    let api = Endpoint::ALL
        .into_iter()
        .fold(Router::new(), |api, endpoint| api.route(&format!("/v1{}", endpoint.path()), handler(endpoint)))
        // Where Cohere's newer SDK asks.
        .route("/v2/rerank", handler(Endpoint::Rerank))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model));
    Router::new()
        .merge(api.route_layer(from_fn_with_state(app.clone(), layers::identify)))
        .merge(admin::routes().route_layer(from_fn_with_state(app.clone(), layers::admin_only)))
        .merge(workers::routes())
        .route("/health", get(status::health))
        .route("/ready", get(status::ready))
        .fallback(unknown_url)
        .method_not_allowed_fallback(wrong_method)
        .layer(ServiceBuilder::new().layer(from_fn(layers::request_id)).layer(CatchPanicLayer::custom(panicked)))
        .with_state(app)
}

async fn unknown_url(request: Request) -> Failure {
    let routes =
        "/v1/chat/completions, /v1/completions, /v1/embeddings, /v1/rerank, /v1/models, /admin, /health and /ready";
    let message = format!("there is no {} {}; this server has {routes}", request.method(), request.uri().path());
    ApiError::new(ErrorKind::UnknownUrl, message).into()
}

async fn wrong_method(request: Request) -> Failure {
    ApiError::new(ErrorKind::MethodNotAllowed, format!("{} does not take {}", request.uri().path(), request.method()))
        .into()
}

fn panicked(_: Box<dyn Any + Send>) -> Response {
    Failure(ApiError::new(ErrorKind::Internal, "the gateway failed on this request; its log says where"))
        .into_response()
}

/// The one way that an error becomes an HTTP response.
struct Failure(ApiError);

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0.kind.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let advice = match self.0.retry_after {
            Some(wait) => Some([("retry-after", wait.as_secs_f64().ceil().to_string())]),
            // The SDKs retry every 429 unless they are told not to.
            None => (status == StatusCode::TOO_MANY_REQUESTS).then(|| [("x-should-retry", "false".to_owned())]),
        };
        (status, advice, Json(openai::error(&self.0))).into_response()
    }
}
