//! Whether one arm of a split is to get requests.

use std::time::Duration;

use jiff::Timestamp;

/// An arm is dropped once this many requests in a row have failed, or half of its latest sixteen.
const FAILURES_IN_A_ROW: u32 = 3;
/// Before a dropped arm is tried with one request. It doubles after each failure.
const PAUSES: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(300)];

#[derive(Default)]
pub struct ArmHealth {
    /// A bit for each of its latest requests, which is set for one that failed. The lowest is the latest.
    failures: u16,
    dropped: Option<Dropped>,
}

struct Dropped {
    pause: Duration,
    next_trial_at: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ArmChange {
    Dropped,
    Restored,
}

impl ArmHealth {
    pub fn is_dropped(&self) -> bool {
        self.dropped.is_some()
    }

    /// Whether a request may go to it now. For a dropped arm, that request is its trial.
    pub fn take_turn(&mut self, now: Timestamp) -> bool {
        let Some(dropped) = &mut self.dropped else { return true };
        let is_due = now >= dropped.next_trial_at;
        if is_due {
            dropped.pause = (dropped.pause * 2).min(PAUSES[1]);
            dropped.next_trial_at = now + dropped.pause;
        }
        is_due
    }

    pub fn record(&mut self, now: Timestamp, has_failed: bool) -> Option<ArmChange> {
        if self.dropped.is_some() {
            return (!has_failed).then(|| {
                *self = Self::default();
                ArmChange::Restored
            });
        }
        self.failures = self.failures << 1 | u16::from(has_failed);
        let is_failing =
            self.failures.trailing_ones() >= FAILURES_IN_A_ROW || self.failures.count_ones() >= u16::BITS / 2;
        self.dropped = is_failing.then(|| Dropped { pause: PAUSES[0], next_trial_at: now + PAUSES[0] });
        is_failing.then_some(ArmChange::Dropped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_arm_gets_one_trial_at_a_time_until_one_succeeds() {
        let (mut arm, start) = (ArmHealth::default(), Timestamp::UNIX_EPOCH);
        let changes = Vec::from_iter((0..15).map(|number| arm.record(start, number % 2 == 0)));
        assert_eq!(changes.iter().position(Option::is_some), Some(14));
        let trials = Vec::from_iter((0..100).filter(|&second| arm.take_turn(start + Duration::from_secs(second))));
        assert_eq!(trials, [10, 30, 70]);
        assert_eq!([arm.record(start, true), arm.record(start, false)], [None, Some(ArmChange::Restored)]);
        assert!(arm.take_turn(start));
    }
}
