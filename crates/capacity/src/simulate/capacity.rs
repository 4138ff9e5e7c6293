//! What machines of one profile can do with some traffic, found by simulating it steady.

use aloft_policy::Permit;
use aloft_policy::RequestId;

use super::setting::{Pool, Setting};
use super::worker::{Request, Worker};
use super::world::{Scaler, World};
use crate::latency::Summary;
use crate::profile::Profile;
use crate::scenario::{Offer, Scenario};
use crate::traffic::Traffic;

const SATURATING_REQUESTS: usize = 5_000;
const TRIAL_REQUESTS: f64 = 20_000.0;
/// Long enough for a queue that is growing to show.
const LEAST_TRIAL_SECONDS: f64 = 600.0;

/// Requests a second, from one worker that always has a queue. No policy can get more of it.
pub fn throughput(traffic: &Traffic, profile: &Profile, seed: u64) -> f64 {
    let (mut worker, mut now, mut answered) = (Worker::new(profile), 0.0, Vec::new());
    for spec in traffic.sizes(seed).take(SATURATING_REQUESTS) {
        worker.add(now, Request::new(RequestId::default(), Permit::default(), spec));
    }
    while let Some(stint) = worker.begin(now) {
        now = stint.end();
        worker.end(now, |_, _| (), &mut answered);
    }
    SATURATING_REQUESTS as f64 / now
}

/// What a load test of one worker would find.
pub fn on_one_worker(scenario: &Scenario, profile: &Profile) -> Option<Summary> {
    let pools = vec![Pool { name: "worker", offer: Offer::fixed(1), profile, throughput: 1.0 }];
    let (traffic, duration) = (scenario.traffic.clone(), scenario.seconds());
    let setting =
        Setting { traffic, objective: scenario.slo, duration, seed: scenario.seed, pools, market: Vec::new() };
    World::new(&setting, Scaler::Aloft).run(false)?.traffic
}

/// The fewest of a pool's machines that meet the SLO at a steady `rate`. `None` if no number does.
pub fn machines_for(setting: &Setting<'_>, pool: &Pool<'_>, rate: f64) -> Option<usize> {
    let suffices = |machines: usize| {
        let offer = Offer::fixed(machines);
        let (traffic, duration) = (setting.traffic.steady(rate), (TRIAL_REQUESTS / rate).max(LEAST_TRIAL_SECONDS));
        let duration = duration.min(traffic.own_duration().unwrap_or(f64::INFINITY));
        let trial =
            Setting { traffic, duration, pools: vec![Pool { offer, ..pool.clone() }], market: Vec::new(), ..*setting };
        World::new(&trial, Scaler::Aloft).run(true).is_some_and(|run| run.meets_slo)
    };
    let least = (rate / pool.throughput).ceil().max(1.0) as usize;
    let mut failing = least - 1;
    let mut passing =
        [least + least / 8, least * 3 / 2 + 1, least * 3 + 2, least * 8 + 8].into_iter().find(|&machines| {
            suffices(machines) || {
                failing = machines;
                false
            }
        })?;
    while passing - failing > 1 + passing / 100 {
        let middle = failing.midpoint(passing);
        *if suffices(middle) { &mut passing } else { &mut failing } = middle;
    }
    Some(passing)
}
