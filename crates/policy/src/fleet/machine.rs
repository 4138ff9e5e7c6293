//! What the fleet knows of one machine and the replicas on it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aloft_types::model::Speed;
use aloft_types::{HourlyRate, Priority, Tier};
use jiff::Timestamp;

use super::MachineId;
use crate::backoff::Backoff;
use aloft_types::RecentPrefixes;

/// How far one step moves the estimate of a replica's speed.
const STEP_WEIGHT: f64 = 0.02;
/// One stalled step must not pass for a slow machine.
const MAX_SURPRISE: f64 = 4.0;

/// What is settled when a machine starts, and holds for its life.
#[derive(Debug, Clone, PartialEq)]
pub struct Contract {
    pub id: MachineId,
    pub pool: usize,
    pub tier: Tier,
    pub rate: Option<HourlyRate>,
    pub started_at: Timestamp,
}

/// The memory of each of a machine's devices, and what each model would take of it.
#[derive(Debug, Clone, PartialEq)]
pub struct MachineCapacity {
    /// They hold the same models, and share the load. Speeds are those of one.
    pub devices: usize,
    pub memory_bytes: u64,
    /// `None` for a model that does not fit, or may not run here.
    pub rooms: Vec<Option<Room>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Room {
    pub bytes: u64,
    pub kv_tokens: usize,
    /// The most sequences in a step.
    pub seats: usize,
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
    /// When it last had a request, or became ready.
    pub used_at: Timestamp,
    /// The last time that the demand could not have been met without it.
    pub(super) needed_at: Timestamp,
    pub(super) shape: MachineCapacity,
    /// Machines of one kind give the same bits.
    pub(super) kind: Arc<str>,
    pub(super) replicas: BTreeMap<usize, Replica>,
    /// The models that it was last told to hold.
    pub(super) told: Option<Vec<usize>>,
    /// For each model that has failed to load here.
    pub(super) refusals: BTreeMap<usize, Backoff>,
    /// Launched by this fleet and not yet ready, so its fate says something of its pool.
    pub(super) on_trial: bool,
    /// It is one of its pool's `min_machines`.
    pub(super) kept: bool,
    /// It is ready, and the demand could be met without it.
    pub(super) spare: bool,
    pub(super) idle_reported: bool,
    /// It was rented for batches at an off-peak price, and nothing else has needed it since.
    pub(super) is_bargain: bool,
    /// The share of its time that has lately gone on other work than batches.
    pub(super) busy: f64,
    /// Such work since the latest tick.
    pub(super) worked: Duration,
    pub(super) retiring: Option<Retirement>,
}

/// Why a machine is to go as soon as others can do its work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Retirement {
    ReplacedBySpot,
    /// It is near its `max_lifetime`, or has had notice.
    Ending,
}

#[derive(Debug)]
pub(super) struct Replica {
    pub phase: Phase,
    /// When the phase began.
    pub since: Timestamp,
    pub needed_at: Timestamp,
    pub spare: bool,
    pub prefixes: RecentPrefixes,
    /// By priority.
    loads: [Load; 3],
    /// A step of one token, and what each further token adds. They are measured at load, and then learnt.
    pub alone_seconds: f64,
    pub token_seconds: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Loading,
    Open,
    /// It takes no more jobs, and is unloaded once it has none.
    Closing,
}

/// What some jobs ask of a replica.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Load {
    pub sequences: usize,
    pub pending_prefill_tokens: usize,
    pub kv_tokens: usize,
}

impl Machine {
    pub(super) fn new(contract: Contract, state: State, shape: MachineCapacity, now: Timestamp) -> Self {
        Self {
            contract,
            state,
            used_at: now,
            needed_at: now,
            shape,
            kind: "".into(),
            replicas: BTreeMap::new(),
            told: None,
            refusals: BTreeMap::new(),
            on_trial: false,
            kept: false,
            spare: false,
            idle_reported: false,
            is_bargain: false,
            busy: 0.0,
            worked: Duration::ZERO,
            retiring: None,
        }
    }

    pub fn serves(&self, model: usize) -> bool {
        self.is_working() && self.replicas.get(&model).is_some_and(|replica| replica.phase == Phase::Open)
    }

    /// The models that take its memory, whether they are loading, open or closing.
    pub fn held(&self) -> impl Iterator<Item = usize> {
        self.replicas.keys().copied()
    }

    /// Those that it has been given and not finished.
    pub fn sequences(&self) -> usize {
        self.replicas.values().map(|replica| replica.load(Priority::Background).sequences).sum()
    }

    /// Connected, and not on its way out.
    pub(super) fn is_working(&self) -> bool {
        matches!(self.state, State::Loading { .. } | State::Ready)
    }

    pub(super) fn is_starting(&self) -> bool {
        matches!(self.state, State::Booting { .. } | State::Loading { .. })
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

    pub(super) fn bytes(&self, model: usize) -> u64 {
        self.shape.rooms[model].map_or(0, |room| room.bytes)
    }

    pub(super) fn free_bytes(&self) -> u64 {
        self.shape.memory_bytes.saturating_sub(self.held().map(|model| self.bytes(model)).sum())
    }

    pub(super) fn kv_tokens(&self, model: usize) -> usize {
        self.shape.rooms[model].map_or(0, |room| room.kv_tokens)
    }

    pub(super) fn can_load(&self, now: Timestamp, model: usize) -> bool {
        self.shape.rooms[model].is_some()
            && self.refusals.get(&model).is_none_or(|backoff| backoff.reason(now).is_none())
    }
}

impl Replica {
    pub fn loading(now: Timestamp) -> Self {
        Self {
            phase: Phase::Loading,
            since: now,
            needed_at: now,
            spare: false,
            prefixes: RecentPrefixes::default(),
            loads: Default::default(),
            alone_seconds: 0.0,
            token_seconds: 0.0,
        }
    }

    /// `usual` is what the pool's other machines have come to. It corrects the short prompt that is timed at load.
    pub fn open(&mut self, now: Timestamp, speed: Speed, usual: Option<Speed>) {
        (self.phase, self.since, self.needed_at) = (Phase::Open, now, now);
        (self.alone_seconds, self.token_seconds) =
            (speed.per_output_token.as_secs_f64(), speed.per_input_token.as_secs_f64());
        if let Some(Speed { per_input_token, per_output_token }) = usual {
            self.token_seconds =
                self.token_seconds.min(self.alone_seconds * per_input_token.div_duration_f64(per_output_token));
        }
    }

    pub fn speed(&self) -> Speed {
        let [per_input_token, per_output_token] = [self.token_seconds, self.alone_seconds].map(Duration::from_secs_f64);
        Speed { per_input_token, per_output_token }
    }

    /// A step pays once for reading the weights, and then for each token that it adds.
    pub fn step_seconds(&self, tokens: usize) -> f64 {
        tokens.checked_sub(1).map_or(0.0, |more| self.alone_seconds + more as f64 * self.token_seconds)
    }

    /// Each of the two parts takes the blame for a surprise by its share of the step. The short prompt that is
    /// timed at load makes a fast device's tokens look several times dearer than they are.
    pub fn observe_steps(&mut self, steps: u64, tokens: usize, time: Duration) {
        let expected = self.step_seconds(tokens);
        let (surprise, weight) = (time.as_secs_f64() / expected, (STEP_WEIGHT * steps as f64).min(0.5));
        if surprise.is_finite() {
            let (correction, share) = (weight * (surprise.min(MAX_SURPRISE) - 1.0), self.alone_seconds / expected);
            self.alone_seconds *= 1.0 + correction * share;
            self.token_seconds *= 1.0 + correction * (1.0 - share);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.loads.iter().all(|load| load.sequences == 0)
    }

    /// The load that a job of this priority does not go ahead of.
    pub fn load(&self, priority: Priority) -> Load {
        self.loads[..=priority as usize].iter().fold(Load::default(), |sum, load| sum.plus(*load))
    }

    pub fn replace(&mut self, priority: Priority, old: Load, new: Load) {
        let load = &mut self.loads[priority as usize];
        *load = load.minus(old).plus(new);
    }
}

impl Load {
    pub fn plus(self, other: Self) -> Self {
        self.zip(other, |a, b| a + b)
    }

    pub fn minus(self, other: Self) -> Self {
        self.zip(other, |a, b| a - b)
    }

    /// What the emptiest of some devices has of it.
    pub fn over(self, devices: usize) -> Self {
        self.zip(Self { sequences: devices, pending_prefill_tokens: devices, kv_tokens: devices }, |total, by| {
            total / by
        })
    }

    fn zip(self, other: Self, combine: fn(usize, usize) -> usize) -> Self {
        Self {
            sequences: combine(self.sequences, other.sequences),
            pending_prefill_tokens: combine(self.pending_prefill_tokens, other.pending_prefill_tokens),
            kv_tokens: combine(self.kv_tokens, other.kv_tokens),
        }
    }
}
