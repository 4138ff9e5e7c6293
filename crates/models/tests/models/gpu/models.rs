use std::path::PathBuf;

use aloft_emulator::{Emulator, sanitized};
use aloft_engine::Engine;
use aloft_kernels::gpu::{Launch, Variant};
use aloft_models::gpu::Operation;
use aloft_models::gpu::check::Check;
use aloft_testkit::{reference, sequence, tiny};
use aloft_types::model::{Chunk, Model};
use aloft_types::protocol::{Sequence, Update};
use aloft_types::{BatchLimits, Kernels, Named, Precision};
use candle_core::DType;
use serde_json::json;

use super::{cpu, emulated, error_from_cpu, run, sequences};
use crate::adapters::Trained;
use crate::families::fixtures;
use crate::{KV_PAGES, all_logits, load, relative_error};

/// Those that the GPU kernels run.
fn decoders() -> impl Iterator<Item = PathBuf> {
    let folders = fixtures("logits").into_iter().map(|(folder, _)| folder);
    folders.filter(|folder| tiny::open(folder).unwrap().architecture.has_gpu_kernels())
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn each_decoder_gives_the_logits_of_the_cpu() {
    sanitized(|| {
        for folder in decoders() {
            // f16 has three more bits, and holds the weights almost as they are.
            for (half, cpus, most) in [(DType::F16, Precision::F32, 0.015), (DType::BF16, Precision::Bf16, 0.1)] {
                let checkpoint = tiny::open(&folder).unwrap();
                let mut model = emulated(&Emulator::new(half), &[], &checkpoint, Precision::Bf16);
                let error = error_from_cpu(&mut *model, &checkpoint, cpus);
                // Rounding adds up over a state's positions.
                let allowance =
                    if checkpoint.architecture.stack.linear_attentions().next().is_some() { 2.0 } else { 1.0 };
                assert!(error < most * allowance, "{folder:?} {half:?}: {error}");
            }
        }
    });
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn each_adapter_gives_the_logits_of_peft() {
    sanitized(|| {
        for trained in Trained::all() {
            let checkpoint = tiny::open(&trained.base).unwrap();
            if checkpoint.architecture.has_gpu_kernels() {
                let error =
                    trained.error(&mut *emulated(&Emulator::new(DType::F16), &[], &checkpoint, Precision::Bf16));
                assert!(error < 0.03, "{:?}: {error}", trained.folder);
            }
        }
    });
}

/// The CPU rounds the inputs of these products to 8 bits too, so the two are held to f32 and not to each other.
#[test]
#[ignore = "runs in the GPU emulator"]
fn quantized_weights_lose_no_more_than_they_do_on_the_cpu() {
    sanitized(|| {
        for folder in decoders() {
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
#[ignore = "runs in the GPU emulator"]
fn a_real_model_gives_the_greedy_tokens_of_transformers() {
    const TOKENS: usize = 6;
    let (checkpoint, case) = (reference::checkpoint(reference::SMALL), reference::cases(reference::SMALL).remove(0));
    sanitized(|| {
        let model = emulated(&Emulator::new(DType::BF16), &[], &checkpoint, Precision::Bf16);
        let mut engine = Engine::new(model, BatchLimits::default(), KV_PAGES);
        let report = run(&mut engine, [sequence(0, &case.prompt_ids, TOKENS)]);
        let said = report
            .iter()
            .filter_map(|(_, update)| if let Update::Token { id, .. } = update { Some(*id) } else { None });
        assert_eq!(Vec::from_iter(said), case.greedy_ids[..TOKENS]);
    });
}

/// Every product of packed weights has the same operands, so the one that is quickest to emulate stands for them all.
#[test]
#[ignore = "runs in the GPU emulator"]
fn q8_keeps_a_real_model_within_the_quality_floor() {
    let (checkpoint, cases) = (reference::checkpoint(reference::SMALL), reference::cases(reference::SMALL));
    sanitized(|| {
        let tiled = [Variant::ProductWgmma, Variant::ProductMma].map(Operation::Variant);
        let model = emulated(
            &Emulator::new(DType::BF16),
            &[&tiled[..], &[Operation::Graphs]].concat(),
            &checkpoint,
            Precision::Q8,
        );
        let mut engine = Engine::new(model, BatchLimits { tokens: 1_024, sequences: 8 }, KV_PAGES);
        let job =
            |(id, case): (u64, &reference::Case)| Sequence { score_prompt: true, ..sequence(id, &case.scored_ids, 0) };
        let report = run(&mut engine, (0..).zip(&cases).map(job));
        let mut errors = Vec::new();
        for (id, case) in (0..).zip(&cases) {
            let own = report.iter().filter(|(owner, _)| owner.0 == id);
            let scores =
                own.filter_map(|(_, update)| if let Update::PromptScore(score) = update { Some(score) } else { None });
            errors.extend(
                scores
                    .zip(&case.scored_logprobs[1..])
                    .map(|(ours, theirs)| (f64::from(ours.logprob) - theirs.unwrap()).abs()),
            );
        }
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        println!("mean logprob error {mean:.4}");
        assert!(
            errors.len() == cases.iter().map(|case| case.scored_ids.len() - 1).sum::<usize>() && mean <= 0.075,
            "{mean}"
        );
    });
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn a_mixture_gives_the_logits_of_the_cpu_however_it_is_routed() {
    sanitized(|| {
        let experts = json!({
            "model_type": "qwen3_moe", "head_dim": 16, "num_experts": 6, "num_experts_per_tok": 2, "norm_topk_prob": true, "mlp_bias": true,
        });
        // The kernels do not take the second width.
        for (width, avoided, is_on_gpu) in [(24, &[][..], true), (25, &[], false), (24, &[Operation::Experts], false)] {
            let folder = tiny::folder(&tiny::merged(experts.clone(), &json!({ "moe_intermediate_size": width })), 7);
            let (checkpoint, emulator) = (tiny::open(folder.path()).unwrap(), Emulator::new(DType::BF16));
            let error = error_from_cpu(
                &mut *emulated(&emulator, avoided, &checkpoint, Precision::Bf16),
                &checkpoint,
                Precision::Bf16,
            );
            let launched = emulator.take_launched();
            assert!(error < 0.03, "{width} {avoided:?}: {error}");
            assert_eq!([launched.contains(&"route"), launched.contains(&"graph")], [is_on_gpu; 2]);
        }
    });
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn each_encoder_gives_the_vectors_of_the_cpu() {
    sanitized(|| {
        let texts = sequences(&[1, 20, 7], 40);
        let chunks = Vec::from_iter(texts.iter().zip([&[5][..], &[1, 3], &[0]]).map(|(tokens, pages)| Chunk {
            tokens,
            start: 0,
            pages,
            logits: 1,
            ..Chunk::default()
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
#[ignore = "runs in the GPU emulator"]
fn a_faulty_kernel_is_found_and_a_simpler_one_takes_its_place() {
    type Fault = fn(&mut Launch);
    // The last block of a launch is never computed.
    fn spoil(launch: &mut Launch, prefixes: &[&str]) {
        launch.grid[0] -=
            u32::from(prefixes.iter().any(|prefix| launch.kernel.starts_with(prefix)) && launch.grid[0] > 1);
    }
    sanitized(|| {
        let folder = tiny::folder(&json!({ "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 16 }), 1);
        let (checkpoint, precision) = (tiny::open(folder.path()).unwrap(), Precision::Bf16);
        let [wgmma, mma] = [Variant::PrefillWgmma, Variant::PrefillMma].map(Operation::Variant);
        let split = Operation::Variant(Variant::DecodeSplit);
        let faults: [(Fault, &[Operation]); 2] = [
            (|launch| spoil(launch, &["prefill_wgmma"]), &[wgmma]),
            (|launch| spoil(launch, &["prefill", "attend_64"]), &[Operation::Attention, split, mma, wgmma]),
        ];
        for (fault, expected) in faults {
            let faulty = Emulator { fault, ..Emulator::new(DType::BF16) };
            // The rest are left out only to save time.
            let untried = Operation::ALL
                .iter()
                .filter(|operation| ![Operation::Attention, split, mma, wgmma].contains(operation));
            let untried = Vec::from_iter(untried.copied());
            let avoided = Check::avoided(&faulty.gpu(), &cpu(), "emulator", &untried).unwrap().split_off(untried.len());
            assert_eq!(avoided, expected);
            let [trusting, wary] = [&[][..], &avoided].map(|avoided| {
                error_from_cpu(&mut *emulated(&faulty, avoided, &checkpoint, precision), &checkpoint, precision)
            });
            assert!((trusting.is_nan() || trusting > 0.1) && wary < 0.02, "{trusting} and {wary}");
        }
    });
}

#[test]
#[ignore = "runs in the GPU emulator"]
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
            let error = |avoided| {
                let mut model = emulated(&Emulator::new(DType::BF16), avoided, &checkpoint, precision);
                error_from_cpu(&mut *model, &checkpoint, precision)
            };
            // At q8 the CPU rounds its inputs too, so even the kernels are some way from it.
            let most = if precision == Precision::Q8 { 1.5 * error(&[]) } else { 0.04 };
            assert!(error(avoided) < most && most < 0.1, "{avoided:?}: {} beside {most}", error(avoided));
        }
    });
}
