//! Anthropic's Messages.

mod reply;
mod request;

use aloft_types::{ApiError, ErrorKind};
use serde_json::{Value, json};

pub(crate) use request::translate;

/// `param` and `code` are ours: Anthropic's errors have neither.
pub fn error(error: &ApiError, request_id: &str) -> Value {
    let kind = match error.kind.status() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 if error.kind == ErrorKind::OverBudget => "billing_error",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        504 => "timeout_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    let fields = json!({ "type": kind, "message": error.message, "param": error.param, "code": error.kind.code() });
    json!({ "type": "error", "error": fields, "request_id": request_id })
}

/// One entry of `/v1/models`. `created` is in RFC 3339.
pub fn model(name: &str, created: &str, context: Option<usize>) -> Value {
    json!({ "id": name, "type": "model", "display_name": name, "created_at": created, "max_input_tokens": context })
}
