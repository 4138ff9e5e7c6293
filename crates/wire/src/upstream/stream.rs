//! Reading an upstream's server-sent events, and knowing whether they came to a proper end.

use std::collections::HashMap;

use aloft_types::{ApiError, ErrorKind};
use serde_json::Value;

use super::ending::Ending;
use super::json::list;
use super::refusal::{complaint, refusal_within};

pub struct Stream {
    /// The start of a line.
    pending: Vec<u8>,
    choices: usize,
    /// Of each choice that has begun.
    endings: HashMap<u64, Ending>,
    is_closed: bool,
}

impl Stream {
    pub fn new(choices: usize) -> Self {
        Self { pending: Vec::new(), choices, endings: HashMap::new(), is_closed: false }
    }

    /// Adds each chunk that `bytes` complete. An error is the request's own fault, or else completes a sentence about
    /// the upstream. A chunk with which the server gives up is an error, and is not added.
    pub fn read(&mut self, bytes: &[u8], chunks: &mut Vec<Value>) -> Result<(), ApiError> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.pending.extend(piece);
            if piece.ends_with(b"\n") && !self.is_closed {
                let line = std::mem::take(&mut self.pending);
                chunks.extend(self.line(&line)?);
            }
        }
        Ok(())
    }

    /// The memory that an unfinished line holds.
    pub fn pending_bytes(&self) -> usize {
        self.pending.len()
    }

    /// It has said `[DONE]`.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Neither `[DONE]` nor a clean close makes an answer whole: each choice must have finished.
    pub fn is_whole(&self) -> bool {
        self.finished() >= self.choices
    }

    /// It ended properly, but with fewer choices than were asked for.
    pub fn lacks_choices(&self) -> bool {
        self.is_closed && (1..self.choices).contains(&self.finished()) && self.finished() == self.endings.len()
    }

    /// Whether each choice has an ending that is known to be good.
    pub fn is_cacheable(&self) -> bool {
        self.endings.values().all(|ending| ending.is_cacheable())
    }

    fn finished(&self) -> usize {
        self.endings.values().filter(|&&ending| ending != Ending::Unfinished).count()
    }

    fn line(&mut self, line: &[u8]) -> Result<Option<Value>, ApiError> {
        let Some(data) = line.strip_prefix(b"data:").or(line.strip_prefix(b"error:")).map(<[u8]>::trim_ascii) else {
            return Ok(None);
        };
        self.is_closed = data == b"[DONE]";
        if self.is_closed || data.is_empty() {
            return Ok(None);
        }
        let chunk: Value = serde_json::from_slice(data).map_err(|_| failure("sent a chunk that is not JSON".into()))?;
        if !chunk["error"].is_null() || !(chunk["choices"].is_array() || chunk["usage"].is_object()) {
            return Err(refusal_within(&chunk).unwrap_or_else(|| failure(format!("failed: {}", complaint(&chunk)))));
        }
        for choice in list(&chunk["choices"]) {
            let ending = Ending::of(choice).map_err(failure)?;
            let known = self.endings.entry(choice["index"].as_u64().unwrap_or(0)).or_insert(ending);
            if ending != Ending::Unfinished {
                *known = ending;
            }
        }
        Ok(Some(chunk))
    }
}

fn failure(problem: String) -> ApiError {
    ApiError::new(ErrorKind::UpstreamFailed, problem)
}
