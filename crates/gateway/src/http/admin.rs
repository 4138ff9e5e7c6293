//! `/admin/…`. Its layer lets only an admin use any method but GET.

use aloft_ledger::Event;
use aloft_types::{ApiError, ErrorKind, Workload};
use aloft_wire::Endpoint;
use aloft_wire::admin::{Audit, RegistryStatus, Status};
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::Response;
use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::app::{Answer, App, unstoppable};
use super::failure::Failure;
use super::layers::RequestId;
use super::query::{Id, Options};
use super::{inference, reports};
use crate::accounts::{AdminCall, Operator, key_id};

pub fn routes() -> Router<App> {
    Router::new()
        .route("/admin/whoami", get(async |operator: Extension<Operator>| Json(operator.to_json())))
        .route("/admin/keys", get(|app, operator| answer(app, operator, AdminCall::ListKeys)))
        .route("/admin/keys", post(|app, operator, body| with_body(app, operator, body, AdminCall::CreateKey)))
        .route("/admin/keys/{id}", delete(revoke))
        .route("/admin/keys/{id}/rotate", post(rotate))
        .route("/admin/workloads", get(|app, operator| answer(app, operator, AdminCall::ListWorkloads)))
        .route(
            "/admin/overrides",
            post(|app, operator, body| with_body(app, operator, body, AdminCall::OverrideBudget)),
        )
        .route("/admin/corrections", post(|app, operator, body| with_body(app, operator, body, AdminCall::Reprice)))
        .route("/admin/corrections/{id}", delete(undo_correction))
        .route("/admin/playground", post(playground))
        .route("/admin/status", get(status))
        .route("/admin/reload", post(reload))
        .route("/admin/audit", get(audit))
        .route("/admin/workers/{id}", delete(drain))
        .merge(reports::routes())
}

async fn answer(State(app): State<App>, Extension(operator): Extension<Operator>, call: AdminCall) -> Answer {
    Ok(Json(unstoppable(async move { app.accounts.administer(call, &operator).await }).await?))
}

/// An empty body has no fields.
async fn with_body<T: DeserializeOwned>(
    app: State<App>,
    operator: Extension<Operator>,
    body: Body,
    call: impl FnOnce(T) -> AdminCall,
) -> Answer {
    let body = app.bodies.read_for_admin(body).await?;
    let fields = serde_json::from_slice(if body.is_empty() { b"{}" } else { &body });
    let fields =
        fields.map_err(|error| ApiError::new(ErrorKind::InvalidJson, format!("the body is not valid: {error}")))?;
    answer(app, operator, call(fields)).await
}

async fn revoke(app: State<App>, operator: Extension<Operator>, Id(id): Id) -> Answer {
    answer(app, operator, AdminCall::RevokeKey { id: named_key(&id)? }).await
}

async fn rotate(app: State<App>, operator: Extension<Operator>, Id(id): Id, body: Body) -> Answer {
    let id = named_key(&id)?;
    with_body(app, operator, body, |rotation| AdminCall::RotateKey { id, rotation }).await
}

fn named_key(id: &str) -> Result<String, ApiError> {
    key_id(id).ok_or_else(|| ApiError::new(ErrorKind::NotFound, "a key's id is 12 hexadecimal digits"))
}

async fn undo_correction(app: State<App>, operator: Extension<Operator>, Id(id): Id) -> Answer {
    let number = id.parse().map_err(|_| ApiError::new(ErrorKind::NotFound, "a correction's id is its number"))?;
    answer(app, operator, AdminCall::UndoCorrection { number }).await
}

async fn status(app: State<App>, operator: Extension<Operator>) -> Answer<Status> {
    operator.check_sees_all()?;
    let mut status = app.admin.status().await?;
    // The rest of a refusal quotes the file, which may hold a secret.
    if let (Some(problem), Err(_)) = (&mut status.registry.problem, operator.check_may_change()) {
        problem.truncate(problem.find('\n').unwrap_or(problem.len()));
    }
    Ok(Json(status))
}

async fn reload(app: State<App>, operator: Extension<Operator>) -> Answer<RegistryStatus> {
    Ok(Json(app.admin.reload(&operator.actor).await?))
}

async fn audit(app: State<App>, operator: Extension<Operator>) -> Answer<Audit> {
    operator.check_sees_all()?;
    Ok(Json(app.catalog.now()?.workers.control.ask_after_tick(|plane| plane.audit()).await?))
}

async fn drain(State(app): State<App>, Extension(operator): Extension<Operator>, Id(id): Id) -> Answer {
    let answer = json!({ "id": id, "state": "draining" });
    let event = Event::new(&operator.actor, "worker.drain", &id, "it takes no more requests".into());
    let drained = async move {
        let catalog = app.catalog.now()?;
        if !catalog.upstreams.iter().any(|upstream| upstream.drain(&id)) {
            catalog.workers.control.ask(move |plane| plane.drain(&id)).await??;
        }
        app.metering.recorder.record_event(event);
        // Once this has answered, the worker gets no new request.
        catalog.workers.control.ask_after_tick(|_| ()).await
    };
    Ok(Json(unstoppable(drained).await.map(|()| answer)?))
}

/// A chat completion with no API key. It is limited and billed like any other of its workload's.
async fn playground(
    State(app): State<App>,
    Extension(RequestId(id)): Extension<RequestId>,
    options: Options,
    request: Request,
) -> Result<Response, Failure> {
    let caller = app.accounts.caller(options.get("workload").unwrap_or(Workload::DEFAULT), None)?;
    inference::metered(Endpoint::Chat, &app, id, caller, request).await
}
