//! `/admin/…`.

use std::collections::HashMap;

use aloft_ledger::report;
use aloft_types::{ApiError, ErrorKind};
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::Uri;
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{Answer, App, unstoppable};
use crate::AdminCall;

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
        .route("/admin/status", get(status))
        .route("/admin/reload", post(reload))
        .route("/admin/audit", get(audit))
        .route("/admin/workers/{id}", delete(drain))
}

async fn answer(State(App { gateway, .. }): State<App>, call: AdminCall) -> Answer {
    Ok(Json(unstoppable(async move { gateway.accounts.administer(call).await }).await?))
}

async fn with_body<T: DeserializeOwned>(app: State<App>, body: Body, call: fn(T) -> AdminCall) -> Answer {
    let fields = serde_json::from_slice(&app.bodies.read(body).await?);
    let call =
        call(fields.map_err(|error| ApiError::new(ErrorKind::InvalidJson, format!("the body is not valid: {error}")))?);
    answer(app, call).await
}

async fn revoke(app: State<App>, uri: Uri) -> Answer {
    let call = uri.path().rsplit('/').next().and_then(AdminCall::revoke);
    answer(app, call.ok_or_else(|| ApiError::new(ErrorKind::NotFound, "a key's id is 12 hexadecimal digits"))?).await
}

async fn status(app: State<App>) -> Answer {
    let mut status = app.gateway.catalog_now()?.status();
    status["registry"] = app.gateway.reloads.status();
    Ok(Json(status))
}

async fn reload(app: State<App>) -> Answer {
    Ok(Json(app.gateway.reload().await?))
}

async fn audit(app: State<App>) -> Answer {
    Ok(Json(app.gateway.catalog_now()?.dispatcher.audit()))
}

async fn drain(app: State<App>, uri: Uri) -> Answer {
    let id = uri.path().rsplit('/').next().unwrap_or_default();
    app.gateway.catalog_now()?.dispatcher.drain(id)?;
    Ok(Json(json!({ "id": id, "state": "draining" })))
}

async fn cost(app: State<App>, Query(options): Query<HashMap<String, String>>) -> Answer {
    const OPTIONS: [&str; 3] = ["by", "since", "until"];
    if let Some(stray) = options.keys().find(|name| !OPTIONS.contains(&name.as_str())) {
        return Err(ApiError::invalid(stray, format!("the options are: {}", OPTIONS.join(", "))).into());
    }
    let [by, since, until] = OPTIONS.map(|name| options.get(name).map(String::as_str));
    let query = report::Query::parse(by, since, until, Timestamp::now());
    Ok(Json(
        app.gateway.accounts.cost(&query.map_err(|message| ApiError::new(ErrorKind::InvalidValue, message))?).await?,
    ))
}
