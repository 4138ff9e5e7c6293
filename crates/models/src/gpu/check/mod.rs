//! Each kernel against the plain candle path, on the GPU itself and on sizes that miss its tiles.

mod attention;
mod experts;
mod sampling;
mod suite;

use std::cell::RefCell;
use std::sync::Arc;

use aloft_kernels::gpu::{Gpu, RmsNorm};
use aloft_kernels::{Cpu, LowRankSource, MatrixSource, Rows};
use aloft_types::Named;
use aloft_types::arithmetic::{Activation, Encoding};
use candle_core::quantized::QMatMul;
use candle_core::{DType, Result, Tensor};

use super::Operation;
use super::operations::{Operations, Weights};
use crate::lora::Format;

/// Of the largest number in a result. Rounding to bf16 accounts for up to a third of it.
pub const TOLERANCE: f32 = 0.02;
const QUANTIZED: [Encoding; 5] = [Encoding::Q4, Encoding::Q5, Encoding::Q4Halves, Encoding::Q6Halves, Encoding::Q8];

/// The two paths on one GPU, and seeded inputs for them.
pub struct Check {
    ours: Operations,
    plain: Operations,
    random: RefCell<fastrand::Rng>,
}

impl Check {
    /// With every variant that `gpu` uses.
    pub fn new(gpu: &Gpu, cpu: &Arc<Cpu>) -> Self {
        Self {
            ours: Operations::new(gpu, cpu, &[]),
            plain: Operations::new(gpu, cpu, Operation::ALL),
            random: fastrand::Rng::with_seed(1).into(),
        }
    }

    fn gpu(&self) -> &Gpu {
        &self.ours.gpu
    }

    /// From -2 to 2.
    fn numbers(&self, count: usize) -> Vec<f32> {
        let mut random = self.random.borrow_mut();
        (0..count).map(|_| 4.0 * random.f32() - 2.0).collect()
    }

    fn tensor(&self, dims: &[usize]) -> Result<Tensor> {
        Tensor::from_vec(self.numbers(dims.iter().product()), dims, self.gpu().device())
    }

    /// Runs `work` each way, and compares the tensors that it gives.
    fn compare<const N: usize>(&self, work: impl Fn(&Operations) -> Result<[Tensor; N]>) -> Result<f32> {
        worst(work(&self.ours)?.iter().zip(&work(&self.plain)?).map(|(ours, plain)| difference(ours, plain)))
    }

    /// Ours, and the same weights as the CPU's kernels round them.
    fn matrix(&self, encoding: Encoding, rows: usize, inputs: usize) -> Result<[Weights; 2]> {
        let (ours, rounded) = self.random_matrix(encoding, rows, inputs, |source| self.ours.upload(source))?;
        Ok([ours, Weights::Plain(QMatMul::Tensor(rounded))])
    }

    /// What `take` makes of random weights, and those weights as the CPU's kernels round them.
    fn random_matrix<T>(
        &self,
        encoding: Encoding,
        rows: usize,
        inputs: usize,
        take: impl FnOnce(&MatrixSource<'_>) -> Result<T>,
    ) -> Result<(T, Tensor)> {
        let values = self.numbers(rows * inputs);
        let read =
            |rows: std::ops::Range<usize>| Ok(Rows::Values(values[rows.start * inputs..rows.end * inputs].to_vec()));
        let source = MatrixSource { rows, inputs, encoding, activation: None, gated: false, bias: None, read: &read };
        let mut on_cpu = aloft_kernels::Weights::reserve(8 * values.len())?;
        let packed = on_cpu.pack(&self.ours.cpu, &source)?;
        let rounded = on_cpu.rows(&packed, &Vec::from_iter(0..rows as u32))?.to_device(self.gpu().device())?;
        Ok((take(&source)?, rounded))
    }

    fn embedding(&self, [ours, plain]: &[Weights; 2]) -> Result<f32> {
        let ids = self.gpu().ids(&[69, 0, 33, 33, 18, 47], 70)?;
        difference(&self.ours.gather(ours, &ids, 1.5)?, &self.plain.gather(plain, &ids, 1.5)?)
    }

    fn products(&self, [ours, plain]: &[Weights; 2], tokens: &[usize]) -> Result<f32> {
        let inputs = self.plain.gather(plain, &self.gpu().ids(&[0], 1)?, 1.0)?.dim(1)?;
        worst(tokens.iter().map(|&tokens| {
            let input = self.tensor(&[tokens, inputs])?;
            difference(&self.ours.multiply(&input, ours)?, &self.plain.multiply(&input, plain)?)
        }))
    }

    fn quantized(&self) -> Result<f32> {
        worst(QUANTIZED.map(|encoding| {
            let long = self.matrix(encoding, 70, 1_112)?;
            let odd = self.matrix(encoding, 70, 33)?;
            worst([self.embedding(&long), self.products(&long, &[1, 9, 30, 64, 65]), self.products(&odd, &[2])])
        }))
    }

    /// The long matrix has its inputs split, and goes through every stage of shared memory. The tall one takes several
    /// blocks.
    fn tiled(&self) -> Result<f32> {
        let long = QUANTIZED.map(|encoding| self.products(&self.matrix(encoding, 68, 1_112)?, &[30]));
        let tall =
            [Encoding::Q4, Encoding::Q8].map(|encoding| self.products(&self.matrix(encoding, 300, 360)?, &[140]));
        worst(long.into_iter().chain(tall))
    }

    fn norm(&self, rows: usize, width: usize) -> Result<f32> {
        let sum = self.tensor(&[rows, width])?;
        let addend = self.tensor(&[rows, width])?;
        let weights = [self.tensor(&[width])?, self.tensor(&[width])?];
        let [own, next] = weights.each_ref().map(|weight| RmsNorm { weight, epsilon: 0.1 });
        let cases = [(None, None), (Some(&addend), None), (Some(&addend), Some(own))];
        worst(cases.map(|(addend, own)| self.compare(|way| way.add_norm(sum.copy()?, addend, own, next))))
    }

    /// The runs of rows leave gaps, and have more updates than one launch takes.
    fn adapters(&self) -> Result<f32> {
        let source = |first_output, outputs: usize, rank| LowRankSource {
            first_output,
            rank,
            down: self.numbers(rank * 300),
            up: self.numbers(outputs * rank),
        };
        let adapters = [vec![source(0, 5, 1), source(9, 1, 2), source(10, 7, 1)], vec![source(3, 270, 9)]];
        let (input, rows) = (self.tensor(&[28, 300])?, (0..22).map(|row| (row..row + 1, 0)).chain([(24..27, 1)]));
        self.compare(|way| {
            let format = way.adapter_format();
            let updates = [format.updates(&adapters[0])?, format.updates(&adapters[1])?];
            let runs = Vec::from_iter(rows.clone().map(|(rows, adapter)| (rows, &updates[adapter])));
            Ok([format.addend(&input, &runs, 280)?])
        })
    }

    fn activations(&self) -> Result<f32> {
        let product = self.tensor(&[3, 600])?;
        let bias = self.tensor(&[600])?;
        let cases = [
            (None, false),
            (Some(Activation::Silu), true),
            (Some(Activation::Gelu), false),
            (Some(Activation::GeluTanh), true),
        ];
        worst(cases.map(|(activation, gated)| {
            self.compare(|way| Ok([way.finish(product.copy()?, Some(&bias), activation, gated)?]))
        }))
    }
}

fn worst(errors: impl IntoIterator<Item = Result<f32>>) -> Result<f32> {
    errors.into_iter().try_fold(0.0, |worst, error| Ok(error?.max(worst)))
}

/// The largest difference, as a share of the largest number expected. It is infinite if either has one that is no number.
fn difference(actual: &Tensor, expected: &Tensor) -> Result<f32> {
    let [actual, expected] =
        [actual, expected].map(|tensor| tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>());
    let (actual, expected) = (actual?, expected?);
    if actual.len() != expected.len() || !aloft_sampler::are_finite(&actual) || !aloft_sampler::are_finite(&expected) {
        return Ok(f32::INFINITY);
    }
    let largest = expected.iter().fold(f32::MIN_POSITIVE, |largest, value| value.abs().max(largest));
    Ok(actual.iter().zip(&expected).fold(0.0, |worst, (actual, expected)| (actual - expected).abs().max(worst))
        / largest)
}
