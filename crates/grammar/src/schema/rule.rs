//! Settling how much of a schema is enforced, for aloft's grammar or for an engine's.

use aloft_types::{ApiError, EngineKind};
use serde_json::{Value, json};

use super::adapt::{Adapted, adapt};
use super::compile::{check_size, compile, essentials};
use super::omission::Omission;
use super::parts::{Part, each_part, has_any, may_be};
use crate::stack::on_deep_stack;
use crate::unenforced::{Subject, Unenforced};

/// The white space that may stand between two tokens of JSON. With no limit, a small model may write nothing else.
const INDENTED: &str = r"[\x20\x0A\x09]{1,24}";
/// As chat templates write arguments.
const ONE_LINE: &str = r"\x20";

/// Each is tried on a grammar if the one before it gave one that does not compile.
#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// Most schemas compile once they are adapted, so none is compiled by itself.
    Trusting,
    Checking,
    /// Of a schema that is not strict, only the type is kept.
    GivingUp,
}

impl Effort {
    pub const ALL: [Self; 3] = [Self::Trusting, Self::Checking, Self::GivingUp];
}

/// As much of a schema as aloft's grammar is to enforce.
pub fn enforced(
    subject: Subject<'_>,
    schema: &Value,
    strict: bool,
    effort: Effort,
    unenforced: &mut Unenforced,
) -> Result<Value, ApiError> {
    let (mut is_composite, mut has_one_of) = (false, false);
    each_part(&mut schema.clone(), |part, _| is_composite |= part.as_object().is_some_and(is_made_of_several));
    let mut schema = essentials(&settle(None, subject, schema, strict, effort, unenforced)?);
    each_part(&mut schema, |part, _| has_one_of |= part.get("oneOf").is_some());
    // Closing branches that overlap would let through what two of them match.
    if !(is_composite || has_one_of && compile(&schema).is_err()) {
        each_part(&mut schema, |part, _| part.as_object_mut().into_iter().for_each(close));
    }
    Ok(schema)
}

pub fn json_rule(subject: Subject<'_>, mut schema: Value) -> String {
    let whitespace = match subject {
        Subject::Answer => INDENTED,
        Subject::Tool(_) => ONE_LINE,
    };
    schema["x-guidance"] = json!({ "whitespace_pattern": whitespace });
    format!("%json {schema}")
}

/// A schema for a managed engine that writes its own grammar. It keeps its descriptions.
pub fn for_engine(
    engine: Option<EngineKind>,
    subject: Subject<'_>,
    schema: &Value,
    strict: bool,
    unenforced: &mut Unenforced,
) -> Result<Value, ApiError> {
    on_deep_stack(|| settle(engine, subject, schema, strict, Effort::Checking, unenforced))
}

pub fn any_object() -> Value {
    json!({ "type": "object" })
}

fn settle(
    engine: Option<EngineKind>,
    subject: Subject<'_>,
    schema: &Value,
    strict: bool,
    effort: Effort,
    unenforced: &mut Unenforced,
) -> Result<Value, ApiError> {
    let outcome = match effort {
        Effort::GivingUp if !strict => Err(String::new()),
        _ => enforceable(schema, engine, strict, effort),
    };
    match outcome {
        Ok(Adapted { schema, omissions }) => {
            omissions.iter().for_each(|(pointer, _)| unenforced.add(subject, pointer));
            Ok(schema)
        }
        Err(problem) if strict => Err(subject.refusal(&problem)),
        Err(_) => {
            unenforced.add(subject, "");
            Ok(if schema["type"] == "array" { json!({ "type": "array" }) } else { any_object() })
        }
    }
}

fn enforceable(schema: &Value, engine: Option<EngineKind>, strict: bool, effort: Effort) -> Result<Adapted, String> {
    check_size(schema)?;
    let mut problem = String::new();
    for relaxes in [false, true] {
        let adapted = adapt(schema, engine, relaxes);
        if let Some((pointer, omission)) =
            adapted.omissions.iter().find(|(_, omission)| strict && !omission.is_tolerated)
        {
            return Err(describe(pointer, omission));
        }
        check_size(&adapted.schema)?;
        match if effort == Effort::Trusting { Ok(()) } else { compile(&essentials(&adapted.schema)) } {
            Ok(()) => return Ok(adapted),
            Err(complaint) => problem = complaint,
        }
    }
    Err(problem)
}

fn describe(pointer: &str, Omission { keyword, problem, .. }: &Omission) -> String {
    match *keyword {
        "" => format!("#{pointer} {problem}"),
        _ => format!("its `{keyword}`, at #{pointer}, {problem}"),
    }
}

/// Then none of them has the whole list of an object's properties.
fn is_made_of_several(part: &Part) -> bool {
    let joins_several = part.get("allOf").is_some_and(|parts| parts.get(1).is_some());
    (joins_several && may_be(part, "object"))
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
