use std::time::Duration;

/// Why a request was not answered. Each wire format renders it in its own shape.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub kind: ErrorKind,
    pub message: String,
    /// The request field at fault, such as `messages[2].role`.
    pub param: Option<String>,
    /// When trying again may work. `None` where waiting will not help.
    pub retry_after: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    InvalidJson,
    InvalidValue,
    Unsupported,
    ContextLengthExceeded,
    InvalidKey,
    Forbidden,
    NotFound,
    ModelNotFound,
    UnknownUrl,
    MethodNotAllowed,
    Conflict,
    BodyTimeout,
    BodyTooLarge,
    QueueFull,
    QueueTimeout,
    Overloaded,
    RateLimited,
    OverBudget,
    Internal,
    /// Every attempt at a request ended in a failed step.
    ModelFailed,
    Unavailable,
    Standby,
    NoWorker,
    WorkersLost,
    LedgerUnavailable,
    UpstreamBusy,
    UpstreamFailed,
    UpstreamTimeout,
    BadRegistry,
}

impl ApiError {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), param: None, retry_after: None }
    }

    pub fn invalid(param: impl Into<String>, message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidValue, message).at(param)
    }

    /// A prompt that does not fit the context. Agents look for Anthropic's words or for OpenAI's, and then compact.
    pub fn too_long(detail: impl std::fmt::Display) -> Self {
        let message = format!("prompt is too long, and exceeds the context window: {detail}");
        Self::new(ErrorKind::ContextLengthExceeded, message)
    }

    /// A refusal that may be gone in a moment.
    pub fn retryable(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::new(kind, message).retry_after(Duration::from_secs(1))
    }

    #[must_use]
    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    #[must_use]
    pub fn at(self, param: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..self }
    }
}

impl ErrorKind {
    pub fn status(self) -> u16 {
        self.status_and_code().0
    }

    /// The name that programs match on.
    pub fn code(self) -> &'static str {
        self.status_and_code().1
    }

    /// Admission has turned the request away for want of capacity.
    pub fn is_refusal_for_capacity(self) -> bool {
        matches!(self, Self::QueueFull | Self::Overloaded)
    }

    /// The fault is the model's and not the request's, so another model may do better.
    pub fn allows_fallback(self) -> bool {
        use ErrorKind::*;
        matches!(
            self,
            QueueFull
                | QueueTimeout
                | Overloaded
                | NoWorker
                | WorkersLost
                | ModelFailed
                | UpstreamBusy
                | UpstreamFailed
                | UpstreamTimeout
        )
    }

    fn status_and_code(self) -> (u16, &'static str) {
        match self {
            Self::InvalidJson => (400, "invalid_json"),
            Self::InvalidValue => (400, "invalid_value"),
            Self::Unsupported => (400, "unsupported_parameter"),
            Self::ContextLengthExceeded => (400, "context_length_exceeded"),
            Self::InvalidKey => (401, "invalid_api_key"),
            Self::Forbidden => (403, "forbidden"),
            Self::NotFound => (404, "not_found"),
            Self::ModelNotFound => (404, "model_not_found"),
            Self::UnknownUrl => (404, "unknown_url"),
            Self::MethodNotAllowed => (405, "method_not_allowed"),
            Self::Conflict => (409, "conflict"),
            Self::BodyTimeout => (408, "request_timeout"),
            Self::BodyTooLarge => (413, "request_too_large"),
            Self::QueueFull => (429, "queue_full"),
            Self::QueueTimeout => (429, "queue_timeout"),
            Self::Overloaded => (429, "overloaded"),
            Self::RateLimited => (429, "rate_limit_exceeded"),
            Self::OverBudget => (429, "insufficient_quota"),
            Self::Internal | Self::ModelFailed => (500, "internal_error"),
            Self::Unavailable => (503, "unavailable"),
            Self::Standby => (503, "standby"),
            Self::NoWorker => (503, "no_worker"),
            Self::WorkersLost => (503, "workers_lost"),
            Self::LedgerUnavailable => (503, "ledger_unavailable"),
            Self::UpstreamBusy => (429, "upstream_busy"),
            Self::UpstreamFailed => (502, "upstream_failed"),
            Self::UpstreamTimeout => (504, "upstream_timeout"),
            Self::BadRegistry => (422, "registry_refused"),
        }
    }
}
