//! Stored responses.

use aloft_ledger::{Page, StoredResponse};
use aloft_types::{ApiError, ErrorKind};
use axum::extract::State;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};

use super::app::{Answer, App};
use super::failure::Failure;
use super::inference::json_body;
use super::query::{Id, Options, listed};
use crate::accounts::Caller;
use crate::resources::Held;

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
    let Held { value: stored, memory } = find(&app, &caller, &id).await?;
    Ok(json_body(Held { value: stored.response, memory }))
}

async fn input_items(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Id(id): Id,
    options: Options,
) -> Result<Response, Failure> {
    let page = options.page(20, 100)?;
    let Held { value: stored, memory } = find(&app, &caller, &id).await?;
    let input = Held { value: stored.input.into_bytes(), memory };
    let mut listing = caller.workload.resources().parse(input, move |input| list_items(input, &page)).await?;
    listing.memory.force(listing.value.len());
    Ok(json_body(listing))
}

fn list_items(input: &[u8], page: &Page) -> Result<String, ApiError> {
    let mut items: Vec<Value> = serde_json::from_slice(input).map_err(|_| not_found())?;
    if !page.is_ascending {
        items.reverse();
    }
    let start =
        page.after.as_ref().map_or(Some(0), |after| Some(items.iter().position(|item| item["id"] == **after)? + 1));
    let start = start.ok_or_else(|| ApiError::invalid("after", "`after` is not one of this response's items"))?;
    Ok(listed(items.drain(start..), page).to_string())
}

async fn delete(State(app): State<App>, Extension(caller): Extension<Caller>, Id(id): Id) -> Answer {
    app.storage.delete_response(&caller.workload.settings.name, &id).await?.then_some(()).ok_or_else(not_found)?;
    Ok(Json(json!({ "id": id, "object": "response", "deleted": true })))
}

async fn find(app: &App, caller: &Caller, id: &str) -> Result<Held<StoredResponse>, ApiError> {
    let workload = &caller.workload;
    app.storage.held_response(&workload.settings.name, id, workload.resources()).await?.ok_or_else(not_found)
}

fn not_found() -> ApiError {
    ApiError::new(ErrorKind::NotFound, "this workload has stored no such response, or it has expired")
}
