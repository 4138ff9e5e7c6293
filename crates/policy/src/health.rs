//! Whether to send requests to a replica, or to one of an upstream's servers.
//!
//! A server that fails is ejected for a pause, which doubles each time. After the pause it is probed with one request
//! at a time, until one succeeds.

use std::time::Duration;

use jiff::Timestamp;

use crate::backoff::Backoff;

const EJECTION_PAUSES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(60)];
/// A replica is ejected once this many different requests in a row have failed on it. One request is not enough,
/// since it may be the cause, and would then eject every replica that it tried.
const FAILED_REQUESTS_TO_EJECT: usize = 3;

/// Whose fault a failed attempt was.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FaultSource {
    Server,
    /// The server's or the request's. It proves to be the server's if another server then does better.
    Unclear,
    /// It says nothing about the server.
    Other,
}

#[derive(Debug, Clone, Default)]
pub struct Health {
    ejection: Backoff,
    /// Whether unclear faults alone can eject it. They cannot eject an upstream, since many answer a bad request with
    /// a 404 or a 500.
    counts_unclear_faults: bool,
    /// The different requests that have failed since the last success.
    failed_requests: usize,
    /// Cancels that it is late in answering.
    stalls: usize,
    last_failure: Option<String>,
}

impl Health {
    pub fn of_replica() -> Self {
        Self { counts_unclear_faults: true, ..Self::default() }
    }

    pub fn of_upstream_server() -> Self {
        Self::default()
    }

    /// `is_retry` says that the same request has failed here before.
    pub fn fail(&mut self, now: Timestamp, source: FaultSource, reason: &str, is_retry: bool) {
        self.last_failure = Some(reason.into());
        match source {
            FaultSource::Server => self.eject(now, reason),
            FaultSource::Unclear if self.counts_unclear_faults => {
                self.failed_requests += usize::from(!is_retry);
                if self.failed_requests >= FAILED_REQUESTS_TO_EJECT || self.ejections() > 0 {
                    self.eject(now, reason);
                }
            }
            FaultSource::Unclear | FaultSource::Other => {}
        }
    }

    pub fn eject(&mut self, now: Timestamp, reason: &str) {
        self.ejection.fail(now, EJECTION_PAUSES, reason);
    }

    pub fn succeed(&mut self) {
        self.ejection = Backoff::default();
        self.failed_requests = 0;
        self.last_failure = None;
    }

    /// It is late in answering a cancel, so it is ejected until [`Self::end_stall`].
    pub fn begin_stall(&mut self) {
        self.stalls += 1;
    }

    pub fn end_stall(&mut self) {
        self.stalls = self.stalls.saturating_sub(1);
    }

    /// Why it is ejected just now.
    pub fn problem(&self, now: Timestamp) -> Option<&str> {
        if self.stalls > 0 { Some("is stuck in a step") } else { self.ejection.reason(now) }
    }

    /// Whether it should be given another request, when it has `in_flight` already.
    pub fn is_available(&self, now: Timestamp, in_flight: usize) -> bool {
        self.problem(now).is_none() && (self.ejections() == 0 || in_flight == 0)
    }

    /// How often it has been ejected since its last success.
    pub fn ejections(&self) -> u32 {
        self.ejection.failures
    }

    /// The latest since its last success.
    pub fn last_failure(&self) -> Option<&str> {
        self.last_failure.as_deref()
    }
}
