//! The `config.json` that a GGUF file's metadata stands for.

use serde_json::{Value, json};

use super::header::Header;
use crate::architecture::unsupported;

/// GGUF's name for each family, and transformers'. To GGUF, Mistral is Llama.
const FAMILIES: [(&str, &str); 7] = [
    ("llama", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("gemma3", "gemma3_text"),
    ("phi3", "phi3"),
    ("smollm3", "smollm3"),
];

/// Tensors of a factor for each rotated pair, and the rope settings that each one is.
pub const ROPE_FACTORS: [(&str, &[&str]); 3] = [
    ("rope_freqs.weight", &["short_factor", "long_factor"]),
    ("rope_factors_short.weight", &["short_factor"]),
    ("rope_factors_long.weight", &["long_factor"]),
];

/// More than any head has.
const MAX_ROTATED_PAIRS: usize = 1 << 10;

/// Gemma 3 27B alone scales its scores by another width than its heads', and only its depth gives it away.
const GEMMA_27B_LAYERS: u64 = 62;

pub fn of(header: &Header) -> Result<Value, String> {
    let name = header.metadata["general.architecture"].as_str().ok_or("it names no `general.architecture`")?;
    let family = FAMILIES.iter().find(|(theirs, _)| *theirs == name);
    let (_, model_type) = family.ok_or_else(|| unsupported(name, FAMILIES.iter().map(|(theirs, _)| *theirs)))?;
    let own = |key: &str| &header.metadata[format!("{name}.{key}")];
    let count = |key: &str| {
        own(key).as_u64().filter(|&count| count > 0).ok_or(format!("it has no whole number for `{name}.{key}`"))
    };
    let shape = |tensor: &str| header.tensors.iter().find(|info| info.name == tensor).map(|info| &info.shape);
    if name != "qwen3moe" && count("expert_count").is_ok() {
        return Err(unsupported(&format!("{name} with experts"), FAMILIES.iter().map(|(theirs, _)| *theirs)));
    }

    let hidden = count("embedding_length")?;
    let heads = count("attention.head_count")?;
    let layers = count("block_count")?;
    let head_dim = count("attention.key_length").unwrap_or(hidden / heads);
    let rope_scaling = match ROPE_FACTORS.iter().find_map(|(tensor, _)| shape(tensor)) {
        Some(pairs) if pairs[0] > MAX_ROTATED_PAIRS => {
            return Err(format!("its header is damaged: no head has {} rope factors", pairs[0]));
        }
        Some(pairs) => json!({
            "rope_type": "longrope",
            "short_factor": vec![1; pairs[0]],
            "long_factor": vec![1; pairs[0]],
            "attention_factor": own("rope.scaling.attn_factor").as_f64().unwrap_or(1.0),
            "original_max_position_embeddings": own("rope.scaling.original_context_length"),
        }),
        None => json!({
            "rope_type": own("rope.scaling.type").as_str().filter(|&kind| kind != "none"),
            "factor": own("rope.scaling.factor"),
            "original_max_position_embeddings": own("rope.scaling.original_context_length"),
        }),
    };
    let mut config = json!({
        "model_type": model_type,
        "vocab_size": shape("token_embd.weight").ok_or("it has no tensor `token_embd.weight`")?[0],
        "hidden_size": hidden,
        "intermediate_size": count("feed_forward_length").or(count("expert_feed_forward_length"))?,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": count("attention.head_count_kv").unwrap_or(heads),
        "head_dim": head_dim,
        "max_position_embeddings": count("context_length")?,
        "rms_norm_eps": own("attention.layer_norm_rms_epsilon"),
        "attention_bias": shape("blk.0.attn_output.bias").is_some(),
        "mlp_bias": shape("blk.0.ffn_down.bias").is_some(),
        "tie_word_embeddings": shape("output.weight").is_none(),
        "rope_theta": own("rope.freq_base"),
        "rope_scaling": rope_scaling,
        "partial_rotary_factor": count("rope.dimension_count").ok().map(|rotated| rotated as f64 / head_dim as f64),
        "sliding_window": count("attention.sliding_window").ok(),
        "num_experts": own("expert_count"),
        "num_experts_per_tok": own("expert_used_count"),
        "moe_intermediate_size": own("expert_feed_forward_length"),
        "norm_topk_prob": true,
    });
    if name == "gemma3" {
        config["query_pre_attn_scalar"] = json!(if layers == GEMMA_27B_LAYERS { hidden / heads } else { head_dim });
        config["rope_local_base_freq"] = own("rope.freq_base_swa").clone();
    }
    Ok(config)
}
