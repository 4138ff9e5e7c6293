//! Sharing the time for which an upstream server is busy among its requests, by the work that each caused.
//!
//! The server does not say where its time went. So its busy time accrues unclaimed, and a request that ends claims the
//! part that its work is of all the work under way. The claims never add up to more than the busy time.

use std::time::Duration;

use aloft_types::DeviceTime;
use jiff::Timestamp;

use crate::time::since;

/// The work of an output token, in prompt tokens. It is about the ratio of hosted APIs' prices.
const OUTPUT_TOKEN_WORK: f64 = 4.0;

pub struct BusyTime {
    /// When a request last came or went.
    changed_at: Timestamp,
    unclaimed: Duration,
    in_flight: u32,
    /// The sums of those of the requests in flight.
    estimated_prompt_tokens: usize,
    ages: Duration,
}

/// One request's time on the server.
pub struct Stay {
    entered_at: Timestamp,
    estimated_prompt_tokens: usize,
}

impl BusyTime {
    pub fn new(now: Timestamp) -> Self {
        Self {
            changed_at: now,
            unclaimed: Duration::ZERO,
            in_flight: 0,
            estimated_prompt_tokens: 0,
            ages: Duration::ZERO,
        }
    }

    pub fn enter(&mut self, now: Timestamp, estimated_prompt_tokens: usize) -> Stay {
        self.advance(now);
        self.in_flight += 1;
        self.estimated_prompt_tokens += estimated_prompt_tokens;
        Stay { entered_at: self.changed_at, estimated_prompt_tokens }
    }

    /// The share of a request that had this many tokens computed. It is at most the request's own time.
    pub fn leave(&mut self, now: Timestamp, stay: Stay, prefill_tokens: usize, output_tokens: usize) -> DeviceTime {
        self.advance(now);
        let age = since(stay.entered_at, self.changed_at);
        self.in_flight -= 1;
        self.estimated_prompt_tokens -= stay.estimated_prompt_tokens;
        self.ages = self.ages.saturating_sub(age);

        let output_work = output_tokens as f64 * OUTPUT_TOKEN_WORK;
        let own_work = prefill_tokens as f64 + output_work;
        let mut share = Duration::ZERO;
        if own_work > 0.0 && !age.is_zero() {
            // The requests of one batch decode at one pace, so this one's pace tells how far the others have come.
            let other_work = self.estimated_prompt_tokens as f64 + output_work * self.ages.div_duration_f64(age);
            share = self.unclaimed.mul_f64(own_work / (own_work + other_work)).min(self.unclaimed).min(age);
        }
        self.unclaimed = if self.in_flight == 0 { Duration::ZERO } else { self.unclaimed - share };
        let output = share.mul_f64(output_work / own_work.max(1.0)).min(share);
        DeviceTime { input: share - output, output, prefill_tokens, ..DeviceTime::default() }
    }

    /// `None` while it has a request.
    pub fn idle_for(&self, now: Timestamp) -> Option<Duration> {
        (self.in_flight == 0).then(|| since(self.changed_at, now))
    }

    fn advance(&mut self, now: Timestamp) {
        let elapsed = since(self.changed_at, now);
        if self.in_flight > 0 {
            self.unclaimed += elapsed;
            self.ages += elapsed * self.in_flight;
        }
        self.changed_at = self.changed_at.max(now);
    }
}
