//! Where a worker's time has lately gone, and what held it back.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use aloft_policy::since;
use aloft_types::{Activity, GpuReading, Limit, Named, WorkerStats};
use aloft_wire::admin::TimeUse;
use jiff::Timestamp;

const WINDOW: Duration = Duration::from_secs(60);
/// A worker that steps for less of its time than this is limited only by the demand.
const BUSY: f64 = 0.8;

pub(super) struct StatsWindow {
    joined_at: Timestamp,
    /// At most one for each second of the window.
    seconds: VecDeque<(Timestamp, Activity)>,
    /// Each of the worker's engines reports its own models. Those that hold no pages are left out.
    kv_pages: HashMap<String, usize>,
    pub gpus: Vec<GpuReading>,
}

impl StatsWindow {
    pub fn new(joined_at: Timestamp) -> Self {
        Self { joined_at, seconds: VecDeque::new(), kv_pages: HashMap::new(), gpus: Vec::new() }
    }

    pub fn add(&mut self, now: Timestamp, stats: Option<WorkerStats>, gpus: Option<Vec<GpuReading>>) {
        if let Some(WorkerStats { activity, kv_pages }) = stats {
            match self.seconds.back_mut() {
                Some((latest, sum)) if latest.as_second() >= now.as_second() => *sum += activity,
                _ => self.seconds.push_back((now, activity)),
            }
            while self.seconds.pop_front_if(|(time, _)| since(*time, now) > WINDOW).is_some() {}
            self.kv_pages.extend(kv_pages);
            self.kv_pages.retain(|_, pages| *pages > 0);
        }
        if let Some(gpus) = gpus {
            self.gpus = gpus;
        }
    }

    /// The pages that a version's sequences hold.
    pub fn kv_pages(&self, version: &str) -> usize {
        self.kv_pages.get(version).copied().unwrap_or(0)
    }

    pub fn time_use(&self, now: Timestamp) -> TimeUse {
        let mut sum = Activity::default();
        for (_, activity) in self.seconds.iter().filter(|(time, _)| since(*time, now) <= WINDOW) {
            sum += *activity;
        }
        let busy = sum.prefill + sum.decode;
        let elapsed = since(self.joined_at, now).clamp(Duration::from_millis(1), WINDOW).max(busy);
        let share = |time: Duration| (time.div_duration_f64(elapsed) * 1e3).round() / 1e3;
        let strongest = Limit::ALL.iter().max_by_key(|&&limit| sum.limited[limit as usize]);
        TimeUse {
            prefill: share(sum.prefill),
            decode: share(sum.decode),
            idle: share(elapsed - busy),
            batch: (sum.steps > 0).then(|| (sum.sequences as f64 / sum.steps as f64 * 10.0).round() / 10.0),
            preemptions: sum.preemptions,
            limit: strongest.filter(|_| share(busy) >= BUSY).map_or("demand", |limit| limit.name()).into(),
        }
    }
}
