//! Opens and closes the database. Each table has its queries in a file of its own.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::Error;
use crate::folding::Folding;
use crate::spool::Spool;
use crate::store::{Migrations, Store};

const FILE_NAME: &str = "aloft.db";

macro_rules! migrations {
    ($database:literal) => {
        &[
            ("ledger", include_str!("../migrations/0001_ledger.sql")),
            ("storage", include_str!("../migrations/0002_storage.sql")),
            ("cluster", include_str!("../migrations/0003_cluster.sql")),
            (
                "sums",
                concat!(
                    include_str!("../migrations/0004_sums.sql"),
                    include_str!(concat!("../migrations/0004_sums.", $database, ".sql")),
                ),
            ),
        ]
    };
}

const SQLITE: Migrations = migrations!("sqlite");
const POSTGRES: Migrations = migrations!("postgres");
/// Half of the connections that read, so that requests always find one.
const REPORTS_AT_ONCE: usize = 2;

#[derive(Clone)]
pub struct Ledger {
    pub(crate) store: Store,
    pub(crate) spool: Option<Spool>,
    pub(crate) folding: Arc<Mutex<Folding>>,
    pub(crate) report_turns: Arc<Semaphore>,
}

impl Ledger {
    pub fn exists(data_dir: &Path) -> bool {
        data_dir.join(FILE_NAME).exists()
    }

    /// Creates the embedded database, or brings it up to date.
    pub async fn open(data_dir: &Path) -> Result<Self, Error> {
        Ok(Self::new(Store::sqlite(data_dir.join(FILE_NAME), Default::default(), SQLITE).await?))
    }

    /// Likewise, for the tables in a PostgreSQL database.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Ok(Self::new(Store::postgres(url, POSTGRES).await?))
    }

    fn new(store: Store) -> Self {
        Self { store, spool: None, folding: Arc::default(), report_turns: Semaphore::new(REPORTS_AT_ONCE).into() }
    }

    pub async fn close(&self) {
        self.store.close().await;
        if let Some(spool) = &self.spool {
            spool.close().await;
        }
    }
}
