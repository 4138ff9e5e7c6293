//! Weights on the device: how they get there, and lookups in them.

use aloft_types::arithmetic::{BLOCK, Encoding};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use candle_core::{DType, Result, Tensor, WithDType, bail};
use half::{bf16, f16};
use parking_lot::Mutex;

use super::launch::{Geometry, words};
use super::{Gpu, Ids, layout, threads_for};
use crate::{Cpu, MatrixSource, Rows, Weights};

/// In the kernels' order. The last stands for 16 bits of either kind.
const PACKINGS: [Encoding; 6] =
    [Encoding::Q4, Encoding::Q5, Encoding::Q4Halves, Encoding::Q6Halves, Encoding::Q8, Encoding::Bf16];
const UNQUANTIZED: Packing = Packing(PACKINGS.len() - 1);

/// It has a row for each output.
pub struct Matrix {
    pub(super) values: Tensor,
    /// `None` if it is plain rows of 16-bit numbers, for cuBLAS.
    pub(super) packing: Option<Packing>,
    pub(super) rows: usize,
    pub(super) inputs: usize,
    /// A mixture of experts has one for each expert, end to end.
    pub(super) count: usize,
}

/// A place in `PACKINGS`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Packing(pub usize);

/// Matrices of one shape and encoding that are packed on the host, on their way to be one [`Matrix`].
#[derive(Default)]
pub struct Packed {
    words: Vec<u32>,
    /// The packing, the rows and the inputs of each.
    shapes: Vec<(Packing, usize, usize)>,
}

impl Packing {
    fn of(encoding: Encoding) -> Self {
        PACKINGS.iter().position(|&packed| packed == encoding).map_or(UNQUANTIZED, Self)
    }

    /// Of 32 inputs of 32 rows.
    pub fn block_bytes(self) -> usize {
        BLOCK * PACKINGS[self.0].block_bytes()
    }
}

impl Matrix {
    pub fn is_quantized(encoding: Encoding) -> bool {
        Packing::of(encoding) != UNQUANTIZED
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// `None` if it is packed.
    pub fn dense(&self) -> Option<&Tensor> {
        self.packing.is_none().then_some(&self.values)
    }
}

impl Gpu {
    /// Takes the weights alone, in the order of their rows: `cpu` rounds them, and the host then keeps none.
    pub fn upload(&self, cpu: &Cpu, source: &MatrixSource<'_>) -> Result<Matrix> {
        if Matrix::is_quantized(source.encoding) {
            let mut packed = Packed::default();
            self.pack(cpu, source, &mut packed)?;
            return self.upload_packed(&packed);
        }
        let values = match self.half() {
            DType::BF16 => self.upload_dense::<bf16>(cpu, source)?,
            _ => self.upload_dense::<f16>(cpu, source)?,
        };
        Ok(Matrix { values, packing: None, rows: source.rows, inputs: source.inputs, count: 1 })
    }

    /// Adds a matrix to `packed`.
    pub fn pack(&self, cpu: &Cpu, source: &MatrixSource<'_>, packed: &mut Packed) -> Result<()> {
        let MatrixSource { rows, inputs, encoding, .. } = *source;
        let (packing, start) = (Packing::of(encoding), packed.words.len());
        let block_words = packing.block_bytes() / size_of::<u32>();
        let strip_words = inputs.div_ceil(BLOCK) * block_words;
        packed.shapes.push((packing, rows, inputs));
        packed.words.resize(start + rows.div_ceil(BLOCK) * strip_words, 0);
        let strips = &mut packed.words[start..];
        if packing == UNQUANTIZED {
            let pack = |numbers: &[u16], strip: &mut [u16]| layout::pack_unquantized(numbers, inputs, strip);
            return self.for_each_strip(cpu, source, cast_slice_mut(strips), 2 * strip_words, pack);
        }

        let mut weights = Weights::reserve(size_of_val(strips))?;
        let matrix = weights.pack(cpu, &MatrixSource { gated: false, bias: None, ..*source })?;
        let cpu_strips: &[u32] = cast_slice(weights.bytes(&matrix));
        cpu.pool.for_each_chunk(strips, strip_words, |index, strip| {
            let blocks = cpu_strips[index * strip_words..].chunks(block_words).zip(strip.chunks_mut(block_words));
            blocks.for_each(|(from, to)| layout::reorder_quantized(encoding, from, to));
        });
        Ok(())
    }

    pub fn upload_packed(&self, Packed { words, shapes }: &Packed) -> Result<Matrix> {
        let Some(&(packing, rows, inputs)) = shapes.first().filter(|first| shapes.iter().all(|other| other == *first))
        else {
            bail!("matrices that are multiplied as a group must have one shape and one encoding");
        };
        let values = Tensor::new(&words[..], &self.device)?;
        Ok(Matrix { values, packing: Some(packing), rows, inputs, count: shapes.len() })
    }

    /// An embedding lookup, times `scale`.
    pub fn gather(&self, table: &Matrix, ids: &Ids, scale: f32) -> Result<Tensor> {
        if ids.bound > table.rows {
            bail!("ids up to {} may be outside a matrix of {} rows", ids.bound, table.rows);
        }
        let output = self.empty(ids.count, table.inputs, DType::F32)?;
        let geometry = Geometry::new([ids.count, 1, 1], threads_for(table.inputs));
        let tensors = [Some(&table.values), Some(&ids.words)];
        match table.packing {
            None => self.launch("gather", geometry, &output, &tensors, &words![ids.stride, table.inputs, scale])?,
            Some(Packing(packing)) => {
                let words = words![ids.stride, table.inputs, scale, packing];
                self.launch("gather_packed", geometry, &output, &tensors, &words)?
            }
        }
        Ok(output)
    }

    fn upload_dense<T: WithDType + Pod>(&self, cpu: &Cpu, source: &MatrixSource<'_>) -> Result<Tensor> {
        let mut numbers: Vec<T> = bytemuck::zeroed_vec(source.rows * source.inputs);
        let copy = |numbers: &[u16], strip: &mut [u16]| strip.copy_from_slice(numbers);
        self.for_each_strip(cpu, source, cast_slice_mut(&mut numbers), BLOCK * source.inputs, copy)?;
        Tensor::from_vec(numbers, (source.rows, source.inputs), &self.device)
    }

    /// Gives `fill` each run of 32 rows in this GPU's 16 bits, with that run's part of `output`.
    fn for_each_strip(
        &self,
        cpu: &Cpu,
        source: &MatrixSource<'_>,
        output: &mut [u16],
        strip_length: usize,
        fill: impl Fn(&[u16], &mut [u16]) + Sync,
    ) -> Result<()> {
        let outcome = Mutex::new(Ok(()));
        cpu.pool.for_each_chunk(output, strip_length, |index, strip| {
            match (source.read)(index * BLOCK..source.rows.min((index + 1) * BLOCK)) {
                Ok(rows) => fill(&self.narrowed(rows), strip),
                Err(error) => *outcome.lock() = Err(error),
            }
        });
        outcome.into_inner()
    }

    /// Numbers that the file already has in this GPU's type are not converted at all.
    fn narrowed(&self, rows: Rows) -> Vec<u16> {
        match (rows, self.half()) {
            (Rows::Bf16(bits), DType::BF16) | (Rows::F16(bits), DType::F16) => bits,
            (rows, DType::BF16) => {
                rows.into_values().into_iter().map(|value| bf16::from_f32(value).to_bits()).collect()
            }
            (rows, _) => rows.into_values().into_iter().map(|value| f16::from_f32(value).to_bits()).collect(),
        }
    }
}
