use aloft_types::{Answer, Event, Usage};
use serde_json::{Value, json};

use super::fold::{fold, unfold};
use crate::openai::usage_fields;
use crate::{Endpoint, Envelope, Frame, Heading, Render};

/// An upstream's answer, under aloft's own id, model and usage.
pub struct Reply {
    endpoint: Endpoint,
    stream: bool,
    stream_usage: bool,
    /// The latest chunk that had a `usage`, which is sent last or not at all.
    last: Value,
}

impl Reply {
    pub fn new(&Envelope { endpoint, stream, stream_usage, .. }: &Envelope) -> Self {
        Self { endpoint, stream, stream_usage, last: json!({ "choices": [] }) }
    }

    fn write(&self, heading: &Heading, mut body: Value, usage: Option<&Usage>) -> String {
        body["model"] = heading.model.as_str().into();
        if self.endpoint.generates() {
            body["id"] = heading.id.as_str().into();
            body["object"] = self.endpoint.object(self.stream).into();
            body["created"] = heading.created.into();
        }
        if let Some(usage) = usage {
            let mut fields = usage_fields(usage);
            // A cost of the upstream's own would not be the one in the ledger.
            for (key, value) in body["usage"].as_object().into_iter().flatten().filter(|(key, _)| *key != "cost") {
                let ours = fields[key].take();
                fields[key] = if ours.is_null() || key == "completion_tokens_details" { value.clone() } else { ours };
            }
            body["usage"] = fields;
        }
        super::text(&body)
    }
}

impl Render for Reply {
    fn whole(&self, heading: &Heading, answer: &Answer) -> String {
        self.write(heading, fold(answer.passthrough.iter().map(|part| parse(part))), Some(&answer.usage))
    }

    fn frames(&mut self, heading: &Heading, event: &Event) -> Vec<Frame> {
        match event {
            Event::Passthrough(part) => {
                let mut chunk = parse(part);
                unfold(&mut chunk);
                if chunk["usage"].is_object() {
                    self.last = chunk.clone();
                    self.last["choices"] = json!([]);
                }
                chunk.as_object_mut().map(|fields| fields.shift_remove("usage"));
                chunk["choices"].get(0).is_some().then(|| self.write(heading, chunk, None).into()).into_iter().collect()
            }
            Event::Done(usage) => {
                let usage = self.stream_usage.then(|| self.write(heading, self.last.clone(), Some(usage)));
                usage.into_iter().chain(["[DONE]".to_owned()]).map(Frame::from).collect()
            }
            Event::Delta { .. } | Event::Finish { .. } | Event::Vector { .. } => Vec::new(),
        }
    }
}

pub(super) fn parse(part: &str) -> Value {
    serde_json::from_str(part).unwrap_or(json!({}))
}
