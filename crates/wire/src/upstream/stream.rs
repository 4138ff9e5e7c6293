//! Reading an upstream's server-sent events, and knowing whether they came to a proper end.

use std::collections::HashSet;

use serde_json::Value;

pub struct Stream {
    /// The start of a line.
    pending: Vec<u8>,
    choices: usize,
    finished: HashSet<u64>,
    is_closed: bool,
}

impl Stream {
    pub fn new(choices: usize) -> Self {
        Self { pending: Vec::new(), choices, finished: HashSet::new(), is_closed: false }
    }

    /// Adds each chunk that `bytes` complete. An error completes a sentence about the upstream.
    pub fn read(&mut self, bytes: &[u8], chunks: &mut Vec<Value>) -> Result<(), String> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.pending.extend(piece);
            if piece.ends_with(b"\n") && !self.is_closed {
                let line = std::mem::take(&mut self.pending);
                chunks.extend(self.line(&line)?);
            }
        }
        Ok(())
    }

    /// It has said `[DONE]`.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Neither `[DONE]` nor a clean close makes an answer whole: each choice must have finished.
    pub fn is_whole(&self) -> bool {
        self.finished.len() >= self.choices
    }

    fn line(&mut self, line: &[u8]) -> Result<Option<Value>, String> {
        let Some(data) = line.strip_prefix(b"data:").or(line.strip_prefix(b"error:")).map(<[u8]>::trim_ascii) else {
            return Ok(None);
        };
        self.is_closed = data == b"[DONE]";
        if self.is_closed || data.is_empty() {
            return Ok(None);
        }
        let chunk: Value = serde_json::from_slice(data).map_err(|_| "sent a chunk that is not JSON")?;
        if !chunk["error"].is_null() || !(chunk["choices"].is_array() || chunk["usage"].is_object()) {
            return Err(format!("failed: {}", super::complaint(&chunk)));
        }
        let choices = chunk["choices"].as_array().into_iter().flatten();
        let finished =
            choices.filter(|choice| choice["finish_reason"].as_str().is_some_and(|reason| !reason.is_empty()));
        self.finished.extend(finished.map(|choice| choice["index"].as_u64().unwrap_or(0)));
        Ok(Some(chunk))
    }
}
