//! Trying changes, and finding the best of a range of them.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

use aloft_types::{Pool, Provider, Tier};
use anyhow::Result;

use super::change::{Change, Deployment};
use super::history::History;
use super::replay::{Outcome, Replay, Service, base_of};
use crate::simulate::both;

/// A change may leave a model with this share of its requests outside the SLO, or a twentieth more than it had.
const MISSED_SHARE: f64 = 0.01;
const FAILED_SHARE: f64 = 0.001;
const WORSENING: f64 = 1.05;
/// Cold starts may add more, and any number to a model with fewer requests a day than this.
const COLD_START_SHARE: f64 = 0.1;
const RARE_PER_DAY: f64 = 100.0;
/// Background work needs this many times its own time to be left idle.
const BACKGROUND_ROOM: f64 = 1.25;
/// Bills that differ by less are the same, and the smaller change is taken.
const NOISE: f64 = 0.005;

pub struct Adviser<'a> {
    pub replay: Replay<'a>,
    pub spot_share: Option<f64>,
    /// The machine time that each model's live requests took.
    busy_seconds: HashMap<String, f64>,
    /// Before any change.
    kept_machines: HashMap<String, usize>,
}

/// A change, and how the deployment fared with it.
#[derive(Clone)]
pub struct Trial {
    pub change: Change,
    pub deployment: Deployment,
    pub outcome: Outcome,
}

pub struct Proposal {
    pub kind: &'static str,
    pub summary: String,
    pub evidence: String,
    pub verify: Option<String>,
    pub workload: Option<String>,
    pub trial: Trial,
}

impl<'a> Adviser<'a> {
    pub fn new(history: &'a History, deployment: &Deployment, spot_share: Option<f64>) -> Self {
        let (registry, replay) = (&deployment.registry, Replay::new(history, deployment));
        let mut busy_seconds = HashMap::<String, f64>::new();
        for (name, seconds) in history.seconds_by_model() {
            *busy_seconds.entry(base_of(registry, name).into()).or_default() += seconds;
        }
        let kept_machines =
            registry.pools.iter().map(|pool| (pool.name.clone(), replay.kept_machines(deployment, pool))).collect();
        Self { replay, spot_share, busy_seconds, kept_machines }
    }

    /// Whether earlier advice has changed the number of machines that a pool keeps.
    pub fn has_resized(&self, current: &Trial, pool: &Pool) -> bool {
        self.kept_machines.get(&pool.name) != Some(&self.replay.kept_machines(&current.deployment, pool))
    }

    pub fn busy_seconds(&self, model: &str) -> f64 {
        self.busy_seconds.get(model).copied().unwrap_or(0.0)
    }

    pub fn baseline(&self, deployment: Deployment) -> Result<Trial> {
        Ok(Trial { outcome: self.replay.run(&deployment)?, change: Change::default(), deployment })
    }

    /// `None` if the edit is not valid, or would serve requests worse than `current` does.
    pub fn attempt(&self, current: &Trial, change: &Change) -> Option<Trial> {
        let deployment = current.deployment.with(change)?;
        let outcome = self.replay.run(&deployment).ok()?;
        self.is_acceptable(&current.outcome, &outcome, change).then(|| Trial {
            change: change.clone(),
            deployment,
            outcome,
        })
    }

    /// What comes of each, in order.
    pub fn attempt_all(&self, current: &Trial, changes: &[Change]) -> Vec<Option<Trial>> {
        let attempt = |change: Option<&Change>| change.map(|change| self.attempt(current, change));
        changes.chunks(2).flat_map(|two| both(attempt, [two.first(), two.get(1)])).flatten().collect()
    }

    /// `base` with the number of machines in `counts` that costs least, and that number. `None` if the pool is best as it is.
    pub fn best_size(
        &self,
        current: &Trial,
        base: &Trial,
        pool: &Pool,
        counts: RangeInclusive<usize>,
    ) -> Option<(usize, Trial)> {
        let kept = self.replay.kept_machines(&base.deployment, pool);
        let mut tried = BTreeMap::from([(kept, Some(base.clone()))]);
        let (mut low, mut high) = counts.into_inner();
        loop {
            let mut next = Vec::from_iter(
                (0..=3).map(|third| low + (high - low) * third / 3).filter(|count| !tried.contains_key(count)),
            );
            next.dedup();
            let is_done = next.is_empty();
            let changes = Vec::from_iter(next.iter().map(|&count| resized(base.change.clone(), pool, count)));
            tried.extend(next.into_iter().zip(self.attempt_all(current, &changes)));

            let bills = || tried.iter().filter_map(|(&count, trial)| Some((count, trial.as_ref()?.outcome.bill)));
            let least = bills().map(|(_, bill)| bill).fold(f64::MAX, f64::min);
            let best = bills()
                .filter(|&(_, bill)| bill <= least * (1.0 + NOISE))
                .min_by_key(|(count, _)| count.abs_diff(kept))?
                .0;
            if is_done {
                return tried.remove(&best)?.filter(|_| best != kept).map(|trial| (best, trial));
            }
            low = tried.range(..best).next_back().map_or(best, |(&count, _)| count);
            high = tried.range(best + 1..).next().map_or(best, |(&count, _)| count);
        }
    }

    /// The cheapest of a pool's or a model's `schedule` at some shares of its size.
    pub fn with_lower_schedule(&self, current: &Trial, section: &'static str, name: &str) -> Option<Trial> {
        let written = current.deployment.table(section, name).remove("schedule")?;
        let windows = written.as_table()?;
        let change = |quarters: i64| {
            let scaled = windows
                .iter()
                .map(|(window, count)| (window.clone(), (count.as_integer().unwrap_or(0) * quarters / 4).into()));
            Change::default().set(section, name, "schedule", toml::Table::from_iter(scaled))
        };
        cheapest(self.attempt_all(current, &[3, 2, 1, 0].map(change))).map(|(_, trial)| trial)
    }

    /// A change, together with giving up any kept machines that it makes needless.
    pub fn attempt_and_shrink(&self, current: &Trial, change: &Change) -> Option<Trial> {
        let mut best = self.attempt(current, change)?;
        for pool in best.deployment.registry.pools.clone().iter().filter(|pool| pool.provider != Provider::Embedded) {
            let kept = self.replay.kept_machines(&best.deployment, pool);
            best = self.best_size(current, &best, pool, 0..=kept).map_or(best, |(_, smaller)| smaller);
        }
        Some(best)
    }

    fn is_acceptable(&self, before: &Outcome, after: &Outcome, change: &Change) -> bool {
        let is_served = |(model, service): (&String, &Service)| {
            let earlier = before.models.get(model).copied().unwrap_or_default();
            let limit =
                |count: f64, share: f64| (count / earlier.requests.max(1.0) * WORSENING).max(share) * service.requests;
            let is_rare = service.requests < RARE_PER_DAY * self.replay.history.seconds / 86_400.0;
            let missed_share = match change.cold_starts.contains(model) {
                true if is_rare => 1.0,
                true => COLD_START_SHARE,
                false => MISSED_SHARE,
            };
            service.missed <= limit(earlier.missed, missed_share)
                && service.failed <= limit(earlier.failed, FAILED_SHARE)
        };
        let is_no_tighter =
            after.background_seconds <= before.background_seconds && after.spare_seconds >= before.spare_seconds;
        after.models.iter().all(is_served)
            && (is_no_tighter || after.spare_seconds >= after.background_seconds * BACKGROUND_ROOM)
    }
}

impl Trial {
    pub fn saving(&self, with_change: &Self) -> f64 {
        self.outcome.bill - with_change.outcome.bill
    }

    /// As the start of another change.
    pub fn unchanged(&self) -> Self {
        Self { change: Change::default(), ..self.clone() }
    }

    pub fn pool(&self, name: &str) -> Option<&Pool> {
        self.deployment.registry.pools.iter().find(|pool| pool.name == name)
    }
}

impl Proposal {
    pub fn new(kind: &'static str, summary: String, evidence: String, trial: Trial) -> Self {
        Self { kind, summary, evidence, verify: None, workload: None, trial }
    }
}

pub fn cheapest(trials: Vec<Option<Trial>>) -> Option<(usize, Trial)> {
    let made = trials.into_iter().enumerate().filter_map(|(index, trial)| Some((index, trial?)));
    // Of equal bills, the first is taken.
    made.min_by(|a, b| a.1.outcome.bill.total_cmp(&b.1.outcome.bill))
}

/// A reserved price is for a fixed number of machines, so such a pool's two limits move together.
fn resized(mut change: Change, pool: &Pool, count: usize) -> Change {
    let is_fixed = pool.tier == Tier::Reserved && pool.min_machines == pool.max_machines;
    if pool.provider == Provider::Manual {
        change.effects.machines.insert(pool.name.clone(), count);
    } else {
        change = change.set("pools", &pool.name, "min_machines", count as i64);
    }
    if pool.provider == Provider::Manual || is_fixed || count > pool.max_machines {
        change = change.set("pools", &pool.name, "max_machines", count as i64);
    }
    change
}
