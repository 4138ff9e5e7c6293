//! Dividing a device's time among the engines that are busy on it at once, so that no moment is charged twice.

use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A clock for each device, which runs slower the more engines are busy on it, and stops when none is.
pub struct BusyClock(Mutex<Vec<DeviceClock>>);

#[derive(Clone)]
struct DeviceClock {
    engines: u32,
    reading: Duration,
    read_at: Instant,
}

impl BusyClock {
    pub fn new(devices: usize) -> Self {
        Self(Mutex::new(vec![DeviceClock { engines: 0, reading: Duration::ZERO, read_at: Instant::now() }; devices]))
    }

    /// An engine has become busy on these devices.
    pub fn enter(&self, devices: Range<usize>) {
        for device in &mut self.0.lock()[devices] {
            device.advance();
            device.engines += 1;
        }
    }

    pub fn leave(&self, devices: Range<usize>) {
        for device in &mut self.0.lock()[devices] {
            device.advance();
            device.engines -= 1;
        }
    }

    pub fn busy_engines(&self, device: usize) -> u32 {
        self.0.lock()[device].engines
    }

    /// How far this moves while an engine is busy on `devices` is that engine's part of the whole machine's time.
    pub(crate) fn read(&self, devices: Range<usize>) -> Duration {
        let mut all = self.0.lock();
        let sum: Duration = all[devices].iter_mut().map(DeviceClock::advance).sum();
        sum / all.len() as u32
    }
}

impl DeviceClock {
    fn advance(&mut self) -> Duration {
        let now = Instant::now();
        self.reading += (now - self.read_at).checked_div(self.engines).unwrap_or_default();
        self.read_at = now;
        self.reading
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn engines_that_share_a_device_divide_its_time() {
        let (clock, second) = (BusyClock::new(4), Duration::from_secs(1));
        clock.enter(0..2);
        tokio::time::advance(8 * second).await;
        assert_eq!(clock.read(0..2), 4 * second);

        let before = [clock.read(0..2), clock.read(1..2)];
        clock.enter(1..2);
        tokio::time::advance(8 * second).await;
        assert_eq!([clock.read(0..2) - before[0], clock.read(1..2) - before[1]], [3 * second, second]);
    }
}
