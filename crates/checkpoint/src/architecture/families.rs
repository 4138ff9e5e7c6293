//! Each family of decoders, as the ways in which it differs from Llama.

use super::config::DecoderKeys;

pub struct Family {
    pub model_type: &'static str,
    /// JSON, for the keys that a config may leave out.
    pub defaults: &'static str,
    /// Queries, keys and values have biases, whatever the config says.
    pub qkv_bias: bool,
    /// They are stored as one matrix, and so are the gate and what it gates.
    pub fused: bool,
    /// Each head of the queries and keys is normalized.
    pub head_norms: bool,
    /// What attention and the MLP give is normalized too, every norm's weight is stored less one, and the
    /// embedding is scaled up.
    pub sandwich_norms: bool,
    /// Whether a layer has the sliding window, where `layer_types` does not say.
    pub slides: fn(&DecoderKeys, usize) -> bool,
    pub rotates: fn(&DecoderKeys, usize) -> bool,
    pub has_experts: fn(&DecoderKeys, usize) -> bool,
}

pub const FAMILIES: [Family; 9] =
    [LLAMA, MISTRAL, QWEN2, QWEN3, QWEN3_MOE, GEMMA3, Family { model_type: "gemma3", ..GEMMA3 }, PHI3, SMOLLM3];

const LLAMA: Family = Family {
    model_type: "llama",
    defaults: "{}",
    qkv_bias: false,
    fused: false,
    head_norms: false,
    sandwich_norms: false,
    slides: |_, _| false,
    rotates: |_, _| true,
    has_experts: |_, _| false,
};

const MISTRAL: Family = Family {
    model_type: "mistral",
    defaults: r#"{"sliding_window": 4096, "num_key_value_heads": 8}"#,
    slides: |_, _| true,
    ..LLAMA
};

const QWEN2: Family = Family {
    model_type: "qwen2",
    defaults: r#"{"use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28}"#,
    qkv_bias: true,
    slides: |keys, layer| layer >= keys.max_window_layers,
    ..LLAMA
};

const QWEN3: Family = Family {
    model_type: "qwen3",
    defaults: r#"{"use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28, "head_dim": 128}"#,
    qkv_bias: false,
    head_norms: true,
    ..QWEN2
};

const QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    defaults: r#"{"use_sliding_window": false, "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8,
                  "decoder_sparse_step": 1}"#,
    slides: |_, _| true,
    has_experts: |keys, layer| {
        (layer + 1).is_multiple_of(keys.decoder_sparse_step) && !keys.mlp_only_layers.contains(&layer)
    },
    ..QWEN3
};

const GEMMA3: Family = Family {
    model_type: "gemma3_text",
    defaults: r#"{"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                  "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "tie_word_embeddings": true,
                  "rope_theta": 1e6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256, "sliding_window": 4096,
                  "sliding_window_pattern": 6}"#,
    head_norms: true,
    sandwich_norms: true,
    slides: |keys, layer| !(layer + 1).is_multiple_of(keys.sliding_window_pattern),
    ..LLAMA
};

const PHI3: Family = Family {
    model_type: "phi3",
    defaults: r#"{"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}"#,
    fused: true,
    slides: |_, _| true,
    ..LLAMA
};

const SMOLLM3: Family = Family {
    model_type: "smollm3",
    defaults: r#"{"use_sliding_window": false, "rope_theta": 2e6, "no_rope_layer_interval": 4, "tie_word_embeddings": true}"#,
    slides: |keys, layer| !smollm3_rotates(keys, layer),
    rotates: smollm3_rotates,
    ..LLAMA
};

/// Despite its name, `no_rope_layers` has a 1 for each layer that does rotate.
fn smollm3_rotates(keys: &DecoderKeys, layer: usize) -> bool {
    keys.no_rope_layers.get(layer).map_or(!(layer + 1).is_multiple_of(keys.no_rope_layer_interval), |&flag| flag != 0)
}
