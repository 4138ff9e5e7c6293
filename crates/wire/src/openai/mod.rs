//! OpenAI's chat and text completions.

mod logprobs;
mod messages;
mod reply;
mod request;

use aloft_types::{ApiError, ErrorKind};
use serde_json::{Value, json};

pub(crate) use logprobs::Logprobs;
pub(crate) use reply::usage_fields;
pub(crate) use request::translate;

/// The body of an error reply, which is also the frame that ends a failed stream.
pub fn error(error: &ApiError) -> Value {
    let kind = match error.kind.status() {
        401 => "authentication_error",
        403 => "permission_error",
        429 if error.kind == ErrorKind::OverBudget => "insufficient_quota",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({ "error": { "message": error.message, "type": kind, "param": error.param, "code": error.kind.code() } })
}

/// One entry of `/v1/models`. `max_model_len` is vLLM's name for the context, which tools look for.
pub fn model(name: &str, created: i64, context: Option<usize>) -> Value {
    json!({ "id": name, "object": "model", "created": created, "owned_by": "aloft", "max_model_len": context })
}

pub fn list(items: impl Iterator<Item = Value>) -> Value {
    json!({ "object": "list", "data": items.collect::<Value>() })
}

/// Part of a longer list.
pub fn page(items: Vec<Value>, has_more: bool) -> Value {
    let id = |item: Option<&Value>| item.map_or("".into(), |item| item["id"].clone());
    json!({ "object": "list", "first_id": id(items.first()), "last_id": id(items.last()), "has_more": has_more, "data": items })
}
