//! The record of every request, machine and key, and the reports made from it.
//!
//! It is an embedded SQLite database. The SQL keeps to what PostgreSQL also takes, and only this file
//! knows which of them it is.

mod access;
mod machines;
mod recorder;
pub mod report;
mod requests;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use sqlx::SqlSafeStr;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};

pub use access::{Holder, Key, Override};
pub use machines::{Machine, Rental};
pub use recorder::{Meter, Receipt, Recorder};
pub use requests::{Labels, Measures, RequestRow};

type Database = sqlx::Sqlite;
type Connection = sqlx::SqliteConnection;

/// The tier of an upstream that charges by the token. It has no machine, and is billed just what was used.
pub const PER_TOKEN: &str = "per-token";

const FILE_NAME: &str = "aloft.db";
/// In order. A released migration is never edited: its checksum is in users' databases.
const MIGRATIONS: [(&str, &str); 1] = [("ledger", include_str!("../migrations/0001_ledger.sql"))];
const LOCK_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}{hint}", hint = if .0.to_string().contains("disk I/O") { "; is the disk full?" } else { "" })]
    Database(sqlx::Error),
    #[error("its file, {}, has been deleted or replaced; restart the gateway", .0.display())]
    Replaced(PathBuf),
    #[error("it was written by a newer version of aloft")]
    TooNew,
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
            .busy_timeout(LOCK_WAIT);
        let pool = SqlitePoolOptions::new().max_connections(4).test_before_acquire(false).connect_with(options).await?;
        let migration = |(version, (name, sql)): (i64, (&'static str, &'static str))| {
            Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
        };
        match Migrator::with_migrations((1..).zip(MIGRATIONS).map(migration).collect()).run(&pool).await {
            Ok(()) => Ok(Self { pool, inode: inode(&path), path }),
            Err(MigrateError::VersionMissing(_)) => Err(Error::TooNew),
            Err(error) => Err(Error::Database(error.into())),
        }
    }

    /// SQLite would go on writing to a deleted file without complaint.
    fn check_in_place(&self) -> Result<(), Error> {
        if inode(&self.path) == self.inode { Ok(()) } else { Err(Error::Replaced(self.path.clone())) }
    }

    /// Folds the write-ahead log into the database file.
    pub async fn close(&self) {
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
