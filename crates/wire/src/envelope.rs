//! The little that must be read of a body before it is known who will answer it.

use aloft_types::{ApiError, Tags};
use serde_json::Value;

use crate::Heading;
use crate::field::{self, Field};

pub(crate) const MAX_MODEL_NAME_BYTES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completions,
    Responses,
    Messages,
    Embeddings,
    Rerank,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Envelope {
    pub endpoint: Endpoint,
    pub model: String,
    pub tags: Tags,
    pub stream: bool,
    pub stream_usage: bool,
    /// An object.
    pub(crate) body: Value,
    /// The items of the response that this one follows.
    pub(crate) earlier: Vec<Value>,
}

impl Endpoint {
    pub const ALL: [Self; 6] =
        [Self::Chat, Self::Completions, Self::Responses, Self::Messages, Self::Embeddings, Self::Rerank];

    /// Under `/v1`.
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/chat/completions",
            Self::Completions => "/completions",
            Self::Responses => "/responses",
            Self::Messages => "/messages",
            Self::Embeddings => "/embeddings",
            Self::Rerank => "/rerank",
        }
    }

    pub fn generates(self) -> bool {
        !matches!(self, Self::Embeddings | Self::Rerank)
    }

    /// Past the wire, an error names a field as chat completions do. This gives it the format's own name.
    pub fn rename(self, error: ApiError) -> ApiError {
        let own = match (self, error.param.as_deref()) {
            (Self::Responses, Some("messages")) => "input",
            (Self::Responses, Some("response_format")) => "text.format",
            (Self::Responses, Some("reasoning_effort")) => "reasoning.effort",
            (Self::Messages, Some("response_format")) => "output_config.format",
            (Self::Messages, Some("reasoning_effort")) => "thinking",
            _ => return error,
        };
        error.at(own)
    }

    pub(crate) fn object(self, stream: bool) -> &'static str {
        match self {
            Self::Chat if stream => "chat.completion.chunk",
            Self::Chat => "chat.completion",
            Self::Completions => "text_completion",
            Self::Responses => "response",
            Self::Messages => "message",
            Self::Embeddings | Self::Rerank => "list",
        }
    }
}

impl Envelope {
    pub fn parse(endpoint: Endpoint, bytes: &[u8]) -> Result<Self, ApiError> {
        Self::of(endpoint, field::parse(bytes)?)
    }

    /// For counting tokens, which needs no cap on the answer.
    pub fn parse_input(endpoint: Endpoint, bytes: &[u8]) -> Result<Self, ApiError> {
        let mut body = field::parse(bytes)?;
        body["max_tokens"] = 1.into();
        Self::of(endpoint, body)
    }

    /// `body` is an object.
    pub(crate) fn of(endpoint: Endpoint, body: Value) -> Result<Self, ApiError> {
        let root = Field::root(&body);
        let model = root.get("model").string()?;
        if model.len() > MAX_MODEL_NAME_BYTES {
            return Err(root.get("model").invalid(format!("must be at most {MAX_MODEL_NAME_BYTES} bytes long")));
        }
        let stream_usage =
            root.optional("stream_options", |options| options.object().and(options.flag("include_usage")))?;
        // Anthropic's `metadata` names the end user, and would make a row of the ledger for each.
        let tags = if endpoint == Endpoint::Messages { None } else { root.optional("metadata", tags)? };
        let tags = tags.unwrap_or_default();
        let stream = endpoint.generates() && root.flag("stream")?;
        Ok(Self { endpoint, model, tags, stream, stream_usage: stream_usage == Some(true), body, earlier: Vec::new() })
    }

    pub fn heading(&self, request_id: &str, created: i64, model: &str, fingerprint: Option<String>) -> Heading {
        let prefix = match self.endpoint {
            Endpoint::Chat => "chatcmpl-",
            Endpoint::Completions => "cmpl-",
            Endpoint::Responses => crate::responses::ID_PREFIX,
            Endpoint::Messages => "msg_",
            Endpoint::Embeddings => "embd-",
            Endpoint::Rerank => "rerank-",
        };
        Heading { id: format!("{prefix}{request_id}"), created, completed: None, model: model.into(), fingerprint }
    }
}

pub(crate) fn tags(metadata: Field<'_>) -> Result<Tags, ApiError> {
    let mut tags = Tags::default();
    for (key, value) in metadata.object()? {
        let text = match value {
            Value::Null => continue,
            Value::Number(_) | Value::Bool(_) => value.to_string(),
            _ => metadata.get(key).string()?,
        };
        tags.insert(key, &text).map_err(|complaint| metadata.invalid(complaint))?;
    }
    Ok(tags)
}
