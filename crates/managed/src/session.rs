//! The jobs on one running engine: their tokens, and their shares of its time.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use aloft_types::model::Speed;
use aloft_types::protocol::{Ending, Report, Sequence, SequenceId, TokenBytes, Update};
use aloft_types::{Activity, EngineCapacity, Limit};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::busy_clock::BusyClock;
use crate::driver::{Driver, Job};
use crate::meter;
use crate::probe::FIRST_JOB;
use crate::progress::{JobId, Progress, Reporter, Step, Work};

/// Work that is heard of within this of other work belongs to the same step. An ending waits as long, so that its job's
/// last share comes before it.
const STEP_WINDOW: Duration = Duration::from_millis(1);
/// Past this share of the KV cache, sequences that wait are taken to wait for it.
const FULL_KV_CACHE: f64 = 0.95;

/// A running engine, as its session needs it.
pub struct Running {
    pub driver: Arc<dyn Driver>,
    pub speed: Speed,
    pub capacity: EngineCapacity,
    pub progress: UnboundedSender<Progress>,
    pub clock: Arc<BusyClock>,
    pub devices: Range<usize>,
}

/// Dropping it aborts its jobs.
pub struct Session {
    engine: Running,
    jobs: HashMap<JobId, LiveJob>,
    next_job: JobId,
    /// The busy clock's reading at the end of the last step, while there are jobs.
    charged_until: Option<Duration>,
    /// What has been heard since then.
    work: Vec<Work>,
    endings: Vec<(JobId, Ending)>,
    step_closes_at: Option<Instant>,
    activity: Activity,
    /// As the engine last reported it, if it does.
    kv_usage: Option<f64>,
    failure: Option<String>,
}

struct LiveJob {
    sequence: SequenceId,
    /// `None` until the engine has begun on it.
    kv_tokens: Option<usize>,
    _task: AbortOnDropHandle<()>,
}

impl Session {
    pub fn new(engine: Running) -> Self {
        Self {
            engine,
            jobs: HashMap::new(),
            next_job: FIRST_JOB,
            charged_until: None,
            work: Vec::new(),
            endings: Vec::new(),
            step_closes_at: None,
            activity: Activity::default(),
            kv_usage: None,
            failure: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Why the engine can run no more jobs, once one has found that out.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// When to call [`Self::close_step`].
    pub fn step_closes_at(&self) -> Option<Instant> {
        self.step_closes_at
    }

    pub fn start(&mut self, sequence: Sequence, vocabulary: Option<Arc<TokenBytes>>) {
        let Running { driver, progress, clock, devices, .. } = &self.engine;
        if self.charged_until.is_none() {
            clock.enter(devices.clone());
            self.charged_until = Some(clock.read(devices.clone()));
        }
        let (id, sequence_id) = (self.next_job, sequence.id);
        self.next_job += 1;
        let (driver, mut reporter) = (Arc::clone(driver), Reporter::new(id, progress.clone()));
        let task = tokio::spawn(async move {
            match driver.run(&Job { id, sequence, vocabulary }, &mut reporter).await {
                Ok(reason) => reporter.end(Ending::Finished(reason)),
                // A dead engine's server can linger, and would use up the request's attempts at once.
                Err(Ending::ReplicaFault(problem)) if driver.client().is_down().await => {
                    reporter.engine_is_down(problem)
                }
                Err(ending) => reporter.end(ending),
            }
        });
        self.jobs.insert(id, LiveJob { sequence: sequence_id, kv_tokens: None, _task: AbortOnDropHandle::new(task) });
    }

    /// A job that has begun, and has the engine to itself, pays for the step that it cuts short.
    pub fn cancel(&mut self, sequence: SequenceId, report: &mut Report) {
        let Some((&job, _)) = self.jobs.iter().find(|(_, job)| job.sequence == sequence) else { return };
        if self.jobs.len() == 1 && self.work.is_empty() {
            self.work.push(Work { job, ..Work::default() });
        }
        self.endings.push((job, Ending::Cancelled));
        self.close_step(report);
    }

    pub fn end_all(&mut self, ending: &Ending, report: &mut Report) {
        self.endings.extend(self.jobs.keys().map(|&job| (job, ending.clone())));
        self.close_step(report);
    }

    /// Returns whether it shows that the engine is working.
    pub fn hear(&mut self, progress: Progress, report: &mut Report) -> bool {
        let is_work = !matches!(progress, Progress::Ended(..) | Progress::Down(_));
        match progress {
            Progress::Output(job, update) => report.extend(self.jobs.get(&job).map(|job| (job.sequence, update))),
            Progress::Work(work) => {
                self.add(work, report);
                self.step_closes_at.get_or_insert_with(|| Instant::now() + STEP_WINDOW);
            }
            Progress::Step(Step { work, kv_usage, preemptions }) => {
                work.into_iter().for_each(|work| self.add(work, report));
                self.kv_usage = kv_usage;
                self.activity.preemptions += preemptions;
                self.charge(report);
            }
            Progress::Ended(job, ending) => {
                self.endings.push((job, ending));
                self.step_closes_at.get_or_insert_with(|| Instant::now() + STEP_WINDOW);
            }
            Progress::Down(problem) => _ = self.failure.get_or_insert(problem),
        }
        is_work
    }

    pub fn close_step(&mut self, report: &mut Report) {
        self.step_closes_at = None;
        self.charge(report);
        for (job, ending) in self.endings.drain(..) {
            report.extend(self.jobs.remove(&job).map(|job| (job.sequence, Update::Ended(ending))));
        }
        if self.jobs.is_empty() {
            self.rest();
        }
    }

    /// The steps since the last call, and the share of the KV cache that sequences hold now.
    pub fn take_stats(&mut self) -> (Activity, f64) {
        (std::mem::take(&mut self.activity), self.kv_usage())
    }

    fn add(&mut self, work: Work, report: &mut Report) {
        if let Some(job) = self.jobs.get_mut(&work.job) {
            if job.kv_tokens.is_none() {
                report.push((job.sequence, Update::Started { cached_tokens: work.cached }));
            }
            *job.kv_tokens.get_or_insert(0) += work.cached + work.prefill + work.decode;
        }
        // The work of a job that has been cancelled still takes its share, which the others must not pay.
        if work.prefill + work.decode > 0 {
            self.work.push(work);
        }
    }

    /// Shares the time since the last step among the work since then.
    fn charge(&mut self, report: &mut Report) {
        let work = std::mem::take(&mut self.work);
        let Some(since) = self.charged_until.filter(|_| !work.is_empty()) else { return };
        let now = self.engine.clock.read(self.engine.devices.clone());
        let time = now - since;
        self.charged_until = Some(now);

        let mut step = Activity { steps: 1, sequences: work.len() as u64, ..Activity::default() };
        step.limited[self.limit(&work) as usize] = time;
        for (work, share) in work.iter().zip(meter::share(time, &work, self.engine.speed)) {
            step.prefill += share.input;
            step.decode += share.output;
            let is_begun = |job: &&LiveJob| job.kv_tokens.is_some();
            report.extend(self.jobs.get(&work.job).filter(is_begun).map(|job| (job.sequence, Update::Used(share))));
        }
        self.activity += step;
    }

    fn limit(&self, work: &[Work]) -> Limit {
        let Running { speed, capacity, .. } = &self.engine;
        let tokens: usize = work.iter().map(|work| work.prefill + work.decode).sum();
        match self.jobs.len() > work.len() {
            true if work.len() >= capacity.batch_sequences => Limit::BatchSize,
            true if self.kv_usage() > FULL_KV_CACHE => Limit::KvCache,
            _ if speed.per_input_token * (tokens as u32) < speed.per_output_token => Limit::Bandwidth,
            _ => Limit::Compute,
        }
    }

    fn kv_usage(&self) -> f64 {
        let counted = || {
            let tokens: usize = self.jobs.values().filter_map(|job| job.kv_tokens).sum();
            tokens as f64 / self.engine.capacity.kv_tokens.max(1) as f64
        };
        self.kv_usage.unwrap_or_else(counted).clamp(0.0, 1.0)
    }

    fn rest(&mut self) {
        self.kv_usage = None;
        if self.charged_until.take().is_some() {
            self.engine.clock.leave(self.engine.devices.clone());
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.rest();
    }
}
