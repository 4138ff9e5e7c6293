//! Rope scalings, biases and tied embeddings, against transformers on a tiny checkpoint.

use aloft_checkpoint::Architecture;
use aloft_testkit::{fixture, read_json, tiny};
use aloft_types::{Kernels, Precision};
use candle_core::{Device, safetensors};
use serde_json::{Value, from_value};

use crate::{all_logits, load, relative_error};

#[test]
fn every_config_variant_gives_the_same_logits() {
    let expected: Value = read_json(&fixture("tiny-llama/expected.json"));
    let tokens = [from_value(expected["tokens"].clone()).unwrap()];
    let folder = tempfile::tempdir().unwrap();
    let all = safetensors::load(fixture("tiny-llama/model.safetensors"), &Device::Cpu).unwrap();
    for variant in expected["variants"].as_array().unwrap() {
        tiny::write_json(folder.path(), "config.json", &variant["config"]);
        let needed = Architecture::from_config(variant["config"].clone()).unwrap().tensors();
        let own = needed.iter().map(|(name, _)| (name, all[name].clone())).collect();
        safetensors::save(&own, folder.path().join("model.safetensors")).unwrap();
        let checkpoint = tiny::open(folder.path()).unwrap();
        let expected: Vec<f32> = from_value(variant["last_logits"].clone()).unwrap();
        for kernels in [Kernels::Auto, Kernels::Reference] {
            let logits = all_logits(&mut *load(&checkpoint, kernels, Precision::F32, 1), &tokens, 0);
            let error = relative_error(logits[0].last().unwrap(), &expected);
            assert!(error < 1e-4, "{kernels:?}: {error} with {}", variant["config"]);
        }
    }
}
