//! Reading another server's errors.

use aloft_types::{ApiError, ErrorKind};
use serde_json::Value;

/// Of an upstream's own words, in an error.
const MAX_QUOTED_CHARACTERS: usize = 1_000;
/// How servers say that a request does not fit the context, in lower case.
const TOO_LONG: [&str; 10] = [
    "context length",
    "context window",
    "context size",
    "maximum model length",
    "max_model_len",
    "maximum allowed length",
    "maximum prompt length",
    "prompt is too long",
    "input is too long",
    "input token count",
];
/// How they say that they have no such model.
const NO_SUCH_MODEL: [&str; 5] = ["not exist", "not found", "invalid model", "unknown model", "not a valid model"];

/// An upstream's error status. A request's own fault is passed on as the upstream put it.
pub fn refusal(status: u16, body: &[u8]) -> ApiError {
    let reply = serde_json::from_slice(body).unwrap_or_else(|_| Value::from(String::from_utf8_lossy(body)));
    // Gemini puts its error in a list.
    of_status(status, reply.get(0).unwrap_or(&reply))
}

/// The refusal in a reply or a chunk that came with status 200, if it says that the request is at fault or must wait.
pub fn refusal_within(part: &Value) -> Option<ApiError> {
    let error = fields_of(part);
    let stated = ["code", "status", "status_code"].into_iter().find_map(|key| match &error[key] {
        Value::String(digits) => digits.parse::<u16>().ok(),
        number => number.as_u64()?.try_into().ok(),
    });
    let implied = match error["type"].as_str() {
        Some("invalid_request_error" | "BadRequestError" | "exceed_context_size_error") => Some(400),
        Some("rate_limit_error") => Some(429),
        _ => None,
    };
    Some(of_status(stated.or(implied)?, part)).filter(|error| error.kind != ErrorKind::UpstreamFailed)
}

pub fn is_unknown_model(error: &ApiError) -> bool {
    let message = error.message.to_lowercase();
    (message.contains("model") || message.contains("deployment"))
        && NO_SUCH_MODEL.iter().any(|words| message.contains(words))
}

fn of_status(status: u16, reply: &Value) -> ApiError {
    let (message, error) = (complaint(reply), fields_of(reply));
    // llama-server answers 500 when a model that cannot see is sent an image.
    let status = if status == 500 && message.starts_with("image input is not supported") { 400 } else { status };
    match status {
        400 | 413 | 415 | 422 | 501 => {
            let lower_case = message.to_lowercase();
            let is_too_long = error["code"] == "context_length_exceeded"
                || error["type"] == "exceed_context_size_error"
                || TOO_LONG.iter().any(|words| lower_case.contains(words));
            let refusal =
                if is_too_long { ApiError::too_long(message) } else { ApiError::new(ErrorKind::InvalidValue, message) };
            ApiError { param: error["param"].as_str().map(quoted), ..refusal }
        }
        // Its words may quote the operator's key.
        401 | 403 => {
            ApiError::new(ErrorKind::UpstreamFailed, format!("answered {status}: it does not accept aloft's API key"))
        }
        429 => ApiError::retryable(ErrorKind::UpstreamBusy, format!("answered 429: {message}")),
        _ => ApiError::new(ErrorKind::UpstreamFailed, format!("answered {status}: {message}")),
    }
}

/// SGLang and llama-server may put an error's fields at the top.
fn fields_of(reply: &Value) -> &Value {
    if reply["error"].is_object() { &reply["error"] } else { reply }
}

pub(super) fn complaint(reply: &Value) -> String {
    let places = [&reply["error"]["message"], &reply["error"], &reply["message"], &reply["detail"], reply];
    quoted(&places.into_iter().find_map(Value::as_str).map_or_else(|| reply.to_string(), str::to_owned))
}

pub(super) fn quoted(text: &str) -> String {
    text.trim().chars().take(MAX_QUOTED_CHARACTERS).collect()
}
