//! Opening a database, and keeping its connections.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{Connection as _, PgConnection, PgPool, Row as _, SqlSafeStr, SqlitePool};
use tokio::time::timeout;

use crate::Error;
use crate::sql::{Connection, Row, Session, Sql};

/// Each is a name and its SQL, in order. A released one is never edited: its checksum is in users' databases.
pub type Migrations = &'static [(&'static str, &'static str)];

/// The lock's number is "aloft" in ASCII. A migration that failed may have left prepared statements behind.
const BEFORE_MIGRATING: &str = "SELECT pg_advisory_xact_lock(418431067764); DEALLOCATE ALL";

const READERS: u32 = 4;
/// For SQLite's lock, or for a connection to PostgreSQL.
const WAIT: Duration = Duration::from_secs(5);
/// SQLite folds its write-ahead log into the database at this size. Only a long read keeps it from doing so.
pub const WAL_BYTES: u64 = 16 << 20;
const PAGE_BYTES: u64 = 4 << 10;

#[derive(Clone)]
pub struct Store {
    readers: Pool,
    /// One connection. SQLite's own lock is not fair, so an upload could keep requests' rows waiting; and a connection
    /// loses its cache whenever another writes. On PostgreSQL it keeps two commits from deadlocking.
    writer: Pool,
    file: Option<Arc<File>>,
}

#[derive(Clone)]
pub enum Pool {
    Sqlite(SqlitePool),
    Postgres(PgPool),
}

struct File {
    path: PathBuf,
    inode: Option<u64>,
}

impl Store {
    /// A commit survives the death of the process without waiting for the disk. A power cut can lose the latest
    /// commits, but does not damage the file.
    pub async fn sqlite(path: PathBuf, migrations: Migrations) -> Result<Self, Error> {
        let options = SqliteConnectOptions::new()
            .filename(&path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Normal)
            .pragma("wal_autocheckpoint", (WAL_BYTES / PAGE_BYTES).to_string())
            .pragma("journal_size_limit", WAL_BYTES.to_string())
            .busy_timeout(WAIT);
        let of_size = |connections| SqlitePoolOptions::new().max_connections(connections).test_before_acquire(false);
        let readers = of_size(READERS).connect_with(options.clone()).await?;
        migrator(migrations).run(&readers).await?;
        let file = File { inode: inode(&path), path };
        let writer = Pool::Sqlite(of_size(1).connect_lazy_with(options));
        Ok(Self { readers: Pool::Sqlite(readers), writer, file: Some(file.into()) })
    }

    pub async fn postgres(url: &str, migrations: Migrations) -> Result<Self, Error> {
        // PgBouncer refuses that start-up parameter, and may give each transaction another server connection. So nothing
        // here outlasts a transaction: no setting, no lock and no prepared statement.
        let mut options = url.parse::<PgConnectOptions>()?.extra_float_digits(None);
        if options.get_application_name().is_none() {
            options = options.application_name("aloft");
        }
        // A pool would try again until its time was up, and then not say what was wrong.
        let mut first =
            timeout(WAIT, PgConnection::connect_with(&options)).await.map_err(|_| Error::Silent(WAIT))??;
        if !is_up_to_date(&mut first, migrations).await {
            migrate(&mut first, migrations).await?;
        }
        first.close().await?;
        Ok(Self { readers: Pool::postgres(&options, READERS), writer: Pool::postgres(&options, 1), file: None })
    }

    /// `None` for PostgreSQL.
    pub fn path(&self) -> Option<&Path> {
        self.file.as_ref().map(|file| &*file.path)
    }

    pub fn is_shared(&self) -> bool {
        self.file.is_none()
    }

    /// A connection that no report or commit can keep waiting. `None` for a database that is not shared.
    pub fn private_line(&self) -> Option<Pool> {
        if let Pool::Postgres(pool) = &self.readers { Some(Pool::postgres(&pool.connect_options(), 1)) } else { None }
    }

    pub async fn reader(&self) -> Result<Session, Error> {
        self.readers.session().await
    }

    pub async fn writer(&self) -> Result<Session, Error> {
        if let Some(File { path, inode: own }) = self.file.as_deref() {
            // SQLite would go on writing to a deleted file without complaint.
            if inode(path) != *own {
                return Err(Error::Replaced(path.clone()));
            }
        }
        self.writer.session().await
    }

    pub async fn read<T>(&self, sql: Sql<'_>, read: impl FnMut(&mut Row) -> Result<T, Error>) -> Result<Vec<T>, Error> {
        self.reader().await?.read(sql, read).await
    }

    /// Returns whether any row changed.
    pub async fn change(&self, sql: Sql<'_>) -> Result<bool, Error> {
        Ok(self.writer().await?.run(sql).await? > 0)
    }

    /// Repeats a statement that deletes a few rows, until it finds none. Other writers get turns in between.
    pub async fn delete_all<'a>(&self, statement: impl Fn() -> Sql<'a>) -> Result<(), Error> {
        while self.change(statement()).await? {}
        Ok(())
    }

    /// Leaves no write-ahead log.
    pub async fn close(&self) {
        self.writer.close().await;
        self.readers.close().await;
    }
}

impl Pool {
    fn postgres(options: &PgConnectOptions, connections: u32) -> Self {
        let pool = PgPoolOptions::new().max_connections(connections).acquire_timeout(WAIT);
        Self::Postgres(pool.connect_lazy_with(options.clone().statement_cache_capacity(0)))
    }

    pub async fn session(&self) -> Result<Session, Error> {
        Ok(Session::new(match self {
            Self::Sqlite(pool) => Connection::Sqlite(pool.acquire().await?),
            Self::Postgres(pool) => Connection::Postgres(pool.acquire().await.map_err(|error| match error {
                sqlx::Error::PoolTimedOut => Error::Silent(WAIT),
                error => error.into(),
            })?),
        }))
    }

    async fn close(&self) {
        match self {
            Self::Sqlite(pool) => pool.close().await,
            Self::Postgres(pool) => _ = timeout(WAIT, pool.close()).await,
        }
    }
}

impl From<MigrateError> for Error {
    fn from(error: MigrateError) -> Self {
        if matches!(error, MigrateError::VersionMissing(_)) { Self::TooNew } else { Self::Database(error.into()) }
    }
}

/// It only reads, so that a role which can do no more can still have reports.
async fn is_up_to_date(connection: &mut PgConnection, migrations: Migrations) -> bool {
    let applied = sqlx::raw_sql("SELECT COUNT(*) FROM _sqlx_migrations WHERE success").fetch_one(connection).await;
    applied.and_then(|row| row.try_get(0)).is_ok_and(|count: i64| count == migrations.len() as i64)
}

async fn migrate(connection: &mut PgConnection, migrations: Migrations) -> Result<(), Error> {
    let mut transaction = connection.begin().await?;
    sqlx::raw_sql(BEFORE_MIGRATING).execute(&mut *transaction).await?;
    let encoding: String = sqlx::query_scalar("SHOW server_encoding").fetch_one(&mut *transaction).await?;
    if encoding != "UTF8" {
        return Err(Error::Encoding(encoding));
    }
    match migrator(migrations).set_locking(false).run(&mut *transaction).await {
        Err(MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _)) if is_forbidden(&error) => {
            return Err(Error::CannotMigrate(Error::Database(error).to_string()));
        }
        outcome => outcome?,
    }
    transaction.clear_cached_statements().await?;
    Ok(transaction.commit().await?)
}

/// PostgreSQL's codes for a missing privilege, and for a transaction that may only read.
fn is_forbidden(error: &sqlx::Error) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| ["42501", "25006"].contains(&&*code))
}

fn migrator(migrations: Migrations) -> Migrator {
    let migration = |(version, &(name, sql)): (i64, &(&'static str, &'static str))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    Migrator::with_migrations((1..).zip(migrations).map(migration).collect())
}

fn inode(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|file| file.ino())
}
