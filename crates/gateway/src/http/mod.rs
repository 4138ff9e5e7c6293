//! The HTTP surface.

mod body;
mod completions;
mod layers;
mod server;
mod status;

use std::sync::Arc;

use aloft_types::{ApiError, ErrorKind};
use aloft_wire::openai::{self, Endpoint};
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::from_fn;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use tower::ServiceBuilder;

pub use server::serve;

use crate::Gateway;
use body::BodyLimits;

const RETRY_AFTER_SECONDS: HeaderValue = HeaderValue::from_static("1");

#[derive(Clone)]
struct App {
    gateway: Arc<Gateway>,
    bodies: Arc<BodyLimits>,
}

/// Every route, and every layer in the order that a request meets them.
fn router(gateway: Arc<Gateway>, settings: &aloft_registry::Server) -> Router {
    let local_only = (!settings.allow_unauthenticated).then(|| from_fn(layers::local_only));
    Router::new()
        .route("/v1/chat/completions", post(|app, request| completions::handle(Endpoint::Chat, app, request)))
        .route("/v1/completions", post(|app, request| completions::handle(Endpoint::Completions, app, request)))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model))
        .fallback(unknown_url)
        .layer(ServiceBuilder::new().option_layer(local_only))
        // Added after that layer, so that probes from anywhere reach them.
        .route("/health", get(status::health))
        .route("/ready", get(status::ready))
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn(layers::request_id))
        .with_state(App { gateway, bodies: Arc::new(BodyLimits::new(settings.max_body_bytes)) })
}

async fn unknown_url(request: Request) -> Failure {
    let routes = "/v1/chat/completions, /v1/completions, /v1/models, /health and /ready";
    let message = format!("there is no {} {}; this server has {routes}", request.method(), request.uri().path());
    ApiError::new(ErrorKind::UnknownUrl, message).into()
}

async fn wrong_method(request: Request) -> Failure {
    ApiError::new(ErrorKind::MethodNotAllowed, format!("{} does not take {}", request.uri().path(), request.method()))
        .into()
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
        let temporary = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        let retry_after = temporary.then_some([(header::RETRY_AFTER, RETRY_AFTER_SECONDS)]);
        (status, retry_after, Json(openai::error(&self.0))).into_response()
    }
}
