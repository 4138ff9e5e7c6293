//! Each ISA against candle's own operations. Whole forward passes are compared in `aloft-models`.

use std::io::Write;
use std::ops::Range;

use aloft_kernels::{AttentionPlan, Cpu, Heads, Isa, KvCache, MatrixSource, Rows, Weights};
use aloft_types::arithmetic::{Attending, Encoding, Levels, Reach, Scoring};
use aloft_types::model::Chunk;
use aloft_types::{Kernels, Named};
use candle_core::{Device, Tensor};

/// Whole numbers with ±127 in every block, which q8 holds exactly. Row 0 is all extremes, to provoke
/// any saturation.
fn exact_in_q8(random: &mut fastrand::Rng, rows: usize, width: usize) -> Vec<f32> {
    let sign = if random.bool() { 1.0 } else { -1.0 };
    let value =
        |at: usize| if at < width || (at % width).is_multiple_of(32) { 127.0 * sign } else { random.i8(-127..).into() };
    (0..rows * width).map(value).collect()
}

/// Whole numbers that every ISA quantizes exactly. Row 0 has the largest sums that AVX2's 16 bits take at that scale.
fn exact_inputs(random: &mut fastrand::Rng, rows: usize, width: usize) -> Vec<f32> {
    let sign = if random.bool() { 1.0 } else { -1.0 };
    let value = |at: usize| match at % width % 32 {
        0 => 127.0 * sign,
        1 => 0.0,
        place if at < width => (63 + place % 2) as f32 * sign,
        _ => random.i8(-63..=63).into(),
    };
    (0..rows * width).map(value).collect()
}

/// The other tests loop over [`Isa::available`], and so pass without a word on what this CPU lacks.
#[test]
fn instruction_sets_that_this_run_does_not_cover_are_named() {
    let covered: Vec<Kernels> = Isa::available().into_iter().map(Isa::kernels).collect();
    assert!(covered.contains(&Kernels::Portable));
    let every_isa = [Kernels::Avx512Vnni, Kernels::Avx2, Kernels::Neon];
    let missing: Vec<&str> = every_isa.into_iter().filter(|isa| !covered.contains(isa)).map(Kernels::name).collect();
    let notice = format!("\nNOT COVERED: the kernels for {}, which this CPU lacks\n", missing.join(", "));
    // The test harness would capture `eprintln!`.
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
}

#[test]
fn products_are_exact_on_awkward_shapes() {
    let mut random = fastrand::Rng::with_seed(5);
    let tensor = |values: &[f32], width| Tensor::from_slice(values, ((), width), &Device::Cpu).unwrap();
    for isa in Isa::available() {
        let cpu = Cpu::new(isa, 3).unwrap();
        for (outputs, inputs) in [(1, 1), (15, 31), (16, 32), (17, 33), (33, 100), (450, 70)] {
            for encoding in [Encoding::Q8, Encoding::F16, Encoding::Bf16, Encoding::F32] {
                let values = exact_in_q8(&mut random, outputs, inputs);
                let bias: Vec<f32> = (0..outputs).map(|output| output as f32).collect();
                let read =
                    |rows: Range<usize>| Ok(Rows::Values(values[rows.start * inputs..rows.end * inputs].to_vec()));
                let mut weights = Weights::reserve(1 << 20).unwrap();
                let source = MatrixSource {
                    rows: outputs,
                    inputs,
                    encoding,
                    activation: None,
                    gated: false,
                    bias: Some(&bias),
                    read: &read,
                };
                let matrix = weights.pack(&cpu, &source).unwrap();

                let ids: Vec<u32> = (0..outputs as u32).collect();
                assert_eq!(
                    weights.rows(&matrix, &ids).unwrap().flatten_all().unwrap().to_vec1::<f32>().unwrap(),
                    values
                );
                for rows in [1, 2, 3, 4, 5, 6, 7, 13, 25] {
                    let input = tensor(&exact_inputs(&mut random, rows, inputs), inputs);
                    let expected = input.matmul(&tensor(&values, inputs).t().unwrap()).unwrap();
                    let expected = expected.broadcast_add(&tensor(&bias, outputs)).unwrap();
                    let actual = cpu.matmul(&input, &weights, &matrix, None).unwrap();
                    let case = format!("{isa:?} {encoding:?} {rows}×{inputs}×{outputs}");
                    assert_eq!(actual.to_vec2::<f32>().unwrap(), expected.to_vec2::<f32>().unwrap(), "{case}");
                }

                // These are rounded, but no sum of them may overflow.
                let input = tensor(&exact_in_q8(&mut random, 9, inputs), inputs);
                let expected =
                    input.matmul(&tensor(&values, inputs).t().unwrap()).unwrap().broadcast_add(&tensor(&bias, outputs));
                let errors = (cpu.matmul(&input, &weights, &matrix, None).unwrap() - expected.unwrap()).unwrap();
                let worst = errors.abs().unwrap().max_all().unwrap().to_scalar::<f32>().unwrap();
                assert!(worst <= 128.0 * inputs as f32, "{isa:?} {encoding:?} {inputs}×{outputs}: {worst}");
            }
        }
    }
}

#[test]
fn a_files_own_levels_are_held_and_multiplied_exactly() {
    const SHAPE: (usize, usize) = (37, 96);
    let mut random = fastrand::Rng::with_seed(7);
    let tensor = |values: &[f32]| Tensor::from_slice(values, ((), SHAPE.1), &Device::Cpu).unwrap();
    for (encoding, range, by_halves) in [
        (Encoding::Q4, -8..=7, false),
        (Encoding::Q4, 0..=15, false),
        (Encoding::Q5, -16..=15, false),
        (Encoding::Q5, 0..=31, false),
        (Encoding::Q4Halves, -4..=3, true),
        (Encoding::Q6Halves, -32..=31, true),
        (Encoding::Q8, -127..=127, false),
    ] {
        let mut block = || {
            let [first, second, offset] = [(); 3].map(|()| f32::from(random.i8(-4..=4)));
            Levels {
                levels: std::array::from_fn(|_| random.i8(range.clone())),
                scales: [first, if by_halves { second } else { first }],
                offsets: [if *range.start() == 0 { offset } else { 0.0 }; 2],
            }
        };
        let blocks: Vec<Levels> = (0..SHAPE.0 * 3).map(|_| block()).collect();
        let values: Vec<f32> = blocks.iter().flat_map(Levels::values).collect();
        let read = |rows: Range<usize>| Ok(Rows::Levels(blocks[rows.start * 3..rows.end * 3].to_vec()));
        let source = MatrixSource {
            rows: SHAPE.0,
            inputs: SHAPE.1,
            encoding,
            activation: None,
            gated: false,
            bias: None,
            read: &read,
        };
        for isa in Isa::available() {
            // Exactly the bytes that are counted for it.
            let (cpu, mut weights) =
                (Cpu::new(isa, 2).unwrap(), Weights::reserve(64 * 3 * encoding.block_bytes()).unwrap());
            let matrix = weights.pack(&cpu, &source).unwrap();
            let held = weights.rows(&matrix, &Vec::from_iter(0..SHAPE.0 as u32)).unwrap();
            assert_eq!(held.flatten_all().unwrap().to_vec1::<f32>().unwrap(), values, "{isa:?} {encoding:?}");
            for rows in [1, 2, 5, 13] {
                let input = tensor(&exact_inputs(&mut random, rows, SHAPE.1));
                let [actual, expected] =
                    [cpu.matmul(&input, &weights, &matrix, None), input.matmul(&tensor(&values).t().unwrap())];
                assert_eq!(
                    actual.unwrap().to_vec2::<f32>().unwrap(),
                    expected.unwrap().to_vec2::<f32>().unwrap(),
                    "{isa:?} {encoding:?}"
                );
            }
        }
    }
}

/// Each sequence is its pages and its rows of queries, keys and values. All but its last row are read first, one sequence
/// at a time, and then the last rows of all together. Returns what those attend to.
fn last_rows(
    cpu: &Cpu,
    (heads, cache): (Heads, &mut KvCache),
    reach: Reach,
    sequences: &[(Vec<u32>, Tensor)],
) -> Vec<Vec<f32>> {
    let (tokens, length) = ([0; 1_000], |qkv: &Tensor| qkv.dim(0).unwrap() - 1);
    let mut step = |chunks: &[Chunk], qkv: Tensor| {
        let plan = AttentionPlan::new(cache, chunks).unwrap();
        let how = Attending { layer: 0, stores: true, reach, scoring: &Scoring::scaled(0.2), rotations: &[] };
        cpu.attention(&qkv, heads, cache, how, &plan).unwrap().to_vec2().unwrap()
    };
    let (mut chunks, mut rows) = (Vec::new(), Vec::new());
    for (pages, qkv) in sequences {
        step(
            &[Chunk { tokens: &tokens[..length(qkv)], start: 0, pages, logits: 0, ..Chunk::default() }],
            qkv.narrow(0, 0, length(qkv)).unwrap(),
        );
        chunks.push(Chunk { tokens: &[0], start: length(qkv), pages, logits: 0, ..Chunk::default() });
        rows.push(qkv.narrow(0, length(qkv), 1).unwrap());
    }
    step(&chunks, Tensor::cat(&rows, 0).unwrap())
}

fn random_rows(random: &mut fastrand::Rng, rows: usize, width: usize) -> Tensor {
    Tensor::from_vec((0..rows * width).map(|_| random.f32() * 2.0 - 1.0).collect(), (rows, width), &Device::Cpu)
        .unwrap()
}

#[test]
fn a_cache_of_any_width_attends_as_plain_arithmetic_does() {
    let mut random = fastrand::Rng::with_seed(9);
    for (dim, reach, is_extreme) in [
        (2, Reach::Causal, false),
        (18, Reach::Window(140), false),
        (80, Reach::Causal, false),
        (256, Reach::Causal, true),
    ] {
        // Rows that are all alike give the largest products that there can be.
        let qkv = if is_extreme {
            Tensor::full(-1f32, (300, 5 * dim), &Device::Cpu).unwrap()
        } else {
            random_rows(&mut random, 300, 5 * dim)
        };
        let (heads, seen) = (qkv.reshape((300, 5, dim)).unwrap(), reach.of(299, 300));
        let cached = |head| {
            heads
                .narrow(0, seen.start, seen.len())
                .unwrap()
                .narrow(1, head, 1)
                .unwrap()
                .squeeze(1)
                .unwrap()
                .contiguous()
                .unwrap()
        };
        let scores = heads.get(299).unwrap().narrow(0, 0, 3).unwrap().matmul(&cached(3).t().unwrap()).unwrap();
        let weights = (scores * 0.2).unwrap().exp().unwrap();
        let expected = weights.matmul(&cached(4)).unwrap().broadcast_div(&weights.sum_keepdim(1).unwrap()).unwrap();
        let expected: Vec<f32> = expected.flatten_all().unwrap().to_vec1().unwrap();
        for isa in Isa::available() {
            for (bits, most) in [(32, 1e-5), (16, 1e-3), (8, 3e-3)] {
                let heads = Heads { query: 3, kv: 1, dim };
                let mut cache = KvCache::reserve(bits, &[(heads, 1)], 19).unwrap();
                let (cpu, pages) = (Cpu::new(isa, 2).unwrap(), Vec::from_iter((0..19).rev()));
                // What a broken sequence leaves in a page does no harm.
                let broken = Tensor::full(f32::NAN, (304, 5 * dim), &Device::Cpu).unwrap();
                last_rows(&cpu, (heads, &mut cache), reach, &[(pages.clone(), broken)]);
                let actual = last_rows(&cpu, (heads, &mut cache), reach, &[(pages, qkv.clone())]).concat();
                assert!(actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < most), "{isa:?} {dim} {bits}");
            }
        }
    }
}

#[test]
fn sequences_that_share_pages_get_the_bits_that_they_get_alone() {
    let mut random = fastrand::Rng::with_seed(10);
    let (heads, prefix) = (Heads { query: 4, kv: 2, dim: 24 }, random_rows(&mut random, 288, 8 * 24));
    let sequence = |(index, (shared, own)): (u32, (u32, usize))| {
        let pages = (0..shared).chain(20 + 10 * index..30 + 10 * index).collect();
        (
            pages,
            Tensor::cat(
                &[prefix.narrow(0, 0, 16 * shared as usize).unwrap(), random_rows(&mut random, own, 8 * 24)],
                0,
            )
            .unwrap(),
        )
    };
    let sequences: Vec<_> = (0..).zip([(18, 5), (18, 140), (16, 1), (9, 30), (1, 2), (18, 20)]).map(sequence).collect();
    for isa in Isa::available() {
        for (bits, reach) in
            [(8, Reach::Causal), (16, Reach::Causal), (16, Reach::Window(100)), (32, Reach::Window(200))]
        {
            let (cpu, mut cache) = (Cpu::new(isa, 2).unwrap(), KvCache::reserve(bits, &[(heads, 1)], 80).unwrap());
            let alone: Vec<_> =
                sequences.chunks(1).flat_map(|one| last_rows(&cpu, (heads, &mut cache), reach, one)).collect();
            assert_eq!(last_rows(&cpu, (heads, &mut cache), reach, &sequences), alone, "{isa:?} {bits} {reach:?}");
        }
    }
}

#[test]
fn a_plan_that_would_race_or_overrun_is_refused() {
    let cache = KvCache::reserve(16, &[(Heads { query: 1, kv: 1, dim: 2 }, 1)], 4).unwrap();
    let chunk = |start, pages| Chunk { tokens: &[0], start, pages, logits: 0, ..Chunk::default() };
    let refusal = |chunks: &[Chunk]| AttentionPlan::new(&cache, chunks).err().map(|e| e.to_string());
    assert_eq!(refusal(&[chunk(16, &[0, 1]), chunk(16, &[0, 2])]), None);
    assert!(refusal(&[chunk(0, &[1]), chunk(16, &[0, 1])]).unwrap().contains("same KV page"));
    assert!(refusal(&[chunk(0, &[4])]).unwrap().contains("outside"));
    assert!(refusal(&[chunk(16, &[0])]).unwrap().contains("cannot hold"));
}
