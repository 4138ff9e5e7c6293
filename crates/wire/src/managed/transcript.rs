//! What a client has had of one choice. After a failover the engine gives the answer again from its start, and this
//! leaves out what would be repeated.

use std::collections::HashMap;

use serde_json::{Map, Value};

const DELTA_TEXTS: [&str; 4] = ["content", "reasoning", "reasoning_content", "refusal"];

/// The answer is not the one that the client has had the start of.
#[derive(Debug, PartialEq)]
pub struct Diverged;

#[derive(Default)]
pub struct Transcript {
    /// By the index of its tool call, if it is in one, and its key.
    texts: HashMap<(Option<u64>, &'static str), Text>,
    has_role: bool,
}

#[derive(Default)]
struct Text {
    sent: String,
    /// How much of that the present attempt has said.
    said: usize,
}

impl Transcript {
    pub fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }

    /// Comes before each attempt.
    pub fn start_again(&mut self) {
        for text in self.texts.values_mut() {
            text.said = 0;
        }
    }

    /// Cuts from a chunk's `choice` all that has been sent before, and returns whether it still says anything.
    pub fn keep_new(&mut self, choice: &mut Value) -> Result<bool, Diverged> {
        let Some(fields) = choice.as_object_mut() else { return Ok(false) };
        let mut has_text = self.cut(None, "text", fields)?;
        let mut has_role = false;
        if let Some(delta) = fields.get_mut("delta").and_then(Value::as_object_mut) {
            has_role = delta.get("role").is_some_and(Value::is_string) && !std::mem::replace(&mut self.has_role, true);
            if !has_role {
                delta.shift_remove("role");
            }
            for key in DELTA_TEXTS {
                has_text |= self.cut(None, key, delta)?;
            }
            has_text |= self.cut_calls(delta)?;
        }

        // Whatever is new must follow all that was sent. A call that now reads as content, for one, does not.
        let is_last = !choice["finish_reason"].is_null();
        if (has_text || is_last) && self.texts.values().any(|text| text.said < text.sent.len()) {
            return Err(Diverged);
        }
        Ok(has_text || has_role || is_last || !choice["logprobs"].is_null())
    }

    fn cut_calls(&mut self, delta: &mut Map<String, Value>) -> Result<bool, Diverged> {
        let Some(Value::Array(calls)) = delta.shift_remove("tool_calls") else { return Ok(false) };
        let mut kept = Vec::new();
        for mut call in calls {
            let index = Some(call["index"].as_u64().unwrap_or(0));
            let Some(fields) = call.as_object_mut() else { continue };
            // The engine makes a new id each time, and the first holds.
            let has_id = fields.get("id").is_some_and(Value::is_string) && !self.texts.contains_key(&(index, "id"));
            if has_id {
                self.texts.insert((index, "id"), Text::default());
            } else {
                fields.retain(|key, _| key != "id" && key != "type");
            }
            let mut is_new = has_id;
            if let Some(function) = fields.get_mut("function").and_then(Value::as_object_mut) {
                if self.cut(index, "name", function)? {
                    is_new = true;
                } else {
                    function.shift_remove("name");
                }
                is_new |= self.cut(index, "arguments", function)?;
            }
            kept.extend(is_new.then_some(call));
        }
        let has_calls = !kept.is_empty();
        delta.extend(has_calls.then(|| ("tool_calls".to_owned(), kept.into())));
        Ok(has_calls)
    }

    /// Returns whether any of the text under `key` is new.
    fn cut(&mut self, call: Option<u64>, key: &'static str, fields: &mut Map<String, Value>) -> Result<bool, Diverged> {
        let Some(Value::String(piece)) = fields.get_mut(key).filter(|piece| *piece != "") else { return Ok(false) };
        let text = self.texts.entry((call, key)).or_default();
        let owed = &text.sent[text.said..];
        let repeated = owed.len().min(piece.len());
        if owed.as_bytes()[..repeated] != piece.as_bytes()[..repeated] {
            return Err(Diverged);
        }
        text.said += piece.len();
        piece.drain(..repeated);
        text.sent.push_str(piece);
        Ok(!piece.is_empty())
    }
}
