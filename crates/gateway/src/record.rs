//! What happened to a request. It is closed once: settled with its workload, logged as one line, and
//! written to the ledger as one row.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aloft_ledger::{Labels, Measures, Receipt, Recorder, RequestRow};
use aloft_policy::Reservation;
use aloft_types::{ApiError, DeviceTime, ErrorKind, Named, NanoUsd, Tags, Usage};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::ServedModel;
use crate::accounts::{Caller, Tenant};
use crate::backlog::Unread;
use crate::cache::CacheState;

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
    recorder: Recorder,
    stopping: watch::Receiver<bool>,
    /// `None` once closed.
    facts: Mutex<Option<Facts>>,
}

#[derive(Default)]
pub struct Facts {
    pub model: Option<Arc<ServedModel>>,
    pub tags: Tags,
    pub cache: Option<CacheState>,
    /// `None` if the client left before the end.
    pub outcome: Option<Result<(), ErrorKind>>,
    pub usage: Option<Usage>,
    pub queued: Option<Duration>,
    pub first_token: Option<Duration>,
    /// The request's share of the engine's steps.
    pub used: Option<DeviceTime>,
    /// For a cache hit, what the answer cost to generate.
    pub saved: NanoUsd,
    pub reservation: Reservation,
    pub unread: Option<Unread>,
}

impl Record {
    pub fn new(request_id: String, caller: Caller, recorder: Recorder, stopping: watch::Receiver<bool>) -> Self {
        let facts = Mutex::new(Some(Facts::default()));
        Self(Arc::new(Shared { request_id, received: Instant::now(), caller, recorder, stopping, facts }))
    }

    pub fn request_id(&self) -> &str {
        &self.0.request_id
    }

    pub fn tenant(&self) -> &Tenant {
        &self.0.caller.tenant
    }

    pub fn note(&self, edit: impl FnOnce(&mut Facts)) {
        self.0.facts.lock().as_mut().map(edit);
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
    ApiError::passing(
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
        let facts = self.facts.lock().take()?;
        let row = self.row(&facts);
        log(&row, &facts);
        let Measures { input_tokens, output_tokens, used_nano_usd, .. } = row.measures;
        self.caller.tenant.settle(
            row.ended_at,
            facts.reservation,
            input_tokens + output_tokens,
            NanoUsd(used_nano_usd),
        );
        // These come as fast as clients can retry, and would crowd out the rows that are waiting.
        (facts.outcome != Some(Err(ErrorKind::LedgerUnavailable))).then(|| self.recorder.record(row))
    }

    fn row(&self, facts: &Facts) -> RequestRow {
        let (workload, model) = (&self.caller.tenant.workload, facts.model.as_ref());
        RequestRow {
            id: self.request_id.clone(),
            ended_at: Timestamp::now(),
            key_id: self.caller.key_id.clone(),
            outcome: facts.outcome.map_or("cancelled", |outcome| outcome.map_or_else(ErrorKind::code, |()| "ok")),
            cache: facts.cache.map(CacheState::name),
            queued: facts.queued,
            first_token: facts.first_token,
            total: self.received.elapsed(),
            labels: Labels {
                workload: workload.name.to_string(),
                owner: workload.owner.clone().unwrap_or_default(),
                model: model.map_or("", |model| model.name()).to_owned(),
                pool: model.map_or("", |model| &model.worker.pool.name).to_owned(),
                tier: model.map_or("", |model| model.worker.pool.tier.name()).to_owned(),
            },
            tags: facts.tags.encode(),
            measures: measures(facts),
        }
    }
}

fn measures(facts: &Facts) -> Measures {
    let (usage, used) = (facts.usage.unwrap_or_default(), facts.used.unwrap_or_default());
    let (whole, reused) = (facts.outcome == Some(Ok(())), facts.cache == Some(CacheState::Hit));
    let if_generated = |tokens: usize| if reused { 0 } else { tokens as u64 };
    let (cost, used_ns) = (usage.cost.unwrap_or_default(), used.total().as_nanos() as u64);
    Measures {
        requests: 1,
        failures: u64::from(!whole),
        cache_hits: u64::from(whole && reused),
        input_tokens: usage.prompt_tokens as u64,
        output_tokens: usage.completion_tokens as u64,
        prefix_tokens: if_generated(usage.cached_tokens),
        computed_input_tokens: used.tokens_read as u64,
        useful_tokens: if whole { if_generated(usage.completion_tokens) } else { 0 },
        used_ns,
        used_nano_usd: cost.0,
        input_nano_usd: cost.share(used.input.as_nanos() as u64, used_ns).0,
        saved_nano_usd: facts.saved.0,
    }
}

/// None of this is text from a client.
fn log(row: &RequestRow, Facts { model, usage, used, .. }: &Facts) {
    let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
    let cost = usage.and_then(|usage| usage.cost);
    tracing::info!(
        request_id = row.id,
        workload = row.labels.workload,
        model = model.as_ref().map(|model| model.name()),
        worker = model.as_ref().map(|model| &model.worker.id),
        outcome = row.outcome,
        cache = row.cache,
        prompt_tokens = usage.map(|usage| usage.prompt_tokens),
        cached_tokens = usage.map(|usage| usage.cached_tokens),
        completion_tokens = usage.map(|usage| usage.completion_tokens),
        queue_ms = row.queued.map(milliseconds),
        first_token_ms = row.first_token.map(milliseconds),
        total_ms = milliseconds(row.total),
        used_ms = used.map(|used| milliseconds(used.total())),
        cost_usd = cost.map(NanoUsd::usd),
        usd_per_million_tokens = cost.zip(*usage).and_then(|(cost, usage)| cost.usd_per_million(usage.total_tokens())),
        "request",
    );
}
