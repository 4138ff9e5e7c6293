//! From a client's JSON schema to a rule in a grammar.

use serde_json::{Map, Value, json};

use crate::constraint::check;

const MAX_BYTES: usize = 128 << 10;
/// llguidance holds numbers as `f64`.
const MAX_EXACT: i64 = (1 << 53) - 1;

type Part = Map<String, Value>;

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
    let (mut schema, mut is_composite, mut has_one_of) = (schema.clone(), false, false);
    each_part(&mut schema, &mut |part| {
        (is_composite, has_one_of) =
            (is_composite || is_made_of_several(part), has_one_of || part.contains_key("oneOf"));
        drop_idle_keywords(part);
        narrow_bounds(part);
        let Some((keyword, problem)) = obstacle(part) else { return Ok(()) };
        match fidelity {
            Fidelity::Exact => Err(format!("its `{keyword}` {problem}")),
            Fidelity::Lenient => {
                while let Some((keyword, _)) = obstacle(part) {
                    part.shift_remove(keyword);
                }
                Ok(())
            }
        }
    })?;
    let whitespace = match layout {
        Layout::Indented => r"[\x20\x0A\x09]{1,24}",
        Layout::OneLine => r"\x20",
    };
    // This replaces any that the client sent, which could turn enforcement off.
    schema["x-guidance"] = json!({ "whitespace_pattern": whitespace, "lenient": fidelity == Fidelity::Lenient });
    // Closing branches that overlap would let through what two of them match.
    if !(is_composite || has_one_of && check(&format!("start: %json {schema}")).is_err()) {
        each_part(&mut schema, &mut |part| {
            close(part);
            Ok(())
        })?;
    }
    Ok(format!("%json {schema}"))
}

pub fn any_object() -> Value {
    json!({ "type": "object" })
}

/// Visits a schema and each one within it.
fn each_part(schema: &mut Value, visit: &mut impl FnMut(&mut Part) -> Result<(), String>) -> Result<(), String> {
    let Some(part) = schema.as_object_mut() else { return Ok(()) };
    visit(part)?;
    part.iter_mut().try_for_each(|(key, value)| match (key.as_str(), value) {
        ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
            named.values_mut().try_for_each(|inner| each_part(inner, visit))
        }
        ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(listed)) => {
            listed.iter_mut().try_for_each(|inner| each_part(inner, visit))
        }
        ("items" | "additionalProperties", inner) => each_part(inner, visit),
        _ => Ok(()),
    })
}

fn has_any(part: &Part, keys: &[&str]) -> bool {
    keys.iter().any(|key| part.contains_key(*key))
}

/// Then none of them has the whole list of an object's properties.
fn is_made_of_several(part: &Part) -> bool {
    part.get("allOf").is_some_and(|parts| parts.get(1).is_some())
        || (has_any(part, &["allOf", "anyOf", "oneOf", "$ref"])
            && has_any(part, &["properties", "required", "minProperties"]))
}

/// Keeps an object that lists its properties to those, unless it says otherwise. A model that may invent keys often never stops.
fn close(part: &mut Part) {
    let mut required = part.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    let listed = part.get("properties").and_then(Value::as_object).filter(|listed| !listed.is_empty());
    if listed.is_some_and(|listed| required.all(|name| listed.contains_key(name)))
        && !has_any(part, &["additionalProperties", "patternProperties", "minProperties"])
    {
        part.insert("additionalProperties".into(), false.into());
    }
}

/// Generators of schemas write these, and they rule nothing out.
fn drop_idle_keywords(part: &mut Part) {
    part.retain(|key, value| match key.as_str() {
        "uniqueItems" => *value != false,
        "propertyNames" => ![json!({ "type": "string" }), json!({}), json!(true)].contains(value),
        _ => true,
    });
}

/// Every number within the narrower bounds is within the client's.
fn narrow_bounds(part: &mut Part) {
    for (key, sign) in [("maximum", 1), ("exclusiveMaximum", 1), ("minimum", -1), ("exclusiveMinimum", -1)] {
        let far = part
            .get_mut(key)
            .filter(|bound| bound.as_f64().is_some_and(|bound| bound * sign as f64 > MAX_EXACT as f64));
        if let Some(bound) = far {
            *bound = (MAX_EXACT * sign).into();
        }
    }
}

/// A keyword whose value llguidance would get wrong, or refuse without saying where.
fn obstacle(part: &Part) -> Option<(&'static str, String)> {
    let is_inexact = |key: &&str| part.get(*key).is_some_and(has_inexact_number);
    let numeric =
        ["enum", "const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"].into_iter().find(is_inexact);
    numeric.map(|key| (key, format!("has a number beyond ±{MAX_EXACT}; use a string"))).or_else(|| {
        let alone = json!({ "type": "string", "pattern": part.get("pattern")? });
        check(&format!("start: %json {alone}"))
            .err()
            .map(|problem| ("pattern", format!("cannot be followed: {problem}")))
    })
}

fn has_inexact_number(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_inexact_number),
        Value::Object(fields) => fields.values().any(has_inexact_number),
        _ => value.as_f64().is_some_and(|number| number.abs() > MAX_EXACT as f64),
    }
}
