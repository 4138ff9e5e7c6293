//! A matrix that safetensors hold as several tensors: its codes, their scales, and perhaps zero points.

use std::array::from_fn;
use std::collections::HashMap;

use aloft_types::arithmetic::{BLOCK, Encoding, Levels};
use float8::F8E4M3;

use super::entry::{Entry, Files};
use super::kind::{DOUBLED_FP4, half_of_e8m0};
use super::scheme::{Method, Scheme};
use crate::Error;

/// Where in its 32 bits AWQ puts each of eight rows' codes.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
const FP8: &str = "F8_E4M3";

#[derive(Debug)]
pub struct Quantized {
    pub rows: usize,
    pub inputs: usize,
    pub codes: Entry,
    packing: Packing,
    bits: usize,
    is_symmetric: bool,
    scales: Entry,
    /// The rows and the inputs that share a scale.
    group: [usize; 2],
    zeros: Option<Entry>,
    /// Each input's group, which need not be its neighbours'.
    group_indices: Option<Entry>,
    /// It divides every scale.
    global_scale: Option<Entry>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Packing {
    /// Words hold consecutive inputs. Like AWQ, it has a column for each output.
    Gptq {
        zero_offset: u8,
    },
    /// Words hold the codes of eight outputs.
    Awq,
    /// Words hold consecutive inputs of one row.
    Words,
    Int8,
    Fp8,
    Fp4,
}

/// A [`Quantized`] matrix's tensors in memory.
pub struct Unpacker<'a> {
    matrix: &'a Quantized,
    codes: Vec<u8>,
    scales: Vec<f32>,
    zeros: Option<Vec<u8>>,
    /// `None` where each group is a run of inputs.
    group_indices: Option<Vec<usize>>,
}

impl Quantized {
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        [&self.codes, &self.scales].into_iter().chain(&self.zeros).chain(&self.group_indices).chain(&self.global_scale)
    }

    /// Removes the tensors of each quantized matrix from `entries`.
    pub fn take_all(entries: &mut HashMap<String, Entry>, scheme: &Scheme) -> Result<Vec<(String, Self)>, String> {
        let is_code = |suffix: &str, entry: &Entry| match suffix {
            "weight" => entry.is_of_type(FP8) || entry.is_of_type("I8"),
            _ => ["qweight", "weight_packed", "blocks"].contains(&suffix),
        };
        let has_codes =
            |name: &String, entry: &mut Entry| name.rsplit_once('.').is_some_and(|(_, suffix)| is_code(suffix, entry));
        let mut matrices = Vec::new();
        for (name, codes) in entries.extract_if(has_codes).collect::<Vec<_>>() {
            let stem = name.rsplit_once('.').map_or("", |(stem, _)| stem);
            let mut take =
                |suffixes: &[&str]| suffixes.iter().find_map(|suffix| entries.remove(&format!("{stem}.{suffix}")));
            let misfit = format!("the tensors of `{stem}` do not fit its `quantization_config`");
            matrices.push((format!("{stem}.weight"), Self::new(codes, scheme, &mut take).ok_or(misfit)?));
        }
        Ok(matrices)
    }

    fn new(codes: Entry, scheme: &Scheme, take: &mut dyn FnMut(&[&str]) -> Option<Entry>) -> Option<Self> {
        let (packing, bits) = match (codes.kind.as_ref().err()?.as_str(), scheme.method) {
            ("I32", Method::Gptq { zero_offset }) => (Packing::Gptq { zero_offset }, scheme.bits),
            ("I32", Method::Awq) => (Packing::Awq, 4),
            ("I32", _) => (Packing::Words, scheme.bits),
            ("I8", _) => (Packing::Int8, 8),
            (FP8, _) => (Packing::Fp8, 8),
            ("U8", _) => (Packing::Fp4, 4),
            _ => return None,
        };
        let numbers = codes.bytes.checked_mul(8)? / bits;
        let rows = match packing {
            Packing::Gptq { .. } => *codes.shape.get(1)?,
            Packing::Awq => numbers.checked_div(codes.shape[0])?,
            _ => codes.shape[0],
        };
        let inputs = numbers.checked_div(rows).filter(|&inputs| inputs > 0)?;
        take(&["weight_shape"]);
        let scales = take(&["scales", "weight_scale", "weight_scale_inv"])?;
        let group = match scheme.block {
            _ if scales.count() == 1 => [rows, inputs],
            Some(block) => block,
            None => [
                1,
                inputs
                    .div_ceil(Some(scales.count() / rows).filter(|&groups| groups > 0)?)
                    .next_power_of_two()
                    .min(inputs),
            ],
        };
        let matrix = Self {
            zeros: take(&["qzeros", "weight_zero_point"]).filter(|_| packing != Packing::Fp8),
            group_indices: take(&["g_idx", "weight_g_idx"]).filter(|_| scheme.may_reorder),
            global_scale: take(&["weight_global_scale"]),
            is_symmetric: scheme.is_symmetric,
            rows,
            inputs,
            codes,
            packing,
            bits,
            scales,
            group,
        };
        matrix.is_whole().then_some(matrix)
    }

    fn is_whole(&self) -> bool {
        let Self { rows, inputs, bits, scales, .. } = self;
        let is_float = scales.kind.is_ok() || [FP8, "U8", "F8_E8M0"].iter().any(|name| scales.is_of_type(name));
        let zero_rows =
            if self.packing == Packing::Int8 { rows.div_ceil(self.group[0]) } else { rows.next_multiple_of(32 / bits) };
        is_float
            && scales.count() == rows.div_ceil(self.group[0]) * self.groups()
            && (self.group[0] == 1 || matches!(self.packing, Packing::Int8 | Packing::Fp8))
            && self.zeros.as_ref().is_none_or(|zeros| zeros.bytes * 8 == zero_rows * self.groups() * bits)
            && self.group_indices.as_ref().is_none_or(|indices| indices.bytes == 4 * inputs)
            && self.global_scale.as_ref().is_none_or(|scale| scale.kind.is_ok() && scale.count() == 1)
    }

    /// In each row.
    fn groups(&self) -> usize {
        self.inputs.div_ceil(self.group[1])
    }

    /// The one that holds its integers as they are, if any does.
    pub fn exact_encoding(&self) -> Option<Encoding> {
        let has_whole = |size: usize| self.group[1].is_multiple_of(size) && self.inputs.is_multiple_of(BLOCK);
        match self.packing {
            Packing::Fp8 => None,
            _ if self.group_indices.is_some() => None,
            Packing::Fp4 if has_whole(BLOCK) => Some(Encoding::Q5),
            Packing::Fp4 => has_whole(BLOCK / 2).then_some(Encoding::Q6Halves),
            _ if self.bits == 4 => has_whole(BLOCK).then_some(Encoding::Q4),
            _ => (has_whole(BLOCK) && self.is_symmetric).then_some(Encoding::Q8),
        }
    }

    pub fn encoding(&self) -> Encoding {
        self.exact_encoding().unwrap_or(Encoding::Q8)
    }
}

impl<'a> Unpacker<'a> {
    pub fn read(matrix: &'a Quantized, files: &Files) -> Result<Self, Error> {
        let floats = |entry: &Entry| {
            let bytes = entry.read(files)?;
            Ok::<Vec<f32>, Error>(match entry.kind {
                Ok(kind) => kind.values(&bytes),
                Err(_) if entry.is_of_type(FP8) => bytes.into_iter().map(fp8).collect(),
                Err(_) => bytes.into_iter().map(|exponent| 2.0 * half_of_e8m0(exponent)).collect(),
            })
        };
        let global = matrix.global_scale.as_ref().map(floats).transpose()?.map_or(1.0, |scale| scale[0]);
        let divisor = if matrix.packing == Packing::Fp4 { 2.0 * global } else { global };
        let index = |stored: &[u8; 4]| u32::from_le_bytes(*stored) as usize;
        let indices = matrix.group_indices.as_ref().map(|indices| indices.read(files)).transpose()?;
        let group_indices: Option<Vec<usize>> = indices.map(|bytes| bytes.as_chunks().0.iter().map(index).collect());
        if group_indices.iter().flatten().any(|&group| group >= matrix.groups()) {
            let problem = format!("the group indices of `{}` name a group that it lacks", matrix.codes.name);
            return Err(Error::file(&files[matrix.codes.file].path, problem));
        }
        Ok(Self {
            matrix,
            codes: matrix.codes.read(files)?,
            scales: floats(&matrix.scales)?.into_iter().map(|scale| scale / divisor).collect(),
            zeros: matrix.zeros.as_ref().map(|zeros| zeros.read(files)).transpose()?,
            group_indices,
        })
    }

    pub fn values(&self, row: usize) -> impl Iterator<Item = f32> {
        (0..self.matrix.inputs).map(move |input| {
            let group = self.group_indices.as_ref().map_or(input / self.matrix.group[1], |indices| indices[input]);
            let level = match self.matrix.packing {
                Packing::Fp8 => fp8(self.codes[row * self.matrix.inputs + input]),
                _ => f32::from(self.level(row, input) - self.zero(row, group)),
            };
            level * self.scale(row, group)
        })
    }

    /// For a matrix that has an [exact encoding](Quantized::exact_encoding).
    pub fn levels(&self, row: usize) -> impl Iterator<Item = Levels> {
        (0..self.matrix.inputs).step_by(BLOCK).map(move |first| {
            let groups = [first, first + BLOCK / 2].map(|input| input / self.matrix.group[1]);
            // Eight bits have no room for an offset, and need none, since their zero point is the middle.
            let shift = if self.matrix.bits == 8 { self.zero(row, groups[0]) } else { 0 };
            Levels {
                levels: from_fn(|at| (self.level(row, first + at) - shift) as i8),
                scales: groups.map(|group| self.scale(row, group)),
                offsets: groups.map(|group| f32::from(shift - self.zero(row, group)) * self.scale(row, group)),
            }
        })
    }

    fn level(&self, row: usize, input: usize) -> i16 {
        let Quantized { rows, inputs, bits, packing, .. } = *self.matrix;
        let code = |index| unpack(&self.codes, index, bits);
        let per_word = 32 / bits;
        match packing {
            Packing::Gptq { .. } => code((input / per_word * rows + row) * per_word + input % per_word).into(),
            Packing::Awq => code(input * rows + awq_place(row)).into(),
            Packing::Words => code(row * inputs + input).into(),
            Packing::Int8 | Packing::Fp8 => code(row * inputs + input).cast_signed().into(),
            Packing::Fp4 => DOUBLED_FP4[usize::from(code(row * inputs + input))].into(),
        }
    }

    fn zero(&self, row: usize, group: usize) -> i16 {
        let Quantized { rows, bits, packing, .. } = *self.matrix;
        let (groups, per_word) = (self.matrix.groups(), 32 / bits);
        let Some(zeros) = &self.zeros else {
            return if matches!(packing, Packing::Int8 | Packing::Fp8 | Packing::Fp4) { 0 } else { 1 << (bits - 1) };
        };
        let code = |index| unpack(zeros, index, bits);
        match packing {
            Packing::Gptq { zero_offset } => i16::from(code(group * rows + row)) + i16::from(zero_offset),
            Packing::Awq => code(group * rows + awq_place(row)).into(),
            Packing::Words => code((row / per_word * groups + group) * per_word + row % per_word).into(),
            Packing::Int8 => code(row / self.matrix.group[0] * groups + group).cast_signed().into(),
            Packing::Fp8 | Packing::Fp4 => 0,
        }
    }

    fn scale(&self, row: usize, group: usize) -> f32 {
        let matrix = self.matrix;
        match matrix.packing {
            Packing::Gptq { .. } | Packing::Awq => self.scales[group * matrix.rows + row],
            _ => self.scales[row / matrix.group[0] * matrix.groups() + group],
        }
    }
}

/// Code `index` of some that have 4 or 8 bits, with the first in the lowest.
fn unpack(bytes: &[u8], index: usize, bits: usize) -> u8 {
    if bits == 8 { bytes[index] } else { bytes[index / 2] >> (index % 2 * 4) & 15 }
}

fn awq_place(row: usize) -> usize {
    row / 8 * 8 + AWQ_PLACES[row % 8]
}

fn fp8(bits: u8) -> f32 {
    F8E4M3::from_bits(bits).to_f32()
}
