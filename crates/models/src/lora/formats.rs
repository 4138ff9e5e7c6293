//! Adapters for our CPU kernels, and as candle's tensors on any device.

use std::ops::Range;
use std::sync::Arc;

use aloft_checkpoint::{Linear, Tensors};
use aloft_kernels::gpu::Gpu;
use aloft_kernels::{Cpu, LowRank, LowRankSource, Matrix, Weights};
use aloft_types::Precision;
use aloft_types::arithmetic::Encoding;
use candle_core::{DType, Device, Result, Tensor};

use super::format::Format;
use crate::stored::{read_all, with_source};

/// A longer run is worth two launches of its own, which read the weights once.
const MOST_SHORT_ROWS: usize = 16;

#[derive(Clone)]
pub struct CpuFormat {
    pub cpu: Arc<Cpu>,
    /// The base's.
    pub precision: Precision,
}

impl Format for CpuFormat {
    type Updates = LowRank;
    type Head = (Weights, Matrix);

    fn updates(&self, sources: &[LowRankSource]) -> Result<LowRank> {
        // In decode each row reads a whole adapter, so its size is what it costs.
        let bits = match self.precision {
            Precision::Q4 | Precision::Q8 => 8,
            Precision::Bf16 | Precision::Stored => 16,
            Precision::F32 => 32,
        };
        LowRank::new(self.cpu.isa(), sources, bits)
    }

    fn head(&self, linear: &Linear, tensors: &Tensors) -> Result<Self::Head> {
        let encoding = if self.precision == Precision::F32 { Encoding::F32 } else { Encoding::Bf16 };
        let mut weights = Weights::reserve(linear.bytes(encoding) as usize)?;
        with_source(linear, encoding, tensors, |source| weights.pack(&self.cpu, source)).map(|matrix| (weights, matrix))
    }

    fn addend(&self, input: &Tensor, runs: &[(Range<usize>, &LowRank)], width: usize) -> Result<Tensor> {
        self.cpu.low_rank(input, runs, width)
    }

    fn logits(&self, input: &Tensor, (weights, matrix): &Self::Head) -> Result<Tensor> {
        self.cpu.matmul(input, weights, matrix, None)
    }
}

#[derive(Clone)]
pub struct CandleFormat {
    pub device: Device,
    pub dtype: DType,
    /// Its kernels take short runs of rows. All else is left to candle's products.
    pub gpu: Option<Gpu>,
}

pub struct CandleUpdate {
    first_output: usize,
    down: Tensor,
    up: Tensor,
}

impl CandleFormat {
    fn upload(&self, values: &[f32], inputs: usize) -> Result<Tensor> {
        Tensor::from_slice(values, ((), inputs), &Device::Cpu)?.to_dtype(self.dtype)?.to_device(&self.device)
    }

    fn multiply(&self, input: &Tensor, weights: &Tensor) -> Result<Tensor> {
        // candle has no bf16 product on the CPU, where the tests run this.
        let dtype = if self.device.is_cpu() { DType::F32 } else { self.dtype };
        input.to_dtype(dtype)?.matmul(&weights.to_dtype(dtype)?.t()?)
    }
}

impl Format for CandleFormat {
    type Updates = Vec<CandleUpdate>;
    type Head = Tensor;

    fn updates(&self, sources: &[LowRankSource]) -> Result<Self::Updates> {
        let update = |LowRankSource { first_output, rank, down, up }: &LowRankSource| {
            Ok(CandleUpdate {
                first_output: *first_output,
                down: self.upload(down, down.len() / rank)?,
                up: self.upload(up, *rank)?,
            })
        };
        sources.iter().map(update).collect()
    }

    fn head(&self, linear: &Linear, tensors: &Tensors) -> Result<Tensor> {
        self.upload(&read_all(tensors, linear.weights())?, linear.inputs)
    }

    fn addend(&self, input: &Tensor, runs: &[(Range<usize>, &Self::Updates)], width: usize) -> Result<Tensor> {
        let addend = Tensor::zeros((input.dim(0)?, width), DType::F32, &self.device)?;
        let mut short = Vec::new();
        for (rows, updates) in runs {
            if self.gpu.is_some() && rows.len() <= MOST_SHORT_ROWS {
                short.extend(updates.iter().map(|own| (rows.clone(), own.first_output, [&own.down, &own.up])));
                continue;
            }
            let [input, own] = [input, &addend].map(|all| all.narrow(0, rows.start, rows.len()));
            let (input, own) = (input?, own?);
            for CandleUpdate { first_output, down, up } in *updates {
                own.slice_set(
                    &self.multiply(&self.multiply(&input, down)?, up)?.to_dtype(DType::F32)?,
                    1,
                    *first_output,
                )?;
            }
        }
        if let Some(gpu) = &self.gpu {
            gpu.low_rank(&addend, &input.to_dtype(self.dtype)?, &short)?;
        }
        Ok(addend)
    }

    fn logits(&self, input: &Tensor, head: &Tensor) -> Result<Tensor> {
        self.multiply(input, head)?.to_dtype(DType::F32)
    }
}
