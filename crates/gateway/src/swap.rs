//! Going from one catalog to the next: warm, switch, drain, or roll back.

use std::sync::Arc;
use std::time::Duration;

use aloft_policy::fleet::Coverage;
use aloft_registry::Model;
use aloft_types::{Replication, Span};
use futures_util::future::try_join_all;
use tokio::time::timeout;

use crate::Gateway;
use crate::catalog::{Catalog, ResolvedRegistry, Target};
use crate::served::ServedModel;
use crate::upstream::Upstream;

/// For the new models to load, or the longest `boot_timeout` if that is more.
const WARM_LIMIT: Duration = Duration::from_secs(30 * 60);

/// Until it is committed, dropping it puts everything back.
struct Swap<'a> {
    gateway: &'a Gateway,
    old: Arc<Catalog>,
    new: &'a Catalog,
    /// The new models that must load first, each with whether its name is being served now.
    incoming: Vec<(&'a ServedModel, bool)>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The new models load beside the old.
    Beside,
    /// There is no room for that. Requests for the old ones wait, while those under way finish.
    Draining,
    /// The old ones have been let go.
    Cleared,
    Committed,
}

impl Gateway {
    /// An error has changed nothing, and so has dropping this before it completes.
    pub async fn swap(&self, resolved: ResolvedRegistry) -> Result<(), String> {
        let old = self.catalog_now().map_err(|error| error.message)?;
        old.dispatcher.check_pools(&resolved.registry.pools)?;
        let limit = resolved.registry.pools.iter().map(|pool| pool.boot_timeout).fold(WARM_LIMIT, Duration::max);
        let new = Catalog::new(resolved, &old.dispatcher, Some(&old))?;
        try_join_all(taking_over(&new, &old).iter().map(|upstream| upstream.probe())).await?;
        let mut swap = Swap::new(self, old, &new);
        timeout(limit, swap.warm())
            .await
            .map_err(|_| format!("the new models were not ready within {}", Span(limit)))??;
        self.accounts.amend(&new.registry).await.map_err(|error| format!("cannot read the ledger: {error}"))?;
        swap.stage = Stage::Committed;
        self.switch_to(Arc::new(new.clone()));
        Ok(())
    }

    pub(crate) fn switch_to(&self, catalog: Arc<Catalog>) {
        catalog.arrange(&self.recorder);
        self.catalog.send_replace(Some(catalog));
    }
}

impl<'a> Swap<'a> {
    /// A model that loads on demand is warmed only if it is taking over from one that is loaded.
    fn new(gateway: &'a Gateway, old: Arc<Catalog>, new: &'a Catalog) -> Self {
        let is_served = |name: &str| old.models.iter().any(|model| model.name() == name && model.coverage().ready > 0);
        let incoming = lacking(new, &old).map(|model| (model, is_served(model.name())));
        let incoming = incoming.filter(|(model, is_served)| *is_served || model.settings.replication.min > 0).collect();
        Self { gateway, old, new, incoming, stage: Stage::Beside }
    }

    async fn warm(&mut self) -> Result<(), String> {
        let mut ticks = self.old.dispatcher.ticks();
        self.arrange();
        loop {
            let (mut is_waiting, mut is_crowded) = (false, false);
            for &(model, is_served) in &self.incoming {
                let Coverage { ready, expected, loading, fits, has_failed, obstacle, .. } = model.coverage();
                match ready {
                    _ if loading > 0 => is_waiting = true,
                    1.. => {}
                    0 if has_failed => return Err(obstacle.unwrap_or_default()),
                    0 if expected > 0 => is_waiting = true,
                    0 if fits => is_crowded = true,
                    0 if is_served => {
                        return Err(format!(
                            "no worker can hold the new `{}`: {}",
                            model.name(),
                            obstacle.unwrap_or_default()
                        ));
                    }
                    // There is no worker to try it on, and none to lose by going ahead.
                    0 => {}
                }
            }
            if is_crowded && self.make_way() {
                continue;
            }
            is_waiting |= is_crowded && self.leaving().any(|model| !self.old.dispatcher.is_unused(&model.version));
            if !is_waiting {
                return Ok(());
            }
            let _ = ticks.changed().await;
        }
    }

    /// Takes the next step towards giving the old models' memory to the new. False if there is none yet.
    fn make_way(&mut self) -> bool {
        match self.stage {
            Stage::Beside => {
                let held: Vec<String> = self.leaving().map(|model| model.name().into()).collect();
                tracing::info!(models = held.join(", "), "the old and the new do not fit together, so requests wait");
                self.gateway.catalog.send_replace(Some(Arc::new(Catalog { held, ..Catalog::clone(&self.old) })));
                self.stage = Stage::Draining;
            }
            Stage::Draining if !self.leaving().any(ServedModel::has_requests) => {
                self.stage = Stage::Cleared;
                self.arrange();
            }
            _ => return false,
        }
        true
    }

    /// Has the fleet keep both catalogs' pools and models, and plan for them at once.
    fn arrange(&self) {
        let (old, new) = (&self.old.registry, &self.new.registry);
        let only_old = old.pools.iter().filter(|pool| new.pools.iter().all(|other| other.name != pool.name));
        let warm = |(model, _): &(&ServedModel, bool)| {
            let replication = Replication { min: model.settings.replication.min.max(1), ..model.settings.replication };
            (model.version.slot, Model { replication, ..model.settings.clone() })
        };
        let is_kept = |model: &&Arc<ServedModel>| {
            self.stage != Stage::Cleared || self.leaving().all(|other| other.name() != model.name())
        };
        let kept = self.old.models.iter().filter(is_kept).map(|model| (model.version.slot, model.settings.clone()));
        let wanted: Vec<_> = self.incoming.iter().map(warm).chain(kept).collect();
        self.old.dispatcher.arrange(&new.pools.iter().chain(only_old).collect::<Vec<_>>(), &new.fleet, &wanted);
        self.old.dispatcher.tick();
    }

    fn leaving(&self) -> impl Iterator<Item = &ServedModel> {
        lacking(&self.old, self.new)
    }
}

impl Drop for Swap<'_> {
    fn drop(&mut self) {
        if self.stage != Stage::Committed {
            self.gateway.switch_to(Arc::clone(&self.old));
        }
    }
}

/// The models of `catalog` whose versions `other` lacks.
fn lacking<'a>(catalog: &'a Catalog, other: &Catalog) -> impl Iterator<Item = &'a ServedModel> + use<'a> {
    let slots: Vec<usize> = other.models.iter().map(|model| model.version.slot).collect();
    catalog.models.iter().filter(move |model| !slots.contains(&model.version.slot)).map(|model| &**model)
}

/// The upstreams that would answer for a name now in use, from servers that do not answer for it yet.
fn taking_over(new: &Catalog, old: &Catalog) -> Vec<Arc<Upstream>> {
    let upstreams = |catalog: &Catalog, name: &str| {
        catalog.find(name).into_iter().flatten().filter_map(|(target, _)| match target {
            Target::Upstream(upstream) => Some(upstream),
            Target::Served(_) => None,
        })
    };
    let is_same = |a: &Upstream, b: &Upstream| {
        (&a.settings.urls, &a.settings.api_key_env) == (&b.settings.urls, &b.settings.api_key_env)
    };
    let for_name =
        |name| upstreams(new, name).filter(move |own| !upstreams(old, name).any(|other| is_same(own, &other)));
    old.names().flat_map(for_name).collect()
}
