//! Writing the journal's files to the database: a gateway's own, and those that another process wrote.
//!
//! A file is deleted only after the database has its records, and writing one twice changes nothing. A record that the
//! database refuses is set aside until a gateway next starts, so that it holds up no other.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use tokio::time::{Instant, sleep};

use crate::journal::folder::{Folder, Lock, REFUSED, SEGMENT, unless_gone};
use crate::journal::{Journal, record};
use crate::requests::WriteBatch;
use crate::{Error, Ledger};

/// How long a gateway that is starting waits for a command to finish with the journal.
const LOCK_WAIT: Duration = Duration::from_secs(60);
/// How long a command waits for a running gateway to write its records, before writing them itself.
const GATEWAY_WAIT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

impl Ledger {
    /// Makes the journal this process's to write to, after writing to the database all that earlier runs left.
    ///
    /// With `comes_first`, a [`crate::Recorder`] answers from the journal. By default it does so only on SQLite, since
    /// PostgreSQL would outlast the gateway's disk.
    pub async fn claim_journal(mut self, comes_first: Option<bool>) -> Result<Self, Error> {
        let Some(folder) = self.journal_folder.clone() else { return Ok(self) };
        let lock = wait_for_lock(&folder).await?;
        let mut refused_bytes = self.replay(&folder, REFUSED).await?;
        refused_bytes += self.replay(&folder, SEGMENT).await?;
        let comes_first = comes_first.unwrap_or(!self.store.is_shared());
        self.journal = Some(Journal::new(folder, lock, comes_first, refused_bytes).into());
        Ok(self)
    }

    pub(crate) async fn catch_up_with_other_process(&self) -> Result<(), Error> {
        let Some(folder) = &self.journal_folder else { return Ok(()) };
        self.await_segments(folder).await.map_err(|error| Error::Behind(error.to_string()))
    }

    async fn await_segments(&self, folder: &Folder) -> Result<(), Error> {
        let has_records = |path: &PathBuf| path.metadata().is_ok_and(|file| file.len() > 0);
        let (mut waiting, deadline) = (folder.list(SEGMENT)?, Instant::now() + GATEWAY_WAIT);
        waiting.retain(has_records);
        while !waiting.is_empty() && Instant::now() < deadline {
            // One who may only read the folder cannot have the lock, but can still wait.
            if let Ok(Some(_lock)) = folder.try_lock() {
                return self.replay(folder, SEGMENT).await.map(drop);
            }
            sleep(POLL_INTERVAL).await;
            waiting.retain(has_records);
        }
        // The gateway is frozen, or cannot write. The files stay its own.
        for path in &waiting {
            self.apply(path, &read(path)?).await?;
        }
        Ok(())
    }

    /// For the holder of the lock. Returns the size of the records that were set aside.
    async fn replay(&self, folder: &Folder, extension: &str) -> Result<u64, Error> {
        let mut refused_bytes = 0;
        for path in &folder.list(extension)? {
            refused_bytes += self.apply_and_remove(folder, path, &read(path)?).await?;
        }
        Ok(refused_bytes)
    }

    /// Returns the size of the records that were set aside.
    pub(crate) async fn apply_and_remove(&self, folder: &Folder, path: &Path, bytes: &[u8]) -> Result<u64, Error> {
        let (refused, mut refused_bytes) = (self.apply(path, bytes).await?, 0);
        if !refused.is_empty() {
            refused_bytes = folder.set_aside(path.file_name().unwrap_or_default().as_ref(), &refused)?;
        }
        if refused.is_empty() || path.extension().is_some_and(|extension| extension != REFUSED) {
            unless_gone(fs::remove_file(path))?;
        }
        Ok(refused_bytes)
    }

    async fn apply<'a>(&self, path: &Path, bytes: &'a [u8]) -> Result<Vec<&'a [u8]>, Error> {
        let (records, damaged_bytes) = record::decode(bytes);
        let refused = self.write_records(&records).await?;
        if damaged_bytes > 0 {
            tracing::warn!(file = %path.display(), damaged_bytes, "part of the journal was torn or damaged, and is skipped");
        }
        Ok(refused)
    }

    /// Writes batches that are in JSON, all in one transaction unless some are refused. Returns those.
    pub(crate) async fn write_records<'a>(&self, records: &[&'a [u8]]) -> Result<Vec<&'a [u8]>, Error> {
        let (mut groups, mut refused) = (vec![records], Vec::new());
        while let Some(group) = groups.pop() {
            match self.write_together(group).await {
                Ok(()) => {}
                Err(error) if !error.is_refusal() || group.is_empty() => return Err(error),
                Err(error) if group.len() == 1 => {
                    tracing::error!(%error, "the database refused some rows; they are kept, and tried again at the next start");
                    refused.push(group[0]);
                }
                Err(_) => {
                    let (earlier, later) = group.split_at(group.len() / 2);
                    groups.extend([later, earlier]);
                }
            }
        }
        Ok(refused)
    }

    async fn write_together(&self, records: &[&[u8]]) -> Result<(), Error> {
        let mut merged = WriteBatch::default();
        for json in records {
            merged.absorb(serde_json::from_slice(json).map_err(Error::Record)?);
        }
        self.write_batch(&merged).await
    }
}

async fn wait_for_lock(folder: &Folder) -> Result<Lock, Error> {
    let deadline = Instant::now() + LOCK_WAIT;
    while Instant::now() < deadline {
        if let Some(lock) = folder.try_lock()? {
            return Ok(lock);
        }
        sleep(POLL_INTERVAL).await;
    }
    Err(io::Error::other(format!("another process has held its lock for {LOCK_WAIT:?}")).into())
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    Ok(unless_gone(fs::read(path))?.unwrap_or_default())
}
