use aloft_types::{Answer, Delta, Event, FinishReason, Part, Request, Usage};
use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs::Logprobs;
use crate::{Endpoint, Envelope, Frame, Heading, Render};

pub struct Reply {
    endpoint: Endpoint,
    logprobs: bool,
    stream: bool,
    stream_usage: bool,
    shows_reasoning: bool,
    /// For each choice of a chat, how many of its calls the stream has announced.
    calls: Vec<usize>,
}

#[derive(Serialize)]
struct Body<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    system_fingerprint: Option<&'a str>,
    choices: Vec<Choice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content<'a>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content<'a> {
    Text(&'a str),
    Message(Value),
    Delta(Change<'a>),
}

#[derive(Default, Serialize)]
struct Change<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<[Value; 1]>,
}

impl Render for Reply {
    fn whole(&self, heading: &Heading, answer: &Answer) -> String {
        let choices = answer.choices.iter().enumerate().map(|(index, choice)| {
            let content = match self.endpoint {
                Endpoint::Chat => Content::Message(message(heading, index, &choice.blocks, self.shows_reasoning)),
                _ => Content::Text(choice.blocks.first().map_or("", |block| &block.text)),
            };
            Choice { logprobs: self.logprobs(&choice.blocks), ..Choice::new(index, content, choice.finish) }
        });
        self.body(heading, choices.collect(), Some(&answer.usage))
    }

    fn opening_frames(&mut self, heading: &Heading) -> Vec<Frame> {
        let greeting = || Content::Delta(Change { role: Some("assistant"), content: Some(""), ..Change::default() });
        (0..self.calls.len())
            .map(|index| self.body(heading, vec![Choice::new(index, greeting(), None)], None).into())
            .collect()
    }

    fn frames(&mut self, heading: &Heading, event: &Event) -> Vec<Frame> {
        let is_chat = self.endpoint == Endpoint::Chat;
        let choice = match event {
            Event::Delta { choice, delta } => {
                let content = if is_chat {
                    Content::Delta(self.change(heading, *choice, delta))
                } else {
                    Content::Text(&delta.text)
                };
                Choice { logprobs: self.logprobs(std::slice::from_ref(delta)), ..Choice::new(*choice, content, None) }
            }
            Event::Finish { choice, reason } => {
                let nothing = if is_chat { Content::Delta(Change::default()) } else { Content::Text("") };
                Choice::new(*choice, nothing, Some(*reason))
            }
            Event::Done(usage) => {
                let usage = self.stream_usage.then(|| self.body(heading, Vec::new(), Some(usage)));
                return usage.into_iter().chain(["[DONE]".to_owned()]).map(Frame::from).collect();
            }
            Event::Vector { .. } | Event::Passthrough(_) => return Vec::new(),
        };
        vec![self.body(heading, vec![choice], None).into()]
    }
}

impl<'a> Choice<'a> {
    fn new(index: usize, content: Content<'a>, finish: Option<FinishReason>) -> Self {
        let finish_reason = finish.map(|reason| match reason {
            FinishReason::Stop | FinishReason::StopString(_) => "stop",
            FinishReason::Length => "length",
            FinishReason::ToolCalls => "tool_calls",
            FinishReason::Filtered => "content_filter",
        });
        Self { index, content, logprobs: None, finish_reason }
    }
}

impl Reply {
    pub fn new(envelope: &Envelope, request: &Request) -> Self {
        let Envelope { endpoint, stream, stream_usage, .. } = *envelope;
        Self {
            endpoint,
            logprobs: request.logprobs.is_some(),
            stream,
            stream_usage,
            shows_reasoning: envelope.body["include_reasoning"] != false,
            calls: vec![0; if endpoint == Endpoint::Chat { request.choices } else { 0 }],
        }
    }

    fn logprobs<'a>(&self, deltas: &'a [Delta]) -> Option<Logprobs<'a>> {
        self.logprobs.then(|| match self.endpoint {
            Endpoint::Chat => Logprobs::chat(deltas.iter().flat_map(|delta| &delta.logprobs)),
            _ => Logprobs::completion(deltas.first().map_or(&[], |delta| &delta.logprobs)),
        })
    }

    /// Only a call's first delta has its id and its name.
    fn change<'a>(&mut self, heading: &Heading, choice: usize, Delta { part, text, .. }: &'a Delta) -> Change<'a> {
        let call = match part {
            Part::Text => return Change { content: Some(text), ..Change::default() },
            Part::Reasoning => {
                return Change { reasoning_content: self.shows_reasoning.then_some(text), ..Change::default() };
            }
            Part::Arguments(call) => call,
        };
        let fields = if std::mem::replace(&mut self.calls[choice], call.index + 1) > call.index {
            json!({ "index": call.index, "function": { "arguments": text } })
        } else {
            let id = heading.call_id("call", choice, call);
            let function = json!({ "name": call.name, "arguments": text });
            json!({ "index": call.index, "id": id, "type": "function", "function": function })
        };
        Change { tool_calls: Some([fields]), ..Change::default() }
    }

    fn body(&self, heading: &Heading, choices: Vec<Choice<'_>>, usage: Option<&Usage>) -> String {
        let (Heading { id, created, model, fingerprint, .. }, object) = (heading, self.endpoint.object(self.stream));
        let system_fingerprint = fingerprint.as_deref();
        let usage = usage.map(usage_fields);
        let body = Body { id, object, created: *created, model, system_fingerprint, choices, usage };
        serde_json::to_string(&body).expect("every map in a reply has string keys")
    }
}

fn message(heading: &Heading, choice: usize, blocks: &[Delta], shows_reasoning: bool) -> Value {
    let (mut content, mut reasoning, mut calls) = (String::new(), String::new(), Vec::new());
    for Delta { part, text, .. } in blocks {
        match part {
            Part::Text => content += text,
            Part::Reasoning => reasoning += text,
            Part::Arguments(call) => {
                let function = json!({ "name": call.name, "arguments": text });
                calls.push(
                    json!({ "id": heading.call_id("call", choice, call), "type": "function", "function": function }),
                );
            }
        }
    }
    let content = Some(content).filter(|content| !content.is_empty() || calls.is_empty());
    let mut message = json!({ "role": "assistant", "content": content, "refusal": null, "annotations": [] });
    if shows_reasoning && !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

pub fn usage_fields(usage: &Usage) -> Value {
    let mut fields = json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens(),
        "prompt_tokens_details": { "cached_tokens": usage.cached_tokens },
    });
    if usage.reasoning_tokens > 0 {
        fields["completion_tokens_details"] = json!({ "reasoning_tokens": usage.reasoning_tokens });
    }
    if let Some(cost) = usage.cost {
        fields["cost"] = cost.usd().into();
    }
    fields
}
