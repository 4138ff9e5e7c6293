//! `/admin/…`.

use std::time::Duration;

use aloft_ledger::report;
use aloft_types::{ApiError, ErrorKind, Workload};
use aloft_wire::Endpoint;
use aloft_wire::admin::{Audit, RegistryStatus, Status};
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::Response;
use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::json;
use serde_json::value::RawValue;

use super::app::{Answer, App, unstoppable};
use super::failure::Failure;
use super::inference;
use super::layers::RequestId;
use super::query::{Id, Options};
use crate::accounts::{AdminCall, Caller};

/// Where no start is given.
const HISTORY: Duration = Duration::from_secs(3600);

pub fn routes() -> Router<App> {
    Router::new()
        .route(
            "/admin/keys",
            get(|app| answer(app, AdminCall::ListKeys)).post(|app, body| with_body(app, body, AdminCall::CreateKey)),
        )
        .route("/admin/keys/{id}", delete(revoke))
        .route("/admin/workloads", get(|app| answer(app, AdminCall::ListWorkloads)))
        .route("/admin/overrides", post(|app, body| with_body(app, body, AdminCall::OverrideBudget)))
        .route("/admin/cost", get(cost))
        .route("/admin/history", get(history))
        .route("/admin/playground", post(playground))
        .route("/admin/status", get(status))
        .route("/admin/reload", post(reload))
        .route("/admin/audit", get(audit))
        .route("/admin/workers/{id}", delete(drain))
}

async fn answer(State(app): State<App>, call: AdminCall) -> Answer {
    Ok(Json(unstoppable(async move { app.accounts.administer(call).await }).await?))
}

async fn with_body<T: DeserializeOwned>(app: State<App>, body: Body, call: fn(T) -> AdminCall) -> Answer {
    let fields = serde_json::from_slice(&app.bodies.read_for_admin(body).await?);
    let call =
        call(fields.map_err(|error| ApiError::new(ErrorKind::InvalidJson, format!("the body is not valid: {error}")))?);
    answer(app, call).await
}

async fn revoke(app: State<App>, Id(id): Id) -> Answer {
    let call = AdminCall::revoke(&id);
    answer(app, call.ok_or_else(|| ApiError::new(ErrorKind::NotFound, "a key's id is 12 hexadecimal digits"))?).await
}

async fn status(app: State<App>) -> Answer<Status> {
    Ok(Json(app.admin.status().await?))
}

async fn reload(app: State<App>) -> Answer<RegistryStatus> {
    Ok(Json(app.admin.reload().await?))
}

async fn audit(app: State<App>) -> Answer<Audit> {
    Ok(Json(app.catalog.now()?.workers.control.ask_after_tick(|plane| plane.audit()).await?))
}

async fn drain(app: State<App>, Id(id): Id) -> Answer {
    let answer = json!({ "id": id, "state": "draining" });
    let control = app.catalog.now()?.workers.control.clone();
    if app.catalog.now()?.upstreams.iter().any(|upstream| upstream.drain(&id)) {
        return Ok(Json(answer));
    }
    control.ask(move |plane| plane.drain(&id)).await??;
    // Once this has answered, the worker gets no new request.
    control.ask_after_tick(|_| ()).await?;
    Ok(Json(answer))
}

async fn cost(app: State<App>, options: Options) -> Answer<Box<RawValue>> {
    Ok(Json(app.accounts.cost(&query(&options, &["by", "since", "until"])?).await?))
}

async fn history(app: State<App>, options: Options) -> Answer {
    let report::Query { since, until, .. } = query(&options, &["since", "until"])?;
    Ok(Json(app.accounts.history(&(since.unwrap_or(until - HISTORY)..until)).await?))
}

fn query(options: &Options, known: &[&str]) -> Result<report::Query, ApiError> {
    options.only(known)?;
    let [by, since, until] = ["by", "since", "until"].map(|name| options.get(name));
    report::Query::parse(by, since, until, Timestamp::now())
        .map_err(|message| ApiError::new(ErrorKind::InvalidValue, message))
}

/// A chat completion with no API key. It is limited and billed like any other of its workload's.
async fn playground(
    State(app): State<App>,
    Extension(RequestId(id)): Extension<RequestId>,
    options: Options,
    request: Request,
) -> Result<Response, Failure> {
    let workload = app.accounts.workload(options.get("workload").unwrap_or(Workload::DEFAULT))?;
    inference::metered(Endpoint::Chat, &app, id, Caller { workload, key_id: None }, request).await
}
