//! Talking to another OpenAI-compatible server. Fields that aloft does not know pass both ways.

mod as_chat;
mod fold;
mod reply;
mod serialize;
mod stream;
mod translated;

use aloft_types::{ApiError, ErrorKind, Usage};
use serde_json::{Value, json};

pub use serialize::text;
pub use stream::Stream;

use crate::{Endpoint, Envelope, Render};

/// For estimates, where the upstream's tokenizer is not at hand.
const BYTES_PER_TOKEN: usize = 4;
/// Of an upstream's own words, in an error.
const MAX_QUOTED_CHARACTERS: usize = 1_000;
/// Past any real count, and far from making a sum overflow.
const MAX_TOKENS: u64 = 1 << 32;

/// A request as its upstream is to get it.
pub struct Outgoing {
    pub endpoint: Endpoint,
    pub stream: bool,
    pub body: String,
    /// All that affects the answer. `None` if asking again could give another.
    pub identity: Option<String>,
    pub choices: usize,
    pub estimated_input_tokens: usize,
    pub max_tokens: Option<usize>,
}

impl Envelope {
    /// `model` is the upstream's name for it. Responses and Messages are asked as chat completions, which
    /// every upstream has.
    pub fn forward(&self, model: &str) -> Result<(Outgoing, Box<dyn Render>), ApiError> {
        if !matches!(self.endpoint, Endpoint::Responses | Endpoint::Messages) {
            return Ok((self.outgoing(model), Box::new(reply::Reply::new(self))));
        }
        let (request, render) = self.translate(0)?;
        let chat = Self::of(Endpoint::Chat, as_chat::body(self, &request))?;
        Ok((chat.outgoing(model), Box::new(translated::Translated::new(render, request.stop))))
    }

    fn outgoing(&self, model: &str) -> Outgoing {
        let mut fields = self.body.as_object().cloned().unwrap_or_default();
        let options = fields.shift_remove("stream_options").filter(Value::is_object);
        // These are aloft's tags, and OpenAI refuses them on an answer that it is not asked to store.
        fields.retain(|key, _| key != "stream" && (key != "metadata" || self.body["store"] == true));
        let mut body = Value::Object(fields);
        body["model"] = model.into();
        let is_repeatable =
            !self.endpoint.generates() || body["temperature"].as_f64() == Some(0.0) || body["seed"].is_u64();
        let identity = is_repeatable.then(|| {
            // The order within a schema or a tool can reach the model, so only the top level is sorted.
            if let Some(fields) = body.as_object_mut() {
                fields.sort_keys();
            }
            format!("{} {body}", self.endpoint.path())
        });

        let count = |key: &str| body[key].as_u64().map(|count| count.min(MAX_TOKENS) as usize);
        let prompts =
            body["prompt"].as_array().filter(|prompts| !prompts.iter().any(Value::is_number)).map_or(1, Vec::len);
        let choices = count("n").unwrap_or(1).saturating_mul(prompts).clamp(1, 1 << 16);
        let max_tokens =
            if self.endpoint.generates() { count("max_completion_tokens").or(count("max_tokens")) } else { Some(0) };
        let inputs = ["messages", "prompt", "input", "query", "documents"].map(|key| text_bytes(&body[key]));
        let tools = body.get("tools").map_or(0, |tools| tools.to_string().len());
        if self.stream {
            body["stream"] = true.into();
            body["stream_options"] = options.unwrap_or(json!({}));
            body["stream_options"]["include_usage"] = true.into();
        }
        let estimated_input_tokens = (inputs.iter().sum::<usize>() + tools).div_ceil(BYTES_PER_TOKEN);
        Outgoing {
            endpoint: self.endpoint,
            stream: self.stream,
            body: text(&body),
            identity,
            choices,
            estimated_input_tokens,
            max_tokens,
        }
    }
}

/// An image in a data URL costs far fewer tokens than its size suggests, and is left out.
fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) if !text.starts_with("data:") => text.len(),
        Value::Number(_) => BYTES_PER_TOKEN,
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.values().map(text_bytes).sum(),
        _ => 0,
    }
}

/// The tokens of one answer, as its parts go by.
#[derive(Default)]
pub struct UsageCounter {
    /// The upstream's own `usage`.
    counted: Value,
    estimated_output_tokens: usize,
}

impl UsageCounter {
    pub fn add(&mut self, part: &Value) {
        if part["usage"].is_object() {
            self.counted = part["usage"].clone();
        }
        for choice in part["choices"].as_array().into_iter().flatten() {
            let bytes: usize = ["text", "delta", "message"].map(|key| text_bytes(&choice[key])).iter().sum();
            self.estimated_output_tokens += (bytes / BYTES_PER_TOKEN).max(bytes.min(1));
        }
    }

    /// What the upstream has not counted is estimated. There is no cost yet.
    pub fn usage(&self, request: &Outgoing) -> Usage {
        let count = |path: &str| self.counted.pointer(path)?.as_u64().map(|count| count.min(MAX_TOKENS) as usize);
        let prompt_tokens =
            count("/prompt_tokens").or(count("/total_tokens")).unwrap_or(request.estimated_input_tokens);
        Usage {
            prompt_tokens,
            cached_tokens: count("/prompt_tokens_details/cached_tokens").unwrap_or(0).min(prompt_tokens),
            completion_tokens: count("/completion_tokens").unwrap_or(self.estimated_output_tokens),
            reasoning_tokens: count("/completion_tokens_details/reasoning_tokens").unwrap_or(0),
            cost: None,
        }
    }
}

/// The reply to a request that was not streamed. An error completes a sentence about the upstream.
pub fn whole(endpoint: Endpoint, body: &[u8]) -> Result<Value, String> {
    let reply: Value = serde_json::from_slice(body).map_err(|_| "answered with something other than JSON")?;
    let list = match endpoint {
        Endpoint::Embeddings => "data",
        Endpoint::Rerank => "results",
        _ => "choices",
    };
    let is_there = reply[list].as_array().is_some_and(|items| !(endpoint.generates() && items.is_empty()));
    if is_there { Ok(reply) } else { Err(format!("answered with no `{list}`: {}", complaint(&reply))) }
}

/// An upstream's error status. A request's own fault is passed on as the upstream put it.
pub fn refusal(status: u16, body: &[u8]) -> ApiError {
    let reply = serde_json::from_slice(body).unwrap_or_else(|_| Value::from(String::from_utf8_lossy(body)));
    let (message, error) = (complaint(&reply), &reply["error"]);
    let is_too_long = error["code"] == "context_length_exceeded"
        || error["type"] == "exceed_context_size_error"
        || message.contains("maximum context length");
    match status {
        400 | 413 | 415 | 422 | 501 => {
            let kind = if is_too_long { ErrorKind::ContextLengthExceeded } else { ErrorKind::InvalidValue };
            ApiError { param: error["param"].as_str().map(quoted), ..ApiError::new(kind, message) }
        }
        // Its words may quote the operator's key.
        401 | 403 => {
            ApiError::new(ErrorKind::UpstreamFailed, format!("answered {status}: it does not accept aloft's API key"))
        }
        429 => ApiError::retryable(ErrorKind::UpstreamBusy, format!("answered 429: {message}")),
        _ => ApiError::new(ErrorKind::UpstreamFailed, format!("answered {status}: {message}")),
    }
}

fn complaint(reply: &Value) -> String {
    let places = [&reply["error"]["message"], &reply["error"], &reply["message"], &reply["detail"], reply];
    quoted(&places.into_iter().find_map(Value::as_str).map_or_else(|| reply.to_string(), str::to_owned))
}

fn quoted(text: &str) -> String {
    text.trim().chars().take(MAX_QUOTED_CHARACTERS).collect()
}
