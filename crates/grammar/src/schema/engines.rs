//! What a managed engine enforces of a schema when it renders a request itself. `None` is llguidance, under aloft's grammar.

use aloft_types::EngineKind;
use serde_json::{Value, json};

use super::formats;
use super::omission::Omission;
use super::parts::{Part, References, may_be};
use super::plain_pattern::MAX_REPETITIONS;

pub fn knows_format(engine: Option<EngineKind>, name: &str) -> bool {
    match engine {
        Some(EngineKind::LlamaServer) => ["date-time", "date", "time", "uuid"].contains(&name),
        _ => formats::STANDARD.contains(&name),
    }
}

/// vLLM turns to llguidance for what XGrammar lacks. The others have nothing to turn to.
pub fn is_limited(engine: Option<EngineKind>) -> bool {
    matches!(engine, Some(EngineKind::Sglang | EngineKind::LlamaServer))
}

/// Leaves out what the engine would ignore, misread or fail on. A strict schema is not refused for an engine's limits.
pub fn limit(engine: Option<EngineKind>, part: &mut Part, omissions: &mut Vec<Omission>) {
    if !is_limited(engine) {
        return;
    }
    let is_llama = engine == Some(EngineKind::LlamaServer);
    let count = |key: &str| part.get(key).and_then(Value::as_object).map_or(0, Part::len);
    let mut lacking = vec!["multipleOf"];
    if is_llama || count("patternProperties") + count("properties") > 1 {
        lacking.push("patternProperties");
    }
    if part.get("type").is_some_and(|kind| kind == "string") {
        lacking.push("allOf");
    } else if !is_llama && part.get("allOf").is_some_and(|all| all.get(1).is_some()) {
        omissions.push(Omission::tolerated("allOf"));
    }
    if is_llama {
        lacking.extend(["minProperties", "maxProperties"]);
        if may_be(part, "number") {
            lacking.extend(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]);
        }
        let is_large = |key: &&str| part.get(*key).and_then(Value::as_u64) > Some(MAX_REPETITIONS.into());
        lacking.extend(["minLength", "maxLength", "minItems", "maxItems"].into_iter().filter(is_large));
    }
    for keyword in lacking {
        if part.shift_remove(keyword).is_some() {
            omissions.push(Omission::tolerated(keyword));
            if keyword == "patternProperties" {
                part.insert("additionalProperties".into(), true.into());
            }
        }
    }
    if is_llama {
        spell_out(part);
    }
}

/// llama-server copies in whatever an `allOf` refers to, and crashes if that leads back to the `allOf`.
pub fn avoid_cycle_through_all_of(part: &mut Part, omissions: &mut Vec<Omission>) {
    let Some(branches) = part.get("allOf").filter(|branches| !References::of(branches).is_empty()) else { return };
    let only_reference = branches[0].get("$ref").filter(|_| branches.get(1).is_none()).cloned();
    part.shift_remove("allOf");
    match only_reference {
        Some(reference) if !part.contains_key("$ref") => _ = part.insert("$ref".into(), reference),
        _ => omissions.push(Omission::tolerated("allOf")),
    }
}

/// llama-server fails on some short forms.
fn spell_out(part: &mut Part) {
    if let Some(Value::Object(properties)) = part.get_mut("properties") {
        properties.retain(|_, schema| *schema != false);
        properties.values_mut().filter(|schema| **schema == true).for_each(|schema| *schema = json!({}));
    }
    if part.get("items").is_some_and(Value::is_boolean) {
        part.shift_remove("items");
    }
}
