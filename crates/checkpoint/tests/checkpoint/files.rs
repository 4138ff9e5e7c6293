use std::fs;
use std::path::Path;

use aloft_checkpoint::{Body, Checkpoint, Hub, Manifest, Pooling, Stage};
use aloft_testkit::{fixture, tiny};
use aloft_types::Source;
use serde_json::{Map, json};

fn refusal(folder: &Path) -> String {
    tiny::open(folder).err().expect("it should be refused").to_string()
}

#[test]
fn only_the_shards_that_the_index_names_are_read() {
    let folder = tiny::folder(&json!({}), 0);
    let path = |name| folder.path().join(name);
    let tensors: Vec<_> = tiny::open(folder.path()).unwrap().architecture.tensors();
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
    let tied = json!({ "tie_word_embeddings": true });
    let folder = tiny::folder(&tied, 0);
    for (changes, complaint) in [
        (json!({ "model_type": "gpt2" }), "`gpt2` architecture is not supported"),
        (json!({ "model_type": "deepseek_v3" }), "set `engine = \"vllm\"`"),
        (json!({ "rope_scaling": { "rope_type": "spiral" } }), "it has `spiral` rope scaling"),
        (json!({ "rope_scaling": { "rope_type": "longrope" } }), "needs 8 numbers in `short_factor`"),
        (json!({ "model_type": "mistral", "sliding_window": 0 }), "`sliding_window` is 0"),
        (json!({ "model_type": "qwen3_moe", "num_experts": 4 }), "`num_experts_per_tok` is 8"),
        (json!({ "model_type": "qwen3_moe", "num_experts": 1024, "num_hidden_layers": 1024 }), "experts in all"),
        (json!({ "rope_scaling": { "type": "linear" } }), "needs `factor`"),
        (json!({ "rope_theta": 0 }), "no usable frequencies"),
        (json!({ "hidden_act": "relu" }), "`relu` activation"),
        (json!({ "quantization_config": { "quant_method": "bitsandbytes" } }), "bitsandbytes"),
        (json!({ "num_attention_heads": 0 }), "`num_attention_heads` is 0"),
        (json!({ "num_attention_heads": 4, "num_key_value_heads": 3 }), "cannot share"),
        (json!({ "hidden_size": "wide" }), "hidden_size: invalid type"),
        (json!({ "intermediate_size": 64 }), "gate_proj.weight` has shape [48, 32]"),
        (json!({ "tie_word_embeddings": false }), "no tensor `lm_head.weight`"),
    ] {
        tiny::write_json(folder.path(), "config.json", &tiny::merged(tiny::config(&tied), &changes));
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

#[test]
fn an_encoder_is_pooled_as_its_files_say() {
    let folder = tiny::folder(&json!({ "model_type": "bert", "num_key_value_heads": null }), 0);
    fs::create_dir(folder.path().join("1_Pooling")).unwrap();
    let output = |last_module: &str, pooling| {
        let modules = ["Transformer", "Pooling", last_module]
            .map(|kind| json!({ "type": format!("sentence_transformers.models.{kind}") }));
        tiny::write_json(folder.path(), "modules.json", &json!(modules));
        tiny::write_json(folder.path(), "1_Pooling/config.json", &pooling);
        let Body::Encoder(encoder) = tiny::open(folder.path()).map_err(|error| error.to_string())?.architecture.body
        else {
            panic!()
        };
        Ok::<_, String>((encoder.readout.pooling, encoder.readout.stages))
    };
    let flags = json!({ "pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false, "include_prompt": true });
    assert_eq!(output("Normalize", flags.clone()), Ok((Pooling::First, vec![Stage::Normalize])));
    assert_eq!(output("Transformer", json!({ "pooling_mode": "max" })), Ok((Pooling::Max, vec![])));
    assert!(output("LSTM", flags).unwrap_err().contains("`LSTM` module"));
    assert!(output("Normalize", json!({ "pooling_mode": ["mean", "max"] })).unwrap_err().contains("must choose one"));

    output("Normalize", json!({ "pooling_mode": "max" })).unwrap();
    tiny::write_json(folder.path(), "sentence_bert_config.json", &json!({ "max_seq_length": 20 }));
    assert_eq!(tiny::open(folder.path()).unwrap().architecture.max_context, 20);
}

#[test]
fn a_damaged_gguf_is_refused_by_name_and_never_panics() {
    let (whole, folder) =
        (fs::read(fixture("models/qwen3_moe-gguf/model.gguf")).unwrap(), tempfile::tempdir().unwrap());
    let (path, mut random) = (folder.path().join("m.gguf"), fastrand::Rng::with_seed(8));
    let open = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        Manifest::of(&Source::Gguf(path.clone()), &Hub::from_env())
            .and(Checkpoint::open(&Source::Gguf(path.clone()), &Hub::from_env()))
            .err()
    };
    let replaced = |old: &str, new: &str| {
        let at = whole.windows(old.len()).position(|bytes| bytes == old.as_bytes()).unwrap();
        [&whole[..at], new.as_bytes(), &whole[at + old.len()..]].concat()
    };
    assert!(open(&whole).is_none());
    for (bytes, complaint) in [
        (whole[..500].to_vec(), "m.gguf: it is truncated"),
        (whole[..whole.len() - 40].to_vec(), "m.gguf: it is truncated"),
        (b"<html>Not found</html>".to_vec(), "not a GGUF file"),
        (b"version https://git-lfs".to_vec(), "git lfs pull"),
        (replaced("qwen3moe", "deepseek"), "`deepseek` architecture is not supported"),
        (replaced("attn_k.weight", "attn_x.weight"), "no tensor `model.layers.0.self_attn.k_proj.weight`"),
    ] {
        assert!(open(&bytes).unwrap().to_string().contains(complaint), "{}", open(&bytes).unwrap());
    }
    let mut refused = 0;
    for _ in 0..600 {
        let mut bytes = whole.clone();
        bytes[random.usize(..2_700)] = random.choice([0, 1, 127, 255]).unwrap();
        refused += usize::from(open(&bytes).is_some());
    }
    assert!(refused > 200);
}
