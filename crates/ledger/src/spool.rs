//! Where rows wait while a shared database is away: a small SQLite file on the gateway's own disk.

use std::path::Path;
use std::sync::Arc;

use sqlx::sqlite::SqliteConnectOptions;
use tokio::sync::watch;

use crate::Error;
use crate::sql::sql;
use crate::store::{Migrations, Store};

const MIGRATIONS: Migrations = &[(
    "spool",
    "CREATE TABLE lots (id INTEGER PRIMARY KEY AUTOINCREMENT, requests BIGINT NOT NULL, lot BLOB NOT NULL, refusal TEXT)",
)];
/// Of 4 KiB, so 2 GiB: some three million requests.
const MAX_PAGES: &str = "524288";

/// What is on this machine's disk and not yet in the database.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SpoolStatus {
    /// What went wrong, until the database takes a commit again.
    pub outage: Option<String>,
    pub requests: u64,
    pub(crate) batches: u64,
}

#[derive(Clone)]
pub(crate) struct Spool {
    pub store: Store,
    pub status: Arc<watch::Sender<SpoolStatus>>,
}

impl Spool {
    /// Opens or creates the file. Batches that were set aside get another try.
    pub async fn open(data_dir: &Path, deployment: &str) -> Result<Self, Error> {
        // The name keeps one database's rows out of another.
        let path = data_dir.join(format!("{deployment}.spool"));
        let options = SqliteConnectOptions::new().pragma("auto_vacuum", "FULL").pragma("max_page_count", MAX_PAGES);
        let spool = Self { store: Store::sqlite(path, options, MIGRATIONS).await?, status: Arc::default() };
        spool.store.change(sql!("UPDATE lots SET refusal = NULL")).await?;
        Ok(spool)
    }

    pub async fn close(&self) {
        self.store.close().await;
    }
}
