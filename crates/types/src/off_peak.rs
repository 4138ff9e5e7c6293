//! When, and for how much, spot machines may be rented for batches.

use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;

use crate::{HourlyRate, Tier};

#[derive(Debug, Clone, PartialEq)]
pub struct OffPeak {
    pub windows: Vec<Window>,
    pub zone: TimeZone,
    /// For one machine.
    pub max_rate: HourlyRate,
}

/// By the clock on the wall, so it keeps its hours when daylight saving begins or ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    /// On which it starts, from Monday.
    pub days: [bool; 7],
    pub start: Time,
    /// On the next day, unless it is after `start`.
    pub end: Time,
}

impl OffPeak {
    pub fn admits(&self, tier: Tier, rate: Option<HourlyRate>) -> bool {
        tier == Tier::Spot && rate.is_some_and(|rate| rate.0 <= self.max_rate.0)
    }

    /// The off-peak parts of `period`, in order. Windows that touch are one.
    pub fn within(&self, period: Range<Timestamp>) -> Vec<Range<Timestamp>> {
        let first = self.zone.to_datetime(period.start).date();
        let last = self.zone.to_datetime(period.end).date();
        let days =
            std::iter::successors(first.yesterday().ok(), |day| day.tomorrow().ok()).take_while(|day| *day <= last);
        let spans = days.flat_map(|day| self.windows.iter().filter_map(move |window| self.on(day, window)));
        let mut spans: Vec<_> = spans.map(|span| span.start.max(period.start)..span.end.min(period.end)).collect();
        spans.retain(|span| !span.is_empty());
        spans.sort_by_key(|span| span.start);
        spans.dedup_by(|next, span| (next.start <= span.end).then(|| span.end = span.end.max(next.end)).is_some());
        spans
    }

    fn on(&self, day: Date, &Window { days, start, end }: &Window) -> Option<Range<Timestamp>> {
        days[day.weekday().to_monday_zero_offset() as usize].then_some(())?;
        let at = |day: Date, time| self.zone.to_timestamp(day.to_datetime(time)).ok();
        Some(at(day, start)?..at(if end > start { day } else { day.tomorrow().ok()? }, end)?)
    }
}
