//! The simulated clock, and what is due to happen.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use jiff::{SignedDuration, Timestamp};

/// Those that are due at the same moment happen in this order. Most carry a machine's number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    StepsEnd(usize),
    Booted(usize),
    Loaded(usize),
    /// A machine that went without notice has been silent for long enough.
    Missed(usize),
    /// This one of the spot market's changes.
    Market(usize),
    /// A waiting request may have reached its deadline.
    Deadline,
    Tick,
    /// A tick that a change has brought forward.
    EarlyTick,
}

#[derive(Default)]
pub struct Events {
    pub now: f64,
    /// Times are never negative here, so their bits sort as they do.
    due: BinaryHeap<Reverse<(u64, Event)>>,
}

impl Events {
    pub fn clock(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + SignedDuration::from_micros((self.now * 1e6) as i64)
    }

    pub fn schedule(&mut self, at: f64, event: Event) {
        self.due.push(Reverse((at.max(self.now).to_bits(), event)));
    }

    /// Moves the clock to the next event, or to `time` if there is none by then.
    pub fn next_by(&mut self, time: f64) -> Option<Event> {
        match self.due.peek() {
            Some(&Reverse((at, event))) if f64::from_bits(at) <= time => {
                self.due.pop();
                self.now = f64::from_bits(at);
                Some(event)
            }
            _ => {
                self.now = time;
                None
            }
        }
    }
}
