//! One request's meter. It is closed once: settled with its workload, logged as one line, and written to the ledger,
//! with a row for each machine that worked on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use aloft_ledger::{Attachments, Labels, LineOutcome, Measures, Receipt, Recorder, RequestRow};
use aloft_policy::Estimate;
use aloft_types::{ApiError, ErrorKind, NanoUsd, Priority, Tags};
use axum::http::HeaderMap;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::rows;
use super::stats::{MachineUsage, RequestStats};
use crate::accounts::{Caller, Reservations, WorkloadState};
use crate::resources::Resources;
use crate::tasks::{Membership, TaskGroup};
use crate::telemetry::{Metrics, Trace, TraceOutcome};

/// How long a finished answer waits for its row to be committed.
const COMMIT_LIMIT: Duration = Duration::from_secs(10);
/// Extra rows are numbered from here, above any number of machines that one request can be on.
const FIRST_EXTRA_LEG: u32 = 1_000;

/// What every meter writes to.
pub struct Metering {
    pub recorder: Recorder,
    pub metrics: Arc<Metrics>,
    /// Each request is a member until it is recorded.
    pub requests: TaskGroup,
}

/// The reply and the generation each hold a clone. Unless it was committed, the meter closes when
/// the last is dropped, so a client that hangs up is billed for all the work that was done for it.
#[derive(Clone)]
pub struct RequestMeter(Arc<Shared>);

struct Shared {
    metering: Arc<Metering>,
    request_id: String,
    received: Instant,
    caller: Caller,
    line: Option<BatchLine>,
    trace: Option<Trace>,
    membership: Membership,
    next_extra_leg: AtomicU32,
    /// `None` once closed.
    stats: Mutex<Option<RequestStats>>,
}

/// The line of a batch that a request is an attempt at.
pub struct BatchLine {
    pub batch: String,
    pub custom_id: String,
    /// Tells the batch that this meter has yet to close.
    pub _presence: watch::Receiver<()>,
}

/// Bills work that is no part of a request's answer: that of a model which it fell back from, or of a worker which it
/// did not wait for. It may outlive the meter. It adds a row to the ledger, and counts no second request.
pub struct ExtraUsage {
    metering: Arc<Metering>,
    caller: Caller,
    row: RequestRow,
    _membership: Membership,
}

impl Metering {
    pub fn open(
        self: &Arc<Self>,
        request_id: String,
        caller: Caller,
        line: Option<BatchLine>,
        trace: Option<Trace>,
    ) -> RequestMeter {
        RequestMeter(Arc::new(Shared {
            metering: Arc::clone(self),
            request_id,
            received: Instant::now(),
            caller,
            line,
            trace,
            membership: self.requests.join(),
            next_extra_leg: AtomicU32::new(FIRST_EXTRA_LEG),
            stats: Mutex::new(Some(RequestStats::default())),
        }))
    }

    /// No work is taken on that could not be recorded.
    pub fn check_ledger(&self) -> Result<(), ApiError> {
        if self.recorder.failure().borrow().is_some() { Err(ledger_unavailable()) } else { Ok(()) }
    }
}

impl RequestMeter {
    /// For a request to an upstream, so that its spans join this trace.
    pub fn trace_headers(&self) -> HeaderMap {
        self.0.trace.as_ref().map(Trace::headers).unwrap_or_default()
    }

    pub fn request_id(&self) -> &str {
        &self.0.request_id
    }

    pub fn workload(&self) -> &WorkloadState {
        &self.0.caller.workload
    }

    pub fn is_batch_line(&self) -> bool {
        self.0.line.is_some()
    }

    pub fn priority(&self) -> Priority {
        if self.is_batch_line() { Priority::Background } else { self.workload().settings.priority }
    }

    pub fn resources(&self) -> Resources<'_> {
        if self.is_batch_line() { self.workload().share.for_batch_line() } else { self.workload().resources() }
    }

    /// Does nothing once the meter is closed.
    pub fn update<T>(&self, edit: impl FnOnce(&mut RequestStats) -> T) -> Option<T> {
        self.0.stats.lock().as_mut().map(edit)
    }

    /// Counts the request against its key's and its workload's limits. A batch draws on the budgets, but not on the rate limits.
    pub async fn check_limits(&self, tags: Option<&Tags>) -> Result<(), ApiError> {
        self.0.metering.check_ledger()?;
        self.workload().share.ledger.admit(tags, &self.0.metering.recorder).await?;
        if self.is_batch_line() { self.check_budget() } else { self.0.caller.enter() }
    }

    pub fn check_budget(&self) -> Result<(), ApiError> {
        self.0.caller.check_budget()
    }

    /// Sets aside the tokens and the money that the request may use.
    pub fn reserve(&self, estimate: Estimate) -> Result<(), ApiError> {
        let estimate =
            if self.is_batch_line() { Estimate { input_tokens: 0, output_tokens: 0, ..estimate } } else { estimate };
        let reservation = self.0.caller.reserve(estimate)?;
        self.update(|stats| stats.reservation = reservation);
        Ok(())
    }

    /// Settles with a model that could not start an answer, before its fallback is asked.
    pub fn fall_back(&self, cause: ErrorKind) {
        let Some(mut failed) = self.update(std::mem::take) else { return };
        self.0.caller.settle(Timestamp::now(), std::mem::take(&mut failed.reservation), 0, NanoUsd(0));
        for usage in &failed.machines {
            self.0.extra_usage(&failed, cause.code()).record(usage);
        }
        self.update(|stats| {
            (stats.tags, stats.drafting) = (failed.tags, failed.drafting);
            (stats.user, stats.split) = (failed.user, failed.split);
            (stats.is_retry, stats.attempts) = (failed.is_retry, failed.attempts);
            stats.client_request_id = failed.client_request_id;
            stats.fallback_from = failed.fallback_from.or(failed.model.map(|model| (model, cause)));
        });
    }

    /// For work that the request has stopped waiting for.
    pub fn late_usage(&self) -> Option<ExtraUsage> {
        self.update(|stats| self.0.extra_usage(stats, "cancelled"))
    }

    pub fn note_first_token(&self) {
        self.update(|stats| _ = stats.ttft.get_or_insert_with(|| self.0.received.elapsed()));
    }

    pub fn note_failure(&self, error: &ApiError) {
        self.update(|stats| stats.outcome = Some(Err(error.kind)));
    }

    /// Completes when the gateway wants every request ended.
    pub async fn stopping(&self) {
        self.0.membership.stopping().await;
    }

    /// Closes the meter, and waits until its row would outlive a crash. An answer's last byte is
    /// sent only after this.
    pub async fn commit(&self) -> Result<(), ApiError> {
        let Some(receipt) = self.0.close() else { return Ok(()) };
        tokio::time::timeout(COMMIT_LIMIT, receipt).await.ok().and_then(Result::ok).ok_or_else(ledger_unavailable)
    }
}

impl ExtraUsage {
    pub fn record(self, usage: &MachineUsage) {
        if usage.has_worked() {
            let row =
                RequestRow { ended_at: Timestamp::now(), ..rows::on_machine(&self.row, self.row.leg, usage, false) };
            self.caller.settle(row.ended_at, Reservations::default(), 0, usage.cost);
            let rows = vec![row];
            self.metering.metrics.count_request(&rows);
            self.metering.recorder.record(rows);
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    fn close(&self) -> Option<Receipt> {
        let mut stats = self.stats.lock().take()?;
        let (mut request, usage) = (self.row(&stats), stats.usage.unwrap_or_default());
        let tokens = if self.line.is_some() { 0 } else { usage.total_tokens() as u64 };
        let reservation = std::mem::take(&mut stats.reservation);
        self.caller.settle(request.ended_at, reservation, tokens, usage.cost.unwrap_or_default());
        if self.line.is_some() && stats.result.is_none() {
            if !stats.machines.iter().any(MachineUsage::has_worked) {
                return None;
            }
            request.measures = Measures { requests: 0, failures: 0, cache_hits: 0, ..request.measures };
        }

        let error = stats.outcome.and_then(Result::err);
        rows::log(&request, &stats, self.trace.as_ref());
        if let Some(trace) = &self.trace {
            trace.end(&request, TraceOutcome { worker: stats.worker.as_deref(), cost: usage.cost, error });
        }
        let outcome = |line: &BatchLine| LineOutcome { batch: line.batch.clone(), usage, result: stats.result.take() };
        let attachments = Attachments { line: self.line.as_ref().map(outcome), response: stats.response.take() };
        stats.machines.iter().for_each(|usage| self.metering.metrics.count_drafts(&request.labels.model, usage.used));
        let rows = rows::by_machine(request, &stats);
        self.metering.metrics.count_request(&rows);
        // These come as fast as clients can retry, and would crowd out the rows that are waiting.
        (error != Some(ErrorKind::LedgerUnavailable)).then(|| self.metering.recorder.record_with(rows, attachments))
    }

    fn extra_usage(&self, stats: &RequestStats, outcome: &'static str) -> ExtraUsage {
        let leg = self.next_extra_leg.fetch_add(1, Relaxed);
        ExtraUsage {
            metering: Arc::clone(&self.metering),
            caller: self.caller.clone(),
            row: RequestRow { leg, outcome: outcome.into(), ..self.row(stats) },
            _membership: self.metering.requests.join(),
        }
    }

    /// The whole request, on no machine.
    fn row(&self, stats: &RequestStats) -> RequestRow {
        let workload = &self.caller.workload.settings;
        let outcome = match stats.outcome {
            None => "cancelled",
            Some(Ok(())) => "ok",
            Some(Err(kind)) => kind.code(),
        };
        RequestRow {
            id: self.request_id.clone(),
            leg: 0,
            machine: String::new(),
            ended_at: Timestamp::now(),
            key_id: self.caller.key_id(),
            user: stats.user.clone(),
            client_request_id: stats.client_request_id.clone(),
            custom_id: self.line.as_ref().map(|line| line.custom_id.clone()),
            outcome: outcome.into(),
            cache: stats.cache.map(|cache| cache.name().into()),
            queued: stats.queued,
            first_token: stats.ttft,
            total: self.received.elapsed(),
            split: stats.split.clone(),
            passed_over: stats.fallback_from.as_ref().map(|(model, cause)| (model.clone(), cause.code().into())),
            attempts: Some(stats.attempts),
            labels: Labels {
                workload: workload.name.to_string(),
                owner: workload.owner.clone().unwrap_or_default(),
                model: stats.model.clone().unwrap_or_default(),
                ..Labels::default()
            },
            tags: stats.tags.encode(),
            measures: rows::measures(stats),
        }
    }
}

fn ledger_unavailable() -> ApiError {
    let message = "the gateway cannot write its ledger, and answers nothing that it cannot record";
    ApiError::retryable(ErrorKind::LedgerUnavailable, message)
}
