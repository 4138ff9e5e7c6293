//! Correcting a profile, so that simulations of a sweep's trials are as slow as the trials were.
//!
//! The probes take seconds, and miss what a gateway spends under load. The trials take minutes. Prefill and decode are
//! corrected apart, since traffic of other lengths will mix them differently.

use super::trial::Trial;
use crate::latency::Summary;
use crate::profile::{Profile, Slowdown};
use crate::scenario::Scenario;
use crate::simulate::capacity::on_one_worker;

/// The trials may correct the probes by at most this factor.
const MAX_CORRECTION: f64 = 2.0;
const PRECISION: f64 = 1.005;
/// Each factor changes what the other must be, so they are sought in turn.
const ROUNDS: usize = 3;

pub fn calibrated<'a>(profile: &Profile, trials: impl Iterator<Item = (Scenario, &'a Trial)>) -> Profile {
    let sound: Vec<_> = trials.filter(|(_, trial)| trial.generator_kept_up && trial.summary.failed == 0).collect();
    // Where requests queue, TTFT says more of decode than of prefill.
    let unqueued: Vec<_> = sound.iter().filter(|(_, trial)| trial.meets_slo).cloned().collect();
    let factor_for =
        |trials: &[(Scenario, &Trial)], figure: fn(&Summary) -> Option<f64>, slowdown: &dyn Fn(f64) -> Slowdown| {
            let excess = |factor: f64, (scenario, trial): &(Scenario, &Trial)| {
                let simulated = on_one_worker(scenario, &profile.slowed(slowdown(factor)))?;
                Some((figure(&simulated)? / figure(&trial.summary)?).ln())
            };
            let is_too_slow = |factor: f64| trials.iter().filter_map(|trial| excess(factor, trial)).sum::<f64>() > 0.0;
            (!trials.is_empty()).then(|| bisect(is_too_slow))
        };
    let latency = |summary: &Summary| Some(summary.latency_ms?.mean);
    let ttft = |summary: &Summary| Some(summary.first_token_ms?.p50);

    let both = factor_for(&sound, latency, &|factor| Slowdown { prefill: factor, decode: factor }).unwrap_or(1.0);
    let mut best = Slowdown { prefill: both, decode: both };
    for _ in 0..ROUNDS {
        let Some(prefill) = factor_for(&unqueued, ttft, &|prefill| Slowdown { prefill, ..best }) else { break };
        let decode = factor_for(&sound, latency, &|decode| Slowdown { prefill, decode }).unwrap_or(best.decode);
        best = Slowdown { prefill, decode };
    }
    profile.slowed(best)
}

fn bisect(is_too_slow: impl Fn(f64) -> bool) -> f64 {
    let [mut low, mut high] = [1.0 / MAX_CORRECTION, MAX_CORRECTION];
    while high > low * PRECISION {
        let middle = (low * high).sqrt();
        if is_too_slow(middle) {
            high = middle;
        } else {
            low = middle;
        }
    }
    low
}
