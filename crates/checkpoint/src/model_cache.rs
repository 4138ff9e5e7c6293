//! aloft's own folder of models: copies from the gateway, and weights in their packed form. It is never the hub's cache,
//! which other programs share.
//!
//! An entry is a folder that is named by a digest. The time on its lock file is when it was last used.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use walkdir::WalkDir;

use crate::Error;
use crate::hub::caches;

const DEFAULT_LIMIT_BYTES: u64 = 100 << 30;
const NAME_DIGITS: usize = 32;
/// An entry that was used this recently may still be read by a load that has not ended.
const IN_USE: Duration = Duration::from_secs(15 * 60);

#[derive(Debug, Clone)]
pub struct ModelCache {
    folder: PathBuf,
    limit_bytes: u64,
}

struct Entry {
    folder: PathBuf,
    bytes: u64,
    used_at: SystemTime,
}

impl ModelCache {
    /// `folder` defaults to `aloft/models` in the user's cache folder.
    pub fn new(folder: Option<PathBuf>, limit_bytes: Option<u64>) -> Self {
        let folder = folder.unwrap_or_else(|| caches().join("aloft/models"));
        Self { folder, limit_bytes: limit_bytes.unwrap_or(DEFAULT_LIMIT_BYTES) }
    }

    /// The folder for what `key` describes, marked as used, and whether it stays within the limit with `bytes` in it.
    /// The entries that were used longest ago are deleted to make room.
    pub fn entry(&self, key: &str, bytes: u64) -> Result<(PathBuf, bool), Error> {
        let folder = self.folder.join(&blake3::hash(key.as_bytes()).to_hex()[..NAME_DIGITS]);
        let touch = |()| File::create(lock_of(&folder))?.set_modified(SystemTime::now());
        fs::create_dir_all(&folder).and_then(touch).map_err(|error| Error::file(&folder, error))?;
        let has_room = self.prune(&folder, self.limit_bytes.saturating_sub(bytes));
        Ok((folder, has_room && bytes <= self.limit_bytes))
    }

    /// Returns whether the entries other than `kept` now fit in `limit_bytes`.
    fn prune(&self, kept: &Path, limit_bytes: u64) -> bool {
        let listed = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut entries: Vec<Entry> = listed.filter(|path| path != kept).filter_map(Entry::at).collect();
        entries.sort_by_key(|entry| entry.used_at);
        let mut total: u64 = entries.iter().map(|entry| entry.bytes).sum();
        for entry in entries {
            if total > limit_bytes && entry.remove() {
                tracing::info!(folder = %entry.folder.display(), size = %ByteSize(entry.bytes), "pruned the model cache");
                total -= entry.bytes;
            }
        }
        total <= limit_bytes
    }
}

impl Entry {
    /// `None` for anything that aloft did not put there.
    fn at(folder: PathBuf) -> Option<Self> {
        let name = folder.file_name()?.to_str()?;
        (name.len() == NAME_DIGITS && name.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(())?;
        let used_at = lock_of(&folder).metadata().ok()?.modified().ok()?;
        let files = WalkDir::new(&folder).into_iter().flatten().filter_map(|file| file.metadata().ok());
        Some(Self { bytes: files.filter(fs::Metadata::is_file).map(|file| file.len()).sum(), folder, used_at })
    }

    /// False if it is in use.
    fn remove(&self) -> bool {
        let Ok(lock) = File::open(lock_of(&self.folder)) else { return false };
        self.used_at.elapsed().is_ok_and(|age| age > IN_USE)
            && lock.try_lock().is_ok()
            && fs::remove_dir_all(&self.folder).is_ok()
            && fs::remove_file(lock_of(&self.folder)).is_ok()
    }
}

fn lock_of(folder: &Path) -> PathBuf {
    folder.with_extension("lock")
}
