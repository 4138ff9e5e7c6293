//! Rewriting a stream's tool calls as OpenAI sends them: each has an `index` of its own, its id and its name come once,
//! and its arguments are text. Every format and the cache read calls through this, so they all see the same ones.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::json::objects;

/// The calls so far, by choice.
#[derive(Default)]
pub struct Calls(HashMap<u64, Vec<Seen>>);

struct Seen {
    /// The upstream's, which may be absent, or the same for every call.
    index: Option<u64>,
    id: Option<String>,
    name: String,
}

impl Calls {
    pub fn normalize(&mut self, chunk: &mut Value) {
        for choice in objects(chunk.get_mut("choices")) {
            let index = choice.get("index").and_then(Value::as_u64).unwrap_or(0);
            for call in objects(choice.get_mut("delta").and_then(|delta| delta.get_mut("tool_calls"))) {
                normalize(self.0.entry(index).or_default(), call);
            }
        }
    }
}

fn normalize(seen: &mut Vec<Seen>, call: &mut Map<String, Value>) {
    let text = |value: Option<&Value>| value?.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    let (index, id) = (call.get("index").and_then(Value::as_u64), text(call.get("id")));
    let name = text(call.get("function").and_then(|function| function.get("name")));

    let is_continued = |known: &Seen| match (&id, &name) {
        _ if known.index != index => false,
        (Some(_), Some(_)) => known.id.is_none() || known.id == id,
        (None, Some(name)) => index.is_some() || known.name == *name,
        (_, None) => true,
    };
    let by_id = seen.iter().rposition(|known| known.index == index && id.is_some() && known.id == id);
    let continued = by_id.or_else(|| seen.iter().rposition(is_continued));
    let position = continued.unwrap_or(seen.len());
    if continued.is_none() {
        seen.push(Seen { index, id: None, name: String::new() });
    } else {
        call.shift_remove("type");
    }
    let known = &mut seen[position];
    call.insert("index".into(), position.into());
    if known.id.is_some() {
        call.shift_remove("id");
    } else {
        known.id = id;
    }

    let Some(function) = call.get_mut("function").and_then(Value::as_object_mut) else { return };
    // Some servers repeat the name in each delta, and some send it in pieces.
    let name = name.unwrap_or_default();
    let more = name.strip_prefix(&known.name).unwrap_or(&name);
    if more.is_empty() {
        function.shift_remove("name");
    } else {
        function.insert("name".into(), more.into());
        known.name += more;
    }
    write_arguments_as_text(function);
}

/// Some servers send them already parsed.
pub fn write_arguments_as_text(function: &mut Map<String, Value>) {
    if let Some(arguments) = function.get_mut("arguments").filter(|value| !(value.is_string() || value.is_null())) {
        *arguments = arguments.to_string().into();
    }
}
