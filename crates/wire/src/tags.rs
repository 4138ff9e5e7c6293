//! Cost tags from a request's `metadata`, and from LiteLLM's labels.

use std::collections::BTreeMap;

use aloft_types::{ApiError, Tags};
use serde_json::Value;

use crate::field::Field;

/// LiteLLM's clients also put lists and objects here. All but two of those are for its loggers, and are ignored.
pub fn read(metadata: Field<'_>) -> Result<Tags, ApiError> {
    let mut tags = Tags::default();
    for (key, value) in metadata.object()? {
        let inserted = match (key.as_str(), value) {
            (_, Value::String(text)) => tags.insert(key, text),
            (_, Value::Number(_) | Value::Bool(_)) => tags.insert(key, &value.to_string()),
            ("tags", Value::Array(_)) => add_labels(&mut tags, &metadata.get(key).list(|label| label.string())?),
            ("guardrails", _) => Ok(metadata.refuse(key, "aloft has no guardrails")?),
            _ => Ok(()),
        };
        inserted.map_err(|complaint| metadata.invalid(complaint))?;
    }
    Ok(tags)
}

/// LiteLLM also takes labels in two places outside `metadata`. Other programs have other uses for those names.
pub fn add_other_labels(body: Field<'_>, tags: &mut Tags) -> Result<(), ApiError> {
    let litellm = body.get("litellm_metadata");
    for field in [body.get("tags"), litellm.get("tags")].into_iter().filter(|field| field.value.is_array()) {
        let labels = field.list(|label| label.string()).unwrap_or_default();
        add_labels(tags, &labels).map_err(|complaint| field.invalid(complaint))?;
    }
    Ok(())
}

/// An error completes a sentence about where the labels came from.
pub fn add_labels(tags: &mut Tags, labels: &[String]) -> Result<(), String> {
    by_key(labels).into_iter().try_for_each(|(key, values)| tags.insert(key, &values.join(",")))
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
