//! Clients' files, kept in parts so that none is ever whole in memory.

use std::time::Duration;

use jiff::Timestamp;

use crate::sql::{Row, Session, Sql, sql};
use crate::{Error, Ledger, Page};

const PART_BYTES: usize = 256 << 10;
/// A file that has not grown for this long, and is not whole, has been given up.
const WRITING_GRACE: Duration = Duration::from_secs(10 * 60);
/// What even an empty file counts as, so that a limit on bytes also limits their number.
pub const LEAST_FILE_BYTES: u64 = 4 << 10;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct File {
    pub id: String,
    pub name: String,
    pub purpose: String,
    pub bytes: u64,
    pub created_at: Timestamp,
    pub expires_at: Timestamp,
}

/// A file that no client can see yet. If it is dropped, it expires by itself.
pub struct FileWriter {
    ledger: Ledger,
    id: String,
    pending: Vec<u8>,
    parts: i64,
    bytes: u64,
}

pub struct FileReader {
    ledger: Ledger,
    id: String,
    parts: i64,
    unread_bytes: u64,
}

impl Ledger {
    pub async fn begin_file(&self, workload: &str, id: String) -> Result<FileWriter, Error> {
        let insert = "INSERT INTO files (id, workload, name, bytes, created_at, expires_at) VALUES (?, ?, '', 0, ?, ?)";
        self.store.change(sql!(insert, &id, workload, Timestamp::now(), Timestamp::now() + WRITING_GRACE)).await?;
        Ok(FileWriter { ledger: self.clone(), id, pending: Vec::new(), parts: 0, bytes: 0 })
    }

    /// Lets clients see a file that [`FileWriter::finish`] described.
    pub async fn publish_file(&self, file: &File) -> Result<(), Error> {
        publish(&mut self.store.writer().await?, file).await
    }

    pub async fn file(&self, workload: &str, id: &str) -> Result<Option<File>, Error> {
        Ok(self.store.read(unexpired(workload).and(sql!(" AND id = ?", id)), read).await?.pop())
    }

    pub async fn files(&self, workload: &str, purpose: Option<&str>, page: &Page) -> Result<Vec<File>, Error> {
        self.store
            .read(page.of(unexpired(workload).and(sql!(" AND purpose = COALESCE(?, purpose)", purpose))), read)
            .await
    }

    /// Those that are still being written count too.
    pub async fn file_bytes(&self, workload: &str) -> Result<u64, Error> {
        let sum = "SELECT CAST(COALESCE(SUM(bytes + ?), 0) AS BIGINT) FROM files WHERE workload = ? AND expires_at > ?";
        self.store.reader().await?.value(sql!(sum, LEAST_FILE_BYTES, workload, Timestamp::now())).await
    }

    /// It reads a deleted file too, for as long as a batch holds on to it.
    pub async fn read_file(&self, id: &str) -> Result<FileReader, Error> {
        let bytes = self.store.read(sql!("SELECT bytes FROM files WHERE id = ?", id), Row::take).await?.pop();
        let unread_bytes = bytes.ok_or_else(|| Error::FileGone(id.into()))?;
        Ok(FileReader { ledger: self.clone(), id: id.into(), parts: 0, unread_bytes })
    }

    pub async fn delete_file(&self, id: &str) -> Result<(), Error> {
        self.store.change(sql!("UPDATE files SET expires_at = 0 WHERE id = ?", id)).await.map(drop)
    }

    /// Removes the files that have expired or been deleted, and that no unfinished batch reads.
    pub async fn sweep_files(&self, now: Timestamp) -> Result<(), Error> {
        let over = "SELECT id FROM files WHERE expires_at <= ? AND id NOT IN (SELECT input_file FROM batches WHERE ended_at IS NULL)";
        for id in &self.store.read(sql!(over, now), Row::take::<String>).await? {
            let delete = "DELETE FROM file_parts WHERE file = ? AND number IN (SELECT number FROM file_parts WHERE file = ? LIMIT 4)";
            self.store.delete_all(|| sql!(delete, id, id)).await?;
            self.store.change(sql!("DELETE FROM files WHERE id = ?", id)).await?;
        }
        Ok(())
    }
}

impl FileWriter {
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn bytes(&self) -> u64 {
        self.bytes + self.pending.len() as u64
    }

    pub async fn write(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        while !bytes.is_empty() {
            let fitting;
            (fitting, bytes) = bytes.split_at(bytes.len().min(PART_BYTES - self.pending.len()));
            self.pending.extend(fitting);
            if self.pending.len() == PART_BYTES {
                self.store_part().await?;
            }
        }
        Ok(())
    }

    /// Stores the rest. The file is still to be published.
    pub async fn finish(&mut self, name: String, purpose: String, keep: Duration) -> Result<File, Error> {
        self.store_part().await?;
        let (id, now) = (self.id.clone(), Timestamp::now());
        Ok(File { id, name, purpose, bytes: self.bytes, created_at: now, expires_at: now + keep })
    }

    async fn store_part(&mut self) -> Result<(), Error> {
        let bytes = self.bytes();
        let content = std::mem::take(&mut self.pending);
        let mut db = self.ledger.store.writer().await?.begin().await?;
        let now = Timestamp::now();
        let grow = "UPDATE files SET bytes = ?, expires_at = ? WHERE id = ? AND expires_at > ?";
        if db.run(sql!(grow, bytes, now + WRITING_GRACE, &self.id, now)).await? == 0 {
            return Err(Error::FileGone(self.id.clone()));
        }
        db.run(sql!(
            "INSERT INTO file_parts (file, number, content) VALUES (?, ?, ?)",
            &self.id,
            self.parts,
            &content[..]
        ))
        .await?;
        db.commit().await?;
        self.parts += 1;
        self.bytes = bytes;
        Ok(())
    }
}

impl FileReader {
    /// Has the latest part, of `bytes`, come again.
    pub fn put_back(&mut self, bytes: usize) {
        self.parts -= 1;
        self.unread_bytes += bytes as u64;
    }

    /// The next part, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        if self.unread_bytes == 0 {
            return Ok(None);
        }
        let select = sql!("SELECT content FROM file_parts WHERE file = ? AND number = ?", &self.id, self.parts);
        let part: Vec<u8> =
            self.ledger.store.read(select, Row::take).await?.pop().ok_or_else(|| Error::FileGone(self.id.clone()))?;
        self.parts += 1;
        self.unread_bytes = self.unread_bytes.saturating_sub(part.len() as u64);
        Ok(Some(part))
    }
}

pub(crate) async fn publish(db: &mut Session, file: &File) -> Result<(), Error> {
    let File { id, name, purpose, created_at, expires_at, .. } = file;
    let update =
        "UPDATE files SET name = ?, purpose = ?, created_at = ?, expires_at = ? WHERE id = ? AND expires_at > ?";
    let is_there = db.run(sql!(update, name, purpose, *created_at, *expires_at, id, Timestamp::now())).await? > 0;
    is_there.then_some(()).ok_or_else(|| Error::FileGone(id.clone()))
}

fn unexpired(workload: &str) -> Sql<'_> {
    let select = "SELECT id, name, purpose, bytes, created_at, expires_at FROM files
        WHERE purpose IS NOT NULL AND workload = ? AND expires_at > ?";
    sql!(select, workload, Timestamp::now())
}

fn read(row: &mut Row) -> Result<File, Error> {
    Ok(File {
        id: row.take()?,
        name: row.take()?,
        purpose: row.take()?,
        bytes: row.take()?,
        created_at: row.take()?,
        expires_at: row.take()?,
    })
}
