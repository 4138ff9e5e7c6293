//! What the controller is told of the requests.

use std::collections::HashMap;
use std::time::Duration;

use aloft_types::DeviceTime;
use jiff::Timestamp;

use crate::routing_table::ReplicaId;
use crate::throughput::Tokens;

/// The speed is learnt from this many of a machine's steps in each tick.
const MAX_LOGGED_STEPS: usize = 256;

/// From the router, once for each tick.
pub struct LoadReport {
    /// The table that the router follows. It sends nothing to a replica that this table has closed.
    pub(crate) table_version: u64,
    pub(crate) models: Vec<ModelLoad>,
    /// A replica that has been idle and healthy since the last report is left out.
    pub(crate) replicas: HashMap<ReplicaId, ReplicaLoad>,
}

#[derive(Clone, Default)]
pub(crate) struct ModelLoad {
    pub activity: ModelActivity,
    /// At every priority, but for batches' lines.
    pub requests: usize,
    /// These two count every request.
    pub running: usize,
    pub waiting: usize,
    /// Of the oldest request that has no replica.
    pub unassigned_since: Option<Timestamp>,
    /// The longest sequence that has no replica.
    pub longest_unassigned: usize,
    /// The rest leave out background work. This is the work of the requests that are waiting.
    pub backlog: Tokens,
    pub running_sequences: usize,
    pub running_kv_tokens: f64,
    /// A request has waited past the TTFT target.
    pub is_late: bool,
}

/// What has happened to a model's requests since the last report.
#[derive(Clone, Copy, Default)]
pub(crate) struct ModelActivity {
    /// These two are the offered load: they count refusals, and leave out background work.
    pub arrivals: usize,
    pub arrived_tokens: Tokens,
    /// Requests that had their first token, and those of them that missed the TTFT target.
    pub started: usize,
    pub started_late: usize,
    /// Requests that were turned over to a fallback for want of room.
    pub bridged: usize,
    /// A request has ended. One that no tick saw needed a replica all the same.
    pub has_served: bool,
}

impl ModelActivity {
    pub fn count_arrival(&mut self, tokens: Tokens) {
        self.arrivals += 1;
        self.arrived_tokens = self.arrived_tokens.zip(tokens, |sum, more| sum + more);
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct ReplicaLoad {
    pub sequences: usize,
    pub longest_sequence: usize,
    /// It has been given a request since the last report.
    pub was_used: bool,
    /// Since its last success.
    pub ejections: u32,
    /// Why it is ejected.
    pub problem: Option<String>,
}

/// One machine's steps since the last tick. Each link keeps its own, so no step waits for a shared lock.
#[derive(Default)]
pub struct StepLog {
    pub(crate) steps: Vec<Step>,
    /// The time that went on other work than batches.
    pub(crate) live_time: Duration,
}

pub(crate) struct Step {
    pub model: usize,
    pub tokens: usize,
    pub time: Duration,
}

impl StepLog {
    /// One step of `model`, as each sequence's share of it and whether that sequence is a batch's line.
    pub fn record(&mut self, model: usize, shares: &[(DeviceTime, bool)]) {
        let mut step = Step { model, tokens: 0, time: Duration::ZERO };
        for &(share, is_batch_line) in shares {
            step.tokens += share.prefill_tokens.max(1) + share.drafted_tokens;
            step.time += share.total();
            if !is_batch_line {
                self.live_time += share.total();
            }
        }
        if self.steps.len() < MAX_LOGGED_STEPS {
            self.steps.push(step);
        }
    }
}
