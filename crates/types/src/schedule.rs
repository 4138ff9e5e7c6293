//! Times of the week, by the clock on the wall.

use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;

/// It keeps its hours when daylight saving begins or ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    /// On which it starts, from Monday.
    pub days: [bool; 7],
    pub start: Time,
    /// On the next day, unless it is after `start`.
    pub end: Time,
}

/// The fewest machines or replicas to have at certain times.
#[derive(Debug, Clone, PartialEq)]
pub struct Schedule {
    pub minimums: Vec<(Window, usize)>,
    pub zone: TimeZone,
}

impl Window {
    /// The parts of `period` that it covers, in order.
    pub fn within(self, zone: &TimeZone, period: Range<Timestamp>) -> impl Iterator<Item = Range<Timestamp>> {
        let [first, last] = [period.start, period.end].map(|time| zone.to_datetime(time).date());
        let days = std::iter::successors(first.yesterday().ok(), |day| day.tomorrow().ok());
        let spans = days.take_while(move |day| *day <= last).filter_map(move |day| self.on(zone, day));
        spans.map(move |span| span.start.max(period.start)..span.end.min(period.end)).filter(|span| !span.is_empty())
    }

    fn on(self, zone: &TimeZone, day: Date) -> Option<Range<Timestamp>> {
        self.days[day.weekday().to_monday_zero_offset() as usize].then_some(())?;
        let last_day = if self.end > self.start { day } else { day.tomorrow().ok()? };
        let at = |day: Date, time| zone.to_timestamp(day.to_datetime(time)).ok();
        Some(at(day, self.start)?..at(last_day, self.end)?)
    }
}

impl Schedule {
    /// The highest that applies at any time in `period`.
    pub fn minimum(&self, period: Range<Timestamp>) -> usize {
        let applying =
            self.minimums.iter().filter(|(window, _)| window.within(&self.zone, period.clone()).next().is_some());
        applying.map(|(_, minimum)| *minimum).max().unwrap_or(0)
    }

    pub fn highest(&self) -> usize {
        self.minimums.iter().map(|(_, minimum)| *minimum).max().unwrap_or(0)
    }
}

impl Default for Schedule {
    fn default() -> Self {
        Self { minimums: Vec::new(), zone: TimeZone::UTC }
    }
}
