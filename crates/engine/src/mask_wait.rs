//! How long one step may wait for grammar masks. A sequence whose mask comes later sits the step out.

use std::time::{Duration, Instant};

use aloft_grammar::{Mask, Masks};
use aloft_types::Priority;
use aloft_types::draw::Allowed;
use aloft_types::guess::Guess;

/// In all, for the masks of a step's highest priority. A lower priority's masks never hold a step up.
pub const GRACE: Duration = Duration::from_millis(1);

pub struct MaskWait {
    highest: Priority,
    /// The device is busy for this long anyway.
    pub free: Duration,
    waited: Duration,
    /// For drafts, before the step began.
    waited_ahead: Duration,
}

impl MaskWait {
    pub fn new(highest: Priority) -> Self {
        Self { highest, free: Duration::ZERO, waited: Duration::ZERO, waited_ahead: Duration::ZERO }
    }

    pub fn take(&mut self, masks: &Masks, priority: Priority) -> Option<Mask> {
        if let Some(mask) = masks.take(Duration::ZERO) {
            return Some(mask);
        }
        let limit = if priority == self.highest { self.free + GRACE } else { self.free };
        let started = Instant::now();
        let mask = masks.take(limit.saturating_sub(self.waited));
        self.waited += started.elapsed();
        mask
    }

    /// The draft that comes with a sequence's next mask, if that is by `deadline`.
    pub fn look_ahead(&mut self, masks: &Masks, deadline: Instant) -> Vec<(Guess, Allowed)> {
        let started = Instant::now();
        let draft = masks.take_draft(deadline.saturating_duration_since(started));
        self.waited_ahead += started.elapsed();
        draft
    }

    /// The time for which the device did nothing. Nobody is billed for it.
    pub fn idle_time(&self) -> Duration {
        self.waited.saturating_sub(self.free) + self.waited_ahead
    }
}
