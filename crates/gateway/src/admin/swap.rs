//! Going from one catalog to the next: warm, switch, drain, or roll back.

use std::sync::Arc;
use std::time::Duration;

use aloft_fleet::Desired;
use aloft_policy::Coverage;
use aloft_registry::Model;
use aloft_types::{ApiError, Replication, Span};
use futures_util::future::{join_all, try_join_all};
use tokio::time::timeout;

use super::state::Admin;
use crate::backend::{Backend, NativeModel, Upstream};
use crate::catalog::{Catalog, ResolvedRegistry};

/// For the new models to load, or the longest `boot_timeout` if that is more.
const WARM_LIMIT: Duration = Duration::from_secs(30 * 60);

/// Until it is committed, dropping it puts everything back.
struct Swap<'a> {
    admin: &'a Admin,
    old: Arc<Catalog>,
    new: &'a Catalog,
    /// The new models that must load first, each with whether its name is being served now.
    incoming: Vec<(&'a NativeModel, bool)>,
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

impl Admin {
    /// An error has changed nothing, and so has dropping this before it completes.
    pub async fn swap(&self, resolved: ResolvedRegistry) -> Result<(), String> {
        let old = self.catalog.now().map_err(message)?;
        let pools = resolved.registry.pools.clone();
        old.workers.control.ask(move |plane| plane.check_pools(&pools)).await.map_err(message)??;
        let limit = resolved.registry.pools.iter().map(|pool| pool.boot_timeout).fold(WARM_LIMIT, Duration::max);
        let new = Catalog::new(resolved, &old.workers, &old.hosts, Some(&old)).await?;
        let prove = async |upstream: Arc<Upstream>| upstream.prove(&upstreams(&old, &upstream.settings.name)).await;
        try_join_all(taking_over(&new, &old).into_iter().map(prove)).await?;
        let recovered = join_all(new.upstreams.iter().map(|upstream| upstream.drained_hosts_that_answer())).await;
        let mut swap = Swap::new(self, old, &new);
        timeout(limit, swap.warm())
            .await
            .map_err(|_| format!("the new models were not ready within {}", Span(limit)))??;
        self.accounts.amend(&new.registry).await.map_err(|error| format!("cannot read the ledger: {error}"))?;
        swap.stage = Stage::Committed;
        self.switch_to(Arc::new(new.clone()));
        for host in recovered.iter().flatten() {
            host.resume();
        }
        Ok(())
    }

    fn switch_to(&self, catalog: Arc<Catalog>) {
        catalog.apply();
        self.catalog.set(catalog);
    }
}

impl<'a> Swap<'a> {
    /// A model that loads on demand is warmed only if it is taking over from one that is loaded.
    fn new(admin: &'a Admin, old: Arc<Catalog>, new: &'a Catalog) -> Self {
        let is_served = |name: &str| old.models.iter().any(|model| model.name() == name && model.coverage().ready > 0);
        let incoming = lacking(new, &old).map(|model| (model, is_served(model.name())));
        let incoming = incoming.filter(|(model, is_served)| *is_served || model.settings.replication.min > 0).collect();
        Self { admin, old, new, incoming, stage: Stage::Beside }
    }

    async fn warm(&mut self) -> Result<(), String> {
        self.keep_both().await?;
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
            if is_crowded && self.make_way().await? {
                continue;
            }
            is_waiting |= is_crowded && self.leaving().any(|model| !model.coverage().is_unused);
            if !is_waiting {
                return Ok(());
            }
            self.old.workers.control.next_tick().await.map_err(message)?;
        }
    }

    /// Takes the next step towards giving the old models' memory to the new. False if there is none yet.
    async fn make_way(&mut self) -> Result<bool, String> {
        match self.stage {
            Stage::Beside => {
                let paused: Vec<String> = self.leaving().map(|model| model.name().into()).collect();
                tracing::info!(models = paused.join(", "), "the old and the new do not fit together, so requests wait");
                self.admin.catalog.set(Arc::new(Catalog { paused, ..Catalog::clone(&self.old) }));
                self.stage = Stage::Draining;
            }
            Stage::Draining if !self.leaving().any(NativeModel::has_requests) => {
                self.stage = Stage::Cleared;
                self.keep_both().await?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Has the fleet keep both catalogs' pools and models, and waits until it has planned for them.
    async fn keep_both(&self) -> Result<(), String> {
        let (old, new) = (&self.old.registry, &self.new.registry);
        let only_old = old.pools.iter().filter(|pool| new.pools.iter().all(|other| other.name != pool.name));
        let warm = |(model, _): &(&NativeModel, bool)| {
            let replication = Replication { min: model.settings.replication.min.max(1), ..model.settings.replication };
            (Arc::clone(&model.version), Model { replication, ..model.settings.clone() })
        };
        let cleared: Vec<&str> =
            self.leaving().filter(|_| self.stage == Stage::Cleared).map(NativeModel::name).collect();
        let kept = self.old.models.iter().filter(|model| !cleared.contains(&model.name()));
        let kept = kept.map(|model| (Arc::clone(&model.version), model.settings.clone()));
        let desired = Desired {
            pools: new.pools.iter().chain(only_old).cloned().collect(),
            settings: new.fleet.clone(),
            versions: self.incoming.iter().map(warm).chain(kept).collect(),
        };
        let control = &self.old.workers.control;
        control.tell(|plane| plane.set_desired(desired));
        control.ask_after_tick(|_| ()).await.map_err(message)
    }

    fn leaving(&self) -> impl Iterator<Item = &NativeModel> {
        lacking(&self.old, self.new)
    }
}

impl Drop for Swap<'_> {
    fn drop(&mut self) {
        if self.stage != Stage::Committed {
            self.admin.switch_to(Arc::clone(&self.old));
        }
    }
}

fn message(error: ApiError) -> String {
    error.message
}

/// The models of `catalog` whose versions `other` lacks.
fn lacking<'a>(catalog: &'a Catalog, other: &Catalog) -> impl Iterator<Item = &'a NativeModel> + use<'a> {
    let slots: Vec<usize> = other.models.iter().map(|model| model.version.slot).collect();
    catalog.models.iter().filter(move |model| !slots.contains(&model.version.slot)).map(|model| &**model)
}

/// The upstreams that would answer for a name now in use, in a way that has not answered for it yet.
fn taking_over(new: &Catalog, old: &Catalog) -> Vec<Arc<Upstream>> {
    let is_same = |a: &Upstream, b: &Upstream| a.settings.is_reached_like(&b.settings);
    let for_name = |name| {
        upstreams(new, name)
            .into_iter()
            .filter(move |own| !upstreams(old, name).iter().any(|other| is_same(own, other)))
    };
    let mut changed: Vec<_> = old.names().flat_map(for_name).collect();
    // An upstream is found once for each of its aliases and splits.
    changed.sort_by(|a, b| a.settings.name.cmp(&b.settings.name));
    changed.dedup_by(|a, b| Arc::ptr_eq(a, b));
    changed
}

/// Those that may answer for a name.
fn upstreams(catalog: &Catalog, name: &str) -> Vec<Arc<Upstream>> {
    let upstream = |(target, _)| if let Backend::Upstream(upstream) = target { Some(upstream) } else { None };
    catalog.find(name).into_iter().flatten().filter_map(upstream).collect()
}
