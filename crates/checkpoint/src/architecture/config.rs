//! The keys of `config.json` that any family reads.

use aloft_types::arithmetic::{Activation, DeltaHeads};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::needs_engine;

/// Far above any real model's dimensions, and low enough that no size computed from them overflows.
const MAX_DIMENSION: usize = 1 << 20;
const MAX_COUNT: usize = 1 << 10;
const MAX_TAPS: usize = 16;
const MAX_CONTEXT: usize = 1 << 26;
/// In all layers together, since each takes memory to describe. Qwen3.5-397B has 30,720.
const MAX_EXPERTS: usize = 1 << 15;

/// A key that its family does not read has its type's default.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub architectures: Vec<String>,
    pub id2label: Map<String, Value>,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    hidden_act: String,
    pub norm_eps: f32,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub tie_word_embeddings: bool,
    pub is_causal: bool,
    pub use_bidirectional_attention: Value,
    pub use_qk_norm: bool,

    pub query_pre_attn_scalar: Option<f32>,
    pub attention_multiplier: Option<f32>,
    pub embedding_multiplier: Option<f32>,
    pub residual_multiplier: Option<f32>,
    pub logits_scaling: Option<f32>,
    pub attn_logit_softcapping: Option<f32>,
    pub final_logit_softcapping: Option<f32>,
    pub swiglu_alpha: Option<f32>,
    pub swiglu_limit: Option<f32>,

    pub position_embedding_type: String,
    pub rope_theta: Option<f64>,
    pub rope_local_base_freq: Option<f64>,
    pub rope_scaling: Value,
    pub rope_parameters: Value,
    pub partial_rotary_factor: Option<f64>,
    pub original_max_position_embeddings: Option<f64>,
    pub no_rope_layers: Vec<u8>,
    pub no_rope_layer_interval: usize,

    pub sliding_window: Option<usize>,
    pub layer_types: Vec<String>,
    pub use_sliding_window: Option<bool>,
    pub max_window_layers: usize,
    pub sliding_window_pattern: usize,

    /// Only a family with linear attention has it.
    full_attention_interval: Option<usize>,
    linear_num_key_heads: usize,
    linear_num_value_heads: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
    linear_conv_kernel_dim: usize,

    pub num_experts: usize,
    pub num_experts_per_tok: usize,
    pub moe_intermediate_size: Option<usize>,
    pub decoder_sparse_step: usize,
    pub mlp_only_layers: Vec<usize>,
    pub first_k_dense_replace: usize,
    pub norm_topk_prob: bool,
    pub n_shared_experts: usize,
    pub shared_expert_intermediate_size: usize,
    pub n_group: Option<usize>,
    pub topk_group: usize,
    pub routed_scaling_factor: Option<f32>,
    pub enable_moe_block: bool,
    pub num_nextn_predict_layers: usize,

    global_head_dim: Option<usize>,
    num_global_key_value_heads: Option<usize>,
    per_layer_config: Option<Map<String, Value>>,
    pub attention_k_eq_v: bool,
    pub num_kv_shared_layers: usize,
    pub use_double_wide_mlp: bool,
    pub hidden_size_per_layer_input: usize,
    pub vocab_size_per_layer_input: usize,

    pub type_vocab_size: usize,
    pub pad_token_id: usize,
    pub norm_bias: bool,
    pub classifier_pooling: String,
    pub classifier_bias: bool,
    pub classifier_activation: String,
}

/// The heads of one layer's keys and values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KvHeads {
    pub count: usize,
    pub dim: usize,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct LayerOverrides {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

impl Config {
    pub fn new(keys: Map<String, Value>) -> Result<Self, String> {
        let config: Self = serde_path_to_error::deserialize(Value::Object(keys)).map_err(|error| error.to_string())?;
        config.check().map(|()| config)
    }

    /// Those of most layers.
    pub fn kv_heads(&self) -> KvHeads {
        KvHeads {
            count: self.num_key_value_heads.unwrap_or(self.num_attention_heads),
            dim: self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1)),
        }
    }

    /// Gemma 4's layers that see everything have wider heads.
    pub fn kv_heads_of(&self, layer: usize, slides: bool) -> Result<KvHeads, String> {
        let overrides = match &self.per_layer_config {
            Some(layers) => match layers.iter().find(|(index, _)| index.parse() == Ok(layer)) {
                Some((_, own)) => {
                    LayerOverrides::deserialize(own).map_err(|error| format!("per_layer_config: {error}"))?
                }
                None => LayerOverrides::default(),
            },
            None if slides => LayerOverrides::default(),
            None => LayerOverrides {
                head_dim: self.global_head_dim,
                num_key_value_heads: self.num_global_key_value_heads.filter(|_| self.attention_k_eq_v),
            },
        };
        let usual = self.kv_heads();
        let count = overrides.num_key_value_heads.unwrap_or(usual.count);
        let heads = KvHeads { count, dim: overrides.head_dim.unwrap_or(usual.dim) };
        self.check_heads(heads).map(|()| heads)
    }

    pub fn is_linear(&self, layer: usize) -> bool {
        self.full_attention_interval.is_some_and(|interval| match self.layer_types.get(layer) {
            Some(kind) => kind == "linear_attention",
            None => !(layer + 1).is_multiple_of(interval),
        })
    }

    pub fn delta_heads(&self) -> Result<DeltaHeads, String> {
        let (keys, values) = (self.linear_num_key_heads, self.linear_num_value_heads);
        let (key_dim, value_dim) = (self.linear_key_head_dim, self.linear_value_head_dim);
        check_range("linear_num_key_heads", keys, MAX_COUNT)?;
        check_range("linear_num_value_heads", values, MAX_COUNT)?;
        check_range("linear_key_head_dim", key_dim, MAX_COUNT)?;
        check_range("linear_value_head_dim", value_dim, MAX_COUNT)?;
        check_range("linear_conv_kernel_dim", self.linear_conv_kernel_dim, MAX_TAPS)?;
        if !values.is_multiple_of(keys) {
            return Err(format!("{values} value heads of linear attention cannot share {keys} key heads evenly"));
        } else if self.activation()? != Activation::Silu {
            return Err(needs_engine(&format!("its linear attention has the `{}` activation", self.hidden_act)));
        }
        Ok(DeltaHeads { keys, values, key_dim, value_dim, taps: self.linear_conv_kernel_dim, is_tiled: false })
    }

    /// Whether a layer has keys and values of its own.
    pub fn stores(&self, layer: usize) -> bool {
        layer + self.num_kv_shared_layers < self.num_hidden_layers
    }

    /// Whether a layer has the sliding window, if `layer_types` says.
    pub fn slides(&self, layer: usize) -> Result<Option<bool>, String> {
        match self.layer_types.get(layer).map(String::as_str) {
            None => Ok(None),
            Some("sliding_attention") => Ok(Some(true)),
            Some("full_attention" | "attention") => Ok(Some(false)),
            Some(other) => Err(needs_engine(&format!("its `layer_types` has `{other:.64}` layers"))),
        }
    }

    /// That of the layers that slide, unless the config turns it off.
    pub fn window(&self) -> Option<usize> {
        self.sliding_window.filter(|_| self.use_sliding_window != Some(false))
    }

    pub fn activation(&self) -> Result<Activation, String> {
        activation(&self.hidden_act)
    }

    pub fn expert_width(&self) -> usize {
        self.moe_intermediate_size.unwrap_or(self.intermediate_size)
    }

    /// The class that it was saved from ends in this.
    pub fn is_class(&self, ending: &str) -> bool {
        self.architectures.iter().any(|name| name.ends_with(ending))
    }

    fn check(&self) -> Result<(), String> {
        for (key, value, most) in [
            ("vocab_size", self.vocab_size, MAX_DIMENSION),
            ("hidden_size", self.hidden_size, MAX_DIMENSION),
            ("intermediate_size", self.intermediate_size, MAX_DIMENSION),
            ("num_hidden_layers", self.num_hidden_layers, MAX_COUNT),
            ("num_attention_heads", self.num_attention_heads, MAX_COUNT),
            ("max_position_embeddings", self.max_position_embeddings, MAX_CONTEXT),
            ("sliding_window", self.window().unwrap_or(1), MAX_CONTEXT),
            ("num_experts", self.num_experts.max(1), MAX_COUNT),
            ("n_shared_experts", self.n_shared_experts.max(1), MAX_COUNT),
            ("shared_expert_intermediate_size", self.shared_expert_intermediate_size.max(1), MAX_DIMENSION),
            ("moe_intermediate_size", self.expert_width(), MAX_DIMENSION),
            ("num_nextn_predict_layers", self.num_nextn_predict_layers.max(1), MAX_COUNT),
            ("hidden_size_per_layer_input", self.hidden_size_per_layer_input.max(1), MAX_COUNT),
            ("vocab_size_per_layer_input", self.vocab_size_per_layer_input.max(1), MAX_DIMENSION),
            ("type_vocab_size", self.type_vocab_size.max(1), MAX_COUNT),
        ] {
            check_range(key, value, most)?;
        }
        for (key, value) in [
            ("query_pre_attn_scalar", self.query_pre_attn_scalar),
            ("residual_multiplier", self.residual_multiplier),
            ("logits_scaling", self.logits_scaling),
            ("attn_logit_softcapping", self.attn_logit_softcapping),
            ("final_logit_softcapping", self.final_logit_softcapping),
        ] {
            if let Some(value) = value.filter(|value| !(value.is_normal() && *value > 0.0)) {
                return Err(format!("`{key}` is {value}; it must be above 0"));
            }
        }
        if self.num_experts * self.num_hidden_layers > MAX_EXPERTS {
            return Err(format!("its layers have over {MAX_EXPERTS} experts in all"));
        }
        self.check_heads(self.kv_heads())
    }

    fn check_heads(&self, KvHeads { count, dim }: KvHeads) -> Result<(), String> {
        check_range("num_key_value_heads", count, MAX_COUNT)?;
        check_range("head_dim", dim, MAX_COUNT)?;
        match self.num_attention_heads {
            heads if heads.is_multiple_of(count) => Ok(()),
            heads => Err(format!("{heads} attention heads cannot share {count} key-value heads evenly")),
        }
    }
}

pub fn activation(name: &str) -> Result<Activation, String> {
    match name {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        other => Err(needs_engine(&format!("it has the `{other:.64}` activation"))),
    }
}

fn check_range(key: &str, value: usize, most: usize) -> Result<(), String> {
    if (1..=most).contains(&value) { Ok(()) } else { Err(format!("`{key}` is {value}; it must be from 1 to {most}")) }
}
