//! The tokens a second that will be arriving when a machine launched now is ready.

use super::tuning;
use crate::load_report::ModelLoad;
use crate::throughput::Tokens;

#[derive(Default)]
pub(super) struct Forecast {
    /// Averages, for each second.
    pub brief: Tokens,
    pub recent: Tokens,
    earlier: Tokens,
    recent_requests: f64,
    /// Long averages. By Little's law, their ratio is a request's duration.
    usual_requests: f64,
    usual_running: f64,
}

impl Forecast {
    /// The times are in seconds. `window` is that of the short average.
    pub fn update(&mut self, load: &ModelLoad, elapsed: f64, window: f64, ahead: f64) -> Tokens {
        let average = |window: f64| move |rate: f64, new: f64| rate * (-elapsed / window).exp() + new / window;
        let ModelLoad { activity, running_sequences, .. } = load;
        self.usual_requests = average(tuning::DURATION_WINDOW)(self.usual_requests, activity.started as f64);
        self.usual_running = average(tuning::DURATION_WINDOW)(self.usual_running, *running_sequences as f64 * elapsed);
        let duration = self.usual_running / self.usual_requests.max(f64::MIN_POSITIVE);
        let burst_window = (duration * tuning::BURST_DURATIONS).clamp(tuning::LEAST_BURST_WINDOW, window);

        let arrived = activity.arrived_tokens;
        self.brief = self.brief.zip(arrived, average(burst_window));
        self.recent = self.recent.zip(arrived, average(window));
        self.earlier = self.earlier.zip(arrived, average(window * tuning::TREND_WINDOWS));
        self.recent_requests = average(window)(self.recent_requests, activity.arrivals as f64);

        // A decaying average is as steady as a plain one over twice its window.
        let noise = tuning::NOISE_ERRORS / (self.recent_requests * window * 2.0).max(1.0).sqrt();
        // On a steady ramp each average lags by its own window, which gives the slope.
        let reach = (window + ahead) / (window * (tuning::TREND_WINDOWS - 1.0));
        self.recent.zip(self.earlier, |recent, earlier| {
            let change = recent - earlier - (recent - earlier).clamp(-noise * recent, noise * recent);
            earlier + change + (change * reach).max(0.0)
        })
    }
}
