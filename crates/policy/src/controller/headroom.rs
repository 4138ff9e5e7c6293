//! How many machines to keep beyond a model's load.
//!
//! Chance crowds a small fleet far more than a large one, so the headroom grows with the root of the load. How
//! much it takes depends on the bursts, the lengths and the lost machines, so that is learnt from late requests.

/// The share of requests that may start late. It is under 1%, since one loss of machines can spend hours of it.
const LATE_SHARE: f64 = 0.006;
/// A load of n machines is given n + factor × √n.
const FIRST_FACTOR: f64 = 0.4;
const LEAST_FACTOR: f64 = 0.1;
const MOST_FACTOR: f64 = 4.0;
/// With no late request, the factor falls by 1 in this long. Any faster, and it chases each mishap.
const SETTLING_SECONDS: f64 = 48.0 * 3_600.0;
/// A period in which every request is late counts as no more than this many times the share.
const MAX_EXCESS: f64 = 50.0;
/// Over which requests are counted.
const WINDOW_SECONDS: f64 = 60.0;
/// A machine is spare only with this much more in the factor. The gap keeps a steady load from flapping.
const SPARE_GAP: f64 = 0.3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Margin {
    /// Short of it, a machine is launched.
    Launch,
    /// Beyond it, a machine is spare.
    Spare,
}

pub(super) struct Headroom {
    factor: f64,
    /// Decaying counts.
    started: f64,
    late: f64,
}

impl Default for Headroom {
    fn default() -> Self {
        Self { factor: FIRST_FACTOR, started: 0.0, late: 0.0 }
    }
}

impl Headroom {
    pub fn update(&mut self, elapsed: f64, started: usize, started_late: usize) {
        self.started += started as f64;
        self.late += started_late as f64;
        let excess = (self.late / self.started.max(1.0) / LATE_SHARE).min(MAX_EXCESS) - self.started.min(1.0);
        self.factor =
            (self.factor + excess * elapsed.min(WINDOW_SECONDS) / SETTLING_SECONDS).clamp(LEAST_FACTOR, MOST_FACTOR);
        let decay = (-elapsed / WINDOW_SECONDS).exp();
        (self.started, self.late) = (self.started * decay, self.late * decay);
    }

    /// How full to plan each machine, for a `load` of so many.
    pub fn fill(&self, load: f64, margin: Margin) -> f64 {
        let factor = self.factor + if margin == Margin::Spare { SPARE_GAP } else { 0.0 };
        1.0 / (1.0 + factor / load.max(1.0).sqrt())
    }
}
