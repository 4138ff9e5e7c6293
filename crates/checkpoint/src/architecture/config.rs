//! The keys of `config.json` that any family reads.

use aloft_types::arithmetic::Activation;
use serde::Deserialize;
use serde_json::{Map, Value};

/// Far above any real model's dimensions, and low enough that no size computed from them overflows.
const MAX_DIMENSION: usize = 1 << 20;
const MAX_COUNT: usize = 1 << 10;
const MAX_CONTEXT: usize = 1 << 26;
/// In all layers together, since each takes memory to describe. Qwen3-235B has 12,032.
pub const MAX_EXPERTS: usize = 1 << 15;

#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    hidden_act: String,
    hidden_activation: Option<String>,
    #[serde(flatten)]
    pub decoder: DecoderKeys,
    #[serde(flatten)]
    pub encoder: EncoderKeys,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DecoderKeys {
    pub rms_norm_eps: f32,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub tie_word_embeddings: bool,
    pub query_pre_attn_scalar: Option<f32>,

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
    pub use_sliding_window: bool,
    pub max_window_layers: usize,
    pub sliding_window_pattern: usize,

    pub num_experts: usize,
    pub num_local_experts: Option<usize>,
    pub num_experts_per_tok: usize,
    pub moe_intermediate_size: usize,
    pub decoder_sparse_step: usize,
    pub mlp_only_layers: Vec<usize>,
    pub norm_topk_prob: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct EncoderKeys {
    pub layer_norm_eps: f32,
    pub type_vocab_size: usize,
    pub pad_token_id: usize,
    pub architectures: Vec<String>,
    pub id2label: Map<String, Value>,
}

impl Config {
    /// `defaults` is JSON: what transformers gives this family's absent keys.
    pub fn read(mut config: Value, defaults: &str) -> Result<Self, String> {
        if config.get("quantization_config").is_some_and(|settings| !settings.is_null()) {
            return Err("its weights are already quantized; use the original model, or a GGUF file".into());
        }
        let mut keys: Map<String, Value> = serde_json::from_str(COMMON_DEFAULTS).expect("the defaults are JSON");
        keys.extend(serde_json::from_str::<Map<_, _>>(defaults).expect("the defaults are JSON"));
        // A model that also sees images keeps its text model's config within its own.
        if let Some(text) = config.get_mut("text_config") {
            config = text.take();
        }
        for (key, value) in config.as_object().into_iter().flatten() {
            // To these, null means "none" and not "the default".
            if value.is_null() && ["sliding_window", "num_key_value_heads", "head_dim"].contains(&key.as_str()) {
                keys.remove(key);
            } else if !value.is_null() {
                keys.insert(key.clone(), value.clone());
            }
        }
        for (key, usual) in only_values() {
            if let Some(value) = keys.get(key).filter(|&value| *value != usual) {
                return Err(format!("`{key}` is {value}, which is not supported"));
            }
        }
        let config: Self = serde_path_to_error::deserialize(Value::Object(keys)).map_err(|error| error.to_string())?;
        config.check().map(|()| config)
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1))
    }

    pub fn activation(&self) -> Result<Activation, String> {
        match self.hidden_activation.as_ref().unwrap_or(&self.hidden_act).as_str() {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu" => Ok(Activation::Gelu),
            "gelu_new" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
            other => Err(format!("the `{other}` activation is not supported; aloft knows silu and gelu")),
        }
    }

    fn check(&self) -> Result<(), String> {
        let heads = self.num_attention_heads;
        let kv_heads = self.kv_heads();
        let keys = &self.decoder;
        let experts = keys.num_local_experts.unwrap_or(keys.num_experts);
        for (key, value, most) in [
            ("vocab_size", self.vocab_size, MAX_DIMENSION),
            ("hidden_size", self.hidden_size, MAX_DIMENSION),
            ("intermediate_size", self.intermediate_size, MAX_DIMENSION),
            ("num_hidden_layers", self.num_hidden_layers, MAX_COUNT),
            ("num_attention_heads", heads, MAX_COUNT),
            ("num_key_value_heads", kv_heads, MAX_COUNT),
            ("head_dim", self.head_dim(), MAX_COUNT),
            ("max_position_embeddings", self.max_position_embeddings, MAX_CONTEXT),
            ("sliding_window", keys.sliding_window.filter(|_| keys.use_sliding_window).unwrap_or(1), MAX_CONTEXT),
            ("num_experts", experts.max(1), MAX_COUNT),
            ("moe_intermediate_size", keys.moe_intermediate_size, MAX_DIMENSION),
            ("type_vocab_size", self.encoder.type_vocab_size, MAX_COUNT),
        ] {
            if !(1..=most).contains(&value) {
                return Err(format!("`{key}` is {value}; it must be from 1 to {most}"));
            }
        }
        if experts * self.num_hidden_layers > MAX_EXPERTS {
            return Err(format!("its layers have over {MAX_EXPERTS} experts in all"));
        }
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!("{heads} attention heads cannot share {kv_heads} key-value heads evenly"));
        }
        Ok(())
    }
}

const COMMON_DEFAULTS: &str = r#"{
    "hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "use_sliding_window": true,
    "moe_intermediate_size": 768, "type_vocab_size": 2
}"#;

/// Keys that would change the answer, each with the one value that is run.
fn only_values() -> [(&'static str, Value); 5] {
    [
        ("attn_logit_softcapping", Value::Null),
        ("final_logit_softcapping", Value::Null),
        ("use_bidirectional_attention", false.into()),
        ("position_embedding_type", "absolute".into()),
        ("is_decoder", false.into()),
    ]
}
