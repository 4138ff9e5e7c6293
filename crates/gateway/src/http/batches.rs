//! `/v1/batches`.

use std::sync::Arc;

use aloft_ledger::{Batch, BatchStatus};
use aloft_types::Named;
use aloft_wire::batch::Order;
use aloft_wire::responses::usage_fields;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::app::{Answer, App, unstoppable};
use super::inference::with_header_tags;
use super::query::{Id, Options, listed};
use crate::accounts::Caller;
use crate::storage::{self, unavailable};

pub fn routes() -> Router<App> {
    Router::new()
        .route("/v1/batches", get(list).post(create))
        .route("/v1/batches/{id}", get(retrieve))
        .route("/v1/batches/{id}/cancel", post(cancel))
}

async fn create(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Answer {
    let order = app.bodies.parse(&headers, body, caller.workload.resources(), Order::parse).await;
    caller.enter()?;
    let (order, batches) = (order?.value, Arc::clone(&app.batches));
    let tags = with_header_tags(order.metadata.clone(), &headers)?;
    let batch = unstoppable(async move { batches.create(order, tags, &caller).await }).await?;
    Ok(Json(json(&app, batch)))
}

async fn list(State(app): State<App>, Extension(caller): Extension<Caller>, options: Options) -> Answer {
    let page = options.page(20, 100)?;
    let batches = app.storage.ledger.batches(&caller.workload.settings.name, &page).await.map_err(unavailable)?;
    Ok(Json(listed(batches.into_iter().map(|batch| json(&app, batch)), &page)))
}

async fn retrieve(State(app): State<App>, Extension(caller): Extension<Caller>, Id(id): Id) -> Answer {
    Ok(Json(json(&app, app.batches.get(&caller.workload.settings.name, &id).await?)))
}

async fn cancel(State(app): State<App>, Extension(caller): Extension<Caller>, Id(id): Id) -> Answer {
    let batches = Arc::clone(&app.batches);
    let batch = unstoppable(async move { batches.cancel(&caller.workload.settings.name, &id).await }).await?;
    Ok(Json(json(&app, batch)))
}

/// A field that has no value yet is null, as at OpenAI, though its schema leaves such fields out.
fn json(app: &App, batch: Batch) -> Value {
    let seconds = |time: Option<Timestamp>| time.map(Timestamp::as_second);
    let ended = |status| seconds(batch.ended_at.filter(|_| batch.status == status));
    let flaws =
        batch.errors.as_deref().filter(|_| batch.ended_at.is_some()).and_then(|flaws| storage::parse(flaws).ok());
    json!({
        "id": batch.id, "object": "batch", "endpoint": batch.endpoint, "model": batch.model, "status": batch.status.name(),
        "waiting_for": app.batches.obstacle(&batch.id),
        "errors": flaws.map(|flaws| json!({ "object": "list", "data": flaws })),
        "input_file_id": batch.input_file, "output_file_id": batch.output_file, "error_file_id": batch.error_file,
        "completion_window": batch.completion_window,
        "created_at": batch.created_at.as_second(), "expires_at": batch.expires_at.as_second(),
        "in_progress_at": seconds(batch.in_progress_at), "finalizing_at": seconds(batch.finalizing_at),
        "cancelling_at": seconds(batch.cancelling_at),
        "completed_at": ended(BatchStatus::Completed), "failed_at": ended(BatchStatus::Failed),
        "expired_at": ended(BatchStatus::Expired), "cancelled_at": ended(BatchStatus::Cancelled),
        "request_counts": { "total": batch.total, "completed": batch.completed, "failed": batch.failed },
        "usage": usage_fields(&batch.usage),
        "metadata": Value::from_iter(batch.metadata.iter()),
    })
}
