//! How many machines to keep beyond a model's load.
//!
//! Chance crowds a small fleet far more than a large one, so the headroom grows with the root of the load. How much it
//! takes depends on the bursts, the lengths and the lost machines, so that is learnt from the requests that overflow.

use super::tuning;
use crate::load_report::ModelActivity;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Margin {
    /// Short of it, a machine is launched.
    Launch,
    /// Beyond it, a machine is spare.
    Spare,
}

/// What overflow costs where a fallback takes it, and what one more machine would, in dollars a second.
#[derive(Clone, Copy)]
pub(super) struct Bridge {
    pub machine: f64,
    /// The fallback's price for as many tokens as that machine could serve.
    pub its_tokens: f64,
    /// And for the model's whole traffic.
    pub all_tokens: f64,
}

#[derive(Clone)]
pub(super) struct Headroom {
    /// A load of n machines is given n + factor × √n.
    pub factor: f64,
    /// Decaying counts of requests.
    started: f64,
    late: f64,
    bridged: f64,
}

impl Default for Headroom {
    fn default() -> Self {
        Self { factor: tuning::FIRST_HEADROOM, started: 0.0, late: 0.0, bridged: 0.0 }
    }
}

impl Headroom {
    pub fn update(&mut self, elapsed: f64, activity: &ModelActivity, bridge: Option<Bridge>) {
        self.started += (activity.started + activity.bridged) as f64;
        self.late += activity.started_late as f64;
        self.bridged += activity.bridged as f64;
        let requests = self.started.max(1.0);
        // Above 1, more headroom is called for.
        let lateness = self.late / requests / tuning::LATE_SHARE;
        let (pressure, settling) = match bridge {
            Some(Bridge { machine, its_tokens, all_tokens }) => {
                let saving = (all_tokens * self.bridged / requests).min(its_tokens);
                (lateness.max(saving / machine), tuning::BRIDGED_SETTLING)
            }
            None => (lateness, tuning::HEADROOM_SETTLING),
        };
        let error = pressure.min(tuning::MAX_LATE_EXCESS) - self.started.min(1.0);
        self.set_factor(self.factor + error * elapsed.min(tuning::LATE_WINDOW) / settling);
        let decay = (-elapsed / tuning::LATE_WINDOW).exp();
        for count in [&mut self.started, &mut self.late, &mut self.bridged] {
            *count *= decay;
        }
    }

    pub fn set_factor(&mut self, factor: f64) {
        self.factor = factor.clamp(tuning::LEAST_HEADROOM, tuning::MOST_HEADROOM);
    }

    /// How full to plan each machine, for a `load` of so many.
    pub fn fill(&self, load: f64, margin: Margin) -> f64 {
        let factor = self.factor + if margin == Margin::Spare { tuning::SPARE_GAP } else { 0.0 };
        1.0 / (1.0 + factor / load.max(1.0).sqrt())
    }
}
