use aloft_emulator::{Emulator, sanitized, try_sanitized};
use aloft_kernels::gpu::{Features, Launch, Variant};
use aloft_kernels::{Heads, MatrixSource, Rows};
use aloft_models::gpu::Operation;
use aloft_models::gpu::check::{Check, TOLERANCE};
use aloft_types::arithmetic::{Encoding, Reach};
use aloft_types::draw::{Draw, Pick, Wanted};
use aloft_types::{Named, Sampling};
use candle_core::{DType, Tensor};

use super::cpu;

/// Between them they use every kernel of attention.
const ATTENTION_VARIANTS: [&[Variant]; 3] =
    [&[], &[Variant::PrefillMma, Variant::DecodeSplit], &[Variant::PrefillWgmma]];

fn with_multiprocessors(multiprocessors: usize) -> Emulator {
    Emulator::with(Features { multiprocessors, ..Emulator::new(DType::BF16).features })
}

fn source<'a>(
    rows: usize,
    inputs: usize,
    encoding: Encoding,
    read: &'a (dyn Fn(std::ops::Range<usize>) -> candle_core::Result<Rows> + Sync),
) -> MatrixSource<'a> {
    MatrixSource { rows, inputs, encoding, activation: None, gated: false, bias: None, read }
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn every_kernel_passes_the_start_up_check_with_room_to_spare() {
    sanitized(|| {
        for half in [DType::BF16, DType::F16] {
            let gpu = Emulator::new(half).gpu();
            for &operation in Operation::ALL.iter().filter(|&&operation| Check::applies(&gpu, operation)) {
                let error = Check::error(&gpu, &cpu(), operation).unwrap();
                assert!(error < TOLERANCE / 2.0, "{operation:?} in {half:?}: {error}");
            }
        }
    });
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn the_start_up_check_of_an_h100_launches_every_kernel() {
    sanitized(|| {
        let emulator = with_multiprocessors(132);
        assert_eq!(Check::avoided(&emulator.gpu(), &cpu(), "emulator", &[]).unwrap(), []);
        let launched = emulator.take_launched();
        let untried =
            Vec::from_iter(aloft_emulator::kernel_names().into_iter().filter(|name| !launched.contains(&&**name)));
        // That one runs only within a graph.
        assert_eq!(untried, ["copy_rows"]);
    });
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn attention_matches_the_reference_on_awkward_shapes() {
    sanitized(|| {
        let reaches = [Reach::Causal, Reach::Window(1), Reach::Window(16), Reach::Window(70), Reach::Everywhere];
        let mut reaches = reaches.into_iter().cycle();
        for variants in ATTENTION_VARIANTS {
            let check =
                Check::new(&with_multiprocessors(9).gpu().keeping(|variant| variants.contains(&variant)), &cpu());
            for dim in [8, 64, 80, 96, 128, 192, 256] {
                for (query, kv) in [(2, 2), (8, 1), (14, 2), (20, 1)] {
                    let (heads, reach) = (Heads { query, kv, dim }, reaches.next().unwrap());
                    let error = check.attention(heads, reach, if query == 2 { 210 } else { 70 }).unwrap();
                    assert!(error < TOLERANCE / 2.0, "{variants:?} {heads:?} {reach:?}: {error}");
                }
            }
        }
    });
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn a_long_context_is_split_across_blocks() {
    sanitized(|| {
        let fault = |launch: &mut Launch| assert!(launch.kernel != "attend_split_128" || launch.grid[0] > 128);
        let check = Check::new(&Emulator { fault, ..with_multiprocessors(132) }.gpu(), &cpu());
        for (reach, length) in [(Reach::Causal, 4_099), (Reach::Window(1_000), 5_001), (Reach::Causal, 33)] {
            let error = check.attention(Heads { query: 4, kv: 1, dim: 128 }, reach, length).unwrap();
            assert!(error < TOLERANCE / 2.0, "{reach:?} over {length}: {error}");
        }
    });
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn the_sanitizer_stops_a_launch_that_runs_past_its_tensors() {
    let output = try_sanitized(|| {
        let faulty = Emulator { fault: |launch| launch.grid[0] += 1, ..Emulator::new(DType::BF16) };
        let _ = Check::error(&faulty.gpu(), &cpu(), Operation::Norm);
    });
    let printed = String::from_utf8(output.expect("it ran to its end").stderr).unwrap();
    assert!(printed.contains("AddressSanitizer: heap-buffer-overflow"), "{printed}");
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn a_matrix_too_large_to_unpack_at_once_is_multiplied_in_parts() {
    sanitized(|| {
        let (emulator, rows, inputs) = (Emulator::new(DType::BF16), 2_090, 32_768);
        let read = |rows: std::ops::Range<usize>| {
            Ok(Rows::Values(rows.map(|row| vec![(row % 13) as f32; inputs]).collect::<Vec<_>>().concat()))
        };
        let gpu = emulator.gpu();
        let matrix = gpu.upload(&cpu(), &source(rows, inputs, Encoding::Q8, &read)).unwrap();
        let input = Tensor::ones((65, inputs), gpu.half(), gpu.device()).unwrap();
        let product = gpu.multiply(&input, &matrix).unwrap().to_vec2::<f32>().unwrap();
        let expected = Vec::from_iter((0..rows).map(|row| (row % 13 * inputs) as f32));
        assert!(product.iter().all(|token| *token == expected));
        assert_eq!(emulator.take_launched(), ["unpack", "cublas"].repeat(2));
    });
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn quantized_weights_are_unpacked_only_for_the_largest_steps() {
    sanitized(|| {
        let (emulator, inputs) = (with_multiprocessors(4), 1_024);
        let (gpu, read) =
            (emulator.gpu(), |rows: std::ops::Range<usize>| Ok(Rows::Values(vec![1.0; rows.len() * inputs])));
        let matrix = gpu.upload(&cpu(), &source(32, inputs, Encoding::Q8, &read)).unwrap();
        for (tokens, kernels) in [
            (8, &["product_streamed_8"][..]),
            (16, &["product_streamed_16"]),
            (17, &["product_wgmma_64", "sum_splits"]),
            (1_024, &["product_wgmma_128"]),
            (1_025, &["unpack", "cublas"]),
        ] {
            let input = Tensor::ones((tokens, inputs), gpu.half(), gpu.device()).unwrap();
            let product = gpu.multiply(&input, &matrix).unwrap().flatten_all().unwrap().to_vec1::<f32>().unwrap();
            assert!(product == vec![inputs as f32; tokens * 32], "{tokens}");
            assert_eq!(emulator.take_launched(), kernels);
        }
    });
}

/// A NaN's payload would not survive a trip through f32.
#[test]
fn weights_that_are_stored_in_the_type_of_the_gpu_keep_their_bits() {
    let bits =
        |rows: std::ops::Range<usize>| Vec::from_iter((3 * rows.start..3 * rows.end).map(|at| 0x7f81 + at as u16));
    let gpu = Emulator::new(DType::BF16).gpu();
    let matrix = gpu.upload(&cpu(), &source(40, 3, Encoding::Bf16, &|rows| Ok(Rows::Bf16(bits(rows))))).unwrap();
    let uploaded = matrix.dense().unwrap().flatten_all().unwrap().to_vec1::<half::bf16>().unwrap();
    assert_eq!(Vec::from_iter(uploaded.into_iter().map(half::bf16::to_bits)), bits(0..40));
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn the_radix_search_draws_the_tokens_of_the_bitwise_one() {
    sanitized(|| {
        let (gpu, mut random) = (Emulator::new(DType::BF16).gpu(), fastrand::Rng::with_seed(6));
        let (mut draws_made, mut differences) = (0, 0);
        for (vocabulary, spread, step) in
            [(1, 1.0, 0.0), (50, 4.0, 1.0), (3_000, 0.01, 0.0), (3_000, 300.0, 0.0), (40_000, 12.0, 0.0)]
        {
            let mut draw = |_| {
                let (top_k, top_p) =
                    (random.bool().then(|| random.usize(1..60)), [0.0, 0.999, 1.0, random.f32()][random.usize(..4)]);
                let settings = Sampling { top_k, top_p, min_p: random.f32().powi(30), ..Sampling::default() }.into();
                let pick = Pick { settings, allowed: None, adjustments: Vec::new(), uniform: random.f64() };
                Draw { token: Wanted::Picked(pick), alternatives: None }
            };
            let draws = Vec::from_iter((0..24).map(&mut draw));
            // With a `step`, many logits tie.
            let logit =
                |_| Some(random.f32() * spread).map(|logit| if step > 0.0 { logit.round() } else { logit }).unwrap();
            let logits = Tensor::from_iter((0..draws.len() * vocabulary).map(logit), gpu.device()).unwrap();
            let [bitwise, radix] = [gpu.keeping(|_| false), gpu.clone()].map(|gpu| {
                let rows = |_, count| logits.reshape((count, vocabulary));
                gpu.sample(&draws, vocabulary, &rows).unwrap().wait().unwrap()
            });
            assert!(radix.iter().all(Option::is_some));
            draws_made += draws.len();
            differences += bitwise.iter().zip(&radix).filter(|(one, other)| one != other).count();
        }
        // The two round their sums differently, which now and then moves the edge of `top_p` by a token.
        assert!(differences <= draws_made / 50, "{differences} of {draws_made}");
    });
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn the_timings_of_the_gpu_check_launch_what_they_time() {
    sanitized(|| {
        let emulator = Emulator::new(DType::BF16);
        let (gpu, heads) = (emulator.gpu(), Heads { query: 4, kv: 1, dim: 64 });
        let read = |rows: std::ops::Range<usize>| Ok(Rows::Values(vec![1.0; rows.len() * 64]));
        let matrix = gpu.upload(&cpu(), &source(32, 64, Encoding::Q8, &read)).unwrap();
        let times =
            [gpu.time_attention(heads, 2, 20, 20), gpu.time_attention(heads, 2, 1, 40), gpu.time_product(&[matrix], 1)];
        assert!(times.iter().all(Result::is_ok) && gpu.peak_products(8).unwrap() > 0.0);
        let kernels =
            [&["prefill_wgmma_64"][..], &["attend_split_64", "combine_splits"], &["product_streamed_8"], &["cublas"]];
        assert_eq!(emulator.take_launched(), kernels.map(|each| each.repeat(30)).concat());
    });
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn the_stand_alone_harness_checks_and_times_each_variant() {
    let output = aloft_emulator::harness().arg("--small").output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{printed}");
    for kernel in ["product_streamed_8", "product_wgmma_128", "prefill_mma_128", "attend_split_128", "sample_radix"] {
        assert!(printed.lines().any(|line| line.contains(kernel) && line.ends_with(" ok")), "{printed}");
    }
}
