//! What this CPU can do at best, for benchmarks to be measured against.

use std::hint::black_box;
use std::time::Instant;

use bytemuck::cast_slice;

use crate::simd::{Kernel, LANES, Lanes, Simd, prefetch, with_const_rows};
use crate::{Cpu, memory};

/// Several times any cache.
const BYTES: usize = 512 << 20;
/// Products of whole vectors, on each thread.
const VECTORS: usize = 60_000_000;
const TRIES: usize = 5;

/// Each second, on all the threads.
#[derive(Debug, Clone, Copy)]
pub struct Peak {
    pub bytes: f64,
    /// Multiply-adds of 8-bit numbers, into sums of 32 bits, with nothing to load but the operands.
    pub int_products: f64,
    pub float_products: f64,
}

impl Cpu {
    /// Takes a second or two.
    pub fn peak(&self) -> std::io::Result<Peak> {
        let (mut memory, threads) = (memory::reserve(BYTES)?, self.pool.threads());
        memory.fill(1);
        let parts: Vec<&[Lanes]> = cast_slice(&memory).chunks((BYTES / size_of::<Lanes>()).div_ceil(threads)).collect();
        let best = |work: &(dyn Fn(usize) + Sync)| {
            let once = |_| {
                let started = Instant::now();
                self.pool.for_each(threads, work);
                started.elapsed().as_secs_f64()
            };
            (0..TRIES).map(once).fold(f64::INFINITY, f64::min)
        };
        let vectors = (threads * VECTORS * LANES) as f64;
        Ok(Peak {
            bytes: BYTES as f64 / best(&|thread| self.isa.run(Read(parts[thread]))),
            int_products: 4.0 * vectors / best(&|_| self.isa.run(IntProducts)),
            float_products: vectors / best(&|_| self.isa.run(FloatProducts)),
        })
    }
}

struct Read<'a>(&'a [Lanes]);

impl Kernel for Read<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let mut highest = simd.splat(0.0);
        for lanes in self.0 {
            prefetch(lanes.as_ptr().cast::<u8>().wrapping_add(4_096));
            highest = simd.max(highest, simd.load(lanes));
        }
        black_box(simd.to_lanes(highest));
    }
}

struct IntProducts;

impl Kernel for IntProducts {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        with_const_rows!(S::INT_ROWS, ROWS => {
            let (weights, inputs) = ([[[0; 4]; LANES]; 2], [[0; 4]; ROWS]);
            let mut sums = [[simd.dot_start(0); ROWS]; 2];
            let width = 1 + usize::from(S::HAS_WIDE_TILES);
            for _ in 0..VECTORS / ROWS / width {
                let (weights, inputs) = (black_box(&weights), black_box(&inputs));
                for across in 0..width {
                    simd.dots(&mut sums[across], &weights[across], inputs.each_ref());
                }
            }
            black_box(sums);
        });
    }
}

struct FloatProducts;

impl Kernel for FloatProducts {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        with_const_rows!(S::FLOAT_ROWS, ROWS => {
            let (mut sums, factor) = (black_box([[simd.splat(0.0); 2]; ROWS]), simd.splat(black_box(0.0)));
            for _ in 0..VECTORS / ROWS / 2 {
                for row in 0..ROWS {
                    sums[row] = [simd.mul_add(factor, factor, sums[row][0]), simd.mul_add(factor, factor, sums[row][1])];
                }
            }
            black_box(sums);
        });
    }
}
