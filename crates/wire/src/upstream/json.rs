//! Reading and writing JSON whose shape is another server's choice.

use serde_json::{Map, Value, json};

/// `to_string` would go through a formatter, a piece at a time.
pub fn text(json: &Value) -> String {
    serde_json::to_string(json).expect("a value's keys are strings")
}

/// `object` is text that has been parsed before.
pub fn parse(object: &str) -> Value {
    serde_json::from_str(object).unwrap_or(json!({}))
}

/// Empty unless it is a list.
pub fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The objects in a list, if there is one.
pub fn objects(list: Option<&mut Value>) -> impl Iterator<Item = &mut Map<String, Value>> {
    list.and_then(Value::as_array_mut).into_iter().flatten().filter_map(Value::as_object_mut)
}

pub fn remove(object: &mut Value, key: &str) -> Option<Value> {
    object.as_object_mut()?.shift_remove(key)
}

/// Servers spell "nothing" in all of these ways.
pub fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}
