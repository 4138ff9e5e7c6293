use std::fs;
use std::path::Path;

use aloft_checkpoint::{Hub, Manifest};
use aloft_testkit::tiny;
use aloft_types::Source;
use serde_json::{Map, json};

fn refusal(folder: &Path) -> String {
    tiny::open(folder).err().expect("it should be refused").to_string()
}

#[test]
fn only_the_shards_that_the_index_names_are_read() {
    let folder = tiny::folder(&json!({}), 0);
    let path = |name| folder.path().join(name);
    let tensors: Vec<_> = tiny::open(folder.path()).unwrap().architecture.tensors().collect();
    let mut weight_map = Map::new();
    for (name, tensors) in ["a.safetensors", "b.safetensors"].into_iter().zip([&tensors[..5], &tensors[5..]]) {
        tiny::write_weights(&path(name), tensors, 1);
        weight_map.extend(tensors.iter().map(|(tensor, _)| (tensor.clone(), name.into())));
    }
    tiny::write_json(folder.path(), "model.safetensors.index.json", &json!({ "weight_map": weight_map }));
    fs::write(path("model.safetensors"), "a stray file").unwrap();
    tiny::open(folder.path()).unwrap();

    let whole = fs::read(path("b.safetensors")).unwrap();
    for length in [0, 20, whole.len() - 1] {
        fs::write(path("b.safetensors"), &whole[..length]).unwrap();
        assert!(refusal(folder.path()).contains("b.safetensors: it is truncated"));
    }
    fs::write(path("b.safetensors"), "version https://git-lfs.github.com/spec/v1").unwrap();
    assert!(refusal(folder.path()).contains("git lfs pull"));
    fs::remove_file(path("b.safetensors")).unwrap();
    assert!(refusal(folder.path()).contains("b.safetensors: this file is missing"));

    tiny::write_json(
        folder.path(),
        "model.safetensors.index.json",
        &json!({ "weight_map": { "x": "../a.safetensors" } }),
    );
    assert!(refusal(folder.path()).contains("not a file beside the index"));
}

#[test]
fn a_config_that_cannot_run_is_refused_by_name() {
    let folder = tiny::folder(&json!({ "tie_word_embeddings": true }), 0);
    for (changes, complaint) in [
        (json!({ "model_type": "gpt2" }), "`gpt2` architecture is not supported"),
        (json!({ "rope_scaling": { "rope_type": "longrope" } }), "`longrope` rope scaling is not supported"),
        (json!({ "rope_scaling": { "type": "linear" } }), "needs `factor`"),
        (json!({ "rope_theta": 0 }), "no usable frequencies"),
        (json!({ "hidden_act": "gelu" }), "`gelu` activation"),
        (json!({ "quantization_config": {} }), "already quantized"),
        (json!({ "num_attention_heads": 0 }), "`num_attention_heads` is 0"),
        (json!({ "num_attention_heads": 4, "num_key_value_heads": 3 }), "cannot share"),
        (json!({ "hidden_size": "wide" }), "hidden_size: invalid type"),
        (json!({ "intermediate_size": 64 }), "gate_proj.weight` has shape [48, 32]"),
        (json!({ "tie_word_embeddings": false }), "no tensor `lm_head.weight`"),
    ] {
        tiny::write_json(folder.path(), "config.json", &tiny::config(&changes));
        assert!(refusal(folder.path()).contains(complaint), "{}", refusal(folder.path()));
    }
}

#[test]
fn identity_follows_contents_not_place() {
    let identity = |folder: &Path| Manifest::of(&Source::Folder(folder.into()), &Hub::from_env()).unwrap().identity;
    let [first, same, other_weights] = [0, 0, 1].map(|seed| tiny::folder(&json!({}), seed));
    assert_eq!(identity(first.path()), identity(same.path()));
    assert_ne!(identity(first.path()), identity(other_weights.path()));
    fs::write(same.path().join("chat_template.jinja"), "another template").unwrap();
    assert_ne!(identity(first.path()), identity(same.path()));
}
