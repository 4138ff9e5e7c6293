//! A GGUF file's tensors, under the names that transformers has for them.

use std::collections::HashSet;

use super::header::{Header, TensorInfo};
use crate::tensors::{Entry, Kind};

/// `headers` are those of a file's parts. `family` is its `model_type`.
pub fn entries(headers: &[Header], family: &str) -> Result<Vec<(String, Entry)>, String> {
    let all =
        || headers.iter().enumerate().flat_map(|(file, header)| header.tensors.iter().map(move |info| (file, info)));
    let names: HashSet<&str> = all().map(|(_, info)| info.name.as_str()).collect();
    let mut entries = Vec::new();
    for (file, TensorInfo { name, shape, ggml_type, offset }) in all() {
        let kind = Kind::from_ggml(*ggml_type);
        if kind.as_ref().is_ok_and(|kind| !shape[shape.len() - 1].is_multiple_of(kind.group().0)) {
            return Err(format!("its header is damaged: the rows of {name:?} are not whole blocks"));
        }
        let own_name = match name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) {
            Some((layer, rest)) => {
                let has_gate = names.contains(format!("blk.{layer}.ffn_gate.weight").as_str());
                format!("model.layers.{layer}.{}", inner_name(family, rest, has_gate))
            }
            None => outer_name(name),
        };
        let entry = Entry {
            name: name.as_str().into(),
            file,
            offset: offset.saturating_add(headers[file].data_start),
            bytes: kind.as_ref().map_or(0, |kind| kind.bytes(shape.iter().product())),
            shape: shape.clone(),
            kind,
        };
        entries.push((own_name, entry));
    }
    Ok(entries)
}

fn outer_name(name: &str) -> String {
    let (part, suffix) = name.rsplit_once('.').unwrap_or((name, ""));
    let own = match part {
        "token_embd" => "model.embed_tokens",
        "output_norm" => "model.norm",
        "output" => "lm_head",
        "per_layer_token_embd" => "model.embed_tokens_per_layer",
        "per_layer_model_proj" => "model.per_layer_model_projection",
        "per_layer_proj_norm" => "model.per_layer_projection_norm",
        other => other,
    };
    format!("{own}.{suffix}")
}

/// A layer with no gate of its own stores that with what it gates.
fn inner_name(family: &str, name: &str, has_gate: bool) -> String {
    let (part, suffix) = name.rsplit_once('.').unwrap_or((name, ""));
    let own = match (part, suffix) {
        ("attn_sinks", _) => return "self_attn.sinks".into(),
        ("ssm_a", _) => return "linear_attn.A_log".into(),
        ("ssm_dt", _) => return "linear_attn.dt_bias".into(),
        ("layer_output_scale", _) => return "layer_scalar".into(),
        ("exp_probs_b", _) => return "mlp.gate.e_score_correction_bias".into(),
        ("ffn_gate_inp", "scale") => return "mlp.gate_norm.weight".into(),
        ("ffn_down_exps", "scale") => return "mlp.per_expert_scale".into(),
        _ => module_name(family, part, has_gate),
    };
    format!("{own}.{suffix}")
}

fn module_name<'a>(family: &str, part: &'a str, has_gate: bool) -> &'a str {
    match part {
        "attn_norm" => "input_layernorm",
        "attn_q" => "self_attn.q_proj",
        "attn_k" => "self_attn.k_proj",
        "attn_v" => "self_attn.v_proj",
        "attn_qkv" if family.starts_with("qwen3_5") || family == "qwen3_next" => "linear_attn.in_proj_qkv",
        "attn_qkv" => "self_attn.qkv_proj",
        "attn_q_norm" => "self_attn.q_norm",
        "attn_k_norm" => "self_attn.k_norm",
        "attn_output" => "self_attn.o_proj",
        "attn_gate" => "linear_attn.in_proj_z",
        "attn_qkv_gate" => "linear_attn.in_proj_qkvz_whole",
        "ssm_in" => "linear_attn.in_proj_qkvz",
        "ssm_beta" => "linear_attn.in_proj_b",
        "ssm_alpha" => "linear_attn.in_proj_a",
        "ssm_ba" => "linear_attn.in_proj_ba",
        "ssm_beta_alpha" => "linear_attn.in_proj_ba_whole",
        "ssm_conv1d" => "linear_attn.conv1d",
        "ssm_norm" => "linear_attn.norm",
        "ssm_out" => "linear_attn.out_proj",
        "ffn_norm" if family.starts_with("gemma") => "pre_feedforward_layernorm",
        "post_attention_norm" if family == "glm4" => "post_self_attn_layernorm",
        "post_ffw_norm" if family == "glm4" => "post_mlp_layernorm",
        "ffn_norm" | "post_attention_norm" => "post_attention_layernorm",
        "post_ffw_norm" => "post_feedforward_layernorm",
        "post_ffw_norm_1" => "post_feedforward_layernorm_1",
        "post_ffw_norm_2" => "post_feedforward_layernorm_2",
        "pre_ffw_norm_2" => "pre_feedforward_layernorm_2",
        "ffn_gate" => "mlp.gate_proj",
        "ffn_up" if !has_gate => "mlp.gate_up_proj",
        "ffn_up" => "mlp.up_proj",
        "ffn_down" => "mlp.down_proj",
        "ffn_gate_inp" => "mlp.gate",
        "ffn_gate_exps" => "mlp.experts.gate_proj",
        "ffn_up_exps" => "mlp.experts.up_proj",
        "ffn_gate_up_exps" => "mlp.experts.gate_up_proj",
        "ffn_down_exps" => "mlp.experts.down_proj",
        "ffn_gate_inp_shexp" => "mlp.shared_expert_gate",
        "ffn_gate_shexp" => "mlp.shared_experts.gate_proj",
        "ffn_up_shexp" => "mlp.shared_experts.up_proj",
        "ffn_down_shexp" => "mlp.shared_experts.down_proj",
        "inp_gate" => "per_layer_input_gate",
        "proj" => "per_layer_projection",
        "post_norm" => "post_per_layer_input_norm",
        other => other,
    }
}
