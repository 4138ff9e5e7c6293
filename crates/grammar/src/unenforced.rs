//! Telling a client which parts of its schemas an answer is not held to.

use std::sync::Arc;

use aloft_types::{ApiError, ErrorKind};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// Proxies allow a reply's headers as little as 4 KiB in all.
const MAX_LISTED_BYTES: usize = 1 << 10;
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'%').add(b',');
const ALL_TOOLS: &str = "tools";

/// What a schema is for.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Answer,
    Tool(&'a str),
}

#[derive(Debug, Default)]
pub struct Unenforced {
    listed: String,
    unlisted: usize,
}

impl Subject<'_> {
    pub(crate) fn refusal(self, problem: &str) -> ApiError {
        let (param, what) = match self {
            Self::Answer => ("response_format", "the answer's schema".into()),
            Self::Tool(name) => ("tools", format!("the schema of the tool `{name}`")),
        };
        let message = format!("{what} cannot be enforced: {problem}. Without `strict`, aloft enforces what it can");
        ApiError::new(ErrorKind::Unsupported, message).at(param)
    }
}

impl Unenforced {
    /// For tools whose calls no grammar holds.
    pub fn add_all_tools(&mut self) {
        if !self.listed.split(", ").any(|entry| entry == ALL_TOOLS) {
            self.push(ALL_TOOLS);
        }
    }

    /// A list such as `response_format#/properties/tags/uniqueItems, tools/search#/not`. `None` if it is empty.
    pub fn header(&self) -> Option<Arc<str>> {
        let more = (self.unlisted > 0).then(|| format!("+{}", self.unlisted));
        let entries: Vec<&str> =
            [&*self.listed].into_iter().filter(|listed| !listed.is_empty()).chain(more.as_deref()).collect();
        (!entries.is_empty()).then(|| entries.join(", ").into())
    }

    /// `pointer` is a JSON pointer into the schema.
    pub(crate) fn add(&mut self, subject: Subject<'_>, pointer: &str) {
        let pointer = utf8_percent_encode(pointer, ESCAPED);
        self.push(&match subject {
            Subject::Answer => format!("response_format#{pointer}"),
            Subject::Tool(name) => format!("tools/{}#{pointer}", utf8_percent_encode(name, ESCAPED)),
        });
    }

    fn push(&mut self, entry: &str) {
        if self.listed.len() + entry.len() > MAX_LISTED_BYTES {
            self.unlisted += 1;
            return;
        }
        self.listed += if self.listed.is_empty() { "" } else { ", " };
        self.listed += entry;
    }
}
