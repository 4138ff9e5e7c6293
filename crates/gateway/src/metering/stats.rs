//! What is known of a request so far.

use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::{LineResult, Machine, StoredResponse};
use aloft_types::{DeviceTime, ErrorKind, NanoUsd, Tags, Usage};

use crate::accounts::Reservations;
use crate::resources::Hold;
use crate::stream::CacheState;

#[derive(Default)]
pub struct RequestStats {
    pub model: Option<String>,
    /// The model that could not start an answer, and why.
    pub fallback_from: Option<(String, ErrorKind)>,
    /// The split that dealt it.
    pub split: Option<String>,
    /// How many times it has been sent to a worker or a server.
    pub attempts: u64,
    pub user: Option<String>,
    pub tags: Tags,
    pub client_request_id: Option<String>,
    pub drafting: Drafting,
    /// Its client says that it has sent it before.
    pub is_retry: bool,
    pub cache: Option<CacheState>,
    /// `None` if the client left before the end.
    pub outcome: Option<Result<(), ErrorKind>>,
    pub usage: Option<Usage>,
    pub queued: Option<Duration>,
    pub ttft: Option<Duration>,
    /// The first worker of the answer, which for a cache hit did no work for this request.
    pub worker: Option<Arc<str>>,
    pub machines: Vec<MachineUsage>,
    /// For a cache hit, what the answer cost to generate. For an upstream, what its price for cached tokens saved.
    pub saved: NanoUsd,
    pub(super) reservation: Reservations,
    /// For what the backend keeps of the request, once its answer has begun.
    pub input_memory: Option<Hold>,
    /// For the part of a finished answer that its client has yet to read.
    pub unread_memory: Option<Hold>,
    pub response: Option<StoredResponse>,
    /// Without one, a batch's line will be tried again, so this attempt is billed but not counted.
    pub result: Option<LineResult>,
}

/// What a request allows of speculation.
#[derive(Clone, Copy, Default)]
pub struct Drafting {
    pub is_allowed: bool,
    /// Its workload's later requests may draft from its answer.
    pub may_be_remembered: bool,
}

/// One machine's part in a request.
pub struct MachineUsage {
    pub machine: Machine,
    /// The request's share of its time.
    pub used: DeviceTime,
    pub output_tokens: usize,
    pub cost: NanoUsd,
    /// The part of the cost that went on prefill.
    pub input_cost: NanoUsd,
}

impl MachineUsage {
    /// Priced at the machine's rate.
    pub fn timed(machine: Machine, used: DeviceTime, output_tokens: usize) -> Self {
        let cost = machine.rate.map(|rate| rate.cost(used.total())).unwrap_or_default();
        let input_cost = cost.share(used.input.as_nanos() as u64, used.total().as_nanos() as u64);
        Self { machine, used, output_tokens, cost, input_cost }
    }

    pub fn has_worked(&self) -> bool {
        !self.used.total().is_zero()
    }
}
