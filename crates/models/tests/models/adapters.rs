//! LoRA adapters, against PEFT on ones that it trained.

use std::path::PathBuf;

use aloft_checkpoint::{Checkpoint, Hub};
use aloft_testkit::{fixture, read_json, tiny};
use aloft_types::model::Model;
use aloft_types::{Kernels, Precision, Source, TokenId};
use serde_json::{Value, from_value};

use crate::families::fixtures_in;
use crate::{adapted_logits, all_logits, isas, load, relative_error};

pub struct Trained {
    pub folder: PathBuf,
    pub base: PathBuf,
    expected: Value,
    tokens: Vec<TokenId>,
}

impl Trained {
    pub fn all() -> Vec<Self> {
        let read = |(folder, expected): (PathBuf, Value)| {
            let base = fixture("models").join(expected["base"].as_str().unwrap());
            let tokens = from_value(read_json::<Value>(&base.join("expected.json"))["tokens"].take()).unwrap();
            Self { folder, base, expected, tokens }
        };
        let all = Vec::from_iter(fixtures_in("adapters", "logits").into_iter().map(read));
        assert_eq!(all.len(), 7);
        all
    }

    /// The worst position's, in a batch with a sequence that has no adapter.
    pub fn error(&self, model: &mut dyn Model) -> f32 {
        let adapter = model.adapter_loader().unwrap()(&self.folder).unwrap();
        let logits = adapted_logits(model, &[self.tokens.clone(), self.tokens.clone()], &[adapter], 1);
        let positions: Vec<usize> = from_value(self.expected["positions"].clone()).unwrap();
        let rows: Vec<Vec<f32>> = from_value(self.expected["logits"].clone()).unwrap();
        let worst = |own: &[Vec<f32>]| {
            positions.iter().zip(&rows).map(|(&at, row)| relative_error(&own[at], row)).max_by(f32::total_cmp).unwrap()
        };
        assert!(worst(&logits[1]) > 0.3, "the base alone gives PEFT's logits");
        worst(&logits[0])
    }
}

#[test]
fn each_adapter_gives_the_logits_of_peft_on_safetensors_and_on_gguf() {
    for trained in Trained::all() {
        let checkpoint = tiny::open(&trained.base).unwrap();
        let gguf = Checkpoint::open(&Source::Gguf(trained.base.join("model.gguf")), &Hub::from_env()).unwrap();
        let mut settings = vec![(&checkpoint, Kernels::Reference, Precision::F32, 1e-4)];
        for kernels in isas() {
            settings.push((&checkpoint, kernels, Precision::F32, 1e-4));
            settings.extend([Precision::Bf16, Precision::Q8].map(|precision| (&checkpoint, kernels, precision, 0.15)));
        }
        for (checkpoint, kernels, precision, most) in settings {
            let error = trained.error(&mut *load(checkpoint, kernels, precision, 2));
            assert!(error < most, "{:?} {kernels:?} {precision:?}: {error}", trained.folder);
        }

        let mut model = load(&gguf, Kernels::Auto, Precision::F32, 2);
        if trained.folder.ends_with("linear-attention") {
            let error = model.adapter_loader().unwrap()(&trained.folder).unwrap_err().to_string();
            assert!(error.contains("linear_attn") && error.contains("does not support"), "{error}");
        } else {
            assert!(trained.error(&mut *model) < 1e-4, "{:?}", trained.folder);
        }
    }
}

#[test]
fn a_sequence_gets_the_same_bits_alone_and_beside_other_adapters() {
    let trained = Vec::from_iter(Trained::all().into_iter().filter(|own| own.base.ends_with("llama-gguf")));
    let (checkpoint, tokens) = (tiny::open(&trained[0].base).unwrap(), &trained[0].tokens);
    for (kernels, precision) in isas().into_iter().flat_map(|isa| [(isa, Precision::Q4), (isa, Precision::F32)]) {
        let [mut alone, mut crowded] = [1, 2].map(|threads| load(&checkpoint, kernels, precision, threads));
        let loader = alone.adapter_loader().unwrap();
        let mut adapters = Vec::from_iter(trained.iter().map(|own| loader(&own.folder).unwrap()));
        for seed in 0..3 {
            adapters.rotate_left(1);
            let together = adapted_logits(&mut *crowded, &vec![tokens.clone(); 3], &adapters[..2], seed);
            let own = std::slice::from_ref(tokens);
            assert!(together[1] == adapted_logits(&mut *alone, own, &adapters[1..], 9)[0], "{kernels:?} {precision:?}");
            assert!(together[2] == all_logits(&mut *alone, own, 9)[0], "{kernels:?} {precision:?}");
        }
    }
}
