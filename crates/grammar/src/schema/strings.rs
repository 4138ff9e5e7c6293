//! A string's pattern, format and length, as far as they can be enforced together.

use aloft_types::EngineKind;
use serde_json::{Value, json};

use super::compile::Trials;
use super::omission::Omission;
use super::parts::{Part, add_to_all_of, has_any, may_be};
use super::{engines, formats, pattern, plain_pattern};

const LENGTHS: [&str; 2] = ["minLength", "maxLength"];
/// A pattern has one for each of its leading lookaheads.
const MAX_DEMANDS: usize = 16;

/// One thing that is asked of a string.
#[derive(Clone)]
struct Demand {
    /// The client's keyword.
    origin: &'static str,
    keyword: &'static str,
    value: Value,
}

pub fn adapt(part: &mut Part, engine: Option<EngineKind>, trials: &Trials, omissions: &mut Vec<Omission>) {
    if part.shift_remove("contentMediaType").is_some() {
        omissions.push(Omission::tolerated("contentMediaType"));
    }
    if !has_any(part, &["pattern", "format", "contentEncoding"]) {
        return;
    }
    let [pattern, format, encoding] = ["pattern", "format", "contentEncoding"].map(|key| part.shift_remove(key));
    if !may_be(part, "string") {
        return;
    }
    let mut demands = pattern.as_ref().map(|pattern| of_pattern(pattern, omissions)).unwrap_or_default();
    let encoding = encoding.filter(|name| name == "base64" || name == "base64url");
    if let Some((origin, name)) = format.map(|name| ("format", name)).or(encoding.map(|name| ("contentEncoding", name)))
    {
        let name = formats::narrowed(name.as_str().unwrap_or_default());
        // zod writes its own formats beside the patterns that define them.
        if pattern.is_none() || formats::STANDARD.contains(&name) {
            demands.extend(of_format(origin, name, engine, omissions));
        }
    }
    let length = |keyword| part.shift_remove(keyword).map(|value| Demand { origin: keyword, keyword, value });
    demands.extend(LENGTHS.into_iter().filter_map(length));
    if engine.is_some() {
        demands = within_engine(demands, engine, omissions);
    }
    write(compilable(demands, trials, omissions), part);
}

fn of_pattern(pattern: &Value, omissions: &mut Vec<Omission>) -> Vec<Demand> {
    let Some(translation) = pattern.as_str().and_then(pattern::translate) else {
        let problem = if pattern.is_string() { "has a backreference" } else { "must be a string" };
        omissions.push(Omission::refused("pattern", problem));
        return Vec::new();
    };
    if translation.lost_lookaround || translation.patterns.len() > MAX_DEMANDS {
        omissions.push(Omission::refused("pattern", "has a lookahead or a lookbehind"));
    } else if translation.lost_boundary {
        omissions.push(Omission::tolerated("pattern"));
    }
    let demand = |pattern: String| Demand { origin: "pattern", keyword: "pattern", value: pattern.into() };
    translation.patterns.into_iter().take(MAX_DEMANDS).map(demand).collect()
}

fn of_format(
    origin: &'static str,
    name: &str,
    engine: Option<EngineKind>,
    omissions: &mut Vec<Omission>,
) -> Option<Demand> {
    if formats::FREE.contains(&name) {
        return None;
    } else if engines::knows_format(engine, name) {
        return Some(Demand { origin, keyword: "format", value: name.into() });
    }
    let pattern = formats::pattern(name);
    if pattern.is_none() && formats::STANDARD.contains(&name) {
        omissions.push(Omission::tolerated(origin));
    } else if pattern.is_none() || formats::APPROXIMATE.contains(&name) {
        omissions.push(Omission::refused(origin, format!("is `{name:.64}`, which no pattern describes")));
    }
    pattern.map(|pattern| Demand { origin, keyword: "pattern", value: pattern.into() })
}

/// An engine follows one pattern or format, and most then ignore the length.
fn within_engine(demands: Vec<Demand>, engine: Option<EngineKind>, omissions: &mut Vec<Omission>) -> Vec<Demand> {
    let (is_limited, mut has_shape, mut kept) = (engines::is_limited(engine), false, Vec::new());
    for demand in demands {
        let is_length = LENGTHS.contains(&demand.keyword);
        let value = match demand.value.as_str() {
            _ if has_shape && (is_limited || !is_length) => None,
            Some(pattern) if is_limited && demand.keyword == "pattern" => {
                plain_pattern::write(pattern).map(Value::from)
            }
            _ => Some(demand.value),
        };
        has_shape |= value.is_some() && !is_length;
        match value {
            Some(value) => kept.push(Demand { value, ..demand }),
            None => omissions.push(Omission::tolerated(demand.origin)),
        }
    }
    kept
}

/// If they do not compile together, each is kept that compiles with those before it.
fn compilable(demands: Vec<Demand>, trials: &Trials, omissions: &mut Vec<Omission>) -> Vec<Demand> {
    let check = |demands: &[Demand]| {
        let mut part = Part::from_iter([("type".into(), "string".into())]);
        write(demands.to_vec(), &mut part);
        trials.check(&part.into())
    };
    if matches!(&demands[..], [] | [Demand { keyword: "format", .. }]) || check(&demands).is_ok() {
        return demands;
    }
    let mut kept = Vec::new();
    for demand in demands {
        let origin = demand.origin;
        kept.push(demand);
        if let Err(complaint) = check(&kept) {
            kept.pop();
            // zod's `time` has a pattern that forbids the time zone which its format demands.
            let is_format = origin == "format";
            omissions.push(if is_format {
                Omission::tolerated(origin)
            } else {
                Omission::uncompiled(origin, &complaint)
            });
        }
    }
    kept
}

fn write(demands: Vec<Demand>, part: &mut Part) {
    for Demand { keyword, value, .. } in demands {
        if part.contains_key(keyword) {
            add_to_all_of(part, json!({ keyword: value }));
        } else {
            part.insert(keyword.into(), value);
        }
    }
}
