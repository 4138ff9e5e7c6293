//! The items of a response's `output`, and the events that stream each of them.

use aloft_types::{Call, Delta, Part};
use serde_json::{Value, json};

use super::custom_input::{self, Decoder};
use super::toolset::{Kind, Toolset};
use crate::Heading;
use crate::blocks::PLACEHOLDER_SIGNATURE;
use crate::openai::Logprobs;

/// An event's type and its fields.
pub type StreamEvent = (&'static str, Value);

pub struct Output {
    toolset: Toolset,
    /// Reasoning is repeated as its own summary, which is all that some clients read.
    has_summary: bool,
    has_encrypted_content: bool,
    /// For the custom tool's call that is being streamed.
    decoder: Decoder,
}

/// One item's place in a response.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub heading: &'a Heading,
    pub index: usize,
}

impl Output {
    /// `body` has been validated.
    pub fn new(body: &Value, toolset: Toolset) -> Self {
        let mut included = body["include"].as_array().into_iter().flatten();
        Self {
            toolset,
            has_summary: ["summary", "generate_summary"]
                .iter()
                .any(|key| body["reasoning"][key].as_str().is_some_and(|detail| detail != "none")),
            has_encrypted_content: included.any(|name| name == "reasoning.encrypted_content"),
            decoder: Decoder::default(),
        }
    }

    pub fn item(&self, place: Place<'_>, block: &Delta, status: &str) -> Value {
        let mut item = json!({ "id": self.id(place, &block.part), "type": null, "status": status });
        match &block.part {
            Part::Text => {
                item["type"] = "message".into();
                item["role"] = "assistant".into();
                item["content"] = json!([content(block)]);
            }
            Part::Reasoning => {
                item["type"] = "reasoning".into();
                item["summary"] = self.summary(block).into_iter().collect();
                item["content"] = json!([content(block)]);
                let placeholder = self.has_encrypted_content.then_some(PLACEHOLDER_SIGNATURE);
                if let Some(signature) = block.signature.as_deref().or(placeholder) {
                    item["encrypted_content"] = signature.into();
                }
            }
            Part::Arguments(call) => {
                item["call_id"] = place.heading.call_id("call", 0, call).into();
                self.describe_call(&mut item, call, &block.text);
            }
        }
        item
    }

    pub fn opened(&self, place: Place<'_>, part: &Part) -> Vec<StreamEvent> {
        let empty = Delta::new(part.clone(), "");
        let mut item = self.item(place, &empty, "in_progress");
        for key in ["content", "summary"] {
            if let Some(parts) = item.get_mut(key) {
                *parts = json!([]);
            }
        }
        let mut events = Vec::new();
        if let Some(part) = content(&empty) {
            events.push(("response.content_part.added", json!({ "part": part, "content_index": 0 })));
        }
        if let Some(part) = self.summary(&empty) {
            events.push(("response.reasoning_summary_part.added", json!({ "part": part, "summary_index": 0 })));
        }
        let added = ("response.output_item.added", json!({ "output_index": place.index, "item": item }));
        [vec![added], self.located(place, part, events)].concat()
    }

    /// `block` is the item so far, which ends with `delta`.
    pub fn grown(&mut self, place: Place<'_>, block: &Delta, delta: &Delta) -> Vec<StreamEvent> {
        let Delta { part, text, logprobs, .. } = delta;
        let mut events = Vec::new();
        match part {
            Part::Text => {
                let fields = json!({ "delta": text, "logprobs": Logprobs::entries(logprobs), "content_index": 0 });
                events.push(("response.output_text.delta", fields));
            }
            Part::Reasoning => {
                events.push(("response.reasoning_text.delta", json!({ "delta": text, "content_index": 0 })));
                if self.has_summary {
                    events
                        .push(("response.reasoning_summary_text.delta", json!({ "delta": text, "summary_index": 0 })));
                }
            }
            Part::Arguments(call) => match self.toolset.kind(&call.name) {
                Kind::Function => events.push(("response.function_call_arguments.delta", json!({ "delta": text }))),
                Kind::Custom => events.extend(input_delta(self.decoder.advance(&block.text))),
                Kind::Search => {}
            },
        }
        self.located(place, part, events)
    }

    pub fn closed(&mut self, place: Place<'_>, block: &Delta, status: &str) -> Vec<StreamEvent> {
        let Delta { part, text, logprobs, .. } = block;
        let item = self.item(place, block, status);
        let mut events = Vec::new();
        match part {
            Part::Text => {
                let fields = json!({ "text": text, "logprobs": Logprobs::entries(logprobs), "content_index": 0 });
                events.push(("response.output_text.done", fields));
            }
            Part::Reasoning => {
                events.push(("response.reasoning_text.done", json!({ "text": text, "content_index": 0 })))
            }
            Part::Arguments(call) => match self.toolset.kind(&call.name) {
                Kind::Function => {
                    let fields = json!({ "name": item["name"], "arguments": text });
                    events.push(("response.function_call_arguments.done", fields));
                }
                Kind::Custom => {
                    events.extend(input_delta(std::mem::take(&mut self.decoder).finish(text)));
                    events.push(("response.custom_tool_call_input.done", json!({ "input": item["input"] })));
                }
                Kind::Search => {}
            },
        }
        if let Some(part) = content(block) {
            events.push(("response.content_part.done", json!({ "part": part, "content_index": 0 })));
        }
        if let Some(part) = self.summary(block) {
            events.push(("response.reasoning_summary_text.done", json!({ "text": text, "summary_index": 0 })));
            events.push(("response.reasoning_summary_part.done", json!({ "part": part, "summary_index": 0 })));
        }
        let done = ("response.output_item.done", json!({ "output_index": place.index, "item": item }));
        [self.located(place, part, events), vec![done]].concat()
    }

    /// Says in each event which item it is about.
    fn located(&self, place: Place<'_>, part: &Part, mut events: Vec<StreamEvent>) -> Vec<StreamEvent> {
        for (_, fields) in &mut events {
            fields["item_id"] = self.id(place, part).into();
            fields["output_index"] = place.index.into();
        }
        events
    }

    /// It holds the response's own id, which is how a later request's reference to it is looked up.
    fn id(&self, Place { heading, index }: Place<'_>, part: &Part) -> String {
        let prefix = match part {
            Part::Text => "msg",
            Part::Reasoning => "rs",
            Part::Arguments(call) => match self.toolset.kind(&call.name) {
                Kind::Function => "fc",
                Kind::Custom => "ctc",
                Kind::Search => "tsc",
            },
        };
        format!("{prefix}_{}_{index}", heading.request_id())
    }

    fn summary(&self, block: &Delta) -> Option<Value> {
        let has_summary = self.has_summary && block.part == Part::Reasoning;
        has_summary.then(|| json!({ "type": "summary_text", "text": block.text }))
    }

    fn describe_call(&self, item: &mut Value, call: &Call, arguments: &str) {
        let declared = self.toolset.get(&call.name);
        match self.toolset.kind(&call.name) {
            Kind::Function => {
                item["type"] = "function_call".into();
                item["arguments"] = arguments.into();
            }
            Kind::Custom => {
                item["type"] = "custom_tool_call".into();
                item["input"] = custom_input::from_arguments(arguments).into();
            }
            Kind::Search => {
                item["type"] = "tool_search_call".into();
                item["execution"] = "client".into();
                item["arguments"] = serde_json::from_str(arguments).unwrap_or_else(|_| json!({}));
                return;
            }
        }
        item["name"] = declared.map_or(&call.name, |declared| &declared.name).as_str().into();
        if let Some(namespace) = declared.and_then(|declared| declared.namespace.as_deref()) {
            item["namespace"] = namespace.into();
        }
    }
}

fn input_delta(text: String) -> Option<StreamEvent> {
    (!text.is_empty()).then(|| ("response.custom_tool_call_input.delta", json!({ "delta": text })))
}

fn content(Delta { part, text, logprobs, .. }: &Delta) -> Option<Value> {
    match part {
        Part::Text => Some(
            json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": Logprobs::entries(logprobs) }),
        ),
        Part::Reasoning => Some(json!({ "type": "reasoning_text", "text": text })),
        Part::Arguments(_) => None,
    }
}
