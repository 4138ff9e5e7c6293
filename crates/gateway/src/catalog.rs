//! Every name that clients may ask for, and who answers for it. A reload makes a new catalog.

use std::sync::Arc;

use aloft_checkpoint::Task;
use aloft_fleet::Sizing;
use aloft_ledger::Recorder;
use aloft_registry::{Batches, Model, Registry, Split};
use aloft_types::protocol::{Command, Hello};
use aloft_types::{ApiError, ErrorKind};
use serde_json::{Value, json};

use crate::dispatch::{Dispatcher, Session};
use crate::served::{ModelInfo, ServedModel};
use crate::upstream::Upstream;

/// A registry whose models' files have been read, and which is known to fit.
pub struct ResolvedRegistry {
    pub registry: Registry,
    pub sizing: Sizing,
    /// For each of the registry's `models`.
    pub models: Vec<ModelInfo>,
}

#[derive(Clone)]
pub struct Catalog {
    pub(crate) registry: Arc<Registry>,
    pub(crate) models: Vec<Arc<ServedModel>>,
    pub(crate) upstreams: Vec<Arc<Upstream>>,
    /// Models whose new requests wait, because they are making way for their successors.
    pub(crate) held: Vec<String>,
    pub(crate) dispatcher: Arc<Dispatcher>,
    pub(crate) created: jiff::Timestamp,
}

#[derive(Clone)]
pub(crate) enum Target {
    Served(Arc<ServedModel>),
    Upstream(Arc<Upstream>),
}

impl Catalog {
    /// Whatever is as it was in `earlier` is taken over, with its queue and what has been learnt of it.
    pub(crate) fn new(
        resolved: ResolvedRegistry,
        dispatcher: &Arc<Dispatcher>,
        earlier: Option<&Self>,
    ) -> Result<Self, String> {
        let ResolvedRegistry { registry, sizing, models } = resolved;
        let served = |(index, (settings, described)): (usize, (&Model, ModelInfo))| {
            let rates = registry.pools.iter().filter(|pool| settings.may_run_on(pool)).filter_map(|pool| pool.rate);
            let settings = Model { context: Some(sizing.context(index)), ..settings.clone() };
            let new = ServedModel::new(settings, described, rates.max_by_key(|rate| rate.0), dispatcher);
            let is_same = |old: &&Arc<ServedModel>| {
                (old.version.slot, &old.settings, old.rate) == (new.version.slot, &new.settings, new.rate)
            };
            earlier.and_then(|earlier| earlier.models.iter().find(is_same).cloned()).unwrap_or_else(|| new.into())
        };
        let upstream = |settings: &aloft_registry::Upstream| {
            let same = earlier.and_then(|earlier| earlier.upstreams.iter().find(|old| old.settings == *settings));
            same.cloned().map_or_else(|| Upstream::new(settings).map(Arc::new), Ok)
        };
        Ok(Self {
            upstreams: registry.upstreams.iter().map(upstream).collect::<Result<_, _>>()?,
            models: registry.models.iter().zip(models).enumerate().map(served).collect(),
            registry: Arc::new(registry),
            held: Vec::new(),
            dispatcher: Arc::clone(dispatcher),
            created: jiff::Timestamp::now(),
        })
    }

    /// Joins the worker in this process. `None` if the registry has no embedded pool.
    pub fn embed(&self, hello: Hello, commands: impl Fn(Command) + Send + 'static) -> Option<Session> {
        self.dispatcher.embed(hello, commands)
    }

    /// Has the fleet keep these models and these pools, and no others.
    pub(crate) fn arrange(&self, recorder: &Recorder) {
        let wanted: Vec<_> = self.models.iter().map(|model| (model.version.slot, model.settings.clone())).collect();
        self.dispatcher.arrange(&Vec::from_iter(&self.registry.pools), &self.registry.fleet, &wanted);
        self.upstreams.iter().for_each(|upstream| upstream.start_billing(recorder));
    }

    /// Each name, followed by its aliases.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.entries().flat_map(|(name, aliases)| [name].into_iter().chain(aliases)).map(String::as_str)
    }

    /// All who may answer for a name or an alias, each with its weight. There is at least one.
    pub(crate) fn find(&self, name: &str) -> Result<Vec<(Target, usize)>, ApiError> {
        let Some((name, _)) =
            self.entries().find(|(own, aliases)| *own == name || aliases.iter().any(|alias| alias == name))
        else {
            let message = format!(
                "the model `{name}` does not exist; this server has: {}",
                self.names().collect::<Vec<_>>().join(", ")
            );
            return Err(ApiError::new(ErrorKind::ModelNotFound, message).at("model"));
        };
        let alone = [(name.clone(), 1)];
        let shares =
            self.registry.splits.iter().find(|split| split.name == *name).map_or(&alone[..], |split| &split.shares);
        Ok(shares
            .iter()
            .filter(|(_, weight)| *weight > 0)
            .filter_map(|(name, weight)| Some((self.target(name)?, *weight)))
            .collect())
    }

    /// One of [`Self::find`], drawn by weight.
    pub(crate) fn pick(&self, name: &str) -> Result<Target, ApiError> {
        let mut shares = self.find(name)?;
        let mut permit = fastrand::usize(..shares.iter().map(|(_, weight)| weight).sum::<usize>());
        let drawn = shares
            .iter()
            .take_while(|(_, weight)| permit.checked_sub(*weight).map(|rest| permit = rest).is_some())
            .count();
        Ok(shares.swap_remove(drawn).0)
    }

    pub(crate) fn status(&self) -> Value {
        let split = |Split { name, shares, .. }: &Split| json!({ "name": name, "weights": Value::from_iter(shares.iter().cloned()) });
        let mut status = self.dispatcher.status(self.models.iter().map(|model| &*model.version));
        for (index, model) in self.models.iter().enumerate() {
            status["models"][index]["task"] = match model.task {
                Task::Generate => "generate",
                Task::Embed => "embed",
                Task::Rerank => "rerank",
            }
            .into();
        }
        status["upstreams"] = self.upstreams.iter().map(|upstream| upstream.status()).collect();
        status["splits"] = self.registry.splits.iter().map(split).collect();
        status
    }

    fn target(&self, name: &str) -> Option<Target> {
        let served = self.models.iter().find(|model| model.name() == name).cloned().map(Target::Served);
        served.or_else(|| {
            self.upstreams.iter().find(|upstream| upstream.settings.name == name).cloned().map(Target::Upstream)
        })
    }

    fn entries(&self) -> impl Iterator<Item = (&String, &Vec<String>)> {
        let Registry { models, upstreams, splits, .. } = &*self.registry;
        let upstreams = upstreams.iter().map(|upstream| (&upstream.name, &upstream.aliases));
        models
            .iter()
            .map(|model| (&model.name, &model.aliases))
            .chain(upstreams)
            .chain(splits.iter().map(|split| (&split.name, &split.aliases)))
    }
}

impl Target {
    pub fn name(&self) -> &str {
        match self {
            Self::Served(model) => model.name(),
            Self::Upstream(upstream) => &upstream.settings.name,
        }
    }

    pub fn fallback(&self) -> Option<&str> {
        match self {
            Self::Served(model) => model.settings.fallback.as_deref(),
            Self::Upstream(upstream) => upstream.settings.fallback.as_deref(),
        }
    }

    pub fn context(&self) -> Option<usize> {
        match self {
            Self::Served(model) => Some(model.context),
            Self::Upstream(upstream) => upstream.settings.context,
        }
    }

    /// How many of a workload's batch lines keep it full, with some in hand for the seats that come free.
    pub fn room_for_lines(&self, settings: &Batches) -> usize {
        match self {
            Self::Served(model) => {
                let coverage = model.coverage();
                (coverage.seats * coverage.devices * 5).div_ceil(4)
            }
            Self::Upstream(upstream) => settings.upstream_requests.min(upstream.settings.max_requests.div_ceil(2)),
        }
    }

    pub fn check_ready(&self) -> Result<(), ApiError> {
        match self {
            Self::Served(model) if model.coverage().ready == 0 => Err(model.no_worker(None)),
            Self::Served(_) => Ok(()),
            Self::Upstream(upstream) => {
                upstream.outage().map_or(Ok(()), |error| Err(ApiError { kind: ErrorKind::Unavailable, ..error }))
            }
        }
    }
}
