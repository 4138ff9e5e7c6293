//! One run of some traffic against a server.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::background;
use super::server::{Measurement, Server};
use crate::latency::{LatencyRecorder, Summary};
use crate::objective::Objective;
use crate::outcome::Outcome;
use crate::scenario::Scenario;

const MAX_IN_FLIGHT: usize = 10_000;
/// Each one's measurement is kept, for the plots.
const MAX_REQUESTS: usize = 5_000_000;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// A generator that sends later than this share of `slo.first_token` is what is being measured.
const LAG_SHARE: f64 = 0.1;
/// Any timer may be this many seconds late.
const USUAL_LAG: f64 = 0.02;
/// A client that has been refused waits this long, or it would ask as fast as it can.
const REFUSAL_PAUSE: Duration = Duration::from_millis(100);

/// Hears a line about how things stand, about once a second.
pub type Progress<'a> = &'a dyn Fn(&str);

#[derive(Debug, Clone, Serialize)]
pub struct Trial {
    #[serde(flatten)]
    pub summary: Summary,
    pub meets_slo: bool,
    /// How late 99% of requests were sent, at most.
    pub generator_lag_ms: f64,
    pub generator_kept_up: bool,
    /// Though `ignore_eos` was asked for.
    pub short_answers: usize,
    /// They came many tokens to a chunk.
    pub lumpy_answers: usize,
    /// The server's own words for the first failure.
    pub first_error: Option<String>,
    /// Lines of the batch beside it that were answered, each second.
    pub batch_lines_per_second: Option<f64>,
    #[serde(skip)]
    pub outcomes: Vec<Outcome>,
}

/// `hourly_usd` prices the server, in place of its replies' own costs. `stop` ends the test with the requests that have ended.
pub async fn run(
    server: &Arc<Server>,
    scenario: &Scenario,
    hourly_usd: Option<f64>,
    progress: Progress<'_>,
    stop: impl Future,
) -> Result<Trial> {
    let (rates, period) = scenario.traffic.rates(scenario.seconds());
    let is_within = scenario.traffic.concurrency.is_some() || rates.iter().sum::<f64>() * period <= MAX_REQUESTS as f64;
    ensure!(is_within, "this would send over {MAX_REQUESTS} requests; give it a shorter --duration");
    let batch = match &scenario.batch {
        Some(batch) => Some(background::start(server, batch, scenario).await?),
        None => None,
    };
    let mut measurements = Vec::new();
    let ran_its_time = tokio::select! {
        () = send(server, scenario, progress, &mut measurements) => scenario.traffic.requests != Some(measurements.len()),
        _ = stop => false,
    };
    let last_end = measurements
        .iter()
        .map(|measurement| measurement.outcome.due + measurement.outcome.last_token)
        .fold(0.0, f64::max);
    let seconds = if ran_its_time { scenario.seconds() } else { last_end };
    let trial = Trial::of(measurements, scenario.slo, seconds, hourly_usd);
    let batch_lines_per_second = match batch {
        Some(batch) => Some(batch.stop(server).await?),
        None => None,
    };
    ensure!(trial.summary.requests > 0, "no request was due in that time; raise the rate or the duration");
    Ok(Trial { batch_lines_per_second, ..trial })
}

impl Trial {
    pub(super) fn of(
        measurements: Vec<Measurement>,
        objective: Objective,
        duration: f64,
        hourly_usd: Option<f64>,
    ) -> Self {
        let mut lags: Vec<f64> = measurements.iter().map(|measurement| measurement.lag).collect();
        lags.sort_by(f64::total_cmp);
        let lag = lags.get(lags.len() * 99 / 100).copied().unwrap_or(0.0);
        let first_error = measurements.iter().find_map(|measurement| measurement.complaint.clone());
        let count = |is: fn(&&Measurement) -> bool| measurements.iter().filter(is).count();
        let (short_answers, lumpy_answers) =
            (count(|measurement| measurement.is_short), count(|measurement| measurement.is_lumpy));
        let outcomes: Vec<Outcome> = measurements.into_iter().map(|measurement| measurement.outcome).collect();
        let summary = LatencyRecorder::of(objective, &outcomes)
            .summary(duration, |seconds| Some(hourly_usd? * seconds / 3_600.0));
        Self {
            meets_slo: summary.slo_attainment >= objective.attainment,
            generator_lag_ms: lag * 1e3,
            generator_kept_up: lag <= (objective.first_token * LAG_SHARE).max(USUAL_LAG),
            batch_lines_per_second: None,
            short_answers,
            lumpy_answers,
            first_error,
            summary,
            outcomes,
        }
    }
}

/// Each request goes when it is due, whatever has become of the others. With `concurrency`, it is due when a client is free.
pub(super) async fn send(
    server: &Arc<Server>,
    scenario: &Scenario,
    progress: Progress<'_>,
    measurements: &mut Vec<Measurement>,
) {
    let traffic = &scenario.traffic;
    let duration = scenario.seconds();
    let salt = fastrand::u64(..);
    let origin = Instant::now();
    let specs = if traffic.concurrency.is_some() {
        Box::new(traffic.sizes(scenario.seed))
    } else {
        traffic.schedule(scenario.seed, duration)
    };
    let mut specs = specs.take(traffic.requests.unwrap_or(MAX_REQUESTS)).peekable();
    let mut running = JoinSet::new();
    let mut ticks = tokio::time::interval(PROGRESS_INTERVAL);
    let mut missed = 0;
    loop {
        let now = origin.elapsed().as_secs_f64();
        let has_more = specs.peek().is_some() && (traffic.concurrency.is_none() || now < duration);
        let is_free = running.len() < traffic.concurrency.unwrap_or(MAX_IN_FLIGHT);
        let due = traffic.concurrency.map_or(specs.peek().map_or(now, |spec| spec.due), |_| now);
        // A timer takes a millisecond, even for a moment that has come.
        let is_due = async {
            if due > now {
                sleep_until(origin + Duration::from_secs_f64(due)).await;
            }
        };
        tokio::select! {
            () = is_due, if has_more && is_free => {
                let server = Arc::clone(server);
                let is_client = traffic.concurrency.is_some();
                let mut spec = specs.next().unwrap_or_default();
                spec.due = due;
                running.spawn(async move {
                    let measurement = server.ask(&spec, origin, salt).await;
                    if is_client && measurement.outcome.error.is_some() {
                        tokio::time::sleep(REFUSAL_PAUSE).await;
                    }
                    measurement
                });
            }
            Some(Ok(measurement)) = running.join_next() => {
                missed += usize::from(!scenario.slo.is_met(&measurement.outcome));
                measurements.push(measurement);
            }
            _ = ticks.tick(), if has_more || !running.is_empty() => {
                let (ended, in_flight) = (measurements.len(), running.len());
                progress(&format!("{:.0} of {duration:.0} s: {ended} ended, {missed} outside the SLO, {in_flight} in flight", origin.elapsed().as_secs_f64()));
            }
            else => return,
        }
    }
}
