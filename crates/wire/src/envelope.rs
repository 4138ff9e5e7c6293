//! The little that must be read of a body before it is known who will answer it.

use aloft_types::{ApiError, Tags};
use serde_json::Value;

use crate::Heading;
use crate::field::{self, Field};

const MAX_MODEL_NAME_BYTES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completions,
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
}

impl Endpoint {
    pub const ALL: [Self; 4] = [Self::Chat, Self::Completions, Self::Embeddings, Self::Rerank];

    /// Under `/v1`.
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/chat/completions",
            Self::Completions => "/completions",
            Self::Embeddings => "/embeddings",
            Self::Rerank => "/rerank",
        }
    }

    pub fn generates(self) -> bool {
        matches!(self, Self::Chat | Self::Completions)
    }

    pub(crate) fn object(self, stream: bool) -> &'static str {
        match self {
            Self::Chat if stream => "chat.completion.chunk",
            Self::Chat => "chat.completion",
            Self::Completions => "text_completion",
            Self::Embeddings | Self::Rerank => "list",
        }
    }
}

impl Envelope {
    pub fn parse(endpoint: Endpoint, bytes: &[u8]) -> Result<Self, ApiError> {
        let body = field::parse(bytes)?;
        let root = Field::root(&body);
        let model = root.get("model").string()?;
        if model.len() > MAX_MODEL_NAME_BYTES {
            return Err(root.get("model").invalid(format!("must be at most {MAX_MODEL_NAME_BYTES} bytes long")));
        }
        let stream_usage =
            root.optional("stream_options", |options| options.object().and(options.flag("include_usage")))?;
        let (tags, stream) =
            (root.optional("metadata", tags)?.unwrap_or_default(), endpoint.generates() && root.flag("stream")?);
        Ok(Self { endpoint, model, tags, stream, stream_usage: stream_usage == Some(true), body })
    }

    pub fn heading(&self, request_id: &str, created: i64, model: &str, fingerprint: Option<String>) -> Heading {
        let prefix = match self.endpoint {
            Endpoint::Chat => "chatcmpl",
            Endpoint::Completions => "cmpl",
            Endpoint::Embeddings => "embd",
            Endpoint::Rerank => "rerank",
        };
        Heading { id: format!("{prefix}-{request_id}"), created, model: model.into(), fingerprint }
    }
}

fn tags(metadata: Field<'_>) -> Result<Tags, ApiError> {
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
