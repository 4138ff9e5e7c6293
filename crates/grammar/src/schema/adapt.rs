//! Rewriting a schema, part by part, in the keywords that can be enforced.

use std::collections::HashSet;

use aloft_types::EngineKind;
use serde_json::{Value, json};

use super::compile::Trials;
use super::omission::Omission;
use super::parts::{Part, References, each_part, resolve};
use super::{engines, keys, relax, strings, unions};

/// llguidance holds numbers as `f64`.
const MAX_EXACT: i64 = (1 << 53) - 1;
/// Listing an object's keys copies the schema of its values for each.
const MAX_COPIED_BYTES: usize = 256 << 10;
const UNSUPPORTED: [&str; 13] = [
    "uniqueItems",
    "contains",
    "minContains",
    "maxContains",
    "not",
    "if",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];
/// They rule nothing out, and some would mislead a compiler.
const IDLE: [&str; 7] =
    ["$schema", "$dynamicAnchor", "$recursiveAnchor", "then", "else", "discriminator", "x-guidance"];
/// Any of a run of optional properties may come next, and llguidance fails where it has about 500 such choices.
const MAX_OPTIONAL_RUN: usize = 480;
const MAX_POINTER_CHARACTERS: usize = 256;

pub struct Adapted {
    pub schema: Value,
    /// Each with the JSON pointer to its keyword.
    pub omissions: Vec<(String, Omission)>,
}

struct Adapter<'a> {
    original: &'a Value,
    references: References,
    engine: Option<EngineKind>,
    relaxes: bool,
    trials: Trials,
    copy_room: usize,
}

/// With `relaxes`, it also leaves out what may keep the whole from compiling, which is slow and may take more than it must.
pub fn adapt(original: &Value, engine: Option<EngineKind>, relaxes: bool) -> Adapted {
    let (references, trials) = (References::of(original), Trials::new());
    let mut adapter = Adapter { original, references, engine, relaxes, trials, copy_room: MAX_COPIED_BYTES };
    let (mut schema, mut omissions) = (original.clone(), Vec::new());
    each_part(&mut schema, |part, pointer| {
        let mut own = adapter.adapt(part, pointer);
        own.sort_by_key(|omission| (omission.keyword, omission.is_tolerated));
        own.dedup_by_key(|omission| omission.keyword);
        for omission in own {
            let slash = if omission.keyword.is_empty() { "" } else { "/" };
            omissions.push((format!("{pointer:.MAX_POINTER_CHARACTERS$}{slash}{}", omission.keyword), omission));
        }
    });
    Adapted { schema, omissions }
}

impl Adapter<'_> {
    fn adapt(&mut self, schema: &mut Value, pointer: &str) -> Vec<Omission> {
        let mut omissions = Vec::new();
        match schema {
            // This is how zod writes `never`.
            Value::Object(part) if !pointer.is_empty() && part.get("not") == Some(&json!({})) => *schema = false.into(),
            Value::Object(part) => self.adapt_part(part, pointer, &mut omissions),
            Value::Bool(_) => {}
            _ => {
                omissions.push(Omission::refused("", "is not a schema"));
                *schema = json!({});
            }
        }
        omissions
    }

    fn adapt_part(&mut self, part: &mut Part, pointer: &str, omissions: &mut Vec<Omission>) {
        drop_idle_keywords(part);
        allow_null(part);
        fit_numbers(part, omissions);
        strings::adapt(part, self.engine, &self.trials, omissions);
        if let Some(names) = part.shift_remove("propertyNames")
            && !self.restrict_keys(part, &names, pointer)
        {
            omissions.push(Omission::refused("propertyNames", "is more than one list, pattern or length"));
        }
        let is_movable = |keyword| !self.references.lead_into(pointer, keyword);
        if let Some(Value::Array(branches)) = part.get("oneOf")
            && is_movable("oneOf")
            && unions::is_tagged(self.original, branches)
        {
            unions::as_any_of(part);
        }
        if let Some(Value::Array(branches)) = part.get_mut("anyOf").filter(|_| is_movable("anyOf")) {
            branches.retain(|branch| *branch != false);
        }
        if self.engine.is_none() && is_movable("properties") {
            shorten_optional_runs(part, omissions);
        }
        let unsupported = UNSUPPORTED.into_iter().filter(|keyword| part.shift_remove(*keyword).is_some());
        omissions.extend(unsupported.map(|keyword| Omission::refused(keyword, "is beyond what a grammar can follow")));
        if self.relaxes {
            relax::relax(part, self.original, &self.trials, omissions);
        }
        if self.engine == Some(EngineKind::LlamaServer) && self.references.lead_to(pointer) {
            engines::avoid_cycle_through_all_of(part, omissions);
        }
        engines::limit(self.engine, part, omissions);
    }

    /// Whether `names` is now enforced.
    fn restrict_keys(&mut self, part: &mut Part, names: &Value, pointer: &str) -> bool {
        let Some(names) = resolve(self.original, names) else { return false };
        if keys::is_idle(names) {
            return true;
        } else if part.contains_key("patternProperties") || self.references.lead_into(pointer, "additionalProperties") {
            return false;
        }
        let takes_patterns = self.engine != Some(EngineKind::LlamaServer);
        keys::enumerate(part, names, &mut self.copy_room) || (takes_patterns && keys::constrain(part, names))
    }
}

fn drop_idle_keywords(part: &mut Part) {
    let cannot_repeat = part.get("maxItems").and_then(Value::as_u64).is_some_and(|most| most < 2);
    part.retain(|key, value| match key.as_str() {
        "uniqueItems" => *value != false && !cannot_repeat,
        "unevaluatedItems" | "unevaluatedProperties" => *value != true,
        key => !IDLE.contains(&key),
    });
}

/// The properties that are left out become additional ones, which may be anything.
fn shorten_optional_runs(part: &mut Part, omissions: &mut Vec<Omission>) {
    let required = part.get("required").and_then(Value::as_array).into_iter().flatten();
    let required: HashSet<String> = required.filter_map(|name| Some(name.as_str()?.into())).collect();
    let Some(Value::Object(properties)) = part.get_mut("properties") else { return };
    let (count, mut run) = (properties.len(), 0);
    properties.retain(|name, _| {
        run = if required.contains(name) { 0 } else { run + 1 };
        run <= MAX_OPTIONAL_RUN
    });
    if properties.len() < count {
        part.insert("additionalProperties".into(), true.into());
        omissions.push(Omission::tolerated("properties"));
    }
}

/// OpenAPI's `nullable`, which OpenAI's helper for zod 3 writes.
fn allow_null(part: &mut Part) {
    if part.shift_remove("nullable") != Some(true.into()) {
        return;
    }
    if let Some(kind) = part.get_mut("type").filter(|kind| kind.is_string() && *kind != "null") {
        *kind = json!([kind.take(), "null"]);
    }
    if let Some(Value::Array(values)) = part.get_mut("enum") {
        values.push(Value::Null);
    }
}

fn fit_numbers(part: &mut Part, omissions: &mut Vec<Omission>) {
    // Every number within the narrower bounds is within the client's.
    for (key, sign) in [("maximum", 1), ("exclusiveMaximum", 1), ("minimum", -1), ("exclusiveMinimum", -1)] {
        let is_far = |bound: &&mut Value| bound.as_f64().is_some_and(|bound| bound * sign as f64 > MAX_EXACT as f64);
        if let Some(bound) = part.get_mut(key).filter(is_far) {
            *bound = (MAX_EXACT * sign).into();
        }
    }
    for keyword in ["enum", "const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"] {
        // Some versions of pydantic write a date as a bound.
        let is_bound = !matches!(keyword, "enum" | "const");
        if part.get(keyword).is_some_and(|value| has_inexact_number(value) || (is_bound && value.is_string())) {
            part.shift_remove(keyword);
            omissions.push(Omission::tolerated(keyword));
        }
    }
}

fn has_inexact_number(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_inexact_number),
        Value::Object(fields) => fields.values().any(has_inexact_number),
        _ => value.as_f64().is_some_and(|number| number.abs() > MAX_EXACT as f64),
    }
}
