//! The tokens a second that will be arriving when a machine launched now is ready.

use crate::load_report::ModelActivity;
use crate::throughput::Tokens;

/// The trend is the gap between a short average and one this many times longer.
const TREND_WINDOWS: f64 = 4.0;
/// A gap of fewer standard errors than this is taken for chance. Following chance rents for its highest peaks.
const CHANCE: f64 = 2.0;
/// The shortest average, which shows how high a burst goes.
const BRIEF_SECONDS: f64 = 10.0;

#[derive(Default)]
pub(super) struct Forecast {
    /// Averages, for each second.
    pub brief: Tokens,
    pub recent: Tokens,
    earlier: Tokens,
    recent_requests: f64,
}

impl Forecast {
    /// The times are in seconds. `window` is that of the short average.
    pub fn update(&mut self, activity: &ModelActivity, elapsed: f64, window: f64, ahead: f64) -> Tokens {
        let average = |window: f64| move |rate: f64, new: f64| rate * (-elapsed / window).exp() + new / window;
        let arrived = activity.arrived_tokens;
        self.brief = self.brief.zip(arrived, average(BRIEF_SECONDS));
        self.recent = self.recent.zip(arrived, average(window));
        self.earlier = self.earlier.zip(arrived, average(window * TREND_WINDOWS));
        self.recent_requests = average(window)(self.recent_requests, activity.arrivals as f64);

        // A decaying average is as steady as a plain one over twice its window.
        let chance = CHANCE / (self.recent_requests * window * 2.0).max(1.0).sqrt();
        // On a steady ramp each average lags by its own window, which gives the slope.
        let reach = (window + ahead) / (window * (TREND_WINDOWS - 1.0));
        self.recent.zip(self.earlier, |recent, earlier| {
            let change = recent - earlier - (recent - earlier).clamp(-chance * recent, chance * recent);
            earlier + change + (change * reach).max(0.0)
        })
    }
}
