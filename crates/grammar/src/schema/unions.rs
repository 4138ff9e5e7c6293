//! `oneOf`, which a grammar can follow only as `anyOf`.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::parts::{Part, add_to_all_of, literals, required_keys, resolve};

/// How many of the first branch's required properties are tried as the tag.
const MAX_TAGS_TRIED: usize = 64;

/// Whether every branch requires one same property, and no value of it fits two. llguidance sees this too, but not through
/// the `$ref`s that pydantic writes.
pub fn is_tagged(root: &Value, branches: &[Value]) -> bool {
    let branches: Option<Vec<&Value>> = branches.iter().map(|branch| resolve(root, branch)).collect();
    let Some(branches) = branches.filter(|branches| !branches.is_empty()) else { return false };
    let is_tag = |name: &str| {
        let mut seen = HashSet::new();
        branches.iter().all(|branch| {
            let is_required = branch["type"] == "object" && required_keys(branch).any(|own| own == name);
            let tags = resolve(root, &branch["properties"][name]).and_then(literals).filter(|_| is_required);
            tags.is_some_and(|tags| tags.iter().all(|tag| seen.insert(tag)))
        })
    };
    required_keys(branches[0]).take(MAX_TAGS_TRIED).any(is_tag)
}

pub fn as_any_of(part: &mut Part) {
    let Some(branches) = part.shift_remove("oneOf") else { return };
    if part.contains_key("anyOf") {
        add_to_all_of(part, json!({ "anyOf": branches }));
    } else {
        part.insert("anyOf".into(), branches);
    }
}
