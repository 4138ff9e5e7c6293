//! `propertyNames`, as properties or as a pattern for them.

use serde_json::{Value, json};

use super::parts::{Part, has_any, literals};
use super::{formats, pattern};

/// Whether `names` rules no key out.
pub fn is_idle(names: &Value) -> bool {
    let is_annotation = |key: &String| ["type", "title", "description"].contains(&key.as_str());
    *names == true || names.as_object().is_some_and(|names| names.keys().all(is_annotation))
}

/// Lists each key as a property, if `names` lists them. `room` is how many bytes of schema may still be copied.
pub fn enumerate(part: &mut Part, names: &Value, room: &mut usize) -> bool {
    let Some(keys) = literals(names) else { return false };
    let value = other_values(part);
    let Some(left) = room.checked_sub(keys.len() * value.to_string().len()) else { return false };
    *room = left;
    let listed = part.shift_remove("properties").unwrap_or_default();
    // The members of an enum of integers are keys in decimal.
    let keys = keys.iter().map(|key| key.as_str().map_or_else(|| key.to_string(), str::to_owned));
    let properties = keys.map(|key| (key.clone(), listed.get(&key).unwrap_or(&value).clone()));
    part.insert("properties".into(), properties.collect());
    part.insert("additionalProperties".into(), false.into());
    true
}

/// Has the keys match a pattern, if one says all that `names` does.
pub fn constrain(part: &mut Part, names: &Value) -> bool {
    let Some(pattern) = names.as_object().and_then(as_pattern).filter(|_| !part.contains_key("properties")) else {
        return false;
    };
    part.insert("patternProperties".into(), json!({ pattern: other_values(part) }));
    part.insert("additionalProperties".into(), false.into());
    true
}

fn other_values(part: &Part) -> Value {
    part.get("additionalProperties").filter(|schema| **schema != true).cloned().unwrap_or(json!({}))
}

fn as_pattern(names: &Part) -> Option<String> {
    let has_length = has_any(names, &["minLength", "maxLength"]);
    let text = |key: &str| names.get(key).and_then(Value::as_str);
    let count = |key: &str| names.get(key).and_then(Value::as_u64);
    if has_any(names, &["allOf", "anyOf", "oneOf", "not", "$ref"]) {
        return None;
    }
    match (text("pattern"), text("format")) {
        (None, None) if has_length => {
            let most = count("maxLength").map(|most| most.to_string()).unwrap_or_default();
            Some(format!(r"^[\s\S]{{{},{most}}}$", count("minLength").unwrap_or(0)))
        }
        _ if has_length => None,
        (Some(own), _) => pattern::translate(own).filter(pattern::Translation::is_one_exact_pattern)?.patterns.pop(),
        (None, format) => formats::pattern(format.filter(|name| !formats::APPROXIMATE.contains(name))?),
    }
}
