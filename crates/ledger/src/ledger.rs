//! Opens, backs up and closes the database. Each table has its queries in a file of its own.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use sqlx::ConnectOptions;
use sqlx::sqlite::SqliteConnectOptions;
use tokio::sync::Semaphore;

use crate::Error;
use crate::folding::Folding;
use crate::journal::Journal;
use crate::journal::folder::Folder;
use crate::sql::{Row, sql};
use crate::store::{Migrations, Store};

const FILE_NAME: &str = "aloft.db";
const JOURNAL_NAME: &str = "aloft.journal";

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
            ("client request id", include_str!("../migrations/0005_client_request_id.sql")),
            ("measurements", include_str!("../migrations/0006_measurements.sql")),
            ("access", include_str!("../migrations/0007_access.sql")),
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
    /// Where a gateway on this machine journals, if one may.
    pub(crate) journal_folder: Option<Folder>,
    /// In that gateway's own process.
    pub(crate) journal: Option<Arc<Journal>>,
    pub(crate) folding: Arc<Mutex<Folding>>,
    pub(crate) report_turns: Arc<Semaphore>,
}

impl Ledger {
    pub fn exists(data_dir: &Path) -> bool {
        data_dir.join(FILE_NAME).exists()
    }

    /// Where the embedded database is.
    pub fn path_in(data_dir: &Path) -> PathBuf {
        data_dir.join(FILE_NAME)
    }

    /// Whether the embedded database is a ledger, with no page damaged. It changes nothing.
    pub async fn is_whole(data_dir: &Path) -> bool {
        let options = SqliteConnectOptions::new().filename(data_dir.join(FILE_NAME)).immutable(true);
        let check = "SELECT quick_check = 'ok' AND (SELECT COUNT(*) FROM api_keys) >= 0 FROM pragma_quick_check";
        let Ok(mut connection) = options.connect().await else { return false };
        sqlx::query_scalar(check).fetch_one(&mut connection).await.unwrap_or(false)
    }

    /// Creates the embedded database, or brings it up to date.
    pub async fn open(data_dir: &Path) -> Result<Self, Error> {
        let store = Store::sqlite(data_dir.join(FILE_NAME), SQLITE).await?;
        Ok(Self::new(store, Some(Folder::new(data_dir.join(JOURNAL_NAME)))))
    }

    /// Likewise, for the tables in a PostgreSQL database.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Ok(Self::new(Store::postgres(url, POSTGRES).await?, None))
    }

    fn new(store: Store, journal_folder: Option<Folder>) -> Self {
        let report_turns = Semaphore::new(REPORTS_AT_ONCE).into();
        Self { store, journal_folder, journal: None, folding: Arc::default(), report_turns }
    }

    /// Says where a PostgreSQL ledger's journal is. It has none until it has a deployment, whose id keeps one
    /// database's rows out of another.
    pub async fn with_data_dir(mut self, data_dir: &Path) -> Result<Self, Error> {
        if self.journal_folder.is_none() {
            let deployment: Option<String> = self.store.read(sql!("SELECT id FROM deployment"), Row::take).await?.pop();
            self.journal_folder = deployment.map(|id| Folder::new(data_dir.join(format!("{id}.journal"))));
        }
        Ok(self)
    }

    /// Copies the embedded database, with every request answered so far, to a new file that only its owner can read.
    pub async fn back_up(&self, path: &Path) -> Result<(), Error> {
        self.catch_up().await?;
        // SQLite would take a relative name that starts with `file:` for a URI.
        let path = std::path::absolute(path).map_err(Error::Disk)?;
        let name = path.to_str().ok_or_else(|| Error::Disk(std::io::Error::other("its name is not UTF-8")))?;
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path).map_err(Error::Disk)?;
        let copy = async {
            self.store.reader().await?.run(sql!("VACUUM INTO ?", name)).await?;
            file.sync_all().map_err(Error::Disk)
        };
        // A part must not pass for a backup.
        copy.await.inspect_err(|_| _ = std::fs::remove_file(&path))
    }

    pub async fn close(&self) {
        self.close_journal();
        self.store.close().await;
    }

    pub(crate) fn close_journal(&self) {
        if let Some(journal) = &self.journal {
            journal.close();
        }
    }
}
