//! How much of a machine a model's traffic wants: device time in the batches that fit, and relief from a late queue.
//!
//! Background work is left out. It runs in the time that other work leaves. Batches are in `chores.rs`.

use std::time::Duration;

use aloft_types::Priority;
use aloft_types::model::Speed;
use jiff::Timestamp;

use super::bursts::Bursts;
use super::forecast::Forecast;
use super::headroom::Headroom;
use super::supply::PoolState;
use super::{Fleet, Service, since};
use crate::pace::Ratio;

/// Rates are averaged over a third of the boot time, within these bounds.
const WINDOW_SECONDS: [f64; 2] = [10.0, 30.0];
/// A backlog is to be gone within this many boot times.
const BACKLOG_BOOTS: f64 = 2.0;
/// The size of a running sequence is averaged over this.
const SIZE_WINDOW_SECONDS: f64 = 120.0;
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
    /// The KV memory of a sequence that is running, on average.
    sequence_tokens: Option<f64>,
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
    pub unassigned_since: Option<Timestamp>,
    /// Since when there has always been a job waiting past the `slo`.
    pub late_since: Option<Timestamp>,
    /// How long a new machine takes to help.
    pub horizon: Duration,
    /// The share of prompts that the prefix cache lacks.
    pub uncached: Ratio,
    /// The share of their estimated length that answers really have.
    pub fill: Ratio,
    pub headroom: Headroom,
    pub forecast: Forecast,
    bursts: Bursts,
    measured_at: Timestamp,
}

/// The whole of a model's demand, on machines of one kind.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct RequiredReplicas {
    pub machines: f64,
    /// The KV cache is what keeps its batches small.
    pub is_held_by_memory: bool,
}

/// One model's jobs at one moment.
#[derive(Clone, Default)]
struct Census {
    jobs: usize,
    running: usize,
    unstarted: usize,
    unassigned_since: Option<Timestamp>,
    backlog: Tokens,
    /// Of the live jobs that are running.
    sequences: usize,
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
            if job.ask.is_batch_line {
                continue;
            }
            census.jobs += 1;
            if job.seat.is_none() {
                census.unassigned_since = census.unassigned_since.into_iter().chain(job.waiting_since).min();
            }
            if job.ask.priority != Priority::Background {
                if let Some(waiting_since) = job.waiting_since {
                    census.backlog = census.backlog.zip(job.expected, |sum, tokens| sum + tokens);
                    census.late |= since(waiting_since, now) > self.models[job.ask.model].service.slo.first_token;
                } else {
                    census.sequences += job.ask.sequences;
                    census.kv_tokens += job.expected.read + job.expected.written;
                }
            }
        }
        for (index, (model, census)) in self.models.iter_mut().zip(censuses).enumerate() {
            let rentable =
                self.pools.iter().filter(|pool| pool.settings.provider.rents() && pool.shape.rooms[index].is_some());
            // A pool that has never been needed says nothing beside one that has.
            let quickest = rentable.min_by_key(|pool| (pool.boot.is_none(), pool.boot));
            let boot = quickest.map(PoolState::expected_boot).unwrap_or_default();
            model.demand.update(now, &census, boot, model.service.slo.first_token);
        }
    }
}

impl Demand {
    pub fn new(now: Timestamp) -> Self {
        Self {
            flow: Tokens::default(),
            sequence_tokens: None,
            jobs: 0,
            running: 0,
            unstarted: 0,
            just_served: false,
            active: false,
            unassigned_since: None,
            late_since: None,
            horizon: Duration::ZERO,
            uncached: Ratio::seeded(1.0),
            fill: Ratio::seeded(0.5),
            headroom: Headroom::default(),
            forecast: Forecast::default(),
            bursts: Bursts::default(),
            measured_at: now,
        }
    }

    fn update(&mut self, now: Timestamp, census: &Census, boot: Duration, first_token: Duration) {
        let horizon = boot.max(first_token);
        let (elapsed, ahead) = (since(self.measured_at, now).as_secs_f64(), horizon.as_secs_f64());
        let window = (ahead / 3.0).clamp(WINDOW_SECONDS[0], WINDOW_SECONDS[1]);
        let forecast = self.forecast.update(elapsed, window, ahead);
        self.bursts.update(elapsed, &self.forecast, boot.saturating_sub(first_token).as_secs_f64());
        // The start of one more burst is no trend.
        let rate = if self.expects_bursts() { self.forecast.recent } else { forecast };
        let rate = rate.zip(census.backlog, |rate, backlog| rate + backlog / (ahead * BACKLOG_BOOTS).max(window));
        self.flow = rate.zip(self.bursts.expected(), f64::max);
        if census.sequences > 0 {
            let size = census.kv_tokens / census.sequences as f64;
            let known = self.sequence_tokens.get_or_insert(size);
            *known += (size - *known) * (1.0 - (-elapsed / SIZE_WINDOW_SECONDS).exp());
        }
        self.headroom.update(elapsed);
        self.late_since = census.late.then(|| self.late_since.unwrap_or(now));
        (self.jobs, self.unassigned_since) = (census.jobs, census.unassigned_since);
        (self.running, self.unstarted) = (census.running, census.unstarted);
        self.active = std::mem::take(&mut self.just_served) || census.jobs > 0;
        (self.horizon, self.measured_at) = (horizon, now);
    }

    /// Until a model's speed is known, one machine is taken to be enough.
    pub fn share(&self, service: &Service, speed: Option<Speed>, kv_tokens: usize) -> RequiredReplicas {
        let Some(speed) = speed else { return RequiredReplicas::default() };
        // On average, half a sequence's worth of a full cache is too little for the next.
        let held = self.sequence_tokens.map_or(f64::INFINITY, |size| (kv_tokens as f64 / size - 0.5).max(1.0));
        let batch = service.largest_batch(speed);
        RequiredReplicas {
            machines: self.flow.seconds_in_batches_of(batch.min(held), speed),
            is_held_by_memory: held < batch,
        }
    }

    pub fn expects_bursts(&self) -> bool {
        self.bursts.expected().total() > 0.0
    }

    /// How long a full machine takes to work through a queue of this many prompt tokens, with their answers.
    pub fn queue_seconds(
        &self,
        service: &Service,
        speed: Speed,
        kv_tokens: usize,
        pending_prefill_tokens: usize,
    ) -> f64 {
        self.share(service, Some(speed), kv_tokens).machines * pending_prefill_tokens as f64
            / self.flow.read.max(f64::MIN_POSITIVE)
    }

    /// For the present mix of prompts and answers.
    pub fn seconds_per_token(&self, service: &Service, speed: Speed) -> f64 {
        let mix = if self.flow.written > 0.0 { self.flow } else { Tokens { read: 1.0, written: 1.0 } };
        mix.device_seconds(service, speed) / mix.total()
    }
}

impl RequiredReplicas {
    /// On machines that each have this many devices.
    pub fn over(self, devices: usize) -> Self {
        Self { machines: self.machines / devices as f64, ..self }
    }
}

impl Service {
    /// On hardware that cannot keep the `slo` even for one stream, more machines would not help.
    pub(super) fn step_limit_seconds(&self, alone_seconds: f64) -> f64 {
        self.slo.per_token.as_secs_f64().max(alone_seconds * 2.0)
    }

    fn largest_batch(&self, speed: Speed) -> f64 {
        let (alone, each) = (speed.per_output_token.as_secs_f64(), speed.per_input_token.as_secs_f64());
        (1.0 + (self.step_limit_seconds(alone) - alone) / each).min(self.seats as f64)
    }
}

impl Tokens {
    /// In the largest batches that keep the `slo`. Time spent busy would not do: a single stream keeps
    /// a machine busy, and leaves nearly all of it free.
    pub fn device_seconds(self, service: &Service, speed: Speed) -> f64 {
        self.seconds_in_batches_of(service.largest_batch(speed), speed)
    }

    fn seconds_in_batches_of(self, batch: f64, speed: Speed) -> f64 {
        let (alone, each) = (speed.per_output_token.as_secs_f64(), speed.per_input_token.as_secs_f64());
        self.read * each + self.written * (alone + (batch - 1.0) * each) / batch
    }

    pub fn total(self) -> f64 {
        self.read + self.written
    }

    pub fn zip(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self { read: combine(self.read, other.read), written: combine(self.written, other.written) }
    }
}
