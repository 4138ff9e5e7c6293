//! Stored responses. Each is written with its request's rows.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::sql::{Row, Session, sql};
use crate::{Error, Ledger};

#[derive(Serialize, Deserialize)]
pub struct StoredResponse {
    pub id: String,
    /// JSON: every item that led up to it.
    pub input: String,
    /// JSON.
    pub response: String,
}

impl StoredResponse {
    pub fn bytes(&self) -> usize {
        self.input.len() + self.response.len()
    }
}

impl Ledger {
    /// One from before `oldest` is as good as gone.
    pub async fn response(&self, workload: &str, id: &str, oldest: Timestamp) -> Result<Option<StoredResponse>, Error> {
        let select = "SELECT id, input, response FROM responses WHERE id = ? AND workload = ? AND created_at >= ?";
        let stored = |row: &mut Row| Ok(StoredResponse { id: row.take()?, input: row.take()?, response: row.take()? });
        if let Some(found) = self.store.read(sql!(select, id, workload, oldest), stored).await?.pop() {
            return Ok(Some(found));
        }
        // It may still be in the journal.
        self.catch_up().await?;
        Ok(self.store.read(sql!(select, id, workload, oldest), stored).await?.pop())
    }

    /// False if there was none.
    pub async fn delete_response(&self, workload: &str, id: &str, oldest: Timestamp) -> Result<bool, Error> {
        let delete = "DELETE FROM responses WHERE id = ? AND workload = ? AND created_at >= ?";
        if self.store.change(sql!(delete, id, workload, oldest)).await? {
            return Ok(true);
        }
        self.catch_up().await?;
        self.store.change(sql!(delete, id, workload, oldest)).await
    }

    /// Deletes those from before `oldest`, and then each workload's oldest until it has at most `max_bytes`.
    pub async fn sweep_responses(&self, oldest: Timestamp, max_bytes: u64) -> Result<(), Error> {
        let overflowing = "SELECT workload, MAX(created_at) FROM (
                SELECT workload, created_at, SUM(bytes) OVER (PARTITION BY workload ORDER BY created_at DESC) AS kept
                FROM responses
            ) AS newer WHERE kept > ? OR created_at < ? GROUP BY workload";
        let cuts: Vec<(String, Timestamp)> =
            self.store.read(sql!(overflowing, max_bytes, oldest), |row| Ok((row.take()?, row.take()?))).await?;
        for (workload, latest) in &cuts {
            let delete = "DELETE FROM responses WHERE id IN (SELECT id FROM responses WHERE workload = ? AND created_at <= ? LIMIT 100)";
            self.store.delete_all(|| sql!(delete, workload, *latest)).await?;
        }
        Ok(())
    }
}

pub(crate) async fn insert(
    db: &mut Session,
    workload: &str,
    created_at: Timestamp,
    stored: &StoredResponse,
) -> Result<(), Error> {
    let StoredResponse { id, input, response } = stored;
    let insert = "INSERT INTO responses (id, workload, created_at, bytes, input, response) VALUES (?, ?, ?, ?, ?, ?)";
    db.run(sql!(insert, id, workload, created_at, stored.bytes(), input, response)).await.map(drop)
}
