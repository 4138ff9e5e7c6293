//! What the host asks of the GPU, and when.

use std::sync::atomic::Ordering::Relaxed;

use aloft_checkpoint::Allotment;
use aloft_emulator::{Emulator, sanitized};
use aloft_engine::Engine;
use aloft_models::gpu::Operation;
use aloft_models::load_on_gpu;
use aloft_testkit::{CHEAP_ROWS, drafts, sequence, ticking_clock, tiny};
use aloft_types::model::{Chunk, Model};
use aloft_types::protocol::{Report, Sequence, Update};
use aloft_types::{BatchLimits, Precision, Sampling};
use candle_core::DType;
use serde_json::json;

use super::{cpu, emulated, run};
use crate::{KV_PAGES, memory, relative_error};

/// The row of each of `count` sequences, after a step of one token at `position`.
fn decode(model: &mut dyn Model, count: usize, position: usize) -> Vec<Vec<f32>> {
    let (numbers, mut rows) = (Vec::from_iter(0..KV_PAGES as u32), Vec::new());
    let chunk = |at: usize| Chunk {
        tokens: &numbers[at + position..][..1],
        start: position,
        pages: &numbers[at..=at],
        logits: 1,
        ..Chunk::default()
    };
    model.forward(&Vec::from_iter((0..count).map(chunk)), &mut |row| rows.push(row.to_vec()), &mut || false).unwrap();
    rows
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn graphs_are_recorded_at_load_outlast_a_resize_and_give_the_same_bits() {
    sanitized(|| {
        let mixture = json!({ "model_type": "qwen3_moe", "head_dim": 16, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8 });
        // For each layer of a Llama there are ten launches, and four more for a mixture. Then there are three for the
        // step.
        for (config, eager_launches) in [(json!({}), 23), (mixture, 31)] {
            let (folder, emulators) = (tiny::folder(&config, 3), [0, 1].map(|_| Emulator::new(DType::BF16)));
            let checkpoint = tiny::open(folder.path()).unwrap();
            let memory =
                Allotment { batch: BatchLimits { tokens: 256, sequences: 30 }, ..memory(&checkpoint, Precision::Bf16) };
            let mut eager = emulated(&emulators[0], &[Operation::Graphs], &checkpoint, Precision::Bf16);
            let mut replayed =
                load_on_gpu(emulators[1].gpu(), &cpu(), &[], &checkpoint, Precision::Bf16, &memory).unwrap();
            let recordings = emulators
                .each_ref()
                .map(|emulator| emulator.take_launched().iter().filter(|&&name| name == "record").count());
            assert_eq!(recordings, [0, [1, 2, 4, 8, 16, 24, 30].len()]);

            for (position, count) in [30, 27, 25, 3, 1, 1, 1].into_iter().enumerate() {
                if position == 4 {
                    [&mut eager, &mut replayed].into_iter().for_each(|model| model.resize_cache(3).unwrap());
                    assert_eq!(emulators.each_ref().map(Emulator::take_launched), [["trim"]; 2]);
                }
                // A graph that fails to launch costs no step, and is not tried again.
                emulators[1].refuses_graphs.store(position == 5, Relaxed);
                let (actual, expected) =
                    (decode(&mut *replayed, count, position), decode(&mut *eager, count, position));
                assert!(actual == expected && actual.len() == count, "at {position}");
                // A graph leaves only the product that gives the logits.
                let launches = emulators.each_ref().map(|emulator| emulator.take_launched().len());
                assert_eq!(launches, [eager_launches, if position < 5 { 2 } else { eager_launches }], "at {position}");
            }
        }
    });
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn the_next_step_is_on_the_gpu_before_the_host_waits_for_this_one() {
    sanitized(|| {
        let (folder, emulator) = (tiny::folder(&json!({}), 5), Emulator::new(DType::BF16));
        let [(overlapped, launched), (in_turn, _)] = [true, false].map(|may_overlap| {
            let model = emulated(&emulator, &[], &tiny::open(folder.path()).unwrap(), Precision::Bf16);
            let mut engine = Engine::new(model, BatchLimits { tokens: 256, sequences: 2 }, KV_PAGES);
            engine.allow_overlap(may_overlap);
            emulator.take_launched();
            let sampling = Sampling { frequency_penalty: 1.0, ..Sampling::default() }.into();
            let mut report =
                run(&mut engine, [Sequence { sampling, ..sequence(0, &[9, 8, 7], 4) }, sequence(1, &[1; 14], 4)]);
            report.retain(|(_, update)| matches!(update, Update::Token { .. }));
            let mut launched = emulator.take_launched();
            launched.retain(|name| ["sample_radix", "fill_tokens", "graph", "wait"].contains(name));
            (report, launched)
        });
        assert_eq!((&overlapped, overlapped.len()), (&in_turn, 8));
        let each_step = ["sample_radix", "fill_tokens", "graph", "wait"];
        assert_eq!(launched, [&each_step.repeat(3)[..], &["sample_radix", "wait"]].concat());
    });
}

#[test]
#[ignore = "runs in the GPU emulator"]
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
            let report =
                run(&mut Engine::new(model, BatchLimits { tokens: 280, sequences: 4 }, KV_PAGES), jobs.clone());
            assert_eq!(emulator.launched.lock().contains(&"sample_radix"), avoided.is_empty());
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

#[test]
#[ignore = "runs in the GPU emulator"]
fn drafts_are_checked_on_the_gpu_and_leave_the_answer_as_it_was() {
    sanitized(|| {
        let folder = tiny::folder(&json!({}), 3);
        let model = emulated(&Emulator::new(DType::F16), &[], &tiny::open(folder.path()).unwrap(), Precision::Bf16);
        let mut engine = Engine::new(model, BatchLimits::default(), KV_PAGES).with_clock(ticking_clock());
        engine.speculate(CHEAP_ROWS, None);
        let [plain, _, repeated] = [false, true, true].map(|may_speculate| {
            run(&mut engine, [Sequence { may_speculate, may_be_remembered: true, ..sequence(0, &[1, 2, 3], 24) }])
        });
        let tokens = |report: &Report| {
            Vec::from_iter(report.iter().filter(|(_, update)| matches!(update, Update::Token { .. })).cloned())
        };
        assert_eq!(tokens(&repeated), tokens(&plain));
        assert!(drafts(&plain).0 == 0 && drafts(&repeated).1 >= 12, "{:?}", drafts(&repeated));
    });
}
