//! Cost tags from a request's `metadata`.

use std::collections::BTreeMap;

use aloft_types::{ApiError, Tags};
use serde_json::Value;

use crate::field::Field;

/// LiteLLM's clients also put lists and objects here. All but two of those are for its loggers, and are ignored.
pub fn read(metadata: Field<'_>) -> Result<Tags, ApiError> {
    let mut tags = Tags::default();
    let mut insert = |key: &str, value: &str| tags.insert(key, value).map_err(|complaint| metadata.invalid(complaint));
    for (key, value) in metadata.object()? {
        match (key.as_str(), value) {
            (_, Value::String(text)) => insert(key, text)?,
            (_, Value::Number(_) | Value::Bool(_)) => insert(key, &value.to_string())?,
            ("tags", Value::Array(_)) => {
                let labels = metadata.get(key).list(|label| label.string())?;
                for (key, values) in by_key(&labels) {
                    insert(key, &values.join(","))?;
                }
            }
            ("guardrails", _) => metadata.refuse(key, "aloft has no guardrails")?,
            _ => {}
        }
    }
    Ok(tags)
}

/// LiteLLM's labels are `key:value` by convention, or a bare word.
fn by_key(labels: &[String]) -> BTreeMap<&str, Vec<&str>> {
    let mut values = BTreeMap::<_, Vec<_>>::new();
    for label in labels.iter().filter(|label| !label.is_empty()) {
        let (key, value) = label.split_once(':').filter(|(key, _)| !key.is_empty()).unwrap_or((label, "true"));
        values.entry(key).or_default().push(value.trim());
    }
    values
}
