//! An upstream's chat completion, read into events so that another format can render it.

use std::sync::Arc;

use aloft_types::{Answer, ApiError, Call, Candidate, Delta, Event, FinishReason, Part, TokenLogprob};
use serde_json::Value;

use super::fold::unfold;
use super::reply::parse;
use crate::{Frame, Heading, Render};

pub struct Translated {
    render: Box<dyn Render>,
    parser: ChunkParser,
}

/// Chunks may mix several calls and text in any order, and blocks may not. So the first call is passed on
/// as it comes, and all that follows its start is held until the end.
#[derive(Default)]
struct ChunkParser {
    stops: Vec<String>,
    calls: Vec<PartialCall>,
    first: Option<Part>,
    held: Vec<Delta>,
    finish: Option<FinishReason>,
}

#[derive(Default)]
struct PartialCall {
    index: Option<u64>,
    id: Option<String>,
    name: String,
    arguments: String,
}

impl Translated {
    pub fn new(render: Box<dyn Render>, stops: Vec<String>) -> Self {
        Self { render, parser: ChunkParser { stops, ..ChunkParser::default() } }
    }
}

impl Render for Translated {
    fn whole(&self, heading: &Heading, answer: &Answer) -> String {
        let mut parser = ChunkParser { stops: self.parser.stops.clone(), ..ChunkParser::default() };
        let mut parsed = Answer::default();
        let events = answer.passthrough.iter().cloned().map(Event::Passthrough).chain([Event::Done(answer.usage)]);
        for event in events.flat_map(|event| parser.read(&event)) {
            parsed.absorb(event);
        }
        self.render.whole(heading, &parsed)
    }

    fn opening_frames(&mut self, heading: &Heading) -> Vec<Frame> {
        self.render.opening_frames(heading)
    }

    fn frames(&mut self, heading: &Heading, event: &Event) -> Vec<Frame> {
        self.parser.read(event).iter().flat_map(|event| self.render.frames(heading, event)).collect()
    }

    fn failure_frames(&mut self, heading: &Heading, error: &ApiError) -> Vec<Frame> {
        self.render.failure_frames(heading, error)
    }
}

impl ChunkParser {
    fn read(&mut self, event: &Event) -> Vec<Event> {
        let event_of = |delta| Event::Delta { choice: 0, delta };
        let Event::Passthrough(part) = event else {
            let reason = match self.finish {
                Some(FinishReason::Stop) | None if !self.calls.is_empty() => FinishReason::ToolCalls,
                finish => finish.unwrap_or(FinishReason::Stop),
            };
            let unsent = self.calls.iter().enumerate().skip(self.first.is_some().into());
            let calls = unsent.map(|(index, call)| {
                Delta::new(call.part(index), if call.arguments.is_empty() { "{}" } else { &call.arguments })
            });
            let rest = calls.chain(self.held.drain(..)).map(event_of);
            return rest.chain([Event::Finish { choice: 0, reason }, event.clone()]).collect();
        };
        let mut chunk = parse(part);
        unfold(&mut chunk);
        self.choice(&chunk["choices"][0]).into_iter().map(event_of).collect()
    }

    fn choice(&mut self, choice: &Value) -> Vec<Delta> {
        let change = &choice["delta"];
        let text = |keys: [&str; 2]| keys.iter().find_map(|&key| change[key].as_str().filter(|text| !text.is_empty()));
        let reasoning = text(["reasoning_content", "reasoning"]).map(|text| Delta::new(Part::Reasoning, text));
        let logprobs = list(&choice["logprobs"]["content"]).map(logprob).collect();
        let content = text(["content", "refusal"]).map(|text| Delta { logprobs, ..Delta::new(Part::Text, text) });
        let mut deltas: Vec<Delta> = reasoning.into_iter().chain(content).collect();
        if self.first.is_some() {
            // White space between calls is no text.
            let is_blank = |delta: &Delta| delta.text.trim().is_empty();
            let from = if self.held.is_empty() { deltas.iter().take_while(|delta| is_blank(delta)).count() } else { 0 };
            self.held.extend(deltas.drain(..).skip(from));
        }
        for call in list(&change["tool_calls"]) {
            self.call(call);
        }
        if let Some(call) = self.calls.first_mut().filter(|call| !call.arguments.is_empty()) {
            let part = self.first.get_or_insert_with(|| call.part(0)).clone();
            deltas.push(Delta::new(part, std::mem::take(&mut call.arguments)));
        }
        // vLLM says which stop string it was.
        let stop = self.stops.iter().position(|stop| choice["stop_reason"] == **stop);
        self.finish = match choice["finish_reason"].as_str() {
            None | Some("") => self.finish,
            Some("length") => Some(FinishReason::Length),
            Some("content_filter") => Some(FinishReason::Filtered),
            Some(_) => Some(stop.map_or(FinishReason::Stop, FinishReason::StopString)),
        };
        deltas
    }

    /// Some servers give every call the same index, and tell them apart by id.
    fn call(&mut self, fields: &Value) {
        let (index, id) = (fields["index"].as_u64(), fields["id"].as_str().filter(|id| !id.is_empty()));
        let is_same = |call: &PartialCall| call.index == index && (id.is_none() || call.id.as_deref() == id);
        let position = self.calls.iter().rposition(is_same).unwrap_or_else(|| {
            self.calls.push(PartialCall { index, id: id.map(str::to_owned), ..PartialCall::default() });
            self.calls.len() - 1
        });
        let call = &mut self.calls[position];
        let function = &fields["function"];
        if call.name.is_empty() {
            call.name = function["name"].as_str().unwrap_or_default().into();
        }
        match &function["arguments"] {
            Value::Null => {}
            Value::String(more) => call.arguments += more,
            parsed => call.arguments += &parsed.to_string(),
        }
    }
}

impl PartialCall {
    fn part(&self, index: usize) -> Part {
        Part::Arguments(Arc::new(Call { index, name: self.name.clone(), id: self.id.clone() }))
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn logprob(token: &Value) -> TokenLogprob {
    let candidate = |token: &Value| Candidate {
        bytes: match token["bytes"].as_array() {
            Some(bytes) => bytes.iter().filter_map(|byte| u8::try_from(byte.as_u64()?).ok()).collect(),
            None => token["token"].as_str().unwrap_or_default().as_bytes().into(),
        },
        logprob: token["logprob"].as_f64().map_or(f32::NEG_INFINITY, |logprob| logprob as f32),
    };
    let Candidate { bytes, logprob } = candidate(token);
    TokenLogprob {
        bytes,
        logprob: Some(logprob),
        top: list(&token["top_logprobs"]).map(candidate).collect(),
        text_offset: 0,
    }
}
