//! Opens and closes the database. Each table has its queries in a file of its own.

use std::path::Path;

use crate::Error;
use crate::spool::Spool;
use crate::store::{Migrations, Store};

const FILE_NAME: &str = "aloft.db";

const MIGRATIONS: Migrations = &[
    ("ledger", include_str!("../migrations/0001_ledger.sql")),
    ("storage", include_str!("../migrations/0002_storage.sql")),
    ("cluster", include_str!("../migrations/0003_cluster.sql")),
];

#[derive(Clone)]
pub struct Ledger {
    pub(crate) store: Store,
    pub(crate) spool: Option<Spool>,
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
