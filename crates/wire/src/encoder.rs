//! Bringing a request to embed or rerank into the one form that every backend takes.

use std::borrow::Cow;

use aloft_types::ApiError;

use crate::field::Field;
use crate::{Dialect, Endpoint, Envelope, Render, cl100k, cohere};

/// What the backend that is to answer can do.
#[derive(Clone, Copy)]
pub struct Encoder {
    /// It takes vLLM's `truncate_prompt_tokens`.
    pub can_truncate: bool,
    /// For requests that do not say.
    pub truncates: bool,
    /// It is one of OpenAI's own models.
    pub reads_cl100k: bool,
}

impl Envelope {
    /// Azure's clients tokenize for the body's model, and not for the deployment.
    pub fn has_cl100k_ids(&self) -> bool {
        let names = || [self.model.as_str(), self.body["model"].as_str().unwrap_or_default()];
        self.endpoint == Endpoint::Embeddings
            && cl100k::has_ids(&self.body["input"])
            && names().into_iter().any(cl100k::is_openai_embedder)
    }

    /// A request for any other endpoint stays as it is.
    pub fn for_encoder(&self, encoder: Encoder) -> Result<Cow<'_, Self>, ApiError> {
        let mut plain = Cow::Borrowed(self);
        if !matches!(self.endpoint, Endpoint::Embeddings | Endpoint::Rerank) {
            return Ok(plain);
        }
        let body = Field::root(&self.body);
        let mut truncates = self.body["truncate"].as_bool().unwrap_or(encoder.truncates || self.is_cohere());
        if self.is_cohere_embed() {
            plain.to_mut().body = cohere::as_embeddings(body)?;
            plain.to_mut().prompt = cohere::prompt(body);
            truncates = cohere::truncates(body)?;
        } else if self.has_cl100k_ids() && !encoder.reads_cl100k {
            plain.to_mut().body["input"] = cl100k::decode(body.get("input"))?.into();
        }
        if truncates && encoder.can_truncate && plain.body["truncate_prompt_tokens"].is_null() {
            plain.to_mut().body["truncate_prompt_tokens"] = (-1).into();
        }
        Ok(plain)
    }

    /// `render` writes the reply to what [`Self::for_encoder`] returned.
    pub fn in_dialect(&self, render: Box<dyn Render>) -> Result<Box<dyn Render>, ApiError> {
        if !self.is_cohere_embed() {
            return Ok(render);
        }
        let is_v1 = self.dialect == Dialect::CohereV1;
        Ok(Box::new(cohere::Embed::new(Field::root(&self.body), is_v1, render)?))
    }

    fn is_cohere(&self) -> bool {
        matches!(self.dialect, Dialect::CohereV1 | Dialect::CohereV2)
    }

    fn is_cohere_embed(&self) -> bool {
        self.is_cohere() && self.endpoint == Endpoint::Embeddings
    }
}
