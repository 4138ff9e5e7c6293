//! Errors as HTTP responses.

use aloft_types::ApiError;
use aloft_wire::openai;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};

/// The one way that an error becomes an HTTP response.
pub struct Failure(ApiError);

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0.kind.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let advice = match self.0.retry_after {
            Some(wait) => Some([("retry-after", wait.as_secs_f64().ceil().to_string())]),
            // The SDKs retry these unless they are told not to.
            None => matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::CONFLICT)
                .then(|| [("x-should-retry", "false".to_owned())]),
        };
        let body = Json(openai::error(&self.0));
        (status, advice, Extension(self.0), body).into_response()
    }
}
