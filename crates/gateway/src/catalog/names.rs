//! Every name that clients may ask for, and who answers for it. A reload makes a new catalog.

use std::collections::HashMap;
use std::sync::Arc;

use aloft_checkpoint::AdapterManifest;
use aloft_fleet::{Desired, SizedModel, Sizing, Version};
use aloft_registry::{Adapter, Registry, Split};
use aloft_types::protocol::{Command, Hello};
use aloft_types::{ApiError, ErrorKind, Workload};

use super::splits::{self, Arms};
use crate::backend::{Backend, Hosts, ModelInfo, NativeModel, Upstream};
use crate::workers::{Session, Workers};

/// A request for a model that does not exist is told of this many that do.
const MOST_LISTED_NAMES: usize = 30;

/// A registry whose models' files have been read, and which is known to fit.
pub struct ResolvedRegistry {
    pub registry: Registry,
    pub sizing: Sizing,
    /// For each of the registry's `models`.
    pub models: Vec<Arc<ModelInfo>>,
    /// For each of its `adapters`.
    pub adapters: Vec<(Arc<ModelInfo>, AdapterManifest)>,
}

#[derive(Clone)]
pub struct Catalog {
    pub(crate) registry: Arc<Registry>,
    pub(crate) models: Vec<Arc<NativeModel>>,
    /// By each name and alias. They are not among the `models`, which are what the fleet loads.
    pub(crate) adapters: HashMap<String, Arc<NativeModel>>,
    pub(crate) upstreams: Vec<Arc<Upstream>>,
    pub(crate) hosts: Arc<Hosts>,
    pub(crate) arms: Arc<Arms>,
    /// Models whose new requests wait, because they are making way for their successors.
    pub(crate) paused: Vec<String>,
    pub(crate) workers: Arc<Workers>,
    pub(crate) created: jiff::Timestamp,
}

impl Catalog {
    /// Whatever is as it was in `earlier` is taken over, with its queue and what has been learnt of it.
    pub(crate) async fn new(
        resolved: ResolvedRegistry,
        workers: &Arc<Workers>,
        hosts: &Arc<Hosts>,
        earlier: Option<&Self>,
    ) -> Result<Self, String> {
        let ResolvedRegistry { registry, sizing, models: infos, adapters: manifests } = resolved;
        let version = |(model, info): (&SizedModel, &Arc<ModelInfo>)| {
            Version::new(model.clone(), &info.manifest, info.draft.as_ref(), info.text.is_some())
        };
        let versions = sizing.models.iter().zip(&infos).map(version).collect();
        let versions = workers.control.ask(|plane| plane.register(versions)).await.map_err(|error| error.message)?;

        let mut models = Vec::new();
        let mut unneeded = Vec::new();
        for ((model, version), info) in sizing.models.into_iter().zip(versions).zip(infos) {
            let rates =
                registry.pools.iter().filter(|pool| model.settings.may_run_on(pool)).filter_map(|pool| pool.rate);
            let rate = rates.max_by_key(|rate| rate.0);
            let is_same = |old: &&Arc<NativeModel>| {
                (old.version.slot, &old.settings, old.rate) == (version.slot, &model.settings, rate)
            };
            if let Some(old) = earlier.and_then(|earlier| earlier.models.iter().find(is_same)) {
                models.push(Arc::clone(old));
                unneeded.push(info);
            } else {
                let new = NativeModel::new(model, version, info, rate, workers);
                let old = earlier.and_then(|earlier| earlier.models.iter().find(|old| old.name() == new.name()));
                models.push(Arc::new(old.into_iter().fold(new, |new, old| new.with_queue_of(old))));
            }
        }
        let mut adapters = HashMap::new();
        for (Adapter { settings, base, .. }, (info, manifest)) in registry.adapters.iter().zip(manifests) {
            let base = models.iter().find(|model| model.name() == base).ok_or("an adapter has no base")?;
            let model = Arc::new(base.with_adapter(settings, info, manifest));
            adapters.extend(
                [&settings.name].into_iter().chain(&settings.aliases).map(|name| (name.clone(), Arc::clone(&model))),
            );
        }
        // Freeing a tokenizer takes milliseconds, and there may be hundreds.
        tokio::task::spawn_blocking(move || drop(unneeded));

        let upstream = |settings: &aloft_registry::Upstream| {
            let same = earlier.and_then(|earlier| earlier.upstreams.iter().find(|old| old.settings == *settings));
            same.cloned().map_or_else(|| Upstream::new(settings, hosts).map(Arc::new), Ok)
        };
        Ok(Self {
            upstreams: registry.upstreams.iter().map(upstream).collect::<Result<_, _>>()?,
            hosts: Arc::clone(hosts),
            arms: Arc::default(),
            models,
            adapters,
            registry: Arc::new(registry),
            paused: Vec::new(),
            workers: Arc::clone(workers),
            created: jiff::Timestamp::now(),
        })
    }

    /// Joins the worker in this process. `None` if the registry has no embedded pool.
    pub async fn embed(&self, hello: Hello, commands: impl Fn(Command) + Send + 'static) -> Option<Session> {
        let request = self.workers.control.ask(|plane| plane.embedded_join_request()).await.ok()??;
        Session::open(&self.workers, request, hello, commands).await
    }

    /// Has the fleet keep these models and these pools, and no others, and bills its upstreams' hourly servers.
    pub(crate) fn apply(&self) {
        let desired = Desired {
            pools: self.registry.pools.clone(),
            settings: self.registry.fleet.clone(),
            versions: self.models.iter().map(|model| (Arc::clone(&model.version), model.settings.clone())).collect(),
        };
        self.workers.control.tell(|plane| plane.set_desired(desired));
        self.hosts.bill(&self.registry.upstreams);
    }

    /// Each name, followed by its aliases.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.entries().flat_map(with_aliases)
    }

    /// Those of them that a workload may ask for.
    pub(crate) fn names_for<'a>(&'a self, workload: &'a Workload) -> impl Iterator<Item = &'a str> {
        self.entries_for(workload).flat_map(with_aliases)
    }

    /// To a workload, a model that is not on its list does not exist.
    pub(crate) fn check_access(&self, name: &str, workload: &Workload) -> Result<(), ApiError> {
        if workload.models.is_none() || self.names_for(workload).any(|own| own == name) {
            return Ok(());
        }
        let (workload, listed) = (&workload.name, listed(self.names_for(workload)));
        let message = format!(
            "the model `{name}` does not exist, or the workload `{workload}` may not use it; it may use: {listed}"
        );
        Err(ApiError::new(ErrorKind::ModelNotFound, message).at("model"))
    }

    /// The model that is meant by a request that names none.
    pub(crate) fn only_name<'a>(&'a self, workload: &'a Workload) -> Result<&'a str, ApiError> {
        let mut names = self.entries_for(workload).map(|(name, _)| name.as_str());
        let only = names.next().filter(|_| names.next().is_none());
        only.ok_or_else(|| ApiError::invalid("model", "`model` is required, unless this server has just one"))
    }

    /// All who may answer for a name or an alias, each with its weight. There is at least one.
    pub(crate) fn find(&self, name: &str) -> Result<Vec<(Backend, usize)>, ApiError> {
        if let Some(adapter) = self.adapters.get(name) {
            return Ok(vec![(Backend::Native(Arc::clone(adapter)), 1)]);
        }
        let Some((name, _)) = self.entries().find(|&entry| with_aliases(entry).any(|own| own == name)) else {
            let message = format!("the model `{name}` does not exist; this server has: {}", listed(self.names()));
            return Err(ApiError::new(ErrorKind::ModelNotFound, message).at("model"));
        };
        let alone = [(name.clone(), 1)];
        let shares = self.split(name).map_or(&alone[..], |split| &split.shares);
        Ok(shares
            .iter()
            .filter(|(_, weight)| *weight > 0)
            .filter_map(|(name, weight)| Some((self.backend(name)?, *weight)))
            .collect())
    }

    /// One of [`Self::find`], drawn by weight.
    pub(crate) fn draw(&self, name: &str) -> Result<Backend, ApiError> {
        let arm = self.split(name).and_then(|split| splits::ranked(split, None).first().copied());
        Ok(self.find(arm.unwrap_or(name))?.swap_remove(0).0)
    }

    /// The one of this name or alias.
    pub(crate) fn split(&self, name: &str) -> Option<&Split> {
        self.registry.splits.iter().find(|split| with_aliases((&split.name, &split.aliases)).any(|own| own == name))
    }

    fn entries_for<'a>(&'a self, workload: &'a Workload) -> impl Iterator<Item = (&'a String, &'a Vec<String>)> {
        self.entries().filter(|(name, _)| workload.models.as_ref().is_none_or(|allowed| allowed.contains(name)))
    }

    fn backend(&self, name: &str) -> Option<Backend> {
        let native = self
            .models
            .iter()
            .find(|model| model.name() == name)
            .or(self.adapters.get(name))
            .cloned()
            .map(Backend::Native);
        let upstream = || self.upstreams.iter().find(|upstream| upstream.settings.name == name).cloned();
        native.or_else(|| upstream().map(Backend::Upstream))
    }

    fn entries(&self) -> impl Iterator<Item = (&String, &Vec<String>)> {
        let Registry { models, adapters, upstreams, splits, .. } = &*self.registry;
        let upstreams = upstreams.iter().map(|upstream| (&upstream.name, &upstream.aliases));
        models
            .iter()
            .map(|model| (&model.name, &model.aliases))
            .chain(upstreams)
            .chain(splits.iter().map(|split| (&split.name, &split.aliases)))
            .chain(adapters.iter().map(|adapter| (&adapter.settings.name, &adapter.settings.aliases)))
    }
}

fn with_aliases<'a>((name, aliases): (&'a String, &'a Vec<String>)) -> impl Iterator<Item = &'a str> {
    [name].into_iter().chain(aliases).map(String::as_str)
}

fn listed<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    let mut shown = Vec::from_iter(names.by_ref().take(MOST_LISTED_NAMES));
    shown.extend(names.next().map(|_| "and more"));
    if shown.is_empty() { "none".into() } else { shown.join(", ") }
}
