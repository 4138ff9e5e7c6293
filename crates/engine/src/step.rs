//! What an engine keeps of a step while it runs.

use std::time::{Duration, Instant};

use aloft_scheduler::Planned;
use aloft_types::Priority;
use aloft_types::protocol::SequenceId;

use crate::output::OutputProcessor;
use crate::shares::StepWork;

/// One step, from its plan to its results.
pub struct Step {
    pub plan: Vec<Planned>,
    pub priority: Priority,
    pub work: StepWork,
    pub output: OutputProcessor,
    /// When the device could begin it.
    pub started: Instant,
    pub preemptions: u64,
    /// How often it has been taken up again after a suspension.
    pub resumptions: u32,
    /// For a step that only decodes, and had the device to itself: the part of its time that went on drafting.
    pub drafting: Option<Duration>,
}

impl Step {
    pub fn has(&self, id: SequenceId) -> bool {
        self.plan.iter().any(|planned| planned.id == id)
    }

    pub fn has_drafts(&self) -> bool {
        self.drafting.is_some() && self.plan.iter().any(|planned| planned.positions.len() > 1)
    }
}
