//! What happened to a request. It is closed once: settled with its workload, logged as one line, and
//! written to the ledger, with a row for each machine that worked on it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aloft_ledger::{
    Attachments, Labels, LineOutcome, LineResult, Machine, Measures, Receipt, Recorder, RequestRow, StoredResponse,
};
use aloft_policy::{Estimate, Reservation};
use aloft_types::{ApiError, DeviceTime, ErrorKind, NanoUsd, Priority, Tags, Usage};
use axum::http::HeaderMap;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::Gateway;
use crate::accounts::{Caller, WorkloadState};
use crate::backlog::Unread;
use crate::cache::CacheState;
use crate::telemetry::{Metrics, Trace};

/// How long a finished answer waits for its row to be committed.
const COMMIT_LIMIT: Duration = Duration::from_secs(10);

/// The reply and the generation each hold a clone. Unless it was committed, the record closes when
/// the last is dropped, so a client that hangs up is billed for all the work that was done for it.
#[derive(Clone)]
pub struct Record(Arc<Shared>);

struct Shared {
    request_id: String,
    received: Instant,
    caller: Caller,
    line: Option<BatchLine>,
    trace: Option<Trace>,
    recorder: Recorder,
    metrics: Arc<Metrics>,
    stopping: watch::Receiver<bool>,
    /// `None` once closed.
    facts: Mutex<Option<Facts>>,
}

/// The line of a batch that a request is an attempt at.
pub struct BatchLine {
    pub batch: String,
    pub custom_id: String,
    /// Tells the batch that this record has yet to close.
    pub _presence: watch::Receiver<()>,
}

#[derive(Default)]
pub struct Facts {
    pub model: Option<String>,
    /// The model that could not start an answer, and why.
    pub passed_over: Option<(String, ErrorKind)>,
    pub tags: Tags,
    pub cache: Option<CacheState>,
    /// `None` if the client left before the end.
    pub outcome: Option<Result<(), ErrorKind>>,
    pub usage: Option<Usage>,
    pub queued: Option<Duration>,
    pub first_token: Option<Duration>,
    /// The first worker of the answer, which for a cache hit did no work for this request.
    pub worker: Option<Arc<str>>,
    pub legs: Vec<Leg>,
    /// For a cache hit, what the answer cost to generate.
    pub saved: NanoUsd,
    reservation: Reservation,
    pub unread: Option<Unread>,
    pub response: Option<StoredResponse>,
    /// Without one, a batch's line will be tried again, so this attempt is billed but not counted.
    pub result: Option<LineResult>,
}

/// One machine's part in a request.
pub struct Leg {
    pub machine: Machine,
    /// The request's share of its time.
    pub used: DeviceTime,
    pub output_tokens: usize,
    pub cost: NanoUsd,
    /// The part of the cost that went on reading.
    pub input_cost: NanoUsd,
}

impl Leg {
    /// Priced at the machine's rate.
    pub fn timed(machine: Machine, used: DeviceTime, output_tokens: usize) -> Self {
        let cost = machine.rate.map(|rate| rate.cost(used.total())).unwrap_or_default();
        let input_cost = cost.share(used.input.as_nanos() as u64, used.total().as_nanos() as u64);
        Self { machine, used, output_tokens, cost, input_cost }
    }
}

impl Gateway {
    pub(crate) fn open_record(
        &self,
        request_id: String,
        caller: Caller,
        line: Option<BatchLine>,
        trace: Option<Trace>,
    ) -> Record {
        Record(Arc::new(Shared {
            request_id,
            received: Instant::now(),
            caller,
            line,
            trace,
            recorder: self.recorder.clone(),
            metrics: Arc::clone(&self.metrics),
            stopping: self.stopping.subscribe(),
            facts: Mutex::new(Some(Facts::default())),
        }))
    }
}

impl Record {
    /// For a request to an upstream, so that its spans join this trace.
    pub fn trace_headers(&self) -> HeaderMap {
        self.0.trace.as_ref().map(Trace::headers).unwrap_or_default()
    }

    pub fn request_id(&self) -> &str {
        &self.0.request_id
    }

    pub fn tenant(&self) -> &WorkloadState {
        &self.0.caller.tenant
    }

    pub fn is_batch_line(&self) -> bool {
        self.0.line.is_some()
    }

    pub fn priority(&self) -> Priority {
        if self.is_batch_line() { Priority::Background } else { self.tenant().workload.priority }
    }

    pub fn note(&self, edit: impl FnOnce(&mut Facts)) {
        self.0.facts.lock().as_mut().map(edit);
    }

    /// Sets aside what the request may use. A batch draws on the budget, but not on the rate limits.
    pub fn reserve(&self, estimate: Estimate) -> Result<(), ApiError> {
        let estimate =
            if self.is_batch_line() { Estimate { input_tokens: 0, output_tokens: 0, ..estimate } } else { estimate };
        self.tenant().reserve(estimate).map(|reservation| self.note(|facts| facts.reservation = reservation))
    }

    /// Forgets a model that could not start an answer, before its fallback is asked.
    pub fn start_over(&self, cause: ErrorKind) {
        self.note(|facts| {
            let Facts { model, passed_over, tags, reservation, .. } = std::mem::take(facts);
            (facts.tags, facts.passed_over) = (tags, passed_over.or(model.map(|model| (model, cause))));
            self.tenant().settle(Timestamp::now(), reservation, 0, NanoUsd(0));
        });
    }

    pub fn note_first_token(&self) {
        self.note(|facts| _ = facts.first_token.get_or_insert_with(|| self.0.received.elapsed()));
    }

    pub fn note_failure(&self, error: &ApiError) {
        self.note(|facts| facts.outcome = Some(Err(error.kind)));
    }

    /// Completes when the gateway wants every request ended.
    pub async fn stopping(&self) {
        let _ = self.0.stopping.clone().wait_for(|&stopping| stopping).await;
    }

    /// Closes the record, and waits until its row would outlive a crash. An answer's last byte is
    /// sent only after this.
    pub async fn commit(&self) -> Result<(), ApiError> {
        let Some(receipt) = self.0.close() else { return Ok(()) };
        tokio::time::timeout(COMMIT_LIMIT, receipt).await.ok().and_then(Result::ok).ok_or_else(ledger_unavailable)
    }
}

pub fn ledger_unavailable() -> ApiError {
    ApiError::retryable(
        ErrorKind::LedgerUnavailable,
        "the gateway cannot write its ledger, and answers nothing that it cannot record",
    )
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    fn close(&self) -> Option<Receipt> {
        let mut facts = self.facts.lock().take()?;
        let (mut request, usage) = (self.row(&facts), facts.usage.unwrap_or_default());
        let tokens = if self.line.is_some() { 0 } else { usage.total_tokens() as u64 };
        self.caller.tenant.settle(
            request.ended_at,
            std::mem::take(&mut facts.reservation),
            tokens,
            usage.cost.unwrap_or_default(),
        );
        if self.line.is_some() && facts.result.is_none() {
            facts.legs.iter().find(|leg| !leg.used.total().is_zero())?;
            request.measures = Measures { requests: 0, failures: 0, cache_hits: 0, ..request.measures };
        }
        log(&request, &facts, self.trace.as_ref());
        self.trace.iter().for_each(|trace| trace.end(&request, &facts));
        let outcome = |line: &BatchLine| LineOutcome { batch: line.batch.clone(), usage, result: facts.result.take() };
        let attachments = Attachments { line: self.line.as_ref().map(outcome), response: facts.response.take() };
        let legs = by_leg(request, &facts);
        self.metrics.count_request(&legs);
        // These come as fast as clients can retry, and would crowd out the rows that are waiting.
        (facts.outcome != Some(Err(ErrorKind::LedgerUnavailable))).then(|| self.recorder.record_with(legs, attachments))
    }

    /// The whole request, on no machine.
    fn row(&self, facts: &Facts) -> RequestRow {
        let workload = &self.caller.tenant.workload;
        RequestRow {
            id: self.request_id.clone(),
            leg: 0,
            machine: String::new(),
            ended_at: Timestamp::now(),
            key_id: self.caller.key_id.clone(),
            custom_id: self.line.as_ref().map(|line| line.custom_id.clone()),
            outcome: facts
                .outcome
                .map_or("cancelled", |outcome| outcome.map_or_else(ErrorKind::code, |()| "ok"))
                .into(),
            cache: facts.cache.map(|cache| cache.name().into()),
            queued: facts.queued,
            first_token: facts.first_token,
            total: self.received.elapsed(),
            labels: Labels {
                workload: workload.name.to_string(),
                owner: workload.owner.clone().unwrap_or_default(),
                model: facts.model.clone().unwrap_or_default(),
                ..Labels::default()
            },
            tags: facts.tags.encode(),
            measures: measures(facts),
        }
    }
}

fn measures(facts: &Facts) -> Measures {
    let usage = facts.usage.unwrap_or_default();
    let (whole, reused) = (facts.outcome == Some(Ok(())), facts.cache == Some(CacheState::Hit));
    Measures {
        requests: 1,
        failures: u64::from(!whole),
        cache_hits: u64::from(whole && reused),
        input_tokens: usage.prompt_tokens as u64,
        output_tokens: usage.completion_tokens as u64,
        prefix_tokens: if reused { 0 } else { usage.cached_tokens as u64 },
        saved_nano_usd: facts.saved.0,
        ..Measures::default()
    }
}

/// Each machine's row has the time and the answer's tokens that were its own. The first has all the rest.
fn by_leg(request: RequestRow, facts: &Facts) -> Vec<RequestRow> {
    let worked = || facts.legs.iter().filter(|leg| !leg.used.total().is_zero());
    let legs: Vec<&Leg> =
        if worked().next().is_some() { worked().collect() } else { facts.legs.iter().take(1).collect() };
    let row = |(number, leg): (u32, &Leg)| {
        let (used_ns, output_tokens) = (leg.used.total().as_nanos() as u64, leg.output_tokens as u64);
        let measures = Measures {
            output_tokens,
            computed_input_tokens: leg.used.prefill_tokens as u64,
            useful_tokens: if facts.outcome == Some(Ok(())) { output_tokens } else { 0 },
            used_ns,
            used_nano_usd: leg.cost.0,
            input_nano_usd: leg.input_cost.0,
            ..if number == 0 { request.measures } else { Measures::default() }
        };
        let labels =
            Labels { pool: leg.machine.pool.clone(), tier: leg.machine.tier.clone(), ..request.labels.clone() };
        RequestRow { leg: number, machine: leg.machine.id.clone(), labels, measures, ..request.clone() }
    };
    if legs.is_empty() { vec![request] } else { (0..).zip(legs).map(row).collect() }
}

/// None of this is text from a client.
fn log(row: &RequestRow, Facts { model, passed_over, usage, worker, legs, .. }: &Facts, trace: Option<&Trace>) {
    let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
    let cost = usage.and_then(|usage| usage.cost);
    tracing::info!(
        request_id = row.id,
        trace_id = trace.map(Trace::id),
        workload = row.labels.workload,
        model = model.as_deref(),
        passed_over = passed_over.as_ref().map(|(model, _)| model.as_str()),
        passed_over_for = passed_over.as_ref().map(|(_, cause)| cause.code()),
        worker = worker.as_deref().or(legs.first().map(|leg| &*leg.machine.id)),
        workers = (legs.len() > 1).then_some(legs.len()),
        outcome = &*row.outcome,
        cache = row.cache.as_deref(),
        prompt_tokens = usage.map(|usage| usage.prompt_tokens),
        cached_tokens = usage.map(|usage| usage.cached_tokens),
        completion_tokens = usage.map(|usage| usage.completion_tokens),
        queue_ms = row.queued.map(milliseconds),
        first_token_ms = row.first_token.map(milliseconds),
        total_ms = milliseconds(row.total),
        used_ms = (!legs.is_empty()).then(|| milliseconds(legs.iter().map(|leg| leg.used.total()).sum())),
        cost_usd = cost.map(NanoUsd::usd),
        usd_per_million_tokens = cost.zip(*usage).and_then(|(cost, usage)| cost.usd_per_million(usage.total_tokens())),
        "request",
    );
}
