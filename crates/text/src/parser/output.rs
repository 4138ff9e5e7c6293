//! The deltas that a parser has made and not yet handed on.

use std::sync::Arc;

use aloft_types::{Call, Delta, Part, TokenLogprob};

use crate::stop::StopScanner;

#[derive(Default)]
pub struct Output {
    /// They apply to the text alone.
    pub stops: StopScanner,
    pub stopped: Option<usize>,
    pub calls: usize,
    pub deltas: Vec<Delta>,
    /// That of the latest delta.
    pub part: Part,
    /// Those of tokens that have yet to come to anything.
    pub logprobs: Vec<TokenLogprob>,
}

impl Output {
    pub fn write(&mut self, part: Part, text: String) {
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

    pub fn open_call(&mut self, name: String) {
        self.write(Part::Arguments(Arc::new(Call { index: self.calls, name, id: None })), String::new());
        self.calls += usize::from(self.stopped.is_none());
    }

    /// Of the call that was opened last.
    pub fn write_arguments(&mut self, text: String) {
        if !text.is_empty() {
            self.write(self.part.clone(), text);
        }
    }

    pub fn finish(&mut self) {
        self.flush_text();
        if !self.logprobs.is_empty() {
            self.emit(self.part.clone(), String::new());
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
        self.deltas.push(Delta { logprobs: std::mem::take(&mut self.logprobs), ..Delta::new(part, text) });
    }
}
