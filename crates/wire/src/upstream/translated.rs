//! An upstream's chat completion, read into events so that another format can render it.

use std::sync::Arc;

use aloft_types::{Answer, ApiError, Call, Candidate, Delta, Event, FinishReason, Part, TokenLogprob};
use serde_json::{Map, Value};

use super::calls::Calls;
use super::echo::{Echo, ReasoningField};
use super::ending::Ending;
use super::fold::{add_delta, fold, unfold};
use super::json::{list, parse};
use crate::{Frame, Heading, Render};

/// The fields of a message and of a call that are not echoed: they are translated, or no server takes them back.
const MESSAGE_KEYS: [&str; 9] =
    ["role", "content", "refusal", "reasoning", "reasoning_content", "tool_calls", "annotations", "channel", "index"];
const CALL_KEYS: [&str; 4] = ["index", "id", "type", "function"];

pub struct Translated {
    render: Box<dyn Render>,
    parser: ChunkParser,
    has_streamed: bool,
}

/// Chunks may mix several calls and text in any order, and blocks may not. So the first call is passed on
/// as it comes, and all that follows its start is held until the end.
#[derive(Default)]
struct ChunkParser {
    stops: Vec<String>,
    normalizer: Calls,
    calls: Vec<PartialCall>,
    first: Option<Part>,
    held: Vec<Delta>,
    finish: Option<FinishReason>,
    /// The latest delta that was passed on is reasoning, so a signature can still join it.
    is_reasoning: bool,
    /// Until it has been echoed.
    reasoning_field: Option<ReasoningField>,
    message_extras: Extras,
}

#[derive(Default)]
struct PartialCall {
    id: Option<String>,
    name: String,
    arguments: String,
    extras: Extras,
}

/// The fields of a message or a call that are to be echoed.
#[derive(Default)]
struct Extras {
    fields: Value,
    is_unsent: bool,
}

impl Translated {
    pub fn new(render: Box<dyn Render>, stops: Vec<String>) -> Self {
        Self { render, parser: ChunkParser { stops, ..ChunkParser::default() }, has_streamed: false }
    }
}

impl Render for Translated {
    fn whole(&self, heading: &Heading, answer: &Answer) -> String {
        let mut parser = ChunkParser { stops: self.parser.stops.clone(), ..ChunkParser::default() };
        let chunks = answer.passthrough.iter().map(|part| parse(part));
        // A response that is stored after it was streamed must have the items that its client saw.
        let mut events = match self.has_streamed {
            true => chunks.flat_map(|chunk| parser.chunk(chunk)).collect(),
            false => parser.chunk(fold(chunks)),
        };
        events.extend(parser.end());
        let mut parsed = Answer { usage: answer.usage, ..Answer::default() };
        for event in events {
            parsed.absorb(event);
        }
        self.render.whole(heading, &parsed)
    }

    fn opening_frames(&mut self, heading: &Heading) -> Vec<Frame> {
        self.render.opening_frames(heading)
    }

    fn frames(&mut self, heading: &Heading, event: &Event) -> Vec<Frame> {
        self.has_streamed = true;
        let events = match event {
            Event::Passthrough(part) => self.parser.chunk(parse(part)),
            done => self.parser.end().into_iter().chain([done.clone()]).collect(),
        };
        events.iter().flat_map(|event| self.render.frames(heading, event)).collect()
    }

    fn failure_frames(&mut self, heading: &Heading, error: &ApiError) -> Vec<Frame> {
        self.render.failure_frames(heading, error)
    }
}

impl ChunkParser {
    fn chunk(&mut self, mut chunk: Value) -> Vec<Event> {
        unfold(&mut chunk);
        self.normalizer.normalize(&mut chunk);
        let choice = &chunk["choices"][0];
        let change = &choice["delta"];
        self.note_ending(choice);
        self.message_extras.add(change, &MESSAGE_KEYS);

        let mut deltas = Vec::new();
        for delta in self.texts(change, &choice["logprobs"]) {
            if self.first.is_none() {
                self.pass_on(delta, &mut deltas);
            } else if !(self.held.is_empty() && delta.text.trim().is_empty()) {
                // White space between calls is no text.
                self.held.push(delta);
            }
        }
        for call in list(&change["tool_calls"]) {
            self.add_to_call(call);
        }
        if let Some(call) = self.calls.first_mut().filter(|call| !call.arguments.is_empty()) {
            let arguments = std::mem::take(&mut call.arguments);
            self.sign_reasoning(&mut deltas);
            let part = self.first.take().unwrap_or_else(|| self.open_call(0));
            self.first = Some(part.clone());
            deltas.push(Delta::new(part, arguments));
        }
        deltas.into_iter().map(event_of).collect()
    }

    fn end(&mut self) -> Vec<Event> {
        let mut deltas = Vec::new();
        self.sign_reasoning(&mut deltas);
        for index in usize::from(self.first.is_some())..self.calls.len() {
            let part = self.open_call(index);
            let arguments = &self.calls[index].arguments;
            deltas.push(Delta::new(part, if arguments.is_empty() { "{}" } else { arguments }));
        }
        for delta in std::mem::take(&mut self.held) {
            self.pass_on(delta, &mut deltas);
        }
        // What came after the first call's id was sent needs a block of its own.
        if let Some(first) = self.calls.first_mut() {
            let call = first.extras.take_unsent();
            deltas.extend(signature(&Echo { call, ..self.take_echo() }));
        }
        let reason = match self.finish {
            Some(FinishReason::Stop | FinishReason::ToolCalls) | None if self.calls.is_empty() => FinishReason::Stop,
            Some(FinishReason::Stop) | None => FinishReason::ToolCalls,
            Some(reason) => reason,
        };
        deltas.into_iter().map(event_of).chain([Event::Finish { choice: 0, reason }]).collect()
    }

    fn note_ending(&mut self, choice: &Value) {
        // vLLM and SGLang say which stop string it was.
        let stop =
            self.stops.iter().position(|stop| choice["stop_reason"] == **stop || choice["matched_stop"] == **stop);
        self.finish = match Ending::of(choice) {
            Ok(Ending::Known(FinishReason::Stop) | Ending::Unknown) => {
                Some(stop.map_or(FinishReason::Stop, FinishReason::StopString))
            }
            Ok(Ending::Known(reason)) => Some(reason),
            Ok(Ending::Unfinished) | Err(_) => self.finish,
        };
    }

    /// The reasoning and the text of one delta, in order.
    fn texts(&mut self, change: &Value, logprobs: &Value) -> Vec<Delta> {
        let mut deltas = Vec::new();
        if let Some(text) = change["reasoning_content"].as_str().filter(|text| !text.is_empty()) {
            deltas.push(Delta::new(Part::Reasoning, text));
        } else if let Some(text) = change["reasoning"].as_str().filter(|text| !text.is_empty()) {
            self.reasoning_field = Some(ReasoningField::Reasoning);
            deltas.push(Delta::new(Part::Reasoning, text));
        }
        for part in list(&change["content"]) {
            let delta = match (part["type"].as_str(), &part["thinking"]) {
                (Some("thinking"), Value::String(text)) => {
                    self.reasoning_field = Some(ReasoningField::Part);
                    Delta::new(Part::Reasoning, text)
                }
                (Some("thinking"), parts) => {
                    self.reasoning_field = Some(ReasoningField::NestedPart);
                    Delta::new(Part::Reasoning, list(parts).map(text_of).collect::<String>())
                }
                (Some("reasoning" | "reasoning_text"), _) => Delta::new(Part::Reasoning, text_of(part)),
                _ => Delta::new(Part::Text, text_of(part)),
            };
            deltas.push(delta);
        }
        let plain = ["content", "refusal"].into_iter().filter_map(|key| change[key].as_str());
        deltas.extend(plain.map(|text| Delta::new(Part::Text, text)));
        deltas.retain(|delta| !delta.text.is_empty());
        if let Some(text) = deltas.iter_mut().find(|delta| delta.part == Part::Text) {
            text.logprobs = list(&logprobs["content"]).map(logprob).collect();
        }
        deltas
    }

    fn pass_on(&mut self, delta: Delta, deltas: &mut Vec<Delta>) {
        if delta.part == Part::Reasoning {
            self.is_reasoning = true;
        } else {
            self.sign_reasoning(deltas);
        }
        deltas.push(delta);
    }

    fn sign_reasoning(&mut self, deltas: &mut Vec<Delta>) {
        if std::mem::take(&mut self.is_reasoning) {
            deltas.extend(signature(&self.take_echo()));
        }
    }

    fn take_echo(&mut self) -> Echo {
        Echo { reasoning: self.reasoning_field.take(), message: self.message_extras.take_unsent(), call: Map::new() }
    }

    fn add_to_call(&mut self, fields: &Value) {
        let Some(index) = fields["index"].as_u64().map(|index| index as usize) else { return };
        if self.calls.len() <= index {
            self.calls.resize_with(index + 1, PartialCall::default);
        }
        let call = &mut self.calls[index];
        if let Some(id) = fields["id"].as_str().filter(|id| !id.is_empty()) {
            call.id = Some(id.into());
        }
        call.name += fields["function"]["name"].as_str().unwrap_or_default();
        call.arguments += fields["function"]["arguments"].as_str().unwrap_or_default();
        call.extras.add(fields, &CALL_KEYS);
    }

    fn open_call(&mut self, index: usize) -> Part {
        let call = &mut self.calls[index];
        let echo =
            Echo { reasoning: None, message: self.message_extras.take_unsent(), call: call.extras.take_unsent() };
        let id = match (call.id.clone(), echo.encode()) {
            (id, Some(echo)) => Some(id.unwrap_or_else(|| format!("call_{index}")) + &echo),
            (id, None) => id,
        };
        Part::Arguments(Arc::new(Call { index, name: call.name.clone(), id }))
    }
}

impl Extras {
    fn add(&mut self, delta: &Value, known: &[&str]) {
        let fields = delta.as_object().into_iter().flatten();
        let extras = fields.filter(|(key, value)| !known.contains(&key.as_str()) && holds_text(value));
        let extras: Map<_, _> = extras.map(|(key, value)| (key.clone(), value.clone())).collect();
        // A server may repeat them in every delta.
        if !extras.is_empty() && self.fields.as_object() != Some(&extras) {
            add_delta(&mut self.fields, extras.into());
            self.is_unsent = true;
        }
    }

    /// All the fields so far, or none if the client has them already.
    fn take_unsent(&mut self) -> Map<String, Value> {
        let is_unsent = std::mem::take(&mut self.is_unsent);
        self.fields.as_object().filter(|_| is_unsent).cloned().unwrap_or_default()
    }
}

/// A flag or a count, such as Mistral's `prefix` or Together's `token_id`, is not worth a longer id or another block.
fn holds_text(value: &Value) -> bool {
    match value {
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => items.iter().any(holds_text),
        Value::Object(fields) => fields.values().any(holds_text),
        Value::Null | Value::Bool(_) | Value::Number(_) => false,
    }
}

fn event_of(delta: Delta) -> Event {
    Event::Delta { choice: 0, delta }
}

fn signature(echo: &Echo) -> Option<Delta> {
    Some(Delta { signature: Some(echo.encode()?.into()), ..Delta::new(Part::Reasoning, "") })
}

fn text_of(part: &Value) -> &str {
    [&part["text"], &part["refusal"], part].into_iter().find_map(Value::as_str).unwrap_or_default()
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
