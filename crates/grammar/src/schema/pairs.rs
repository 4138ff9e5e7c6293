//! From a tool's schema to rules for arguments that are written as keys and values, and not as a JSON object.

use std::collections::{HashMap, HashSet};

use aloft_types::form::{Marks, Pairs, Values};
use aloft_types::{JsonTypes, Tool};
use serde_json::{Value, json};

use super::parts::{escaped, has_only, literals, may_be, required_keys, resolve};
use super::rule::json_rule;
use super::spellings::{MAX_BOUND, Spellings};
use crate::definitions::{Definitions, sequence};
use crate::gbnf::{EMPTY, lark_literal};
use crate::unenforced::Subject;

/// Those of an object that its keys and values, taken one at a time, can follow.
const OBJECT_KEYWORDS: [&str; 4] = ["type", "properties", "required", "additionalProperties"];
/// Those that demand more of the arguments together.
const JOINT_KEYWORDS: [&str; 9] =
    ["allOf", "anyOf", "oneOf", "$ref", "enum", "const", "patternProperties", "minProperties", "maxProperties"];
/// A deeper value is written as JSON.
const MAX_DEPTH: usize = 32;
/// A value that refers to another part takes a copy of its whole schema, until the grammar has this size.
const MAX_GRAMMAR_BYTES: usize = 16 << 20;
/// A key that the schema does not list.
const OTHER_KEY: &str = r"/[A-Za-z0-9_.\-]{1,64}/";

const PYTHON_LITERALS: [(&str, &str); 3] =
    [("boolean", r#""True" | "False""#), ("null", r#""None""#), ("string", r#"/'([^'\\\n]|\\[\\'"nrt])*'/"#)];

/// What the rules do not enforce, as JSON pointers.
#[derive(Default)]
pub struct Gaps {
    /// Values that need not follow all of their schema. OpenAI's strict mode takes those schemas.
    pub values: Vec<String>,
    /// Keywords and keys that the notation cannot follow at all.
    pub keywords: Vec<String>,
}

/// The rule for a tool's arguments. `schema` is what is to be enforced of the tool's own.
pub fn rule(tool: &Tool, schema: &Value, pairs: &Pairs, definitions: &mut Definitions) -> (String, Gaps) {
    let mut writer =
        Writer { tool, root: schema, pairs, definitions, recursive: HashMap::new(), gaps: Gaps::default() };
    let object = resolve(schema, schema).unwrap_or(schema);
    let joint = JOINT_KEYWORDS.into_iter().filter(|&keyword| object.get(keyword).is_some());
    writer.gaps.keywords.extend(joint.map(|keyword| format!("/{keyword}")));
    (writer.object(object, None), writer.gaps)
}

struct Writer<'a> {
    tool: &'a Tool,
    root: &'a Value,
    pairs: &'a Pairs,
    definitions: &'a mut Definitions,
    /// The rule for each `$ref`, and under no text that for any value.
    recursive: HashMap<String, String>,
    gaps: Gaps,
}

/// A key that a schema lists, or `None` for the others.
type Key<'a> = Option<&'a str>;

/// An object within an argument.
#[derive(Clone, Copy)]
struct Nesting<'a> {
    pointer: &'a str,
    depth: usize,
}

impl Writer<'_> {
    /// An object's pairs, with no brackets. `nesting` is `None` for the arguments themselves.
    fn object(&mut self, part: &Value, nesting: Option<Nesting<'_>>) -> String {
        let others = part.get("additionalProperties").unwrap_or(&Value::Bool(true));
        let required: HashSet<&str> = required_keys(part).collect();
        let mut fields = fields(part, others);
        if self.pairs.is_sorted {
            fields.sort_by_cached_key(|(key, _)| key.to_lowercase());
        }

        // From the last key back: the pairs from here on, as the first and as following another.
        let between = sequence(self.pairs.between);
        let (mut first, mut later) = (EMPTY.to_owned(), EMPTY.to_owned());
        if *others != false {
            let unlisted = fields.iter().map(|(key, _)| format!(" & ~{}", lark_literal(key)));
            let key = self.definitions.terminal(OTHER_KEY.to_owned() + &unlisted.collect::<String>());
            let pair = self.pair(&key, None, others, nesting);
            later = format!("({between} {pair})*");
            first = format!("({pair} {later})?");
        }
        for (key, schema) in fields.into_iter().rev().filter(|(_, schema)| **schema != false) {
            if !self.pairs.can_write_key(key) {
                self.gaps.keywords.push(pointer_to(Some(key)));
                continue;
            }
            let pair = self.pair(&lark_literal(key), Some(key), schema, nesting);
            let bodies = match required.contains(key) {
                true => [format!("{pair} {later}"), format!("{between} {pair} {later}")],
                false => [format!("{pair} {later} | {first}"), format!("({between} {pair})? {later}")],
            };
            [first, later] = bodies.map(|body| self.definitions.rule(body));
        }
        first
    }

    fn pair(&mut self, key_rule: &str, key: Key<'_>, part: &Value, nesting: Option<Nesting<'_>>) -> String {
        let pointer = pointer_to(key);
        let after_key = sequence(self.pairs.after_key);
        let value = match self.pairs.values {
            Values::Tagged { padding, closer } => self.tagged(key, part, padding, closer),
            Values::Python => format!("{after_key} {}", self.json_or_python(part, &pointer)),
            Values::Quoted(quote) => {
                let nesting = nesting.unwrap_or(Nesting { pointer: &pointer, depth: 0 });
                format!("{after_key} {}", self.quoted(part, quote, nesting))
            }
        };
        self.definitions.rule(format!("{} {key_rule} {value}", sequence(self.pairs.before_key)))
    }

    /// What follows the key. The parser tells a string from JSON by the same types.
    fn tagged(&mut self, key: Key<'_>, part: &Value, padding: &str, closer: &str) -> String {
        let Pairs { after_key, after_string_key, .. } = *self.pairs;
        let types = JsonTypes::of_property(&self.tool.parameters, key.unwrap_or_default());
        let opened = |marks: Marks| format!("{} {}", sequence(marks), lark_literal(padding));
        let (pointer, end) = (pointer_to(key), lark_literal(&format!("{padding}{closer}")));
        let mut forms = Vec::new();
        if types.has_string() {
            let Spellings { mut strings, others, is_exact, .. } = Spellings::of(self.root, part);
            strings.extend(others.into_iter().filter(|_| after_string_key.is_none()));
            self.gaps.values.extend((!is_exact).then(|| pointer.clone()));
            if !strings.is_empty() {
                let text = self.text(&strings, closer, &end);
                forms.push(format!("{} {text}", opened(after_string_key.unwrap_or(after_key))));
            }
        }
        if forms.is_empty() || (after_string_key.is_some() && types != JsonTypes::STRING) {
            forms.push(format!("{} {} {end}", opened(after_key), self.json_or_python(part, &pointer)));
        }
        format!("({})", forms.join(" | "))
    }

    /// One terminal for any of `spellings` and its `end`, since the lexer cannot give back the start of a closer.
    fn text(&mut self, spellings: &[String], closer: &str, end: &str) -> String {
        let unclosed = self.definitions.without(closer);
        self.definitions.terminal(format!("((({})) & {unclosed}) {end}", spellings.join(") | (")))
    }

    /// A value in [`Values::Quoted`]. What that cannot follow exactly is written as JSON, which the parser also reads.
    fn quoted(&mut self, part: &Value, quote: &str, Nesting { pointer, depth }: Nesting<'_>) -> String {
        let inner = Nesting { pointer, depth: depth + 1 };
        let reference = if has_only(part, &["$ref"]) { part["$ref"].as_str().or(Some("")) } else { None };
        let body = match (reference, part["anyOf"].as_array()) {
            _ if depth > MAX_DEPTH || *part == false => return self.json(part, pointer),
            (Some(reference), _) => {
                if let Some(name) = self.recursive.get(reference) {
                    return name.clone();
                }
                let Some(target) = resolve(self.root, part) else { return self.json(part, pointer) };
                let name = self.definitions.reserve();
                self.recursive.insert(reference.into(), name.clone());
                let body = match reference {
                    "" => self.of_each_type(&json!({}), quote, inner),
                    _ => self.quoted(target, quote, inner),
                };
                self.definitions.define(&name, &body);
                return name;
            }
            (_, Some(branches)) if has_only(part, &["anyOf"]) => {
                branches.iter().map(|branch| self.quoted(branch, quote, inner)).collect::<Vec<_>>().join(" | ")
            }
            _ if literals(part).is_some() => self.spelt(part, quote, pointer),
            _ if ["$ref", "allOf", "anyOf", "oneOf"].iter().any(|key| part.get(key).is_some()) => {
                self.json(part, pointer)
            }
            _ => self.of_each_type(part, quote, inner),
        };
        self.definitions.rule(body)
    }

    fn of_each_type(&mut self, part: &Value, quote: &str, nesting: Nesting<'_>) -> String {
        let kinds = ["string", "array", "object", "number", "integer", "boolean", "null"];
        let kinds = kinds.into_iter().filter(|kind| part.as_object().is_some_and(|part| may_be(part, kind)));
        let mut forms = Vec::new();
        for kind in kinds {
            let mut narrowed = part.clone();
            narrowed["type"] = kind.into();
            let own = match kind {
                "string" => Some(self.spelt(&narrowed, quote, nesting.pointer)),
                "array" => self.array(part, quote, nesting),
                "object" if has_only(part, &OBJECT_KEYWORDS) && self.can_write_keys(part) => {
                    Some(format!(r#""{{" {} "}}""#, self.object(part, Some(nesting))))
                }
                _ => None,
            };
            forms.push(own.unwrap_or_else(|| self.json(&narrowed, nesting.pointer)));
        }
        forms.join(" | ")
    }

    fn can_write_keys(&self, part: &Value) -> bool {
        fields(part, &Value::Null).iter().all(|(key, _)| self.pairs.can_write_key(key))
    }

    fn spelt(&mut self, part: &Value, quote: &str, pointer: &str) -> String {
        let Spellings { strings, mut others, is_exact, .. } = Spellings::of(self.root, part);
        if !is_exact || strings.is_empty() {
            return self.json(part, pointer);
        }
        let mark = lark_literal(quote);
        others.push(format!("{mark} {}", self.text(&strings, quote, &mark)));
        others.join(" | ")
    }

    fn array(&mut self, part: &Value, quote: &str, nesting: Nesting<'_>) -> Option<String> {
        let (least, most) = (part["minItems"].as_u64().unwrap_or(0), part["maxItems"].as_u64());
        let items = part.get("items").unwrap_or(&Value::Bool(true));
        let is_plain =
            has_only(part, &["type", "items", "minItems", "maxItems"]) && !items.is_array() && *items != false;
        if !is_plain || most == Some(0) || most.unwrap_or(least) > MAX_BOUND {
            return None;
        }
        let item = self.quoted(items, quote, nesting);
        let more = match most {
            Some(1) => String::new(),
            _ => {
                let most = most.map(|most| (most - 1).to_string()).unwrap_or_default();
                format!(r#"("," {item}){{{},{most}}}"#, least.saturating_sub(1))
            }
        };
        Some(format!(r#""[" ({item} {more}){} "]""#, if least == 0 { "?" } else { "" }))
    }

    /// Templates write simple values as Python does, so models do too.
    fn json_or_python(&mut self, part: &Value, pointer: &str) -> String {
        let branches = part["anyOf"].as_array().filter(|_| has_only(part, &["anyOf"]));
        let branches = branches.map_or(std::slice::from_ref(part), Vec::as_slice);
        let allows = |kind| {
            let plain = branches.iter().filter(|branch| has_only(branch, &["type"]));
            plain.filter_map(Value::as_object).any(|branch| may_be(branch, kind))
        };
        let literals = PYTHON_LITERALS.into_iter().filter(|(kind, _)| allows(kind));
        let literals: String = literals.map(|(_, literal)| format!(" | {literal}")).collect();
        format!("({}{literals})", self.json(part, pointer))
    }

    fn json(&mut self, part: &Value, pointer: &str) -> String {
        let mut schema = if part.is_object() { part.clone() } else { json!({ "allOf": [part] }) };
        if move_references(&mut schema) {
            if self.definitions.bytes() > MAX_GRAMMAR_BYTES {
                self.gaps.keywords.push(pointer.into());
                schema = json!({});
            } else {
                let mut root = self.root.clone();
                move_references(&mut root);
                root.as_object_mut().and_then(|root| root.shift_remove("$id"));
                schema["$defs"] = json!({ "root": root });
            }
        }
        self.definitions.rule(json_rule(Subject::Tool(&self.tool.name), schema))
    }
}

/// An object's properties, and then the required keys that are not among them.
fn fields<'a>(part: &'a Value, others: &'a Value) -> Vec<(&'a str, &'a Value)> {
    let listed = part["properties"].as_object().into_iter().flatten().map(|(key, schema)| (key.as_str(), schema));
    let unlisted = required_keys(part).filter(|key| part["properties"].get(key).is_none());
    listed.chain(unlisted.map(|key| (key, others))).collect()
}

fn pointer_to(key: Key<'_>) -> String {
    key.map_or("/additionalProperties".into(), |key| format!("/properties/{}", escaped(key)))
}

/// Makes each `$ref` lead into `$defs/root`. Returns whether there is any.
fn move_references(schema: &mut Value) -> bool {
    let (mut has_any, mut pending) = (false, vec![schema]);
    while let Some(value) = pending.pop() {
        if let Some(Value::String(reference)) = value.get_mut("$ref") {
            has_any = true;
            if reference == "#" || reference.starts_with("#/") {
                reference.insert_str(1, "/$defs/root");
            }
        }
        match value {
            Value::Object(fields) => pending.extend(fields.values_mut()),
            Value::Array(items) => pending.extend(items),
            _ => {}
        }
    }
    has_any
}
