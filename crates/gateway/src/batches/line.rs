//! Getting one line of a batch answered, or refused for good.

use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::LineResult;
use aloft_types::{ApiError, ErrorKind};
use aloft_wire::batch::Line;
use tokio::sync::watch;
use tokio::time::sleep;

use super::lanes::Place;
use super::{MAX_PARSED_BYTES, Unfinished};
use crate::Gateway;
use crate::accounts::Caller;
use crate::cache::CacheControl;
use crate::record::{BatchLine, Record};

/// The first pause before a line is tried again, and the longest.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
/// For failures that may be the line's own doing. With the pauses, that is a minute and a half.
const MAX_DOUBTFUL_ATTEMPTS: usize = 8;

pub struct Task {
    pub gateway: Arc<Gateway>,
    pub unfinished: Arc<Unfinished>,
    pub presence: watch::Receiver<()>,
    pub number: usize,
    pub line: Line,
    /// As its batch began. If it has gone since, an edit of the registry may bring it back.
    pub model_exists: bool,
    pub _place: Place,
}

impl Task {
    pub async fn run(self) {
        let (mut pause, mut doubtful) = (PAUSES[0], 0);
        while let Err(setback) = self.attempt(doubtful + 1 < MAX_DOUBTFUL_ATTEMPTS).await {
            doubtful += usize::from(is_doubtful(&setback));
            self.unfinished.progress.lock().set_back(setback);
            sleep(pause.mul_f64(0.75 + fastrand::f64() / 2.0)).await;
            pause = (pause * 2).min(PAUSES[1]);
        }
    }

    /// An error is a reason to try again.
    async fn attempt(&self, gives_benefit_of_doubt: bool) -> Result<(), ApiError> {
        let _memory =
            self.gateway.batches.memory.acquire_many(self.line.parsed_bytes().min(MAX_PARSED_BYTES) as u32).await;
        let record = self.open_record()?;
        let (id, outcome) = (record.request_id(), self.answer(&record).await);
        let (text, is_error) = match outcome.inspect_err(|error| record.note_failure(error)) {
            Ok(body) => (self.line.answered(id, 200, &body), false),
            Err(error) if will_pass(&error) || (gives_benefit_of_doubt && is_doubtful(&error)) => return Err(error),
            Err(error) if error.kind == ErrorKind::ModelNotFound && self.model_exists => return Err(error),
            Err(error) => (self.line.refused(id, &error), true),
        };
        let mut usage = None;
        record.note(|facts| {
            (facts.result, usage) = (Some(LineResult { line: self.number, is_error, text }), facts.usage)
        });
        // The runner finds out from the ledger whether this was written.
        let _ = record.commit().await;
        self.unfinished.progress.lock().finish(&self.line, usage.filter(|_| !is_error));
        Ok(())
    }

    fn open_record(&self) -> Result<Record, ApiError> {
        let batch = &self.unfinished.batch;
        self.gateway.check_ledger()?;
        let tenant = self.gateway.accounts.tenant(&batch.workload);
        let tenant = tenant.map_err(|error| ApiError { kind: ErrorKind::Forbidden, ..error })?;
        let line = BatchLine {
            batch: batch.id.clone(),
            custom_id: self.line.custom_id.clone(),
            _presence: self.presence.clone(),
        };
        let record = self.gateway.open_record(
            crate::new_id(),
            Caller { tenant, key_id: batch.key_id.clone() },
            Some(line),
            None,
        );
        record.note(|facts| facts.tags = batch.tags.clone());
        Ok(record)
    }

    async fn answer(&self, record: &Record) -> Result<String, ApiError> {
        let (envelope, batch) = (self.line.envelope()?, &self.unfinished.batch);
        let mut tags = envelope.tags.clone();
        let merged = batch.tags.iter().try_for_each(|(key, value)| tags.insert(key, value));
        merged.map_err(|complaint| ApiError::invalid("metadata", format!("the batch's `metadata` {complaint}")))?;
        record.note(|facts| facts.tags = tags);
        record.tenant().check_budget()?;
        self.unfinished.progress.lock().lift_bar();
        self.gateway.reply(envelope, CacheControl::Peek, record).await?.whole().await
    }
}

/// It says nothing about the line, so it is waited out for as long as the batch has.
fn will_pass(error: &ApiError) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind,
        QueueFull
            | QueueTimeout
            | Overloaded
            | RateLimited
            | OverBudget
            | Unavailable
            | NoWorker
            | LedgerUnavailable
            | UpstreamBusy
    )
}

fn is_doubtful(error: &ApiError) -> bool {
    matches!(error.kind, ErrorKind::UpstreamFailed | ErrorKind::UpstreamTimeout)
        || (error.kind == ErrorKind::WorkersLost && error.retry_after.is_some())
}
