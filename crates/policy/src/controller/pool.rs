//! What the controller has learnt of one pool.

use std::time::Duration;

use aloft_types::model::Speed;
use aloft_types::{EngineCapacity, Pool};
use jiff::Timestamp;

use super::machine::MachineCapacity;
use super::tuning;
use crate::backoff::Backoff;

/// Short, so that the first launch comes early. That launch measures the real time.
const UNMEASURED_BOOT: Duration = Duration::from_secs(5);

pub(super) struct PoolState {
    pub settings: Pool,
    /// From the registry, and then from the latest machine to join.
    pub capacity: MachineCapacity,
    pub models: Vec<ModelRecord>,
    pub boot: Option<Duration>,
    pub backoff: Backoff,
    /// It has just lost a machine, so until then other pools are preferred.
    pub cooldown_until: Timestamp,
    pub preemptions: Preemptions,
    /// Its latest new machine had a worker that is older than the gateway.
    pub launches_outdated: bool,
}

/// Two sums that decay together.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Preemptions {
    pub count: f64,
    pub machine_seconds: f64,
}

impl Preemptions {
    /// For one machine.
    pub fn per_hour(self) -> f64 {
        self.count * 3_600.0 / (self.machine_seconds + tuning::PREEMPTION_PRIOR)
    }

    /// The pool has had this many `machines` for `elapsed` seconds.
    pub(super) fn pass(&mut self, elapsed: f64, machines: usize) {
        let decay = (-elapsed / tuning::PREEMPTION_WINDOW).exp();
        self.count *= decay;
        self.machine_seconds = self.machine_seconds * decay + elapsed * machines as f64;
    }
}

/// How one model has fared in a pool.
#[derive(Clone, Default)]
pub(super) struct ModelRecord {
    pub speed: Option<Speed>,
    /// As it was timed at load, until a replica here has been trained by enough prefill.
    pub untrained: Option<Speed>,
    /// By its latest managed engine here.
    pub reported: Option<EngineCapacity>,
    pub backoff: Backoff,
}

impl PoolState {
    pub fn new(settings: Pool, capacity: MachineCapacity, models: usize) -> Self {
        let models = vec![ModelRecord::default(); models];
        Self {
            settings,
            capacity,
            models,
            boot: None,
            backoff: Backoff::default(),
            cooldown_until: Timestamp::MIN,
            preemptions: Preemptions::default(),
            launches_outdated: false,
        }
    }

    pub fn expected_boot(&self) -> Duration {
        self.boot.unwrap_or(UNMEASURED_BOOT)
    }

    pub fn share_lost_to_preemption(&self) -> f64 {
        self.preemptions.per_hour() / 3_600.0 * self.expected_boot().as_secs_f64() * tuning::BOOTS_PER_PREEMPTION
    }

    /// A scheduled minimum begins one boot time early, so that its machines are ready by then.
    pub fn min_machines(&self, now: Timestamp) -> usize {
        let scheduled = self.settings.schedule.minimum(now..now + self.expected_boot());
        self.settings.min_machines.max(scheduled).min(self.settings.max_machines)
    }

    pub fn observe_boot(&mut self, time: Duration) {
        self.boot = Some(self.boot.map_or(time, |known| (known * 2 + time) / 3));
        self.backoff = Backoff::default();
    }
}
