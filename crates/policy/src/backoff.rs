use std::time::Duration;

use jiff::Timestamp;

/// A pause that doubles with each failure in a row.
#[derive(Debug, Clone, Default)]
pub struct Backoff {
    pub failures: u32,
    until: Timestamp,
    reason: String,
}

impl Backoff {
    pub const LAUNCH: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(300)];
    pub const LOAD: [Duration; 2] = [Duration::from_secs(30), Duration::from_secs(3600)];

    /// Failures within one pause count once: they come of attempts that were made together.
    pub fn fail(&mut self, now: Timestamp, [first, longest]: [Duration; 2], reason: &str) {
        if self.reason(now).is_none() {
            self.until = now + (first * (1 << self.failures.min(16))).min(longest);
            self.failures += 1;
        }
        self.reason = reason.into();
    }

    /// Until something has gone right.
    pub fn latest_failure(&self) -> Option<&str> {
        (self.failures > 0).then_some(&self.reason)
    }

    /// `None` once the pause is over.
    pub fn reason(&self, now: Timestamp) -> Option<&str> {
        (self.failures > 0 && now < self.until).then_some(&self.reason)
    }
}
