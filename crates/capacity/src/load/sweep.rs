//! The highest rate at which a server meets the SLO, and what holds it there.

use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;

use super::calibration::calibrated;
use super::probe::{self, most_at_once};
use super::server::Server;
use super::trial::{Progress, Trial, send};
use crate::outcome::Outcome;
use crate::profile::Profile;
use crate::scenario::Scenario;
use crate::simulate::engine::throughput;

const MAX_TRIALS: usize = 8;
/// The first rate, as a share of what the profile says a worker could finish.
const FIRST_SHARE: f64 = 0.6;
const STRIDE: f64 = 1.5;
/// It stops once a rate that fails is within this of one that passes.
const PRECISION: f64 = 1.15;
/// Prompts that wait this many times longer than their prefill takes are being held back.
const HELD_BACK: f64 = 1.6;

/// What a profile has that cannot be seen from outside.
#[derive(Clone, Copy)]
pub struct Settings {
    pub batch_tokens: usize,
    pub paced_step_ms: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct Sweep {
    /// The requests a second that were sent in the fastest trial to meet the SLO.
    pub max_rate: Option<f64>,
    /// `None` if no trial failed.
    pub limit: Option<Limit>,
    pub explanation: String,
    pub profile: Profile,
    /// Slowest first.
    pub trials: Vec<Trial>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Prefill,
    Decode,
    KvMemory,
    Generator,
    /// Requests failed, rather than being slow.
    Errors,
}

impl Sweep {
    pub fn best(&self) -> Option<&Trial> {
        self.trials.iter().rfind(|trial| trial.meets_slo && trial.generator_kept_up)
    }
}

pub async fn sweep(
    server: &Arc<Server>,
    scenario: &Scenario,
    Settings { batch_tokens, paced_step_ms }: Settings,
    hourly_usd: Option<f64>,
    progress: Progress<'_>,
) -> Result<Sweep> {
    let usual_prompt = scenario.traffic.sizes(0).take(100).map(|spec| spec.input_tokens).sum::<usize>() / 100;
    let mut profile = probe::profile(server, usual_prompt, batch_tokens, progress).await?;
    profile.paced_step_ms = paced_step_ms;
    let mut rate = throughput(&scenario.traffic, &profile, scenario.seed) * FIRST_SHARE;
    let (mut passing, mut failing, mut trials) = (None, None::<f64>, Vec::new());
    while trials.len() < MAX_TRIALS
        && passing.zip(failing).is_none_or(|(passing, failing): (f64, f64)| failing > passing * PRECISION)
    {
        let (steady, heading) =
            (at_rate(scenario, rate), format!("trial {} at about {rate:.2} a second", trials.len() + 1));
        let mut measurements = Vec::new();
        send(server, &steady, &|line| progress(&format!("{heading}, {line}")), &mut measurements).await;
        let trial = Trial::of(measurements, scenario.slo, steady.seconds(), hourly_usd);
        if trial.summary.requests == 0 {
            break;
        }
        if trial.meets_slo && trial.generator_kept_up {
            passing = Some(rate);
        } else {
            failing = Some(rate);
        }
        trials.push((rate, trial));
        rate = match (passing, failing) {
            (Some(passing), Some(failing)) => (passing * failing).sqrt(),
            (Some(_), None) => rate * STRIDE,
            _ => rate / STRIDE,
        };
    }
    trials.sort_by(|a, b| a.0.total_cmp(&b.0));
    let diagnosis = trials
        .iter()
        .find(|(rate, _)| Some(*rate) == failing)
        .map(|(_, trial)| diagnose(trial, scenario, &mut profile));
    let otherwise = if trials.is_empty() {
        "no request was due in a trial; give it a longer --duration"
    } else {
        "every rate that was tried met the SLO"
    };
    let (limit, explanation) =
        diagnosis.map_or((None, otherwise.into()), |(limit, explanation)| (Some(limit), explanation));
    let profile = calibrated(&profile, trials.iter().map(|(rate, trial)| (at_rate(scenario, *rate), trial)));
    let sweep = Sweep {
        max_rate: None,
        limit,
        explanation,
        profile,
        trials: trials.into_iter().map(|(_, trial)| trial).collect(),
    };
    Ok(Sweep { max_rate: sweep.best().map(|trial| trial.summary.offered_per_second), ..sweep })
}

fn at_rate(scenario: &Scenario, rate: f64) -> Scenario {
    let traffic = scenario.traffic.steady(rate);
    let duration = scenario.duration.unwrap_or(60.0).min(traffic.own_duration().unwrap_or(f64::INFINITY));
    Scenario { duration: Some(duration), traffic, ..scenario.clone() }
}

/// From the slowest trial that failed. A KV cache that is found full goes into the profile.
fn diagnose(trial: &Trial, scenario: &Scenario, profile: &mut Profile) -> (Limit, String) {
    let summary = &trial.summary;
    if !trial.generator_kept_up {
        return (
            Limit::Generator,
            format!(
                "the load generator, which sent requests {:.0} ms late; give it a machine of its own",
                trial.generator_lag_ms
            ),
        );
    } else if summary.failed * 2 > summary.requests - summary.within_slo {
        return (
            Limit::Errors,
            format!(
                "errors: {} requests failed, such as with: {}",
                summary.failed,
                trial.first_error.as_deref().unwrap_or_default()
            ),
        );
    }
    let answered = || trial.outcomes.iter().filter(|outcome| outcome.error.is_none());
    let quickest = answered().map(|outcome| outcome.first_token).reduce(f64::min);
    if let Some(quickest) = quickest.filter(|&quickest| quickest > scenario.slo.first_token) {
        return (Limit::Prefill, format!("prefill: even the quickest first token took {:.1} ms", quickest * 1e3));
    }
    let streams = most_at_once(answered(), |_| 1);
    let uncached = |outcome: &Outcome| outcome.input_tokens.saturating_sub(outcome.cached_tokens);
    let prefill_seconds: f64 =
        answered().map(|outcome| profile.prefill_seconds(outcome.cached_tokens, uncached(outcome))).sum();
    let shared_steps: usize =
        answered().map(|outcome| uncached(outcome).div_ceil(profile.chunk_beside(streams)) + 1).sum();
    let tokens = most_at_once(answered(), |outcome| {
        outcome.input_tokens - outcome.cached_tokens.min(outcome.input_tokens) + outcome.output_tokens
    });
    let expected_wait = prefill_seconds
        + shared_steps as f64 * profile.decode_seconds(streams, tokens as f64)
        + summary.requests as f64 * profile.overhead_ms / 1e3;
    let is_late = answered().any(|outcome| outcome.first_token > scenario.slo.first_token);
    let share = prefill_seconds / covered(answered().map(|outcome| (outcome.due, outcome.due + outcome.last_token)));

    let is_held_back = is_late
        && covered(answered().map(|outcome| (outcome.due, outcome.due + outcome.first_token)))
            > expected_wait * HELD_BACK;
    if is_held_back && streams * 10 < profile.batch_sequences * 9 {
        profile.kv_tokens = Some(tokens);
        (
            Limit::KvMemory,
            format!(
                "KV memory: prompts waited for prefill beside at most {streams} answers, which held about {tokens} tokens"
            ),
        )
    } else if is_held_back {
        (Limit::Decode, format!("decode: prompts waited for prefill while the batch was full, at {streams} sequences"))
    } else if share >= 0.5 || is_late {
        (
            Limit::Prefill,
            format!("prefill: computing prompts took {:.0}% of the worker's busy time", share.min(1.0) * 100.0),
        )
    } else {
        (
            Limit::Decode,
            format!(
                "decode: generating up to {streams} answers at once took {:.0}% of the worker's busy time",
                (1.0 - share) * 100.0
            ),
        )
    }
}

/// The time that lies within at least one span.
fn covered(spans: impl Iterator<Item = (f64, f64)>) -> f64 {
    let mut spans: Vec<_> = spans.collect();
    spans.sort_by(|a, b| a.0.total_cmp(&b.0));
    spans
        .iter()
        .fold((0.0, 0.0_f64), |(total, end), span| (total + (span.1 - span.0.max(end)).max(0.0), end.max(span.1)))
        .0
}
