//! Dividing an answer into reasoning, text and tool calls, as it is written.
//!
//! The result does not depend on where the text was cut into tokens. What looked like a call and turns
//! out not to be one is given back as text.

use std::sync::Arc;

use aloft_types::{
    Call, Delta, FinishReason, Format, Part, ReasoningState, TokenLogprob, Tool, ToolChoice, ToolFormat, Tools,
};
use serde_json::{Map, Value};

use crate::json_scan::{JsonScan, Seen};
use crate::stop::StopScanner;

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];
/// For a name and an id, before `[ARGS]`.
const MAX_HEAD_BYTES: usize = 2 * Tool::MAX_NAME_BYTES;

pub struct Parser<'a> {
    tools: &'a Tools,
    /// `None` where no tool is offered.
    format: Option<ToolFormat>,
    /// An answer that begins as JSON stays so, whatever its strings hold.
    is_json: bool,
    /// They apply to the text alone.
    stops: StopScanner,
    stopped: Option<usize>,
    state: State,
    held: String,
    calls: usize,
    written: Vec<Delta>,
    /// That of the latest delta.
    part: Part,
    /// Those of tokens that have yet to come to anything.
    logprobs: Vec<TokenLogprob>,
}

#[derive(Clone, Copy)]
enum State {
    Start {
        may_think: bool,
    },
    Reasoning,
    AfterReasoning,
    Text,
    /// What is held starts with an opener, or with white space and then one.
    Opened,
    /// What is held has an object from `start`, which has been scanned up to `at`.
    Object {
        start: usize,
        at: usize,
        scan: JsonScan,
    },
    Arguments {
        scan: JsonScan,
        is_wrapped: bool,
    },
    /// What a call's object has after its arguments.
    Tail(JsonScan),
    AfterCall,
    /// The answer has had the one call that it may.
    Complete,
}

impl<'a> Parser<'a> {
    /// `None` for an answer that can only be text.
    pub fn new(
        tools: &'a Tools,
        tool_format: ToolFormat,
        format: &Format,
        reasoning_state: ReasoningState,
    ) -> Option<Self> {
        let state = match reasoning_state {
            ReasoningState::Closed if tools.offered.is_empty() => return None,
            ReasoningState::Open => State::Reasoning,
            reasoning_state => State::Start { may_think: reasoning_state == ReasoningState::Possible },
        };
        Some(Self {
            tools,
            format: (!tools.offered.is_empty()).then_some(tool_format),
            is_json: *format != Format::Text,
            stops: StopScanner::default(),
            stopped: None,
            state,
            held: String::new(),
            calls: 0,
            written: Vec::new(),
            part: Part::Text,
            logprobs: Vec::new(),
        })
    }

    /// Watches for stop strings from here on.
    pub fn stop_at(&mut self, stops: StopScanner) {
        self.stops = stops;
    }

    pub fn push(&mut self, Delta { text, logprobs, .. }: Delta) -> Vec<Delta> {
        self.held += &text;
        self.logprobs.extend(logprobs);
        while let Some(state) = self.step() {
            self.state = state;
        }
        std::mem::take(&mut self.written)
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.state, State::Reasoning)
    }

    /// Why nothing more is wanted of the model.
    pub fn early_end(&self) -> Option<FinishReason> {
        self.stopped
            .map(FinishReason::StopString)
            .or(matches!(self.state, State::Complete).then_some(FinishReason::ToolCalls))
    }

    /// What was held back, and the reason as the client is to have it.
    pub fn finish(&mut self, reason: FinishReason) -> (Vec<Delta>, FinishReason) {
        match self.state {
            State::Reasoning => self.release(Part::Reasoning, self.held.trim_end().len()),
            // The start of a call that was cut short is markup, and no part of the text.
            State::Opened if reason == FinishReason::Length => {}
            State::Object { start, .. } if reason == FinishReason::Length && self.has_opener(start) => {}
            State::Start { .. } | State::AfterReasoning | State::Text | State::Opened | State::Object { .. } => {
                self.release(Part::Text, self.held.len());
            }
            State::Arguments { .. } | State::Tail(_) | State::AfterCall | State::Complete => {}
        }
        self.flush_text();
        if !self.logprobs.is_empty() {
            self.emit(self.part.clone(), String::new());
        }
        let reason = self.stopped.map_or(reason, FinishReason::StopString);
        let is_cut = reason == FinishReason::Length;
        (std::mem::take(&mut self.written), if self.calls > 0 && !is_cut { FinishReason::ToolCalls } else { reason })
    }

    /// The next state, or `None` to wait for more text.
    fn step(&mut self) -> Option<State> {
        match self.state {
            State::Start { may_think } => self.start(may_think),
            State::Reasoning => {
                if self.part != Part::Reasoning {
                    self.skip(char::is_whitespace);
                }
                self.release_until(Part::Reasoning, ReasoningState::CLOSER)?;
                self.skip(char::is_whitespace);
                self.held.drain(..ReasoningState::CLOSER.len());
                Some(State::AfterReasoning)
            }
            State::AfterReasoning => {
                self.skip(char::is_whitespace);
                self.start(false)
            }
            State::Text => match self.format.filter(|_| !self.is_json) {
                Some(format) => self.release_until(Part::Text, format.opener()).map(|()| State::Opened),
                None => {
                    self.release(Part::Text, self.held.len());
                    None
                }
            },
            State::Opened => self.opened(self.format?),
            State::Object { start, at, scan } => self.object(start, at, scan),
            State::Arguments { scan, is_wrapped } => self.arguments(scan, is_wrapped),
            State::Tail(mut scan) => {
                let end = scan.end_in(&self.held);
                self.held.drain(..end.unwrap_or(self.held.len()));
                self.state = State::Tail(scan);
                end.map(|_| State::AfterCall)
            }
            State::AfterCall => self.after_call(self.format?),
            State::Complete => None,
        }
    }

    fn start(&mut self, may_think: bool) -> Option<State> {
        let rest = self.held.trim_start();
        let start = self.held.len() - rest.len();
        if may_think && starts_with(rest, ReasoningState::OPENER)? {
            self.held.drain(..start + ReasoningState::OPENER.len());
            return Some(State::Reasoning);
        }
        match self.format {
            _ if rest.is_empty() => None,
            Some(format) if starts_with(rest, format.opener())? => Some(State::Opened),
            Some(format) if self.takes_bare_calls(format) && may_be_call(rest)? => Some(object_at(start)),
            _ => Some(State::Text),
        }
    }

    /// A model of another form sometimes leaves its opener out, but then no grammar has checked the call.
    fn takes_bare_calls(&self, format: ToolFormat) -> bool {
        format == ToolFormat::Llama3 || !(self.is_json || self.tools.offered.iter().any(|tool| tool.strict))
    }

    fn opened(&mut self, format: ToolFormat) -> Option<State> {
        let opener = self.held.find(format.opener())? + format.opener().len();
        let is_mistral = format == ToolFormat::Mistral;
        let rest = self.held[opener..]
            .trim_start_matches(|letter: char| letter.is_whitespace() || (is_mistral && letter == '['));
        if starts_with(rest, "{")? {
            return Some(object_at(self.held.len() - rest.len()));
        }
        let head = rest.split_once(ToolFormat::MISTRAL_ARGUMENTS).map(|(head, _)| head);
        let name = head.and_then(|head| head.split(ToolFormat::MISTRAL_ID).next());
        match head.zip(name).filter(|(head, name)| is_mistral && head.len() <= MAX_HEAD_BYTES && Tool::is_name(name)) {
            Some((head, name)) => {
                let name = name.to_owned();
                let end = self.held.len() - rest.len() + head.len();
                self.held.drain(..end + ToolFormat::MISTRAL_ARGUMENTS.len());
                self.open_call(name);
                Some(State::Arguments { scan: JsonScan::default(), is_wrapped: false })
            }
            None if is_mistral
                && head.is_none()
                && rest.len() <= MAX_HEAD_BYTES + ToolFormat::MISTRAL_ARGUMENTS.len() =>
            {
                None
            }
            None => Some(self.give_back(opener)),
        }
    }

    /// A call begins as soon as its name is known and its arguments open. In any other order it comes whole.
    fn object(&mut self, start: usize, from: usize, mut scan: JsonScan) -> Option<State> {
        for at in from..self.held.len() {
            match scan.see(self.held.as_bytes()[at]) {
                Seen::InnerObject if at - start <= 2 * MAX_HEAD_BYTES => {
                    let head = self.call_in(&format!("{}{{}}}}", &self.held[start..at]), start);
                    let is_last = |fields: &Map<_, _>| {
                        fields.keys().next_back().is_some_and(|key: &String| ARGUMENT_KEYS.contains(&key.as_str()))
                    };
                    if let Some((name, _)) = head.filter(|(_, fields)| is_last(fields)) {
                        self.held.drain(..at);
                        self.open_call(name);
                        return Some(State::Arguments { scan: JsonScan::default(), is_wrapped: true });
                    }
                }
                Seen::End => {
                    let Some((name, fields)) = self.call_in(&self.held[start..=at], start) else {
                        return Some(self.give_back(at + 1));
                    };
                    self.held.drain(..=at);
                    self.open_call(name);
                    let arguments = match ARGUMENT_KEYS.iter().find_map(|&key| fields.get(key)) {
                        Some(Value::String(text)) => text.clone(),
                        Some(Value::Null) | None => "{}".into(),
                        Some(value) => value.to_string(),
                    };
                    self.write(self.part.clone(), arguments);
                    return Some(self.after_arguments(State::AfterCall));
                }
                Seen::Tag => return Some(self.give_back(at)),
                Seen::InnerObject | Seen::Other => {}
            }
        }
        self.state = State::Object { start, at: self.held.len(), scan };
        None
    }

    /// With no opener before `start`, an object is a call only if it names a tool and has arguments.
    fn call_in(&self, json: &str, start: usize) -> Option<(String, Map<String, Value>)> {
        let fields: Map<String, Value> = serde_json::from_str(json).ok()?;
        let name = fields.get("name")?.as_str().filter(|name| Tool::is_name(name))?.to_owned();
        let is_plain = self.tools.offered.iter().any(|tool| tool.name == name)
            && ARGUMENT_KEYS.iter().any(|&key| fields.contains_key(key));
        (is_plain || self.has_opener(start)).then_some((name, fields))
    }

    fn has_opener(&self, start: usize) -> bool {
        !self.held[..start].trim().is_empty()
    }

    fn arguments(&mut self, mut scan: JsonScan, is_wrapped: bool) -> Option<State> {
        let end = scan.end_in(&self.held);
        self.release(self.part.clone(), end.unwrap_or(self.held.len()));
        self.state = State::Arguments { scan, is_wrapped };
        let next = if is_wrapped { State::Tail(JsonScan::within_object()) } else { State::AfterCall };
        end.map(|_| self.after_arguments(next))
    }

    fn after_arguments(&self, next: State) -> State {
        if self.tools.single || matches!(self.tools.choice, ToolChoice::Named(_)) { State::Complete } else { next }
    }

    fn after_call(&mut self, format: ToolFormat) -> Option<State> {
        self.skip(|letter| letter.is_whitespace() || ",;]}".contains(letter));
        if starts_with(&self.held, ToolFormat::HERMES_CLOSER)? {
            self.held.drain(..ToolFormat::HERMES_CLOSER.len());
            Some(State::AfterCall)
        } else if starts_with(&self.held, format.opener())? {
            Some(State::Opened)
        } else {
            Some(if may_be_call(&self.held)? { object_at(0) } else { State::Text })
        }
    }

    fn open_call(&mut self, name: String) {
        self.write(Part::Arguments(Arc::new(Call { index: self.calls, name, id: None })), String::new());
        self.calls += usize::from(self.stopped.is_none());
    }

    fn give_back(&mut self, length: usize) -> State {
        self.release(Part::Text, length);
        State::Text
    }

    /// Releases what surely comes before `mark`, less the white space that leads up to it. `Some` once
    /// only that space is held before the mark.
    fn release_until(&mut self, part: Part, mark: &str) -> Option<()> {
        let found = self.held.find(mark);
        let tail = self.held.ceil_char_boundary(self.held.len().saturating_sub(mark.len()));
        let mut starts = self.held[tail..].char_indices().map(|(at, _)| tail + at);
        let end = found.or_else(|| starts.find(|&at| mark.starts_with(&self.held[at..]))).unwrap_or(self.held.len());
        self.release(part, self.held[..end].trim_end().len());
        found.map(drop)
    }

    fn release(&mut self, part: Part, length: usize) {
        if length > 0 {
            let text = self.held.drain(..length).collect();
            self.write(part, text);
        }
    }

    fn skip(&mut self, unwanted: impl Fn(char) -> bool) {
        self.held.drain(..self.held.len() - self.held.trim_start_matches(unwanted).len());
    }

    fn write(&mut self, part: Part, text: String) {
        if self.stopped.is_some() {
            return;
        } else if part != Part::Text {
            self.flush_text();
            return self.emit(part, text);
        }
        let safe;
        (safe, self.stopped) = self.stops.push(&text);
        if !safe.is_empty() {
            self.emit(part, safe);
        }
    }

    /// What might have been the start of a stop string.
    fn flush_text(&mut self) {
        let text = self.stops.flush();
        if !text.is_empty() {
            self.emit(Part::Text, text);
        }
    }

    fn emit(&mut self, part: Part, text: String) {
        self.part = part.clone();
        self.written.push(Delta { logprobs: std::mem::take(&mut self.logprobs), ..Delta::new(part, text) });
    }
}

fn object_at(start: usize) -> State {
    State::Object { start, at: start, scan: JsonScan::default() }
}

/// `None` while `text` is too short to tell.
fn starts_with(text: &str, mark: &str) -> Option<bool> {
    (text.len() >= mark.len() || !mark.starts_with(text)).then(|| text.starts_with(mark))
}

/// Other JSON is not held back until it ends.
fn may_be_call(text: &str) -> Option<bool> {
    let start: String = text.chars().filter(|letter| !letter.is_whitespace()).take(7).collect();
    Some(starts_with(&start, r#"{"name""#)? || starts_with(&start, r#"{"type""#)?)
}
