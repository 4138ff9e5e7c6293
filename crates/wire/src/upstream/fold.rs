//! Between a stream's chunks and a whole reply, so that a cached answer serves either kind of request.

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::calls::{Calls, write_arguments_as_text};
use super::json::{is_empty, objects};
use super::raw::RawObject;

/// A whole reply is left as it is, but for arguments that are not text.
pub fn fold(chunks: impl Iterator<Item = Value>) -> Value {
    let (mut whole, mut calls) = (Value::Null, Calls::default());
    for mut chunk in chunks {
        calls.normalize(&mut chunk);
        for (position, choice) in objects(chunk.get_mut("choices")).enumerate() {
            choice.entry("index").or_insert(position.into());
        }
        merge(&mut whole, chunk, false);
    }
    for choice in objects(whole.get_mut("choices")) {
        if let Some(delta) = choice.shift_remove("delta").filter(Value::is_object) {
            choice.entry("message").or_insert_with(|| message_of(delta));
        }
        for call in objects(choice.get_mut("message").and_then(|message| message.get_mut("tool_calls"))) {
            if let Some(function) = call.get_mut("function").and_then(Value::as_object_mut) {
                write_arguments_as_text(function);
            }
        }
    }
    if let Some(choices) = whole.get_mut("choices").and_then(Value::as_array_mut) {
        choices.sort_by_key(|choice| choice["index"].as_u64());
    }
    whole
}

/// Whether [`fold`] is sure to leave this reply as it is, as it does most.
pub fn is_folded(reply: &RawObject<'_>) -> bool {
    #[derive(Deserialize)]
    struct Choice {
        index: usize,
        #[serde(default)]
        message: Message,
        #[serde(default, deserialize_with = "is_present")]
        delta: bool,
    }
    #[derive(Default, Deserialize)]
    struct Message {
        tool_calls: Option<Vec<IgnoredAny>>,
    }
    let is_plain = |(position, Choice { index, message, delta })| {
        index == position && !delta && message.tool_calls.is_none_or(|calls| calls.is_empty())
    };
    reply.get::<Vec<Choice>>("choices").is_some_and(|choices| choices.into_iter().enumerate().all(is_plain))
}

fn is_present<'a, D: Deserializer<'a>>(field: D) -> Result<bool, D::Error> {
    IgnoredAny::deserialize(field).map(|_| true)
}

/// Makes a whole reply one chunk, and leaves a chunk as it is.
pub fn unfold(part: &mut Value) {
    for choice in objects(part.get_mut("choices")) {
        if choice.get("delta").is_some_and(Value::is_object) {
            continue;
        }
        let Some(mut delta) = choice.shift_remove("message") else { continue };
        for (index, call) in objects(delta.get_mut("tool_calls")).enumerate() {
            call.insert("index".into(), index.into());
        }
        choice.insert("delta".into(), delta);
    }
}

/// Adds a later delta to the sum of those before it.
pub fn add_delta(sum: &mut Value, later: Value) {
    merge(sum, later, true);
}

fn message_of(mut deltas: Value) -> Value {
    for call in objects(deltas.get_mut("tool_calls")) {
        call.shift_remove("index");
    }
    deltas["role"] = "assistant".into();
    // A stream opens with an empty text, which a whole reply of calls alone does not have.
    let has_only_calls = deltas["content"] == "" && !is_empty(&deltas["tool_calls"]);
    deltas["content"] = if has_only_calls { Value::Null } else { deltas["content"].take() };
    deltas
}

/// Where a value `grows`, a later one continues it. Elsewhere it replaces it.
fn merge(sum: &mut Value, later: Value, grows: bool) {
    match (sum, later) {
        (sum @ Value::Null, later) => *sum = later,
        (_, later) if is_empty(&later) => {}
        (Value::String(text), Value::String(more)) if grows => text.push_str(&more),
        (Value::Object(fields), Value::Object(more)) => {
            for (key, value) in more {
                let grows = match key.as_str() {
                    "delta" | "text" | "logprobs" | "token_ids" => true,
                    "role" | "id" | "type" | "format" | "channel" | "extra_content" | "function_call" => false,
                    "arguments" => true,
                    _ => grows,
                };
                let has_parts = grows && key == "content";
                let field = fields.entry(key).or_insert(Value::Null);
                if has_parts && (is_parts(field) || is_parts(&value)) {
                    add_parts(field, value);
                } else {
                    merge(field, value, grows);
                }
            }
        }
        (Value::Array(items), Value::Array(more)) if grows || more.iter().all(|item| item["index"].is_u64()) => {
            for item in more {
                // Logprobs and token ids have no index, and are too many to search for each one.
                let index = item["index"].as_u64();
                match index.and_then(|_| items.iter_mut().find(|known| is_same_item(known, &item))) {
                    Some(known) => merge(known, item, grows),
                    None => items.push(item),
                }
            }
        }
        (sum, later) => *sum = later,
    }
}

fn is_same_item(known: &Value, later: &Value) -> bool {
    let is_same_type = known["type"].is_null() || later["type"].is_null() || known["type"] == later["type"];
    known["index"] == later["index"] && is_same_type
}

fn is_parts(content: &Value) -> bool {
    content[0]["type"].is_string()
}

/// Mistral streams its reasoning as lists of parts, and then its text as strings.
fn add_parts(sum: &mut Value, later: Value) {
    let parts_of = |content| match content {
        Value::Array(parts) => parts,
        Value::String(text) if !text.is_empty() => vec![json!({ "type": "text", "text": text })],
        _ => Vec::new(),
    };
    let mut parts = parts_of(sum.take());
    for mut part in parts_of(later) {
        let is_continued = |last: &&mut Value| {
            last["type"] == part["type"] && matches!(last["type"].as_str(), Some("text" | "thinking"))
        };
        match parts.last_mut().filter(is_continued) {
            Some(last) if is_parts(&part["thinking"]) => add_parts(&mut last["thinking"], part["thinking"].take()),
            Some(last) => merge(last, part, true),
            None => parts.push(part),
        }
    }
    *sum = parts.into();
}
