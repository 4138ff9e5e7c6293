//! Stored responses. Each is written with its request's rows.

use jiff::Timestamp;
use sqlx::{query, query_as};

use crate::{Connection, Error, Ledger, RequestRow};

pub struct StoredResponse {
    pub id: String,
    /// JSON: every item that led up to it.
    pub input: String,
    /// JSON.
    pub response: String,
}

impl Ledger {
    /// One from before `oldest` is as good as gone.
    pub async fn response(&self, workload: &str, id: &str, oldest: Timestamp) -> Result<Option<StoredResponse>, Error> {
        let select =
            query_as("SELECT id, input, response FROM responses WHERE id = $1 AND workload = $2 AND created_at >= $3");
        let found = select.bind(id).bind(workload).bind(oldest.as_microsecond()).fetch_optional(&self.pool).await?;
        Ok(found.map(|(id, input, response)| StoredResponse { id, input, response }))
    }

    /// False if there was none.
    pub async fn delete_response(&self, workload: &str, id: &str, oldest: Timestamp) -> Result<bool, Error> {
        let delete = query("DELETE FROM responses WHERE id = $1 AND workload = $2 AND created_at >= $3");
        self.change(delete.bind(id).bind(workload).bind(oldest.as_microsecond())).await
    }

    /// Deletes those from before `oldest`, and then each workload's oldest until it has at most `max_bytes`.
    pub async fn sweep_responses(&self, oldest: Timestamp, max_bytes: u64) -> Result<(), Error> {
        let overflowing = query_as(
            "SELECT workload, MAX(created_at) FROM (
                 SELECT workload, created_at, SUM(bytes) OVER (PARTITION BY workload ORDER BY created_at DESC) AS kept
                 FROM responses
             ) AS newer WHERE kept > $1 OR created_at < $2 GROUP BY workload",
        );
        let cuts: Vec<(String, i64)> =
            overflowing.bind(max_bytes as i64).bind(oldest.as_microsecond()).fetch_all(&self.pool).await?;
        for (workload, latest) in &cuts {
            let sql = "DELETE FROM responses WHERE id IN (SELECT id FROM responses WHERE workload = $1 AND created_at <= $2 LIMIT 100)";
            self.delete_all(|| query(sql).bind(workload).bind(latest)).await?;
        }
        Ok(())
    }
}

pub(crate) async fn insert(
    connection: &mut Connection,
    request: &RequestRow,
    stored: &StoredResponse,
) -> Result<(), Error> {
    let StoredResponse { id, input, response } = stored;
    let insert = query(
        "INSERT INTO responses (id, workload, created_at, bytes, input, response) VALUES ($1, $2, $3, $4, $5, $6)",
    );
    let insert = insert.bind(id).bind(&request.labels.workload).bind(request.ended_at.as_microsecond());
    insert.bind((input.len() + response.len()) as i64).bind(input).bind(response).execute(connection).await?;
    Ok(())
}
