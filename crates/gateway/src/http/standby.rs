//! All that a gateway answers while another holds the lease.

use aloft_types::{ApiError, ErrorKind};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;

use super::{body, status};
use crate::admin::scrape_standby;

pub fn router() -> Router {
    let refusal =
        || ApiError::retryable(ErrorKind::Standby, "this gateway is a standby; the active one's /ready answers 200");
    Router::new()
        .route("/health", get(async || Json(json!({ "status": "ok", "role": "standby" }))))
        .route("/metrics", get(async || status::exposition(scrape_standby())))
        .fallback(async move |request| body::refuse(request, refusal()))
}
