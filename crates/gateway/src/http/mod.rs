//! The HTTP surface.

mod admin;
mod batches;
mod body;
mod files;
mod inference;
mod layers;
mod query;
mod responses;
mod server;
mod standby;
mod status;
mod tls;
mod ui;
mod upload;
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
use axum::{Extension, Json, Router};
use serde_json::Value;
use tower::ServiceBuilder;
use tower_http::catch_panic::CatchPanicLayer;

pub use server::Server;

use crate::Gateway;
use body::BodyLimits;

type Answer = Result<Json<Value>, Failure>;

#[derive(Clone)]
struct App {
    gateway: Arc<Gateway>,
    bodies: Arc<BodyLimits>,
    allow_unauthenticated: bool,
    cors_origins: Arc<[String]>,
}

/// Every route, and the layers in front of each.
fn router(gateway: Arc<Gateway>, settings: &aloft_registry::Server) -> Router {
    let bodies = Arc::new(BodyLimits::new(settings.max_body_bytes));
    let app = App {
        gateway,
        bodies,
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

async fn unknown_url(request: Request) -> Failure {
    let (method, path) = (request.method(), request.uri().path());
    let hint = match path {
        "/" => "the dashboard is at /ui",
        _ if path.starts_with("/v1/v1/") => "leave /v1 off this client's base URL",
        _ if Endpoint::ALL.iter().any(|endpoint| endpoint.path() == path) => "end this client's base URL with /v1",
        _ => "/openapi.json lists this server's routes",
    };
    let message = format!("there is no {method} {path}; {hint}");
    body::refuse(request, ApiError::new(ErrorKind::UnknownUrl, message)).await
}

async fn wrong_method(request: Request) -> Failure {
    let message = format!("{} does not take {}", request.uri().path(), request.method());
    body::refuse(request, ApiError::new(ErrorKind::MethodNotAllowed, message)).await
}

/// Runs a change as a task of its own, so that a hang-up cannot leave it half made.
async fn unstoppable<T: Send + 'static>(
    change: impl Future<Output = Result<T, ApiError>> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::spawn(change).await.map_err(|error| ApiError::new(ErrorKind::Internal, error.to_string()))?
}

fn panicked(_: Box<dyn Any + Send>) -> Response {
    Failure(ApiError::new(ErrorKind::Internal, "the gateway failed on this request; its log says where"))
        .into_response()
}

/// The one way that an error becomes an HTTP response.
pub struct Failure(ApiError);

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
            // The SDKs retry these unless they are told not to.
            None => matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::CONFLICT)
                .then(|| [("x-should-retry", "false".to_owned())]),
        };
        let body = Json(openai::error(&self.0));
        (status, advice, Extension(self.0), body).into_response()
    }
}
