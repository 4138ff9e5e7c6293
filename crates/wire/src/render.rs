//! What every format needs to write a reply.

use aloft_types::{Answer, ApiError, Call, Event};
use serde_json::Value;

use crate::openai;

/// What every part of one reply starts with.
#[derive(Debug, Clone)]
pub struct Heading {
    pub id: String,
    /// Unix seconds.
    pub created: i64,
    /// Likewise, once the answer is whole.
    pub completed: Option<i64>,
    /// The one that answers.
    pub model: String,
    pub fingerprint: Option<String>,
}

impl Heading {
    /// Its id, without the format's prefix.
    pub fn request_id(&self) -> &str {
        self.id.rsplit(['-', '_']).next().unwrap_or_default()
    }

    /// OpenAI takes back ids of up to 40 characters. The end of a request's id is its random part.
    pub(crate) fn call_id(&self, prefix: &str, choice: usize, call: &Call) -> String {
        let random = &self.request_id()[self.request_id().len().saturating_sub(20)..];
        call.id.clone().unwrap_or_else(|| format!("{prefix}_{random}{choice:02x}{:02x}", call.index))
    }
}

/// One server-sent event.
#[derive(Debug, Clone, PartialEq)]
pub struct Frame {
    pub name: Option<&'static str>,
    pub data: String,
}

impl Frame {
    /// For formats in which an event's name is also its data's `type`.
    pub(crate) fn typed(name: &'static str, mut fields: Value) -> Self {
        if let Some(fields) = fields.as_object_mut() {
            fields.shift_insert(0, "type".into(), name.into());
        }
        Self { name: Some(name), data: fields.to_string() }
    }
}

impl From<String> for Frame {
    fn from(data: String) -> Self {
        Self { name: None, data }
    }
}

/// Writes one answer as JSON text: whole, or as the frames of a stream.
pub trait Render: Send + Sync {
    fn whole(&self, heading: &Heading, answer: &Answer) -> String;

    /// The frames that come before any event.
    fn opening_frames(&mut self, _heading: &Heading) -> Vec<Frame> {
        Vec::new()
    }

    fn frames(&mut self, _heading: &Heading, _event: &Event) -> Vec<Frame> {
        Vec::new()
    }

    /// The end of a stream that has failed. Nothing in it may look like a finished answer.
    fn failure_frames(&mut self, _heading: &Heading, error: &ApiError) -> Vec<Frame> {
        vec![openai::error(error).to_string().into()]
    }
}
