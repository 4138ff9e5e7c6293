//! Batches, and the results of their lines so far.

use std::collections::HashSet;
use std::time::Duration;

use aloft_types::{Named, NanoUsd, Tags, Usage};
use jiff::Timestamp;
use sqlx::{QueryBuilder, Row as _, query, query_as, query_scalar};

use crate::{Connection, Database, Error, File, Ledger, Page, Row, files, timestamp};

/// A result can be as large as a reply.
const RESULTS_PER_READ: i64 = 16;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum BatchStatus {
    #[default]
    Validating,
    InProgress,
    Finalizing,
    Cancelling,
    Completed,
    Failed,
    Expired,
    Cancelled,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Batch {
    pub id: String,
    pub workload: String,
    pub key_id: Option<String>,
    /// A route, such as `/v1/embeddings`.
    pub endpoint: String,
    pub input_file: String,
    pub completion_window: String,
    pub metadata: Tags,
    /// For its lines' rows.
    pub tags: Tags,
    pub keep_output: Option<Duration>,
    pub created_at: Timestamp,
    pub expires_at: Timestamp,
    pub status: BatchStatus,
    pub in_progress_at: Option<Timestamp>,
    pub finalizing_at: Option<Timestamp>,
    pub cancelling_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    /// The one that all its lines name.
    pub model: Option<String>,
    /// A JSON list.
    pub errors: Option<String>,
    pub output_file: Option<String>,
    pub error_file: Option<String>,
    pub total: usize,
    pub completed: usize,
    pub failed: usize,
    /// The tokens of its answers, and the cost of all the work that was done for it.
    pub usage: Usage,
}

/// What one attempt at a line adds to its batch.
pub struct LineOutcome {
    pub batch: String,
    pub usage: Usage,
    /// `None` if the line is still to be answered.
    pub result: Option<LineResult>,
}

pub struct LineResult {
    /// In the input file, from 1.
    pub line: usize,
    pub is_error: bool,
    /// Its line of the output file or the error file.
    pub text: String,
}

impl Named for BatchStatus {
    const ALL: &[Self] = &[
        Self::Validating,
        Self::InProgress,
        Self::Finalizing,
        Self::Cancelling,
        Self::Completed,
        Self::Failed,
        Self::Expired,
        Self::Cancelled,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Validating => "validating",
            Self::InProgress => "in_progress",
            Self::Finalizing => "finalizing",
            Self::Cancelling => "cancelling",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Expired => "expired",
            Self::Cancelled => "cancelled",
        }
    }
}

impl BatchStatus {
    /// The statuses that lead to this one, and the column that has its time.
    fn entry(self) -> (&'static [Self], &'static str) {
        match self {
            Self::Validating => (&[], "created_at"),
            Self::InProgress => (&[Self::Validating], "in_progress_at"),
            Self::Finalizing => (&[Self::InProgress], "finalizing_at"),
            Self::Cancelling => (&[Self::Validating, Self::InProgress], "cancelling_at"),
            Self::Completed => (&[Self::Finalizing], "ended_at"),
            Self::Failed => (&[Self::Validating, Self::Cancelling], "ended_at"),
            Self::Expired => (&[Self::InProgress], "ended_at"),
            Self::Cancelled => (&[Self::Cancelling], "ended_at"),
        }
    }
}

impl Ledger {
    /// False if its input file has just gone.
    pub async fn add_batch(&self, batch: &Batch) -> Result<bool, Error> {
        let insert = query(
            "INSERT INTO batches (id, workload, key_id, endpoint, input_file, completion_window, metadata, tags,
                 keep_output_us, created_at, expires_at, status)
             SELECT $1, $2, $3, $4, id, $6, $7, $8, $9, $10, $11, $12 FROM files WHERE id = $5 AND expires_at > $10",
        );
        let insert = insert.bind(&batch.id).bind(&batch.workload).bind(&batch.key_id).bind(&batch.endpoint);
        let insert = insert.bind(&batch.input_file).bind(&batch.completion_window).bind(batch.metadata.encode());
        let insert = insert.bind(batch.tags.encode()).bind(batch.keep_output.map(|keep| keep.as_micros() as i64));
        let insert = insert.bind(batch.created_at.as_microsecond()).bind(batch.expires_at.as_microsecond());
        self.change(insert.bind(batch.status.name())).await
    }

    pub async fn batch(&self, workload: &str, id: &str) -> Result<Option<Batch>, Error> {
        let select = query("SELECT * FROM batches WHERE workload = $1 AND id = $2").bind(workload).bind(id);
        Ok(select.try_map(batch).fetch_optional(&self.pool).await?)
    }

    pub async fn batches(&self, workload: &str, page: &Page) -> Result<Vec<Batch>, Error> {
        let mut select = QueryBuilder::new("SELECT * FROM batches WHERE workload = ");
        page.push_to(select.push_bind(workload));
        Ok(select.build().try_map(batch).fetch_all(&self.pool).await?)
    }

    /// Oldest first.
    pub async fn unfinished_batches(&self) -> Result<Vec<Batch>, Error> {
        Ok(query("SELECT * FROM batches WHERE ended_at IS NULL ORDER BY id")
            .try_map(batch)
            .fetch_all(&self.pool)
            .await?)
    }

    /// What reading its input has found.
    pub async fn describe_batch(
        &self,
        id: &str,
        total: usize,
        model: Option<&str>,
        errors: Option<&str>,
    ) -> Result<(), Error> {
        let update = query("UPDATE batches SET total = $1, model = $2, errors = $3 WHERE id = $4");
        self.change(update.bind(total as i64).bind(model).bind(errors).bind(id)).await.map(drop)
    }

    /// False if its status does not lead to this one, as when it has been cancelled meanwhile.
    pub async fn move_batch(&self, id: &str, status: BatchStatus) -> Result<bool, Error> {
        self.change(transition(id, status).build()).await
    }

    /// Moves it to its last status, and publishes its files, all at once or not at all.
    pub async fn end_batch(
        &self,
        id: &str,
        status: BatchStatus,
        [output, errors]: [Option<File>; 2],
    ) -> Result<bool, Error> {
        let mut transaction = self.writer().begin().await?;
        if transition(id, status).build().execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        for file in output.iter().chain(&errors) {
            files::publish(&mut transaction, file).await?;
        }
        let update =
            query("UPDATE batches SET output_file = $1, error_file = $2, failed = total - completed WHERE id = $3");
        let [output, errors] = [output, errors].map(|file| file.map(|file| file.id));
        update.bind(output).bind(errors).bind(id).execute(&mut *transaction).await?;
        Ok(transaction.commit().await.map(|()| true)?)
    }

    pub async fn finished_lines(&self, batch: &str) -> Result<HashSet<usize>, Error> {
        let select = query_scalar("SELECT line FROM batch_results WHERE batch = $1").bind(batch);
        Ok(select.fetch_all(&self.pool).await?.into_iter().map(|line: i64| line as usize).collect())
    }

    /// The next few, in order.
    pub async fn results_after(&self, batch: &str, line: usize) -> Result<Vec<LineResult>, Error> {
        let select = query_as(
            "SELECT line, failed, text FROM batch_results WHERE batch = $1 AND line > $2 ORDER BY line LIMIT $3",
        );
        let rows = select.bind(batch).bind(line as i64).bind(RESULTS_PER_READ).fetch_all(&self.pool).await?;
        let result =
            |(line, failed, text): (i64, i64, _)| LineResult { line: line as usize, is_error: failed != 0, text };
        Ok(rows.into_iter().map(result).collect())
    }

    /// Removes the results that are in files now, and the batches that ended before `oldest`.
    pub async fn sweep_batches(&self, oldest: Timestamp) -> Result<(), Error> {
        let ended = "SELECT id FROM batches WHERE ended_at IS NOT NULL AND EXISTS (SELECT 1 FROM batch_results WHERE batch = id)";
        let ended: Vec<String> = query_scalar(ended).fetch_all(&self.pool).await?;
        for id in &ended {
            let sql = "DELETE FROM batch_results WHERE batch = $1 AND line IN (SELECT line FROM batch_results WHERE batch = $1 LIMIT 200)";
            self.delete_all(|| query(sql).bind(id)).await?;
        }
        let sql = "DELETE FROM batches WHERE id IN (
            SELECT id FROM batches WHERE ended_at < $1 AND NOT EXISTS (SELECT 1 FROM batch_results WHERE batch = id) LIMIT 200)";
        self.delete_all(|| query(sql).bind(oldest.as_microsecond())).await
    }
}

pub(crate) async fn add(
    connection: &mut Connection,
    LineOutcome { batch, usage, result }: &LineOutcome,
) -> Result<(), Error> {
    let mut new = None;
    if let Some(LineResult { line, is_error, text }) = result {
        let insert = query(
            "INSERT INTO batch_results (batch, line, failed, text) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
        );
        let insert = insert.bind(batch).bind(*line as i64).bind(i64::from(*is_error)).bind(text);
        new = (insert.execute(&mut *connection).await?.rows_affected() > 0).then_some(*is_error);
    }
    let update = query(
        "UPDATE batches SET completed = completed + $1, failed = failed + $2, input_tokens = input_tokens + $3,
             cached_tokens = cached_tokens + $4, output_tokens = output_tokens + $5, reasoning_tokens = reasoning_tokens + $6,
             used_nano_usd = COALESCE(used_nano_usd + $7, used_nano_usd, $7)
         WHERE id = $8",
    );
    let counted = if new == Some(false) { *usage } else { Usage::default() };
    let tokens = [counted.prompt_tokens, counted.cached_tokens, counted.completion_tokens, counted.reasoning_tokens];
    let update = update.bind(i64::from(new == Some(false))).bind(i64::from(new == Some(true)));
    let update = tokens.into_iter().fold(update, |update, count| update.bind(count as i64));
    update.bind(usage.cost.map(|cost| cost.0 as i64)).bind(batch).execute(connection).await?;
    Ok(())
}

fn transition(id: &str, status: BatchStatus) -> QueryBuilder<Database> {
    let (from, column) = status.entry();
    let mut update = QueryBuilder::new(format!("UPDATE batches SET {column} = "));
    update.push_bind(Timestamp::now().as_microsecond()).push(", status = ").push_bind(status.name());
    update.push(" WHERE id = ").push_bind(id).push(" AND status IN (''");
    from.iter().for_each(|status| _ = update.push(", ").push_bind(status.name()));
    update.push(")");
    update
}

fn batch(row: Row) -> Result<Batch, sqlx::Error> {
    let number = |column| row.try_get::<Option<i64>, _>(column);
    let (time, count) = (
        |column| number(column).map(|micros| micros.map(timestamp)),
        |column| number(column).map(|count| count.unwrap_or(0) as usize),
    );
    let status: &str = row.try_get("status")?;
    Ok(Batch {
        id: row.try_get("id")?,
        workload: row.try_get("workload")?,
        key_id: row.try_get("key_id")?,
        endpoint: row.try_get("endpoint")?,
        input_file: row.try_get("input_file")?,
        completion_window: row.try_get("completion_window")?,
        metadata: Tags::decode(row.try_get("metadata")?),
        tags: Tags::decode(row.try_get("tags")?),
        keep_output: number("keep_output_us")?.map(|micros| Duration::from_micros(micros as u64)),
        created_at: timestamp(row.try_get("created_at")?),
        expires_at: timestamp(row.try_get("expires_at")?),
        status: BatchStatus::ALL.iter().copied().find(|known| known.name() == status).unwrap_or(BatchStatus::Failed),
        in_progress_at: time("in_progress_at")?,
        finalizing_at: time("finalizing_at")?,
        cancelling_at: time("cancelling_at")?,
        ended_at: time("ended_at")?,
        model: row.try_get("model")?,
        errors: row.try_get("errors")?,
        output_file: row.try_get("output_file")?,
        error_file: row.try_get("error_file")?,
        total: count("total")?,
        completed: count("completed")?,
        failed: count("failed")?,
        usage: Usage {
            prompt_tokens: count("input_tokens")?,
            cached_tokens: count("cached_tokens")?,
            completion_tokens: count("output_tokens")?,
            reasoning_tokens: count("reasoning_tokens")?,
            cost: number("used_nano_usd")?.map(|cost| NanoUsd(cost as u64)),
        },
    })
}
