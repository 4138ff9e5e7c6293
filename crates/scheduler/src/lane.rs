//! A queue for each workload, and a count of the tokens that each has had.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use aloft_types::Priority;
use aloft_types::protocol::SequenceId;

use crate::sequence::Sequence;

pub struct Lane {
    pub workload: Arc<str>,
    pub priority: Priority,
    pub served: u64,
    /// In order of arrival.
    pub waiting: VecDeque<Sequence>,
}

/// A lane is never removed: there is at most one for each workload and priority.
#[derive(Default)]
pub struct Lanes(Vec<Lane>);

impl Lanes {
    /// The lane for a new sequence. A workload saves up no credit while it has nothing waiting: it
    /// rejoins level with the others.
    pub fn join(&mut self, workload: &Arc<str>, priority: Priority) -> usize {
        let index =
            self.iter().position(|lane| lane.workload == *workload && lane.priority == priority).unwrap_or_else(|| {
                self.0.push(Lane { workload: Arc::clone(workload), priority, served: 0, waiting: VecDeque::new() });
                self.0.len() - 1
            });
        if self[index].waiting.is_empty() {
            let peers = || self.iter().filter(|lane| lane.priority == priority);
            let least_waiting = peers().filter(|lane| !lane.waiting.is_empty()).map(|lane| lane.served).min();
            let level = least_waiting.or(peers().map(|lane| lane.served).max()).unwrap_or(0);
            self[index].served = self[index].served.max(level);
        }
        index
    }

    pub fn least_served(&self, priority: Priority, eligible: impl Fn(usize) -> bool) -> Option<usize> {
        (0..self.0.len())
            .filter(|&lane| self[lane].priority == priority && eligible(lane))
            .min_by_key(|&lane| self[lane].served)
    }

    /// Puts a preempted sequence back in its place.
    pub fn requeue(&mut self, sequence: Sequence) {
        let waiting = &mut self[sequence.lane].waiting;
        waiting.insert(waiting.partition_point(|other| other.arrival < sequence.arrival), sequence);
    }

    pub fn find(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        self.0.iter_mut().flat_map(|lane| &mut lane.waiting).find(|sequence| sequence.id == id)
    }

    pub fn remove(&mut self, id: SequenceId) {
        for lane in &mut self.0 {
            lane.waiting.retain(|sequence| sequence.id != id);
        }
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Lane> {
        self.0.iter()
    }
}

impl Index<usize> for Lanes {
    type Output = Lane;

    fn index(&self, index: usize) -> &Lane {
        &self.0[index]
    }
}

impl IndexMut<usize> for Lanes {
    fn index_mut(&mut self, index: usize) -> &mut Lane {
        &mut self.0[index]
    }
}
