//! A burst is over before a machine can boot, so capacity is kept in reserve for bursts that keep coming back.

use std::collections::VecDeque;

use super::forecast::Forecast;
use super::headroom::Bridge;
use super::tuning;
use crate::throughput::Tokens;

#[derive(Default)]
pub(super) struct Bursts {
    /// Each one's peak, and its age in seconds. Highest first.
    past: Vec<(Tokens, f64)>,
    /// Those younger than this are recent.
    memory_seconds: f64,
    has_ended: bool,
    /// The highest level in the burst under way, or the lowest since the last.
    extreme: f64,
    /// Of the burst under way.
    peak: Tokens,
    /// The latest samples of the rate, and the seconds since the last was taken.
    samples: VecDeque<Tokens>,
    sample_age: f64,
    /// The rate up to which a machine would have cost less than the fallback.
    break_even: Tokens,
}

impl Bursts {
    /// `boot_seconds` leaves out what a request may wait anyway.
    pub fn update(&mut self, elapsed: f64, rates: &Forecast, boot_seconds: f64, bridge: Option<Bridge>) {
        self.memory_seconds = (boot_seconds * tuning::BURST_MEMORY_BOOTS).min(tuning::MAX_BURST_MEMORY);
        self.past.iter_mut().for_each(|(_, age)| *age += elapsed);
        self.past.retain(|(_, age)| *age < self.memory_seconds * tuning::FREQUENT_BURST_MEMORIES);
        let level = rates.recent.total();
        self.peak = self.peak.zip(rates.brief, f64::max);
        if self.has_ended && level > self.extreme * tuning::BURST_SWING {
            (self.has_ended, self.extreme, self.peak) = (false, level, rates.brief);
        } else if !self.has_ended && level < self.extreme / tuning::BURST_SWING {
            self.past.insert(self.past.partition_point(|(peak, _)| peak.total() > self.peak.total()), (self.peak, 0.0));
            (self.has_ended, self.extreme) = (true, level);
        } else {
            self.extreme = if self.has_ended { self.extreme.min(level) } else { self.extreme.max(level) };
        }

        self.sample_age += elapsed;
        if let Some(bridge) = bridge.filter(|_| self.sample_age >= tuning::BURST_SAMPLE_INTERVAL) {
            self.sample(rates.brief, bridge);
        }
    }

    /// One burst alone is no pattern.
    pub fn is_bursty(&self) -> bool {
        self.recent().nth(1).is_some()
    }

    /// The peak that has lately been reached twice. Where bursts are frequent, the highest of a longer time.
    pub fn reserve(&self, is_bridged: bool) -> Tokens {
        let are_frequent = self.is_bursty() && self.past.len() as f64 >= tuning::FREQUENT_BURSTS;
        let peak = if are_frequent { self.past[0].0 } else { self.recent().nth(1).unwrap_or_default() };
        if is_bridged { peak.zip(self.break_even, f64::min) } else { peak }
    }

    fn recent(&self) -> impl Iterator<Item = Tokens> {
        let memory_seconds = self.memory_seconds.max(self.latest_gap().unwrap_or(0.0) * tuning::BURST_MEMORY_GAPS);
        self.past.iter().filter(move |(_, age)| *age < memory_seconds).map(|(peak, _)| *peak)
    }

    /// Between the last two bursts, if they were close enough to make a pattern.
    fn latest_gap(&self) -> Option<f64> {
        let ages = || self.past.iter().map(|&(_, age)| age);
        let latest = ages().reduce(f64::min)?;
        let gap = ages().filter(|&age| age > latest).reduce(f64::min)? - latest;
        (gap < self.memory_seconds).then_some(gap)
    }

    /// A machine pays for itself if it is needed for a larger share of the time than its price is of the fallback's.
    fn sample(&mut self, rate: Tokens, bridge: Bridge) {
        self.sample_age = 0.0;
        self.samples.push_front(rate);
        self.samples.truncate((self.memory_seconds / tuning::BURST_SAMPLE_INTERVAL) as usize);
        let mut highest_first = Vec::from(self.samples.clone());
        highest_first.sort_by(|a, b| b.total().total_cmp(&a.total()));
        let rank = highest_first.len() as f64 * bridge.machine / bridge.its_tokens;
        self.break_even = highest_first.get(rank as usize).copied().unwrap_or_default();
    }
}
