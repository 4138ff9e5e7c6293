//! What clients have stored, and how much more the embedded database's disk can spare for them.

use std::collections::HashMap;
use std::path::Path;

use crate::files::LEAST_FILE_BYTES;
use crate::journal::MAX_BACKLOG_BYTES;
use crate::sql::{Row, sql};
use crate::store::WAL_BYTES;
use crate::{Error, Ledger};

/// The default reserve is a tenth of the file system, within these.
const RESERVE_BYTES: [u64; 2] = [64 << 20, 1 << 30];
/// What the files beside the database need. The database's own free pages are of no use to them.
const WORKING_BYTES: u64 = WAL_BYTES + MAX_BACKLOG_BYTES;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoredKind {
    Files,
    /// Those of batches' lines, which are still to be copied into files.
    Results,
    Responses,
}

impl Ledger {
    /// By workload. What has been deleted counts until it is swept.
    pub async fn stored_bytes(&self, kind: StoredKind) -> Result<HashMap<String, u64>, Error> {
        let (bytes, table) = match kind {
            StoredKind::Files => (format!("bytes + {LEAST_FILE_BYTES}"), "files"),
            StoredKind::Results => ("octet_length(text)".into(), "batch_results JOIN batches ON id = batch"),
            StoredKind::Responses => {
                self.catch_up().await?;
                ("bytes".into(), "responses")
            }
        };
        let select = format!("SELECT workload, CAST(SUM({bytes}) AS BIGINT) FROM {table} GROUP BY workload");
        self.store.read(sql!(select), |row| Ok((row.take()?, row.take()?))).await.map(HashMap::from_iter)
    }

    /// How many more bytes the database can take and still leave `reserve` for the ledger's own use. `None` on
    /// PostgreSQL, whose disk cannot be seen from here.
    pub async fn disk_room(&self, reserve: Option<u64>) -> Result<Option<u64>, Error> {
        let Some(path) = self.store.path() else { return Ok(None) };
        let select = "SELECT page_count * page_size, freelist_count * page_size
            FROM pragma_page_count(), pragma_freelist_count(), pragma_page_size()";
        let sizes = |row: &mut Row| Ok((row.take::<u64>()?, row.take::<u64>()?));
        let (database_bytes, reusable_bytes) = self.store.read(sql!(select), sizes).await?.pop().unwrap_or_default();
        // Pages that are only in the write-ahead log have yet to take their place in the file.
        let unwritten_bytes = database_bytes.saturating_sub(size(path));
        let wal_bytes = size(&path.with_extension("db-wal")).min(WAL_BYTES);
        let disk = rustix::fs::statvfs(path).map_err(|error| Error::Disk(error.into()))?;

        let spare = (disk.f_bavail * disk.f_frsize + wal_bytes).saturating_sub(unwritten_bytes);
        let reserve = reserve.unwrap_or((disk.f_blocks * disk.f_frsize / 10).clamp(RESERVE_BYTES[0], RESERVE_BYTES[1]));
        Ok(Some(if spare < WORKING_BYTES { 0 } else { (spare + reusable_bytes).saturating_sub(reserve) }))
    }
}

fn size(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.len())
}
