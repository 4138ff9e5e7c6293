//! What the controller tells the router. A table never changes: each tick makes a new one.

use std::ops::Range;
use std::sync::Arc;

use aloft_types::model::KvLayout;
use aloft_types::model::Speed;
use aloft_types::{BatchLimits, Capabilities};
use jiff::Timestamp;

use crate::throughput::{Batching, StepTime};

pub type MachineId = Arc<str>;

/// One load of one model on one machine. It is never used again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ReplicaId(pub(crate) u64);

#[derive(Default)]
pub struct RoutingTable {
    /// Counts up from 1.
    pub(crate) version: u64,
    pub(crate) models: Vec<ModelRoutes>,
    pub(crate) machines: Vec<MachineRoute>,
    /// Those that may have requests. A request on any other must migrate.
    pub(crate) replicas: Vec<ReplicaRoute>,
}

pub(crate) struct ModelRoutes {
    /// Changes when another model takes this place in the list.
    pub serial: u64,
    pub batching: Batching,
    pub coverage: Coverage,
    /// A machine that could hold it is booting or loading.
    pub is_growing: bool,
    /// When the first of those that aloft has launched should be ready.
    pub next_ready_at: Option<Timestamp>,
    /// A machine could be launched for it.
    pub can_grow: bool,
    /// Its offered load is more than its ready replicas can serve.
    pub is_overloaded: bool,
    /// The places in [`RoutingTable::replicas`] of those that take new requests.
    pub open: Vec<usize>,
}

pub(crate) struct MachineRoute {
    pub id: MachineId,
    /// Machines of one kind give the same bits.
    pub kind: Arc<str>,
    pub capabilities: Capabilities,
    pub fill_order: FillOrder,
    /// Its places in [`RoutingTable::replicas`].
    pub replicas: Range<usize>,
}

/// The least fills first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FillOrder {
    pub retiring: Option<Retirement>,
    /// It is rented, and the demand can be met without it.
    pub is_emptying: bool,
    pub rank: u8,
}

/// Why a machine is to go as soon as others can do its work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Retirement {
    ReplacedBySpot,
    /// Its worker is older than the gateway.
    Outdated,
    /// It is near its `max_lifetime`, or has had a preemption notice.
    Ending,
}

pub(crate) struct ReplicaRoute {
    pub id: ReplicaId,
    pub model: usize,
    /// Its place in [`RoutingTable::machines`].
    pub machine: usize,
    pub is_open: bool,
    pub step_time: StepTime,
    /// Its copies of the model: one for each device, or for each group of them.
    pub instances: usize,
    pub kv_layout: KvLayout,
    /// These two are for each instance.
    pub kv_tokens: usize,
    pub max_batch_sequences: usize,
}

impl ReplicaRoute {
    pub fn longest_sequence(&self) -> usize {
        self.kv_layout.longest_sequence(self.kv_tokens)
    }
}

/// How one model stands.
#[derive(Debug, Clone, PartialEq)]
pub struct Coverage {
    /// Replicas that can answer now.
    pub ready: usize,
    /// Those, and the ones that are ejected, loading or booting.
    pub expected: usize,
    /// Of the ready replicas. Each has a batch of its own.
    pub instances: usize,
    pub max_batch_sequences: usize,
    pub loading: usize,
    /// A connected machine could hold it, with nothing else loaded.
    pub fits: bool,
    /// It has failed to load, and has not loaded since.
    pub has_failed: bool,
    /// No machine holds it, and no request is for it.
    pub is_unused: bool,
    pub speed: Option<Speed>,
    pub running: usize,
    pub waiting: usize,
    /// What keeps it from having the replicas that it needs.
    pub obstacle: Option<String>,
}

impl RoutingTable {
    pub fn coverage(&self, model: usize) -> Coverage {
        self.models.get(model).map(|routes| routes.coverage.clone()).unwrap_or_default()
    }

    /// Whether a request that has no replica may get another answer from the router.
    pub fn is_worth_asking(&self, model: usize) -> bool {
        self.models.get(model).is_some_and(|routes| !routes.open.is_empty() || routes.next_ready_at.is_some())
    }

    pub fn has_open_replica(&self, model: usize) -> bool {
        self.models.get(model).is_some_and(|routes| !routes.open.is_empty())
    }
}

/// A model that the controller knows nothing of yet.
impl Default for Coverage {
    fn default() -> Self {
        Self {
            ready: 0,
            expected: 0,
            instances: 0,
            max_batch_sequences: BatchLimits::default().sequences,
            loading: 0,
            fits: false,
            has_failed: false,
            is_unused: true,
            speed: None,
            running: 0,
            waiting: 0,
            obstacle: None,
        }
    }
}
