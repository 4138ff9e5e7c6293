//! How much of a machine a model's traffic wants: device time, KV memory, and relief from a late queue.
//!
//! Background work is left out. It runs in the time that other work leaves. Batches are in `chores.rs`.

use std::time::Duration;

use aloft_types::Priority;
use aloft_types::model::Speed;
use jiff::Timestamp;

use super::headroom::Headroom;
use super::{Fleet, Service, since};
use crate::pace::Ratio;

/// Rates are averaged over a third of the boot time, within these bounds.
const WINDOW_SECONDS: [f64; 2] = [10.0, 30.0];
/// The trend is the gap between that average and one this many times longer.
const TREND_WINDOWS: f64 = 4.0;
/// A sudden step looks like a steep trend, so the forecast is held to this much of the present.
const MAX_GROWTH: f64 = 1.5;
/// The time that a machine has left for batches is averaged over this.
const BUSY_WINDOW_SECONDS: f64 = 300.0;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Tokens {
    pub read: f64,
    pub written: f64,
}

pub(super) struct Demand {
    /// Tokens a second, as they will be when a machine launched now is ready.
    flow: Tokens,
    kv_tokens: f64,
    /// At every priority, but for batches' lines.
    pub jobs: usize,
    /// These two count every job.
    pub running: usize,
    pub unstarted: usize,
    /// A job has ended since the latest tick. One that no tick saw needed a replica all the same.
    pub just_served: bool,
    /// There was a job at the latest tick, or just before it.
    pub active: bool,
    /// Of the oldest job that has no machine.
    pub homeless_since: Option<Timestamp>,
    /// Since when there has always been a job waiting past the `slo`.
    pub late_since: Option<Timestamp>,
    /// How long a new machine takes to help.
    pub horizon: Duration,
    /// The share of prompts that the prefix cache lacks.
    pub uncached: Ratio,
    /// The share of their estimated length that answers really have.
    pub fill: Ratio,
    pub headroom: Headroom,
    arrived: Tokens,
    recent: Tokens,
    earlier: Tokens,
    measured_at: Timestamp,
}

/// The whole of a model's demand, in machines.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Shares {
    pub time: f64,
    pub memory: f64,
}

/// One model's jobs at one moment.
#[derive(Clone, Default)]
struct Census {
    jobs: usize,
    running: usize,
    unstarted: usize,
    homeless_since: Option<Timestamp>,
    backlog: Tokens,
    kv_tokens: f64,
    late: bool,
}

impl Fleet {
    pub(super) fn measure_demand(&mut self, now: Timestamp) {
        let elapsed = since(std::mem::replace(&mut self.ticked_at, now), now).as_secs_f64();
        for machine in self.machines.values_mut() {
            for (&model, replica) in machine.replicas.iter().filter(|(_, replica)| !replica.is_empty()) {
                self.pools[machine.contract.pool].models[model].speed = Some(replica.speed());
            }
            let worked = std::mem::take(&mut machine.worked).as_secs_f64();
            machine.busy = machine.busy * (-elapsed / BUSY_WINDOW_SECONDS).exp() + worked / BUSY_WINDOW_SECONDS;
        }
        let mut censuses = vec![Census::default(); self.models.len()];
        for job in self.jobs.values() {
            let census = &mut censuses[job.ask.model];
            census.running += usize::from(job.waiting_since.is_none());
            census.unstarted += usize::from(job.waiting_since.is_some());
            if job.ask.is_chore {
                continue;
            }
            census.jobs += 1;
            if job.seat.is_none() {
                census.homeless_since = census.homeless_since.into_iter().chain(job.waiting_since).min();
            }
            if job.ask.priority != Priority::Background {
                census.kv_tokens += job.expected.read + job.expected.written;
                if let Some(waiting_since) = job.waiting_since {
                    census.backlog = census.backlog.zip(job.expected, |sum, tokens| sum + tokens);
                    census.late |= since(waiting_since, now) > self.models[job.ask.model].service.slo.first_token;
                }
            }
        }
        for (index, (model, census)) in self.models.iter_mut().zip(censuses).enumerate() {
            let rentable =
                self.pools.iter().filter(|pool| pool.settings.provider.rents() && pool.shape.rooms[index].is_some());
            let boot = rentable.map(|pool| pool.expected_boot()).min().unwrap_or_default();
            model.demand.update(now, &census, boot.max(model.service.slo.first_token));
        }
    }
}

impl Demand {
    pub fn new(now: Timestamp) -> Self {
        Self {
            flow: Tokens::default(),
            kv_tokens: 0.0,
            jobs: 0,
            running: 0,
            unstarted: 0,
            just_served: false,
            active: false,
            homeless_since: None,
            late_since: None,
            horizon: Duration::ZERO,
            uncached: Ratio::seeded(1.0),
            fill: Ratio::seeded(0.5),
            headroom: Headroom::default(),
            arrived: Tokens::default(),
            recent: Tokens::default(),
            earlier: Tokens::default(),
            measured_at: now,
        }
    }

    pub fn add(&mut self, tokens: Tokens) {
        self.arrived = self.arrived.zip(tokens, |sum, tokens| sum + tokens);
    }

    fn update(&mut self, now: Timestamp, census: &Census, horizon: Duration) {
        let (elapsed, ahead) = (since(self.measured_at, now).as_secs_f64(), horizon.as_secs_f64());
        let window = (ahead / 3.0).clamp(WINDOW_SECONDS[0], WINDOW_SECONDS[1]);
        let arrived = std::mem::take(&mut self.arrived);
        let average =
            |rate: Tokens, window: f64| rate.zip(arrived, |rate, new| rate * (-elapsed / window).exp() + new / window);
        (self.recent, self.earlier) = (average(self.recent, window), average(self.earlier, window * TREND_WINDOWS));

        // On a steady ramp each average lags by its own window, which gives the slope.
        let reach = (window + ahead) / (window * (TREND_WINDOWS - 1.0));
        let forecast = self.recent.zip(self.earlier, |recent, earlier| {
            (recent + (recent - earlier) * reach).clamp(recent, recent * MAX_GROWTH)
        });
        // A backlog that will be gone before a new machine is ready is no reason to launch one.
        self.flow = forecast.zip(census.backlog, |rate, backlog| rate + backlog / ahead.max(window));
        self.kv_tokens += (census.kv_tokens - self.kv_tokens) * (1.0 - (-elapsed / window).exp());
        self.headroom.update(elapsed);
        self.late_since = census.late.then(|| self.late_since.unwrap_or(now));
        (self.jobs, self.homeless_since) = (census.jobs, census.homeless_since);
        (self.running, self.unstarted) = (census.running, census.unstarted);
        self.active = std::mem::take(&mut self.just_served) || census.jobs > 0;
        (self.horizon, self.measured_at) = (horizon, now);
    }

    /// Until a model's speed is known, one machine is taken to be enough.
    pub fn shares(&self, service: &Service, speed: Option<Speed>, kv_tokens: usize) -> Shares {
        let time = speed.map_or(0.0, |speed| self.flow.device_seconds(service, speed));
        Shares { time, memory: self.kv_tokens / kv_tokens as f64 }
    }

    /// For the present mix of prompts and answers.
    pub fn seconds_per_token(&self, service: &Service, speed: Speed) -> f64 {
        let mix = if self.flow.written > 0.0 { self.flow } else { Tokens { read: 1.0, written: 1.0 } };
        mix.device_seconds(service, speed) / (mix.read + mix.written)
    }
}

impl Service {
    /// On hardware that cannot keep the `slo` even for one stream, more machines would not help.
    pub(super) fn step_limit_seconds(&self, alone_seconds: f64) -> f64 {
        self.slo.per_token.as_secs_f64().max(alone_seconds * 2.0)
    }
}

impl Tokens {
    /// In the largest batches that keep the `slo`. Time spent busy would not do: a single stream keeps
    /// a machine busy, and leaves nearly all of it free.
    pub fn device_seconds(self, service: &Service, speed: Speed) -> f64 {
        let (alone, each) = (speed.per_output_token.as_secs_f64(), speed.per_input_token.as_secs_f64());
        let batch = (1.0 + (service.step_limit_seconds(alone) - alone) / each).min(service.seats as f64);
        self.read * each + self.written * (alone + (batch - 1.0) * each) / batch
    }

    fn zip(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self { read: combine(self.read, other.read), written: combine(self.written, other.written) }
    }
}
