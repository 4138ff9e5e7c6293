use std::fmt;
use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const NANOS_PER_UNIT: f64 = 1e9;
const NANOSECONDS_PER_HOUR: u128 = 3_600_000_000_000;

/// Billionths of a dollar. Money is an integer so that sums are exact.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NanoUsd(pub u64);

impl NanoUsd {
    pub const MAX_USD: f64 = 1e9;

    /// `None` unless `usd` is from 0 to [`Self::MAX_USD`].
    pub fn from_usd(usd: f64) -> Option<Self> {
        (0.0..=Self::MAX_USD).contains(&usd).then_some(Self((usd * NANOS_PER_UNIT).round() as u64))
    }

    /// This amount times `part / whole`, rounded down. Nothing of a `whole` of zero.
    #[must_use]
    pub fn share(self, part: u64, whole: u64) -> Self {
        let exact = (u128::from(self.0) * u128::from(part)).checked_div(whole.into()).unwrap_or(0);
        Self(exact.try_into().unwrap_or(u64::MAX))
    }

    pub fn usd(self) -> f64 {
        self.0 as f64 / NANOS_PER_UNIT
    }

    pub fn usd_per_million(self, tokens: usize) -> Option<f64> {
        (tokens > 0).then(|| (self.0 as f64 * 1e6 / tokens as f64).round() / NANOS_PER_UNIT)
    }
}

/// Dollars for people to read: whole cents, or three significant digits of an amount under a dollar.
impl fmt::Display for NanoUsd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = self.0.checked_ilog10().map_or(2, |digits| 11usize.saturating_sub(digits as usize).clamp(2, 9));
        let text = format!("{:.decimals$}", self.usd());
        let shortest = text.len() - (decimals - 2);
        write!(f, "${}", &text[..text.trim_end_matches('0').len().max(shortest)])
    }
}

/// A machine's time, by what it went on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceTime {
    /// Prefill.
    pub input: Duration,
    /// Decode.
    pub output: Duration,
    /// The prompt tokens that were prefilled in that time.
    pub prefill_tokens: usize,
    /// The guesses that speculation had checked in that time, and those of them that were right.
    #[serde(default)]
    pub drafted_tokens: usize,
    #[serde(default)]
    pub accepted_tokens: usize,
}

impl DeviceTime {
    pub fn total(self) -> Duration {
        self.input + self.output
    }
}

impl AddAssign for DeviceTime {
    fn add_assign(&mut self, other: Self) {
        self.input += other.input;
        self.output += other.output;
        self.prefill_tokens += other.prefill_tokens;
        self.drafted_tokens += other.drafted_tokens;
        self.accepted_tokens += other.accepted_tokens;
    }
}

/// What one machine costs for an hour.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct HourlyRate(pub NanoUsd);

impl HourlyRate {
    pub const MAX_USD: f64 = 1e6;

    /// `None` unless `usd` is from 0 to [`Self::MAX_USD`].
    pub fn from_usd(usd: f64) -> Option<Self> {
        NanoUsd::from_usd(usd).filter(|_| usd <= Self::MAX_USD).map(Self)
    }

    pub fn usd(self) -> f64 {
        self.0.usd()
    }

    /// The cost of this much of the machine's time, rounded once, half up.
    pub fn cost(self, time: Duration) -> NanoUsd {
        let exact = time.as_nanos().saturating_mul(self.0.0.into());
        let rounded = exact.saturating_add(NANOSECONDS_PER_HOUR / 2) / NANOSECONDS_PER_HOUR;
        NanoUsd(rounded.try_into().unwrap_or(u64::MAX))
    }
}

/// What an upstream charges for a million tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TokenPrices {
    pub input: NanoUsd,
    /// For the prompt tokens that it reports as cached. `None` if they cost the same as the others.
    pub cached_input: Option<NanoUsd>,
    pub output: NanoUsd,
}

impl TokenPrices {
    /// `cached_tokens` are some of the `input_tokens`. Rounded once, half up.
    pub fn cost(self, input_tokens: usize, cached_tokens: usize, output_tokens: usize) -> NanoUsd {
        let charges = [
            (self.input, input_tokens.saturating_sub(cached_tokens)),
            (self.cached_input.unwrap_or(self.input), cached_tokens),
            (self.output, output_tokens),
        ];
        let exact: u128 = charges.iter().map(|(price, tokens)| u128::from(price.0) * *tokens as u128).sum();
        NanoUsd(((exact + 500_000) / 1_000_000).try_into().unwrap_or(u64::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cost_is_time_times_rate_rounded_once() {
        let rate = HourlyRate::from_usd(0.10).unwrap();
        assert_eq!(rate.cost(Duration::from_secs(3600)), NanoUsd(100_000_000));
        assert_eq!(rate.cost(Duration::from_secs(1)), NanoUsd(27_778));
        assert_eq!(rate.cost(Duration::from_nanos(17_999)), NanoUsd(0));
        assert_eq!(rate.cost(Duration::from_nanos(18_000)), NanoUsd(1));
    }

    #[test]
    fn a_rate_is_finite_and_not_negative() {
        for usd in [-0.01, f64::NAN, f64::INFINITY, 2e6] {
            assert_eq!(HourlyRate::from_usd(usd), None);
        }
    }

    #[test]
    fn amounts_read_well_at_any_size() {
        let shown = [0, 7, 27_778, 100_000_000, 123_456_789, 200_004_000_000].map(|nanos| NanoUsd(nanos).to_string());
        assert_eq!(shown, ["$0.00", "$0.000000007", "$0.0000278", "$0.10", "$0.123", "$200.00"]);
    }

    #[test]
    fn price_per_million_needs_tokens() {
        assert_eq!(NanoUsd(5_000).usd_per_million(50), Some(0.1));
        assert_eq!(NanoUsd(5_000).usd_per_million(0), None);
    }
}
