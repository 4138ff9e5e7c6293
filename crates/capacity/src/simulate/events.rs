//! The simulated clock, and what is due to happen.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use aloft_policy::RequestId;
use jiff::Timestamp;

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
    /// The router is to look again at a request that it holds.
    Review(RequestId),
    Tick,
    /// A tick that a change has brought forward.
    EarlyTick,
}

pub struct Events {
    /// The clock's reading at time zero, in microseconds.
    origin: i64,
    now: f64,
    /// The same moment. It is read more often than it changes, and converting is slow.
    clock: Timestamp,
    /// Times are never negative here, so their bits sort as they do.
    due: BinaryHeap<Reverse<(u64, Event)>>,
}

impl Events {
    /// Counting begins `start` seconds in, when the clock reads `starts_at`.
    pub fn new(start: f64, starts_at: Timestamp) -> Self {
        let origin = starts_at.as_microsecond() - (start * 1e6) as i64;
        let mut events = Self { origin, now: 0.0, clock: Timestamp::MIN, due: BinaryHeap::new() };
        events.move_to(0.0);
        events
    }

    pub fn now(&self) -> f64 {
        self.now
    }

    pub fn clock(&self) -> Timestamp {
        self.clock
    }

    pub fn schedule(&mut self, at: f64, event: Event) {
        self.due.push(Reverse((at.max(self.now).to_bits(), event)));
    }

    /// Just after `time`, so that rounding cannot leave the clock short of it.
    pub fn schedule_at(&mut self, time: Timestamp, event: Event) {
        self.schedule((time.as_microsecond() - self.origin + 2) as f64 / 1e6, event);
    }

    /// Moves the clock to the next event, or to `time` if there is none by then.
    pub fn next_by(&mut self, time: f64) -> Option<Event> {
        match self.due.peek() {
            Some(&Reverse((at, event))) if f64::from_bits(at) <= time => {
                self.due.pop();
                self.move_to(f64::from_bits(at));
                Some(event)
            }
            _ => {
                self.move_to(time);
                None
            }
        }
    }

    fn move_to(&mut self, time: f64) {
        self.now = time;
        self.clock = Timestamp::from_microsecond(self.origin + (time * 1e6) as i64).unwrap_or(Timestamp::MAX);
    }
}
