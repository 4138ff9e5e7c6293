use std::time::Duration;

use jiff::Timestamp;

/// The time from `then` to `now`, or zero if the clock has been set back.
pub fn since(then: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(then).try_into().unwrap_or_default()
}
