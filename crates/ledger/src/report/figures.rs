//! The sums in a report, and the ratios that follow from them.

use std::ops::AddAssign;
use std::time::Duration;

use aloft_types::NanoUsd;

use crate::Measures;

const MILLION: u64 = 1_000_000;

/// What some requests did and cost.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Figures {
    pub measures: Measures,
    /// Their used cost, and their share of the idle.
    pub allocated: NanoUsd,
    /// An estimate: the tokens that were spared, at the price of those that were prefilled.
    pub prefix_saving: NanoUsd,
}

/// What some machines cost, and how much of that was used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Bill {
    pub machine_time: Duration,
    pub used_time: Duration,
    pub useful_tokens: u64,
    pub billed: NanoUsd,
    pub used: NanoUsd,
    pub unallocated: NanoUsd,
}

impl Figures {
    pub fn used(&self) -> NanoUsd {
        NanoUsd(self.measures.used_nano_usd)
    }

    pub fn tokens(&self) -> u64 {
        self.measures.input_tokens + self.measures.output_tokens
    }

    /// For each request that was answered. Like the three below, it includes idle time.
    pub fn per_request(&self) -> Option<NanoUsd> {
        per(self.allocated, 1, self.measures.requests - self.measures.failures)
    }

    pub fn per_million_tokens(&self) -> Option<NanoUsd> {
        per(self.allocated, MILLION, self.tokens())
    }

    pub fn per_million_input_tokens(&self) -> Option<NanoUsd> {
        per(self.allocated_to_input(), MILLION, self.measures.input_tokens)
    }

    pub fn per_million_output_tokens(&self) -> Option<NanoUsd> {
        per(NanoUsd(self.allocated.0 - self.allocated_to_input().0), MILLION, self.measures.output_tokens)
    }

    pub fn used_per_million_tokens(&self) -> Option<NanoUsd> {
        per(self.used(), MILLION, self.tokens())
    }

    fn allocated_to_input(&self) -> NanoUsd {
        self.allocated.share(self.measures.input_nano_usd, self.measures.used_nano_usd)
    }
}

fn per(cost: NanoUsd, unit: u64, count: u64) -> Option<NanoUsd> {
    (count > 0).then(|| cost.share(unit, count))
}

impl AddAssign for Figures {
    fn add_assign(&mut self, other: Self) {
        self.measures += other.measures;
        self.allocated.0 += other.allocated.0;
        self.prefix_saving.0 += other.prefix_saving.0;
    }
}

impl Bill {
    pub fn idle(&self) -> NanoUsd {
        NanoUsd(self.billed.0 - self.used.0)
    }

    /// The share of the bill that was used; or of the time, where there is no price.
    pub fn utilization(&self) -> f64 {
        match self.billed.0 {
            0 if self.machine_time.is_zero() => 0.0,
            0 => self.used_time.div_duration_f64(self.machine_time).min(1.0),
            billed => self.used.0 as f64 / billed as f64,
        }
    }

    /// For each machine, over all the time that it ran.
    pub fn useful_tokens_per_second(&self) -> f64 {
        if self.machine_time.is_zero() { 0.0 } else { self.useful_tokens as f64 / self.machine_time.as_secs_f64() }
    }
}

impl AddAssign for Bill {
    fn add_assign(&mut self, other: Self) {
        self.machine_time += other.machine_time;
        self.used_time += other.used_time;
        self.useful_tokens += other.useful_tokens;
        self.billed.0 += other.billed.0;
        self.used.0 += other.used.0;
        self.unallocated.0 += other.unallocated.0;
    }
}
