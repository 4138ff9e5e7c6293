//! Stored responses.

use aloft_ledger::StoredResponse;
use aloft_types::{ApiError, ErrorKind};
use axum::extract::State;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};

use super::app::{Answer, App};
use super::failure::Failure;
use super::inference::counted;
use super::query::{Id, Options, listed};
use crate::accounts::Caller;
use crate::storage;

pub fn routes() -> Router<App> {
    Router::new()
        .route("/v1/responses/{id}", get(retrieve).delete(delete))
        .route("/v1/responses/{id}/input_items", get(input_items))
        // Or it would be taken for an id.
        .route("/v1/responses/compact", post(super::unknown::unknown_url))
}

async fn retrieve(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    options: Options,
) -> Result<Response, Failure> {
    if options.get("stream").is_some_and(|stream| stream != "false") {
        return Err(ApiError::new(ErrorKind::Unsupported, "a stored response is not streamed again")
            .at("stream")
            .into());
    }
    Ok(counted(find(&app, &caller, &id).await?.response, &caller.workload.send_buffer))
}

async fn input_items(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    options: Options,
) -> Answer {
    let page = options.page(20, 100)?;
    let Value::Array(mut items) = storage::parse(&find(&app, &caller, &id).await?.input)? else {
        return Err(not_found().into());
    };
    if !page.is_ascending {
        items.reverse();
    }
    let start =
        page.after.as_ref().map_or(Some(0), |after| Some(items.iter().position(|item| item["id"] == **after)? + 1));
    let start = start.ok_or_else(|| ApiError::invalid("after", "`after` is not one of this response's items"))?;
    Ok(Json(listed(items.drain(start..), &page)))
}

async fn delete(State(app): State<App>, Extension(caller): Extension<Caller>, Id(id): Id) -> Answer {
    app.storage.delete_response(&caller.workload.settings.name, &id).await?.then_some(()).ok_or_else(not_found)?;
    Ok(Json(json!({ "id": id, "object": "response", "deleted": true })))
}

async fn find(app: &App, caller: &Caller, id: &str) -> Result<StoredResponse, ApiError> {
    caller.workload.send_buffer.check()?;
    app.storage.response(&caller.workload.settings.name, id).await?.ok_or_else(not_found)
}

fn not_found() -> ApiError {
    ApiError::new(ErrorKind::NotFound, "this workload has stored no such response, or it has expired")
}
