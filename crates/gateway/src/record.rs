//! What happened to a request, logged once as one line.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aloft_types::{ApiError, ErrorKind, NanoUsd, Usage};
use parking_lot::Mutex;

use crate::cache::CacheState;

/// The reply and the generation each hold a clone, and the line is written when the last is dropped.
/// So a client that hangs up is logged with all the work that was done for it.
#[derive(Clone)]
pub struct Record(Arc<Shared>);

struct Shared {
    request_id: String,
    received: Instant,
    facts: Mutex<Facts>,
}

/// None of this is text from a client.
#[derive(Default)]
pub struct Facts {
    pub model: Option<String>,
    pub worker: Option<String>,
    pub cache: Option<CacheState>,
    /// `None` if the client left before the end.
    pub outcome: Option<Result<(), ErrorKind>>,
    pub usage: Option<Usage>,
    pub queued: Option<Duration>,
    pub first_token: Option<Duration>,
    /// The request's share of the engine's steps.
    pub used: Option<Duration>,
}

impl Record {
    pub fn new(request_id: String) -> Self {
        Self(Arc::new(Shared { request_id, received: Instant::now(), facts: Mutex::default() }))
    }

    pub fn request_id(&self) -> &str {
        &self.0.request_id
    }

    pub fn note(&self, edit: impl FnOnce(&mut Facts)) {
        edit(&mut self.0.facts.lock());
    }

    pub fn note_first_token(&self) {
        self.note(|facts| _ = facts.first_token.get_or_insert_with(|| self.0.received.elapsed()));
    }

    pub fn note_failure(&self, error: &ApiError) {
        self.note(|facts| facts.outcome = Some(Err(error.kind)));
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let Facts { model, worker, cache, outcome, usage, queued, first_token, used } = self.facts.get_mut();
        let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
        let cost = usage.and_then(|usage| usage.cost);
        tracing::info!(
            request_id = self.request_id,
            model = model.as_deref(),
            worker = worker.as_deref(),
            outcome = outcome.map_or("cancelled", |outcome| outcome.map_or_else(ErrorKind::code, |()| "ok")),
            cache = cache.map(CacheState::name),
            prompt_tokens = usage.map(|usage| usage.prompt_tokens),
            cached_tokens = usage.map(|usage| usage.cached_tokens),
            completion_tokens = usage.map(|usage| usage.completion_tokens),
            queue_ms = queued.map(milliseconds),
            first_token_ms = first_token.map(milliseconds),
            total_ms = milliseconds(self.received.elapsed()),
            used_ms = used.map(milliseconds),
            cost_usd = cost.map(NanoUsd::usd),
            usd_per_million_tokens =
                cost.zip(*usage).and_then(|(cost, usage)| cost.usd_per_million(usage.total_tokens())),
            "request",
        );
    }
}
