//! An upstream's chat or text completion, under aloft's own id, model and usage.

use aloft_types::{Answer, Event, Usage};
use serde_json::{Value, json};

use super::calls::Calls;
use super::fold::{fold, is_folded, unfold};
use super::json::{parse, remove, text};
use super::raw::RawObject;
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

    fn own_fields(&self, heading: &Heading) -> [(&'static str, Value); 4] {
        [
            ("model", heading.model.as_str().into()),
            ("id", heading.id.as_str().into()),
            ("object", self.endpoint.object(self.stream).into()),
            ("created", heading.created.into()),
        ]
    }

    fn write(&self, heading: &Heading, mut chunk: Value, usage: Option<&Usage>) -> String {
        for (key, value) in self.own_fields(heading) {
            chunk[key] = value;
        }
        if let Some(usage) = usage {
            chunk["usage"] = combined_usage(usage, &chunk["usage"]);
        }
        text(&chunk)
    }
}

impl Render for Reply {
    fn whole(&self, heading: &Heading, answer: &Answer) -> String {
        let only = if let [only] = &answer.passthrough[..] { Some(RawObject::parse(only)) } else { None };
        let Some(mut reply) = only.filter(is_folded) else {
            return self.write(heading, fold(answer.passthrough.iter().map(|part| parse(part))), Some(&answer.usage));
        };
        for (key, value) in self.own_fields(heading) {
            reply.set(key, value);
        }
        reply.set("usage", combined_usage(&answer.usage, &reply.get("usage").unwrap_or_default()));
        reply.text()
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
