//! Clients' files, kept in parts so that none is ever whole in memory.

use std::time::Duration;

use jiff::Timestamp;
use sqlx::{QueryBuilder, query, query_as, query_scalar};

use crate::{Connection, Database, Error, Ledger, Page, timestamp};

const PART_BYTES: usize = 256 << 10;
/// A file that has not grown for this long, and is not whole, has been given up.
const WRITING_GRACE: Duration = Duration::from_secs(10 * 60);
/// What even an empty file counts as, so that a limit on bytes also limits their number.
const LEAST_BYTES: i64 = 4 << 10;
const SELECT: &str =
    "SELECT id, name, purpose, bytes, created_at, expires_at FROM files WHERE purpose IS NOT NULL AND workload = ";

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
        let insert = query(
            "INSERT INTO files (id, workload, name, bytes, created_at, expires_at) VALUES ($1, $2, '', 0, $3, $3 + $4)",
        );
        let insert = insert.bind(&id).bind(workload).bind(Timestamp::now().as_microsecond());
        self.change(insert.bind(WRITING_GRACE.as_micros() as i64)).await?;
        Ok(FileWriter { ledger: self.clone(), id, pending: Vec::new(), parts: 0, bytes: 0 })
    }

    /// Lets clients see a file that [`FileWriter::finish`] described.
    pub async fn publish_file(&self, file: &File) -> Result<(), Error> {
        publish(&mut *self.writer().acquire().await?, file).await
    }

    pub async fn file(&self, workload: &str, id: &str) -> Result<Option<File>, Error> {
        let mut select = unexpired(workload);
        select.push(" AND id = ").push_bind(id);
        Ok(self.select_files(select).await?.pop())
    }

    pub async fn files(&self, workload: &str, purpose: Option<&str>, page: &Page) -> Result<Vec<File>, Error> {
        let mut select = unexpired(workload);
        if let Some(purpose) = purpose {
            select.push(" AND purpose = ").push_bind(purpose);
        }
        page.push_to(&mut select);
        self.select_files(select).await
    }

    /// Those that are still being written count too.
    pub async fn file_bytes(&self, workload: &str) -> Result<u64, Error> {
        let sum = query_scalar(
            "SELECT CAST(COALESCE(SUM(bytes + $1), 0) AS BIGINT) FROM files WHERE workload = $2 AND expires_at > $3",
        );
        let sum = sum.bind(LEAST_BYTES).bind(workload).bind(Timestamp::now().as_microsecond());
        Ok(sum.fetch_one(&self.pool).await.map(|bytes: i64| bytes as u64)?)
    }

    /// It reads a deleted file too, for as long as a batch holds on to it.
    pub async fn read_file(&self, id: &str) -> Result<FileReader, Error> {
        let bytes = query_scalar("SELECT bytes FROM files WHERE id = $1").bind(id).fetch_optional(&self.pool).await?;
        let bytes: i64 = bytes.ok_or_else(|| Error::FileGone(id.into()))?;
        Ok(FileReader { ledger: self.clone(), id: id.into(), parts: 0, unread_bytes: bytes as u64 })
    }

    pub async fn delete_file(&self, id: &str) -> Result<(), Error> {
        self.change(query("UPDATE files SET expires_at = 0 WHERE id = $1").bind(id)).await.map(drop)
    }

    /// Removes the files that have expired or been deleted, and that no unfinished batch reads.
    pub async fn sweep_files(&self, now: Timestamp) -> Result<(), Error> {
        let over = query_scalar(
            "SELECT id FROM files WHERE expires_at <= $1 AND id NOT IN (SELECT input_file FROM batches WHERE ended_at IS NULL)",
        );
        let over: Vec<String> = over.bind(now.as_microsecond()).fetch_all(&self.pool).await?;
        for id in &over {
            let sql = "DELETE FROM file_parts WHERE file = $1 AND number IN (SELECT number FROM file_parts WHERE file = $1 LIMIT 4)";
            self.delete_all(|| query(sql).bind(id)).await?;
            self.change(query("DELETE FROM files WHERE id = $1").bind(id)).await?;
        }
        Ok(())
    }

    async fn select_files(&self, mut select: QueryBuilder<Database>) -> Result<Vec<File>, Error> {
        let file = |(id, name, purpose, bytes, created_at, expires_at): (_, _, _, i64, _, _)| File {
            id,
            name,
            purpose,
            bytes: bytes as u64,
            created_at: timestamp(created_at),
            expires_at: timestamp(expires_at),
        };
        Ok(select.build_query_as().fetch_all(&self.pool).await?.into_iter().map(file).collect())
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
        let (bytes, content) = (self.bytes(), std::mem::take(&mut self.pending));
        let mut transaction = self.ledger.writer().begin().await?;
        let grow = query("UPDATE files SET bytes = $1, expires_at = $2 + $3 WHERE id = $4 AND expires_at > $2");
        let grow =
            grow.bind(bytes as i64).bind(Timestamp::now().as_microsecond()).bind(WRITING_GRACE.as_micros() as i64);
        if grow.bind(&self.id).execute(&mut *transaction).await?.rows_affected() == 0 {
            return Err(Error::FileGone(self.id.clone()));
        }
        let insert = query("INSERT INTO file_parts (file, number, content) VALUES ($1, $2, $3)");
        insert.bind(&self.id).bind(self.parts).bind(content).execute(&mut *transaction).await?;
        transaction.commit().await?;
        (self.parts, self.bytes) = (self.parts + 1, bytes);
        Ok(())
    }
}

impl FileReader {
    /// Has the latest part, of `bytes`, come again.
    pub fn put_back(&mut self, bytes: usize) {
        (self.parts, self.unread_bytes) = (self.parts - 1, self.unread_bytes + bytes as u64);
    }

    /// The next part, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        if self.unread_bytes == 0 {
            return Ok(None);
        }
        let select =
            query_as("SELECT content FROM file_parts WHERE file = $1 AND number = $2").bind(&self.id).bind(self.parts);
        let (part,): (Vec<u8>,) =
            select.fetch_optional(&self.ledger.pool).await?.ok_or_else(|| Error::FileGone(self.id.clone()))?;
        (self.parts, self.unread_bytes) = (self.parts + 1, self.unread_bytes.saturating_sub(part.len() as u64));
        Ok(Some(part))
    }
}

pub(crate) async fn publish(connection: &mut Connection, file: &File) -> Result<(), Error> {
    let update = query(
        "UPDATE files SET name = $1, purpose = $2, created_at = $3, expires_at = $4 WHERE id = $5 AND expires_at > $6",
    );
    let update = update.bind(&file.name).bind(&file.purpose).bind(file.created_at.as_microsecond());
    let update = update.bind(file.expires_at.as_microsecond()).bind(&file.id).bind(Timestamp::now().as_microsecond());
    let is_there = update.execute(connection).await?.rows_affected() > 0;
    is_there.then_some(()).ok_or_else(|| Error::FileGone(file.id.clone()))
}

fn unexpired(workload: &str) -> QueryBuilder<Database> {
    let mut select = QueryBuilder::new(SELECT);
    select.push_bind(workload).push(" AND expires_at > ").push_bind(Timestamp::now().as_microsecond());
    select
}
