//! Files that would load and give wrong answers, if any part of them were passed over.

use std::fs;

use aloft_checkpoint::{Body, Checkpoint};
use aloft_testkit::tiny;
use aloft_types::Task;
use serde_json::{Value, json};

/// The tiny tied model, with one more tensor and these changes to its config.
fn open(changes: &Value, tensor: Option<(&str, &[usize])>) -> Result<Checkpoint, String> {
    let tied = json!({ "tie_word_embeddings": true });
    let folder = tiny::folder(&tied, 0);
    let mut tensors = tiny::open(folder.path()).unwrap().architecture.tensors();
    tensors.extend(tensor.map(|(name, shape)| (name.into(), shape.into())));
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    tiny::write_weights(&folder.path().join("model.safetensors"), &tensors, 1);
    tiny::write_json(folder.path(), "config.json", &tiny::merged(tiny::config(&tied), changes));
    tiny::open(folder.path()).map_err(|error| error.to_string())
}

#[test]
fn an_unknown_tensor_stops_the_load_unless_text_never_goes_through_it() {
    for name in ["model.layers.0.self_attn.q_proj.bias", "model.layers.0.self_attn.gate.weight", "model.extra.weight"] {
        let refusal = open(&json!({}), Some((name, &[32]))).err().unwrap();
        assert!(
            refusal.contains(&format!("the tensor `{name}`")) && refusal.contains("engine = \"vllm\""),
            "{refusal}"
        );
    }
    for name in ["model.layers.0.self_attn.rotary_emb.inv_freq", "vision_tower.patch.weight", "mtp.norm.weight"] {
        assert_eq!(open(&json!({}), Some((name, &[32]))).err(), None);
    }
}

#[test]
fn a_head_that_differs_from_the_embedding_is_used_though_the_config_says_tied() {
    let has_head =
        |checkpoint: &Checkpoint| matches!(&checkpoint.architecture.body, Body::Decoder(own) if own.head.is_some());
    let tied = open(&json!({}), None).unwrap();
    let merged = open(&json!({}), Some(("lm_head.weight", &[tied.architecture.vocabulary, 32]))).unwrap();
    assert_eq!([has_head(&tied), has_head(&merged)], [false, true]);
}

#[test]
fn a_key_that_transformers_does_not_read_for_the_family_is_only_noted() {
    let changes = json!({ "final_logit_softcapping": 30, "attention_dropout": 0.1, "my_note": "x", "my_flag": false });
    let architecture = open(&changes, None).unwrap().architecture;
    assert_eq!(architecture.ignored_keys, ["final_logit_softcapping", "my_note"]);
    assert!(matches!(architecture.body, Body::Decoder(decoder) if decoder.logit_cap.is_none()));
}

#[test]
fn a_decoder_saved_for_another_task_is_served_as_that_or_refused() {
    let scorer = json!({ "architectures": ["LlamaForSequenceClassification"], "id2label": { "0": "score" } });
    assert_eq!(open(&scorer, Some(("score.weight", &[1, 32]))).unwrap().architecture.task(), Task::Rerank);
    assert_eq!(open(&json!({ "architectures": ["LlamaModel"] }), None).unwrap().architecture.task(), Task::Embed);
    for (changes, complaint) in [
        (json!({ "architectures": ["LlamaForTokenClassification"] }), "saved as `LlamaForTokenClassification`"),
        (tiny::merged(scorer, &json!({ "id2label": { "0": "no", "1": "yes" } })), "several labels"),
        (json!({ "is_causal": false }), "`is_causal`"),
    ] {
        let refusal = open(&changes, None).err().unwrap();
        assert!(refusal.contains(complaint), "{refusal}");
    }
}
