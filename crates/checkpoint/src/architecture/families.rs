//! Each family of decoders, as the ways in which it differs from Llama.

use super::config::Config;
use super::keys::Keys;

pub struct Family {
    pub model_type: &'static str,
    pub keys: Keys,
    pub norms: Norms,
    /// Added to every norm's stored weight.
    pub norm_offset: f32,
    /// The embedding is multiplied by the square root of its width.
    pub scales_embedding: bool,
    /// Whether the queries, keys and values have biases, and whether attention's output has.
    pub biases: fn(&Config) -> [bool; 2],
    /// Queries, keys and values are stored as one matrix.
    pub fused_qkv: bool,
    pub qkv_norms: fn(&Config) -> QkvNorms,
    pub has_sinks: bool,
    /// Each head's queries are stored beside gates for its output.
    pub gates_attention: bool,
    /// Whether a layer has the sliding window, where `layer_types` does not say.
    pub slides: fn(&Config, usize) -> bool,
    /// Sliding layers have rope settings of their own.
    pub has_local_rope: bool,
    pub rotates: fn(&Config, usize) -> bool,
    /// Its rope turns neighbouring dimensions together, and not those of two halves.
    pub rotates_neighbours: bool,
    pub has_experts: fn(&Config, usize) -> bool,
    pub mixture: Mixture,
    /// A stored number multiplies each layer's result.
    pub scales_layers: bool,
}

/// The names of a layer's norms, for attention and for the MLP.
pub struct Norms {
    pub inputs: Option<[&'static str; 2]>,
    pub outputs: Option<[&'static str; 2]>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum QkvNorms {
    None,
    /// Of the queries and of the keys.
    EachHead,
    AllHeadsTogether,
    EachHeadAndValues,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mixture {
    Softmax,
    /// Each expert is scored by itself, and chosen with a bias, as in DeepSeek-V3.
    Sigmoid,
    /// The router has a bias, and gates are stored alternately with what they gate.
    GptOss,
    /// The experts run beside the layer's MLP.
    Gemma,
}

pub const FAMILIES: [Family; 25] = [
    LLAMA,
    MISTRAL,
    Family { model_type: "ministral", ..MISTRAL },
    MINISTRAL3,
    MIXTRAL,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
    QWEN3_VL,
    QWEN3_VL_MOE,
    QWEN3_NEXT,
    QWEN3_5,
    QWEN3_5_MOE,
    GEMMA2,
    GEMMA3,
    GEMMA4,
    PHI3,
    SMOLLM3,
    GRANITE,
    GRANITE4,
    OLMO2,
    OLMO3,
    GLM4,
    GLM4_MOE,
    GPT_OSS,
];

/// Models that also see images, each with the usual family of its `text_config`.
pub const WRAPPERS: [(&str, &str); 7] = [
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("mistral3", "mistral"),
    ("qwen3_vl", "qwen3_vl_text"),
    ("qwen3_vl_moe", "qwen3_vl_moe_text"),
    ("qwen3_5", "qwen3_5_text"),
    ("qwen3_5_moe", "qwen3_5_moe_text"),
];

const DECODER: &str = r#"{
    "hidden_act": "silu", "max_position_embeddings": 2048, "norm_eps": 1e-6, "attention_bias": false, "mlp_bias": false,
    "tie_word_embeddings": false, "is_causal": true, "rope_theta": null, "rope_scaling": null, "rope_parameters": null,
    "partial_rotary_factor": null, "original_max_position_embeddings": null, "layer_types": null
}"#;
const EPSILON: (&str, &str) = ("rms_norm_eps", "norm_eps");
const LOCAL_EXPERTS: (&str, &str) = ("num_local_experts", "num_experts");
const GEMMA_ALIASES: &[(&str, &str)] =
    &[EPSILON, ("hidden_activation", "hidden_act"), ("top_k_experts", "num_experts_per_tok")];

const fn keys(defaults: &'static [&'static str]) -> Keys {
    Keys { defaults, fixed: "{}", aliases: &[EPSILON, LOCAL_EXPERTS] }
}

const LLAMA: Family = Family {
    model_type: "llama",
    keys: Keys { aliases: &[EPSILON], ..keys(&[DECODER]) },
    norms: Norms { inputs: Some(["input_layernorm", "post_attention_layernorm"]), outputs: None },
    norm_offset: 0.0,
    scales_embedding: false,
    biases: |config| [config.attention_bias; 2],
    fused_qkv: false,
    qkv_norms: |_| QkvNorms::None,
    has_sinks: false,
    gates_attention: false,
    slides: |_, _| false,
    has_local_rope: false,
    rotates: |_, _| true,
    rotates_neighbours: false,
    has_experts: |_, _| false,
    mixture: Mixture::Softmax,
    scales_layers: false,
};

const MISTRAL: Family = Family {
    model_type: "mistral",
    keys: keys(&[DECODER, r#"{"sliding_window": 4096, "num_key_value_heads": 8}"#]),
    slides: |_, _| true,
    ..LLAMA
};

const MINISTRAL3: Family = Family {
    model_type: "ministral3",
    keys: keys(&[
        DECODER,
        r#"{"sliding_window": null, "num_key_value_heads": 8, "head_dim": 128, "norm_eps": 1e-5,
            "max_position_embeddings": 262144, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16,
            "original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}}"#,
    ]),
    ..MISTRAL
};

const MIXTRAL: Family = Family {
    model_type: "mixtral",
    keys: keys(&[
        DECODER,
        r#"{"sliding_window": null, "num_key_value_heads": 8, "norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8,
            "num_experts_per_tok": 2, "norm_topk_prob": true}"#,
    ]),
    has_experts: |_, _| true,
    ..MISTRAL
};

const QWEN_WINDOW: &str = r#"{"use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28}"#;
const QWEN_EXPERTS: &str = r#"{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    "decoder_sparse_step": 1, "mlp_only_layers": null, "norm_topk_prob": false}"#;

const QWEN2: Family = Family {
    model_type: "qwen2",
    keys: keys(&[DECODER, QWEN_WINDOW]),
    biases: |_| [true, false],
    slides: |config, layer| layer >= config.max_window_layers,
    ..LLAMA
};

const QWEN3: Family = Family {
    model_type: "qwen3",
    keys: keys(&[DECODER, QWEN_WINDOW, r#"{"head_dim": 128}"#]),
    biases: LLAMA.biases,
    qkv_norms: |_| QkvNorms::EachHead,
    ..QWEN2
};

const QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    keys: keys(&[DECODER, QWEN_WINDOW, QWEN_EXPERTS]),
    slides: |_, _| true,
    has_experts: |config, layer| {
        (layer + 1).is_multiple_of(config.decoder_sparse_step) && !config.mlp_only_layers.contains(&layer)
    },
    ..QWEN3
};

/// Its rope has three axes, on which text has one position.
const QWEN3_VL: Family =
    Family { model_type: "qwen3_vl_text", keys: keys(&[DECODER, r#"{"head_dim": 128, "rope_theta": 5e5}"#]), ..QWEN3 };

const QWEN3_VL_MOE: Family = Family {
    model_type: "qwen3_vl_moe_text",
    keys: keys(&[DECODER, QWEN_EXPERTS, r#"{"rope_theta": 5e5, "norm_topk_prob": true}"#]),
    ..QWEN3_MOE
};

const QWEN_LINEAR: &str = r#"{"head_dim": 256, "num_key_value_heads": 2, "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32}"#;
const QWEN_SHARED_EXPERT: &str = r#"{"intermediate_size": 5632, "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512, "norm_topk_prob": true}"#;

const QWEN3_5: Family = Family {
    model_type: "qwen3_5_text",
    keys: Keys {
        fixed: r#"{"attn_output_gate": true, "mlp_only_layers": []}"#,
        ..keys(&[DECODER, QWEN_LINEAR, r#"{"num_key_value_heads": 4}"#])
    },
    norm_offset: 1.0,
    gates_attention: true,
    slides: LLAMA.slides,
    ..QWEN3
};

const QWEN3_5_MOE: Family = Family {
    model_type: "qwen3_5_moe_text",
    keys: Keys {
        defaults: &[DECODER, QWEN_LINEAR, QWEN_SHARED_EXPERT, r#"{"num_experts": 256, "num_experts_per_tok": 8}"#],
        ..QWEN3_5.keys
    },
    has_experts: |_, _| true,
    ..QWEN3_5
};

const QWEN3_NEXT: Family = Family {
    model_type: "qwen3_next",
    keys: keys(&[
        DECODER,
        QWEN_LINEAR,
        QWEN_EXPERTS,
        QWEN_SHARED_EXPERT,
        r#"{"num_experts": 512, "num_experts_per_tok": 10}"#,
    ]),
    has_experts: |config, layer| config.num_experts > 0 && (QWEN3_MOE.has_experts)(config, layer),
    ..QWEN3_5
};

const GEMMA: &str = r#"{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
    "hidden_act": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "tie_word_embeddings": true,
    "final_logit_softcapping": null, "use_bidirectional_attention": null, "sliding_window_pattern": 6}"#;

const GEMMA2: Family = Family {
    model_type: "gemma2",
    keys: Keys {
        aliases: GEMMA_ALIASES,
        ..keys(&[
            DECODER,
            GEMMA,
            r#"{"max_position_embeddings": 8192, "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50,
                "final_logit_softcapping": 30, "sliding_window_pattern": 2}"#,
        ])
    },
    norms: Norms {
        inputs: Some(["input_layernorm", "pre_feedforward_layernorm"]),
        outputs: Some(["post_attention_layernorm", "post_feedforward_layernorm"]),
    },
    norm_offset: 1.0,
    scales_embedding: true,
    slides: |config, layer| !(layer + 1).is_multiple_of(config.sliding_window_pattern),
    ..LLAMA
};

const GEMMA3: Family = Family {
    model_type: "gemma3_text",
    keys: Keys {
        defaults: &[
            DECODER,
            GEMMA,
            r#"{"vocab_size": 262208, "rope_theta": 1e6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256}"#,
        ],
        fixed: r#"{"attn_logit_softcapping": null}"#,
        aliases: GEMMA_ALIASES,
    },
    qkv_norms: |_| QkvNorms::EachHead,
    has_local_rope: true,
    ..GEMMA2
};

const GEMMA4: Family = Family {
    model_type: "gemma4_text",
    keys: Keys {
        aliases: GEMMA_ALIASES,
        ..keys(&[
            DECODER,
            GEMMA,
            r#"{"vocab_size": 262144, "sliding_window": 512, "attention_multiplier": 1, "rope_local_base_freq": null,
                "rope_parameters": {"sliding_attention": {"rope_theta": 1e4},
                    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}},
                "global_head_dim": 512, "num_global_key_value_heads": null, "per_layer_config": null,
                "attention_k_eq_v": false, "num_kv_shared_layers": 0, "use_double_wide_mlp": false,
                "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144, "enable_moe_block": false,
                "num_experts": null, "moe_intermediate_size": null, "norm_topk_prob": true}"#,
        ])
    },
    norm_offset: 0.0,
    qkv_norms: |_| QkvNorms::EachHeadAndValues,
    slides: |config, layer| (GEMMA3.slides)(config, layer) && layer + 1 < config.num_hidden_layers,
    has_experts: |config, _| config.enable_moe_block,
    mixture: Mixture::Gemma,
    scales_layers: true,
    ..GEMMA3
};

const PHI3: Family = Family {
    model_type: "phi3",
    keys: keys(&[DECODER, r#"{"norm_eps": 1e-5, "max_position_embeddings": 4096, "sliding_window": null}"#]),
    fused_qkv: true,
    slides: |_, _| true,
    ..LLAMA
};

const SMOLLM3: Family = Family {
    model_type: "smollm3",
    keys: keys(&[
        DECODER,
        r#"{"use_sliding_window": false, "sliding_window": null, "rope_theta": 2e6, "no_rope_layers": null,
            "no_rope_layer_interval": 4, "tie_word_embeddings": true}"#,
    ]),
    slides: |config, layer| !smollm3_rotates(config, layer),
    rotates: smollm3_rotates,
    ..LLAMA
};

const MULTIPLIERS: &str = r#"{"attention_multiplier": 1, "embedding_multiplier": 1, "residual_multiplier": 1,
    "logits_scaling": 1, "position_embedding_type": "rope"}"#;

const GRANITE: Family = Family {
    model_type: "granite",
    keys: keys(&[DECODER, MULTIPLIERS]),
    rotates: |config, _| config.position_embedding_type == "rope",
    ..LLAMA
};

/// Only those with no Mamba layers and no experts.
const GRANITE4: Family = Family {
    model_type: "granitemoehybrid",
    keys: Keys {
        defaults: &[DECODER, MULTIPLIERS, r#"{"position_embedding_type": "nope", "layer_types": ["mamba"]}"#],
        fixed: r#"{"num_local_experts": 0, "num_experts_per_tok": 0}"#,
        aliases: &[EPSILON, ("shared_intermediate_size", "intermediate_size")],
    },
    ..GRANITE
};

const OLMO2: Family = Family {
    model_type: "olmo2",
    keys: keys(&[DECODER, r#"{"norm_eps": 1e-5}"#]),
    norms: Norms { inputs: None, outputs: GEMMA2.norms.outputs },
    qkv_norms: |_| QkvNorms::AllHeadsTogether,
    ..LLAMA
};

const OLMO3: Family = Family {
    model_type: "olmo3",
    keys: keys(&[
        DECODER,
        r#"{"norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096, "sliding_window_pattern": 4}"#,
    ]),
    slides: GEMMA2.slides,
    has_local_rope: true,
    ..OLMO2
};

const GLM: &str = r#"{"partial_rotary_factor": 0.5, "max_position_embeddings": 131072, "num_nextn_predict_layers": 1}"#;

const GLM4: Family = Family {
    model_type: "glm4",
    keys: keys(&[
        DECODER,
        GLM,
        r#"{"norm_eps": 1.5625e-7, "attention_bias": true, "head_dim": 128, "num_key_value_heads": 2}"#,
    ]),
    norms: Norms { outputs: Some(["post_self_attn_layernorm", "post_mlp_layernorm"]), ..LLAMA.norms },
    biases: |config| [config.attention_bias, false],
    rotates_neighbours: true,
    ..LLAMA
};

const GLM4_MOE: Family = Family {
    model_type: "glm4_moe",
    keys: Keys {
        defaults: &[
            DECODER,
            GLM,
            r#"{"norm_eps": 1e-5, "num_key_value_heads": 8, "use_qk_norm": false, "num_experts": 128,
                "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "n_shared_experts": 1, "n_group": 1,
                "topk_group": 1, "routed_scaling_factor": 1, "first_k_dense_replace": 1, "norm_topk_prob": true}"#,
        ],
        fixed: "{}",
        aliases: &[EPSILON, ("n_routed_experts", "num_experts"), ("num_mtp_layers", "num_nextn_predict_layers")],
    },
    biases: GLM4.biases,
    qkv_norms: |config| if config.use_qk_norm { QkvNorms::EachHead } else { QkvNorms::None },
    has_experts: |config, layer| layer >= config.first_k_dense_replace,
    mixture: Mixture::Sigmoid,
    ..LLAMA
};

const GPT_OSS: Family = Family {
    model_type: "gpt_oss",
    keys: Keys {
        defaults: &[
            DECODER,
            r#"{"norm_eps": 1e-5, "head_dim": 64, "num_key_value_heads": 8, "attention_bias": true, "mlp_bias": true,
                "max_position_embeddings": 131072, "sliding_window": 128, "sliding_window_pattern": 2, "rope_theta": 1.5e5,
                "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096},
                "num_experts": 128, "num_experts_per_tok": 4, "norm_topk_prob": true, "swiglu_alpha": 1.702, "swiglu_limit": 7,
                "experts_per_token": null}"#,
        ],
        fixed: "{}",
        aliases: &[EPSILON, LOCAL_EXPERTS],
    },
    has_sinks: true,
    slides: GEMMA2.slides,
    has_experts: |_, _| true,
    mixture: Mixture::GptOss,
    ..LLAMA
};

/// Despite its name, `no_rope_layers` has a 1 for each layer that does rotate.
fn smollm3_rotates(config: &Config, layer: usize) -> bool {
    let by_interval = !(layer + 1).is_multiple_of(config.no_rope_layer_interval);
    config.no_rope_layers.get(layer).map_or(by_interval, |&flag| flag != 0)
}
