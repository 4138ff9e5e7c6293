//! The routes that describe the server.

use std::collections::HashMap;

use aloft_types::ApiError;
use aloft_wire::{anthropic, openai};
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde_json::{Value, json};

use super::app::App;
use super::failure::Failure;
use crate::accounts::Caller;
use crate::catalog::{Catalog, still_loading};

const ANTHROPIC_HEADER: &str = "anthropic-version";

/// A gateway that has lost sight of the database reads its rivals' `term` here.
pub async fn health(State(app): State<App>) -> Json<Value> {
    Json(match app.admin.leadership.term() {
        Some(term) => json!({ "status": "ok", "role": "active", "term": term }),
        None => json!({ "status": "ok" }),
    })
}

pub async fn metrics(State(app): State<App>) -> impl IntoResponse {
    exposition(app.admin.scrape().await)
}

pub fn exposition(text: String) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

pub async fn openapi() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], include_str!("openapi.json"))
}

/// Whether the gateway takes requests, or the model that `?model=` names can answer now. A gateway with
/// no worker is ready, since it is a request that brings one.
pub async fn ready(
    State(app): State<App>,
    Query(query): Query<HashMap<String, String>>,
) -> Result<Json<Value>, Failure> {
    app.metering.check_ledger()?;
    let catalog = app.catalog.now()?;
    match query.get("model") {
        Some(name) => catalog.find(name)?.iter().try_for_each(|(backend, _)| backend.check_ready())?,
        None if catalog.workers.control.ask(|plane| plane.is_starting()).await? => return Err(still_loading().into()),
        None => {}
    }
    Ok(Json(json!({ "status": "ready" })))
}

/// Anthropic's SDKs ask at the same address, and are known by a header.
pub async fn models(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
) -> Result<Json<Value>, Failure> {
    let catalog = app.catalog.get().await?;
    let entries = catalog.names_for(&caller.workload.settings).filter_map(|name| entry(&catalog, name, &headers).ok());
    Ok(Json(if headers.contains_key(ANTHROPIC_HEADER) {
        openai::page(entries.collect(), false)
    } else {
        openai::list(entries)
    }))
}

pub async fn model(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, Failure> {
    let Path(name) = name.map_err(|rejection| ApiError::invalid("model", rejection.body_text()))?;
    let catalog = app.catalog.get().await?;
    catalog.check_access(&name, &caller.workload.settings)?;
    Ok(Json(entry(&catalog, &name, &headers)?))
}

fn entry(catalog: &Catalog, name: &str, headers: &HeaderMap) -> Result<Value, ApiError> {
    let context = catalog.find(name)?.iter().filter_map(|(target, _)| target.context()).min();
    Ok(match headers.contains_key(ANTHROPIC_HEADER) {
        true => anthropic::model(name, &format!("{:.0}", catalog.created), context),
        false => openai::model(name, catalog.created.as_second(), context),
    })
}
