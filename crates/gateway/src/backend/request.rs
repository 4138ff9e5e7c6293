//! A request on one backend, as the pipeline drives it. Retries, health and billing are written once, above this.

use aloft_policy::{Arrival, Estimate, FaultSource, Health};
use aloft_types::{ApiError, ErrorKind, Usage};

use crate::cache::EventWriter;
use crate::metering::{MachineUsage, RequestMeter};

/// What an answer with no `max_tokens` is taken to need. Its whole context would tie up far more of
/// a budget than it is likely to use.
pub const UNCAPPED_ESTIMATE_TOKENS: usize = 512;

/// A request that a backend has admitted.
pub trait BackendRequest: Send {
    /// A replica, or one of an upstream's servers.
    type Server: Copy + PartialEq + Send + Sync;
    /// What it takes to begin an attempt on one.
    type Target: Send;

    /// What to reserve from its workload. `None` if it needs no attempt, since the cache had all of it.
    fn estimate(&self) -> Option<Estimate>;

    /// How many failures in a row, with no output between them, may be followed by another attempt.
    fn retries(&self) -> usize;

    /// An error if no attempt is worth making, as when every server is ejected and there is a fallback.
    fn check_available(&self) -> Result<(), ApiError>;

    /// Chooses where to try next. Those that it has `failed_on` come last.
    fn choose(
        &mut self,
        failed_on: &[Self::Server],
    ) -> impl Future<Output = Result<(Self::Server, Self::Target), ApiError>> + Send;

    /// Writes events to the log until the answer is whole, or the attempt ends short of that.
    fn attempt(&mut self, target: Self::Target) -> impl Future<Output = Result<(), Fault>> + Send;

    /// A count that grows whenever there is more output.
    fn progress(&self) -> usize;

    /// Whether another attempt could carry on from the output so far.
    fn can_resume(&self) -> bool;

    fn update_health(&self, server: Self::Server, update: impl FnOnce(&mut Health));

    /// The error for the client, from the last of some `failures` in a row.
    fn give_up(&self, error: ApiError, failures: usize) -> ApiError;

    /// Prices what was done, whether or not the answer is whole.
    fn settle(self, is_whole: bool) -> Settlement;
}

/// Why an attempt ended short of a whole answer.
pub struct Fault {
    /// Where a server is at fault, the message completes a sentence that starts with that server.
    pub error: ApiError,
    pub source: FaultSource,
    pub retry: Retry,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Retry {
    /// Nothing failed: the request was asked to move, or came to a replica that had changed.
    Migrate,
    Anywhere,
    /// The same server would only do the same again, and might charge for it.
    Elsewhere,
    Never,
}

#[derive(Default)]
pub struct Settlement {
    /// `None` if nothing was done.
    pub usage: Option<Usage>,
    pub machines: Vec<MachineUsage>,
    /// Whether the answer may be cached whole.
    pub is_repeatable: bool,
}

/// Where a request's events and its usage go.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub writer: &'a EventWriter,
    pub meter: &'a RequestMeter,
}

impl Fault {
    /// One that is not the server's doing, and that no other attempt would escape.
    pub fn fatal(error: ApiError) -> Self {
        Self { error, source: FaultSource::Other, retry: Retry::Never }
    }
}

impl Context<'_> {
    pub fn arrival(self, sequences: usize) -> Arrival {
        let (priority, is_batch_line) = (self.meter.priority(), self.meter.is_batch_line());
        Arrival { priority, is_batch_line, ..self.meter.workload().arrival(sequences) }
    }

    /// Completes if every client leaves, the answer has no more room, or the gateway stops.
    pub async fn interruption(self) -> ApiError {
        tokio::select! {
            () = self.writer.abandoned() => ApiError::new(ErrorKind::Unavailable, "the request was cancelled"),
            error = self.writer.overflowed() => error,
            () = self.meter.stopping() => ApiError::retryable(ErrorKind::Unavailable, "the gateway is shutting down"),
        }
    }
}
