//! Noticing a device that has hung. Heartbeats cannot show that, since they come from another thread.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

pub const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// One layer of one step may take this many checks. Checks are counted, and not the clock's time, so a machine that
/// was suspended is not taken for hung.
pub const MAX_STALLED_CHECKS: u32 = 120;

/// 0 while the device is idle. Its thread sets it to 1 whenever it makes progress, and each check counts it up.
#[derive(Default)]
pub struct Watchdog(AtomicU32);

impl Watchdog {
    pub fn note_progress(&self) {
        self.0.store(1, Relaxed);
    }

    pub fn note_idle(&self) {
        self.0.store(0, Relaxed);
    }

    /// True once the device has been busy, with no progress, for too many checks.
    pub fn check(&self) -> bool {
        let checks = self.0.fetch_update(Relaxed, Relaxed, |checks| (checks > 0).then_some(checks + 1));
        checks.is_ok_and(|checks| checks > MAX_STALLED_CHECKS)
    }
}
