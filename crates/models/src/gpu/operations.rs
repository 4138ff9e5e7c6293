//! Each operation on a GPU in two ways: our kernel, and the plain candle path that it is checked against.

use std::ops::Range;
use std::sync::Arc;

use aloft_checkpoint::Rope;
use aloft_kernels::gpu::{Cache, Gpu, Ids, Matrix, Plan, RmsNorm, Rotation};
use aloft_kernels::{Cpu, MatrixSource};
use aloft_types::arithmetic::{Activation, BLOCK, Encoding, Reach, Scoring};
use aloft_types::model::PageId;
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};

use super::{Operation, pages};
use crate::heads::split;
use crate::lora::CandleFormat;
use crate::reference;

/// Queries that the plain path attends with at once. It holds a score for each of them, each head and each position.
const PLAIN_QUERIES: usize = 256;

pub struct Operations {
    pub gpu: Gpu,
    pub cpu: Arc<Cpu>,
    /// These take the plain path.
    pub avoided: Vec<Operation>,
}

pub enum Weights {
    Ours(Matrix),
    Plain(QMatMul),
}

/// A rope as each of the two ways needs it.
pub struct GpuRope {
    rope: Rope,
    rotation: Rotation,
}

impl Weights {
    pub fn rows(&self) -> Result<usize> {
        match self {
            Self::Ours(matrix) => Ok(matrix.rows()),
            Self::Plain(QMatMul::QTensor(quantized)) => quantized.shape().dim(0),
            Self::Plain(QMatMul::Tensor(values) | QMatMul::TensorF16(values)) => values.dim(0),
        }
    }
}

impl GpuRope {
    pub fn new(rope: Rope, device: &Device) -> Result<Self> {
        let rotation = Rotation { frequencies: Tensor::new(&rope.frequencies[..], device)?, magnitude: rope.magnitude };
        Ok(Self { rope, rotation })
    }
}

impl Operations {
    pub fn new(gpu: &Gpu, cpu: &Arc<Cpu>, avoided: &[Operation]) -> Self {
        let gpu = gpu.keeping(|variant| !avoided.contains(&Operation::Variant(variant)));
        Self { gpu, cpu: Arc::clone(cpu), avoided: avoided.to_vec() }
    }

    pub fn trusts(&self, operation: Operation) -> bool {
        !self.avoided.contains(&operation)
    }

    pub fn adapter_format(&self) -> CandleFormat {
        let gpu = self.trusts(Operation::Adapters).then(|| self.gpu.clone());
        CandleFormat { device: self.gpu.device().clone(), dtype: self.gpu.half(), gpu }
    }

    pub fn upload(&self, source: &MatrixSource<'_>) -> Result<Weights> {
        if Matrix::is_quantized(source.encoding) && !self.trusts(Operation::QuantizedWeights) {
            return self.upload_plain(source);
        }
        self.gpu.upload(&self.cpu, source).map(Weights::Ours)
    }

    /// In candle's own format of the same size, since the memory has been counted. Failing that, in f32.
    pub fn upload_plain(
        &self,
        &MatrixSource { rows, inputs, encoding, read, .. }: &MatrixSource<'_>,
    ) -> Result<Weights> {
        let values = Tensor::from_vec(read(0..rows)?.into_values(), (rows, inputs), &Device::Cpu)?;
        let format = match encoding {
            Encoding::Q4 | Encoding::Q4Halves => Some(GgmlDType::Q4_1),
            Encoding::Q5 | Encoding::Q6Halves => Some(GgmlDType::Q5_1),
            Encoding::Q8 => Some(GgmlDType::Q8_0),
            Encoding::F16 | Encoding::Bf16 | Encoding::F32 => None,
        };
        Ok(Weights::Plain(match format.filter(|_| inputs.is_multiple_of(BLOCK)) {
            Some(format) => QMatMul::from_qtensor(QTensor::quantize_onto(&values, format, self.gpu.device())?)?,
            None => QMatMul::Tensor(values.to_device(self.gpu.device())?),
        }))
    }

    pub fn gather(&self, table: &Weights, ids: &Ids, scale: f32) -> Result<Tensor> {
        let rows = match table {
            Weights::Plain(table) => table.embedding(&ids.to_tensor()?),
            Weights::Ours(table) => match table.dense().filter(|_| !self.trusts(Operation::Embedding)) {
                Some(values) => values.embedding(&ids.to_tensor()?),
                None => return self.gpu.gather(table, ids, scale),
            },
        };
        rows?.to_dtype(DType::F32)? * f64::from(scale)
    }

    pub fn multiply(&self, input: &Tensor, weights: &Weights) -> Result<Tensor> {
        match weights {
            Weights::Plain(weights) => weights.forward(&input.to_dtype(DType::F32)?),
            Weights::Ours(matrix) => match matrix.dense().filter(|_| !self.trusts(Operation::Product)) {
                Some(values) => {
                    // candle has no bf16 product on the CPU, where the tests run this.
                    let dtype = if values.device().is_cpu() { DType::F32 } else { values.dtype() };
                    input.to_dtype(dtype)?.matmul(&values.to_dtype(dtype)?.t()?)?.to_dtype(DType::F32)
                }
                None => self.gpu.multiply(&input.to_dtype(self.gpu.half())?, matrix),
            },
        }
    }

    /// See [`reference::finish`]. It may reuse the memory of `product`.
    pub fn finish(
        &self,
        product: Tensor,
        bias: Option<&Tensor>,
        activation: Option<Activation>,
        gated: bool,
    ) -> Result<Tensor> {
        if !self.trusts(Operation::Activation) {
            return reference::finish(product, bias, activation, gated);
        }
        bias.iter().try_for_each(|bias| self.gpu.add_bias(&product, bias))?;
        activation.map_or(Ok(product.clone()), |activation| self.gpu.activate(&product, activation, gated))
    }

    /// See [`Gpu::add_norm`]. It returns the sum too, and may reuse its memory.
    pub fn add_norm(
        &self,
        sum: Tensor,
        addend: Option<&Tensor>,
        addend_norm: Option<RmsNorm<'_>>,
        norm: RmsNorm<'_>,
    ) -> Result<[Tensor; 2]> {
        if self.trusts(Operation::Norm) {
            return self.gpu.add_norm(&sum, addend, addend_norm, norm).map(|normed| [sum, normed]);
        }
        let sum = match addend {
            Some(addend) => (sum + plain_norm(addend, addend_norm)?)?,
            None => sum,
        };
        plain_norm(&sum, Some(norm)).map(|normed| [sum, normed])
    }

    pub fn rotate_and_store(
        &self,
        qkv: &Tensor,
        norms: Option<[RmsNorm<'_>; 2]>,
        gpu_rope: Option<&GpuRope>,
        layer: (&Cache, usize),
        plan: &Plan,
    ) -> Result<Tensor> {
        if self.trusts(Operation::RopeAndStore) {
            return self.gpu.rotate_and_store(qkv, norms, gpu_rope.map(|gpu_rope| &gpu_rope.rotation), layer, plan);
        }
        let positions = || plan.sequences.iter().flat_map(|(positions, _)| positions.clone());
        let rotations: Vec<f32> =
            gpu_rope.iter().flat_map(|gpu_rope| positions().flat_map(|at| gpu_rope.rope.rotation(at))).collect();
        let prepare =
            |heads, which: usize| reference::rotate(plain_norm(heads, norms.map(|norms| norms[which]))?, &rotations);
        let [queries, keys, values] = split(qkv, layer.0.heads())?;
        let (queries, keys) = (prepare(&queries, 0)?, prepare(&keys, 1)?);
        for (first, positions, pages) in sequences(plan) {
            let own = |all: &Tensor| all.narrow(0, first, positions.len());
            pages::write(layer, pages, positions.start, [own(&keys)?, own(&values)?])?;
        }
        queries.flatten_from(1)?.to_dtype(self.gpu.half())
    }

    pub fn attend(
        &self,
        queries: &Tensor,
        reach: Reach,
        scale: f32,
        layer: (&Cache, usize),
        plan: &Plan,
    ) -> Result<Tensor> {
        if self.trusts(Operation::Attention) {
            return self.gpu.attend(queries, reach, scale, layer, plan);
        }
        plain_attention(queries, reach, &Scoring::scaled(scale), layer, plan)
    }
}

pub fn plain_attention(
    queries: &Tensor,
    reach: Reach,
    scoring: &Scoring,
    layer: (&Cache, usize),
    plan: &Plan,
) -> Result<Tensor> {
    let queries = queries.to_dtype(DType::F32)?.reshape((plan.rows(), (), layer.0.heads().dim))?;
    let mut outputs = Vec::new();
    for (first_row, positions, pages) in sequences(plan) {
        let [keys, values] = pages::read(layer, pages)?.map(|whole| whole.narrow(0, 0, positions.end));
        let (keys, values) = (keys?, values?);
        for start in positions.clone().step_by(PLAIN_QUERIES) {
            let own = start..positions.end.min(start + PLAIN_QUERIES);
            let queries = queries.narrow(0, first_row + start - positions.start, own.len())?;
            outputs.push(reference::attend([&queries, &keys, &values], own, reach, scoring)?);
        }
    }
    Tensor::cat(&outputs, 0)
}

fn plain_norm(input: &Tensor, norm: Option<RmsNorm<'_>>) -> Result<Tensor> {
    norm.map_or(Ok(input.clone()), |norm| reference::norm(input, norm.weight, None, norm.epsilon))
}

/// Each one's first row, its positions in this step, and its pages.
fn sequences(plan: &Plan) -> impl Iterator<Item = (usize, Range<usize>, &[PageId])> {
    plan.sequences.iter().scan(0, |end, (positions, pages)| {
        Some((std::mem::replace(end, *end + positions.len()), positions.clone(), &pages[..]))
    })
}
