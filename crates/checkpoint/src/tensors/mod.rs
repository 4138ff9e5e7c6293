//! Reading tensors by the names that transformers gives them, whatever file they are in.
//!
//! Files are read in pieces, not mapped, so that the stored weights never count as resident memory.

mod kind;
pub(crate) mod safetensors;

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use aloft_types::arithmetic::{Encoding, Levels};

pub(crate) use kind::Kind;

use crate::error::{Error, unreadable};

pub struct Tensors {
    /// The file that says which tensors there are.
    pub(crate) origin: PathBuf,
    pub(crate) files: Vec<(PathBuf, File)>,
    pub(crate) entries: HashMap<String, Entry>,
}

#[derive(Debug, Clone)]
pub(crate) struct Entry {
    pub file: usize,
    pub offset: u64,
    pub shape: Vec<usize>,
    /// The name of one that cannot be read.
    pub kind: Result<Kind, String>,
    pub quirk: Option<Quirk>,
}

/// How a GGUF file's tensor differs from the one that it was made from.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Quirk {
    /// The two halves of each head, of this many rows, are dealt alternately.
    Interleaved(usize),
    PlusOne,
}

pub struct StoredTensor<'a> {
    file: &'a (PathBuf, File),
    entry: &'a Entry,
    kind: Kind,
}

impl Tensors {
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>, Error> {
        let entry =
            self.entries.get(name).ok_or_else(|| Error::file(&self.origin, format!("it has no tensor `{name}`")))?;
        let file = &self.files[entry.file];
        let problem = match &entry.kind {
            _ if entry.shape != shape => {
                format!("`{name}` has shape {:?}, but the model's config calls for {shape:?}", entry.shape)
            }
            Err(kind) => format!("`{name}` is stored as {kind}, which aloft does not read"),
            Ok(kind) => return Ok(StoredTensor { file, entry, kind: *kind }),
        };
        Err(Error::file(&file.0, problem))
    }
}

impl StoredTensor<'_> {
    pub fn rows(&self) -> usize {
        self.entry.shape[0]
    }

    /// Whether its levels go into `encoding` as they are.
    pub fn has_levels_of(&self, encoding: Encoding) -> bool {
        self.kind.has_levels_of(encoding)
    }

    /// Whether [`Self::bits`] are its numbers in `encoding`, which has 16 bits.
    pub fn has_bits_of(&self, encoding: Encoding) -> bool {
        matches!(self.kind, Kind::Bf16 | Kind::F16)
            && self.kind.encoding() == encoding
            && !matches!(self.entry.quirk, Some(Quirk::PlusOne))
    }

    pub fn bits(&self, rows: Range<usize>) -> Result<Vec<u16>, Error> {
        Ok(self.bytes(rows)?.as_chunks().0.iter().map(|&stored| u16::from_le_bytes(stored)).collect())
    }

    pub fn levels(&self, rows: Range<usize>) -> Result<Vec<Levels>, Error> {
        Ok(self.kind.levels(&self.bytes(rows)?))
    }

    pub fn values(&self, rows: Range<usize>) -> Result<Vec<f32>, Error> {
        let mut values = self.kind.values(&self.bytes(rows)?);
        if let Some(Quirk::PlusOne) = self.entry.quirk {
            for value in values.iter_mut() {
                *value -= 1.0;
            }
        }
        Ok(values)
    }

    fn bytes(&self, rows: Range<usize>) -> Result<Vec<u8>, Error> {
        assert!(rows.end <= self.rows());
        let row_bytes = self.kind.bytes(self.entry.shape[1..].iter().product());
        let (path, file) = self.file;
        let read = |row: usize, into: &mut [u8]| {
            file.read_exact_at(into, self.entry.offset + (row * row_bytes) as u64)
                .map_err(|error| Error::file(path, error))
        };
        let mut bytes = vec![0; rows.len() * row_bytes];
        if let Some(Quirk::Interleaved(head)) = self.entry.quirk {
            let stored = |row: usize| row / head * head + row % (head / 2) * 2 + row % head / (head / 2);
            rows.zip(bytes.chunks_mut(row_bytes)).try_for_each(|(row, into)| read(stored(row), into))?;
        } else {
            read(rows.start, &mut bytes)?;
        }
        Ok(bytes)
    }
}

/// The file and its size.
pub(crate) fn open(path: &Path) -> Result<(File, u64), Error> {
    let file = File::open(path).map_err(|error| unreadable(path, &error))?;
    let mut start = [0; 8];
    if file.read_exact_at(&mut start, 0).is_ok() && &start == b"version " {
        return Err(Error::file(path, "it is a Git LFS pointer, not weights; run `git lfs pull`"));
    }
    let size = file.metadata().map_err(|error| Error::file(path, error))?.len();
    Ok((file, size))
}

pub(crate) fn truncated(size: u64, needed: u64) -> String {
    format!("it is truncated: it has {size} bytes and needs {needed}")
}
