//! The path of a request: key, wire format, limits, response cache, admission, text, worker or upstream, and back
//! as events, with a row in the ledger before the last of them.

mod accounts;
mod answer;
mod backlog;
mod batches;
mod cache;
mod catalog;
mod choice;
mod dispatch;
mod generate;
mod http;
mod notify;
mod prompt;
mod record;
mod relay;
mod reload;
mod reply;
mod served;
mod storage;
mod swap;
mod telemetry;
mod transcript;
mod upstream;

use std::sync::Arc;
use std::time::Duration;

use aloft_fleet::DeploymentInfo;
use aloft_ledger::{Leadership, Ledger, Recorder, SpoolStatus};
use aloft_registry::Registry;
use aloft_types::{ApiError, ErrorKind};
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

pub use accounts::{Accounts, AdminCall, NewKey, NewOverride, new_secret};
pub use catalog::{Catalog, ResolvedRegistry};
pub use dispatch::{Finding, Session, audit_json};
pub use http::Server;
pub use notify::Notifier;
pub use served::ModelInfo;

use batches::Batches;
use cache::ResponseCache;
use dispatch::Dispatcher;
use reload::Reloads;
use telemetry::{Metrics, Traces};

/// How long a request waits for the models' tokenizers to be read.
const LOAD_WAIT: Duration = Duration::from_secs(60);
/// How long shutdown waits for workers to let go of cancelled requests.
const RECORD_WAIT: Duration = Duration::from_secs(5);

/// What a gateway needs beside its registry and its ledger.
pub struct Setup {
    pub admin_key: String,
    /// Opens `/metrics`, and nothing else.
    pub metrics_key: Option<String>,
    pub notifier: Notifier,
    pub leadership: Leadership,
}

pub struct Gateway {
    /// `None` until the models' tokenizers have been read.
    catalog: watch::Sender<Option<Arc<Catalog>>>,
    reloads: Reloads,
    cache: Arc<ResponseCache>,
    accounts: Accounts,
    batches: Batches,
    /// Brings the next sweep of expired files forward.
    sweep_now: Notify,
    admin_key: blake3::Hash,
    metrics_key: Option<blake3::Hash>,
    metrics: Arc<Metrics>,
    traces: Option<Traces>,
    leadership: Leadership,
    /// Set to end the batches and the sweeps, which a successor is to take up.
    retiring: watch::Sender<bool>,
    ledger: Ledger,
    recorder: Recorder,
    notifier: Notifier,
    /// Set to end every generation. Each request holds a receiver until it is recorded.
    stopping: watch::Sender<bool>,
}

impl Gateway {
    pub async fn start(registry: &Registry, ledger: Ledger, setup: Setup) -> Result<Arc<Self>, String> {
        let Setup { admin_key, metrics_key, notifier, leadership } = setup;
        let traces = registry.tracing.as_ref().map(Traces::start).transpose()?;
        let accounts = Accounts::open(ledger.clone(), registry, notifier.clone()).await.map_err(unreadable)?;
        accounts.announce_budgets();
        let recorder = Recorder::start(ledger.clone(), registry.retention);
        tokio::spawn(announce_ledger_failures(recorder.failure(), notifier.clone()));
        tokio::spawn(announce_outages(ledger.spool_status(), notifier.clone()));
        let unfinished = ledger.unfinished_batches().await.map_err(unreadable)?;
        let gateway = Arc::new(Self {
            catalog: watch::Sender::new(None),
            reloads: Reloads::default(),
            cache: ResponseCache::new(&registry.cache),
            accounts,
            batches: Batches::default(),
            sweep_now: Notify::new(),
            admin_key: blake3::hash(admin_key.as_bytes()),
            metrics_key: metrics_key.map(|key| blake3::hash(key.as_bytes())),
            metrics: Metrics::new().into(),
            traces,
            leadership,
            retiring: watch::Sender::new(false),
            ledger,
            recorder,
            notifier,
            stopping: watch::Sender::new(false),
        });
        unfinished.into_iter().for_each(|batch| gateway.run_batch(batch));
        gateway.spawn_task(Self::report_batches);
        gateway.spawn_task(Self::sweep);
        gateway.spawn_task(Self::count_costs);
        if gateway.leadership.term().is_some() {
            gateway.spawn_task(async |gateway| gateway.accounts.follow_ledger().await);
        }
        Ok(gateway)
    }

    /// Runs a task from when there is a catalog until the gateway stops.
    fn spawn_task<Task>(self: &Arc<Self>, start: impl FnOnce(Arc<Self>) -> Task)
    where
        Task: Future<Output = ()> + Send + 'static,
    {
        let (task, mut catalog, mut retiring) =
            (start(Arc::clone(self)), self.catalog.subscribe(), self.retiring.subscribe());
        tokio::spawn(async move {
            let once_ready = async {
                drop(catalog.wait_for(Option::is_some).await);
                task.await;
            };
            tokio::select! { biased; _ = retiring.wait_for(|&retiring| retiring) => {}, () = once_ready => {} }
        });
    }

    /// Takes over the machines that an earlier gateway left, and makes the first catalog.
    pub async fn prepare(
        &self,
        resolved: ResolvedRegistry,
        site: DeploymentInfo,
        providers: aloft_fleet::ProviderFactory,
    ) -> Result<Catalog, String> {
        let dispatcher = Dispatcher::start(
            &resolved.registry.pools,
            site,
            providers,
            &self.ledger,
            self.recorder.clone(),
            self.notifier.clone(),
            Arc::clone(&self.metrics),
        );
        let dispatcher = dispatcher.await.map_err(unreadable)?;
        Catalog::new(resolved, &dispatcher, None).inspect(|catalog| catalog.arrange(&self.recorder))
    }

    /// Starts to answer from the first catalog.
    pub fn publish(&self, catalog: Catalog) {
        catalog.dispatcher.begin();
        self.catalog.send_replace(Some(Arc::new(catalog)));
    }

    /// Completes when the embedded worker, if there is one, has its first models.
    pub async fn started(&self) {
        let Ok(catalog) = self.catalog_now() else { return };
        let mut ticks = catalog.dispatcher.ticks();
        while catalog.dispatcher.is_starting() && ticks.changed().await.is_ok() {}
    }

    /// Ends the requests under way and records them. False if the ledger could not take every row.
    pub async fn close(&self, has_lost_leadership: bool) -> bool {
        self.stop_requests().await;
        if let Ok(catalog) = self.catalog_now() {
            catalog.dispatcher.close(has_lost_leadership).await;
        }
        if let Some(traces) = &self.traces {
            traces.flush().await;
        }
        self.recorder.close().await
    }

    /// Lets a standby take over now, while the replies under way here finish.
    pub async fn hand_over(&self) {
        self.retiring.send_replace(true);
        let recorded = async {
            self.retiring.closed().await;
            self.recorder.flush().await
        };
        let _ = timeout(RECORD_WAIT, recorded).await;
        self.leadership.give_up().await;
    }

    async fn stop_requests(&self) {
        self.retiring.send_replace(true);
        self.stopping.send_replace(true);
        let _ = timeout(RECORD_WAIT, async { tokio::join!(self.retiring.closed(), self.stopping.closed()) }).await;
    }

    /// What `aloft status` shows.
    fn status(&self) -> Result<Value, ApiError> {
        let (mut status, backlog) = (self.catalog_now()?.status(), self.ledger.spool_status().borrow().clone());
        status["registry"] = self.reloads.status();
        status["ledger"] = json!({
            "term": self.leadership.term(),
            "problem": *self.recorder.failure().borrow(),
            "outage": backlog.outage,
            "waiting_requests": backlog.requests,
        });
        Ok(status)
    }

    fn catalog_now(&self) -> Result<Arc<Catalog>, ApiError> {
        self.catalog.borrow().clone().ok_or_else(still_loading)
    }

    async fn catalog(&self) -> Result<Arc<Catalog>, ApiError> {
        let _ = timeout(LOAD_WAIT, self.catalog.subscribe().wait_for(Option::is_some)).await;
        self.catalog_now()
    }

    /// No work is taken on that could not be recorded.
    fn check_ledger(&self) -> Result<(), ApiError> {
        self.recorder.failure().borrow().as_ref().map_or(Ok(()), |_| Err(record::ledger_unavailable()))
    }
}

fn unreadable(error: aloft_ledger::Error) -> String {
    format!("cannot read the ledger: {error}")
}

fn still_loading() -> ApiError {
    ApiError::retryable(ErrorKind::Unavailable, "the models are still loading")
}

/// Unique, and in order of time.
fn new_id() -> String {
    uuid::Uuid::now_v7().simple().to_string()
}

fn new_file_id() -> String {
    format!("file-{}", new_id())
}

async fn announce_ledger_failures(mut failure: watch::Receiver<Option<String>>, notifier: Notifier) {
    while failure.changed().await.is_ok() {
        let error = failure.borrow_and_update().clone();
        if let Some(error) = error {
            tracing::error!(error, "the ledger cannot be written");
            notifier.send(&format!("The ledger cannot be written, so requests are refused until it can: {error}"));
        } else {
            notifier.send("The ledger can be written again, and the rows that were waiting are in it.");
        }
    }
}

async fn announce_outages(mut backlog: watch::Receiver<SpoolStatus>, notifier: Notifier) {
    while let Ok(Some(problem)) =
        backlog.wait_for(|backlog| backlog.outage.is_some()).await.map(|backlog| backlog.outage.clone())
    {
        notifier.send(&format!(
            "The database is away. Requests are still served, and their rows wait on the gateway's disk; \
             no machine is launched until it is back. The cause: {problem}"
        ));
        if backlog.wait_for(|backlog| backlog.outage.is_none() && backlog.requests == 0).await.is_ok() {
            notifier.send("The database is back, and has the rows that were waiting.");
        }
    }
}
