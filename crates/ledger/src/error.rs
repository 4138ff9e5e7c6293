//! Why the ledger cannot be read or written.

use std::path::PathBuf;
use std::time::Duration;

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
    #[error("the journal in data_dir cannot be used: {0}")]
    Journal(std::io::Error),
    #[error("a record in the journal is not one that this version of aloft writes: {0}")]
    Record(serde_json::Error),
    #[error("the journal's rows have not reached the database: {0}")]
    Behind(String),
    #[error("{0}")]
    Disk(std::io::Error),
    #[error("the report took more than {0:?}; ask for a shorter period")]
    ReportTooSlow(Duration),
    #[error("the report has more than {0} combinations of day, workload, model and pool; ask for a shorter period")]
    ReportTooLarge(usize),
    #[error("it already has rows in `{0}`; a ledger is copied only into an empty one")]
    NotEmpty(&'static str),
    #[error("the copy of `{0}` does not add up to the original, so nothing was copied")]
    CopyDiffers(&'static str),
    #[error("its schema is older than this aloft's, and cannot be migrated ({0}); start a gateway on it first")]
    CannotMigrate(String),
    #[error("the file {0} was deleted while it was in use")]
    FileGone(String),
}

impl Error {
    /// These rows will never be taken. From PostgreSQL, that is SQLSTATE's data, constraint and limit classes.
    pub(crate) fn is_refusal(&self) -> bool {
        let Self::Database(sqlx::Error::Database(error)) = self else { return matches!(self, Self::Record(_)) };
        error.code().is_some_and(|code| code.len() == 5 && ["22", "23", "54"].contains(&&code[..2]))
    }
}

fn describe(error: &sqlx::Error) -> String {
    // In whole, it would end with a line number in PostgreSQL's own source.
    let text = error.as_database_error().map_or_else(|| error.to_string(), |error| error.message().into());
    if text.contains("disk I/O") { text + "; is the disk full?" } else { text }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Journal(error)
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}
