//! Kernels for the CPU, and in [`gpu`] for CUDA, as candle custom ops.
//!
//! On the CPU no row's arithmetic depends on another row, on the tile it falls in or on the thread that
//! runs it. That is why a request gets the same bits in any batch, and every change here must keep it so.

#![allow(unsafe_code)]
// Tiles are arrays of registers. Indexed loops unroll and inline under a target feature; closures
// and iterator adapters may not.
#![allow(clippy::needless_range_loop)]

mod attention;
mod delta;
mod elementwise;
pub mod gpu;
mod low_rank;
mod matmul;
mod memory;
mod norm;
mod number;
mod peak;
mod pool;
mod simd;

use candle_core::{CpuStorage, Layout, Result, bail};

pub use attention::{AttentionPlan, Heads, KvCache};
pub use delta::{StatePlan, StateSequence};
pub use low_rank::{LowRank, LowRankSource};
pub use matmul::{Matrix, MatrixSource, PackedFile, Rows, Weights};
pub use peak::Peak;
pub use simd::Isa;

use pool::Pool;

/// An instruction set, and the threads that run it.
pub struct Cpu {
    isa: Isa,
    pool: Pool,
}

impl Cpu {
    /// `threads` counts the caller's own.
    pub fn new(isa: Isa, threads: usize) -> std::io::Result<Self> {
        Ok(Self { isa, pool: Pool::new(threads)? })
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Runs `run(0)` to `run(tasks - 1)` on its threads. A task may not use them itself.
    pub fn for_each(&self, tasks: usize, run: impl Fn(usize) + Sync) {
        self.pool.for_each(tasks, run);
    }
}

/// Enough rows to be worth handing to another thread, where each value takes little work.
fn rows_per_task(width: usize) -> usize {
    8_192_usize.div_ceil(width)
}

/// The values of a contiguous f32 tensor whose rows are `width` long.
fn rows_of<'a>(storage: &'a CpuStorage, layout: &Layout, width: usize) -> Result<&'a [f32]> {
    match layout.contiguous_offsets() {
        Some((start, end)) if layout.dims().last() == Some(&width) => Ok(&storage.as_slice()?[start..end]),
        _ => bail!("expected contiguous rows of {width} values, got {layout:?}"),
    }
}
