use std::time::Duration;

use jiff::Timestamp;

/// A limit for each minute. It refills evenly, and holds at most one minute's worth.
pub struct Bucket {
    limit: f64,
    /// Below zero after a request that took more than was set aside for it.
    level: f64,
    updated: Timestamp,
}

/// A bucket, as OpenAI's `x-ratelimit-*` headers describe it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allowance {
    pub limit: u64,
    pub remaining: u64,
    /// Until it is full again.
    pub reset: Duration,
}

impl Bucket {
    pub fn new(per_minute: u64, now: Timestamp) -> Self {
        Self { limit: per_minute as f64, level: per_minute as f64, updated: now }
    }

    pub fn limit(&self) -> u64 {
        self.limit as u64
    }

    /// How long until it holds `amount`. `None` if it does now.
    pub fn wait_for(&mut self, now: Timestamp, amount: u64) -> Option<Duration> {
        self.add(now, 0.0);
        let missing = amount as f64 - self.level;
        (missing > 0.0).then(|| Duration::from_millis((missing * 60_000.0 / self.limit).ceil() as u64))
    }

    /// A clock that steps back refills nothing.
    pub fn add(&mut self, now: Timestamp, amount: f64) {
        let elapsed = now.duration_since(self.updated).as_secs_f64().max(0.0);
        let refilled = self.limit.min(self.level + elapsed * self.limit / 60.0);
        (self.level, self.updated) = (self.limit.min(refilled + amount), now);
    }

    pub fn allowance(&mut self, now: Timestamp) -> Allowance {
        let reset = self.wait_for(now, self.limit()).unwrap_or_default();
        Allowance { limit: self.limit(), remaining: self.level as u64, reset }
    }
}
