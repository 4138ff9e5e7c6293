//! The API's formats. Each turns a body into the one [`aloft_types::Request`], and the one event
//! stream into a reply. A body that is bound for an upstream stays as it is.

mod envelope;
mod field;
pub mod openai;
mod retrieval;
pub mod upstream;

use aloft_types::{Answer, ApiError, Event, Request};

pub use envelope::{Endpoint, Envelope};

/// What every part of one reply starts with.
#[derive(Debug, Clone)]
pub struct Heading {
    pub id: String,
    /// Unix seconds.
    pub created: i64,
    /// The one that answers.
    pub model: String,
    pub fingerprint: Option<String>,
}

/// Writes one answer as JSON text: whole, or as the frames of a stream.
pub trait Render: Send + Sync {
    fn whole(&self, heading: &Heading, answer: &Answer) -> String;

    /// The frames that come before any event.
    fn opening_frames(&self, _heading: &Heading) -> Vec<String> {
        Vec::new()
    }

    fn frames(&mut self, _heading: &Heading, _event: &Event) -> Vec<String> {
        Vec::new()
    }
}

impl Envelope {
    /// For a model that aloft runs itself. `dimensions` is the length of its embeddings.
    pub fn translate(&self, dimensions: usize) -> Result<(Request, Box<dyn Render>), ApiError> {
        match self.endpoint {
            Endpoint::Chat | Endpoint::Completions => openai::translate(self),
            Endpoint::Embeddings => retrieval::embeddings(self, dimensions),
            Endpoint::Rerank => retrieval::rerank(self),
        }
    }
}
