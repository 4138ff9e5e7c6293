//! Where each model's demand would go. Placement and scaling both read a plan: a model that is left over wants a
//! machine, and a machine that is left over is spare.

use std::collections::BTreeMap;

use crate::routing_table::MachineId;

/// What a plan may count on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CapacityView {
    /// Replicas that can answer now.
    Present,
    /// Also models that could be loaded, and machines that are booting.
    Coming,
}

pub(super) struct Plan {
    /// A machine that no model needs is left out.
    pub machines: BTreeMap<MachineId, MachinePlan>,
    /// For each model.
    pub replicas: Vec<usize>,
    pub shortfalls: Vec<Shortfall>,
}

#[derive(Clone, Default)]
pub(super) struct MachinePlan {
    pub models: Vec<usize>,
    /// Models that must go first, to make room.
    pub evicted: Vec<usize>,
    /// No other work wants the machine.
    pub is_for_batches: bool,
    /// The share of the machine's time that its models take.
    pub time: f64,
}

pub(super) struct Shortfall {
    pub model: usize,
    pub reason: String,
    /// It may be met only with off-peak spot.
    pub off_peak_only: bool,
}

impl Plan {
    pub fn wants(&self, machine: &str, model: usize) -> bool {
        self.machines.get(machine).is_some_and(|planned| planned.models.contains(&model))
    }
}
