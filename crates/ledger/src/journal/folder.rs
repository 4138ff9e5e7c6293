//! The journal's files: segments, the records that the database refused, and a lock.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::record;

pub const SEGMENT: &str = "segment";
pub const REFUSED: &str = "refused";

#[derive(Clone)]
pub struct Folder(Arc<Path>);

/// Whoever holds it may add and remove files: a gateway for as long as it runs, or a command for a moment.
pub struct Lock(File);

impl Folder {
    pub fn new(path: PathBuf) -> Self {
        Self(path.into())
    }

    /// Creates the folder if need be. `None` if another has the lock.
    pub fn try_lock(&self) -> io::Result<Option<Lock>> {
        fs::create_dir_all(&self.0)?;
        let file = File::options().create(true).append(true).open(self.0.join("lock"))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Lock(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// The files of one kind, oldest first.
    pub fn list(&self, extension: &str) -> io::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for entry in unless_gone(fs::read_dir(&self.0))?.into_iter().flatten() {
            paths.push(entry?.path());
        }
        paths.retain(|path| path.extension().is_some_and(|own| own == extension));
        paths.sort();
        Ok(paths)
    }

    pub fn create_segment(&self, number: u64) -> io::Result<(PathBuf, File)> {
        let path = self.0.join(format!("{number:020}.{SEGMENT}"));
        let file = File::options().create_new(true).read(true).append(true).open(&path)?;
        Ok((path, file))
    }

    /// Keeps records that the database refused, in place of any that were kept under this name. Returns their size.
    pub fn set_aside(&self, name: &Path, records: &[&[u8]]) -> io::Result<u64> {
        let (kept, partial) = (self.0.join(name).with_extension(REFUSED), self.0.join("partial"));
        let bytes: Vec<u8> = records.iter().flat_map(|json| record::encode(json)).collect();
        let mut file = File::create(&partial)?;
        file.write_all(&bytes)?;
        file.sync_all()?;
        fs::rename(partial, kept)?;
        Ok(bytes.len() as u64)
    }
}

/// A child process that has forked, and not yet started its program, would otherwise keep the lock.
impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// A file that has gone is one whose records the database has.
pub fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
