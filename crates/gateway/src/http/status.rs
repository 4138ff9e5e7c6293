//! The routes that describe the server.

use std::collections::HashMap;

use aloft_types::ApiError;
use aloft_wire::openai;
use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query, State};
use serde_json::{Value, json};

use super::{App, Failure};

pub async fn health() -> Json<Value> {
    Json(json!({ "status": "ok" }))
}

/// Whether every model, or the one that `?model=` names, can answer now.
pub async fn ready(
    State(app): State<App>,
    Query(query): Query<HashMap<String, String>>,
) -> Result<Json<Value>, Failure> {
    app.gateway.check_ledger()?;
    let catalog = app.gateway.catalog_now()?;
    match query.get("model") {
        Some(name) => catalog.find(name)?.worker.check_alive()?,
        None => catalog.models().try_for_each(|model| model.worker.check_alive())?,
    }
    Ok(Json(json!({ "status": "ready" })))
}

pub async fn models(State(app): State<App>) -> Result<Json<Value>, Failure> {
    let catalog = app.gateway.catalog().await?;
    let entries = catalog
        .models()
        .flat_map(|model| model.names().map(|name| openai::model(name, catalog.created, model.loaded.context)));
    Ok(Json(openai::list(entries)))
}

pub async fn model(State(app): State<App>, name: Result<Path<String>, PathRejection>) -> Result<Json<Value>, Failure> {
    let Path(name) = name.map_err(|rejection| ApiError::invalid("model", rejection.body_text()))?;
    let catalog = app.gateway.catalog().await?;
    Ok(Json(openai::model(&name, catalog.created, catalog.find(&name)?.loaded.context)))
}
