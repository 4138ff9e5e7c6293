//! An upstream's chat or text completion, under aloft's own id, model and usage.

use aloft_types::{Answer, Event, Usage};
use serde_json::{Value, json};

use super::calls::Calls;
use super::fold::{fold, unfold};
use super::json::{parse, remove, text};
use crate::openai::usage_fields;
use crate::{Endpoint, Envelope, Frame, Heading, Render};

pub struct Reply {
    endpoint: Endpoint,
    stream: bool,
    stream_usage: bool,
    calls: Calls,
    /// The latest chunk that had a `usage`, which is sent last or not at all.
    last: Value,
}

impl Reply {
    pub fn new(&Envelope { endpoint, stream, stream_usage, .. }: &Envelope) -> Self {
        Self { endpoint, stream, stream_usage, calls: Calls::default(), last: json!({ "choices": [] }) }
    }

    fn write(&self, heading: &Heading, mut body: Value, usage: Option<&Usage>) -> String {
        body["model"] = heading.model.as_str().into();
        body["id"] = heading.id.as_str().into();
        body["object"] = self.endpoint.object(self.stream).into();
        body["created"] = heading.created.into();
        if let Some(usage) = usage {
            body["usage"] = combined_usage(usage, &body["usage"]);
        }
        text(&body)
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
                self.calls.normalize(&mut chunk);
                if chunk["usage"].is_object() {
                    self.last = chunk.clone();
                    self.last["choices"] = json!([]);
                }
                remove(&mut chunk, "usage");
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

/// aloft's counts, and whatever else the upstream counted. A cost of the upstream's would not be the one in the ledger.
pub fn combined_usage(ours: &Usage, theirs: &Value) -> Value {
    let mut fields = usage_fields(ours);
    for (key, value) in theirs.as_object().into_iter().flatten().filter(|(key, _)| *key != "cost") {
        match (&mut fields[key], value) {
            (field @ Value::Null, _) => *field = value.clone(),
            (Value::Object(details), Value::Object(more)) => {
                for (key, value) in more {
                    details.entry(key).or_insert_with(|| value.clone());
                }
            }
            _ => {}
        }
    }
    fields
}
