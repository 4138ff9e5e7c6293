/// Why a request was not answered. Each wire format renders it in its own shape.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub kind: ErrorKind,
    pub message: String,
    /// The request field at fault, such as `messages[2].role`.
    pub param: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    InvalidJson,
    InvalidValue,
    Unsupported,
    ContextLengthExceeded,
    Forbidden,
    ModelNotFound,
    UnknownUrl,
    MethodNotAllowed,
    BodyTimeout,
    BodyTooLarge,
    QueueFull,
    QueueTimeout,
    Internal,
    Unavailable,
}

impl ApiError {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), param: None }
    }

    pub fn invalid(param: impl Into<String>, message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidValue, message).at(param)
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

    fn status_and_code(self) -> (u16, &'static str) {
        match self {
            Self::InvalidJson => (400, "invalid_json"),
            Self::InvalidValue => (400, "invalid_value"),
            Self::Unsupported => (400, "unsupported_parameter"),
            Self::ContextLengthExceeded => (400, "context_length_exceeded"),
            Self::Forbidden => (403, "forbidden"),
            Self::ModelNotFound => (404, "model_not_found"),
            Self::UnknownUrl => (404, "unknown_url"),
            Self::MethodNotAllowed => (405, "method_not_allowed"),
            Self::BodyTimeout => (408, "request_timeout"),
            Self::BodyTooLarge => (413, "request_too_large"),
            Self::QueueFull => (429, "queue_full"),
            Self::QueueTimeout => (429, "queue_timeout"),
            Self::Internal => (500, "internal_error"),
            Self::Unavailable => (503, "unavailable"),
        }
    }
}
