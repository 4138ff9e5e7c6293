//! The little that must be read of a body before it is known who will answer it.

use aloft_types::{ApiError, PromptChoice, Tags};
use serde_json::Value;

use crate::field::{self, Field};
use crate::{Heading, tags};

const MAX_USER_CHARACTERS: usize = 256;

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

/// Another vendor's form of an endpoint, which a request's path chooses.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Dialect {
    #[default]
    Plain,
    /// The deployment is the model, whatever the body says.
    Azure {
        deployment: String,
    },
    CohereV1,
    CohereV2,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Envelope {
    pub endpoint: Endpoint,
    pub(crate) dialect: Dialect,
    pub model: String,
    pub tags: Tags,
    pub stream: bool,
    pub stream_usage: bool,
    /// An object.
    pub(crate) body: Value,
    /// The items of the response that this one follows.
    pub(crate) earlier: Vec<Value>,
    /// What Cohere's `input_type` asks for. Other servers have no field for it, so it is no part of the body.
    pub(crate) prompt: Option<PromptChoice>,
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

    /// As OpenTelemetry's conventions name it. They have no name for reranking.
    pub fn operation(self) -> &'static str {
        match self {
            Self::Chat | Self::Responses | Self::Messages => "chat",
            Self::Completions => "text_completion",
            Self::Embeddings => "embeddings",
            Self::Rerank => "rerank",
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
        Self::parse_dialect(endpoint, Dialect::Plain, bytes)
    }

    pub fn parse_dialect(endpoint: Endpoint, dialect: Dialect, bytes: &[u8]) -> Result<Self, ApiError> {
        Self::read(endpoint, dialect, field::parse(bytes)?)
    }

    /// The client's name for its own user: OpenAI's `user` or `safety_identifier`, or Anthropic's `metadata.user_id`.
    pub fn user(&self) -> Option<String> {
        let of_anthropic = (self.endpoint == Endpoint::Messages).then(|| &self.body["metadata"]["user_id"]);
        let mut fields = [&self.body["user"], &self.body["safety_identifier"]].into_iter().chain(of_anthropic);
        let user = fields.find_map(|field| field.as_str().filter(|user| !user.is_empty()))?;
        Some(user.chars().take(MAX_USER_CHARACTERS).collect())
    }

    /// For counting tokens, which needs no cap on the answer.
    pub fn parse_input(endpoint: Endpoint, bytes: &[u8]) -> Result<Self, ApiError> {
        let mut body = field::parse(bytes)?;
        body["max_tokens"] = 1.into();
        Self::of(endpoint, body)
    }

    /// `body` is an object.
    pub(crate) fn of(endpoint: Endpoint, body: Value) -> Result<Self, ApiError> {
        Self::read(endpoint, Dialect::Plain, body)
    }

    fn read(endpoint: Endpoint, dialect: Dialect, body: Value) -> Result<Self, ApiError> {
        let root = Field::root(&body);
        let model = match &dialect {
            Dialect::Azure { deployment } => deployment.clone(),
            _ => root.get("model").string()?,
        };
        if model.len() > MAX_MODEL_NAME_BYTES {
            return Err(root.get("model").invalid(format!("must be at most {MAX_MODEL_NAME_BYTES} bytes long")));
        }
        let stream_usage =
            root.optional("stream_options", |options| options.object().and(options.flag("include_usage")))?;
        // Anthropic's `metadata` names the end user, and would make a row of the ledger for each.
        let tags = if endpoint == Endpoint::Messages { None } else { root.optional("metadata", tags::read)? };
        let mut tags = tags.unwrap_or_default();
        tags::add_other_labels(root, &mut tags)?;
        let stream = endpoint.generates() && root.flag("stream")?;
        Ok(Self {
            endpoint,
            dialect,
            model,
            tags,
            stream,
            stream_usage: stream_usage == Some(true),
            body,
            earlier: Vec::new(),
            prompt: None,
        })
    }

    /// The directives of `Cache-Control` that LiteLLM's `cache` field turns on.
    pub fn cache_directives(&self) -> impl Iterator<Item = &str> {
        let directives = self.body["cache"].as_object().into_iter().flatten();
        directives.filter(|(_, is_on)| **is_on == true).map(|(name, _)| name.as_str())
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
