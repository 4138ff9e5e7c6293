//! A GGUF file's tensors, under the names and in the layout that transformers has for them.

use std::collections::HashMap;

use serde_json::Value;

use super::header::{Header, TensorInfo};
use crate::architecture::MAX_EXPERTS;
use crate::tensors::{Entry, Kind, Quirk};

/// Each expert has a copy of its tensor's name. llama.cpp allows 64 bytes.
const MAX_NAME_BYTES: usize = 256;
const MATRICES_PER_EXPERT: usize = 3;

pub fn entries(header: &Header, config: &Value) -> Result<HashMap<String, Entry>, String> {
    let family = config["model_type"].as_str().unwrap_or_default();
    let head_dim = config["head_dim"].as_u64().unwrap_or_default() as usize;
    let (mut entries, mut expert_matrices) = (HashMap::new(), 0);
    for TensorInfo { name, shape, ggml_type, offset } in &header.tensors {
        if name.len() > MAX_NAME_BYTES {
            return Err(format!("its header is damaged: a tensor's name is over {MAX_NAME_BYTES} bytes long"));
        }
        let kind = Kind::from_ggml(*ggml_type);
        if kind.as_ref().is_ok_and(|kind| !shape[shape.len() - 1].is_multiple_of(kind.group().0)) {
            return Err(format!("its header is damaged: the rows of {name:?} are not whole blocks"));
        }
        let (stem, suffix) = name.rsplit_once('.').unwrap_or((name, ""));
        let (layer, part) = stem.strip_prefix("blk.").and_then(|rest| rest.split_once('.')).unwrap_or(("", stem));
        let quirk = match (family, part) {
            ("llama" | "smollm3", "attn_q" | "attn_k") => Some(Quirk::Interleaved(head_dim)),
            ("gemma3_text", _) if part.ends_with("norm") => Some(Quirk::PlusOne),
            _ => None,
        };
        let entry =
            Entry { file: 0, offset: offset.saturating_add(header.data_start), shape: shape.clone(), kind, quirk };
        let in_layer = |ours: &str| format!("model.layers.{layer}.{ours}.{suffix}");

        match (part.strip_prefix("ffn_").and_then(|rest| rest.strip_suffix("_exps")), &shape[..]) {
            (Some(matrix), &[experts, rows, inputs]) => {
                expert_matrices += experts;
                if expert_matrices > MATRICES_PER_EXPERT * MAX_EXPERTS {
                    return Err(format!("its layers have over {MAX_EXPERTS} experts in all"));
                }
                let bytes = entry.kind.as_ref().map_or(0, |kind| kind.bytes(rows * inputs));
                for expert in 0..experts {
                    let offset = entry.offset.saturating_add((expert * bytes) as u64);
                    let name = in_layer(&format!("mlp.experts.{expert}.{matrix}_proj"));
                    entries.insert(name, Entry { offset, shape: vec![rows, inputs], ..entry.clone() });
                }
            }
            _ if layer.is_empty() => _ = entries.insert(format!("{}.{suffix}", outer_name(part)), entry),
            _ => _ = entries.insert(in_layer(inner_name(family, part)), entry),
        }
    }
    Ok(entries)
}

fn outer_name(part: &str) -> &str {
    match part {
        "token_embd" => "model.embed_tokens",
        "output_norm" => "model.norm",
        "output" => "lm_head",
        other => other,
    }
}

fn inner_name<'a>(family: &str, part: &'a str) -> &'a str {
    match part {
        "attn_norm" => "input_layernorm",
        "attn_q" => "self_attn.q_proj",
        "attn_k" => "self_attn.k_proj",
        "attn_v" => "self_attn.v_proj",
        "attn_qkv" => "self_attn.qkv_proj",
        "attn_q_norm" => "self_attn.q_norm",
        "attn_k_norm" => "self_attn.k_norm",
        "attn_output" => "self_attn.o_proj",
        "ffn_norm" if family == "gemma3_text" => "pre_feedforward_layernorm",
        "ffn_norm" | "post_attention_norm" => "post_attention_layernorm",
        "post_ffw_norm" => "post_feedforward_layernorm",
        "ffn_gate_inp" => "mlp.gate",
        "ffn_gate" => "mlp.gate_proj",
        "ffn_up" if family == "phi3" => "mlp.gate_up_proj",
        "ffn_up" => "mlp.up_proj",
        "ffn_down" => "mlp.down_proj",
        other => other,
    }
}
