//! Requests that no route takes.

use aloft_types::{ApiError, ErrorKind};
use aloft_wire::Endpoint;
use axum::extract::Request;

use super::body;
use super::failure::Failure;

pub async fn unknown_url(request: Request) -> Failure {
    let (method, path) = (request.method(), request.uri().path());
    let hint = match path {
        "/" => "the dashboard is at /ui",
        _ if path.starts_with("/v1/v1/") => "leave /v1 off this client's base URL",
        _ if Endpoint::ALL.iter().any(|endpoint| endpoint.path() == path) => "end this client's base URL with /v1",
        _ => "/openapi.json lists this server's routes",
    };
    let message = format!("there is no {method} {path}; {hint}");
    body::refuse(request, ApiError::new(ErrorKind::UnknownUrl, message))
}

pub async fn wrong_method(request: Request) -> Failure {
    let message = format!("{} does not take {}", request.uri().path(), request.method());
    body::refuse(request, ApiError::new(ErrorKind::MethodNotAllowed, message))
}
