//! The ways to write a value where a string has no quotes and no escapes, so that llguidance's JSON cannot be used.

use llguidance::regex_to_lark;
use regex_syntax::hir::{Hir, HirKind, Look};
use serde_json::Value;

use super::parts::{has_only, literals, may_be, resolve};
use crate::gbnf::lark_literal;

const ANY: &str = "ANY";
/// For one value. Past these, a part may be any text.
const MAX_VISITED_PARTS: usize = 256;
/// A greater bound on a length or a count is left to llguidance's JSON, or is not enforced.
pub const MAX_BOUND: u64 = 1_000_000;

/// Each is the body of a terminal.
pub struct Spellings {
    pub strings: Vec<String>,
    /// Those of the values that are not strings.
    pub others: Vec<String>,
    /// They allow nothing that the schema forbids.
    pub is_exact: bool,
    parts_left: usize,
}

impl Spellings {
    pub fn of(root: &Value, part: &Value) -> Self {
        let mut all = Self { strings: Vec::new(), others: Vec::new(), is_exact: true, parts_left: MAX_VISITED_PARTS };
        all.add(root, part);
        // Text that is no value of another type is read as a string.
        all.is_exact &= !all.others.contains(&ANY.into()) || all.strings.contains(&ANY.into());
        all
    }

    fn add(&mut self, root: &Value, part: &Value) {
        self.parts_left = self.parts_left.saturating_sub(1);
        let branches = part["anyOf"].as_array().or(part["oneOf"].as_array());
        if self.parts_left == 0 {
            self.is_exact = false;
            self.strings.push(ANY.into());
        } else if let Some(target) = part.get("$ref").and_then(|_| resolve(root, part)) {
            self.is_exact &= has_only(part, &["$ref"]);
            self.add(root, target);
        } else if let Some(branches) = branches {
            self.is_exact &= has_only(part, &["anyOf"]) || has_only(part, &["oneOf"]);
            branches.iter().for_each(|branch| self.add(root, branch));
        } else if let Some(values) = literals(part) {
            self.is_exact &= has_only(part, &["type", "enum", "const"]);
            for value in values {
                match value {
                    Value::String(text) => self.strings.push(lark_literal(text)),
                    _ if part["type"] == "string" => {}
                    _ => self.others.push(lark_literal(&value.to_string())),
                }
            }
        } else if *part != false {
            self.add_types(part);
        }
    }

    fn add_types(&mut self, part: &Value) {
        let allows = |kind| part.as_object().is_none_or(|part| may_be(part, kind));
        self.is_exact &= has_only(part, &["type", "minLength", "maxLength", "pattern"]);
        if allows("string") {
            let string = self.string(part);
            self.strings.push(string);
        }
        self.others.extend(allows("null").then(|| r#""null""#.into()));
        self.others.extend(allows("boolean").then(|| r#""true" | "false""#.into()));
        self.others.extend(["integer", "number", "array", "object"].into_iter().any(allows).then(|| ANY.into()));
    }

    fn string(&mut self, part: &Value) -> String {
        let [least, most] = ["minLength", "maxLength"].map(|key| part[key].as_u64());
        let length = least.or(most).map(|_| {
            let (least, is_small) = (least.unwrap_or(0), least.max(most) <= Some(MAX_BOUND));
            is_small.then(|| format!("(?s:.{{{least},{}}})", most.map(|most| most.to_string()).unwrap_or_default()))
        });
        let pattern = part["pattern"].as_str().map(|pattern| {
            let whole = whole_match(&regex_syntax::parse(&regex_to_lark(pattern, "dw")).ok()?);
            whole.properties().look_set().is_empty().then(|| regex_to_lark(&whole.to_string(), ""))
        });
        let demands: Vec<Option<String>> = length.into_iter().chain(pattern).collect();
        self.is_exact &= demands.iter().all(Option::is_some);
        let regexes: Vec<String> = demands.iter().flatten().map(|regex| format!("/{regex}/")).collect();
        if regexes.is_empty() { ANY.into() } else { regexes.join(" & ") }
    }
}

/// A schema's pattern may match anywhere in a string, and a terminal matches all of it.
fn whole_match(pattern: &Hir) -> Hir {
    let items = match pattern.kind() {
        HirKind::Capture(group) => return whole_match(&group.sub),
        HirKind::Alternation(branches) => return Hir::alternation(branches.iter().map(whole_match).collect()),
        HirKind::Concat(items) => items.as_slice(),
        _ => std::slice::from_ref(pattern),
    };
    let any = || regex_syntax::parse("(?s:.*)").ok();
    let (before, items) = items.strip_prefix(&[Hir::look(Look::Start)]).map_or((any(), items), |rest| (None, rest));
    let (after, items) = items.strip_suffix(&[Hir::look(Look::End)]).map_or((any(), items), |rest| (None, rest));
    Hir::concat(before.into_iter().chain(items.iter().cloned()).chain(after).collect())
}
