//! Hands a body to its endpoint's format.

use aloft_types::{ApiError, Request};

use crate::content::Images;
use crate::{Endpoint, Envelope, Render, anthropic, extensions, openai, responses, retrieval};

impl Envelope {
    /// For a model that aloft runs itself. `dimensions` is the length of its embeddings.
    pub fn translate(&self, dimensions: usize) -> Result<(Request, Box<dyn Render>), ApiError> {
        let (mut request, render) = match self.endpoint {
            Endpoint::Chat | Endpoint::Completions => openai::translate(self),
            Endpoint::Responses => responses::translate(self, Images::Refused),
            Endpoint::Messages => anthropic::translate(self, Images::Refused),
            Endpoint::Embeddings => retrieval::embeddings(self, dimensions),
            Endpoint::Rerank => retrieval::rerank(self),
        }?;
        if self.endpoint.generates() {
            extensions::apply(self, &mut request)?;
        }
        Ok((request, render))
    }
}
