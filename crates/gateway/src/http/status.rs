//! The routes that describe the server.

use std::collections::HashMap;

use aloft_types::ApiError;
use aloft_wire::openai;
use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query, State};
use serde_json::{Value, json};

use super::{App, Failure};
use crate::Catalog;

pub async fn health() -> Json<Value> {
    Json(json!({ "status": "ok" }))
}

/// Whether the gateway takes requests, or the model that `?model=` names can answer now. A gateway with
/// no worker is ready, since it is a request that brings one.
pub async fn ready(
    State(app): State<App>,
    Query(query): Query<HashMap<String, String>>,
) -> Result<Json<Value>, Failure> {
    app.gateway.check_ledger()?;
    let catalog = app.gateway.catalog_now()?;
    match query.get("model") {
        Some(name) => catalog.find(name)?.iter().try_for_each(|(target, _)| target.check_ready())?,
        None if catalog.dispatcher.is_starting() => return Err(crate::still_loading().into()),
        None => {}
    }
    Ok(Json(json!({ "status": "ready" })))
}

pub async fn models(State(app): State<App>) -> Result<Json<Value>, Failure> {
    let catalog = app.gateway.catalog().await?;
    Ok(Json(openai::list(catalog.names().filter_map(|name| entry(&catalog, name).ok()))))
}

pub async fn model(State(app): State<App>, name: Result<Path<String>, PathRejection>) -> Result<Json<Value>, Failure> {
    let Path(name) = name.map_err(|rejection| ApiError::invalid("model", rejection.body_text()))?;
    let catalog = app.gateway.catalog().await?;
    Ok(Json(entry(&catalog, &name)?))
}

fn entry(catalog: &Catalog, name: &str) -> Result<Value, ApiError> {
    Ok(openai::model(
        name,
        catalog.created,
        catalog.find(name)?.iter().filter_map(|(target, _)| target.context()).min(),
    ))
}
