//! What machines of one profile can do with one model's traffic, found by simulating it steady.

use super::setting::{Pool, Setting};
use super::world::{Scaler, World};
use crate::latency::Summary;
use crate::profile::Profile;
use crate::scenario::{Offer, Scenario};

const TRIAL_REQUESTS: f64 = 20_000.0;
/// Long enough for a queue that is growing to show.
const LEAST_TRIAL_SECONDS: f64 = 600.0;

/// What a load test of one worker would find.
pub fn on_one_worker(scenario: &Scenario, profile: &Profile) -> Option<Summary> {
    World::new(&Setting::one_worker(scenario, profile), Scaler::Aloft).run(false)?.traffic
}

/// The fewest of a pool's machines that meet the SLO at a steady `rate`. `None` if no number does.
pub fn machines_for(setting: &Setting<'_>, pool: &Pool<'_>, rate: f64) -> Option<usize> {
    let suffices = |machines: usize| {
        let traffic = setting.traffic.steady(rate);
        let wanted_seconds = (TRIAL_REQUESTS / rate).max(LEAST_TRIAL_SECONDS);
        let duration = wanted_seconds.min(traffic.own_duration().unwrap_or(f64::INFINITY));
        let pools = vec![Pool { offer: Offer::fixed(machines), ..pool.clone() }];
        let trial = Setting {
            traffic,
            duration,
            models: setting.models.clone(),
            pools,
            market: Vec::new(),
            fallback: None,
            ..*setting
        };
        World::new(&trial, Scaler::Aloft).run(true).is_some_and(|run| run.meets_slo)
    };
    let least = (rate / pool.throughput).ceil().max(1.0) as usize;
    let tries = [least + least / 8, least * 3 / 2 + 1, least * 3 + 2, least * 8 + 8];
    let first = tries.into_iter().position(suffices)?;
    let mut passing = tries[first];
    let mut failing = if first == 0 { least - 1 } else { tries[first - 1] };
    while passing - failing > 1 + passing / 100 {
        let middle = failing.midpoint(passing);
        if suffices(middle) {
            passing = middle;
        } else {
            failing = middle;
        }
    }
    Some(passing)
}
