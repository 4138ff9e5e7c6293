//! A tensor as one file holds it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::kind::Kind;
use crate::arrival::Progress;
use crate::error::{Error, unreadable};

pub type Files = Vec<WeightsFile>;

pub struct WeightsFile {
    pub path: PathBuf,
    pub file: File,
    /// For one that is still being downloaded.
    pub progress: Option<Arc<Progress>>,
}

impl WeightsFile {
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<(), Error> {
        self.wait_for(offset + into.len() as u64)?;
        self.file.read_exact_at(into, offset).map_err(|error| Error::file(&self.path, error))
    }

    pub fn wait_for(&self, bytes: u64) -> Result<(), Error> {
        self.progress.as_ref().map_or(Ok(()), |progress| progress.wait_for(&self.file, bytes))
    }
}

#[derive(Debug, Clone)]
pub struct Entry {
    /// In its file.
    pub name: Arc<str>,
    pub file: usize,
    pub offset: u64,
    pub bytes: usize,
    /// It is never empty.
    pub shape: Vec<usize>,
    /// Where it does not hold real numbers, the name of its type, such as `I32`.
    pub kind: Result<Kind, String>,
}

impl Entry {
    /// One of the tensors that it stacks along its first dimension.
    pub fn part(&self, index: usize) -> Self {
        let bytes = self.bytes / self.shape[0];
        let offset = self.offset.saturating_add((index * bytes) as u64);
        Self { offset, bytes, shape: self.shape[1..].into(), ..self.clone() }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_of_type(&self, name: &str) -> bool {
        self.kind.as_ref().is_err_and(|own| own == name)
    }

    pub fn read_at(&self, files: &Files, start: usize, into: &mut [u8]) -> Result<(), Error> {
        files[self.file].read_at(self.offset + start as u64, into)
    }

    pub fn read(&self, files: &Files) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; self.bytes];
        self.read_at(files, 0, &mut bytes).map(|()| bytes)
    }
}

/// The file and its size.
pub fn open(path: &Path) -> Result<(File, u64), Error> {
    let file = File::open(path).map_err(|error| unreadable(path, &error))?;
    let mut start = [0; 8];
    if file.read_exact_at(&mut start, 0).is_ok() && &start == b"version " {
        return Err(Error::file(path, "it is a Git LFS pointer, not weights; run `git lfs pull`"));
    }
    let size = file.metadata().map_err(|error| Error::file(path, error))?.len();
    Ok((file, size))
}

pub fn truncated(size: u64, needed: u64) -> String {
    format!("it is truncated: it has {size} bytes and needs {needed}")
}
