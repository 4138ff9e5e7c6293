//! The CUDA kernels and the backend on them, in the emulator.

use std::sync::Arc;

use aloft_checkpoint::Checkpoint;
use aloft_kernels::gpu::Launch;
use aloft_kernels::{Cpu, Heads, MatrixSource, Rows, Tier};
use aloft_models::gpu::Operation;
use aloft_models::gpu::check::{Check, TOLERANCE};
use aloft_models::load_on_gpu;
use aloft_testkit::{reference, sequence, tiny};
use aloft_types::arithmetic::{Encoding, Reach};
use aloft_types::model::{Chunk, Model};
use aloft_types::protocol::{Report, Sequence, Update};
use aloft_types::{BatchLimits, Kernels, Named, Precision, Sampling, TokenId};
use aloft_worker::Engine;
use candle_core::{DType, Tensor};
use serde_json::json;

use crate::emulator::{Emulator, sanitized, try_sanitized};
use crate::families::fixtures;
use crate::{KV_PAGES, all_logits, load, memory, relative_error};

fn cpu() -> Arc<Cpu> {
    Arc::new(Cpu::new(Tier::available()[0], 1).unwrap())
}

fn check(emulator: &Emulator) -> Check {
    Check::new(&Arc::new(emulator.gpu()), &cpu())
}

fn emulated(
    emulator: &Emulator,
    avoided: &[Operation],
    checkpoint: &Checkpoint,
    precision: Precision,
) -> Box<dyn Model> {
    load_on_gpu(emulator.gpu(), &cpu(), avoided, checkpoint, precision, &memory(checkpoint, precision)).unwrap()
}

fn sequences(lengths: &[usize], vocabulary: usize) -> Vec<Vec<TokenId>> {
    let mut random = fastrand::Rng::with_seed(4);
    lengths.iter().map(|&length| (0..length).map(|_| random.u32(..vocabulary as u32)).collect()).collect()
}

/// The worst position's, from the CPU's logits at `precision`. Where a router all but ties, rounding
/// picks another expert, so a mixture is let off a tenth of its positions.
fn error_from_cpu(model: &mut dyn Model, checkpoint: &Checkpoint, precision: Precision) -> f32 {
    let sequences = sequences(&[40, 3, 18], checkpoint.architecture.vocabulary);
    let expected = all_logits(&mut *load(checkpoint, Kernels::Auto, precision, 1), &sequences, 0).concat();
    let actual = all_logits(model, &sequences, 1).concat();
    let mut errors = Vec::from_iter(actual.iter().zip(&expected).map(|(own, cpus)| relative_error(own, cpus).abs()));
    errors.sort_by(|a, b| b.total_cmp(a));
    errors[if checkpoint.architecture.family.ends_with("moe") { errors.len() / 10 } else { 0 }]
}

/// The row of each of `count` sequences, after a step of one token at `position`.
fn write(model: &mut dyn Model, count: usize, position: usize) -> Vec<Vec<f32>> {
    let (numbers, mut rows) = (Vec::from_iter(0..KV_PAGES as u32), Vec::new());
    let chunk = |at: usize| Chunk {
        tokens: &numbers[at + position..][..1],
        start: position,
        pages: &numbers[at..=at],
        logits: 1,
    };
    model.forward(&Vec::from_iter((0..count).map(chunk)), &mut |row| rows.push(row.to_vec()), &mut || false).unwrap();
    rows
}

#[test]
fn every_kernel_passes_the_start_up_check_with_room_to_spare() {
    sanitized(|| {
        for half in [DType::BF16, DType::F16] {
            for &operation in Operation::ALL {
                let error = check(&Emulator::new(half)).error(operation).unwrap();
                assert!(error < TOLERANCE / 2.0, "{operation:?} in {half:?}: {error}");
            }
        }
    });
}

#[test]
fn attention_matches_the_reference_on_awkward_shapes() {
    sanitized(|| {
        let check = check(&Emulator::new(DType::BF16));
        let reaches = [Reach::Causal, Reach::Window(1), Reach::Window(16), Reach::Window(23), Reach::Everywhere];
        let mut reaches = reaches.into_iter().cycle();
        for dim in [8, 64, 80, 96, 128, 192, 256] {
            for (query, kv) in [(2, 2), (8, 1), (14, 2), (20, 1)] {
                let (heads, reach) = (Heads { query, kv, dim }, reaches.next().unwrap());
                let error = check.attention(heads, reach, 70).unwrap();
                assert!(error < TOLERANCE / 2.0, "{heads:?} {reach:?}: {error}");
            }
        }
    });
}

#[test]
fn a_long_context_is_split_across_blocks() {
    sanitized(|| {
        let fault = |launch: &mut Launch| assert!(launch.kernel != "decode_128" || launch.grid[2] == 32);
        let check = check(&Emulator { multiprocessors: 132, fault, ..Emulator::new(DType::BF16) });
        for (reach, length) in [(Reach::Causal, 4_099), (Reach::Window(1_000), 5_001), (Reach::Causal, 33)] {
            let error = check.attention(Heads { query: 4, kv: 1, dim: 128 }, reach, length).unwrap();
            assert!(error < TOLERANCE / 2.0, "{reach:?} over {length}: {error}");
        }
    });
}

#[test]
fn the_sanitizer_stops_a_launch_that_runs_past_its_tensors() {
    let output = try_sanitized(|| {
        let _ = check(&Emulator { fault: |launch| launch.grid[0] += 1, ..Emulator::new(DType::BF16) })
            .error(Operation::Norm);
    });
    let printed = String::from_utf8(output.expect("it ran to its end").stderr).unwrap();
    assert!(printed.contains("AddressSanitizer: heap-buffer-overflow"), "{printed}");
}

#[test]
fn each_decoder_gives_the_logits_of_the_cpu() {
    sanitized(|| {
        for (folder, _) in fixtures("logits") {
            // f16 has three more bits, and holds the weights almost as they are.
            for (half, cpus, most) in [(DType::F16, Precision::F32, 0.015), (DType::BF16, Precision::Bf16, 0.1)] {
                let checkpoint = tiny::open(&folder).unwrap();
                let mut model = emulated(&Emulator::new(half), &[], &checkpoint, Precision::Bf16);
                let error = error_from_cpu(&mut *model, &checkpoint, cpus);
                assert!(error < most, "{folder:?} {half:?}: {error}");
            }
        }
    });
}

/// The CPU rounds the inputs of these products to 8 bits too, so the two are held to f32 and not to each other.
#[test]
fn quantized_weights_lose_no_more_than_they_do_on_the_cpu() {
    sanitized(|| {
        for (folder, _) in fixtures("logits") {
            let checkpoint = tiny::open(&folder).unwrap();
            let sequences = sequences(&[40, 3, 18], checkpoint.architecture.vocabulary);
            let logits = |mut model: Box<dyn Model>| all_logits(&mut *model, &sequences, 1).concat().concat();
            let exact = logits(load(&checkpoint, Kernels::Auto, Precision::F32, 1));
            for (precision, half) in [(Precision::Q8, DType::F16), (Precision::Q4, DType::BF16)] {
                let models = [
                    emulated(&Emulator::new(half), &[], &checkpoint, precision),
                    load(&checkpoint, Kernels::Auto, precision, 1),
                ];
                let [ours, cpus] = models.map(|model| relative_error(&logits(model), &exact));
                assert!(ours < cpus * 1.2, "{folder:?} {precision:?}: {ours} beside {cpus}");
            }
        }
    });
}

#[test]
fn a_real_model_gives_the_greedy_tokens_of_transformers() {
    const TOKENS: usize = 6;
    let (checkpoint, case) = (reference::checkpoint(reference::SMALL), reference::cases(reference::SMALL).remove(0));
    sanitized(|| {
        let model = emulated(&Emulator::new(DType::BF16), &[], &checkpoint, Precision::Bf16);
        let (mut engine, mut report) = (Engine::new(model, BatchLimits::default(), KV_PAGES), Report::new());
        engine.start(sequence(0, &case.prompt_ids, TOKENS), None, &mut report);
        while engine.urgency().is_some() {
            engine.step(&mut |more| report.extend(more), &mut |_| false);
        }
        let said = report
            .iter()
            .filter_map(|(_, update)| if let Update::Token { id, .. } = update { Some(*id) } else { None });
        assert_eq!(Vec::from_iter(said), case.greedy_ids[..TOKENS]);
    });
}

#[test]
fn a_matrix_too_large_to_unpack_at_once_is_multiplied_in_parts() {
    sanitized(|| {
        let (emulator, rows, inputs) = (Emulator::new(DType::BF16), 2_090, 32_768);
        let read = |rows: std::ops::Range<usize>| {
            Ok(Rows::Values(rows.map(|row| vec![(row % 13) as f32; inputs]).collect::<Vec<_>>().concat()))
        };
        let source = MatrixSource {
            rows,
            inputs,
            encoding: Encoding::Q8,
            activation: None,
            gated: false,
            bias: None,
            read: &read,
        };
        let gpu = emulator.gpu();
        let input = Tensor::ones((65, inputs), gpu.half(), gpu.device()).unwrap();
        let product = gpu.multiply(&input, &gpu.upload(&cpu(), &source).unwrap()).unwrap().to_vec2::<f32>().unwrap();
        let expected = Vec::from_iter((0..rows).map(|row| (row % 13 * inputs) as f32));
        assert!(product.iter().all(|token| *token == expected));
        assert_eq!(*emulator.launched.lock(), ["unpack", "cublas"].repeat(2));
    });
}

#[test]
fn each_encoder_gives_the_vectors_of_the_cpu() {
    sanitized(|| {
        let texts = sequences(&[1, 20, 7], 40);
        let chunks = Vec::from_iter(texts.iter().zip([&[5][..], &[1, 3], &[0]]).map(|(tokens, pages)| Chunk {
            tokens,
            start: 0,
            pages,
            logits: 1,
        }));
        for (folder, _) in fixtures("cases") {
            let checkpoint = tiny::open(&folder).unwrap();
            let models = [
                emulated(&Emulator::new(DType::F16), &[], &checkpoint, Precision::Bf16),
                load(&checkpoint, Kernels::Auto, Precision::Bf16, 1),
            ];
            let [actual, expected] = models.map(|mut model| {
                let mut vectors = Vec::new();
                model.forward(&chunks, &mut |vector| vectors.extend(vector), &mut || false).unwrap();
                vectors
            });
            assert!(relative_error(&actual, &expected) < 0.01, "{folder:?}: {actual:?} {expected:?}");
        }
    });
}

#[test]
fn a_faulty_kernel_is_found_and_the_plain_path_takes_its_place() {
    sanitized(|| {
        // The last block of a long prompt is never computed.
        let fault = |launch: &mut Launch| {
            launch.grid[0] -= u32::from(launch.kernel.starts_with("prefill") && launch.grid[0] > 1)
        };
        let faulty = Emulator { fault, ..Emulator::new(DType::BF16) };
        let avoided = check(&faulty).failures("emulator", true);
        assert_eq!(avoided, [Operation::Attention]);

        let folder = tiny::folder(&json!({ "num_attention_heads": 8, "head_dim": 16 }), 1);
        let (checkpoint, precision) = (tiny::open(folder.path()).unwrap(), Precision::Bf16);
        let [trusting, wary] = [&[][..], &avoided].map(|avoided| {
            error_from_cpu(&mut *emulated(&faulty, avoided, &checkpoint, precision), &checkpoint, precision)
        });
        assert!((trusting.is_nan() || trusting > 0.1) && wary < 0.02, "{trusting} and {wary}");
    });
}

#[test]
fn the_plain_path_of_each_operation_fits_among_the_other_kernels() {
    sanitized(|| {
        let [even, odd] = [16, 18].map(|head_dim| {
            tiny::folder(&json!({ "model_type": "qwen3", "head_dim": head_dim, "attention_bias": true, "intermediate_size": 64 }), 2)
        });
        let each_alone = Operation::ALL.chunks(1).chain([Operation::ALL]).map(|avoided| (&even, avoided));
        for (folder, avoided) in each_alone.chain([(&odd, &[][..])]) {
            let precision =
                if avoided.contains(&Operation::QuantizedWeights) { Precision::Q8 } else { Precision::Bf16 };
            let checkpoint = tiny::open(folder.path()).unwrap();
            let error = error_from_cpu(
                &mut *emulated(&Emulator::new(DType::BF16), avoided, &checkpoint, precision),
                &checkpoint,
                precision,
            );
            assert!(error < 0.04, "{avoided:?}: {error}");
        }
    });
}

#[test]
fn launches_do_not_grow_with_the_batch_and_a_graph_gives_the_same_bits_in_one() {
    sanitized(|| {
        let (folder, emulators) = (tiny::folder(&json!({}), 3), [0, 1].map(|_| Emulator::new(DType::BF16)));
        let checkpoint = tiny::open(folder.path()).unwrap();
        let mut eager = emulated(&emulators[0], &[Operation::Graphs], &checkpoint, Precision::Bf16);
        let mut replayed = emulated(&emulators[1], &[], &checkpoint, Precision::Bf16);
        let mut launches = Vec::new();
        for (position, count) in [32, 27, 25, 1, 1, 1, 1].into_iter().enumerate() {
            if position == 5 {
                [&mut eager, &mut replayed].into_iter().for_each(|model| model.resize_cache(3).unwrap());
            }
            let (actual, expected) = (write(&mut *replayed, count, position), write(&mut *eager, count, position));
            assert!(actual == expected && actual.len() == count, "at {position}");
            launches.push(emulators.each_ref().map(|emulator| std::mem::take(&mut *emulator.launched.lock()).len()));
        }
        // Ten for each layer, and three more. A graph leaves only the product that gives the logits.
        assert_eq!(launches, [[23, 23], [23, 2], [23, 2], [23, 23], [23, 2], [23, 23], [23, 2]]);
    });
}

#[test]
fn an_engine_that_samples_on_the_device_says_what_it_would_have_on_the_host() {
    sanitized(|| {
        let (folder, emulator) = (tiny::folder(&json!({}), 5), Emulator::new(DType::BF16));
        let penalized = Sampling {
            repetition_penalty: 1.3,
            frequency_penalty: 0.4,
            logit_bias: [(7, 2.0)].into(),
            ..Sampling::greedy()
        };
        let jobs = [
            Sequence { logprobs: Some(3), score_prompt: true, ..sequence(0, &[5; 300], 6) },
            Sequence { sampling: penalized.into(), ..sequence(1, &[9, 8, 7], 12) },
            Sequence { sampling: Sampling { top_k: Some(1), ..Sampling::default() }.into(), ..sequence(2, &[1], 4) },
        ];
        let [on_host, on_device] = [&[Operation::Sampling][..], &[]].map(|avoided| {
            let model = emulated(&emulator, avoided, &tiny::open(folder.path()).unwrap(), Precision::Bf16);
            let (mut engine, mut report) =
                (Engine::new(model, BatchLimits { tokens: 280, sequences: 4 }, KV_PAGES), Report::new());
            jobs.iter().for_each(|job| engine.start(job.clone(), None, &mut report));
            while engine.urgency().is_some() {
                engine.step(&mut |more| report.extend(more), &mut |_| false);
            }
            assert_eq!(emulator.launched.lock().contains(&"sample"), avoided.is_empty());
            let (mut tokens, mut logprobs) = (Vec::new(), Vec::new());
            for (_, update) in report {
                let score = match update {
                    Update::Token { id, score } => {
                        tokens.push(id);
                        score
                    }
                    Update::PromptScore(score) => Some(score),
                    _ => None,
                };
                for (token, logprob) in
                    score.into_iter().flat_map(|score| score.top.into_iter().chain([(0, score.logprob)]))
                {
                    tokens.push(token);
                    logprobs.push(logprob);
                }
            }
            (tokens, logprobs)
        });
        assert_eq!((&on_device.0, on_device.1.len()), (&on_host.0, (299 + 6) * 4));
        assert!(relative_error(&on_device.1, &on_host.1) < 1e-5);
    });
}
