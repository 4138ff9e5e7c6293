//! Times single operations on random numbers, for `aloft gpu-check`.

use std::time::{Duration, Instant};

use aloft_types::arithmetic::Reach;
use aloft_types::model::{Chunk, PAGE_TOKENS, PageId};
use candle_core::{DType, Result, Tensor};

use super::{Cache, Gpu, Matrix};
use crate::Heads;

const TRIES: usize = 3;
/// Runs are queued in a row, so that the wait at the end counts for little.
const RUNS: u32 = 10;

impl Gpu {
    /// Multiply-adds a second, in cuBLAS's product of two square matrices of this size. No GPU states its own.
    pub fn peak_products(&self, size: usize) -> Result<f64> {
        let (square, output) = (self.random(&[size, size])?, self.empty(size, size, DType::F32)?);
        let time = self.time(|_| self.driver.multiply(&output, &square, &square))?;
        Ok((size as f64).powi(3) / time.as_secs_f64())
    }

    /// The `matrices` have one shape. They take turns, so that together they can be more than the GPU's L2 holds.
    pub fn time_product(&self, matrices: &[Matrix], tokens: usize) -> Result<Duration> {
        let input = self.random(&[tokens, matrices[0].inputs])?;
        self.time(|run| self.multiply(&input, &matrices[run % matrices.len()]).map(drop))
    }

    /// One layer's causal attention, for `sequences` that each have the last `tokens` of `context` positions in the
    /// step.
    pub fn time_attention(&self, heads: Heads, sequences: usize, tokens: usize, context: usize) -> Result<Duration> {
        let pages = Vec::from_iter(0..(sequences * context.div_ceil(PAGE_TOKENS)) as PageId);
        let cache = Cache::new(self, 1, heads, pages.len())?;
        cache.layer(0).slice_set(&self.random(cache.layer(0).dims())?, 0, 0)?;
        let ids = vec![0; tokens];
        let chunk = |pages| Chunk { tokens: &ids, start: context - tokens, pages, logits: 0, ..Chunk::default() };
        let chunks: Vec<_> = pages.chunks(pages.len() / sequences).map(chunk).collect();
        let plan = self.plan(&chunks, 0, &cache, 1, None)?;
        let (queries, scale) = (self.random(&[plan.rows(), heads.query * heads.dim])?, (heads.dim as f32).powf(-0.5));
        self.time(|_| self.attend(&queries, Reach::Causal, scale, (&cache, 0), &plan).map(drop))
    }

    /// Zeros would draw less power than real numbers do, and so run at a higher clock.
    fn random(&self, dims: &[usize]) -> Result<Tensor> {
        Tensor::rand(-1f32, 1.0, dims, &self.device)?.to_dtype(self.half())
    }

    /// Of one run, in the best try.
    fn time(&self, work: impl Fn(usize) -> Result<()>) -> Result<Duration> {
        let mut best = Duration::MAX;
        for _ in 0..TRIES {
            self.device.synchronize()?;
            let started = Instant::now();
            (0..RUNS as usize).try_for_each(&work)?;
            self.device.synchronize()?;
            best = best.min(started.elapsed() / RUNS);
        }
        Ok(best)
    }
}
