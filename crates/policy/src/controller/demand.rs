//! The traffic that one model is to be ready for.
//!
//! Background work is left out, since it runs in the time that other work leaves. Batches are in `batches.rs`.

use std::time::Duration;

use jiff::Timestamp;

use super::bursts::Bursts;
use super::forecast::Forecast;
use super::headroom::Headroom;
use crate::load_report::ModelLoad;
use crate::throughput::Traffic;
use crate::time::since;

/// Rates are averaged over a third of the boot time, within these bounds.
const WINDOW_SECONDS: [f64; 2] = [10.0, 30.0];
/// A backlog is to be gone within this many boot times.
const BACKLOG_BOOTS: f64 = 2.0;
/// A step in the load makes both a steep trend and a backlog. Together they may ask for this much of the present rate.
const MAX_OVERSHOOT: f64 = 1.3;
/// The size of a running sequence is averaged over this.
const SIZE_WINDOW_SECONDS: f64 = 120.0;

pub(super) struct Demand {
    pub traffic: Traffic,
    /// From the router's latest report.
    pub load: ModelLoad,
    /// Since when there has always been a request waiting past the TTFT target.
    pub late_since: Option<Timestamp>,
    /// How long a new machine takes to help.
    pub horizon: Duration,
    pub headroom: Headroom,
    forecast: Forecast,
    bursts: Bursts,
    measured_at: Timestamp,
}

impl Demand {
    pub fn new(now: Timestamp) -> Self {
        Self {
            traffic: Traffic::default(),
            load: ModelLoad::default(),
            late_since: None,
            horizon: Duration::ZERO,
            headroom: Headroom::default(),
            forecast: Forecast::default(),
            bursts: Bursts::default(),
            measured_at: now,
        }
    }

    pub fn update(&mut self, now: Timestamp, load: ModelLoad, boot: Duration, ttft_target: Duration) {
        let elapsed = since(self.measured_at, now).as_secs_f64();
        self.measured_at = now;
        self.horizon = boot.max(ttft_target);
        let ahead = self.horizon.as_secs_f64();
        let window = (ahead / 3.0).clamp(WINDOW_SECONDS[0], WINDOW_SECONDS[1]);

        let forecast = self.forecast.update(&load.activity, elapsed, window, ahead);
        self.bursts.update(elapsed, &self.forecast, boot.saturating_sub(ttft_target).as_secs_f64());
        // The start of one more burst is no trend.
        let arriving = if self.expects_bursts() { self.forecast.recent } else { forecast };
        let clearing_seconds = (ahead * BACKLOG_BOOTS).max(window);
        let wanted = arriving.zip(load.backlog, |rate, backlog| rate + backlog / clearing_seconds);
        // A backlog whose arrivals have stopped must still be cleared.
        let limit = self
            .forecast
            .recent
            .zip(load.backlog, |recent, backlog| (recent * MAX_OVERSHOOT).max(backlog / clearing_seconds));
        let rate = wanted.zip(limit, f64::min);
        self.traffic.rate = rate.zip(self.bursts.expected(), f64::max);

        if load.running_sequences > 0 {
            let size = load.running_kv_tokens / load.running_sequences as f64;
            let known = self.traffic.sequence_tokens.get_or_insert(size);
            *known += (size - *known) * (1.0 - (-elapsed / SIZE_WINDOW_SECONDS).exp());
        }
        self.headroom.update(elapsed, load.activity.started, load.activity.started_late);
        self.late_since = load.is_late.then(|| self.late_since.unwrap_or(now));
        self.load = load;
    }

    /// Whether there was a request at the latest tick, or just before it.
    pub fn is_active(&self) -> bool {
        self.load.requests > 0 || self.load.activity.has_served
    }

    pub fn expects_bursts(&self) -> bool {
        self.bursts.expected().total() > 0.0
    }
}
