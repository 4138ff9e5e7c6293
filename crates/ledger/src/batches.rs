//! Batches, and the results of their lines so far.

use std::collections::HashSet;
use std::time::Duration;

use aloft_types::{Named, Tags, Usage};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::sql::{Row, Session, Sql, sql, values};
use crate::{Error, File, Ledger, Page, files};

/// A result can be as large as a reply.
const RESULTS_PER_READ: i64 = 16;
/// In the order of [`Batch`]'s fields.
const SELECT: &str =
    "SELECT id, workload, key_id, endpoint, input_file, completion_window, metadata, tags, keep_output_us,
    created_at, expires_at, status, in_progress_at, finalizing_at, cancelling_at, ended_at, model, errors, output_file,
    error_file, total, completed, failed, input_tokens, cached_tokens, output_tokens, reasoning_tokens, used_nano_usd
    FROM batches";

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
#[derive(Serialize, Deserialize)]
pub struct LineOutcome {
    pub batch: String,
    pub usage: Usage,
    /// `None` if the line is still to be answered.
    pub result: Option<LineResult>,
}

#[derive(Serialize, Deserialize)]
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
        let Batch { id, workload, key_id, endpoint, input_file, completion_window, created_at, .. } = batch;
        let insert = "INSERT INTO batches (input_file, id, workload, key_id, endpoint, completion_window,
            metadata, tags, keep_output_us, created_at, expires_at, status)";
        let insert = sql!(insert)
            .and(sql!(" SELECT id, ?, ?, ?, ?, ?", id, workload, key_id.as_ref(), endpoint, completion_window))
            .and(sql!(", ?, ?, ?", batch.metadata.encode(), batch.tags.encode(), batch.keep_output))
            .and(sql!(", ?, ?, ?", *created_at, batch.expires_at, batch.status.name()));
        self.store
            .change(insert.and(sql!(" FROM files WHERE id = ? AND expires_at > ?", input_file, *created_at)))
            .await
    }

    pub async fn batch(&self, workload: &str, id: &str) -> Result<Option<Batch>, Error> {
        Ok(self.store.read(sql!(SELECT).and(sql!(" WHERE workload = ? AND id = ?", workload, id)), read).await?.pop())
    }

    pub async fn batches(&self, workload: &str, page: &Page) -> Result<Vec<Batch>, Error> {
        self.store.read(page.of(sql!(SELECT).and(sql!(" WHERE workload = ?", workload))), read).await
    }

    /// Oldest first.
    pub async fn unfinished_batches(&self) -> Result<Vec<Batch>, Error> {
        self.store.read(sql!(SELECT).and(sql!(" WHERE ended_at IS NULL ORDER BY id")), read).await
    }

    /// What reading its input has found.
    pub async fn describe_batch(
        &self,
        id: &str,
        total: usize,
        model: Option<&str>,
        errors: Option<&str>,
    ) -> Result<(), Error> {
        self.store
            .change(sql!("UPDATE batches SET total = ?, model = ?, errors = ? WHERE id = ?", total, model, errors, id))
            .await
            .map(drop)
    }

    /// False if its status does not lead to this one, as when it has been cancelled meanwhile.
    pub async fn move_batch(&self, id: &str, status: BatchStatus) -> Result<bool, Error> {
        self.store.change(transition(id, status)).await
    }

    /// Moves it to its last status, and publishes its files, all at once or not at all.
    pub async fn end_batch(
        &self,
        id: &str,
        status: BatchStatus,
        [output, errors]: [Option<File>; 2],
    ) -> Result<bool, Error> {
        let mut db = self.store.writer().await?.begin().await?;
        if db.run(transition(id, status)).await? == 0 {
            return db.roll_back().await.map(|()| false);
        }
        for file in output.iter().chain(&errors) {
            files::publish(&mut db, file).await?;
        }
        let update = "UPDATE batches SET output_file = ?, error_file = ?, failed = total - completed WHERE id = ?";
        let [output, errors] = [output, errors].map(|file| file.map(|file| file.id));
        db.run(sql!(update, output, errors, id)).await?;
        db.commit().await.map(|()| true)
    }

    pub async fn finished_lines(&self, batch: &str) -> Result<HashSet<usize>, Error> {
        self.store
            .read(sql!("SELECT line FROM batch_results WHERE batch = ?", batch), Row::take)
            .await
            .map(HashSet::from_iter)
    }

    /// The next few, in order.
    pub async fn results_after(&self, batch: &str, line: usize) -> Result<Vec<LineResult>, Error> {
        let select = "SELECT line, failed, text FROM batch_results WHERE batch = ? AND line > ? ORDER BY line LIMIT ?";
        let result = |row: &mut Row| Ok(LineResult { line: row.take()?, is_error: row.take()?, text: row.take()? });
        self.store.read(sql!(select, batch, line, RESULTS_PER_READ), result).await
    }

    /// Removes the results that are in files now, and the batches that ended before `oldest`.
    pub async fn sweep_batches(&self, oldest: Timestamp) -> Result<(), Error> {
        let ended = "SELECT id FROM batches WHERE ended_at IS NOT NULL AND EXISTS (SELECT 1 FROM batch_results WHERE batch = id)";
        for id in &self.store.read(sql!(ended), Row::take::<String>).await? {
            let delete = "DELETE FROM batch_results WHERE batch = ? AND line IN (SELECT line FROM batch_results WHERE batch = ? LIMIT 200)";
            self.store.delete_all(|| sql!(delete, id, id)).await?;
        }
        let delete = "DELETE FROM batches WHERE id IN (
            SELECT id FROM batches WHERE ended_at < ? AND NOT EXISTS (SELECT 1 FROM batch_results WHERE batch = id) LIMIT 200)";
        self.store.delete_all(|| sql!(delete, oldest)).await
    }
}

pub(crate) async fn add(db: &mut Session, LineOutcome { batch, usage, result }: &LineOutcome) -> Result<(), Error> {
    let mut new = None;
    if let Some(LineResult { line, is_error, text }) = result {
        let insert = "INSERT INTO batch_results (batch, line, failed, text) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING";
        new = (db.run(sql!(insert, batch, *line, *is_error, text)).await? > 0).then_some(*is_error);
    }
    let counted = if new == Some(false) { *usage } else { Usage::default() };
    let update = sql!(
        "UPDATE batches SET completed = completed + ?, failed = failed + ?",
        new == Some(false),
        new == Some(true)
    )
    .and(sql!(", input_tokens = input_tokens + ?", counted.prompt_tokens))
    .and(sql!(", cached_tokens = cached_tokens + ?", counted.cached_tokens))
    .and(sql!(", output_tokens = output_tokens + ?", counted.completion_tokens))
    .and(sql!(", reasoning_tokens = reasoning_tokens + ?", counted.reasoning_tokens))
    .and(sql!(", used_nano_usd = COALESCE(used_nano_usd + ?, used_nano_usd, ?)", usage.cost, usage.cost));
    db.run(update.and(sql!(" WHERE id = ?", batch))).await.map(drop)
}

fn transition(id: &str, status: BatchStatus) -> Sql<'_> {
    let (from, column) = status.entry();
    let update = format!("UPDATE batches SET {column} = ?, status = ? WHERE id = ? AND status IN");
    sql!(update, Timestamp::now(), status.name(), id)
        .rows([from.iter().flat_map(|status| values![status.name()]).collect()])
}

fn status_named(name: &str) -> BatchStatus {
    BatchStatus::ALL.iter().copied().find(|known| known.name() == name).unwrap_or(BatchStatus::Failed)
}

fn read(row: &mut Row) -> Result<Batch, Error> {
    Ok(Batch {
        id: row.take()?,
        workload: row.take()?,
        key_id: row.take()?,
        endpoint: row.take()?,
        input_file: row.take()?,
        completion_window: row.take()?,
        metadata: Tags::decode(&row.take::<String>()?),
        tags: Tags::decode(&row.take::<String>()?),
        keep_output: row.take()?,
        created_at: row.take()?,
        expires_at: row.take()?,
        status: status_named(&row.take::<String>()?),
        in_progress_at: row.take()?,
        finalizing_at: row.take()?,
        cancelling_at: row.take()?,
        ended_at: row.take()?,
        model: row.take()?,
        errors: row.take()?,
        output_file: row.take()?,
        error_file: row.take()?,
        total: row.take()?,
        completed: row.take()?,
        failed: row.take()?,
        usage: Usage {
            prompt_tokens: row.take()?,
            cached_tokens: row.take()?,
            completion_tokens: row.take()?,
            reasoning_tokens: row.take()?,
            cost: row.take()?,
        },
    })
}
