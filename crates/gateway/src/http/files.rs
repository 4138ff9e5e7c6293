//! `/v1/files`.

use aloft_ledger::File;
use aloft_types::{ApiError, ErrorKind};
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use futures_util::stream;
use serde_json::{Value, json};

use super::app::{Answer, App};
use super::failure::Failure;
use super::query::{Id, Options, listed};
use super::upload;
use crate::accounts::Caller;
use crate::resources::Held;
use crate::storage::unavailable;

const MAX_LISTED: usize = 10_000;
/// For the parts of a file that wait for the socket.
const DOWNLOAD_MEMORY_BYTES: usize = 1 << 20;

pub fn routes() -> Router<App> {
    Router::new()
        .route("/v1/files", get(list).post(create))
        .route("/v1/files/{id}", get(retrieve).delete(delete))
        .route("/v1/files/{id}/content", get(content))
}

async fn create(State(app): State<App>, Extension(caller): Extension<Caller>, request: Request) -> Answer {
    Ok(Json(json(upload::receive(&app.storage, &caller.workload, request).await?)))
}

async fn list(State(app): State<App>, Extension(caller): Extension<Caller>, options: Options) -> Answer {
    let page = options.page(MAX_LISTED, MAX_LISTED)?;
    let files = app.storage.ledger.files(&caller.workload.settings.name, options.get("purpose"), &page).await;
    Ok(Json(listed(files.map_err(unavailable)?.into_iter().map(json), &page)))
}

async fn retrieve(State(app): State<App>, Extension(caller): Extension<Caller>, Id(id): Id) -> Answer {
    Ok(Json(json(find(&app, &caller, &id).await?)))
}

/// With its length given, a download that is cut short cannot pass for a whole one.
async fn content(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
) -> Result<Response, Failure> {
    let memory = caller.workload.resources().hold_input(DOWNLOAD_MEMORY_BYTES)?;
    let file = find(&app, &caller, &id).await?;
    let reader = app.storage.ledger.read_file(&file.id).await.map_err(unavailable)?;
    let parts = stream::try_unfold(Held { value: reader, memory }, async |mut reader| {
        reader.value.next().await.map(|part| part.map(|part| (part, reader)))
    });
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, file.bytes.to_string()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
    ];
    Ok((headers, Body::from_stream(parts)).into_response())
}

async fn delete(State(app): State<App>, Extension(caller): Extension<Caller>, Id(id): Id) -> Answer {
    app.storage.ledger.delete_file(&find(&app, &caller, &id).await?.id).await.map_err(unavailable)?;
    app.storage.sweep_soon();
    Ok(Json(json!({ "id": id, "object": "file", "deleted": true })))
}

async fn find(app: &App, caller: &Caller, id: &str) -> Result<File, ApiError> {
    let file = app.storage.ledger.file(&caller.workload.settings.name, id).await.map_err(unavailable)?;
    file.ok_or_else(|| ApiError::new(ErrorKind::NotFound, "this workload has no such file, or it has expired"))
}

fn json(File { id, name, purpose, bytes, created_at, expires_at }: File) -> Value {
    json!({
        "id": id, "object": "file", "filename": name, "purpose": purpose, "bytes": bytes, "status": "processed",
        "created_at": created_at.as_second(), "expires_at": expires_at.as_second(),
    })
}
