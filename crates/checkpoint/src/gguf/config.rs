//! The `config.json` that a GGUF file's metadata stands for.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::header::Header;
use super::metadata::Metadata;
use crate::error::{needs_engine, unsupported};

/// GGUF's name for each family, and transformers'. To GGUF, Mistral is Llama.
const FAMILIES: [(&str, &str); 20] = [
    ("llama", "llama"),
    ("mistral3", "ministral3"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("qwen3vl", "qwen3"),
    ("qwen3vlmoe", "qwen3_moe"),
    ("qwen3next", "qwen3_next"),
    ("qwen35", "qwen3_5_text"),
    ("qwen35moe", "qwen3_5_moe_text"),
    ("gemma2", "gemma2"),
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("phi3", "phi3"),
    ("smollm3", "smollm3"),
    ("granite", "granite"),
    ("olmo2", "olmo3"),
    ("glm4", "glm4"),
    ("glm4moe", "glm4_moe"),
    ("gpt-oss", "gpt_oss"),
];

/// Tensors of a factor for each rotated pair, and the rope settings that each one is.
pub const ROPE_FACTORS: [(&str, &[&str]); 3] = [
    ("rope_freqs.weight", &["short_factor", "long_factor"]),
    ("rope_factors_short.weight", &["short_factor"]),
    ("rope_factors_long.weight", &["long_factor"]),
];

/// More than any head has.
const MAX_ROTATED_PAIRS: usize = 1 << 10;
const MAX_LAYERS: u64 = 1 << 10;

/// These two alone scale their scores by another width than their heads', and only their depth gives them away.
const GEMMA_27B_LAYERS: [(&str, u64); 2] = [("gemma2", 46), ("gemma3", 62)];

pub struct Translation {
    pub config: Value,
    /// llama.cpp's converter has put each rotated pair of a head's rows side by side.
    pub pairs_rows: bool,
    pub tiles_value_heads: bool,
    pub adds_one_to_norms: bool,
    pub ignored_keys: Vec<String>,
}

/// `headers` are those of a file's parts.
pub fn of(headers: &[Header]) -> Result<Translation, String> {
    let keys = Metadata::new(&headers[0].metadata)?;
    let family = FAMILIES.iter().find(|(theirs, _)| *theirs == keys.name);
    let (name, model_type) =
        *family.ok_or_else(|| unsupported(keys.name, FAMILIES.iter().map(|(theirs, _)| *theirs)))?;
    let tensors = || headers.iter().flat_map(|header| &header.tensors);
    let shape = |tensor: &str| tensors().find(|info| info.name == tensor).map(|info| &info.shape);

    let (hidden, heads) = (keys.count("embedding_length")?, keys.count("attention.head_count")?);
    let predictors = keys.count("nextn_predict_layers").unwrap_or(0);
    let layers = keys.count("block_count")?.saturating_sub(predictors);
    let head_dim = keys.count("attention.key_length").unwrap_or(hidden / heads);
    let mut config = json!({
        "model_type": model_type,
        "vocab_size": shape("token_embd.weight").ok_or("it has no tensor `token_embd.weight`")?[0],
        "hidden_size": hidden,
        "intermediate_size": keys.count("feed_forward_length").or_else(|_| keys.count("expert_feed_forward_length"))?,
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": predictors,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv").unwrap_or(heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.count("context_length")?,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "attention_bias": shape("blk.0.attn_q.bias").is_some(),
        "mlp_bias": shape("blk.0.ffn_down.bias").or(shape("blk.0.ffn_down_exps.bias")).is_some(),
        "use_qk_norm": shape("blk.0.attn_q_norm.weight").is_some(),
        "attention_k_eq_v": lacks_values(tensors().map(|info| info.name.as_str()).collect()),
        "tie_word_embeddings": shape("output.weight").is_none(),
        "rope_theta": keys.get("rope.freq_base"),
        "rope_local_base_freq": keys.get("rope.freq_base_swa"),
        "rope_scaling": rope_scaling(&keys, ROPE_FACTORS.iter().find_map(|(tensor, _)| Some(shape(tensor)?[0])))?,
        "partial_rotary_factor": keys.count("rope.dimension_count").map_or(1.0, |rotated| rotated as f64 / head_dim as f64),
        "sliding_window": keys.count("attention.sliding_window").ok(),
    });
    match keys.get("attention.sliding_window_pattern") {
        Value::Array(slides) => {
            let kind = |slides: &Value| if *slides == true { "sliding_attention" } else { "full_attention" };
            config["layer_types"] = slides.iter().map(kind).collect();
        }
        period => config["sliding_window_pattern"] = period.clone(),
    }
    if GEMMA_27B_LAYERS.iter().any(|(family, _)| *family == name) {
        let is_27b = GEMMA_27B_LAYERS.contains(&(name, layers));
        config["query_pre_attn_scalar"] = json!(if is_27b { hidden / heads } else { head_dim });
    }
    for part in [experts(&keys)?, own_keys(&keys, &config)?] {
        for (key, value) in part.as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
    }
    Ok(Translation {
        config,
        pairs_rows: ["llama", "mistral3", "smollm3", "granite"].contains(&name),
        tiles_value_heads: name.starts_with("qwen35"),
        adds_one_to_norms: ["gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe"].contains(&name),
        ignored_keys: keys.rest()?,
    })
}

/// Whether some layer has keys, and no values of its own.
fn lacks_values(names: HashSet<&str>) -> bool {
    let mut layers = names.iter().filter_map(|name| name.strip_suffix("attn_k.weight"));
    layers.any(|layer| !names.contains(format!("{layer}attn_v.weight").as_str()))
}

/// `pairs` is the length of its tensors of factors, if it has any.
fn rope_scaling(keys: &Metadata<'_>, pairs: Option<usize>) -> Result<Value, String> {
    let trained_context = keys.get("rope.scaling.original_context_length");
    match pairs {
        Some(pairs) if pairs > MAX_ROTATED_PAIRS => {
            Err(format!("its header is damaged: no head has {pairs} rope factors"))
        }
        Some(pairs) => Ok(json!({
            "rope_type": "longrope",
            "short_factor": vec![1; pairs],
            "long_factor": vec![1; pairs],
            "attention_factor": keys.positive("rope.scaling.attn_factor").unwrap_or(1.0),
            "original_max_position_embeddings": trained_context,
        })),
        None => {
            let factor = keys.positive("rope.scaling.factor");
            let kind = keys.get("rope.scaling.type").as_str().or(factor.map(|_| "linear"));
            let mut scaling = json!({
                "rope_type": kind.filter(|&kind| kind != "none"),
                "factor": factor,
                "original_max_position_embeddings": trained_context,
                "beta_fast": keys.positive("rope.scaling.yarn_beta_fast"),
                "beta_slow": keys.positive("rope.scaling.yarn_beta_slow"),
                "attention_factor": keys.positive("rope.scaling.yarn_attn_factor"),
                "truncate": keys.name != "gpt-oss",
            });
            if keys.name == "mistral3" {
                scaling["mscale"] = 1.into();
                scaling["mscale_all_dim"] = keys.positive("rope.scaling.yarn_log_multiplier").into();
                scaling["llama_4_scaling_beta"] = keys.positive("attention.temperature_scale").into();
            }
            Ok(scaling)
        }
    }
}

fn experts(keys: &Metadata<'_>) -> Result<Value, String> {
    let has_family = keys.name.ends_with("moe") || ["llama", "qwen3next", "gemma4", "gpt-oss"].contains(&keys.name);
    let Some(count) = has_family.then(|| keys.count("expert_count").ok()).flatten() else { return Ok(Value::Null) };
    let mut config = json!({
        "num_experts": count,
        "num_experts_per_tok": keys.get("expert_used_count"),
        "top_k_experts": keys.get("expert_used_count"),
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
        "norm_topk_prob": true,
        "enable_moe_block": true,
    });
    if keys.name == "llama" {
        config["model_type"] = "mixtral".into();
    } else if keys.name == "glm4moe" {
        const SIGMOID: u64 = 2;
        if keys.count("expert_gating_func").is_ok_and(|function| function != SIGMOID) {
            return Err(needs_engine("its `glm4moe.expert_gating_func` is not the sigmoid"));
        }
        config["norm_topk_prob"] = (*keys.get("expert_weights_norm") == true).into();
        config["routed_scaling_factor"] = keys.positive("expert_weights_scale").into();
        config["n_shared_experts"] = keys.count("expert_shared_count").unwrap_or(0).into();
        config["first_k_dense_replace"] = keys.count("leading_dense_block_count").unwrap_or(0).into();
        config["n_group"] = keys.count("expert_group_count").ok().into();
        config["topk_group"] = keys.count("expert_group_used_count").ok().into();
    }
    Ok(config)
}

/// The keys that only some families have.
fn own_keys(keys: &Metadata<'_>, config: &Value) -> Result<Value, String> {
    Ok(match keys.name {
        "gemma2" => json!({
            "attn_logit_softcapping": keys.positive("attn_logit_softcapping").unwrap_or(50.0),
            "final_logit_softcapping": keys.positive("final_logit_softcapping").unwrap_or(30.0),
            "sliding_window": keys.count("attention.sliding_window").unwrap_or(4096),
        }),
        // With no window, every layer has the rope of those that see everything.
        "gemma3" | "olmo2" if config["sliding_window"].is_null() => json!({
            "final_logit_softcapping": keys.positive("final_logit_softcapping"),
            "sliding_window_pattern": 1,
        }),
        "gemma3" => json!({ "final_logit_softcapping": keys.positive("final_logit_softcapping") }),
        "gemma4" => gemma4(keys, config)?,
        "qwen3next" | "qwen35" | "qwen35moe" => linear_attention(keys)?,
        "granite" => json!({
            "attention_multiplier": keys.positive("attention.scale").or(config["head_dim"].as_f64().map(|dim| dim.sqrt().recip())),
            "embedding_multiplier": keys.positive("embedding_scale"),
            "residual_multiplier": keys.positive("residual_scale"),
            "logits_scaling": keys.positive("logit_scale"),
            // llama.cpp's converter says in this key whether the model has a rope at all.
            "position_embedding_type": if *keys.get("rope.scaling.finetuned") == false { "nope" } else { "rope" },
        }),
        // llama.cpp gives neither of these a window.
        "llama" | "mistral3" => json!({ "sliding_window": null }),
        _ => Value::Null,
    })
}

fn linear_attention(keys: &Metadata<'_>) -> Result<Value, String> {
    let value_heads = keys.count("ssm.time_step_rank")?;
    let kind = |is_linear: &Value| if *is_linear == true { "linear_attention" } else { "full_attention" };
    let shared_width = keys.count("expert_shared_feed_forward_length").or_else(|_| keys.count("feed_forward_length"));
    Ok(json!({
        "full_attention_interval": keys.get("full_attention_interval"),
        "layer_types": keys.get("attention.recurrent_layers").as_array().map(|all| Value::from_iter(all.iter().map(kind))),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel")?,
        "linear_key_head_dim": keys.count("ssm.state_size")?,
        "linear_value_head_dim": keys.count("ssm.inner_size")? / value_heads,
        "linear_num_key_heads": keys.count("ssm.group_count")?,
        "linear_num_value_heads": value_heads,
        "shared_expert_intermediate_size": shared_width?,
    }))
}

fn gemma4(keys: &Metadata<'_>, config: &Value) -> Result<Value, String> {
    let layers = config["num_hidden_layers"].as_u64().unwrap_or_default().min(MAX_LAYERS) as usize;
    let is_full = |layer: &usize| config["layer_types"][layer] != "sliding_attention";
    let heads = |layer: usize| {
        let head_dim = keys.count(if is_full(&layer) { "attention.key_length" } else { "attention.key_length_swa" })?;
        let own =
            json!({ "head_dim": head_dim, "num_key_value_heads": keys.count_in("attention.head_count_kv", layer)? });
        Ok::<_, String>((layer.to_string(), own))
    };
    let width_of = |layer| keys.count_in("feed_forward_length", layer);
    Ok(json!({
        "per_layer_config": (0..layers).map(heads).collect::<Result<Value, String>>()?,
        "final_logit_softcapping": keys.positive("final_logit_softcapping"),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers"),
        "use_double_wide_mlp": width_of(layers.saturating_sub(1))? > width_of(0)?,
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input").unwrap_or(0),
        "vocab_size_per_layer_input": config["vocab_size"],
    }))
}
