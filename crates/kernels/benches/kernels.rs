//! `cargo bench -p aloft-kernels [FILTER]`: products and attention in the shapes of a small model, and then each one's
//! best time as a share of what this machine can do. `ALOFT_KERNELS=avx2` forces an ISA.

use std::sync::LazyLock;
use std::time::Instant;

use aloft_kernels::{AttentionPlan, Cpu, Heads, Isa, KvCache, MatrixSource, Peak, Rows, Weights};
use aloft_types::Named;
use aloft_types::arithmetic::{Activation, Attending, Encoding, Reach, Scoring};
use aloft_types::model::{Chunk, PAGE_TOKENS};
use candle_core::{Device, Tensor};
use divan::Bencher;
use parking_lot::Mutex;

/// Enough that the weights come from memory, as they do in a step.
const LAYERS: usize = 32;
const HIDDEN: usize = 960;
const INTERMEDIATE: usize = 2_560;
const HEADS: Heads = Heads { query: 15, kv: 5, dim: 64 };

static CPU: LazyLock<Cpu> = LazyLock::new(|| {
    let wanted = std::env::var("ALOFT_KERNELS").ok();
    let isa = Isa::available().into_iter().find(|isa| wanted.as_ref().is_none_or(|name| name == isa.kernels().name()));
    Cpu::new(isa.expect("this CPU has that instruction set"), std::thread::available_parallelism().unwrap().get())
        .unwrap()
});
static RESULTS: Mutex<Vec<(Work, f64)>> = Mutex::new(Vec::new());

struct Work {
    name: String,
    bytes: usize,
    products: usize,
    is_float: bool,
}

fn main() {
    divan::main();
    let Peak { bytes, int_products, float_products } = CPU.peak().unwrap();
    let [memory, ints, floats] = [bytes, int_products, float_products].map(|rate| rate / 1e9);
    println!(
        "{}: {memory:.0} GB/s; {ints:.0} G int8 and {floats:.0} G f32 multiply-adds a second\n",
        CPU.isa().kernels().name()
    );
    println!("{:40}{:>8}{:>11}{:>12}", "", "best ms", "bandwidth", "arithmetic");
    for (work, seconds) in RESULTS.lock().iter() {
        let percent = |amount: usize, peak: f64| amount as f64 / seconds / peak * 100.0;
        let arithmetic = percent(work.products, if work.is_float { float_products } else { int_products });
        println!("{:40}{:8.1}{:10.0}%{arithmetic:11.0}%", work.name, seconds * 1e3, percent(work.bytes, bytes));
    }
}

fn measure(bencher: Bencher<'_, '_>, work: Work, mut run: impl FnMut()) {
    let mut best = f64::INFINITY;
    bencher.bench_local(|| {
        let started = Instant::now();
        run();
        best = best.min(started.elapsed().as_secs_f64());
    });
    RESULTS.lock().push((work, best));
}

fn random(rows: usize, width: usize) -> Vec<f32> {
    std::iter::repeat_with(|| fastrand::f32() - 0.5).take(rows * width).collect()
}

fn feed_forward(bencher: Bencher<'_, '_>, encoding: Encoding, bits: usize, rows: usize) {
    let (mut weights, values) = (Weights::reserve(1 << 30).unwrap(), random(2 * INTERMEDIATE, HIDDEN));
    let mut pack = |rows, inputs, gated: bool| {
        let read =
            |rows: std::ops::Range<usize>| Ok(Rows::Values(values[rows.start * inputs..rows.end * inputs].to_vec()));
        let activation = gated.then_some(Activation::Silu);
        weights
            .pack(&CPU, &MatrixSource { rows, inputs, encoding, activation, gated, bias: None, read: &read })
            .unwrap()
    };
    let layers: Vec<_> =
        (0..LAYERS).map(|_| (pack(2 * INTERMEDIATE, HIDDEN, true), pack(HIDDEN, INTERMEDIATE, false))).collect();
    let (input, count) = (
        Tensor::from_vec(random(rows, HIDDEN), (rows, HIDDEN), &Device::Cpu).unwrap(),
        LAYERS * 3 * HIDDEN * INTERMEDIATE,
    );
    let name = format!("feed-forward, {encoding:?}, {rows} rows");
    measure(
        bencher,
        Work { name, bytes: count / 32 * bits / 8, products: count * rows, is_float: encoding == Encoding::Bf16 },
        || {
            for (up, down) in &layers {
                CPU.matmul(&CPU.matmul(&input, &weights, up, None).unwrap(), &weights, down, None).unwrap();
            }
        },
    );
}

#[divan::bench(args = [1, 4, 16, 256], sample_count = 10)]
fn q8(bencher: Bencher<'_, '_>, rows: usize) {
    feed_forward(bencher, Encoding::Q8, 32 * 8 + 16, rows);
}

#[divan::bench(args = [1, 16, 256], sample_count = 10)]
fn q4(bencher: Bencher<'_, '_>, rows: usize) {
    feed_forward(bencher, Encoding::Q4, 32 * 4 + 32, rows);
}

#[divan::bench(args = [1, 64], sample_count = 10)]
fn bf16(bencher: Bencher<'_, '_>, rows: usize) {
    feed_forward(bencher, Encoding::Bf16, 32 * 16, rows);
}

/// Sequences, their new tokens, their length, and how much of it they share.
#[divan::bench(args = [(1, 1, 4_096, 0), (16, 1, 256, 0), (16, 1, 1_056, 1_024), (1, 256, 1_024, 0)], sample_count = 10)]
fn attention(bencher: Bencher<'_, '_>, (sequences, tokens, length, shared): (usize, usize, usize, usize)) {
    let (own, common) = ((length - shared) / PAGE_TOKENS, shared / PAGE_TOKENS);
    let mut cache = KvCache::reserve(16, &[(HEADS, LAYERS)], common + sequences * own).unwrap();
    let table = |sequence: usize| {
        (0..common).chain(common + sequence * own..common + (sequence + 1) * own).map(|page| page as u32).collect()
    };
    let (tables, ids): (Vec<Vec<u32>>, _) = ((0..sequences).map(table).collect(), vec![0; length]);
    let step = |cache: &KvCache, tables: &[Vec<u32>], tokens: usize| {
        let chunks: Vec<_> = tables
            .iter()
            .map(|pages| Chunk { tokens: &ids[..tokens], start: length - tokens, pages, logits: 0, ..Chunk::default() })
            .collect();
        let shape = (tables.len() * tokens, (HEADS.query + 2 * HEADS.kv) * HEADS.dim);
        (
            AttentionPlan::new(cache, &chunks).unwrap(),
            Tensor::from_vec(random(shape.0, shape.1), shape, &Device::Cpu).unwrap(),
        )
    };
    let run = |cache: &mut KvCache, (plan, qkv): &(AttentionPlan, Tensor), reach| {
        for layer in 0..LAYERS {
            let how = Attending { layer, stores: true, reach, scoring: &Scoring::scaled(0.125), rotations: &[] };
            CPU.attention(qkv, HEADS, cache, how, plan).unwrap();
        }
    };
    // Pages that were never written would all be one page of zeros.
    for table in tables.chunks(1) {
        let filling = step(&cache, table, length);
        run(&mut cache, &filling, Reach::Window(1));
    }
    let (timed, name) =
        (step(&cache, &tables, tokens), format!("attention, {sequences} × {tokens} of {length}, {shared} shared"));
    let products = LAYERS * sequences * tokens * (length - tokens / 2) * HEADS.query * HEADS.dim * 2;
    measure(bencher, Work { name, bytes: cache.bytes(), products, is_float: true }, || {
        run(&mut cache, &timed, Reach::Causal)
    });
}
