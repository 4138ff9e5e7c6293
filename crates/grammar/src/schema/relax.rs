//! For a schema that does not compile: leaving out of one part whatever could be the cause.

use serde_json::{Value, json};

use super::compile::{OWN_KEYWORDS, Trials};
use super::omission::Omission;
use super::parts::{Part, children, resolve};
use super::unions;

pub fn relax(part: &mut Part, root: &Value, trials: &Trials, omissions: &mut Vec<Omission>) {
    // It would change what the pointers below it mean.
    part.shift_remove("$id");
    if let Some(reference) = part.get("$ref").filter(|reference| resolve(root, &json!({ "$ref": reference })).is_none())
    {
        let problem = format!("is {:.200}, which is not within the schema", reference.to_string());
        omissions.push(Omission::refused("$ref", problem));
        part.shift_remove("$ref");
    }
    if part.contains_key("oneOf") {
        omissions.push(Omission::refused("oneOf", "has branches that may overlap; use `anyOf`"));
        unions::as_any_of(part);
    }
    open_intersection(part, omissions);
    keep_what_compiles(part, trials, omissions);
}

/// zod closes both sides of an intersection of objects, so that each forbids the other's properties.
fn open_intersection(part: &mut Part, omissions: &mut Vec<Omission>) {
    let Some(Value::Array(sides)) = part.get_mut("allOf").filter(|sides| sides.get(1).is_some()) else { return };
    for side in sides.iter_mut().filter(|side| side["additionalProperties"] == false).filter_map(Value::as_object_mut) {
        side.shift_remove("additionalProperties");
        omissions.push(Omission::refused("allOf", "joins objects that forbid each other's properties"));
    }
}

fn keep_what_compiles(part: &mut Part, trials: &Trials, omissions: &mut Vec<Omission>) {
    // The parts within it have had their turn.
    let within: Vec<Value> = children(part)
        .into_iter()
        .map(|(_, inner)| {
            let blank = *inner != false;
            std::mem::replace(inner, blank.into())
        })
        .collect();
    let own = |keyword: &'static str| Some((keyword, part.get(keyword)?.clone()));
    let own: Vec<(&'static str, Value)> = OWN_KEYWORDS.into_iter().filter_map(own).collect();
    children(part).into_iter().zip(within).for_each(|((_, place), inner)| *place = inner);

    let is_plain = matches!(&own[..], [] | [("type", _)]) && own.iter().all(|(_, kind)| is_type(kind));
    if is_plain || trials.check(&own.iter().cloned().collect()).is_ok() {
        return;
    }
    let mut kept = json!({});
    for (keyword, value) in own {
        let mut with_it = kept.clone();
        with_it[keyword] = value;
        match trials.check(&with_it) {
            _ if !part.contains_key(keyword) => {}
            Ok(()) => kept = with_it,
            Err(complaint) => {
                omissions.push(Omission::uncompiled(keyword, &complaint));
                part.shift_remove(keyword);
                if keyword == "patternProperties" {
                    // It would now apply to the keys that match, too.
                    part.shift_remove("additionalProperties");
                }
            }
        }
    }
}

fn is_type(name: &Value) -> bool {
    ["null", "boolean", "integer", "number", "string", "array", "object"].iter().any(|known| name == known)
}
