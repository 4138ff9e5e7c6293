//! Every ISA that this CPU runs, against the plain candle path.

use std::sync::Arc;

use aloft_checkpoint::{Checkpoint, Hub};
use aloft_kernels::PackedFile;
use aloft_models::Compute;
use aloft_testkit::tiny;
use aloft_types::model::{Chunk, Pass};
use aloft_types::{Kernels, Precision, Source, TokenId};
use candle_core::Device;
use serde_json::{Value, json};

use crate::{all_logits, isas, load, memory, relative_error};

/// Sizes that miss the kernels' blocks, tiles and vectors in every way.
fn awkward_configs() -> impl Iterator<Item = Value> {
    [(33, 17, 1, 1, 2), (50, 100, 7, 1, 18), (64, 96, 6, 2, 64), (70, 31, 4, 4, 80), (40, 65, 4, 2, 128)]
        .into_iter()
        .map(|(hidden, wide, heads, kv_heads, head_dim)| {
            json!({
                "hidden_size": hidden, "intermediate_size": wide, "num_attention_heads": heads,
                "num_key_value_heads": kv_heads, "head_dim": head_dim, "attention_bias": hidden == 50,
                "mlp_bias": hidden == 70, "tie_word_embeddings": hidden == 64,
            })
        })
}

fn sequences() -> Vec<Vec<TokenId>> {
    let mut random = fastrand::Rng::with_seed(6);
    [1, 16, 33, 150].map(|length| (0..length).map(|_| random.u32(..tiny::VOCABULARY as u32)).collect()).into()
}

#[test]
fn each_isa_agrees_with_the_reference() {
    for config in awkward_configs() {
        let folder = tiny::folder(&config, 1);
        let checkpoint = tiny::open(folder.path()).unwrap();
        let mut reference =
            aloft_models::load_plain(&checkpoint, Device::Cpu, &memory(&checkpoint, Precision::F32)).unwrap();
        let expected = all_logits(&mut *reference, &sequences(), 0).concat();
        for kernels in isas() {
            let logits =
                |precision| all_logits(&mut *load(&checkpoint, kernels, precision, 2), &sequences(), 1).concat();
            for (row, (actual, expected)) in logits(Precision::F32).iter().zip(&expected).enumerate() {
                let error = relative_error(actual, expected);
                assert!(error < 1e-5, "{kernels:?} f32, row {row}: {error} with {config}");
            }
            // This allows for rounding. The kernels' own tests pin the arithmetic exactly.
            for (precision, most) in [(Precision::Bf16, 0.02), (Precision::Q8, 0.05), (Precision::Q4, 0.3)] {
                let error = relative_error(&logits(precision).concat(), &expected.concat());
                assert!(error < most, "{kernels:?} {precision:?}: {error} with {config}");
            }
        }
    }
}

#[test]
#[ignore = "slow"]
fn bits_do_not_depend_on_the_batch_the_pages_or_the_threads() {
    let bits = |logits: Vec<Vec<Vec<f32>>>| logits.concat().concat().into_iter().map(f32::to_bits).collect::<Vec<_>>();
    let tuned = isas().into_iter().flat_map(|kernels| Precision::CONVERSIONS.map(|precision| (kernels, precision)));
    for (kernels, precision) in tuned.chain([(Kernels::Reference, Precision::F32)]) {
        for config in awkward_configs() {
            let folder = tiny::folder(&config, 2);
            let checkpoint = tiny::open(folder.path()).unwrap();
            let expected = bits(all_logits(&mut *load(&checkpoint, kernels, precision, 1), &sequences(), 0));
            // One model for all three runs, so later ones find stale data in their pages.
            let mut model = load(&checkpoint, kernels, precision, 3);
            for seed in 1..4 {
                assert!(
                    bits(all_logits(&mut *model, &sequences(), seed)) == expected,
                    "{kernels:?} {precision:?} {config}"
                );
            }
        }
    }
}

#[test]
fn a_cache_that_is_resized_keeps_the_pages_that_stay() {
    let (folder, tokens) = (tiny::folder(&json!({}), 3), &sequences()[2]);
    for kernels in [Kernels::Auto, Kernels::Reference] {
        let [resized, undisturbed] = [&[3, 2_000, 5][..], &[]].map(|sizes| {
            let (mut model, mut last) =
                (load(&tiny::open(folder.path()).unwrap(), kernels, Precision::F32, 1), Vec::new());
            let chunk = |tokens, start| [Chunk { tokens, start, pages: &[2, 0, 1], logits: 1, ..Chunk::default() }];
            model.forward(&chunk(&tokens[..32], 0), &mut |_| (), &mut || false).unwrap();
            sizes.iter().for_each(|&pages| model.resize_cache(pages).unwrap());
            model.forward(&chunk(&tokens[32..], 32), &mut |row| last = row.to_vec(), &mut || false).unwrap();
            last
        });
        assert_eq!(resized, undisturbed);
    }
}

#[test]
fn a_step_that_is_suspended_at_every_layer_gives_the_same_bits_and_is_forgotten_by_the_next() {
    let (folder, tokens) = (tiny::folder(&json!({}), 3), &sequences()[2]);
    let mut model = load(&tiny::open(folder.path()).unwrap(), Kernels::Auto, Precision::Q8, 1);
    let chunk = |tokens| [Chunk { tokens, start: 0, pages: &[2, 0, 1], logits: 1, ..Chunk::default() }];
    let (mut whole, mut resumed, mut checks) = (Vec::new(), Vec::new(), 0);
    let mut after_each_layer = || {
        checks += 1;
        checks % 2 == 0
    };
    assert_eq!(model.forward(&chunk(&tokens[1..]), &mut |_| (), &mut after_each_layer).unwrap(), Pass::Suspended);
    model.forward(&chunk(tokens), &mut |row| whole = row.to_vec(), &mut || false).unwrap();

    let mut pass = model.forward(&chunk(tokens), &mut |_| (), &mut after_each_layer).unwrap();
    for _ in 0..10 {
        if pass == Pass::Suspended {
            pass = model.resume(&chunk(tokens), &mut |row| resumed = row.to_vec(), &mut after_each_layer).unwrap();
        }
    }
    assert!(pass == Pass::Complete && resumed == whole);
}

#[test]
fn packed_weights_are_read_back_in_place_of_the_checkpoint_and_a_cut_file_is_made_up_for() {
    for (config, precision) in awkward_configs().zip([Precision::Q8, Precision::Q4, Precision::Bf16]) {
        let (folder, compute) = (tempfile::tempdir().unwrap(), Compute::new(isas()[0], 2).unwrap());
        let path = folder.path().join("weights.packed");
        let logits = || {
            let weights = tiny::folder(&config, 0);
            let checkpoint = Checkpoint::open(&Source::Folder(weights.path().into()), &Hub::from_env()).unwrap();
            let packed = Arc::new(PackedFile::open(path.clone(), true).unwrap());
            let model =
                compute.load_with(&checkpoint, precision, &memory(&checkpoint, precision), Some(packed.clone()));
            packed.keep().unwrap();
            all_logits(&mut *model.unwrap(), &sequences()[..2], 0)
        };
        let first = logits();
        assert_eq!(logits(), first);
        let bytes = std::fs::read(&path).unwrap();
        std::fs::write(&path, &bytes[..bytes.len() / 2]).unwrap();
        assert_eq!(logits(), first);
        std::fs::write(&path, vec![0; bytes.len()]).unwrap();
        assert_ne!(logits(), first);
    }
}
