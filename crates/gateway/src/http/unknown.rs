//! Requests that no route takes.

use aloft_types::{ApiError, ErrorKind};
use axum::extract::Request;

use super::body;
use super::failure::Failure;

pub async fn unknown_url(request: Request) -> Failure {
    let (method, path) = (request.method(), request.uri().path());
    let hint = match path {
        "/" => "the dashboard is at /ui",
        _ if path.starts_with("/v1/v1/") || path.starts_with("/v1/v2/") || path.starts_with("/v1/openai/") => {
            "leave /v1 off this client's base URL"
        }
        _ => "/openapi.json lists this server's routes",
    };
    let message = format!("there is no {method} {path}; {hint}");
    body::refuse(request, ApiError::new(ErrorKind::UnknownUrl, message))
}

pub async fn wrong_method(request: Request) -> Failure {
    let message = format!("{} does not take {}", request.uri().path(), request.method());
    body::refuse(request, ApiError::new(ErrorKind::MethodNotAllowed, message))
}
