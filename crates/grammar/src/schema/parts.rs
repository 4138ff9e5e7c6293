//! A schema's parts, which are itself and each schema within it, and the references between them.

use std::collections::BTreeSet;

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

/// A longer pointer would be slow to look for, and is taken to be referred to.
const MAX_SOUGHT_BYTES: usize = 1 << 10;

pub type Part = Map<String, Value>;

/// The JSON pointers that a schema's `$ref`s lead to.
pub struct References(BTreeSet<String>);

/// Visits each part after those within it, with its JSON pointer.
pub fn each_part(schema: &mut Value, mut visit: impl FnMut(&mut Value, &str)) {
    walk(schema, &mut String::new(), &mut visit);
}

fn walk(schema: &mut Value, pointer: &mut String, visit: &mut impl FnMut(&mut Value, &str)) {
    let length = pointer.len();
    for (path, inner) in schema.as_object_mut().into_iter().flat_map(children) {
        pointer.push_str(&path);
        walk(inner, pointer, visit);
        pointer.truncate(length);
    }
    visit(schema, pointer);
}

/// The schemas directly within a part, each with the pointer that leads to it from there.
pub fn children(part: &mut Part) -> Vec<(String, &mut Value)> {
    let mut found = Vec::new();
    for (key, value) in part {
        match (key.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                found.extend(named.iter_mut().map(|(name, inner)| (format!("/{key}/{}", escaped(name)), inner)));
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(listed)) => {
                found.extend(listed.iter_mut().enumerate().map(|(index, inner)| (format!("/{key}/{index}"), inner)));
            }
            ("items" | "additionalItems" | "additionalProperties", inner) => found.push((format!("/{key}"), inner)),
            _ => {}
        }
    }
    found
}

pub fn escaped(name: &str) -> String {
    name.replace('~', "~0").replace('/', "~1")
}

pub fn has_any(part: &Part, keys: &[&str]) -> bool {
    keys.iter().any(|key| part.contains_key(*key))
}

/// Whether no other keyword constrains a part.
pub fn has_only(part: &Value, keywords: &[&str]) -> bool {
    let is_inert = |key: &str| ["$defs", "definitions", "$id", "$anchor"].contains(&key);
    part.as_object().into_iter().flat_map(Map::keys).all(|key| keywords.contains(&key.as_str()) || is_inert(key))
}

pub fn may_be(part: &Part, kind: &str) -> bool {
    match part.get("type") {
        Some(Value::Array(kinds)) => kinds.contains(&kind.into()),
        Some(own) => own == kind,
        None => true,
    }
}

pub fn required_keys(part: &Value) -> impl Iterator<Item = &str> {
    part["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Makes a part also demand what `other` does.
pub fn add_to_all_of(part: &mut Part, other: Value) {
    if let Value::Array(all) = part.entry("allOf").or_insert(Value::Array(Vec::new())) {
        all.push(other);
    }
}

/// The part that a `$ref` leads to, or the schema itself if it has none.
pub fn resolve<'a>(root: &'a Value, schema: &'a Value) -> Option<&'a Value> {
    match schema.get("$ref") {
        Some(reference) => root.pointer(&target(reference)?),
        None => Some(schema),
    }
}

/// The values of an `enum` or a `const`.
pub fn literals(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or_else(|| Some(schema.get("enum")?.as_array()?))
}

fn target(reference: &Value) -> Option<String> {
    Some(percent_decode_str(reference.as_str()?.strip_prefix('#')?).decode_utf8_lossy().into_owned())
}

impl References {
    pub fn of(schema: &Value) -> Self {
        let (mut targets, mut pending) = (BTreeSet::new(), vec![schema]);
        while let Some(value) = pending.pop() {
            targets.extend(value.get("$ref").and_then(target));
            pending.extend(value.as_array().into_iter().flatten());
            pending.extend(value.as_object().into_iter().flat_map(Map::values));
        }
        Self(targets)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether one leads to a part, or to one around it. No other part can be on a cycle.
    pub fn lead_to(&self, part: &str) -> bool {
        let mut ends = part.match_indices('/').map(|(at, _)| at).chain([part.len()]);
        part.len() > MAX_SOUGHT_BYTES || ends.any(|end| self.0.contains(&part[..end]))
    }

    /// Whether one leads to a part's keyword or into it, which must then stay where it is.
    pub fn lead_into(&self, part: &str, keyword: &str) -> bool {
        if part.len() > MAX_SOUGHT_BYTES {
            return true;
        }
        let start = format!("{part}/{keyword}");
        self.0.range(start.clone()..).next().is_some_and(|next| next.starts_with(&start))
    }
}
