//! One model on an upstream's servers: its queue, and what is known of each server's health.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aloft_policy::Servers;
use aloft_registry::UpstreamKind;
use aloft_types::{ApiError, EngineKind, ErrorKind, HourlyRate, Priority};
use aloft_wire::Endpoint;
use aloft_wire::admin::{ServerStatus, UpstreamStatus};
use aloft_wire::upstream::Outgoing;
use futures_util::future::{join_all, select_ok};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;

use super::client::UpstreamClient;
use super::host::{Host, Hosts};
use super::queue::Queue;
use super::tokenize::Uncounted;
use crate::accounts::WorkloadState;

/// For each request of a trial, or the upstream's `timeout` if that is less.
const TRIAL_LIMIT: Duration = Duration::from_secs(60);
/// Every reload tries the drained servers, which may well be switched off.
const DRAINED_TRIAL_LIMIT: Duration = Duration::from_secs(5);
/// SGLang preempts only for a priority that is more than 10 higher.
const SGLANG_PRIORITY_STEP: i64 = 100;

pub struct Upstream {
    pub settings: aloft_registry::Upstream,
    /// For each URL.
    pub(super) hosts: Vec<Arc<Host>>,
    pub(super) servers: Mutex<Servers>,
    pub(super) client: UpstreamClient,
    pub(super) queue: Queue,
    /// The endpoint of the first client's request that it answered.
    pub(super) first_answered: OnceLock<Endpoint>,
    all_hosts: Arc<Hosts>,
    /// Until its servers are found to have no route for it.
    may_count_tokens: AtomicBool,
}

impl Upstream {
    pub fn new(settings: &aloft_registry::Upstream, all_hosts: &Arc<Hosts>) -> Result<Self, String> {
        Ok(Self {
            settings: settings.clone(),
            hosts: settings.urls.iter().map(|url| all_hosts.host(settings, url)).collect(),
            servers: Mutex::new(Servers::new(settings.urls.len())),
            client: UpstreamClient::new(settings)?,
            queue: Queue::new(settings),
            first_answered: OnceLock::new(),
            all_hosts: Arc::clone(all_hosts),
            may_count_tokens: AtomicBool::new(true),
        })
    }

    /// Succeeds if any server answers a trial request, of the kind that those it `replaces` have been answering.
    pub async fn prove(&self, replaces: &[Arc<Self>]) -> Result<(), String> {
        let (name, limit) = (&self.settings.name, TRIAL_LIMIT.min(self.settings.timeout));
        let expected = replaces.iter().find_map(|earlier| earlier.first_answered.get().copied());
        let trials =
            (0..self.hosts.len()).map(|server| Box::pin(self.client.trial(&self.settings, server, expected, limit)));
        let (answered, _) = select_ok(trials).await.map_err(|problem| format!("model `{name}`: {problem}"))?;
        match answered.zip(expected) {
            Some((answered, expected)) if answered != expected && !(answered.generates() && expected.generates()) => {
                Err(format!(
                    "model `{name}`: its clients use /v1{}, and `{}` answers only at /v1{}; give it a new name",
                    expected.path(),
                    self.settings.model,
                    answered.path(),
                ))
            }
            _ => Ok(()),
        }
    }

    /// False if it has no server with this id.
    pub fn drain(&self, id: &str) -> bool {
        self.hosts.iter().find(|host| host.bill().id == id).inspect(|host| host.drain()).is_some()
    }

    pub async fn drained_hosts_that_answer(&self) -> Vec<Arc<Host>> {
        let drained: Vec<usize> = (0..self.hosts.len()).filter(|&server| !self.hosts[server].is_open()).collect();
        let trials = join_all(
            drained.iter().map(|&server| self.client.trial(&self.settings, server, None, DRAINED_TRIAL_LIMIT)),
        )
        .await;
        let answered = drained.into_iter().zip(trials).filter(|(_, trial)| trial.is_ok());
        answered.map(|(server, _)| Arc::clone(&self.hosts[server])).collect()
    }

    /// The server's own count, if it has a route for that.
    pub async fn count_tokens(&self, prompt: &Value, workload: &WorkloadState) -> Result<Option<usize>, ApiError> {
        if !self.may_count_tokens.load(Relaxed) || self.outage().is_some() {
            return Ok(None);
        }
        let aloft_types::Workload { name, priority, .. } = &workload.settings;
        let _slot = self.queue.wait(name, *priority, self.queue_timeout(workload)).await?;
        let kind = self.settings.kind;
        match self.client.count_tokens(self.pick(&[])?, kind, prompt).await {
            Ok(count) => return Ok(Some(count)),
            // Another kind of server may have a `/tokenize` that takes another body.
            Err(Uncounted::Refused(error)) if kind == UpstreamKind::Vllm => return Err(error),
            Err(Uncounted::Never) if kind == UpstreamKind::Generic => self.may_count_tokens.store(false, Relaxed),
            Err(_) => {}
        }
        Ok(None)
    }

    /// Calls one of a server's routes that runs no model. The reply is null if the server has no such route.
    pub async fn ask(&self, path: &str, mut body: Value, workload: &WorkloadState) -> Result<Value, ApiError> {
        let aloft_types::Workload { name, priority, .. } = &workload.settings;
        let _slot = self.queue.wait(name, *priority, self.queue_timeout(workload)).await?;
        body["model"] = self.settings.model.as_str().into();
        match self.client.call(self.pick(&[])?, path, &body).await {
            Ok(reply) => Ok(reply),
            Err(Uncounted::Never) => Ok(Value::Null),
            Err(Uncounted::Refused(error)) => Err(error),
            Err(Uncounted::NotNow) => {
                Err(self.explain(ApiError::retryable(ErrorKind::UpstreamFailed, format!("did not answer {path}"))))
            }
        }
    }

    /// What a cached answer must have come from.
    pub fn identity(&self) -> String {
        let aloft_registry::Upstream { name, urls, headers, query, .. } = &self.settings;
        format!("{:?}", (name, urls, headers, query))
    }

    /// `Some` while every server is ejected or drained.
    pub fn outage(&self) -> Option<ApiError> {
        let (servers, now) = (self.servers.lock(), Timestamp::now());
        let open = (0..self.hosts.len()).filter(|&server| self.hosts[server].is_open());
        let problems: Vec<&str> = open.map(|server| servers.health(server).problem(now)).collect::<Option<_>>()?;
        Some(match problems.first() {
            Some(&problem) => self.explain(ApiError::retryable(ErrorKind::UpstreamFailed, problem)),
            None => self.all_drained(),
        })
    }

    pub fn status(&self) -> UpstreamStatus {
        let (servers, now) = (self.servers.lock(), Timestamp::now());
        let server = |(index, (url, host)): (usize, (&String, &Arc<Host>))| {
            let bill = host.bill();
            ServerStatus {
                id: bill.id,
                url: url.clone(),
                hourly_usd: bill.rate.map(HourlyRate::usd),
                running: servers.in_flight(index),
                problem: servers.health(index).problem(now).map(String::from),
                last_failure: servers.health(index).last_failure().map(String::from),
                pool: bill.pool,
                tier: bill.tier,
                state: host.state_name().into(),
            }
        };
        let servers = self.settings.urls.iter().zip(&self.hosts).enumerate().map(server).collect();
        UpstreamStatus { name: self.settings.name.clone(), servers, queued: self.queue.waiting() }
    }

    pub(super) fn pick(&self, tried: &[usize]) -> Result<usize, ApiError> {
        let server = self.servers.lock().pick(Timestamp::now(), tried, |server| self.hosts[server].is_open());
        server.ok_or_else(|| self.all_drained())
    }

    pub(super) fn queue_timeout(&self, workload: &WorkloadState) -> Duration {
        workload.settings.queue_timeout.unwrap_or(self.settings.queue_timeout)
    }

    /// Adds what this kind of server takes, and whatever its servers have been found to need.
    pub fn adapt(&self, request: &mut Outgoing, workload: &str, priority: Priority) -> Result<(), ApiError> {
        match self.settings.kind {
            UpstreamKind::Vllm => request.reword_for(EngineKind::Vllm)?,
            UpstreamKind::Sglang => request.reword_for(EngineKind::Sglang)?,
            UpstreamKind::LlamaServer => request.reword_for(EngineKind::LlamaServer)?,
            UpstreamKind::Generic => {}
        }
        let rank = match priority {
            Priority::Critical => -1,
            Priority::Interactive => 0,
            Priority::Background => 1,
        };
        let salt = |clients_salt: Option<&str>| self.all_hosts.cache_salt(workload, clients_salt);
        match self.settings.kind {
            UpstreamKind::Vllm => request.set_salt_and_priority(salt, rank),
            // It serves the highest number first.
            UpstreamKind::Sglang => request.set_salt_and_priority(salt, -rank * SGLANG_PRIORITY_STEP),
            UpstreamKind::Generic | UpstreamKind::LlamaServer => {}
        }
        for amendment in self.client.known_amendments() {
            request.amend(amendment);
        }
        Ok(())
    }

    /// Completes the message of an error that is not the request's fault. Clients are not told the URL.
    pub(super) fn explain(&self, error: ApiError) -> ApiError {
        if error.kind.allows_fallback() {
            return ApiError { message: format!("the upstream of `{}` {error}", self.settings.name), ..error };
        }
        error
    }

    fn all_drained(&self) -> ApiError {
        self.explain(ApiError::retryable(ErrorKind::NoWorker, "has had all its servers drained"))
    }
}
