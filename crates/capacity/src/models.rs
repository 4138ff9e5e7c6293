//! A scenario's `[models.NAME]` tables. A key that `models.toml` has too has the same default.

use std::collections::BTreeMap;
use std::time::Duration;

use aloft_policy::Patience;
use aloft_registry::QUEUE_TIMEOUT_WITH_FALLBACK;
use aloft_types::{Replication, Schedule, Source};
use anyhow::{Result, ensure};
use fastrand::Rng;
use serde::Deserialize;

use crate::fallback::Fallback;
use crate::fields::{self, within};
use crate::objective::Objective;

/// Each keeps histograms of its own, and each tick of the controller looks at all of them.
pub const MAX_MODELS: usize = 500;
const MAX_REPLICAS: f64 = 10_000.0;
/// So that a request's model does not follow from its time or its length, which the same seed draws.
const PICKER_SALT: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelSpec {
    /// Of the requests, as a weight against the other models'.
    pub share: f64,
    #[serde(deserialize_with = "fields::some_bytes")]
    pub weights: Option<u64>,
    #[serde(deserialize_with = "fields::seconds")]
    pub load_time: f64,
    pub profile: Option<ProfileChoice>,
    pub min_replicas: usize,
    pub max_replicas: Option<usize>,
    #[serde(deserialize_with = "fields::some_seconds")]
    pub idle_timeout: Option<f64>,
    pub max_queue: Option<usize>,
    #[serde(deserialize_with = "fields::some_seconds")]
    pub queue_timeout: Option<f64>,
    #[serde(deserialize_with = "fields::schedule")]
    pub schedule: Schedule,
    /// These three come only from a registry. With none, it has the scenario's.
    #[serde(skip)]
    pub pools: Option<Vec<String>>,
    #[serde(skip)]
    pub fallback: Option<Fallback>,
    #[serde(skip)]
    pub objective: Option<Objective>,
}

/// What a model runs with in place of a pool's `profile`.
#[derive(Debug, Clone, Deserialize)]
#[serde(untagged, expecting = "`profile` must be a profile's name, or one for each pool, like { spot = \"small\" }")]
pub enum ProfileChoice {
    Everywhere(String),
    ByPool(BTreeMap<String, String>),
}

/// Deals requests among models, by their shares.
pub struct ModelPicker {
    /// Each model that has a share, after the sum of the shares up to its own.
    bounds: Vec<(f64, usize)>,
    random: Rng,
}

impl Default for ModelSpec {
    fn default() -> Self {
        let usual = usual_model();
        Self {
            share: 1.0,
            weights: None,
            load_time: 0.0,
            profile: None,
            min_replicas: usual.replication.min,
            max_replicas: None,
            idle_timeout: None,
            max_queue: usual.max_queue,
            queue_timeout: None,
            schedule: Schedule::default(),
            pools: None,
            fallback: None,
            objective: None,
        }
    }
}

impl ModelSpec {
    pub fn replication(&self) -> Replication {
        let usual = Replication::default();
        Replication {
            min: self.min_replicas,
            max: self.max_replicas.unwrap_or(usual.max),
            idle_timeout: self.idle_timeout.map_or(usual.idle_timeout, Duration::from_secs_f64),
        }
    }

    pub(crate) fn patience(&self, has_fallback: bool) -> Patience {
        let (own, usual) = (self.queue_timeout.map(Duration::from_secs_f64), usual_model());
        Patience {
            wait_limit: own.unwrap_or(if has_fallback { QUEUE_TIMEOUT_WITH_FALLBACK } else { usual.queue_timeout }),
            overflow_limit: own.unwrap_or(usual.overflow_timeout),
            may_bridge: has_fallback,
        }
    }

    /// `None` where it takes the pool's.
    pub fn profile_in(&self, pool: &str) -> Option<&String> {
        match self.profile.as_ref()? {
            ProfileChoice::Everywhere(name) => Some(name),
            ProfileChoice::ByPool(names) => names.get(pool),
        }
    }

    pub(crate) fn profile_names(&self) -> Vec<&String> {
        match &self.profile {
            None => Vec::new(),
            Some(ProfileChoice::Everywhere(name)) => vec![name],
            Some(ProfileChoice::ByPool(names)) => names.values().collect(),
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        within("share", self.share, 0.0..=1e9)?;
        within("min_replicas", self.min_replicas as f64, 0.0..=MAX_REPLICAS)?;
        if let Some(most) = self.max_replicas {
            within("max_replicas", most as f64, self.min_replicas.max(1) as f64..=MAX_REPLICAS)?;
        }
        ensure!(
            self.idle_timeout.is_none() || self.min_replicas == 0,
            "`idle_timeout` applies only to a model that loads on demand; set `min_replicas = 0`"
        );
        within(
            "schedule",
            self.schedule.highest() as f64,
            0.0..=self.max_replicas.map_or(MAX_REPLICAS, |most| most as f64),
        )?;
        within("max_queue", self.max_queue.unwrap_or(0) as f64, 0.0..=1e6)?;
        ensure!(self.weights != Some(0), "`weights` cannot be zero");
        ensure!(self.load_time <= 3_600.0, "`load_time` must be at most an hour");
        ensure!(self.queue_timeout.is_none_or(|limit| limit >= 0.1), "`queue_timeout` must be at least 100 ms");
        Ok(())
    }
}

impl ModelPicker {
    /// At least one share must be above zero.
    pub fn new(shares: impl Iterator<Item = f64>, seed: u64) -> Self {
        let mut bounds = Vec::new();
        let mut sum = 0.0;
        for (model, share) in shares.enumerate().filter(|&(_, share)| share > 0.0) {
            sum += share;
            bounds.push((sum, model));
        }
        Self { bounds, random: Rng::with_seed(seed ^ PICKER_SALT) }
    }

    pub fn pick(&mut self) -> usize {
        let last = self.bounds.len() - 1;
        let point = self.random.f64() * self.bounds[last].0;
        self.bounds[self.bounds[..last].partition_point(|&(bound, _)| bound <= point)].1
    }
}

fn usual_model() -> aloft_registry::Model {
    aloft_registry::Model::new(String::new(), Source::hub(""))
}
