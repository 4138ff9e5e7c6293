//! Each tier against candle's own operations. Whole forward passes are compared in `aloft-models`.

use std::ops::Range;

use aloft_kernels::{AttentionPlan, Cpu, Heads, KvCache, MatrixSource, Rows, Tier, Weights};
use aloft_types::Precision;
use aloft_types::arithmetic::{Attending, Encoding, Levels, Reach};
use aloft_types::model::Chunk;
use candle_core::{Device, Tensor};

/// Whole numbers with ±127 in every block, which q8 holds exactly. Row 0 is all extremes, to provoke
/// any saturation.
fn exact_in_q8(random: &mut fastrand::Rng, rows: usize, width: usize) -> Vec<f32> {
    let sign = if random.bool() { 1.0 } else { -1.0 };
    let value =
        |at: usize| if at < width || (at % width).is_multiple_of(32) { 127.0 * sign } else { random.i8(-127..).into() };
    (0..rows * width).map(value).collect()
}

#[test]
fn products_are_exact_on_awkward_shapes() {
    let mut random = fastrand::Rng::with_seed(5);
    let tensor = |values: &[f32], width| Tensor::from_slice(values, ((), width), &Device::Cpu).unwrap();
    for tier in Tier::available() {
        let cpu = Cpu::new(tier, 3).unwrap();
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
                    let input = tensor(&exact_in_q8(&mut random, rows, inputs), inputs);
                    let expected = input.matmul(&tensor(&values, inputs).t().unwrap()).unwrap();
                    let expected = expected.broadcast_add(&tensor(&bias, outputs)).unwrap();
                    let actual = cpu.matmul(&input, &weights, &matrix).unwrap();
                    let case = format!("{tier:?} {encoding:?} {rows}×{inputs}×{outputs}");
                    assert_eq!(actual.to_vec2::<f32>().unwrap(), expected.to_vec2::<f32>().unwrap(), "{case}");
                }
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
        for tier in Tier::available() {
            // Exactly the bytes that are counted for it.
            let (cpu, mut weights) =
                (Cpu::new(tier, 2).unwrap(), Weights::reserve(64 * 3 * encoding.block_bytes()).unwrap());
            let matrix = weights.pack(&cpu, &source).unwrap();
            let held = weights.rows(&matrix, &Vec::from_iter(0..SHAPE.0 as u32)).unwrap();
            assert_eq!(held.flatten_all().unwrap().to_vec1::<f32>().unwrap(), values, "{tier:?} {encoding:?}");
            for rows in [1, 2, 5, 13] {
                let input = tensor(&exact_in_q8(&mut random, rows, SHAPE.1));
                let [actual, expected] =
                    [cpu.matmul(&input, &weights, &matrix), input.matmul(&tensor(&values).t().unwrap())];
                assert_eq!(
                    actual.unwrap().to_vec2::<f32>().unwrap(),
                    expected.unwrap().to_vec2::<f32>().unwrap(),
                    "{tier:?} {encoding:?}"
                );
            }
        }
    }
}

#[test]
fn an_f16_cache_attends_as_an_f32_one_does() {
    let mut random = fastrand::Rng::with_seed(9);
    for (tier, dim) in Tier::available().into_iter().flat_map(|tier| [(tier, 2), (tier, 18), (tier, 80)]) {
        let (cpu, heads, tokens) = (Cpu::new(tier, 2).unwrap(), Heads { query: 6, kv: 2, dim }, [0; 70]);
        let values = (0..tokens.len() * 10 * dim).map(|_| random.f32() * 2.0 - 1.0);
        let qkv = Tensor::from_iter(values, &Device::Cpu).unwrap().reshape((tokens.len(), ())).unwrap();
        let [half, full] = [Precision::Q8, Precision::F32].map(|precision| {
            let mut cache = KvCache::reserve(precision, 1, heads, 5).unwrap();
            let chunk = Chunk { tokens: &tokens, start: 0, pages: &[3, 0, 4, 1, 2], logits: 0 };
            let plan = AttentionPlan::new(&cache, &[chunk]).unwrap();
            let how =
                Attending { layer: 0, reach: Reach::Causal, scale: 0.2, rotations: &vec![0.7; tokens.len() * dim] };
            cpu.attention(&qkv, &mut cache, how, &plan).unwrap().flatten_all().unwrap().to_vec1::<f32>().unwrap()
        });
        assert!(half != full && half.iter().zip(full).all(|(a, b)| (a - b).abs() < 1e-3), "{tier:?} {dim}");
    }
}

#[test]
fn a_plan_that_would_race_or_overrun_is_refused() {
    let cache = KvCache::reserve(Precision::Q8, 1, Heads { query: 1, kv: 1, dim: 2 }, 4).unwrap();
    let chunk = |start, pages| Chunk { tokens: &[0], start, pages, logits: 0 };
    let refusal = |chunks: &[Chunk]| AttentionPlan::new(&cache, chunks).err().map(|e| e.to_string());
    assert_eq!(refusal(&[chunk(16, &[0, 1]), chunk(16, &[0, 2])]), None);
    assert!(refusal(&[chunk(0, &[1]), chunk(16, &[0, 1])]).unwrap().contains("same KV page"));
    assert!(refusal(&[chunk(0, &[4])]).unwrap().contains("outside"));
    assert!(refusal(&[chunk(16, &[0])]).unwrap().contains("cannot hold"));
}
