//! The parser, which follows any model's form.
//!
//! The result does not depend on where the text was cut into tokens. What looked like a call and turns
//! out not to be one is given back as text.

use aloft_types::form::{CallForm, CallShape, Headers, Layout, ReasoningForm, visible};
use aloft_types::{Delta, FinishReason, Format, OutputFormat, Part, ReasoningState, Tool, ToolChoice, Tools};
use serde_json::{Map, Value};

use super::cursor::{Cursor, first_of, found, length_before, starts_with};
use super::head::{self, Head};
use super::json_scan::{JsonScan, Seen};
use super::output::Output;
use super::pairs::PairReader;
use crate::stop::StopScanner;

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];
/// For a message's header, or for what a call's object has before its arguments.
const MAX_HEAD_BYTES: usize = 4 * Tool::MAX_NAME_BYTES;

pub struct Parser<'a> {
    tools: &'a Tools,
    form: &'static CallForm,
    /// That of the latest call.
    layout: &'static Layout,
    reasoning: ReasoningForm,
    /// An answer that begins as JSON stays so, whatever its strings hold.
    is_json: bool,
    state: State<'a>,
    held: String,
    output: Output,
}

enum State<'a> {
    Start {
        may_think: bool,
    },
    Header {
        headers: &'static Headers,
        is_first: bool,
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
    Pairs(PairReader<'a>),
    /// What a call's object has after its arguments.
    Tail(JsonScan),
    AfterCall {
        is_closed: bool,
    },
    /// The answer has had the one call that it may.
    Complete,
}

impl<'a> Parser<'a> {
    /// `None` for an answer that can only be text.
    pub fn new(tools: &'a Tools, format: &Format, output_format: OutputFormat) -> Option<Self> {
        let OutputFormat { tool_format, reasoning, reasoning_state } = output_format;
        let form = tool_format.form();
        let state = match (reasoning_state, &form.headers) {
            (ReasoningState::Open, _) => State::Reasoning,
            (ReasoningState::Possible, Some(headers)) => State::Header { headers, is_first: true },
            (ReasoningState::Closed, Some(_)) => State::Text,
            (ReasoningState::Closed, None) if tools.offered.is_empty() => return None,
            (_, None) => State::Start { may_think: reasoning_state == ReasoningState::Possible },
        };
        let (is_json, held, output) = (*format != Format::Text, String::new(), Output::default());
        Some(Self { tools, form, layout: &form.layouts[0], reasoning, is_json, state, held, output })
    }

    /// Watches for stop strings from here on.
    pub fn stop_at(&mut self, stops: StopScanner) {
        self.output.stops = stops;
    }

    pub fn push(&mut self, Delta { text, logprobs, .. }: Delta) -> Vec<Delta> {
        self.held += &text;
        self.output.logprobs.extend(logprobs);
        while let Some(state) = self.step() {
            self.state = state;
        }
        std::mem::take(&mut self.output.deltas)
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.state, State::Reasoning)
    }

    /// Why nothing more is wanted of the model.
    pub fn early_end(&self) -> Option<FinishReason> {
        let is_complete = matches!(self.state, State::Complete);
        self.output.stopped.map(FinishReason::StopString).or(is_complete.then_some(FinishReason::ToolCalls))
    }

    /// What was held back, and the reason as the client is to have it.
    pub fn finish(&mut self, reason: FinishReason) -> (Vec<Delta>, FinishReason) {
        let is_cut_short = reason == FinishReason::Length;
        match std::mem::replace(&mut self.state, State::Complete) {
            State::Reasoning => self.release(Part::Reasoning, self.held.trim_end().len()),
            // The start of a call or of a message that was cut short is markup, and no part of the text.
            State::Opened if is_cut_short => {}
            State::Header { is_first, .. } if is_cut_short || !is_first => {}
            State::Object { start, .. } if is_cut_short && self.has_opener(start) => {}
            State::Start { .. }
            | State::Header { .. }
            | State::AfterReasoning
            | State::Text
            | State::Opened
            | State::Object { .. } => self.release(Part::Text, self.held.len()),
            State::Pairs(reader) => self.output.write_arguments(reader.finish(&self.held, is_cut_short)),
            State::Arguments { .. } | State::Tail(_) | State::AfterCall { .. } | State::Complete => {}
        }
        self.output.finish();
        let reason = self.output.stopped.map_or(reason, FinishReason::StopString);
        let has_calls = self.output.calls > 0 && reason != FinishReason::Length;
        (std::mem::take(&mut self.output.deltas), if has_calls { FinishReason::ToolCalls } else { reason })
    }

    /// The next state, or `None` to wait for more text.
    fn step(&mut self) -> Option<State<'a>> {
        match self.state {
            State::Start { may_think } => self.start(may_think),
            State::Header { headers, .. } => self.header(headers),
            State::Reasoning => {
                if self.output.part != Part::Reasoning {
                    self.skip_space();
                }
                self.end_message(Part::Reasoning)
            }
            State::AfterReasoning => {
                self.skip_space();
                self.start(false)
            }
            State::Text => self.text(),
            State::Opened => {
                let opener = self.held.find(self.form.opener)? + self.form.opener.len();
                Some(match found(head::after_opener(&self.held[opener..], self.form.layouts))? {
                    Some(head) => self.begin(head),
                    None => self.give_back(opener),
                })
            }
            State::Object { start, at, scan } => self.object(start, at, scan),
            State::Arguments { scan, is_wrapped } => self.arguments(scan, is_wrapped),
            State::Pairs(ref mut reader) => {
                let (json, is_whole) = reader.read(&mut self.held);
                self.output.write_arguments(json);
                is_whole.then(|| self.after_arguments(State::AfterCall { is_closed: false }))
            }
            State::Tail(ref mut scan) => {
                let end = scan.end_in(&self.held);
                self.held.drain(..end.unwrap_or(self.held.len()));
                end.map(|_| State::AfterCall { is_closed: false })
            }
            State::AfterCall { is_closed } => self.after_call(is_closed),
            State::Complete => None,
        }
    }

    fn start(&mut self, may_think: bool) -> Option<State<'a>> {
        let rest = self.held.trim_start();
        if may_think && starts_with(rest, self.reasoning.opener)? {
            self.held.drain(..self.held.len() - rest.len() + self.reasoning.opener.len());
            Some(State::Reasoning)
        } else if rest.is_empty() {
            None
        } else if self.tools.offered.is_empty() {
            Some(State::Text)
        } else if starts_with(rest, self.form.opener)? {
            Some(State::Opened)
        } else {
            self.bare_call_or_text()
        }
    }

    /// A model of any form sometimes leaves its opener out, but then no grammar has checked the call.
    fn bare_call_or_text(&mut self) -> Option<State<'a>> {
        if !self.form.is_bare && (self.is_json || self.tools.offered.iter().any(|tool| tool.strict)) {
            return Some(State::Text);
        }
        let head = found(head::bare(&self.held, self.form.layouts, &self.tools.offered))?;
        Some(head.map_or(State::Text, |head| self.begin(head)))
    }

    /// Models vary the order of a header's fields, so it is searched for those that matter.
    fn header(&mut self, headers: &Headers) -> Option<State<'a>> {
        let start = &self.held[..self.held.floor_char_boundary(MAX_HEAD_BYTES)];
        let Some(length) = start.find(headers.end) else {
            return (self.held.len() > MAX_HEAD_BYTES).then_some(State::Text);
        };
        let header: String = self.held.drain(..length + headers.end.len()).collect();
        let recipient = header.split_once(headers.recipient).filter(|_| !self.tools.offered.is_empty());
        let name =
            recipient.and_then(|(_, rest)| Cursor { rest }.word(Tool::is_name_letter, Tool::MAX_NAME_BYTES).ok());
        Some(match name {
            Some(name) => self.begin(Head { layout: self.layout, name: Some(name.into()), rest: self.held.len() }),
            None if header.contains(self.reasoning.opener.trim_end_matches(headers.end)) => State::Reasoning,
            None => State::Text,
        })
    }

    /// Releases reasoning, or the text of a message that has a header, up to its closer.
    fn end_message(&mut self, part: Part) -> Option<State<'a>> {
        self.release_until(part, self.reasoning.closer)?;
        self.skip_space();
        self.held.drain(..self.reasoning.closer.len());
        Some(self.next_header().unwrap_or(State::AfterReasoning))
    }

    fn next_header(&self) -> Option<State<'a>> {
        self.form.headers.as_ref().map(|headers| State::Header { headers, is_first: false })
    }

    fn text(&mut self) -> Option<State<'a>> {
        let has_headers = self.form.headers.is_some();
        if self.is_json || (self.tools.offered.is_empty() && !has_headers) {
            self.release(Part::Text, self.held.len());
            None
        } else if has_headers {
            self.end_message(Part::Text)
        } else {
            self.release_until(Part::Text, self.form.opener).map(|()| State::Opened)
        }
    }

    fn begin(&mut self, Head { layout, name, rest }: Head) -> State<'a> {
        self.layout = layout;
        let start = self.held.len() - rest;
        let Some(name) = name else { return State::Object { start, at: start, scan: JsonScan::default() } };
        self.held.drain(..start);
        let schema = self.tools.offered.iter().find(|tool| tool.name == name).map(|tool| &tool.parameters);
        self.output.open_call(name);
        match self.form.pairs() {
            Some(pairs) => State::Pairs(PairReader::new(pairs, schema.unwrap_or(&Value::Null))),
            None => State::Arguments { scan: JsonScan::default(), is_wrapped: false },
        }
    }

    /// A call begins as soon as its name is known and its arguments open. In any other order it comes whole.
    fn object(&mut self, start: usize, from: usize, mut scan: JsonScan) -> Option<State<'a>> {
        for at in from..self.held.len() {
            match scan.see(self.held.as_bytes()[at]) {
                Seen::InnerObject if at - start <= MAX_HEAD_BYTES => {
                    let head = self.call_in(&format!("{}{{}}}}", &self.held[start..at]), start);
                    let is_last = |fields: &Map<_, _>| {
                        fields.keys().next_back().is_some_and(|key: &String| ARGUMENT_KEYS.contains(&key.as_str()))
                    };
                    if let Some((name, _)) = head.filter(|(_, fields)| is_last(fields)) {
                        self.held.drain(..at);
                        self.output.open_call(name);
                        return Some(State::Arguments { scan: JsonScan::default(), is_wrapped: true });
                    }
                }
                Seen::End => {
                    let Some((name, fields)) = self.call_in(&self.held[start..=at], start) else {
                        return Some(self.give_back(at + 1));
                    };
                    self.held.drain(..=at);
                    self.output.open_call(name);
                    self.output.write_arguments(match ARGUMENT_KEYS.iter().find_map(|&key| fields.get(key)) {
                        Some(Value::String(text)) => text.clone(),
                        Some(Value::Null) | None => "{}".into(),
                        Some(value) => value.to_string(),
                    });
                    return Some(self.after_arguments(State::AfterCall { is_closed: false }));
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

    fn arguments(&mut self, mut scan: JsonScan, is_wrapped: bool) -> Option<State<'a>> {
        let end = scan.end_in(&self.held);
        self.output.write_arguments(self.held.drain(..end.unwrap_or(self.held.len())).collect());
        self.state = State::Arguments { scan, is_wrapped };
        let next =
            if is_wrapped { State::Tail(JsonScan::within_object()) } else { State::AfterCall { is_closed: false } };
        end.map(|_| self.after_arguments(next))
    }

    fn after_arguments(&self, next: State<'a>) -> State<'a> {
        if self.tools.single || matches!(self.tools.choice, ToolChoice::Named(_)) { State::Complete } else { next }
    }

    /// Models drop and repeat the marks around calls, so those are skipped in any order.
    fn after_call(&mut self, is_closed: bool) -> Option<State<'a>> {
        if let Some(header) = self.next_header() {
            return Some(header);
        }
        self.skip_space();
        let end = match &self.layout.call {
            CallShape::Named(call) if !is_closed => call.end,
            _ => &[],
        };
        let closers = self.form.layouts.iter().flat_map(|layout| visible(layout.closer));
        if let Some(closer) = first_of(&self.held, closers)? {
            self.held.drain(..closer.len());
            Some(State::AfterCall { is_closed: true })
        } else if let Some(mark) = first_of(&self.held, visible(end).chain([",", ";", "]", "}"]))? {
            self.held.drain(..mark.len());
            Some(State::AfterCall { is_closed })
        } else if starts_with(&self.held, self.form.opener)? {
            Some(State::Opened)
        } else if !is_closed && let Some(head) = found(head::following(&self.held, self.layout))? {
            Some(self.begin(head))
        } else {
            self.bare_call_or_text()
        }
    }

    fn give_back(&mut self, length: usize) -> State<'a> {
        self.release(Part::Text, length);
        State::Text
    }

    /// Releases what surely comes before `mark`, less the white space that leads up to it. `Some` once
    /// only that space is held before the mark.
    fn release_until(&mut self, part: Part, mark: &str) -> Option<()> {
        let (length, is_there) = length_before(&self.held, mark);
        self.release(part, self.held[..length].trim_end().len());
        is_there.then_some(())
    }

    fn release(&mut self, part: Part, length: usize) {
        if length > 0 {
            self.output.write(part, self.held.drain(..length).collect());
        }
    }

    fn skip_space(&mut self) {
        self.held.drain(..self.held.len() - self.held.trim_start().len());
    }
}
