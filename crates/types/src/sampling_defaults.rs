//! A model's values for the sampling fields that a request leaves out.

use std::collections::BTreeMap;

use serde_json::Value;

/// By the name of the request's field.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SamplingDefaults(BTreeMap<&'static str, Value>);

impl SamplingDefaults {
    pub const KEYS: [&str; 7] =
        ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"];

    /// `key` is one of [`Self::KEYS`], and takes what a request may give it. An error completes a sentence that starts
    /// with the key.
    pub fn set(&mut self, key: &'static str, number: Option<f64>) -> Result<(), String> {
        let (least, most) = match key {
            "temperature" => (0.0, 2.0),
            "top_p" | "min_p" => (0.0, 1.0),
            "top_k" => (-1.0, f64::from(i32::MAX)),
            "repetition_penalty" => (0.01, 10.0),
            _ => (-2.0, 2.0),
        };
        let value = match (number.filter(|number| (least..=most).contains(number)), key) {
            (Some(count), "top_k") if count.fract() == 0.0 => Value::from(count as i64),
            (_, "top_k") => return Err(format!("must be a whole number from {least} to {most}")),
            (Some(number), _) => Value::from(number),
            (None, _) => return Err(format!("must be a number from {least} to {most}")),
        };
        self.0.insert(key, value);
        Ok(())
    }

    /// These, and those of `others` that these lack.
    #[must_use]
    pub fn or(&self, others: &Self) -> Self {
        Self(others.0.clone().into_iter().chain(self.0.clone()).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &Value)> {
        self.0.iter().map(|(&key, value)| (key, value))
    }
}
