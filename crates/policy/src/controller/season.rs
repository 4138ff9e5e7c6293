//! A model's traffic over the last two weeks, and the rises that it says are coming.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::tuning;
use crate::throughput::Tokens;

/// Traffic is summed over slots of this length, which begin at its multiples since the Unix epoch.
pub const SEASON_SLOT: Duration = Duration::from_secs(300);
/// Two weeks, and the slots from which their rises are measured.
pub const SEASON_HISTORY: Duration = Duration::from_secs(14 * 86_400 + 3_600);

const SLOT_SECONDS: i64 = SEASON_SLOT.as_secs() as i64;
const DAY: i64 = 86_400 / SLOT_SECONDS;
const WEEK: i64 = 7 * DAY;

#[derive(Clone)]
pub(super) struct Season {
    /// The tokens of each slot that had any.
    slots: BTreeMap<i64, Tokens>,
    /// Nothing is known of the slots before this one.
    first_slot: i64,
    /// The latest forecast, with the first and the last slot that it is for.
    forecast: Option<([i64; 2], Tokens)>,
}

impl Season {
    pub fn new(now: Timestamp) -> Self {
        Self { slots: BTreeMap::new(), first_slot: slot_of(now) + 1, forecast: None }
    }

    pub fn record(&mut self, now: Timestamp, tokens: Tokens) {
        if tokens.total() > 0.0 {
            let sum = self.slots.entry(slot_of(now)).or_default();
            *sum = sum.zip(tokens, |sum, more| sum + more);
        }
    }

    /// Takes in a slot from before the gateway started.
    pub fn recall(&mut self, start: Timestamp, tokens: Tokens) {
        self.first_slot = self.first_slot.min(slot_of(start));
        self.record(start, tokens);
        self.forecast = None;
    }

    /// The highest rate that is due within `ahead`, in tokens a second. Zero unless a rise is due.
    pub fn forecast(&mut self, now: Timestamp, ahead: Duration) -> Tokens {
        // A rise in the middle of a slot shows in full only in the next.
        let slots = [slot_of(now), slot_of(now + ahead) + 1];
        match self.forecast {
            Some((known, rate)) if known == slots => rate,
            _ => {
                let oldest = slots[0] - SEASON_HISTORY.as_secs() as i64 / SLOT_SECONDS;
                self.slots.retain(|&slot, _| slot >= oldest);
                self.forecast.insert((slots, self.rate_after_rise(slots))).1
            }
        }
    }

    /// Today's level, and the rise that came a week ago and also on most days or two weeks ago. In the first week, the
    /// rise that came on most days. So a weekend is not made ready for a weekday's morning, and one event is no pattern.
    fn rate_after_rise(&self, [first, last]: [i64; 2]) -> Tokens {
        let rise = |ago: i64| self.rise(first - ago, last - ago);
        let mut daily: Vec<Tokens> = (1..=7).filter_map(|days| rise(days * DAY)).collect();
        daily.sort_by(|a, b| a.total().total_cmp(&b.total()));
        let on_most_days = if daily.len() < 2 { Tokens::default() } else { daily[(daily.len() - 1) / 2] };
        let expected = match rise(WEEK) {
            Some(last_week) => last_week.zip(on_most_days.zip(rise(2 * WEEK).unwrap_or_default(), f64::max), f64::min),
            None => on_most_days,
        };
        let level = self.rate(first - 1);
        if expected.total() > level.total() * tuning::LEAST_SEASONAL_RISE {
            level.zip(expected, |level, rise| level + rise)
        } else {
            Tokens::default()
        }
    }

    /// How far the highest of some slots was above the one before them.
    fn rise(&self, first: i64, last: i64) -> Option<Tokens> {
        let highest = (first..=last).map(|slot| self.rate(slot)).reduce(|a, b| a.zip(b, f64::max))?;
        (first > self.first_slot).then(|| highest.zip(self.rate(first - 1), |after, before| (after - before).max(0.0)))
    }

    fn rate(&self, slot: i64) -> Tokens {
        self.slots.get(&slot).copied().unwrap_or_default().times(1.0 / SLOT_SECONDS as f64)
    }
}

fn slot_of(time: Timestamp) -> i64 {
    time.as_second().div_euclid(SLOT_SECONDS)
}
