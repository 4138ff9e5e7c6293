//! Whether an upstream's answer came to its end, or was only given up.

use aloft_types::FinishReason;
use serde_json::Value;

use super::json::list;
use super::refusal::{complaint, quoted};
use crate::Endpoint;

/// A `finish_reason` that holds one of these says that the server stopped short.
const FAILURES: [&str; 7] = ["abort", "error", "cancel", "fail", "timeout", "interrupt", "insufficient"];

/// What a choice's `finish_reason` says.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    Unfinished,
    Known(FinishReason),
    /// It is passed on as a stop, and not cached.
    Unknown,
}

impl Ending {
    /// An error completes a sentence about the upstream.
    pub fn of(choice: &Value) -> Result<Self, String> {
        let Some(reason) = choice["finish_reason"].as_str().filter(|reason| !reason.is_empty()) else {
            return Ok(Self::Unfinished);
        };
        Ok(match &*reason.to_lowercase() {
            "stop" | "eos" | "eos_token" | "end_turn" | "stop_sequence" => Self::Known(FinishReason::Stop),
            "length" | "max_tokens" | "model_length" => Self::Known(FinishReason::Length),
            "tool_calls" | "function_call" | "tool_use" => Self::Known(FinishReason::ToolCalls),
            "content_filter" => Self::Known(FinishReason::Filtered),
            other if FAILURES.iter().any(|word| other.contains(word)) => {
                return Err(format!("gave up in mid-answer, with the finish reason `{}`", quoted(reason)));
            }
            _ => Self::Unknown,
        })
    }

    /// A filter is a service beside the model, and may judge otherwise next time.
    pub fn is_cacheable(self) -> bool {
        matches!(self, Self::Known(reason) if reason != FinishReason::Filtered)
    }
}

/// The reply to a request that was not streamed. An error completes a sentence about the upstream.
pub fn whole(endpoint: Endpoint, body: &[u8]) -> Result<Value, String> {
    let reply: Value = serde_json::from_slice(body).map_err(|_| "answered with something other than JSON")?;
    let key = match endpoint {
        Endpoint::Embeddings => "data",
        Endpoint::Rerank => "results",
        _ => "choices",
    };
    if reply[key].as_array().is_none_or(|items| endpoint.generates() && items.is_empty()) {
        return Err(format!("answered with no `{key}`: {}", complaint(&reply)));
    }
    for choice in list(&reply["choices"]) {
        Ending::of(choice)?;
    }
    Ok(reply)
}

/// Whether each choice of a whole reply has an ending that is known to be good.
pub fn is_cacheable(reply: &Value) -> bool {
    list(&reply["choices"]).all(|choice| Ending::of(choice).is_ok_and(Ending::is_cacheable))
}
