//! A file that holds a model's matrices as they are packed, so that a later load only copies them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Its name must stand for the weights, their precision and the build that packed them.
pub enum PackedFile {
    Kept(File),
    /// A failure to write loses only the file.
    New {
        file: File,
        partial: PathBuf,
        path: PathBuf,
        has_failed: AtomicBool,
    },
}

impl PackedFile {
    /// `None` if there is no such file, and it is not to be made or another load is making it.
    pub fn open(path: PathBuf, may_make: bool) -> Option<Self> {
        if let Ok(file) = File::open(&path) {
            return Some(Self::Kept(file));
        }
        let partial = path.with_added_extension("incomplete");
        let file = may_make.then(|| File::options().create(true).truncate(false).write(true).open(&partial))?.ok()?;
        // The load that had the lock may have just given this very file its name.
        (file.try_lock().is_ok() && !path.exists()).then(|| Self::New { file, partial, path, has_failed: false.into() })
    }

    /// False if these bytes are to be packed, as they are where the file turns out to be unreadable.
    pub(super) fn read(&self, offset: usize, into: &mut [u8]) -> bool {
        let Self::Kept(file) = self else { return false };
        file.read_exact_at(into, offset as u64).inspect_err(|_| into.fill(0)).is_ok()
    }

    pub(super) fn write(&self, offset: usize, bytes: &[u8]) {
        if let Self::New { file, has_failed, .. } = self
            && !has_failed.load(Relaxed)
            && file.write_all_at(bytes, offset as u64).is_err()
        {
            has_failed.store(true, Relaxed);
        }
    }

    /// Gives a new file its name, once the model has loaded. It waits for the disk.
    pub fn keep(&self) -> io::Result<()> {
        let Self::New { file, partial, path, has_failed } = self else { return Ok(()) };
        if has_failed.load(Relaxed) {
            fs::remove_file(partial)?;
            return Err(io::Error::other("it could not be written"));
        }
        file.sync_all()?;
        fs::rename(partial, path)
    }
}
