//! Where each worker's memory and time go, and what holds it back.

use std::collections::VecDeque;
use std::time::Duration;

use aloft_policy::fleet::{Machine, since};
use aloft_types::{Activity, CardReading, Limit, Named, WorkerStats};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::layout::Layout;
use super::session::Link;

const WINDOW: Duration = Duration::from_secs(60);
/// A worker that steps for less of its time than this is limited only by the demand.
const BUSY: f64 = 0.8;

/// What a worker has lately said of itself.
pub(super) struct Pulse {
    joined_at: Timestamp,
    /// At most one for each second of the window.
    seconds: VecDeque<(Timestamp, Activity)>,
    kv_pages: Vec<(String, usize)>,
    pub cards: Vec<CardReading>,
}

impl Pulse {
    pub fn new(joined_at: Timestamp) -> Self {
        Self { joined_at, seconds: VecDeque::new(), kv_pages: Vec::new(), cards: Vec::new() }
    }

    pub fn take(&mut self, now: Timestamp, WorkerStats { activity, kv_pages }: WorkerStats) {
        match self.seconds.back_mut() {
            Some((latest, sum)) if latest.as_second() >= now.as_second() => *sum += activity,
            _ => self.seconds.push_back((now, activity)),
        }
        while self.seconds.pop_front_if(|(time, _)| since(*time, now) > WINDOW).is_some() {}
        self.kv_pages = kv_pages;
    }

    pub fn to_json(&self, now: Timestamp) -> Value {
        let mut sum = Activity::default();
        self.seconds.iter().filter(|(time, _)| since(*time, now) <= WINDOW).for_each(|(_, activity)| sum += *activity);
        let busy = sum.prefill + sum.decode;
        let elapsed = since(self.joined_at, now).clamp(Duration::from_millis(1), WINDOW).max(busy);
        let share = |time: Duration| (time.div_duration_f64(elapsed) * 1e3).round() / 1e3;
        let strongest = Limit::ALL.iter().max_by_key(|&&limit| sum.limited[limit as usize]);
        json!({
            "reading": share(sum.prefill),
            "writing": share(sum.decode),
            "idle": share(elapsed - busy),
            "batch": (sum.steps > 0).then(|| (sum.sequences as f64 / sum.steps as f64 * 10.0).round() / 10.0),
            "preemptions": sum.preemptions,
            "limit": strongest.filter(|_| share(busy) >= BUSY).map_or("demand", |limit| limit.name()),
        })
    }
}

/// The parts add up to the budget of one of the worker's devices. Pages that only cache a prefix count as free.
pub(super) fn memory_json(link: &Link, machine: &Machine, layout: &Layout) -> Value {
    let (mut weights, mut scratch, mut kv, mut kv_used) = (0, 0, 0, 0);
    for (slot, allotment) in machine.held().filter_map(|slot| Some((slot, link.allotments.get(&slot)?))) {
        let is_own =
            |(id, _): &&(String, usize)| layout.versions[slot].as_ref().is_some_and(|version| version.id == *id);
        let pages = link.pulse.kv_pages.iter().find(is_own).map_or(0, |(_, pages)| allotment.kv_pages.min(*pages));
        (weights, scratch) = (weights + allotment.footprint.weights, scratch + allotment.footprint.scratch);
        (kv, kv_used) = (kv + allotment.kv_bytes(), kv_used + pages as u64 * allotment.footprint.kv_page);
    }
    json!({
        "weights_bytes": weights,
        "scratch_bytes": scratch,
        "kv_used_bytes": kv_used,
        "kv_free_bytes": kv - kv_used,
        "unassigned_bytes": link.device.memory_bytes.saturating_sub(weights + scratch + kv),
    })
}
