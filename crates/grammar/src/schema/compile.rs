//! What llguidance is given of a schema, and whether it can compile that.

use std::cell::Cell;

use serde_json::Value;

use super::parts::{References, each_part};
use crate::constraint::check;

/// OpenAI takes 5,000 properties, whose names have 120,000 characters in all.
const MAX_BYTES: usize = 1 << 20;
/// Parts and required names, each of which may deepen llguidance's recursion.
const MAX_PARTS: usize = 25_000;
/// For one schema.
const MAX_TRIALS: usize = 6_000;

/// Those that constrain a part by itself, with the most basic first.
pub const OWN_KEYWORDS: [&str; 23] = [
    "type",
    "properties",
    "items",
    "prefixItems",
    "additionalItems",
    "required",
    "enum",
    "const",
    "pattern",
    "format",
    "minLength",
    "maxLength",
    "minimum",
    "exclusiveMinimum",
    "maximum",
    "exclusiveMaximum",
    "multipleOf",
    "minItems",
    "maxItems",
    "patternProperties",
    "additionalProperties",
    "minProperties",
    "maxProperties",
];
const LINKING_KEYWORDS: [&str; 8] = ["allOf", "anyOf", "oneOf", "$ref", "$defs", "definitions", "$id", "$anchor"];

/// Compiles small pieces of one schema, to find those at fault.
pub struct Trials {
    left: Cell<usize>,
}

impl Trials {
    pub fn new() -> Self {
        Self { left: Cell::new(MAX_TRIALS) }
    }

    /// Once there have been too many, every piece passes, and compiling the whole schema decides.
    pub fn check(&self, piece: &Value) -> Result<(), String> {
        let Some(left) = self.left.get().checked_sub(1) else { return Ok(()) };
        self.left.set(left);
        compile(piece)
    }
}

pub fn compile(schema: &Value) -> Result<(), String> {
    check(&format!("start: %json {schema}"))
}

/// A schema with only the keywords that llguidance enforces. It takes any other for one that narrows a `$ref` beside it,
/// and a client's `x-guidance` could turn enforcement off.
pub fn essentials(schema: &Value) -> Value {
    let (references, mut schema) = (References::of(schema), schema.clone());
    each_part(&mut schema, |part, pointer| {
        let is_kept = |key: &str| {
            OWN_KEYWORDS.contains(&key) || LINKING_KEYWORDS.contains(&key) || references.lead_into(pointer, key)
        };
        part.as_object_mut().into_iter().for_each(|part| part.retain(|key, _| is_kept(key)));
    });
    schema
}

pub fn check_size(schema: &Value) -> Result<(), String> {
    let schema = essentials(schema);
    if schema.to_string().len() > MAX_BYTES {
        return Err(format!("it is larger than {} MiB, not counting its descriptions", MAX_BYTES >> 20));
    }
    // Every object counts, since a `$ref` may lead to any.
    let (mut parts, mut pending) = (0, vec![&schema]);
    while let Some(value) = pending.pop() {
        match value {
            Value::Object(fields) => {
                parts += 1 + fields.get("required").and_then(Value::as_array).map_or(0, Vec::len);
                parts += fields.values().filter(|inner| **inner == true).count();
                pending.extend(fields.values());
            }
            Value::Array(items) => pending.extend(items),
            _ => {}
        }
    }
    if parts > MAX_PARTS {
        return Err(format!("it has more than {MAX_PARTS} objects and required names"));
    }
    Ok(())
}
