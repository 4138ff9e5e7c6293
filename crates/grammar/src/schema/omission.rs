//! A keyword that is not enforced, or not in full.

/// Those that OpenAI takes in a strict schema, given a sound value.
const OPENAI_KEYWORDS: [&str; 14] = [
    "enum",
    "const",
    "pattern",
    "format",
    "minLength",
    "maxLength",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minItems",
    "maxItems",
    "patternProperties",
];
/// llguidance's complaints about a value that is wrong, and not merely hard.
const FAULTS: [&str; 5] = ["Unsatisfiable", "Expected", "must be", "regex parse error", "look-around"];

pub struct Omission {
    /// Empty for the whole part.
    pub keyword: &'static str,
    /// It completes a sentence that starts with the keyword.
    pub problem: String,
    /// Whether even a strict schema may have it.
    pub is_tolerated: bool,
}

impl Omission {
    pub fn refused(keyword: &'static str, problem: impl Into<String>) -> Self {
        Self { keyword, problem: problem.into(), is_tolerated: false }
    }

    pub fn tolerated(keyword: &'static str) -> Self {
        Self { keyword, problem: String::new(), is_tolerated: true }
    }

    /// For a keyword that llguidance has complained of.
    pub fn uncompiled(keyword: &'static str, complaint: &str) -> Self {
        let is_tolerated = OPENAI_KEYWORDS.contains(&keyword) && !FAULTS.iter().any(|fault| complaint.contains(fault));
        Self { keyword, problem: format!("cannot be followed: {complaint}"), is_tolerated }
    }
}
