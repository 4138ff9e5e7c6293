//! The many ways of asking for an answer in some form.

use aloft_types::{ApiError, Format, Pattern};
use serde_json::Value;

use crate::field::Field;
use crate::settings::NO_SETTING;

pub const KEYS: [&str; 9] = [
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "json_schema",
    "regex",
    "grammar",
    "ebnf",
];
/// Those within vLLM's `structured_outputs`.
const NESTED_KEYS: [&str; 5] = ["json", "json_object", "regex", "choice", "grammar"];

/// Those of [`KEYS`] that ask for something.
pub fn keys_in(body: &Value) -> impl Iterator<Item = &'static str> {
    KEYS.into_iter().filter(|&key| !Field::root(&body[key]).is_blank())
}

/// `format` is what the request's own API asks for. An extension may only repeat it, or give a schema to its object.
pub fn read(body: Field<'_>, mut format: Format) -> Result<Format, ApiError> {
    if has_bare_schema(body.value) {
        format = schema(body.get("response_format").get("schema"))?;
    }
    for choices in [body.get("guided_choice"), body.get("structured_outputs").get("choice")] {
        if choices.value.as_array().is_some_and(Vec::is_empty) {
            return Err(choices.invalid("must hold at least one choice"));
        }
    }
    for key in keys_in(body.value) {
        format = add(format, key, body.get(key))?;
    }
    Ok(format)
}

/// Whether `response_format` has a schema beside `json_object`, as llama-server takes it.
pub fn has_bare_schema(body: &Value) -> bool {
    let format = &body["response_format"];
    format["type"] == "json_object" && !format["schema"].is_null()
}

fn add(known: Format, key: &str, field: Field<'_>) -> Result<Format, ApiError> {
    let format = match key.trim_start_matches("guided_") {
        "structured_outputs" => return add_nested(known, field),
        "json" | "json_schema" => schema(field)?,
        "json_object" => Format::Object,
        "regex" => Format::Pattern(Pattern::Regex(field.string()?)),
        "choice" => Format::Pattern(Pattern::Choice(field.list(|choice| choice.string())?)),
        _ => Format::Pattern(Pattern::Grammar(field.string()?)),
    };
    match (&known, &format) {
        (Format::Text, _) | (Format::Object, Format::Schema { .. }) => Ok(format),
        _ if known == format => Ok(format),
        _ => Err(field.invalid("is a second form for the answer, and a request may give only one")),
    }
}

fn add_nested(mut format: Format, outputs: Field<'_>) -> Result<Format, ApiError> {
    let mut given = outputs.object()?.keys().filter(|key| !outputs.get(key).is_blank());
    let has_form = given.clone().any(|key| NESTED_KEYS.contains(&key.as_str()));
    for key in ["structural_tag", "whitespace_pattern", "disable_any_whitespace"] {
        outputs.refuse(key, NO_SETTING)?;
    }
    if let Some(other) = given.next().filter(|_| !has_form) {
        return Err(outputs.get(other).invalid(format!("is none of {}", NESTED_KEYS.join(", "))));
    }
    for key in NESTED_KEYS.into_iter().filter(|key| !outputs.get(key).is_blank()) {
        format = add(format, key, outputs.get(key))?;
    }
    Ok(format)
}

/// An object, or the JSON text of one. An empty one is taken for any object.
fn schema(field: Field<'_>) -> Result<Format, ApiError> {
    let schema = match field.value {
        Value::String(text) => serde_json::from_str(text).unwrap_or_default(),
        other => other.clone(),
    };
    match schema.as_object() {
        None => Err(field.expected("a JSON schema, as an object or as its text")),
        Some(keywords) if keywords.is_empty() => Ok(Format::Object),
        Some(_) => Ok(Format::Schema { schema, strict: false }),
    }
}
