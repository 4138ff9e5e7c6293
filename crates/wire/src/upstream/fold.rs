//! Between a stream's chunks and a whole reply, so that a cached answer serves either kind of request.

use serde_json::{Map, Value, json};

/// A whole reply is left as it is.
pub fn fold(mut chunks: impl Iterator<Item = Value>) -> Value {
    let mut whole = chunks.next().unwrap_or(json!({}));
    for chunk in chunks {
        merge(&mut whole, &chunk, false);
    }
    for choice in whole.get_mut("choices").into_iter().flat_map(objects) {
        let Some(mut message) = choice.shift_remove("delta").filter(Value::is_object) else { continue };
        for call in message.get_mut("tool_calls").into_iter().flat_map(objects) {
            _ = call.shift_remove("index");
        }
        (message["role"], message["content"]) = ("assistant".into(), message["content"].take());
        choice.insert("message".into(), message);
    }
    whole
        .get_mut("choices")
        .and_then(Value::as_array_mut)
        .into_iter()
        .for_each(|choices| choices.sort_by_key(|choice| choice["index"].as_u64()));
    whole
}

/// Makes a whole reply one chunk, and leaves a chunk as it is.
pub fn unfold(part: &mut Value) {
    for choice in objects(&mut part["choices"]) {
        let Some(mut delta) = choice.shift_remove("message") else { continue };
        let calls = delta.get_mut("tool_calls").into_iter().flat_map(objects);
        for (index, call) in calls.enumerate() {
            _ = call.insert("index".into(), index.into());
        }
        choice.insert("delta".into(), delta);
    }
}

/// Where a value `grows`, a later one continues it. Elsewhere it replaces it.
fn merge(sum: &mut Value, later: &Value, grows: bool) {
    match (sum, later) {
        (_, Value::Null) => {}
        (Value::String(text), Value::String(more)) if grows => text.push_str(more),
        (Value::Object(fields), Value::Object(more)) => {
            for (key, value) in more {
                let grows = match key.as_str() {
                    "delta" | "text" | "logprobs" => true,
                    "role" | "id" | "type" => false,
                    _ => grows,
                };
                merge(fields.entry(key).or_insert(Value::Null), value, grows);
            }
        }
        (Value::Array(items), Value::Array(more)) if grows || more.iter().all(|item| item["index"].is_u64()) => {
            for item in more {
                match items.iter_mut().find(|known| item["index"].is_u64() && known["index"] == item["index"]) {
                    Some(known) => merge(known, item, grows),
                    None => items.push(item.clone()),
                }
            }
        }
        (sum, _) => *sum = later.clone(),
    }
}

fn objects(list: &mut Value) -> impl Iterator<Item = &mut Map<String, Value>> {
    list.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut)
}
