//! From a client's JSON schema to a rule in a grammar.

use serde_json::{Map, Value, json};

const MAX_BYTES: usize = 128 << 10;

/// The white space that may stand between two tokens of JSON. With no limit, a small model may write nothing else.
#[derive(Clone, Copy)]
pub enum Layout {
    Indented,
    /// As chat templates write arguments.
    OneLine,
}

/// How closely a rule keeps to its schema.
#[derive(Clone, Copy, PartialEq)]
pub enum Fidelity {
    Exact,
    /// Keywords that cannot be enforced are left out.
    Lenient,
}

pub fn rule(schema: &Value, layout: Layout, fidelity: Fidelity) -> Result<String, String> {
    if schema.to_string().len() > MAX_BYTES {
        return Err(format!("it is larger than {} KiB", MAX_BYTES >> 10));
    }
    let mut closed = schema.clone();
    let mut schema = if close_objects(&mut closed) { closed } else { schema.clone() };
    let whitespace = match layout {
        Layout::Indented => r"[\x20\x0A\x09]{1,24}",
        Layout::OneLine => r"\x20",
    };
    // This replaces any that the client sent, which could turn enforcement off.
    schema["x-guidance"] = json!({ "whitespace_pattern": whitespace, "lenient": fidelity == Fidelity::Lenient });
    Ok(format!("%json {schema}"))
}

pub fn any_object() -> Value {
    json!({ "type": "object" })
}

/// Keeps each object that lists its properties to those, unless it says otherwise: a model that may
/// invent keys often never stops. False if an object is made of several schemas, so that none has the whole list.
fn close_objects(schema: &mut Value) -> bool {
    let Some(fields) = schema.as_object_mut() else { return true };
    let has = |keys: &[&str]| keys.iter().any(|key| fields.contains_key(*key));
    let is_composite = fields.get("allOf").is_some_and(|parts| parts.get(1).is_some())
        || (has(&["allOf", "anyOf", "oneOf", "$ref"]) && has(&["properties", "required", "minProperties"]));
    if is_composite {
        return false;
    }
    if lists_its_properties(fields) && !has(&["additionalProperties", "patternProperties", "minProperties"]) {
        fields.insert("additionalProperties".into(), false.into());
    }
    fields.iter_mut().all(|(key, value)| match (key.as_str(), value) {
        ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
            named.values_mut().all(close_objects)
        }
        // Closing the branches of a `oneOf` could let through what two of them match.
        ("allOf" | "anyOf" | "prefixItems", Value::Array(listed)) => listed.iter_mut().all(close_objects),
        ("items" | "additionalProperties", inner) => close_objects(inner),
        ("oneOf", _) => false,
        _ => true,
    })
}

fn lists_its_properties(fields: &Map<String, Value>) -> bool {
    let mut required = fields.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    let listed = fields.get("properties").and_then(Value::as_object).filter(|listed| !listed.is_empty());
    listed.is_some_and(|listed| required.all(|name| listed.contains_key(name)))
}
