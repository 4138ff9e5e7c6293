//! Each tier against candle's own operations. Whole forward passes are compared in `aloft-models`.

use aloft_kernels::{AttentionPlan, Cpu, Heads, KvCache, MatrixSource, Tier, Weights};
use aloft_types::Precision;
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
            for precision in [Precision::Q8, Precision::F32] {
                let values = exact_in_q8(&mut random, outputs, inputs);
                let bias: Vec<f32> = (0..outputs).map(|output| output as f32).collect();
                let read = |row: usize, into: &mut [f32]| {
                    into.copy_from_slice(&values[row * inputs..][..into.len()]);
                    Ok(())
                };
                let mut weights = Weights::reserve(precision, 1 << 20).unwrap();
                let source = MatrixSource { rows: outputs, inputs, gated: false, bias: Some(&bias), read: &read };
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
                    let case = format!("{tier:?} {precision:?} {rows}×{inputs}×{outputs}");
                    assert_eq!(actual.to_vec2::<f32>().unwrap(), expected.to_vec2::<f32>().unwrap(), "{case}");
                }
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
            let plan = AttentionPlan::new(&cache, &[chunk], vec![0.7; tokens.len() * dim]).unwrap();
            cpu.attention(&qkv, &mut cache, 0, &plan).unwrap().flatten_all().unwrap().to_vec1::<f32>().unwrap()
        });
        assert!(half != full && half.iter().zip(full).all(|(a, b)| (a - b).abs() < 1e-3), "{tier:?} {dim}");
    }
}

#[test]
fn a_plan_that_would_race_or_overrun_is_refused() {
    let cache = KvCache::reserve(Precision::Q8, 1, Heads { query: 1, kv: 1, dim: 2 }, 4).unwrap();
    let chunk = |start, pages| Chunk { tokens: &[0], start, pages, logits: 0 };
    let refusal =
        |chunks: &[Chunk]| AttentionPlan::new(&cache, chunks, vec![0.0; 2 * chunks.len()]).err().map(|e| e.to_string());
    assert_eq!(refusal(&[chunk(16, &[0, 1]), chunk(16, &[0, 2])]), None);
    assert!(refusal(&[chunk(0, &[1]), chunk(16, &[0, 1])]).unwrap().contains("same KV page"));
    assert!(refusal(&[chunk(0, &[4])]).unwrap().contains("outside"));
    assert!(refusal(&[chunk(16, &[0])]).unwrap().contains("cannot hold"));
}
