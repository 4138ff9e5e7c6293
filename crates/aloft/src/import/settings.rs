//! One mapping of a LiteLLM config. What is read is taken out of it, so that the rest can be listed.

use serde_json::{Map, Value};

pub struct Settings {
    /// Where it is in the file.
    place: String,
    values: Map<String, Value>,
}

impl Settings {
    pub fn new(place: &str, value: Value) -> Self {
        let values = if let Value::Object(values) = value { values } else { Map::new() };
        Self { place: place.into(), values }
    }

    /// A value that `read` cannot use stays, and so is listed.
    pub fn take<T>(&mut self, key: &str, read: impl FnOnce(&Value) -> Option<T>) -> Option<T> {
        let value = read(self.values.get(key)?)?;
        self.values.remove(key);
        Some(value)
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        self.take(key, |value| {
            value.as_str().map(|text| text.trim().to_owned()).or(value.as_number().map(ToString::to_string))
        })
    }

    /// YAML 1.1 reads `1e-6` as text, so people write such numbers both ways.
    pub fn number(&mut self, key: &str) -> Option<f64> {
        self.take(key, |value| {
            value
                .as_f64()
                .or_else(|| value.as_str()?.trim().parse().ok())
                .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        })
    }

    /// It leaves the number to be listed.
    pub fn peek(&self, key: &str) -> Option<f64> {
        self.values.get(key)?.as_f64()
    }

    pub fn list(&mut self, key: &str) -> Vec<Value> {
        self.take(key, |value| value.as_array().cloned()).unwrap_or_default()
    }

    pub fn mapping(&mut self, key: &str) -> Map<String, Value> {
        self.take(key, |value| value.as_object().cloned()).unwrap_or_default()
    }

    /// Adds those of `values` that it lacks.
    pub fn fill_from(&mut self, values: &Map<String, Value>) {
        for (key, value) in values {
            self.values.entry(key).or_insert_with(|| value.clone());
        }
    }

    pub fn section(&mut self, key: &str) -> Self {
        Self { place: format!("{}{key}.", self.place), values: self.mapping(key) }
    }

    /// The names of what was not read, and never their values.
    pub fn rest(self) -> impl Iterator<Item = String> {
        self.values.into_iter().filter(|(_, value)| !value.is_null()).map(move |(key, _)| {
            let hint = match &*key {
                "master_key" => ": `require_keys` is set in its place, so make keys with `aloft keys create`",
                "database_url" => {
                    ": aloft has a ledger of its own. Keys, teams and budgets in LiteLLM's database are not imported"
                }
                "rpm" | "tpm" | "max_budget" | "budget_duration" => {
                    ": aloft sets limits and budgets on [workloads] and on keys"
                }
                "routing_strategy" => ": aloft sends each request to the server with the fewest in flight",
                "alerting" => ": set `webhook_url_env` under [notifications]",
                "callbacks" | "success_callback" | "failure_callback" => ": aloft has /metrics, and [tracing] for OTLP",
                "cache" | "cache_params" => ": aloft's response cache is on by default",
                "include" => ": import each of those files too",
                _ => "",
            };
            format!("{}{key}{hint}", self.place)
        })
    }
}
