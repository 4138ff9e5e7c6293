//! Bringing one file into the cache: resumed after a break, checked, and only then given its name.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};

use super::remote::{Remote, RemoteError, RemoteFile, is_hex};

/// Attempts in a row that may bring nothing new.
const MAX_STALLED_ATTEMPTS: u32 = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const LOCK_LIMIT: Duration = Duration::from_secs(3600);
const BUFFER_BYTES: usize = 1 << 20;

/// Waits for any other process that is downloading the same file.
pub fn lock(path: &Path) -> Result<File, RemoteError> {
    let file = File::create(path)?;
    let started = Instant::now();
    let mut announced = false;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(TryLockError::WouldBlock) if started.elapsed() > LOCK_LIMIT => {
                return Err(RemoteError::Unexpected(format!(
                    "another process has held {} for an hour",
                    path.display()
                )));
            }
            Err(TryLockError::WouldBlock) => {
                if !std::mem::replace(&mut announced, true) {
                    tracing::info!(lock = %path.display(), "waiting for another process's download");
                }
                sleep(RETRY_PAUSE);
            }
        }
    }
}

pub fn partial_of(blob: &Path) -> PathBuf {
    blob.with_added_extension("incomplete")
}

/// Whether only the first `bytes` of a file of `size` are wanted, and `partial` has them.
pub fn has_start(partial: &Path, bytes: u64, size: u64) -> bool {
    bytes < size && partial.metadata().is_ok_and(|found| found.len() >= bytes)
}

/// Fetches at least the first `bytes`. With all of them, it makes `blob`.
pub fn download(remote: &Remote, file: &RemoteFile, blob: &Path, bytes: u64) -> Result<(), RemoteError> {
    let partial = partial_of(blob);
    let mut target = File::options().create(true).truncate(false).read(true).write(true).open(&partial)?;
    let bar = if bytes < file.size { ProgressBar::hidden() } else { progress_bar(file) };
    let (mut furthest, mut stalled_attempts) = (target.metadata()?.len(), 0);
    let mut checksum = Checksum::default();
    while furthest < bytes {
        let outcome = transfer(remote, file, bytes, &mut target, &mut checksum, &bar);
        let reached = target.metadata()?.len();
        stalled_attempts = if reached > furthest { 0 } else { stalled_attempts + 1 };
        furthest = furthest.max(reached);
        match outcome {
            Err(RemoteError::Unreachable(_)) if stalled_attempts < MAX_STALLED_ATTEMPTS => {
                sleep(RETRY_PAUSE * stalled_attempts)
            }
            outcome => outcome?,
        }
    }
    bar.finish();
    if bytes < file.size {
        return Ok(());
    }
    checksum.catch_up(&mut target)?;
    if target.metadata()?.len() != file.size || (is_hex(&file.etag, 64) && checksum.hex() != file.etag) {
        fs::remove_file(&partial)?;
        return Err(RemoteError::Unexpected(
            "the download does not match its checksum and was discarded; try again".into(),
        ));
    }
    target.sync_all()?;
    Ok(fs::rename(partial, blob)?)
}

/// Appends to `target` until it has `bytes` or the connection ends.
fn transfer(
    remote: &Remote,
    file: &RemoteFile,
    bytes: u64,
    target: &mut File,
    checksum: &mut Checksum,
    bar: &ProgressBar,
) -> Result<(), RemoteError> {
    let (mut position, mut body) = remote.read(file, target.metadata()?.len())?;
    target.set_len(position)?;
    checksum.catch_up(target)?;
    bar.set_position(position);
    bar.reset_eta();
    let mut buffer = vec![0; BUFFER_BYTES];
    while position < bytes {
        let count = match body.read(&mut buffer) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            read => read,
        };
        let broken = |error| RemoteError::Unreachable(format!("{error}, after {position} of {} bytes", file.size));
        let count = count.map_err(broken)?;
        target.write_all(&buffer[..count])?;
        checksum.add(&buffer[..count]);
        position += count as u64;
        bar.set_position(position);
    }
    Ok(())
}

/// A bar on a terminal, and one log line anywhere else.
fn progress_bar(file: &RemoteFile) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:24} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    let style = style.expect("the template is valid").progress_chars("=> ");
    static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
    let bar = BARS.add(ProgressBar::new(file.size).with_style(style).with_message(file.name.clone()));
    if bar.is_hidden() {
        tracing::info!(file = file.name, size = %ByteSize(file.size), "downloading");
    }
    bar
}

/// Of a file's start. It is taken as the bytes arrive, so that a large file is not read again.
#[derive(Default)]
struct Checksum {
    hasher: Sha256,
    bytes: u64,
}

impl Checksum {
    fn add(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.bytes += bytes.len() as u64;
    }

    /// Covers all that `file` has, and leaves its position at the end.
    fn catch_up(&mut self, file: &mut File) -> io::Result<()> {
        if file.metadata()?.len() < self.bytes {
            *self = Self::default();
        }
        file.seek(SeekFrom::Start(self.bytes))?;
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            match file.read(&mut buffer)? {
                0 => return Ok(()),
                count => self.add(&buffer[..count]),
            }
        }
    }

    fn hex(self) -> String {
        self.hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}
