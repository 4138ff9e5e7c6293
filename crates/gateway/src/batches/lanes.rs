//! Whose line goes next. A workload's batches for one model take turns by their deadlines.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// Of the lines that one lane has in hand, as text.
const MAX_BYTES: usize = 16 << 20;

/// A batch's deadline and id.
type Rank = (Timestamp, String);

/// A workload and a model.
type Key = (String, String);

#[derive(Default)]
pub struct Lanes(Mutex<HashMap<Key, Arc<Mutex<Lane>>>>);

#[derive(Default)]
struct Lane {
    lines: usize,
    bytes: usize,
    /// The batches that have lines to start.
    queue: BTreeMap<Rank, Arc<Notify>>,
}

/// A batch's place in a lane, until it is dropped.
pub struct Turn {
    lane: Arc<Mutex<Lane>>,
    rank: Rank,
    /// Something may have changed.
    pub changed: Arc<Notify>,
}

/// One line's, until it is dropped.
pub struct Place {
    lane: Arc<Mutex<Lane>>,
    bytes: usize,
}

impl Lanes {
    pub fn join(&self, workload: &str, model: &str, rank: Rank) -> Turn {
        let mut lanes = self.0.lock();
        lanes.retain(|_, lane| Arc::strong_count(lane) > 1);
        let (lane, changed) =
            (Arc::clone(lanes.entry((workload.into(), model.into())).or_default()), Arc::<Notify>::default());
        lane.lock().queue.insert(rank.clone(), Arc::clone(&changed));
        Turn { lane, rank, changed }
    }

    /// Whether a batch has to wait for one that is due sooner.
    pub fn is_behind(&self, batch: &str) -> bool {
        self.0.lock().values().any(|lane| lane.lock().queue.keys().skip(1).any(|(_, id)| id == batch))
    }
}

impl Turn {
    pub fn is_first(&self) -> bool {
        self.lane.lock().queue.keys().next() == Some(&self.rank)
    }

    /// Whether the lane has fewer than `lines`, and memory for another.
    pub fn has_room(&self, lines: usize) -> bool {
        let lane = self.lane.lock();
        lane.lines < lines && lane.bytes < MAX_BYTES
    }

    pub fn place(&self, bytes: usize) -> Place {
        let mut lane = self.lane.lock();
        (lane.lines, lane.bytes) = (lane.lines + 1, lane.bytes + bytes);
        Place { lane: Arc::clone(&self.lane), bytes }
    }
}

impl Lane {
    fn wake_first(&self) {
        self.queue.values().take(1).for_each(|first| first.notify_one());
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut lane = self.lane.lock();
        lane.queue.remove(&self.rank);
        lane.wake_first();
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut lane = self.lane.lock();
        (lane.lines, lane.bytes) = (lane.lines - 1, lane.bytes - self.bytes);
        lane.wake_first();
    }
}
