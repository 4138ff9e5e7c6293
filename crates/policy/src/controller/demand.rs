//! The traffic that one model is to be ready for.
//!
//! Background work is left out, since it runs in the time that other work leaves. Batches are in `batches.rs`.

use std::time::Duration;

use jiff::Timestamp;

use super::bursts::Bursts;
use super::forecast::Forecast;
use super::headroom::{Bridge, Headroom};
use super::season::Season;
use super::service::Service;
use super::tuning;
use crate::load_report::ModelLoad;
use crate::throughput::{Tokens, Traffic};
use crate::time::since;

pub(super) struct Demand {
    pub traffic: Traffic,
    /// From the router's latest report.
    pub load: ModelLoad,
    /// Since when there has always been a request waiting past the TTFT target.
    pub late_since: Option<Timestamp>,
    /// How long a new machine takes to help.
    pub horizon: Duration,
    /// The replicas that its schedule asks for within that time.
    pub scheduled: usize,
    pub headroom: Headroom,
    pub season: Season,
    forecast: Forecast,
    bursts: Bursts,
    /// Two terms of the control law.
    burst_reserve: Tokens,
    seasonal: Tokens,
    /// When a request last went to its fallback for want of room.
    bridged_at: Timestamp,
    measured_at: Timestamp,
}

impl Demand {
    pub fn new(now: Timestamp) -> Self {
        Self {
            traffic: Traffic::default(),
            load: ModelLoad::default(),
            late_since: None,
            horizon: Duration::ZERO,
            scheduled: 0,
            headroom: Headroom::default(),
            season: Season::new(now),
            forecast: Forecast::default(),
            bursts: Bursts::default(),
            burst_reserve: Tokens::default(),
            seasonal: Tokens::default(),
            bridged_at: Timestamp::MIN,
            measured_at: now,
        }
    }

    /// A model's next version will have the same clients.
    pub fn inherit(&mut self, earlier: &Self) {
        (self.headroom, self.season) = (earlier.headroom.clone(), earlier.season.clone());
    }

    pub fn update(
        &mut self,
        now: Timestamp,
        load: ModelLoad,
        service: &Service,
        boot: Duration,
        bridge: Option<Bridge>,
    ) {
        let elapsed = since(self.measured_at, now).as_secs_f64();
        self.measured_at = now;
        self.horizon = boot.max(service.slo.first_token);
        let ahead = self.horizon.as_secs_f64();
        let window = (ahead / 3.0).clamp(tuning::LEAST_WINDOW, tuning::MOST_WINDOW);

        let level_and_trend = self.forecast.update(&load, elapsed, window, ahead);
        self.bursts.update(elapsed, &self.forecast, boot.saturating_sub(service.slo.first_token).as_secs_f64(), bridge);
        self.season.record(now, load.activity.arrived_tokens);
        (self.burst_reserve, self.seasonal, self.scheduled) = if service.is_current {
            let seasonal = self.season.forecast(now, self.horizon);
            (self.bursts.reserve(bridge.is_some()), seasonal, service.schedule.minimum(now..now + self.horizon))
        } else {
            Default::default()
        };

        let level = self.forecast.recent;
        // The start of one more burst is no trend.
        let arriving = if self.bursts.is_bursty() { level } else { level_and_trend };
        let backlog = load.backlog.times(1.0 / (ahead * tuning::BACKLOG_BOOTS).max(window));
        // A backlog whose arrivals have stopped must still be cleared.
        let overshoot_limit = level.times(tuning::MAX_OVERSHOOT).zip(backlog, f64::max);
        let reactive = arriving.zip(backlog, |rate, backlog| rate + backlog).zip(overshoot_limit, f64::min);
        self.traffic.rate = reactive.zip(self.burst_reserve, f64::max).zip(self.seasonal, f64::max);

        if load.running_sequences > 0 {
            let size = load.running_kv_tokens / load.running_sequences as f64;
            let known = self.traffic.sequence_tokens.get_or_insert(size);
            *known += (size - *known) * (1.0 - (-elapsed / tuning::SIZE_WINDOW).exp());
        }
        self.headroom.update(elapsed, &load.activity, bridge);
        self.late_since = load.is_late.then(|| self.late_since.unwrap_or(now));
        if load.activity.bridged > 0 {
            self.bridged_at = now;
        }
        self.load = load;
    }

    /// What is arriving now, with no forecast.
    pub fn level(&self) -> Traffic {
        Traffic { rate: self.forecast.recent, ..self.traffic }
    }

    /// Whether there was a request at the latest tick, or just before it.
    pub fn is_active(&self) -> bool {
        self.load.requests > 0 || self.load.activity.has_served || self.is_turning_away()
    }

    /// Whether requests have lately gone to the fallback for want of room.
    pub fn is_turning_away(&self) -> bool {
        self.bridged_at > self.measured_at - Duration::from_secs_f64(tuning::MOST_WINDOW)
    }

    /// Whether a burst or a seasonal rise is expected.
    pub fn expects_more(&self) -> bool {
        self.burst_reserve.total() + self.seasonal.total() > 0.0
    }

    /// For a decision's reason, where the rate is not that of the requests now arriving.
    pub fn cause(&self) -> &'static str {
        let rate = self.traffic.rate.total();
        if self.seasonal.total() >= rate {
            " for the rise that came at this time on earlier days"
        } else if self.burst_reserve.total() >= rate {
            " for its next burst"
        } else {
            ""
        }
    }
}
