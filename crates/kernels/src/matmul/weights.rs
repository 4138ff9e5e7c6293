//! Packing matrices into strips, once, at load.

use std::ops::Range;
use std::sync::Arc;

use aloft_types::arithmetic::{Activation, BLOCK, Encoding, Levels};
use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::{Device, Result, Tensor, bail};
use half::f16;
use memmap2::MmapMut;
use parking_lot::Mutex;

use super::PackedFile;
use super::format::{self, Format, PANELS, block_of, with_format};
use crate::simd::{Kernel, LANES, Lanes, Simd};
use crate::{Cpu, memory};

/// All of a model's matrices, in one mapping so that huge pages waste nothing between them.
pub struct Weights {
    memory: MmapMut,
    used: usize,
    packed: Option<Arc<PackedFile>>,
}

/// One matrix within [`Weights`].
pub struct Matrix {
    bytes: Range<usize>,
    pub(super) encoding: Encoding,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) activation: Option<Activation>,
    pub(super) gated: bool,
    /// One entry a strip, or none at all.
    pub(super) bias: Vec<[Lanes; PANELS]>,
}

/// A row-major matrix to pack, with a row for each output. It is read a few rows at a time, so the
/// unpacked matrix is never in memory.
#[derive(Clone, Copy)]
pub struct MatrixSource<'a> {
    pub rows: usize,
    pub inputs: usize,
    pub encoding: Encoding,
    pub activation: Option<Activation>,
    /// Only the first half of the rows is activated, and it multiplies the second.
    pub gated: bool,
    pub bias: Option<&'a [f32]>,
    pub read: &'a (dyn Fn(Range<usize>) -> Result<Rows> + Sync),
}

/// Whole rows, end to end.
pub enum Rows {
    Values(Vec<f32>),
    /// The bits of numbers as the file has them.
    Bf16(Vec<u16>),
    F16(Vec<u16>),
    /// Of a kind that the matrix's encoding holds.
    Levels(Vec<Levels>),
}

impl Rows {
    #[inline]
    pub fn into_values(self) -> Vec<f32> {
        match self {
            Self::Values(values) => values,
            Self::Bf16(bits) => bits.into_iter().map(|bits| f32::from_bits(u32::from(bits) << 16)).collect(),
            Self::F16(bits) => bits.into_iter().map(|bits| f16::from_bits(bits).to_f32()).collect(),
            Self::Levels(levels) => levels.iter().flat_map(Levels::values).collect(),
        }
    }
}

impl Matrix {
    pub(super) fn strips(&self) -> usize {
        self.outputs.div_ceil(self.strip_outputs())
    }

    /// A gated strip holds one panel of gates and the panel that they gate.
    pub(super) fn strip_outputs(&self) -> usize {
        if self.gated { LANES } else { PANELS * LANES }
    }

    /// Its outputs before they are gated.
    pub(super) fn source_rows(&self) -> usize {
        self.outputs * (1 + usize::from(self.gated))
    }

    pub(super) fn strip_blocks(&self) -> usize {
        self.inputs.div_ceil(BLOCK)
    }

    /// The source rows that a panel holds: fewer than 16, or none, at the matrix's edge.
    pub(super) fn panel_rows(&self, strip: usize, panel: usize) -> Range<usize> {
        let (base, first) =
            if self.gated { (panel * self.outputs, strip * LANES) } else { (0, (strip * PANELS + panel) * LANES) };
        base + first.min(self.outputs)..base + (first + LANES).min(self.outputs)
    }

    fn strip_bias(&self, bias: &[f32], strip: usize) -> [Lanes; PANELS] {
        std::array::from_fn(|panel| {
            let bias = &bias[self.panel_rows(strip, panel)];
            std::array::from_fn(|lane| bias.get(lane).copied().unwrap_or(0.0))
        })
    }
}

impl Weights {
    pub fn reserve(bytes: usize) -> Result<Self> {
        Ok(Self { memory: memory::reserve(bytes)?, used: 0, packed: None })
    }

    /// Matrices are read from a file that has been kept, and written to a new one. They must come in the same order.
    pub fn set_packed_file(&mut self, file: Option<Arc<PackedFile>>) {
        self.packed = file;
    }

    pub fn pack(&mut self, cpu: &Cpu, source: &MatrixSource<'_>) -> Result<Matrix> {
        with_format!(source.encoding, F => self.pack_as::<F>(cpu, source))
    }

    /// Rows `ids` of a matrix that is not gated, as f32: an embedding lookup.
    pub fn rows(&self, matrix: &Matrix, ids: &[u32]) -> Result<Tensor> {
        let mut values = Vec::with_capacity(ids.len() * matrix.inputs + BLOCK);
        for (index, &id) in ids.iter().enumerate() {
            let row = id as usize;
            if row >= matrix.outputs {
                bail!("row {row} is outside a matrix of {} rows", matrix.outputs);
            }
            let (strip, panel, lane) = (row / (PANELS * LANES), row / LANES % PANELS, row % LANES);
            with_format!(matrix.encoding, F => {
                let blocks = &self.blocks::<F>(matrix)[strip * matrix.strip_blocks()..][..matrix.strip_blocks()];
                values.extend(blocks.iter().flat_map(|block| F::unpack(block, panel, lane)));
            });
            values.truncate((index + 1) * matrix.inputs);
        }
        Tensor::from_vec(values, (ids.len(), matrix.inputs), &Device::Cpu)
    }

    pub(crate) fn bytes(&self, matrix: &Matrix) -> &[u8] {
        &self.memory[matrix.bytes.clone()]
    }

    pub(super) fn blocks<F: Format>(&self, matrix: &Matrix) -> &[F::Block] {
        cast_slice(self.bytes(matrix))
    }

    fn pack_as<F: Format>(&mut self, cpu: &Cpu, source: &MatrixSource<'_>) -> Result<Matrix> {
        let MatrixSource { rows, inputs, encoding, activation, gated, .. } = *source;
        let outputs = if gated { rows / 2 } else { rows };
        let mut matrix = Matrix { bytes: 0..0, encoding, inputs, outputs, activation, gated, bias: Vec::new() };
        matrix.bytes = self.used..self.used + matrix.strips() * matrix.strip_blocks() * size_of::<F::Block>();
        if let Some(bias) = source.bias {
            matrix.bias = (0..matrix.strips()).map(|strip| matrix.strip_bias(bias, strip)).collect();
        }
        let reserved = self.memory.len();
        let Some(memory) = self.memory.get_mut(matrix.bytes.clone()) else {
            bail!("the weights need more than the {reserved} bytes that were counted for them");
        };
        let packed = self.packed.as_deref();
        let outcome = Mutex::new(Ok(()));
        cpu.pool.for_each_chunk(cast_slice_mut::<_, F::Block>(memory), matrix.strip_blocks(), |strip, blocks| {
            let offset = matrix.bytes.start + strip * size_of_val(blocks);
            if packed.is_some_and(|packed| packed.read(offset, cast_slice_mut(blocks))) {
                return;
            }
            for panel in 0..PANELS {
                match (source.read)(matrix.panel_rows(strip, panel)) {
                    Ok(rows) => cpu.isa.run(PackPanel::<F> { rows, inputs, panel, blocks }),
                    Err(error) => *outcome.lock() = Err(error),
                }
            }
            if let Some(packed) = packed {
                packed.write(offset, cast_slice(blocks));
            }
        });
        self.used = matrix.bytes.end;
        outcome.into_inner().map(|()| matrix)
    }
}

struct PackPanel<'a, F: Format> {
    rows: Rows,
    inputs: usize,
    panel: usize,
    blocks: &'a mut [F::Block],
}

impl<F: Format> Kernel for PackPanel<'_, F> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        match self.rows {
            Rows::Levels(levels) => {
                for (lane, row) in levels.chunks_exact(self.blocks.len()).enumerate() {
                    for (levels, block) in row.iter().zip(self.blocks.iter_mut()) {
                        F::adopt(simd, levels, block, self.panel, lane);
                    }
                }
            }
            numbers => {
                for (lane, row) in numbers.into_values().chunks_exact(self.inputs).enumerate() {
                    for (index, block) in self.blocks.iter_mut().enumerate() {
                        F::pack(simd, &block_of(row, index), block, self.panel, lane);
                    }
                }
            }
        }
    }
}
