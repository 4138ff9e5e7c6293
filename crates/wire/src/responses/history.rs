//! What a response takes from stored ones, and what is stored of it.
//!
//! Each is stored with all the items that led up to it, so it can be followed after those before it are gone.

use std::collections::{BTreeSet, HashMap};

use aloft_types::{ApiError, ErrorKind};
use serde_json::{Value, json};

use super::ID_PREFIX;
use crate::field::{Field, shortened};
use crate::{Endpoint, Envelope, parsed_bytes};

pub struct Stored {
    /// A list of items.
    pub input: Value,
    pub response: Value,
}

impl Stored {
    fn items(&self) -> impl Iterator<Item = &Value> {
        [&self.input, &self.response["output"]].into_iter().filter_map(Value::as_array).flatten()
    }
}

impl Envelope {
    pub fn is_to_be_stored(&self) -> bool {
        self.endpoint == Endpoint::Responses && self.body["store"] != false
    }

    /// The client has asked for storage by name, or is in a conversation that depends on it.
    pub fn relies_on_storing(&self) -> bool {
        self.body["store"] == true || self.body["previous_response_id"].is_string()
    }

    /// So that the reply does not say that it was stored.
    pub fn forgo_storing(&mut self) {
        if self.is_to_be_stored() {
            self.body["store"] = false.into();
        }
    }

    /// The ids of the stored responses that this request draws on.
    pub fn references(&self) -> BTreeSet<String> {
        if self.endpoint != Endpoint::Responses {
            return BTreeSet::new();
        }
        let referred = self.body["input"].as_array().into_iter().flatten().filter_map(referred_id);
        let owners = referred.filter_map(|id| Some(format!("{ID_PREFIX}{}", id.split('_').nth(1)?)));
        owners.chain(self.body["previous_response_id"].as_str().map(str::to_owned)).collect()
    }

    /// Takes from one of its [`Self::references`] whatever it needs, out of `room` bytes for them all.
    /// Returns the memory that those items take.
    pub fn draw_on(&mut self, stored: &Stored, room: &mut usize) -> Result<usize, ApiError> {
        let mut memory = 0;
        let mut copy = |item: &Value| {
            let too_much = || {
                ApiError::invalid(
                    "input",
                    "the stored items that this request draws on are too large; start a new conversation",
                )
            };
            let text = item.to_string();
            *room = room.checked_sub(text.len()).ok_or_else(too_much)?;
            memory += parsed_bytes(text.as_bytes());
            Ok(item.clone())
        };
        if self.body["previous_response_id"] == stored.response["id"] {
            self.earlier = stored.items().map(&mut copy).collect::<Result<_, _>>()?;
        }
        let by_id: HashMap<&str, &Value> =
            stored.items().filter_map(|item| Some((item["id"].as_str()?, item))).collect();
        for item in self.body.get_mut("input").and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(found) = referred_id(item).and_then(|id| by_id.get(id)) {
                *item = copy(found)?;
            }
        }
        Ok(memory)
    }

    /// The list of items to store beside the response. Each has an id that leads back to it.
    pub fn items(&self, request_id: &str) -> Value {
        let own = match &self.body["input"] {
            Value::Array(items) => items.clone(),
            Value::Null => Vec::new(),
            text => vec![json!({ "role": "user", "content": text })],
        };
        let own =
            own.into_iter().enumerate().map(|(index, item)| completed(item, format!("item_{request_id}_{index}")));
        self.earlier.iter().cloned().chain(own).collect()
    }
}

/// For a reference that nothing was found for.
pub fn missing(field: Field<'_>) -> ApiError {
    let id = shortened(field.value.as_str().unwrap_or_default());
    let error = field.invalid(format!("is `{id}`, which this workload has not stored, or which has expired"));
    ApiError { kind: ErrorKind::NotFound, ..error }
}

pub fn referred_id(item: &Value) -> Option<&str> {
    item["id"]
        .as_str()
        .filter(|_| item["type"] == "item_reference" || (item["type"].is_null() && item["role"].is_null()))
}

/// Spells out what a client may leave out.
fn completed(mut item: Value, id: String) -> Value {
    let Some(fields) = item.as_object_mut() else { return item };
    for (key, usual) in [("type", "message".into()), ("id", id), ("status", "completed".into())] {
        if fields.get(key).is_none_or(Value::is_null) {
            fields.insert(key.into(), usual.into());
        }
    }
    if item["type"] == "message" && item["content"].is_string() {
        item["content"] = match item["role"].as_str() {
            Some("assistant") => {
                json!([{ "type": "output_text", "text": item["content"], "annotations": [], "logprobs": [] }])
            }
            _ => json!([{ "type": "input_text", "text": item["content"] }]),
        };
    }
    item
}
