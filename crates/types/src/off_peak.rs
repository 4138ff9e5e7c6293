//! When, and for how much, spot machines may be rented for batches.

use std::ops::Range;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::{HourlyRate, Tier, Window};

#[derive(Debug, Clone, PartialEq)]
pub struct OffPeak {
    pub windows: Vec<Window>,
    pub zone: TimeZone,
    /// For one machine.
    pub max_rate: HourlyRate,
}

impl OffPeak {
    pub fn admits(&self, tier: Tier, rate: Option<HourlyRate>) -> bool {
        tier == Tier::Spot && rate.is_some_and(|rate| rate.0 <= self.max_rate.0)
    }

    /// The off-peak parts of `period`, in order. Windows that touch are one.
    pub fn within(&self, period: Range<Timestamp>) -> Vec<Range<Timestamp>> {
        let mut spans: Vec<_> =
            self.windows.iter().flat_map(|window| window.within(&self.zone, period.clone())).collect();
        spans.sort_by_key(|span| span.start);
        spans.dedup_by(|next, span| (next.start <= span.end).then(|| span.end = span.end.max(next.end)).is_some());
        spans
    }
}
