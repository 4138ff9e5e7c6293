//! The figures that sum up many requests, measured or simulated.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::objective::Objective;
use crate::outcome::Outcome;

/// Further kinds of error are counted together.
const MAX_ERROR_KINDS: usize = 20;

pub struct LatencyRecorder {
    objective: Objective,
    /// Microseconds.
    spreads: [Histogram<u64>; 3],
    summary: Summary,
    cost_usd: Option<f64>,
    last_end: f64,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Summary {
    pub requests: u64,
    pub failed: u64,
    pub within_slo: u64,
    pub slo_attainment: f64,
    /// From the start to the last answer, and at least the time for which requests were sent.
    pub seconds: f64,
    pub offered_per_second: f64,
    pub requests_per_second: f64,
    pub goodput_per_second: f64,
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub input_tokens_per_second: f64,
    pub output_tokens_per_second: f64,
    pub first_token_ms: Option<Spread>,
    pub per_token_ms: Option<Spread>,
    pub latency_ms: Option<Spread>,
    /// Over prompts and answers together.
    pub usd_per_million_tokens: Option<f64>,
    pub errors: BTreeMap<String, u64>,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Spread {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl LatencyRecorder {
    pub fn new(objective: Objective) -> Self {
        let spreads = [(); 3].map(|()| Histogram::new(3).expect("three figures are within its range"));
        Self { objective, spreads, summary: Summary::default(), cost_usd: None, last_end: 0.0 }
    }

    pub fn of<'a>(objective: Objective, outcomes: impl IntoIterator<Item = &'a Outcome>) -> Self {
        let mut recorder = Self::new(objective);
        for outcome in outcomes {
            recorder.add(outcome);
        }
        recorder
    }

    pub fn add(&mut self, outcome: &Outcome) {
        let summary = &mut self.summary;
        summary.requests += 1;
        if let Some(error) = &outcome.error {
            let is_listed = summary.errors.len() < MAX_ERROR_KINDS || summary.errors.contains_key(error);
            *summary.errors.entry(if is_listed { error.clone() } else { "others".into() }).or_default() += 1;
            summary.failed += 1;
            return;
        }
        summary.within_slo += u64::from(self.objective.is_met(outcome));
        summary.input_tokens += outcome.input_tokens as u64;
        summary.cached_tokens += outcome.cached_tokens as u64;
        summary.output_tokens += outcome.output_tokens as u64;
        self.cost_usd = outcome.cost_usd.map(|cost| cost + self.cost_usd.unwrap_or(0.0)).or(self.cost_usd);
        self.last_end = self.last_end.max(outcome.due + outcome.last_token);
        let times = [Some(outcome.first_token), outcome.per_token(), Some(outcome.last_token)];
        for (spread, time) in self.spreads.iter_mut().zip(times) {
            if let Some(time) = time {
                _ = spread.record((time * 1e6) as u64);
            }
        }
    }

    pub fn requests(&self) -> u64 {
        self.summary.requests
    }

    pub fn misses(&self) -> u64 {
        self.summary.requests - self.summary.within_slo
    }

    /// Requests were sent for `duration`. A bill, if there is one, stands in for the replies' own costs.
    pub fn summary(&self, duration: f64, bill: impl FnOnce(f64) -> Option<f64>) -> Summary {
        let counts = &self.summary;
        let seconds = duration.max(self.last_end);
        let rate = |count: u64| count as f64 / seconds;
        let tokens = counts.input_tokens + counts.output_tokens;
        let [first_token_ms, per_token_ms, latency_ms] = self.spreads.each_ref().map(|spread| {
            let at = |share| spread.value_at_quantile(share) as f64 / 1e3;
            (!spread.is_empty()).then(|| Spread {
                mean: spread.mean() / 1e3,
                p50: at(0.5),
                p90: at(0.9),
                p99: at(0.99),
                max: at(1.0),
            })
        });
        Summary {
            slo_attainment: if counts.requests == 0 { 0.0 } else { counts.within_slo as f64 / counts.requests as f64 },
            seconds,
            offered_per_second: counts.requests as f64 / duration,
            requests_per_second: rate(counts.requests - counts.failed),
            goodput_per_second: rate(counts.within_slo),
            input_tokens_per_second: rate(counts.input_tokens),
            output_tokens_per_second: rate(counts.output_tokens),
            first_token_ms,
            per_token_ms,
            latency_ms,
            usd_per_million_tokens: bill(seconds)
                .or(self.cost_usd)
                .filter(|_| tokens > 0)
                .map(|usd| usd * 1e6 / tokens as f64),
            ..counts.clone()
        }
    }
}
