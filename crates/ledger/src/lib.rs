//! The record of every request, machine and key, the reports made from it, and what clients store.
//!
//! It is an embedded SQLite database, or a PostgreSQL one that several gateways share.

mod access;
mod batches;
mod decisions;
mod files;
mod lease;
mod machines;
mod recorder;
pub mod report;
mod requests;
mod responses;
mod spool;
mod sql;
mod store;

use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;

pub use access::{Holder, Key, Override};
pub use batches::{Batch, BatchStatus, LineOutcome, LineResult};
pub use decisions::Decision;
pub use files::{File, FileReader, FileWriter};
pub use lease::{Claim, Leadership, Lease};
pub use machines::{Deployment, Machine, Rental};
pub use recorder::{Meter, Receipt, Recorder};
pub use requests::{Attachments, Labels, Measures, RequestRow};
pub use responses::StoredResponse;
pub use spool::SpoolStatus;

use spool::Spool;
use sql::{Sql, sql};
use store::{Migrations, Store};

/// The tier of an upstream that charges by the token. It has no machine, and is billed just what was used.
pub const PER_TOKEN: &str = "per-token";

const FILE_NAME: &str = "aloft.db";
const MIGRATIONS: Migrations = &[
    ("ledger", include_str!("../migrations/0001_ledger.sql")),
    ("storage", include_str!("../migrations/0002_storage.sql")),
    ("cluster", include_str!("../migrations/0003_cluster.sql")),
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", describe(.0))]
    Database(sqlx::Error),
    #[error("its encoding is {0}, which cannot hold every name and tag; create the database with ENCODING 'UTF8'")]
    Encoding(String),
    #[error("the database did not answer within {0:?}")]
    Silent(Duration),
    #[error("its file, {}, has been deleted or replaced; restart the gateway", .0.display())]
    Replaced(PathBuf),
    #[error("it was written by a newer version of aloft")]
    TooNew,
    #[error("the rows that wait on this machine's disk cannot be read: {0}")]
    Spooled(serde_json::Error),
    #[error("the file {0} was deleted while it was in use")]
    FileGone(String),
}

impl Error {
    /// PostgreSQL is there, and will never take these values: SQLSTATE's data, constraint and limit classes.
    fn is_refusal(&self) -> bool {
        let Self::Database(sqlx::Error::Database(error)) = self else { return false };
        error.code().is_some_and(|code| code.len() == 5 && ["22", "23", "54"].contains(&&code[..2]))
    }
}

fn describe(error: &sqlx::Error) -> String {
    // In whole, it would end with a line number in PostgreSQL's own source.
    let text = error.as_database_error().map_or_else(|| error.to_string(), |error| error.message().into());
    if text.contains("disk I/O") { text + "; is the disk full?" } else { text }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

#[derive(Clone)]
pub struct Ledger {
    store: Store,
    spool: Option<Spool>,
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
    fn of<'a>(&'a self, mut query: Sql<'a>) -> Sql<'a> {
        let (beyond, order) = if self.is_ascending { (">", "ASC") } else { ("<", "DESC") };
        if let Some(after) = &self.after {
            query = query.and(sql!(format!(" AND id {beyond} ?"), after));
        }
        query.and(sql!(format!(" ORDER BY id {order} LIMIT ?"), self.limit + 1))
    }
}

impl Ledger {
    pub fn exists(data_dir: &Path) -> bool {
        data_dir.join(FILE_NAME).exists()
    }

    /// Creates the embedded database, or brings it up to date.
    pub async fn open(data_dir: &Path) -> Result<Self, Error> {
        Ok(Self { store: Store::sqlite(data_dir.join(FILE_NAME), Default::default(), MIGRATIONS).await?, spool: None })
    }

    /// Likewise, for the tables in a PostgreSQL database.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Ok(Self { store: Store::postgres(url, MIGRATIONS).await?, spool: None })
    }

    pub async fn close(&self) {
        self.store.close().await;
        if let Some(spool) = &self.spool {
            spool.close().await;
        }
    }
}

const MICROS_PER_HOUR: i64 = 3_600_000_000;

fn timestamp(micros: i64) -> Timestamp {
    Timestamp::from_microsecond(micros).unwrap_or(Timestamp::MAX)
}

fn start_of_hour(micros: i64) -> i64 {
    micros - micros.rem_euclid(MICROS_PER_HOUR)
}
