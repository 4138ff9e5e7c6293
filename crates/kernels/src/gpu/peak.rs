//! What a card can do at best, for benchmarks to be measured against.

use std::time::Instant;

use candle_core::{DType, Result, Tensor};

use super::Gpu;

const TRIES: usize = 5;

impl Gpu {
    /// Multiply-adds a second, in cuBLAS's product of two square matrices of this size. No card states its own.
    pub fn peak_products(&self, size: usize) -> Result<f64> {
        // Zeros would draw less power than real numbers do, and so run at a higher clock.
        let square = Tensor::rand(-1f32, 1.0, (size, size), &self.device)?.to_dtype(self.half)?;
        let (output, mut best) = (self.empty(size, size, DType::F32)?, f64::INFINITY);
        for _ in 0..TRIES {
            self.device.synchronize()?;
            let started = Instant::now();
            self.driver.multiply(&output, &square, &square)?;
            self.device.synchronize()?;
            best = best.min(started.elapsed().as_secs_f64());
        }
        Ok((size as f64).powi(3) / best)
    }
}
