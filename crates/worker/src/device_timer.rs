//! A device's place on the busy clock. Where managed engines are busy on it too, aloft's own pays for only its part.

use std::sync::Arc;

use aloft_managed::BusyClock;
use aloft_types::protocol::{Report, Update};

pub struct DeviceTimer {
    clock: Arc<BusyClock>,
    device: usize,
    is_busy: bool,
}

impl DeviceTimer {
    pub fn new(clock: Arc<BusyClock>, device: usize) -> Self {
        Self { clock, device, is_busy: false }
    }

    pub fn set_busy(&mut self, is_busy: bool) {
        match (std::mem::replace(&mut self.is_busy, is_busy), is_busy) {
            (false, true) => self.clock.enter(self.device..self.device + 1),
            (true, false) => self.clock.leave(self.device..self.device + 1),
            _ => {}
        }
    }

    pub fn own_part(&self, mut report: Report) -> Report {
        let engines = self.clock.busy_engines(self.device).max(1);
        for (_, update) in &mut report {
            if let Update::Used(time) = update {
                (time.input, time.output) = (time.input / engines, time.output / engines);
            }
        }
        report
    }
}
