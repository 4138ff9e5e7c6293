//! One name for each tensor, whichever family or version of transformers saved it.

/// A model that was saved within a larger one has one of these.
const PREFIXES: [&str; 4] = ["bert.", "roberta.", "mpnet.", "language_model."];
/// A model that was saved with no head lacks `model.` before these.
const BARE: [&str; 7] =
    ["layers.", "embed_tokens", "norm.", "per_layer_", "final_norm.", "embeddings.tok_embeddings.", "embeddings.norm."];
const SPELLINGS: [(&str, &str); 16] = [
    ("model.language_model.", "model."),
    ("Norm.gamma", "Norm.weight"),
    ("Norm.beta", "Norm.bias"),
    // Mixtral
    (".block_sparse_moe.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
    // Granite 4
    (".shared_mlp.input_linear.", ".mlp.gate_up_proj."),
    (".shared_mlp.output_linear.", ".mlp.down_proj."),
    // Qwen3-Next
    (".shared_expert.", ".shared_experts."),
    // gpt-oss
    (".mlp.router.", ".mlp.gate."),
    // Gemma 4
    (".router.proj.", ".mlp.gate."),
    (".router.scale", ".mlp.gate_norm.weight"),
    (".router.per_expert_scale", ".mlp.per_expert_scale"),
    (".mlp.experts.", ".experts."),
    (".experts.", ".mlp.experts."),
];
/// Parts of the names of tensors for images and sound, for predicting further tokens, for rope, and for quantizing
/// activations and the KV cache.
#[rustfmt::skip]
const SKIPPED: [&str; 15] = [
    "vision", "visual.", "audio", "multi_modal_projector.", "mtp.", "inv_freq", "rope_freqs.", "rope_factors_", ".input_scale",
    ".input_global_scale", ".input_zero_point", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale",
];

pub fn plain(name: &str) -> String {
    let name = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
    let prefix = if BARE.iter().any(|start| name.starts_with(start)) { "model." } else { "" };
    let respell = |name: String, (theirs, ours): &(&str, &str)| {
        if name.contains(theirs) { name.replace(theirs, ours) } else { name }
    };
    SPELLINGS.iter().fold(format!("{prefix}{name}"), respell)
}

pub fn is_skipped(name: &str) -> bool {
    SKIPPED.iter().any(|part| name.contains(part))
}
