//! One file that says what the traffic is, what it should get, and which machines could serve it.

use std::collections::BTreeMap;
use std::num::NonZeroU8;
use std::path::Path;

use aloft_types::{EngineKind, Precision, Schedule, Tier};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::fallback::Fallback;
use crate::fields::{self, within};
use crate::models::{MAX_MODELS, ModelSpec, ProfileChoice};
use crate::objective::Objective;
use crate::profile::Profile;
use crate::traffic::{Lengths, Traffic};

pub const HOURS_PER_YEAR: f64 = 8_760.0;
pub const SECONDS_PER_MONTH: f64 = HOURS_PER_YEAR * 3_600.0 / 12.0;
const MAX_MACHINES: usize = 10_000;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scenario {
    #[serde(deserialize_with = "fields::some_seconds")]
    pub duration: Option<f64>,
    pub seed: u64,
    pub slo: Objective,
    pub traffic: Traffic,
    pub batch: Option<Background>,
    pub fallback: Option<Fallback>,
    pub model: Option<ModelFiles>,
    /// For a simulation of several. With none, all the traffic is for one model.
    pub models: BTreeMap<String, ModelSpec>,
    /// By name, and by path for those that pools and models name so.
    pub profiles: BTreeMap<String, Profile>,
    pub pools: BTreeMap<String, Offer>,
}

/// A batch that runs beside a load test.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Background {
    pub lines: usize,
    pub input_tokens: Lengths,
    pub output_tokens: Lengths,
}

/// For a plan's check of memory.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelFiles {
    pub source: String,
    /// The default is the registry's, or the source's.
    #[serde(default, deserialize_with = "fields::some_name")]
    pub precision: Option<Precision>,
    /// These two are the registry's too, by default.
    #[serde(default, deserialize_with = "fields::some_name")]
    pub engine: Option<EngineKind>,
    pub gpus: Option<NonZeroU8>,
}

/// A kind of machine, at one price.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Offer {
    /// A name under `[profiles]`, or a file. It may be left out where there is only one.
    pub profile: String,
    #[serde(deserialize_with = "fields::name")]
    pub tier: Tier,
    pub hourly_usd: f64,
    /// For a machine that is bought. It is spread over `years`, and added to `hourly_usd`.
    pub purchase_usd: f64,
    pub years: f64,
    pub min_machines: usize,
    pub max_machines: usize,
    #[serde(deserialize_with = "fields::schedule")]
    pub schedule: Schedule,
    /// What a machine's models share.
    #[serde(deserialize_with = "fields::some_bytes")]
    pub memory: Option<u64>,
    #[serde(deserialize_with = "fields::seconds")]
    pub boot: f64,
    #[serde(deserialize_with = "fields::seconds")]
    pub idle_timeout: f64,
    /// For spot: the warning before a machine is taken, and its mean life where there is no trace.
    #[serde(deserialize_with = "fields::seconds")]
    pub notice: f64,
    #[serde(deserialize_with = "fields::seconds")]
    pub mean_lifetime: f64,
}

impl Default for Offer {
    fn default() -> Self {
        Self {
            profile: String::new(),
            tier: Tier::OnDemand,
            hourly_usd: 0.0,
            purchase_usd: 0.0,
            years: 3.0,
            min_machines: 0,
            max_machines: 1_000,
            schedule: Schedule::default(),
            memory: None,
            boot: 120.0,
            idle_timeout: 300.0,
            notice: 15.0,
            mean_lifetime: 4.0 * 3_600.0,
        }
    }
}

impl Offer {
    /// So many machines that always run, at a nominal dollar an hour.
    pub fn fixed(machines: usize) -> Self {
        Self {
            tier: Tier::Reserved,
            hourly_usd: 1.0,
            min_machines: machines,
            max_machines: machines,
            ..Self::default()
        }
    }

    /// With its purchase.
    pub fn price(&self) -> f64 {
        self.hourly_usd + self.purchase_usd / (self.years * HOURS_PER_YEAR)
    }

    fn check(&self) -> Result<()> {
        within("hourly_usd", self.hourly_usd, 0.0..=1e5)?;
        within("purchase_usd", self.purchase_usd, 0.0..=1e8)?;
        within("years", self.years, 0.1..=30.0)?;
        within("max_machines", self.max_machines as f64, 0.0..=MAX_MACHINES as f64)?;
        within("min_machines", self.min_machines as f64, 0.0..=self.max_machines as f64)?;
        within("schedule", self.schedule.highest() as f64, 0.0..=self.max_machines as f64)?;
        ensure!(self.schedule.minimums.is_empty() || self.tier != Tier::Reserved, "a reserved pool has no `schedule`");
        ensure!(self.mean_lifetime >= 60.0, "`mean_lifetime` must be at least a minute");
        ensure!(self.price() > 0.0, "it has no `hourly_usd`");
        ensure!(
            self.purchase_usd == 0.0 || self.tier == Tier::Reserved,
            "a machine that is bought has `tier = \"reserved\"`"
        );
        Ok(())
    }
}

impl Scenario {
    /// Paths in it start from its folder. Its trace, if it has one, is still to be read.
    pub fn read(path: &Path) -> Result<Self> {
        let mut scenario: Self = fields::read_toml(path)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        scenario.traffic.trace = scenario.traffic.trace.map(|trace| folder.join(trace));
        let of_pools = scenario.pools.values().map(|offer| &offer.profile);
        let of_models = scenario.models.values().flat_map(ModelSpec::profile_names);
        for name in of_pools.chain(of_models).filter(|name| name.ends_with(".toml")) {
            scenario.profiles.insert(name.clone(), Profile::read(&folder.join(name))?);
        }
        scenario.check().with_context(|| path.display().to_string()).map(|()| scenario)
    }

    /// Every pool and model takes this one.
    pub fn set_profile(&mut self, name: String, profile: Profile) {
        for offer in self.pools.values_mut() {
            offer.profile.clone_from(&name);
        }
        for model in self.models.values_mut() {
            model.profile = None;
        }
        self.profiles = [(name, profile)].into();
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.duration != Some(0.0) && self.slo.first_token > 0.0 && self.slo.per_token != Some(0.0),
            "a duration or an SLO cannot be zero"
        );
        within("attainment", self.slo.attainment, 0.01..=1.0)?;
        self.traffic.check().context("[traffic]")?;
        if let Some(Background { lines, input_tokens, output_tokens }) = &self.batch {
            within("lines", *lines as f64, 1.0..=50_000.0)
                .and(input_tokens.check())
                .and(output_tokens.check())
                .context("[batch]")?;
        }
        self.fallback.map(Fallback::check).transpose().context("[fallback]")?;
        for (name, profile) in &self.profiles {
            profile.check().with_context(|| format!("[profiles.{name}]"))?;
        }
        for (name, offer) in &self.pools {
            offer.check().with_context(|| format!("[pools.{name}]"))?;
        }
        let count = self.models.len();
        ensure!(count <= MAX_MODELS, "a scenario may have {MAX_MODELS} [models], and this has {count}");
        for (name, model) in &self.models {
            self.check_model(model).with_context(|| format!("[models.{name}]"))?;
        }
        ensure!(
            count == 0 || self.models.values().any(|model| model.share > 0.0),
            "every model's `share` is zero, so the traffic has nowhere to go"
        );
        self.check_memory()
    }

    fn check_model(&self, model: &ModelSpec) -> Result<()> {
        model.check()?;
        for name in model.profile_names() {
            ensure!(
                self.profiles.contains_key(name),
                "its `profile` must be a .toml file or a name under [profiles], and `{name}` is neither"
            );
        }
        if let Some(ProfileChoice::ByPool(names)) = &model.profile {
            for pool in names.keys() {
                ensure!(
                    self.pools.contains_key(pool),
                    "it has a `profile` for `{pool}`, which is not one of the [pools]"
                );
            }
        }
        Ok(())
    }

    /// Memory is simulated for every model and pool or for none, since a size that was left out would count as nothing.
    fn check_memory(&self) -> Result<()> {
        if let Some((pool, _)) = self.pools.iter().find(|(_, offer)| offer.memory.is_some()) {
            ensure!(
                !self.models.is_empty(),
                "the `memory` of [pools.{pool}] is for [models] to share, and there are none; a plan checks a profile's `memory`"
            );
            for (name, model) in &self.models {
                ensure!(model.weights.is_some(), "[models.{name}] needs `weights`, since [pools.{pool}] has `memory`");
            }
        }
        if let Some((model, _)) = self.models.iter().find(|(_, model)| model.weights.is_some()) {
            for (name, offer) in &self.pools {
                ensure!(offer.memory.is_some(), "[pools.{name}] needs `memory`, since [models.{model}] has `weights`");
            }
        }
        Ok(())
    }

    pub fn seconds(&self) -> f64 {
        self.duration.or(self.traffic.own_duration()).unwrap_or(60.0)
    }

    /// The name of the profile that a pool's machines have.
    pub fn profile_name(&self, pool: &str) -> Result<&String> {
        let (wanted, mut names) = (&self.pools[pool].profile, self.profiles.keys());
        match (self.profiles.get_key_value(wanted), names.next(), names.next()) {
            (Some((name, _)), ..) => Ok(name),
            (None, Some(only), None) if wanted.is_empty() => Ok(only),
            (None, None, _) => bail!(
                "there is no profile of a worker\n  help: measure one with `aloft loadtest --sweep`, and name it with --profile"
            ),
            _ => bail!(
                "the `profile` of [pools.{pool}] must be a .toml file, or one of: {}",
                Vec::from_iter(self.profiles.keys().cloned()).join(", ")
            ),
        }
    }
}
