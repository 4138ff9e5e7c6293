//! A burst is over before a machine can boot, so demand that keeps coming back is kept ready for.

use super::forecast::Forecast;
use crate::throughput::Tokens;

/// A burst begins when the rate grows by this factor, and ends when it shrinks by it.
const SWING: f64 = 2.0;
/// One is remembered for this many boot times, and for at most an hour.
const MEMORY_BOOTS: f64 = 15.0;
const MAX_MEMORY_SECONDS: f64 = 3_600.0;

#[derive(Default)]
pub(super) struct Bursts {
    /// Each one's peak, and its age in seconds. Highest first.
    past: Vec<(Tokens, f64)>,
    has_ended: bool,
    /// The highest rate in the burst under way, or the lowest since the last.
    extreme: f64,
    /// Of the burst under way, over a shorter time.
    peak: Tokens,
}

impl Bursts {
    /// `boot_seconds` leaves out what a request may wait anyway.
    pub fn update(&mut self, elapsed: f64, rates: &Forecast, boot_seconds: f64) {
        self.past.iter_mut().for_each(|(_, age)| *age += elapsed);
        self.past.retain(|(_, age)| *age < (boot_seconds * MEMORY_BOOTS).min(MAX_MEMORY_SECONDS));
        let rate = rates.recent.total();
        self.peak = self.peak.zip(rates.brief, f64::max);
        if self.has_ended && rate > self.extreme * SWING {
            (self.has_ended, self.extreme, self.peak) = (false, rate, rates.brief);
        } else if !self.has_ended && rate < self.extreme / SWING {
            self.past.insert(self.past.partition_point(|(peak, _)| peak.total() > self.peak.total()), (self.peak, 0.0));
            (self.has_ended, self.extreme) = (true, rate);
        } else {
            self.extreme = if self.has_ended { self.extreme.min(rate) } else { self.extreme.max(rate) };
        }
    }

    /// The peak that has been reached twice. One burst alone is no pattern.
    pub fn expected(&self) -> Tokens {
        self.past.get(1).map(|(peak, _)| *peak).unwrap_or_default()
    }
}
