//! Weights on the device. Those of 16 bits go to cuBLAS, and quantized ones to `packed.cu`.

use aloft_types::arithmetic::{BLOCK, Encoding};
use candle_core::{DType, Result, Tensor, WithDType, bail};
use half::{bf16, f16};
use parking_lot::Mutex;

use super::launch::{Geometry, words};
use super::{Gpu, Ids, WARP};
use crate::{Cpu, MatrixSource, Weights};

const THREADS: usize = 256;
/// In the kernels' order.
const ENCODINGS: [Encoding; 5] = [Encoding::Q4, Encoding::Q5, Encoding::Q4Halves, Encoding::Q6Halves, Encoding::Q8];
/// For up to each number of tokens. Past them arithmetic is the limit, so the weights are unpacked for cuBLAS.
const PRODUCTS: [(usize, &str); 4] = [(8, "product_8"), (16, "product_16"), (32, "product_32"), (64, "product_64")];
/// Weights that are unpacked at once.
const UNPACKED: usize = 64 << 20;

/// It has a row for each output.
pub struct Matrix {
    values: Tensor,
    /// Its place in `ENCODINGS`, if it is quantized.
    packing: Option<usize>,
    rows: usize,
    inputs: usize,
}

impl Matrix {
    pub fn is_quantized(encoding: Encoding) -> bool {
        ENCODINGS.contains(&encoding)
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// `None` if it is quantized.
    pub fn dense(&self) -> Option<&Tensor> {
        self.packing.is_none().then_some(&self.values)
    }
}

impl Gpu {
    /// Takes the weights alone, in the order of their rows: `cpu` rounds them, and the host then keeps none.
    pub fn upload(&self, cpu: &Cpu, source: &MatrixSource<'_>) -> Result<Matrix> {
        let MatrixSource { rows, inputs, encoding, .. } = *source;
        let packing = ENCODINGS.iter().position(|&packed| packed == encoding);
        let values = match (packing, self.half) {
            (None, DType::BF16) => self.narrowed(cpu, source, bf16::from_f32)?,
            (None, _) => self.narrowed(cpu, source, f16::from_f32)?,
            (Some(_), _) => {
                let mut weights =
                    Weights::reserve(rows.next_multiple_of(BLOCK) * inputs.div_ceil(BLOCK) * encoding.block_bytes())?;
                let packed = weights.pack(cpu, &MatrixSource { gated: false, bias: None, ..*source })?;
                Tensor::new(weights.bytes(&packed), &self.device)?
            }
        };
        Ok(Matrix { values, packing, rows, inputs })
    }

    /// An embedding lookup, times `scale`.
    pub fn gather(&self, table: &Matrix, ids: &Ids, scale: f32) -> Result<Tensor> {
        if ids.bound > table.rows {
            bail!("ids up to {} may be outside a matrix of {} rows", ids.bound, table.rows);
        }
        let (output, geometry) =
            (self.empty(ids.count, table.inputs, DType::F32)?, Geometry::new([ids.count, 1, 1], THREADS));
        let tensors = [Some(&table.values), Some(&ids.words)];
        match table.packing {
            None => self.launch("gather", geometry, &output, &tensors, &words![ids.stride, table.inputs, scale])?,
            Some(packing) => {
                let words = words![ids.stride, table.inputs, scale, packing];
                self.launch("gather_packed", geometry, &output, &tensors, &words)?
            }
        }
        Ok(output)
    }

    /// `input × matrixᵀ`.
    pub fn multiply(&self, input: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        let (&Matrix { ref values, packing, rows, inputs }, tokens) = (matrix, input.dim(0)?);
        self.expect(input, self.half, &[tokens, inputs])?;
        let output = self.empty(tokens, rows, DType::F32)?;
        self.note_used([input, values]);
        let product = PRODUCTS.into_iter().find(|&(most, _)| tokens <= most && inputs.is_multiple_of(4));
        match (packing, product) {
            (None, _) => self.driver.multiply(&output, input, values)?,
            (Some(packing), Some((_, kernel))) => {
                let geometry = Geometry::new([rows.div_ceil(BLOCK), 1, 1], THREADS).sharing(THREADS * 8);
                self.launch(
                    kernel,
                    geometry,
                    &output,
                    &[Some(values), Some(input)],
                    &words![packing, rows, inputs, tokens],
                )?;
            }
            (Some(packing), None) => {
                let at_once = (UNPACKED / inputs).max(1).next_multiple_of(BLOCK);
                for first in (0..rows).step_by(at_once) {
                    let count = at_once.min(rows - first);
                    let grid = [count.div_ceil(BLOCK), inputs.div_ceil(BLOCK).div_ceil(THREADS / WARP), 1];
                    let (unpacked, words) =
                        (self.empty(count, inputs, self.half)?, words![packing, first / BLOCK, count, inputs]);
                    self.launch("unpack", Geometry::new(grid, THREADS), &unpacked, &[Some(values)], &words)?;
                    self.driver.multiply(&output.narrow(1, first, count)?, input, &unpacked)?;
                }
            }
        }
        Ok(output)
    }

    fn narrowed<T: WithDType>(
        &self,
        cpu: &Cpu,
        source: &MatrixSource<'_>,
        narrow: impl Fn(f32) -> T + Sync,
    ) -> Result<Tensor> {
        let MatrixSource { rows, inputs, read, .. } = *source;
        let (mut narrowed, outcome) = (vec![narrow(0.0); rows * inputs], Mutex::new(Ok(())));
        cpu.pool.for_each_chunk(&mut narrowed, BLOCK * inputs, |strip, narrowed| {
            match read(strip * BLOCK..strip * BLOCK + narrowed.len() / inputs) {
                Ok(rows) => narrowed.iter_mut().zip(rows.into_values()).for_each(|(to, from)| *to = narrow(from)),
                Err(error) => *outcome.lock() = Err(error),
            }
        });
        outcome.into_inner().and_then(|()| Tensor::from_vec(narrowed, (rows, inputs), &self.device))
    }
}
