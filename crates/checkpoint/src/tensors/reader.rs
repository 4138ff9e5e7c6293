//! Reading some rows of one tensor.

use std::ops::Range;
use std::sync::OnceLock;

use aloft_types::arithmetic::{Encoding, Levels};

use super::entry::{Entry, Files};
use super::kind::Kind;
use super::quantized::{Quantized, Unpacker};
use super::views::{Change, Form, View};
use crate::Error;

pub struct StoredTensor<'a> {
    files: &'a Files,
    view: &'a View,
    /// A tensor whose rows are scattered through its file is read whole, once, by the first thread that wants some.
    whole: OnceLock<Result<Vec<u8>, Error>>,
    unpacker: OnceLock<Result<Unpacker<'a>, Error>>,
}

impl<'a> StoredTensor<'a> {
    pub(super) fn new(files: &'a Files, view: &'a View) -> Self {
        Self { files, view, whole: OnceLock::new(), unpacker: OnceLock::new() }
    }

    pub fn rows(&self) -> usize {
        self.view.shape[0]
    }

    /// Returns once a download has brought it. Reading would wait too, but on threads that other models' steps need.
    pub fn wait_until_here(&self) -> Result<(), Error> {
        let entries = match &self.view.form {
            Form::Quantized(quantized) => quantized.entries().collect(),
            Form::Rows(entry) | Form::Columns(entry) => vec![entry],
        };
        entries.into_iter().try_for_each(|entry| self.files[entry.file].wait_for(entry.offset + entry.bytes as u64))
    }

    /// Whether its levels go into `encoding` as they are.
    pub fn has_levels_of(&self, encoding: Encoding) -> bool {
        self.view.has_levels_of(encoding)
    }

    /// Whether [`Self::bits`] are its numbers in `encoding`, which has 16 bits.
    pub fn has_bits_of(&self, encoding: Encoding) -> bool {
        matches!(self.view.kind(), Some(Kind::Bf16 | Kind::F16))
            && self.view.encoding() == encoding
            && self.view.change.is_none()
    }

    pub fn bits(&self, rows: Range<usize>) -> Result<Vec<u16>, Error> {
        Ok(self.bytes(rows)?.as_chunks().0.iter().map(|&stored| u16::from_le_bytes(stored)).collect())
    }

    pub fn levels(&self, rows: Range<usize>) -> Result<Vec<Levels>, Error> {
        if let Form::Quantized(quantized) = &self.view.form {
            let unpacker = self.unpacker(quantized)?;
            return Ok(rows.flat_map(|row| unpacker.levels(self.view.order.stored(row))).collect());
        }
        Ok(self.kind().levels(&self.bytes(rows)?))
    }

    pub fn values(&self, rows: Range<usize>) -> Result<Vec<f32>, Error> {
        if let Form::Quantized(quantized) = &self.view.form {
            let unpacker = self.unpacker(quantized)?;
            return Ok(rows.flat_map(|row| unpacker.values(self.view.order.stored(row))).collect());
        }
        let mut values = self.kind().values(&self.bytes(rows)?);
        match self.view.change {
            Some(Change::PlusOne) => values.iter_mut().for_each(|value| *value -= 1.0),
            Some(Change::NegatedExp) => values.iter_mut().for_each(|value| *value = f64::from(-*value).ln() as f32),
            None => {}
        }
        Ok(values)
    }

    fn kind(&self) -> Kind {
        self.view.kind().expect("a tensor of another type is refused before it is read")
    }

    fn unpacker(&self, quantized: &'a Quantized) -> Result<&Unpacker<'a>, Error> {
        self.unpacker.get_or_init(|| Unpacker::read(quantized, self.files)).as_ref().map_err(Error::clone)
    }

    fn bytes(&self, rows: Range<usize>) -> Result<Vec<u8>, Error> {
        assert!(rows.end <= self.rows());
        let View { shape, form, order, .. } = self.view;
        let (entry, row_bytes) = (self.view.entry(), self.kind().bytes(shape[1..].iter().product()));
        let mut bytes = vec![0; rows.len() * row_bytes];
        if !matches!(form, Form::Rows(_)) {
            return self.read_columns(entry, rows, &mut bytes).map(|()| bytes);
        }
        let (stored, mut done) = (Vec::from_iter(rows.map(|row| order.stored(row))), 0);
        for run in stored.chunk_by(|row, next| row + 1 == *next) {
            entry.read_at(self.files, run[0] * row_bytes, &mut bytes[done..][..run.len() * row_bytes])?;
            done += run.len() * row_bytes;
        }
        Ok(bytes)
    }

    fn read_columns(&self, entry: &Entry, rows: Range<usize>, into: &mut [u8]) -> Result<(), Error> {
        let whole = self.whole.get_or_init(|| entry.read(self.files)).as_ref().map_err(Error::clone)?;
        let (size, inputs) = (self.kind().bytes(1), entry.shape[0]);
        for (input, stored_row) in whole.chunks_exact(entry.shape[1] * size).enumerate() {
            for (at, row) in rows.clone().enumerate() {
                let number = &stored_row[self.view.order.stored(row) * size..][..size];
                into[(at * inputs + input) * size..][..size].copy_from_slice(number);
            }
        }
        Ok(())
    }
}
