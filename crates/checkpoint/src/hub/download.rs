//! Bringing one file into the cache: resumed after a break, checked, and only then given its name.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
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

pub fn download(remote: &Remote, file: &RemoteFile, blob: &Path) -> Result<(), RemoteError> {
    let partial = blob.with_added_extension("incomplete");
    let mut target = File::options().create(true).truncate(false).read(true).write(true).open(&partial)?;
    let bar = progress_bar(file);
    let (mut furthest, mut stalled_attempts) = (target.metadata()?.len(), 0);
    while furthest < file.size {
        let outcome = transfer(remote, file, &mut target, &bar);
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

    if target.metadata()?.len() != file.size || (is_hex(&file.etag, 64) && sha256(&mut target)? != file.etag) {
        fs::remove_file(&partial)?;
        return Err(RemoteError::Unexpected(
            "the download does not match its checksum and was discarded; try again".into(),
        ));
    }
    target.sync_all()?;
    Ok(fs::rename(partial, blob)?)
}

/// Appends to `target` until the file is whole or the connection ends.
fn transfer(remote: &Remote, file: &RemoteFile, target: &mut File, bar: &ProgressBar) -> Result<(), RemoteError> {
    let (mut position, mut body) = remote.read(file, target.metadata()?.len())?;
    target.set_len(position)?;
    target.seek(SeekFrom::End(0))?;
    bar.set_position(position);
    bar.reset_eta();
    let mut buffer = vec![0; BUFFER_BYTES];
    while position < file.size {
        let count = match body.read(&mut buffer) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            read => read,
        };
        let broken = |error| RemoteError::Unreachable(format!("{error}, after {position} of {} bytes", file.size));
        let count = count.map_err(broken)?;
        target.write_all(&buffer[..count])?;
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

fn sha256(file: &mut File) -> io::Result<String> {
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; BUFFER_BYTES]);
    file.rewind()?;
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()),
            count => hasher.update(&buffer[..count]),
        }
    }
}
