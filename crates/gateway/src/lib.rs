//! The data plane: from an HTTP request to a worker or an upstream, and back as events, with a row in the ledger before
//! the last of them. `pipeline` has the path of a request. This file builds the parts, and starts and stops them.
//!
//! The modules are layers, and each may use only those after it: `http`, `admin`, `batches`, `pipeline`, `storage`,
//! `catalog`, `backend`, `workers`, `cache`, `metering`, `accounts`, `resources`, `stream`, `telemetry`,
//! `tasks` and `ids`.

// An optimized build lays out each future with all those that it awaits, and a report's are many levels deep.
#![recursion_limit = "256"]

mod accounts;
mod admin;
mod backend;
mod batches;
mod cache;
mod catalog;
mod http;
mod ids;
mod metering;
mod pipeline;
mod resources;
mod storage;
mod stream;
mod tasks;
mod telemetry;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use aloft_fleet::{ControlHandle, DeploymentInfo, ProviderFactory};
use aloft_ledger::{Leadership, Ledger, Recorder};
use aloft_registry::Registry;
use aloft_types::Priority;
use tokio::time::timeout;

pub use accounts::{
    Accounts, AdminCall, NewBudget, NewCorrection, NewKey, NewLimits, NewOverride, Operator, Rotation, key_id,
    new_secret,
};
pub use admin::{Adviser, Review};
pub use backend::{ModelInfo, UpstreamClient};
pub use catalog::{Catalog, ResolvedRegistry};
pub use http::Server;
pub use telemetry::Notifier;
pub use workers::Session;

use admin::{Admin, Advice};
use backend::Hosts;
use batches::Batches;
use cache::ResponseCache;
use catalog::CurrentCatalog;
use http::Parts;
use metering::Metering;
use pipeline::Pipeline;
use storage::{Room, Storage};
use tasks::{STOP_WAIT, TaskGroup};
use telemetry::{FleetObserver, Metrics, Traces, announce_ledger_failures, announce_outages};
use workers::{Routing, Workers};

/// At shutdown, for the times at which keys were last used.
const KEY_USES_WAIT: Duration = Duration::from_secs(1);

/// What a gateway needs beside its registry and its ledger.
pub struct Setup {
    pub admin_key: String,
    /// Opens `/metrics`, and nothing else.
    pub metrics_key: Option<String>,
    pub notifier: Notifier,
    pub leadership: Leadership,
    pub adviser: Option<Adviser>,
}

pub struct Gateway {
    parts: Arc<Parts>,
    /// The batches and the sweeps, which a successor is to take up.
    background: TaskGroup,
}

impl Gateway {
    /// It answers for no model until it has a catalog: see [`Self::prepare`].
    pub async fn start(registry: &Registry, ledger: Ledger, setup: Setup) -> Result<Self, String> {
        let Setup { admin_key, metrics_key, notifier, leadership, adviser } = setup;
        let traces = registry.tracing.as_ref().map(Traces::start).transpose()?;
        let accounts = Arc::new(Accounts::open(ledger.clone(), registry, notifier.clone()).await.map_err(unreadable)?);
        accounts.announce_budgets();
        let recorder = Recorder::start(ledger.clone(), registry.retention);
        tokio::spawn(announce_ledger_failures(recorder.failure(), notifier.clone()));
        tokio::spawn(announce_outages(ledger.clone(), notifier.clone()));
        let unfinished_batches = ledger.unfinished_batches().await.map_err(unreadable)?;

        let (catalog, background) = (CurrentCatalog::default(), TaskGroup::default());
        let metering = Arc::new(Metering { recorder, metrics: Metrics::new().into(), requests: TaskGroup::default() });
        let room = Room::open(ledger.clone(), metering.recorder.clone(), registry.shared_storage).await;
        let storage = Arc::new(Storage::new(ledger.clone(), room.map_err(unreadable)?, catalog.clone()));
        let cache = ResponseCache::new(&registry.cache);
        let pipeline = Arc::new(Pipeline {
            catalog: catalog.clone(),
            cache,
            storage: storage.clone(),
            notifier: notifier.clone(),
        });
        let batches = Arc::new(Batches::new(pipeline.clone(), accounts.clone(), metering.clone(), background.clone()));
        let admin = Arc::new(Admin {
            catalog: catalog.clone(),
            accounts: accounts.clone(),
            metering: metering.clone(),
            advice: Advice::new(adviser, ledger.clone()),
            ledger,
            leadership,
            notifier,
            reloads: Default::default(),
        });
        let admin_key = blake3::hash(admin_key.as_bytes());
        let metrics_key = metrics_key.map(|key| blake3::hash(key.as_bytes()));
        let parts =
            Parts { pipeline, catalog, accounts, metering, storage, batches, admin, traces, admin_key, metrics_key };

        let gateway = Self { parts: Arc::new(parts), background };
        for batch in unfinished_batches {
            gateway.parts.batches.run(batch);
        }
        gateway.start_background_tasks();
        Ok(gateway)
    }

    /// From now on `server` answers as the active gateway.
    pub fn serve_on(&self, server: &Server) {
        server.activate(&self.parts);
    }

    /// Starts the control plane, which takes over the machines that an earlier gateway left. Returns the first catalog.
    pub async fn prepare(
        &self,
        resolved: ResolvedRegistry,
        deployment: DeploymentInfo,
        providers: ProviderFactory,
    ) -> Result<Catalog, String> {
        let Admin { ledger, notifier, metering, .. } = &*self.parts.admin;
        let (recorder, metrics) = (&metering.recorder, Arc::clone(&metering.metrics));
        let routing = Arc::<Routing>::default();
        let observer = Box::new(FleetObserver { metrics: metrics.clone(), notifier: notifier.clone() });
        let hosts = Arc::new(Hosts::new(recorder.clone(), &deployment.secret));
        let pools = &resolved.registry.pools;
        let control =
            ControlHandle::start(pools, deployment, providers, ledger, recorder.clone(), routing.clone(), observer);
        let workers = Arc::new(Workers { control: control.await?, routing, metrics, adapters: Default::default() });
        let audited = Arc::clone(&hosts);
        workers.control.tell(move |plane| plane.audit_also(move |now| audited.findings(now)));
        let Registry { adapters, workloads, .. } = &resolved.registry;
        let bases = adapters.iter().map(|adapter| (adapter.settings.name.clone(), adapter.base.clone())).collect();
        let background = workloads.iter().filter(|workload| workload.priority == Priority::Background);
        let background = background.map(|workload| workload.name.to_string()).collect();
        let catalog = Catalog::new(resolved, &workers, &hosts, None).await?;
        catalog.apply();
        let control = workers.control.clone();
        tokio::spawn(async move { control.recall_traffic(bases, background).await });
        Ok(catalog)
    }

    /// Starts to answer from the first catalog.
    pub async fn publish(&self, catalog: Catalog) {
        // If the control plane has stopped, `failure` says so.
        let _ = catalog.workers.control.begin().await;
        self.parts.catalog.set(Arc::new(catalog));
    }

    /// Completes when the embedded worker, if there is one, has its first models.
    pub async fn started(&self) {
        let Some(control) = self.control() else { return };
        while control.ask(|plane| plane.is_starting()).await == Ok(true) && control.next_tick().await.is_ok() {}
    }

    /// Completes only if the control plane has crashed, after which the gateway cannot go on.
    pub async fn failure(&self) -> String {
        let Some(control) = self.control() else { return std::future::pending().await };
        loop {
            if let Err(error) = control.next_tick().await {
                return error.message;
            }
        }
    }

    /// `actor` is who or what its events name.
    pub fn ask_for_reload(&self, actor: &str) {
        self.parts.admin.ask_for_reload(actor);
    }

    /// Revoked ones count.
    pub fn has_api_key(&self) -> bool {
        self.parts.accounts.has_api_key()
    }

    /// Carries out reloads, for ever, with the registry that `read` returns.
    pub async fn follow(&self, read: impl AsyncFn() -> Result<ResolvedRegistry, String>) {
        self.parts.admin.follow(read).await;
    }

    /// An error has changed nothing.
    pub async fn swap(&self, resolved: ResolvedRegistry) -> Result<(), String> {
        self.parts.admin.swap(resolved).await
    }

    /// Lets a standby take over now, while the replies under way here finish.
    pub async fn hand_over(&self) {
        let recorded = async {
            self.background.stop().await;
            let _ = self.parts.metering.recorder.flush().await;
            self.parts.admin.ledger.caught_up().await;
        };
        let _ = timeout(STOP_WAIT, recorded).await;
        self.parts.admin.leadership.give_up().await;
    }

    /// Ends the requests under way and records them. False if the ledger could not take every row.
    pub async fn close(&self, has_lost_leadership: bool) -> bool {
        let stopped = async { tokio::join!(biased; self.background.stop(), self.parts.metering.requests.stop()) };
        let _ = timeout(STOP_WAIT, stopped).await;
        let _ = timeout(KEY_USES_WAIT, self.parts.accounts.save_key_uses()).await;
        if let Some(control) = self.control() {
            control.close(has_lost_leadership).await;
        }
        if let Some(traces) = &self.parts.traces {
            traces.flush().await;
        }
        self.parts.metering.recorder.close().await
    }

    fn start_background_tasks(&self) {
        let Parts { batches, storage, metering, accounts, admin, .. } = &*self.parts;
        let (metering, accounts) = (Arc::clone(metering), Arc::clone(accounts));
        self.background.spawn(Arc::clone(batches).report_backlogs());
        self.background.spawn(Arc::clone(storage).sweep());
        self.background.spawn(Arc::clone(&storage.room).watch_disk());
        self.background.spawn(async move { metering.metrics.count_costs(&metering.recorder).await });
        let (is_shared, admin) = (admin.leadership.term().is_some(), Arc::clone(admin));
        self.background.spawn(async move { accounts.follow_ledger(is_shared).await });
        self.background.spawn(async move { admin.send_reviews().await });
    }

    fn control(&self) -> Option<ControlHandle> {
        Some(self.parts.catalog.now().ok()?.workers.control.clone())
    }
}

fn unreadable(error: aloft_ledger::Error) -> String {
    format!("cannot read the ledger: {error}")
}
