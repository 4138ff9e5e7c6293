//! Every architecture, against transformers on tiny checkpoints that it wrote.

use std::path::{Path, PathBuf};

use aloft_checkpoint::{Checkpoint, Encodings, Hub, Role};
use aloft_testkit::{fixture, read_json, tiny};
use aloft_types::arithmetic::{Encoding, Levels};
use aloft_types::model::{Chunk, SECOND_SEGMENT};
use aloft_types::{Kernels, Precision, Source, TokenId};
use serde_json::{Value, from_value};

use crate::{all_logits, isas, load, relative_error};

/// Each folder whose expectations have `key`.
pub fn fixtures(key: &str) -> Vec<(PathBuf, Value)> {
    fixtures_in("models", key)
}

pub fn fixtures_in(parent: &str, key: &str) -> Vec<(PathBuf, Value)> {
    let folders = std::fs::read_dir(fixture(parent)).unwrap().map(|entry| entry.unwrap().path());
    let all = folders.map(|folder| (read_json::<Value>(&folder.join("expected.json")), folder));
    all.filter(|(expected, _)| !expected[key].is_null()).map(|(expected, folder)| (folder, expected)).collect()
}

/// The expected sequence runs past its sliding window, in a batch with two others.
fn batch(expected: &Value) -> Vec<Vec<TokenId>> {
    let tokens: Vec<TokenId> = from_value(expected["tokens"].clone()).unwrap();
    vec![tokens.clone(), tokens[9..].to_vec(), tokens[50..].to_vec()]
}

#[track_caller]
fn assert_logits(
    checkpoint: &Checkpoint,
    kernels: Kernels,
    precision: Precision,
    expected: &Value,
    most: f32,
    name: &Path,
) {
    let logits = all_logits(&mut *load(checkpoint, kernels, precision, 2), &batch(expected), 1);
    let positions: Vec<usize> = from_value(expected["positions"].clone()).unwrap();
    for (position, row) in positions.into_iter().zip(from_value::<Vec<Vec<f32>>>(expected["logits"].clone()).unwrap()) {
        let error = relative_error(&logits[0][position], &row);
        assert!(error < most, "{name:?} {kernels:?} {precision:?} at {position}: {error}");
    }
}

#[test]
fn each_decoder_gives_the_logits_of_transformers_from_a_new_or_an_old_config() {
    assert_eq!(fixtures("logits").len(), 31);
    for (folder, expected) in fixtures("logits") {
        let checkpoint = tiny::open(&folder).unwrap();
        for kernels in isas().into_iter().chain([Kernels::Reference]) {
            assert_logits(&checkpoint, kernels, Precision::F32, &expected, 1e-4, &folder);
        }
        let older = tempfile::tempdir().unwrap();
        std::fs::copy(folder.join("model.safetensors"), older.path().join("model.safetensors")).unwrap();
        tiny::write_json(older.path(), "config.json", &expected["config"]);
        assert_logits(&tiny::open(older.path()).unwrap(), Kernels::Auto, Precision::F32, &expected, 1e-4, &folder);
    }
}

#[test]
fn each_decoder_gives_them_from_a_gguf_file_too() {
    let with_gguf: Vec<_> =
        fixtures("logits").into_iter().filter(|(folder, _)| folder.join("model.gguf").exists()).collect();
    assert_eq!(with_gguf.len(), 22);
    for (folder, expected) in with_gguf {
        let checkpoint = Checkpoint::open(&Source::Gguf(folder.join("model.gguf")), &Hub::from_env()).unwrap();
        assert_logits(&checkpoint, Kernels::Auto, Precision::F32, &expected, 1e-4, &folder);
        assert_logits(&checkpoint, Kernels::Auto, Precision::Stored, &expected, 1e-2, &folder);
    }
}

#[test]
fn each_format_gives_the_logits_that_its_own_tools_do() {
    assert_eq!(fixtures_in("formats", "logits").len(), 13);
    for (folder, expected) in fixtures_in("formats", "logits") {
        let checkpoint = tiny::open(&folder).unwrap();
        assert_logits(&checkpoint, Kernels::Auto, Precision::F32, &expected, 1e-4, &folder);
        assert_logits(&checkpoint, Kernels::Portable, Precision::Q8, &expected, 0.1, &folder);
        // AVX2 rounds its inputs more coarsely.
        assert_logits(&checkpoint, Kernels::Auto, Precision::Q8, &expected, 0.15, &folder);
    }
}

#[test]
fn a_quantized_checkpoint_keeps_its_integers_in_as_few_bits_as_hold_them() {
    for (name, encoding) in [
        ("gptq", Encoding::Q4),
        ("awq", Encoding::Q4),
        ("compressed-int4", Encoding::Q4),
        ("compressed-int4-asymmetric", Encoding::Q4),
        ("mxfp4", Encoding::Q5),
        ("compressed-nvfp4", Encoding::Q6Halves),
        ("gptq-int8", Encoding::Q8),
        ("compressed-int8", Encoding::Q8),
    ] {
        let Checkpoint { architecture, tensors, .. } = tiny::open(&fixture("formats").join(name)).unwrap();
        let down = architecture.linears().into_iter().find(|linear| linear.role == Role::MlpOutput).unwrap();
        assert_eq!(Encodings::new(&architecture, Precision::Q8).of(down), encoding, "{name}");
        let (tensor, shape) = down.weights().next().unwrap();
        let (stored, rows) = (tensors.get(&tensor, &shape).unwrap(), 0..shape[0]);
        let values: Vec<f32> = stored.levels(rows.clone()).unwrap().iter().flat_map(Levels::values).collect();
        assert!(
            stored.has_levels_of(encoding) && relative_error(&values, &stored.values(rows).unwrap()) < 1e-6,
            "{name}"
        );
    }
}

#[test]
fn each_decoder_gives_the_same_bits_in_any_batch() {
    for (folder, expected) in fixtures("logits") {
        for kernels in isas() {
            let mut model = load(&tiny::open(&folder).unwrap(), kernels, Precision::Q8, 3);
            let alone = all_logits(&mut *model, &batch(&expected)[..1], 0).remove(0);
            assert!(
                (1..4).all(|seed| all_logits(&mut *model, &batch(&expected), seed)[0] == alone),
                "{folder:?} {kernels:?}"
            );
        }
    }
}

#[test]
fn each_encoder_gives_the_vectors_of_transformers_alone_or_in_a_batch() {
    assert_eq!(fixtures("cases").len(), 10);
    for (folder, expected) in fixtures("cases") {
        let cases = expected["cases"].as_array().unwrap();
        let list = |value: &Value| from_value::<Vec<u32>>(value.clone()).unwrap();
        let marked = |case: &Value| {
            list(&case["tokens"])
                .iter()
                .zip(list(&case["segments"]))
                .map(|(id, segment)| id | (segment * SECOND_SEGMENT))
                .collect()
        };
        let texts: Vec<Vec<TokenId>> = cases.iter().map(marked).collect();
        let pages: [&[u32]; 3] = [&[5], &[1], &[4, 0, 2, 3, 6, 7, 8, 9, 10, 11]];
        let chunks: Vec<_> = texts
            .iter()
            .zip(pages)
            .map(|(tokens, pages)| Chunk { tokens, start: 0, pages, logits: 1, ..Chunk::default() })
            .collect();
        for kernels in isas().into_iter().chain([Kernels::Reference]) {
            let (mut model, mut rows) = (load(&tiny::open(&folder).unwrap(), kernels, Precision::F32, 2), Vec::new());
            for step in [&chunks[..]].into_iter().chain(chunks.chunks(1)) {
                model.forward(step, &mut |row| rows.push(row.to_vec()), &mut || false).unwrap();
            }
            assert_eq!(rows[..3], rows[3..]);
            for (row, case) in rows.iter().zip(cases) {
                let error = relative_error(row, &from_value::<Vec<f32>>(case["vector"].clone()).unwrap());
                assert!(error < 2e-4, "{folder:?} {kernels:?}: {error}");
            }
        }
    }
}
