//! Sorting a config's keys into those that its family reads, those that stop the load, and the rest.

use serde_json::{Map, Value};

use crate::error::needs_engine;

/// Those that every family reads.
const COMMON: &str = r#"{
    "architectures": null, "id2label": null, "vocab_size": null, "hidden_size": null, "intermediate_size": null,
    "num_hidden_layers": null, "num_attention_heads": null, "num_key_value_heads": null, "head_dim": null
}"#;
const REQUIRED: [&str; 5] =
    ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"];
/// To these, null means "none" and not "the default".
const NULLABLE: [&str; 5] =
    ["sliding_window", "num_key_value_heads", "head_dim", "attn_logit_softcapping", "final_logit_softcapping"];
/// Parts of the names of keys that are about training, tokens, other media or other programs.
#[rustfmt::skip]
const HARMLESS: [&str; 33] = [
    "_token_id", "_token_index", "drop", "init", "output_", "_version", "dtype", "use_cache", "model_type", "_config",
    "pretraining_tp", "auto_map", "label2id", "gradient_checkpointing", "router_aux", "router_jitter", "unsloth", "mamba_",
    "max_window_layers", "_name", "flash", "sparse_pred", "decoder_bias", "summary_", "fused_", "problem_type",
    "normalization_function", "reference_compile", "cache_implementation", "sentence_transformers", "sbert_", "return_dict",
    "mtp_",
];

/// How a family reads its config.
pub struct Keys {
    /// JSON objects with each key that it reads, and what transformers gives that key if it is absent. Later ones win.
    pub defaults: &'static [&'static str],
    /// A JSON object of keys that transformers acts on, each with the one value that aloft runs.
    pub fixed: &'static str,
    /// A key's name in a file, and in [`Config`](super::config::Config).
    pub aliases: &'static [(&'static str, &'static str)],
}

pub struct Sorted {
    pub read: Map<String, Value>,
    /// transformers ignores them too, as far as aloft knows.
    pub ignored: Vec<String>,
}

impl Keys {
    pub fn sort(&self, given: &Map<String, Value>) -> Result<Sorted, String> {
        let parse = |json: &str| serde_json::from_str::<Map<_, _>>(json).expect("a family's keys are JSON");
        let mut read: Map<String, Value> =
            [&COMMON].into_iter().chain(self.defaults).flat_map(|json| parse(json)).collect();
        let (fixed, mut ignored) = (parse(self.fixed), Vec::new());
        for (key, value) in given {
            if let Some(own) = read.get_mut(key) {
                if !value.is_null() || NULLABLE.contains(&key.as_str()) {
                    *own = value.clone();
                }
            } else if fixed.get(key).is_some_and(|only| !value.is_null() && !is_same(value, only)) {
                return Err(needs_engine(&format!("its `{key}` is {:.64}", value.to_string())));
            } else if !fixed.contains_key(key) && self.may_matter(key, value) {
                ignored.push(key.clone());
            }
        }
        for &(alias, key) in self.aliases {
            read.extend(given.get(alias).filter(|value| !value.is_null()).map(|value| (key.into(), value.clone())));
        }
        read.retain(|_, value| !value.is_null());
        match REQUIRED.into_iter().find(|&key| !read.contains_key(key)) {
            Some(key) => Err(format!("missing field `{key}`")),
            None => Ok(Sorted { read, ignored }),
        }
    }

    fn may_matter(&self, key: &str, value: &Value) -> bool {
        let is_known = key.starts_with('_') || self.aliases.iter().any(|(alias, _)| *alias == key);
        !(is_known || value.is_null() || *value == false || HARMLESS.iter().any(|part| key.contains(part)))
    }
}

fn is_same(one: &Value, other: &Value) -> bool {
    one == other || one.as_f64().is_some_and(|number| Some(number) == other.as_f64())
}
