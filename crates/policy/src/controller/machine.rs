//! What the controller knows of one machine and the replicas on it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aloft_types::memory::{DeviceSize, MemoryNeeds, MemoryShare};
use aloft_types::model::KvLayout;
use aloft_types::model::Speed;
use aloft_types::{Capabilities, EngineCapacity, HourlyRate, Tier};
use jiff::Timestamp;

use crate::backoff::Backoff;
use crate::load_report::ReplicaLoad;
use crate::memory;
use crate::routing_table::{MachineId, ReplicaId, Retirement};
use crate::throughput::StepTime;

/// What is settled when a machine starts, and holds for its life.
#[derive(Debug, Clone, PartialEq)]
pub struct Contract {
    pub id: MachineId,
    pub pool: usize,
    pub tier: Tier,
    pub rate: Option<HourlyRate>,
    pub started_at: Timestamp,
}

/// What a machine can hold and do.
#[derive(Debug, Clone)]
pub struct MachineCapacity {
    /// They hold the same models, and share the load. Speeds are those of one.
    pub devices: usize,
    pub device: DeviceSize,
    pub capabilities: Capabilities,
    /// `None` for a model that may not run here. A pool's machines share the one list.
    pub models: Arc<[Option<Arc<MemoryNeeds>>]>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// Launched or adopted, and yet to join.
    Booting {
        deadline: Timestamp,
    },
    /// Joined, and loading its first models.
    Loading {
        deadline: Timestamp,
    },
    Ready,
    /// Its link broke, and it may come back.
    Disconnected {
        since: Timestamp,
    },
    Draining {
        since: Timestamp,
    },
    Ending,
}

#[derive(Debug)]
pub struct Machine {
    pub contract: Contract,
    pub state: State,
    pub capacity: MachineCapacity,
    /// When it last had a request, or became ready.
    pub used_at: Timestamp,
    /// The last time that the demand could not have been met without it.
    pub(super) needed_at: Timestamp,
    /// Machines of one kind give the same bits.
    pub(super) kind: Arc<str>,
    pub(super) replicas: BTreeMap<usize, Replica>,
    /// When its memory is next to be shared out, and its worker told.
    pub(super) reshare_at: Option<Timestamp>,
    /// Its worker must be sent its replicas, even if their shares are as they were.
    pub(super) has_new_replicas: bool,
    /// For each model that has failed to load here.
    pub(super) load_failures: BTreeMap<usize, Backoff>,
    /// Launched by this controller and not yet ready, so its fate says something of its pool.
    pub(super) on_trial: bool,
    /// It is one of its pool's `min_machines`.
    pub(super) kept: bool,
    /// It is ready, and the demand could be met without it.
    pub(super) spare: bool,
    pub(super) idle_reported: bool,
    /// It was rented for batches at an off-peak price, and nothing else has needed it since.
    pub(super) off_peak_only: bool,
    /// The share of its time that has lately gone on other work than batches.
    pub(super) busy: f64,
    /// Such work since the latest tick.
    pub(super) live_time: Duration,
    pub(super) retiring: Option<Retirement>,
    /// Its worker is older than the gateway.
    pub is_outdated: bool,
    /// It has been counted in its pool's preemptions.
    pub(super) was_preempted: bool,
}

#[derive(Debug)]
pub(super) struct Replica {
    pub id: ReplicaId,
    pub phase: Phase,
    /// When the phase began.
    pub since: Timestamp,
    pub needed_at: Timestamp,
    pub spare: bool,
    /// Once it is closing: when it is unloaded even if it still has requests.
    pub unload_by: Timestamp,
    /// Measured at load, and then learnt.
    pub step_time: StepTime,
    pub share: MemoryShare,
    /// What a managed engine made of its share.
    pub reported: Option<EngineCapacity>,
    /// As the router last reported it.
    pub load: ReplicaLoad,
    /// The version of the latest routing table in which it was open.
    pub last_open_in: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Loading,
    Open,
    /// It takes no more requests, and is unloaded once it has none.
    Closing,
}

/// The memory that some models must have on one device.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Claim {
    /// For the sequences that they have now.
    pub least_bytes: u64,
    /// For the whole contexts of those that are kept loaded. They never make way for each other, so these must fit too.
    pub pinned_bytes: u64,
}

impl MachineCapacity {
    /// `None` for a model that may not run here, or does not fit even alone.
    pub fn needs(&self, model: usize) -> Option<&MemoryNeeds> {
        let needs = self.models.get(model)?.as_deref()?;
        let has_room = needs.context_bytes() <= self.device.memory_bytes && needs.gpus() <= self.devices;
        (has_room && self.capabilities.has(needs.capability())).then_some(needs)
    }

    /// How many copies of a model one replica runs here, each with a batch of its own.
    pub fn instances(&self, model: usize) -> usize {
        let gpus = self.models.get(model).and_then(Option::as_deref).map_or(1, MemoryNeeds::gpus);
        (self.devices / gpus).max(1)
    }

    /// Gives each managed engine its share of these devices.
    pub(super) fn share_out_to_engines(&mut self) {
        let for_device = |needs: &Arc<MemoryNeeds>| match needs.engine {
            Some(_) => Arc::new(needs.on_device(self.device.memory_bytes)),
            None => Arc::clone(needs),
        };
        if self.models.iter().flatten().any(|needs| needs.engine.is_some()) {
            self.models = self.models.iter().map(|needs| needs.as_ref().map(for_device)).collect();
        }
    }

    pub fn fits(&self, model: usize) -> bool {
        self.needs(model).is_some()
    }

    /// The KV cache that a model would have on a device of its own.
    pub(super) fn kv_tokens_alone(&self, model: usize) -> Option<usize> {
        self.needs(model).map(|needs| needs.kv_tokens(memory::alone(needs, self.device)))
    }
}

impl Machine {
    pub(super) fn new(contract: Contract, state: State, capacity: MachineCapacity, now: Timestamp) -> Self {
        Self {
            contract,
            state,
            capacity,
            used_at: now,
            needed_at: now,
            kind: "".into(),
            replicas: BTreeMap::new(),
            reshare_at: None,
            has_new_replicas: false,
            load_failures: BTreeMap::new(),
            on_trial: false,
            kept: false,
            spare: false,
            idle_reported: false,
            off_peak_only: false,
            busy: 0.0,
            live_time: Duration::ZERO,
            retiring: None,
            is_outdated: false,
            was_preempted: false,
        }
    }

    pub fn serves(&self, model: usize) -> bool {
        self.is_working() && self.replicas.get(&model).is_some_and(|replica| replica.phase == Phase::Open)
    }

    /// The models that take its memory, whether they are loading, open or closing.
    pub fn shares(&self) -> impl Iterator<Item = (usize, MemoryShare)> {
        self.replicas.iter().map(|(&model, replica)| (model, replica.share))
    }

    /// `None` until the model has loaded.
    pub fn speed(&self, model: usize) -> Option<Speed> {
        let replica = self.replicas.get(&model).filter(|replica| replica.phase != Phase::Loading)?;
        Some(replica.step_time.speed())
    }

    /// Each model whose replica is ejected, and why.
    pub fn problems(&self) -> impl Iterator<Item = (usize, &str)> {
        self.replicas.iter().filter_map(|(&model, replica)| Some((model, replica.load.problem.as_deref()?)))
    }

    /// Those that it had been given and not finished, at the router's last report.
    pub fn sequences(&self) -> usize {
        self.replicas.values().map(|replica| replica.load.sequences).sum()
    }

    /// Connected, and not on its way out.
    pub(super) fn is_working(&self) -> bool {
        matches!(self.state, State::Loading { .. } | State::Ready)
    }

    pub(super) fn is_starting(&self) -> bool {
        matches!(self.state, State::Booting { .. } | State::Loading { .. })
    }

    /// aloft has launched it, and it has yet to be ready for the first time.
    pub(super) fn is_launching(&self) -> bool {
        self.on_trial && self.is_starting()
    }

    /// It is to be replaced, whatever its successor costs.
    pub(super) fn must_go(&self) -> bool {
        matches!(self.retiring, Some(Retirement::Outdated | Retirement::Ending))
    }

    pub(super) fn is_connected(&self) -> bool {
        self.is_working() || matches!(self.state, State::Draining { .. })
    }

    /// The order in which machines fill: what is paid for anyway, then the cheaper tier.
    pub(super) fn rank(&self) -> u8 {
        match self.contract.tier {
            Tier::Reserved => 0,
            _ if self.kept => 1,
            Tier::Spot => 2,
            Tier::OnDemand => 3,
        }
    }

    /// The models that are loading or open.
    pub(super) fn staying_models(&self) -> impl Iterator<Item = usize> {
        self.replicas.iter().filter(|(_, replica)| replica.phase != Phase::Closing).map(|(&model, _)| model)
    }

    /// What a model's KV cache holds here, or would hold if it were loaded alone.
    pub(super) fn kv_tokens(&self, model: usize) -> usize {
        match (self.replicas.get(&model), self.capacity.models.get(model)) {
            (Some(Replica { reported: Some(reported), .. }), Some(Some(needs))) if !needs.is_encoder => {
                reported.kv_tokens
            }
            (Some(replica), Some(Some(needs))) => needs.kv_tokens(replica.share),
            _ => self.capacity.kv_tokens_alone(model).unwrap_or(0),
        }
    }

    pub(super) fn kv_layout(&self, model: usize) -> KvLayout {
        self.capacity.needs(model).map(|needs| needs.kv_layout).unwrap_or_default()
    }

    pub(super) fn has_cache_for(&self, model: usize, tokens: usize) -> bool {
        self.kv_layout(model).longest_sequence(self.kv_tokens(model)) >= tokens
    }

    pub(super) fn can_load(&self, now: Timestamp, model: usize) -> bool {
        self.capacity.fits(model) && self.load_failures.get(&model).is_none_or(|backoff| backoff.reason(now).is_none())
    }

    pub(super) fn holds(&self, claim: Claim) -> bool {
        claim.least_bytes.max(claim.pinned_bytes) <= self.capacity.device.memory_bytes
    }

    pub(super) fn reshare_by(&mut self, time: Timestamp) {
        self.reshare_at = Some(self.reshare_at.map_or(time, |planned| planned.min(time)));
    }
}

impl Replica {
    pub fn loading(id: ReplicaId, share: MemoryShare, now: Timestamp) -> Self {
        Self {
            id,
            phase: Phase::Loading,
            since: now,
            needed_at: now,
            spare: false,
            unload_by: Timestamp::MAX,
            step_time: StepTime::default(),
            share,
            reported: None,
            load: ReplicaLoad::default(),
            last_open_in: None,
        }
    }

    pub fn max_batch_sequences(&self) -> usize {
        self.reported.map_or(self.share.batch.limits.sequences, |reported| reported.batch_sequences)
    }

    /// Whether the router, which has reported on the table `acknowledged`, might still send it a request.
    pub fn is_routable(&self, acknowledged: u64) -> bool {
        self.last_open_in.is_some_and(|version| version >= acknowledged)
    }

    pub fn is_drained(&self, acknowledged: u64) -> bool {
        self.load.sequences == 0 && !self.is_routable(acknowledged)
    }
}

impl Claim {
    pub fn plus(self, other: Self) -> Self {
        Self { least_bytes: self.least_bytes + other.least_bytes, pinned_bytes: self.pinned_bytes + other.pinned_bytes }
    }

    pub fn minus(self, other: Self) -> Self {
        Self { least_bytes: self.least_bytes - other.least_bytes, pinned_bytes: self.pinned_bytes - other.pinned_bytes }
    }
}
