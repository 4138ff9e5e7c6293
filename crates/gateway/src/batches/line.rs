//! Getting one line of a batch answered, or refused for good.

use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::LineResult;
use aloft_types::{ApiError, ErrorKind};
use aloft_wire::batch::Line;
use tokio::sync::watch;
use tokio::time::sleep;

use super::lanes::Place;
use super::state::{Batches, Unfinished};
use crate::cache::CacheControl;
use crate::ids::new_id;
use crate::metering::{BatchLine, RequestMeter};
use crate::pipeline::Incoming;
use crate::resources::Held;

/// The first pause before a line is tried again, and the longest.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
/// For failures that may be the line's own doing. With the pauses, that is a minute and a half.
const MAX_DOUBTFUL_ATTEMPTS: usize = 8;

pub struct Task {
    pub batches: Arc<Batches>,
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
        let (mut pause, mut doubtful, mut result_bytes) = (PAUSES[0], 0, 0);
        while let Err(setback) = self.attempt(doubtful + 1 < MAX_DOUBTFUL_ATTEMPTS, &mut result_bytes).await {
            doubtful += usize::from(is_doubtful(&setback));
            self.unfinished.progress.lock().set_back(setback);
            sleep(pause.mul_f64(0.75 + fastrand::f64() / 2.0)).await;
            pause = (pause * 2).min(PAUSES[1]);
        }
    }

    /// An error is a reason to try again. A result that found no room leaves its size in `result_bytes`, so that the
    /// line is not paid for again until it would fit.
    async fn attempt(&self, gives_benefit_of_doubt: bool, result_bytes: &mut u64) -> Result<(), ApiError> {
        let (storage, workload) = (&self.batches.pipeline.storage, &self.unfinished.batch.workload);
        storage.check_result_room(workload, *result_bytes).await?;
        let meter = self.open_meter()?;
        let (id, outcome) = (meter.request_id(), self.answer(&meter).await);
        let (text, is_error) = match outcome.inspect_err(|error| meter.note_failure(error)) {
            Ok(body) => (self.line.answered(id, 200, &body), false),
            Err(error) if is_transient(&error) || (gives_benefit_of_doubt && is_doubtful(&error)) => return Err(error),
            Err(error) if error.kind == ErrorKind::ModelNotFound && self.model_exists => return Err(error),
            Err(error) => (self.line.refused(id, &error), true),
        };
        *result_bytes = text.len() as u64;
        storage.take_result_room(workload, *result_bytes).inspect_err(|error| meter.note_failure(error))?;
        meter.update(|stats| stats.result = Some(LineResult { line: self.number, is_error, text }));
        let usage = meter.update(|stats| stats.usage).flatten();
        // The runner finds out from the ledger whether this was written.
        let _ = meter.commit().await;
        self.unfinished.progress.lock().finish(&self.line, usage.filter(|_| !is_error));
        Ok(())
    }

    fn open_meter(&self) -> Result<RequestMeter, ApiError> {
        let batch = &self.unfinished.batch;
        self.batches.metering.check_ledger()?;
        let caller = self.batches.accounts.caller(&batch.workload, batch.key_id.as_deref());
        let caller = caller.map_err(|error| ApiError { kind: ErrorKind::Forbidden, ..error })?;
        let line = BatchLine {
            batch: batch.id.clone(),
            custom_id: self.line.custom_id.clone(),
            _presence: self.presence.clone(),
        };
        let meter = self.batches.metering.open(new_id(), caller, Some(line), None);
        meter.update(|stats| stats.tags = batch.tags.clone());
        Ok(meter)
    }

    async fn answer(&self, meter: &RequestMeter) -> Result<Held<String>, ApiError> {
        let (resources, (body, read)) = (meter.resources(), self.line.body());
        let body = Held { memory: resources.hold_input(body.len())?, value: body.to_vec() };
        let (envelope, batch) = (resources.parse(body, read).await?, &self.unfinished.batch);
        let mut tags = envelope.tags.clone();
        let merged = batch.tags.iter().try_for_each(|(key, value)| tags.insert(key, value));
        merged.map_err(|complaint| ApiError::invalid("metadata", format!("the batch's `metadata` {complaint}")))?;
        meter.check_budget()?;
        self.unfinished.progress.lock().lift_bar();
        let incoming = Incoming { envelope, tags, cache_control: CacheControl::Peek, may_speculate: true };
        self.batches.pipeline.serve(Ok(incoming), meter).await?.whole().await
    }
}

/// It says nothing about the line, so it is waited out for as long as the batch has.
fn is_transient(error: &ApiError) -> bool {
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
