//! What the controller has learnt of one pool.

use std::time::Duration;

use aloft_types::model::Speed;
use aloft_types::{EngineCapacity, Pool};
use jiff::Timestamp;

use super::machine::MachineCapacity;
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
}

/// How one model has fared in a pool.
#[derive(Clone, Default)]
pub(super) struct ModelRecord {
    pub speed: Option<Speed>,
    /// By its latest managed engine here.
    pub reported: Option<EngineCapacity>,
    pub backoff: Backoff,
}

impl PoolState {
    pub fn new(settings: Pool, capacity: MachineCapacity, models: usize) -> Self {
        let models = vec![ModelRecord::default(); models];
        Self { settings, capacity, models, boot: None, backoff: Backoff::default(), cooldown_until: Timestamp::MIN }
    }

    pub fn expected_boot(&self) -> Duration {
        self.boot.unwrap_or(UNMEASURED_BOOT)
    }

    pub fn observe_boot(&mut self, time: Duration) {
        self.boot = Some(self.boot.map_or(time, |known| (known * 2 + time) / 3));
        self.backoff = Backoff::default();
    }
}
