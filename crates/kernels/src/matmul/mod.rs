//! Matrix products over packed weights.

mod activation;
mod format;
mod packed_file;
mod product;
mod weights;

use candle_core::{CpuStorage, CustomOp1, InplaceOp2, Layout, Result, Shape, Storage, Tensor, bail};

pub(crate) use activation::activate;
pub use packed_file::PackedFile;
pub use weights::{Matrix, MatrixSource, Rows, Weights};

use crate::{Cpu, rows_of};
use format::with_format;
use product::Product;

impl Cpu {
    /// `input × matrixᵀ + bias + addend`, and then the activation, if the matrix has one.
    pub fn matmul(
        &self,
        input: &Tensor,
        weights: &Weights,
        matrix: &Matrix,
        addend: Option<&Tensor>,
    ) -> Result<Tensor> {
        input.apply_op1_no_bwd(&Matmul { cpu: self, weights, matrix, addend })
    }

    /// Adds [`Self::matmul`] to `sum`, in place.
    pub fn add_matmul(
        &self,
        sum: &Tensor,
        input: &Tensor,
        weights: &Weights,
        matrix: &Matrix,
        addend: Option<&Tensor>,
    ) -> Result<()> {
        sum.inplace_op2(input, &Matmul { cpu: self, weights, matrix, addend })
    }
}

const NAME: &str = "aloft-matmul";

struct Matmul<'a> {
    cpu: &'a Cpu,
    weights: &'a Weights,
    matrix: &'a Matrix,
    addend: Option<&'a Tensor>,
}

impl Matmul<'_> {
    fn add_to(&self, input: &[f32], output: &mut [f32]) -> Result<()> {
        let Self { cpu: Cpu { isa, pool }, weights, matrix, addend } = *self;
        let held = addend.map(Tensor::storage_and_layout);
        let addend = match held.as_ref().map(|(storage, layout)| (&**storage, layout)) {
            None => &[],
            Some((Storage::Cpu(storage), layout)) if layout.dims()[0] * matrix.inputs == input.len() => {
                rows_of(storage, layout, matrix.source_rows())?
            }
            Some((_, layout)) => bail!("an addend of shape {:?} does not match its product", layout.shape()),
        };
        with_format!(matrix.encoding, F => {
            isa.run(Product::<F> { pool, matrix, blocks: weights.blocks::<F>(matrix), input, addend, output });
        });
        Ok(())
    }
}

impl CustomOp1 for Matmul<'_> {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(&self, input: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let (rows, _) = layout.shape().dims2()?;
        let mut output = self.cpu.pool.zeroed(rows * self.matrix.outputs);
        self.add_to(rows_of(input, layout, self.matrix.inputs)?, &mut output)?;
        Ok((CpuStorage::F32(output), (rows, self.matrix.outputs).into()))
    }
}

impl InplaceOp2 for Matmul<'_> {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(&self, sum: &mut CpuStorage, sum_layout: &Layout, input: &CpuStorage, layout: &Layout) -> Result<()> {
        let shape = [layout.shape().dims2()?.0, self.matrix.outputs];
        match (sum, sum_layout.contiguous_offsets()) {
            (CpuStorage::F32(sum), Some((start, end))) if sum_layout.dims() == shape => {
                self.add_to(rows_of(input, layout, self.matrix.inputs)?, &mut sum[start..end])
            }
            _ => bail!("expected a contiguous f32 sum of shape {shape:?}, got {sum_layout:?}"),
        }
    }
}
