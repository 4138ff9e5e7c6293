use std::net::IpAddr;

use aloft_types::{ApiError, ErrorKind};
use axum::extract::Request;
use axum::http::{HeaderValue, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::Failure;

#[derive(Clone, Default)]
pub struct RequestId(pub String);

pub async fn request_id(mut request: Request, next: Next) -> Response {
    let id = uuid::Uuid::now_v7().simple().to_string();
    request.extensions_mut().insert(RequestId(id.clone()));
    ([("x-request-id", id)], next.run(request).await).into_response()
}

/// Listening on loopback is not enough: any web page can post to it, or rebind its own name to it.
pub async fn local_only(request: Request, next: Next) -> Result<Response, Failure> {
    for name in [header::HOST, header::ORIGIN] {
        if !request.headers().get_all(&name).iter().all(names_this_machine) {
            let message = format!(
                "the {name} header names another machine, and this server has no keys; \
                 set `allow_unauthenticated = true` under [server] to answer anyone"
            );
            return Err(ApiError::new(ErrorKind::Forbidden, message).into());
        }
    }
    Ok(next.run(request).await)
}

fn names_this_machine(value: &HeaderValue) -> bool {
    let uri = Uri::try_from(value.as_bytes()).unwrap_or_default();
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
