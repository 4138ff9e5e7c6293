//! The queue in front of an upstream, which has a slot for each request that it may have in flight.
//!
//! A free slot goes to the highest priority, then to the workload that holds the fewest, then to the oldest request.

use std::collections::BTreeSet;
use std::sync::Arc;

use aloft_types::Priority;

pub struct Slots {
    slots: usize,
    /// For each workload, so that one flood leaves room for the others. Its batches have their own.
    max_queue: usize,
    running: usize,
    lanes: Vec<Lane>,
    issued: u64,
}

/// A request's place, in the queue or in a slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ticket {
    lane: usize,
    number: u64,
}

/// One workload's requests at one priority.
struct Lane {
    workload: Arc<str>,
    priority: Priority,
    running: usize,
    waiting: BTreeSet<u64>,
}

impl Slots {
    pub fn new(slots: usize, max_queue: usize) -> Self {
        Self { slots, max_queue, running: 0, lanes: Vec::new(), issued: 0 }
    }

    /// Takes a slot if one is free, and otherwise waits for one. `None` if the workload's queue is full.
    pub fn enter(&mut self, workload: &Arc<str>, priority: Priority) -> Option<Ticket> {
        let index = self.lane_of(workload, priority);
        let lane = &mut self.lanes[index];
        if lane.running + lane.waiting.len() >= self.slots + self.max_queue {
            return None;
        }
        self.issued += 1;
        if self.running < self.slots {
            self.running += 1;
            lane.running += 1;
        } else {
            lane.waiting.insert(self.issued);
        }
        Some(Ticket { lane: index, number: self.issued })
    }

    pub fn is_waiting(&self, ticket: Ticket) -> bool {
        self.lanes[ticket.lane].waiting.contains(&ticket.number)
    }

    /// Returns the request that takes over its slot, if any does.
    pub fn leave(&mut self, ticket: Ticket) -> Option<Ticket> {
        if self.lanes[ticket.lane].waiting.remove(&ticket.number) {
            return None;
        }
        self.lanes[ticket.lane].running -= 1;
        let heads = self.lanes.iter().enumerate();
        let heads =
            heads.filter_map(|(index, lane)| Some((lane.priority, lane.running, *lane.waiting.first()?, index)));
        let Some((_, _, number, lane)) = heads.min() else {
            self.running -= 1;
            return None;
        };
        self.lanes[lane].waiting.remove(&number);
        self.lanes[lane].running += 1;
        Some(Ticket { lane, number })
    }

    fn lane_of(&mut self, workload: &Arc<str>, priority: Priority) -> usize {
        let known = self.lanes.iter().position(|lane| lane.priority == priority && lane.workload == *workload);
        known.unwrap_or_else(|| {
            self.lanes.push(Lane { workload: Arc::clone(workload), priority, running: 0, waiting: BTreeSet::new() });
            self.lanes.len() - 1
        })
    }
}
