//! The record of every request, machine and key, the reports made from it, and what clients store.
//!
//! It is an embedded SQLite database. The SQL keeps to what PostgreSQL also takes, and only this file
//! knows which of them it is.

mod access;
mod batches;
mod files;
mod machines;
mod recorder;
pub mod report;
mod requests;
mod responses;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use sqlx::SqlSafeStr;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};

pub use access::{Holder, Key, Override};
pub use batches::{Batch, BatchStatus, LineOutcome, LineResult};
pub use files::{File, FileReader, FileWriter};
pub use machines::{Machine, Rental};
pub use recorder::{Meter, Receipt, Recorder};
pub use requests::{Attachments, Labels, Measures, RequestRow};
pub use responses::StoredResponse;

type Database = sqlx::Sqlite;
type Connection = sqlx::SqliteConnection;
type Row = sqlx::sqlite::SqliteRow;
type Statement<'a> = sqlx::query::Query<'a, Database, sqlx::sqlite::SqliteArguments>;

/// The tier of an upstream that charges by the token. It has no machine, and is billed just what was used.
pub const PER_TOKEN: &str = "per-token";

const FILE_NAME: &str = "aloft.db";
/// In order. A released migration is never edited: its checksum is in users' databases.
const MIGRATIONS: [(&str, &str); 2] = [
    ("ledger", include_str!("../migrations/0001_ledger.sql")),
    ("storage", include_str!("../migrations/0002_storage.sql")),
];
const LOCK_WAIT: Duration = Duration::from_secs(5);
/// Fewer are not worth waking the disk for.
const WRITES_PER_CHECKPOINT: usize = 32;
/// Of 4 KiB. The log starts over when a checkpoint has all of it, so one this long has had no quiet moment.
const LONG_LOG_PAGES: i64 = 32_768;
/// Past this a commit folds in the log by itself, and waits for the disk.
const MAX_LOG_PAGES: &str = "65536";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}{hint}", hint = if .0.to_string().contains("disk I/O") { "; is the disk full?" } else { "" })]
    Database(sqlx::Error),
    #[error("its file, {}, has been deleted or replaced; restart the gateway", .0.display())]
    Replaced(PathBuf),
    #[error("it was written by a newer version of aloft")]
    TooNew,
    #[error("the file {0} was deleted while it was in use")]
    FileGone(String),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

#[derive(Clone)]
pub struct Ledger {
    pool: sqlx::Pool<Database>,
    path: PathBuf,
    inode: Option<u64>,
    /// One connection. SQLite's own lock is not fair, so an upload could keep requests' rows waiting; and a connection
    /// loses its cache whenever another writes.
    writer: sqlx::Pool<Database>,
    /// Since the latest checkpoint.
    writes: Arc<AtomicUsize>,
}

/// Part of a list that is in the order of its ids.
#[derive(Debug, Clone)]
pub struct Page {
    pub after: Option<String>,
    pub limit: usize,
    pub is_ascending: bool,
}

impl Page {
    /// Ends a query that has a `WHERE`. It asks for one row more, which tells whether there are more.
    fn push_to(&self, query: &mut sqlx::QueryBuilder<Database>) {
        let (beyond, order) = if self.is_ascending { (">", "ASC") } else { ("<", "DESC") };
        if let Some(after) = &self.after {
            query.push(format!(" AND id {beyond} ")).push_bind(after.clone());
        }
        query.push(format!(" ORDER BY id {order} LIMIT ")).push_bind(self.limit as i64 + 1);
    }
}

impl Ledger {
    pub fn exists(data_dir: &Path) -> bool {
        data_dir.join(FILE_NAME).exists()
    }

    /// Creates the database, or brings it up to date.
    pub async fn open(data_dir: &Path) -> Result<Self, Error> {
        let path = data_dir.join(FILE_NAME);
        // A commit survives the death of the process without waiting for the disk. A power cut can
        // lose the latest commits, but does not damage the file.
        let options = SqliteConnectOptions::new()
            .filename(&path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Normal)
            .pragma("wal_autocheckpoint", MAX_LOG_PAGES)
            .busy_timeout(LOCK_WAIT);
        let of_size = |connections| SqlitePoolOptions::new().max_connections(connections).test_before_acquire(false);
        let (pool, writer) = (of_size(4).connect_with(options.clone()).await?, of_size(1).connect_lazy_with(options));
        let migration = |(version, (name, sql)): (i64, (&'static str, &'static str))| {
            Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
        };
        match Migrator::with_migrations((1..).zip(MIGRATIONS).map(migration).collect()).run(&pool).await {
            Ok(()) => Ok(Self { pool, inode: inode(&path), path, writer, writes: Arc::default() }),
            Err(MigrateError::VersionMissing(_)) => Err(Error::TooNew),
            Err(error) => Err(Error::Database(error.into())),
        }
    }

    /// Repeats a statement that deletes a few rows, until it finds none. Other writers get turns in between.
    async fn delete_all<'a>(&self, statement: impl Fn() -> Statement<'a>) -> Result<(), Error> {
        while self.change(statement()).await? {}
        Ok(())
    }

    /// Returns whether any row changed.
    async fn change(&self, statement: Statement<'_>) -> Result<bool, Error> {
        Ok(statement.execute(self.writer()).await?.rows_affected() > 0)
    }

    fn writer(&self) -> &sqlx::Pool<Database> {
        self.writes.fetch_add(1, Ordering::Relaxed);
        &self.writer
    }

    /// Folds the write-ahead log into the database file, beside the commits. Only a long log holds them up, for what came meanwhile.
    async fn checkpoint(&self) -> Result<(), Error> {
        let pass = |pool| sqlx::query_as::<_, (i64, i64, i64)>("PRAGMA wal_checkpoint(PASSIVE)").fetch_one(pool);
        if self.writes.load(Ordering::Relaxed) >= WRITES_PER_CHECKPOINT {
            self.writes.store(0, Ordering::Relaxed);
            let (_, log_pages, _) = pass(&self.pool).await?;
            if log_pages > LONG_LOG_PAGES {
                pass(&self.pool).await?;
                pass(&self.writer).await?;
            }
        }
        Ok(())
    }

    /// SQLite would go on writing to a deleted file without complaint.
    fn check_in_place(&self) -> Result<(), Error> {
        if inode(&self.path) == self.inode { Ok(()) } else { Err(Error::Replaced(self.path.clone())) }
    }

    /// Leaves no write-ahead log.
    pub async fn close(&self) {
        self.writer.close().await;
        self.pool.close().await;
    }
}

const MICROS_PER_HOUR: i64 = 3_600_000_000;

fn inode(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|file| file.ino())
}

fn timestamp(micros: i64) -> Timestamp {
    Timestamp::from_microsecond(micros).unwrap_or(Timestamp::MAX)
}

fn start_of_hour(micros: i64) -> i64 {
    micros - micros.rem_euclid(MICROS_PER_HOUR)
}
