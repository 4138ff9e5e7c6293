//! The keys that a GGUF file has for its architecture, and which of them have been read.

use std::cell::RefCell;
use std::collections::HashSet;

use serde_json::Value;

use crate::error::needs_engine;

/// Keys that llama.cpp acts on in the families that aloft reads, each with the value that changes nothing.
const ACTED_ON: [(&str, f64); 13] = [
    ("attention.causal", 1.0),
    ("attention.clamp_kqv", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("attention.scale", 0.0),
    ("attention.temperature_scale", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("final_logit_softcapping", 0.0),
    ("expert_count", 0.0),
    ("expert_shared_feed_forward_length", 0.0),
    ("pooling_type", 0.0),
    ("rope.scaling.alpha", 0.0),
    ("rope.scaling.attn_factor", 1.0),
    ("rope.scaling.yarn_log_multiplier", 0.0),
];
/// They repeat what the tensors show, or are about images.
#[rustfmt::skip]
const HARMLESS: [&str; 8] = [
    "vocab_size", "attention.value_length", "attention.value_length_swa", "rope.dimension_count_swa",
    "rope.dimension_sections", "rope.scaling.finetuned", "n_deepstack_layers", "attention.sliding_window",
];

pub struct Metadata<'a> {
    /// The architecture, which each of its keys begins with.
    pub name: &'a str,
    all: &'a Value,
    read: RefCell<HashSet<&'static str>>,
}

impl<'a> Metadata<'a> {
    pub fn new(all: &'a Value) -> Result<Self, String> {
        let name = all["general.architecture"].as_str().ok_or("it names no `general.architecture`")?;
        Ok(Self { name, all, read: RefCell::default() })
    }

    pub fn get(&self, key: &'static str) -> &'a Value {
        self.read.borrow_mut().insert(key);
        &self.all[format!("{}.{key}", self.name)]
    }

    /// `None` if it is absent or zero.
    pub fn positive(&self, key: &'static str) -> Option<f64> {
        self.get(key).as_f64().filter(|&number| number > 0.0)
    }

    pub fn count(&self, key: &'static str) -> Result<u64, String> {
        self.count_in(key, 0)
    }

    /// Some keys have a list, with a number for each layer. Without the layer, it is taken for a single number.
    pub fn count_in(&self, key: &'static str, layer: usize) -> Result<u64, String> {
        let value = self.get(key);
        let count = value.get(layer).unwrap_or(value).as_u64().filter(|&count| count > 0);
        count.ok_or_else(|| format!("it has no whole number for `{}.{key}`", self.name))
    }

    /// The keys that have not been read. It is an error if one would have changed the answer.
    pub fn rest(&self) -> Result<Vec<String>, String> {
        let (read, mut ignored) = (self.read.borrow(), Vec::new());
        for (name, value) in self.all.as_object().into_iter().flatten() {
            let own = name.strip_prefix(self.name).and_then(|rest| rest.strip_prefix('.'));
            let Some(key) = own.filter(|key| !read.contains(key) && !HARMLESS.contains(key)) else { continue };
            let number = value.as_f64().or(value.as_bool().map(f64::from));
            match ACTED_ON.iter().find(|(known, _)| *known == key) {
                Some(&(_, idle)) if number != Some(idle) => {
                    return Err(needs_engine(&format!("its `{name}` is {:.64}", value.to_string())));
                }
                None if number != Some(0.0) => ignored.push(name.clone()),
                _ => {}
            }
        }
        Ok(ignored)
    }
}
