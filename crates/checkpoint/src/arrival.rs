//! Weights that are read while they are still being downloaded.
//!
//! The start of each file comes first, since its header says where its tensors are. The rest follows in the background.
//! What has been read is not to be trusted until [`Arrivals::finish`] has seen every file pass its checksum.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use crate::Error;

/// One connection is seldom as fast as a cloud machine's network.
const PARALLEL_DOWNLOADS: usize = 4;
/// Enough for nearly any header. A longer one is waited for.
const HEAD_BYTES: u64 = 1 << 20;
/// A file's length is the only sign of progress that holds when another process is downloading it.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// One file that is to be fetched.
pub(crate) struct Download {
    /// It has this name once it is whole and checked, and `partial` until then.
    pub path: PathBuf,
    pub partial: PathBuf,
    pub bytes: u64,
    /// Fetches at least so many bytes from its start. With all of them, it also checks the file and gives it its name.
    pub fetch: Box<dyn Fn(u64) -> Result<(), Error> + Send + Sync>,
}

/// Dropping it begins no further file.
#[derive(Default)]
pub struct Arrivals {
    /// By the names that they will have, each with its full size.
    files: HashMap<PathBuf, (File, u64)>,
    progress: Arc<Progress>,
}

#[derive(Default)]
pub(crate) struct Progress {
    /// When the downloads ended, or why they failed.
    outcome: OnceLock<Result<Instant, Error>>,
    is_abandoned: AtomicBool,
}

impl Download {
    fn is_streamed(&self) -> bool {
        self.bytes > HEAD_BYTES && self.path.extension().is_some_and(|extension| extension == "safetensors")
    }
}

impl Arrivals {
    /// Returns once every small file is whole, and every large safetensors file has begun.
    pub(crate) fn start(mut downloads: Vec<Download>) -> Result<Self, Error> {
        let mut arrivals = Self::default();
        in_parallel(&downloads, |file| (file.fetch)(if file.is_streamed() { HEAD_BYTES } else { file.bytes }))?;
        downloads.retain(Download::is_streamed);
        for Download { path, partial, bytes, .. } in &downloads {
            // With no partial file, another process has finished it, and it needs only its name.
            match File::open(partial) {
                Ok(file) => _ = arrivals.files.insert(path.clone(), (file, *bytes)),
                Err(_) => in_parallel(&downloads, |own| if own.path == *path { (own.fetch)(*bytes) } else { Ok(()) })?,
            }
        }
        let progress = Arc::clone(&arrivals.progress);
        let fetch_rest = move || {
            let fetch =
                |file: &Download| if progress.is_abandoned.load(Relaxed) { Ok(()) } else { (file.fetch)(file.bytes) };
            let _ = progress.outcome.set(in_parallel(&downloads, fetch).map(|()| Instant::now()));
        };
        if arrivals.files.is_empty() {
            fetch_rest();
        } else {
            thread::spawn(fetch_rest);
        }
        Ok(arrivals)
    }

    /// Waits until every file is whole and checked, and returns when that was.
    pub fn finish(self) -> Result<Instant, Error> {
        if self.files.is_empty() {
            return self.progress.outcome.get().cloned().unwrap_or_else(|| Ok(Instant::now()));
        }
        let ended_at = self.progress.outcome.wait().clone()?;
        for (path, (file, _)) in &self.files {
            let inode = |found: std::io::Result<std::fs::Metadata>| found.map(|found| found.ino()).ok();
            if inode(path.metadata()) != inode(file.metadata()) {
                return Err(Error::file(path, "another process replaced it while it was being read"));
            }
        }
        Ok(ended_at)
    }

    /// Whether nothing was left to download in the background.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// The file that is to be `path`, and its full size. `None` unless it is arriving.
    pub(crate) fn open(&self, path: &Path) -> Option<(File, u64, Arc<Progress>)> {
        let (file, bytes) = self.files.get(path)?;
        Some((file.try_clone().ok()?, *bytes, Arc::clone(&self.progress)))
    }
}

impl Drop for Arrivals {
    fn drop(&mut self) {
        self.progress.is_abandoned.store(true, Relaxed);
    }
}

impl Progress {
    /// Returns once `file` has `bytes`, or will get no more. Each download has its own limits on waiting.
    pub fn wait_for(&self, file: &File, bytes: u64) -> Result<(), Error> {
        while file.metadata().is_ok_and(|found| found.len() < bytes) {
            match self.outcome.get() {
                Some(outcome) => return outcome.clone().map(drop),
                None => thread::sleep(POLL_INTERVAL),
            }
        }
        Ok(())
    }
}

/// In order, a few at a time. After a failure, no other is begun.
fn in_parallel(downloads: &[Download], fetch: impl Fn(&Download) -> Result<(), Error> + Sync) -> Result<(), Error> {
    let next = AtomicUsize::new(0);
    let fetch_some = || {
        while let Some(download) = downloads.get(next.fetch_add(1, Relaxed)) {
            fetch(download).inspect_err(|_| next.store(downloads.len(), Relaxed))?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..downloads.len().min(PARALLEL_DOWNLOADS)).map(|_| scope.spawn(fetch_some)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}
