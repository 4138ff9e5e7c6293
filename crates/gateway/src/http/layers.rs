//! What a request passes through before its handler.

use std::convert::Infallible;
use std::net::IpAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use aloft_policy::Allowance;
use aloft_types::{ApiError, ErrorKind};
use aloft_wire::{anthropic, cohere};
use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, Uri, header};
use axum::middleware::Next;
use axum::response::{AppendHeaders, IntoResponse, Response};
use futures_util::FutureExt;
use tower::Service;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use super::app::App;
use super::body;
use super::connections::Spare;
use super::failure::Failure;
use crate::accounts::{Caller, Operator};
use crate::ids::{REQUEST_ID, new_id};

/// The login of whoever holds the admin key, as the command line sends it.
const ACTOR_HEADER: &str = "x-aloft-actor";
const PREFLIGHT_LIFE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct RequestId(pub String);

/// Also puts any error on Anthropic's or Cohere's routes into that vendor's shape.
pub async fn with_request_id(mut request: Request, mut router: Router) -> Result<Response, Infallible> {
    let id = new_id();
    request.extensions_mut().insert(RequestId(id.clone()));
    let is_anthropic = request.uri().path().starts_with("/v1/messages");
    let is_cohere = matches!(request.uri().path(), "/v1/embed" | "/v2/embed" | "/v1/rerank" | "/v2/rerank");
    let answering = AssertUnwindSafe(router.call(request)).catch_unwind();
    let mut response = answering.await.unwrap_or_else(|_| Ok(panicked()))?;
    if let Some(error) = response.extensions_mut().remove::<ApiError>().filter(|_| is_anthropic || is_cohere) {
        let body = if is_anthropic { anthropic::error(&error, &id) } else { cohere::error(&error) };
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = body.to_string().into();
    }
    Ok((is_anthropic.then(|| [("request-id", id.clone())]), [(REQUEST_ID, id)], response).into_response())
}

fn panicked() -> Response {
    Failure::from(ApiError::new(ErrorKind::Internal, "the gateway failed on this request; its log says where"))
        .into_response()
}

/// No page may call the admin API or join the fleet, whatever its origin.
pub fn cors(origins: &Arc<[String]>) -> Option<CorsLayer> {
    let allowed = Arc::clone(origins);
    let origin = AllowOrigin::predicate(move |origin, request| {
        !["/admin", "/fleet", "/metrics"].iter().any(|closed| request.uri.path().starts_with(closed))
            && allowed.iter().any(|allowed| allowed == "*" || origin == allowed)
    });
    let layer = CorsLayer::new().allow_origin(origin).allow_methods([Method::GET, Method::POST, Method::DELETE]);
    (!origins.is_empty())
        .then(|| layer.allow_headers(AllowHeaders::mirror_request()).expose_headers(Any).max_age(PREFLIGHT_LIFE))
}

/// [`as_workload`] as a layer, which hands the caller on in the request's extensions.
pub async fn identify(State(app): State<App>, request: Request, next: Next) -> Result<Response, Failure> {
    let serve = |caller, mut request: Request| {
        request.extensions_mut().insert(caller);
        next.run(request)
    };
    as_workload(&app, request, serve).await
}

/// Finds the request's workload, and tells it what is left of its limits.
pub async fn as_workload<F: Future<Output: IntoResponse>>(
    app: &App,
    request: Request,
    serve: impl FnOnce(Caller, Request) -> F,
) -> Result<Response, Failure> {
    let accounts = &app.accounts;
    let is_open = accounts.require_keys() || app.allow_unauthenticated;
    let place = if is_open { Ok(()) } else { check_local(request.headers(), &app.cors_origins) };
    let admitted = place.and_then(|()| accounts.identify(secret(request.headers()))).and_then(|caller| {
        let spare = request.extensions().get::<Spare>();
        spare.map_or(Ok(()), |spare| spare.claim(&caller.workload.share)).map(|()| caller)
    });
    let caller = match admitted {
        Ok(caller) => caller,
        Err(error) => return Err(body::refuse(request, error)),
    };
    let response = serve(caller.clone(), request).await;
    let allowances = ["requests", "tokens"].into_iter().zip(caller.allowances());
    let headers = allowances
        .flat_map(|(unit, allowance)| allowance.map(|allowance| rate_limit_headers(unit, allowance)))
        .flatten();
    Ok((AppendHeaders(headers), response).into_response())
}

/// Hands the operator on in the request's extensions. A viewer gets past it only with GET.
pub async fn operators_only(State(app): State<App>, mut request: Request, next: Next) -> Result<Response, Failure> {
    let operator = operator(&app, request.headers())?;
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        operator.check_may_change()?;
    }
    request.extensions_mut().insert(operator);
    Ok(([(header::CACHE_CONTROL, "no-store")], next.run(request).await).into_response())
}

fn operator(app: &App, headers: &HeaderMap) -> Result<Operator, ApiError> {
    if shows(headers, app.admin_key) {
        return Ok(Operator::unnamed("admin key", headers.get(ACTOR_HEADER).and_then(|login| login.to_str().ok())));
    }
    secret(headers).and_then(|secret| app.accounts.operator(secret)).unwrap_or_else(|| {
        let message = "this needs the admin key, which is the gateway's ALOFT_ADMIN_KEY, or else in admin.key in its data_dir; \
                       or a key from `aloft keys create --role`";
        Err(ApiError::new(ErrorKind::InvalidKey, message))
    })
}

/// The metrics name workloads and what they spend, so they are open only to those whom the API is open to with no key.
pub async fn monitors_only(State(app): State<App>, request: Request, next: Next) -> Result<Response, Failure> {
    let headers = request.headers();
    let is_open = !app.accounts.require_keys() && (app.allow_unauthenticated || check_local(headers, &[]).is_ok());
    let sees_all = || operator(&app, headers).is_ok_and(|operator| operator.scope().is_none());
    if !(is_open || sees_all() || app.metrics_key.is_some_and(|key| shows(headers, key))) {
        let message = "this needs the admin key, or the gateway's ALOFT_METRICS_KEY, as `Authorization: Bearer KEY`";
        return Err(ApiError::new(ErrorKind::InvalidKey, message).into());
    }
    Ok(next.run(request).await)
}

/// blake3 compares hashes in constant time.
fn shows(headers: &HeaderMap, key: blake3::Hash) -> bool {
    secret(headers).is_some_and(|secret| blake3::hash(secret.as_bytes()) == key)
}

pub fn secret(headers: &HeaderMap) -> Option<&str> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let bearer = text("authorization")
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    bearer.map(|(_, secret)| secret).or_else(|| text("x-api-key")).or_else(|| text("api-key")).map(str::trim)
}

/// Listening on loopback is not enough: any web page can post to it, or rebind its own name to it.
/// A site that `origins` names is let in, but `*` does not open a server with no keys to every page.
fn check_local(headers: &HeaderMap, origins: &[String]) -> Result<(), ApiError> {
    let is_named = |value: &HeaderValue| origins.iter().any(|origin| origin != "*" && value == origin);
    let foreign = [header::HOST, header::ORIGIN].into_iter().find(|name| {
        !headers
            .get_all(name)
            .iter()
            .all(|value| names_this_machine(value) || (name == header::ORIGIN && is_named(value)))
    });
    foreign.map_or(Ok(()), |name| {
        let message = format!(
            "the {name} header names another machine, and this server has no keys; \
             make one with `aloft keys create`, or set `allow_unauthenticated = true` under [server]"
        );
        Err(ApiError::new(ErrorKind::Forbidden, message))
    })
}

fn names_this_machine(value: &HeaderValue) -> bool {
    let uri = Uri::try_from(value.as_bytes()).unwrap_or_default();
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn rate_limit_headers(unit: &str, Allowance { limit, remaining, reset }: Allowance) -> [(String, String); 3] {
    // OpenAI writes these times as Go does.
    let reset = match reset.as_millis() {
        0 => "0s".to_owned(),
        millis @ ..1_000 => format!("{millis}ms"),
        millis @ ..60_000 => format!("{}s", millis as f64 / 1e3),
        millis => format!("{}m{}s", millis / 60_000, (millis % 60_000) as f64 / 1e3),
    };
    let values = [("limit", limit.to_string()), ("remaining", remaining.to_string()), ("reset", reset)];
    values.map(|(name, value)| (format!("x-ratelimit-{name}-{unit}"), value))
}
