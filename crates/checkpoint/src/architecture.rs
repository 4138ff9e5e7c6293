//! A decoder's dimensions and tensor names, from its `config.json`.

use std::path::Path;

use aloft_types::model::Work;
use serde::Deserialize;
use serde_json::Value;

use crate::rope::{Rope, RopeConfig};
use crate::{Error, read_json};

/// The `model_type`s that the forward pass runs.
const MODEL_TYPES: [&str; 1] = ["llama"];
/// Far above any real model's dimensions, and low enough that no size computed from them overflows.
const MAX_DIMENSION: usize = 1 << 20;
const MAX_COUNT: usize = 1 << 10;
const MAX_CONTEXT: usize = 1 << 26;

#[derive(Debug, Clone, PartialEq)]
pub struct Architecture {
    pub vocabulary: usize,
    pub hidden: usize,
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub max_context: usize,
    pub norm_epsilon: f32,
    pub rope: Rope,
    pub embedding: Linear,
    pub layers: Vec<Layer>,
    pub final_norm: String,
    /// `None` when the embedding serves as the output matrix too.
    pub head: Option<Linear>,
}

/// The tensors of one block. Norms are named by their weight tensor.
#[derive(Debug, Clone, PartialEq)]
pub struct Layer {
    pub attention_norm: String,
    pub qkv: Linear,
    pub attention_output: Linear,
    pub mlp_norm: String,
    pub gate_up: Linear,
    pub down: Linear,
}

/// One matrix product, over the rows of one or more stored matrices.
#[derive(Debug, Clone, PartialEq)]
pub struct Linear {
    /// Each matrix's name, less `.weight`, and its row count.
    pub parts: Vec<(String, usize)>,
    pub inputs: usize,
    pub bias: bool,
    /// The first half of the rows gate the second.
    pub gated: bool,
}

impl Linear {
    pub fn rows(&self) -> usize {
        self.parts.iter().map(|(_, rows)| rows).sum()
    }

    pub fn weights(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        self.parts.iter().map(|(name, rows)| (format!("{name}.weight"), vec![*rows, self.inputs]))
    }

    pub fn biases(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        self.parts.iter().filter(|_| self.bias).map(|(name, rows)| (format!("{name}.bias"), vec![*rows]))
    }
}

impl Layer {
    fn linears(&self) -> [&Linear; 4] {
        [&self.qkv, &self.attention_output, &self.gate_up, &self.down]
    }
}

impl Architecture {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::from_config(read_json(path)?).map_err(|problem| Error::file(path, problem))
    }

    pub fn from_config(config: Value) -> Result<Self, String> {
        let model_type = config["model_type"].as_str().ok_or("it names no `model_type`")?;
        if !MODEL_TYPES.contains(&model_type) {
            return Err(format!(
                "the `{model_type}` architecture is not supported; aloft runs {}",
                MODEL_TYPES.join(", ")
            ));
        }
        serde_path_to_error::deserialize::<_, Config>(config).map_err(|error| error.to_string())?.describe()
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        [&self.embedding].into_iter().chain(self.layers.iter().flat_map(Layer::linears)).chain(&self.head)
    }

    /// The name and shape of every tensor that the model needs.
    pub fn tensors(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        let norms = self.layers.iter().flat_map(|layer| [&layer.attention_norm, &layer.mlp_norm]);
        let norms = norms.chain([&self.final_norm]).map(|name| (name.clone(), vec![self.hidden]));
        self.linears().flat_map(|linear| linear.weights().chain(linear.biases())).chain(norms)
    }

    pub fn work(&self) -> Work {
        let per_token: usize = self.layers.iter().flat_map(Layer::linears).map(|m| m.rows() * m.inputs).sum();
        Work {
            per_token: per_token as u64,
            per_attended_position: (2 * self.layers.len() * self.query_heads * self.head_dim) as u64,
            per_logit_row: (self.vocabulary * self.hidden) as u64,
        }
    }
}

/// Absent keys take transformers' defaults.
#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
    quantization_config: Option<Value>,
    rope_theta: Option<f64>,
    rope_scaling: Option<RopeConfig>,
    rope_parameters: Option<RopeConfig>,
}

impl Config {
    fn describe(self) -> Result<Architecture, String> {
        let (vocabulary, hidden, query_heads) = (self.vocab_size, self.hidden_size, self.num_attention_heads);
        let kv_heads = self.num_key_value_heads.unwrap_or(query_heads);
        let head_dim = self.head_dim.unwrap_or(hidden / query_heads.max(1));
        let max_context = self.max_position_embeddings.unwrap_or(2048);
        for (key, value, most) in [
            ("vocab_size", vocabulary, MAX_DIMENSION),
            ("hidden_size", hidden, MAX_DIMENSION),
            ("intermediate_size", self.intermediate_size, MAX_DIMENSION),
            ("num_hidden_layers", self.num_hidden_layers, MAX_COUNT),
            ("num_attention_heads", query_heads, MAX_COUNT),
            ("num_key_value_heads", kv_heads, MAX_COUNT),
            ("head_dim", head_dim, MAX_COUNT),
            ("max_position_embeddings", max_context, MAX_CONTEXT),
        ] {
            if !(1..=most).contains(&value) {
                return Err(format!("`{key}` is {value}; it must be from 1 to {most}"));
            }
        }
        if !query_heads.is_multiple_of(kv_heads) {
            return Err(format!("{query_heads} attention heads cannot share {kv_heads} key-value heads evenly"));
        }
        if !head_dim.is_multiple_of(2) {
            return Err(format!("`head_dim` is {head_dim}; rotary positions need an even number"));
        }
        if let Some(activation) = self.hidden_act.as_deref().filter(|&name| name != "silu") {
            return Err(format!("the `{activation}` activation is not supported; only `silu` is"));
        }
        if self.quantization_config.is_some() {
            return Err("its weights are already quantized; use the original model, which aloft quantizes".into());
        }

        let (queries, keys) = (query_heads * head_dim, kv_heads * head_dim);
        let table =
            |name: &str| Linear { parts: vec![(name.into(), vocabulary)], inputs: hidden, bias: false, gated: false };
        let rope = self.rope_scaling.as_ref().or(self.rope_parameters.as_ref());
        Ok(Architecture {
            vocabulary,
            hidden,
            query_heads,
            kv_heads,
            head_dim,
            max_context,
            norm_epsilon: self.rms_norm_eps.unwrap_or(1e-6),
            rope: Rope::new(rope, self.rope_theta, head_dim, max_context)?,
            embedding: table("model.embed_tokens"),
            layers: (0..self.num_hidden_layers).map(|index| self.layer(index, queries, keys)).collect(),
            final_norm: "model.norm.weight".into(),
            head: (self.tie_word_embeddings != Some(true)).then(|| table("lm_head")),
        })
    }

    fn layer(&self, index: usize, queries: usize, keys: usize) -> Layer {
        let (hidden, wide) = (self.hidden_size, self.intermediate_size);
        let name = |suffix: &str| format!("model.layers.{index}.{suffix}");
        let linear = |parts: &[(&str, usize)], inputs: usize, bias: Option<bool>| Linear {
            parts: parts.iter().map(|&(suffix, rows)| (name(suffix), rows)).collect(),
            inputs,
            bias: bias.unwrap_or(false),
            gated: false,
        };
        let qkv = [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        let gate_up = [("mlp.gate_proj", wide), ("mlp.up_proj", wide)];
        Layer {
            attention_norm: name("input_layernorm.weight"),
            qkv: linear(&qkv, hidden, self.attention_bias),
            attention_output: linear(&[("self_attn.o_proj", hidden)], queries, self.attention_bias),
            mlp_norm: name("post_attention_layernorm.weight"),
            gate_up: Linear { gated: true, ..linear(&gate_up, hidden, self.mlp_bias) },
            down: linear(&[("mlp.down_proj", hidden)], wide, self.mlp_bias),
        }
    }
}
