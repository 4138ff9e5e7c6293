//! Every workload and key, and finding out whose a secret is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::Ledger;
use aloft_policy::BudgetState;
use aloft_registry::Registry;
use aloft_types::{ApiError, ErrorKind, Provider, Workload};
use jiff::Timestamp;
use parking_lot::RwLock;

use super::caller::Caller;
use super::keys::{Keys, recorded_budget};
use super::operator::Operator;
use super::workload::{WorkloadState, recorded_budgets};
use crate::resources::MemoryBudget;
use crate::telemetry::Notifier;

const CATCH_UP_INTERVAL: Duration = Duration::from_secs(10);

/// Keys are read from the ledger once, so only one of these may be open on it at a time.
pub struct Accounts {
    pub(super) ledger: Ledger,
    notifier: Notifier,
    pub(crate) memory: Arc<MemoryBudget>,
    pub(super) workloads: RwLock<BTreeMap<Arc<str>, Arc<WorkloadState>>>,
    pub(super) keys: RwLock<Keys>,
    pub(super) manual_pools: RwLock<Vec<String>>,
    /// Keys are needed even before there are any.
    is_closed: bool,
}

impl Accounts {
    pub async fn open(ledger: Ledger, registry: &Registry, notifier: Notifier) -> Result<Self, aloft_ledger::Error> {
        let accounts = Self {
            keys: Keys::read(&ledger).await?.into(),
            ledger,
            notifier,
            memory: MemoryBudget::new(registry.server.request_memory_bytes),
            workloads: RwLock::default(),
            manual_pools: RwLock::default(),
            is_closed: registry.server.require_keys,
        };
        accounts.amend(registry).await.map(|()| accounts)
    }

    /// Takes on a registry's workloads. Each keeps what it has spent and reserved. An error changes nothing.
    pub(crate) async fn amend(&self, registry: &Registry) -> Result<(), aloft_ledger::Error> {
        let budget_states = recorded_budgets(&Vec::from_iter(&registry.workloads), &self.ledger).await?;
        let mut workloads = self.workloads.write();
        let amended = |(settings, budget_state): (&Workload, _)| {
            let earlier = workloads.get(&settings.name).map(|known| &**known);
            let notifier = self.notifier.and_to(registry.workload_webhooks.get(&*settings.name));
            let workload = WorkloadState::new(settings.clone(), budget_state, earlier, &self.memory, notifier);
            (Arc::clone(&settings.name), Arc::new(workload))
        };
        *workloads = registry.workloads.iter().zip(budget_states).map(amended).collect();
        let manual = registry.pools.iter().filter(|pool| pool.provider == Provider::Manual);
        *self.manual_pools.write() = manual.map(|pool| pool.name.clone()).collect();
        Ok(())
    }

    /// Keeps budgets and the ledger in step, for ever. Earlier gateways write late to a ledger that `is_shared`.
    pub(crate) async fn follow_ledger(&self, is_shared: bool) {
        loop {
            tokio::time::sleep(CATCH_UP_INTERVAL).await;
            self.save_key_uses().await;
            // An outage is reported elsewhere, and the next round makes up for this one.
            let _ = self.catch_up_workloads().await;
            if is_shared {
                let _ = self.catch_up_keys().await;
            }
        }
    }

    pub(super) async fn catch_up_workloads(&self) -> Result<(), aloft_ledger::Error> {
        let workloads: Vec<_> = self.workloads.read().values().cloned().collect();
        let recorded =
            recorded_budgets(&Vec::from_iter(workloads.iter().map(|own| &own.settings)), &self.ledger).await?;
        for (workload, recorded) in workloads.iter().zip(recorded) {
            recorded.inspect(|recorded| workload.catch_up(recorded));
        }
        Ok(())
    }

    async fn catch_up_keys(&self) -> Result<(), aloft_ledger::Error> {
        let keys = self.keys.read().all();
        for key in keys {
            let record = key.record.lock().clone();
            if let (Some(account), None) = (&key.account, record.revoked_at)
                && let Some(recorded) = recorded_budget(&record, &self.ledger).await?
            {
                account.lock().catch_up(Timestamp::now(), &recorded);
            }
        }
        Ok(())
    }

    pub(crate) async fn save_key_uses(&self) {
        let keys = self.keys.read().all();
        let (used, uses): (Vec<_>, Vec<_>) = keys.iter().filter_map(|key| Some((key, key.take_unsaved_use()?))).unzip();
        if !uses.is_empty() && self.ledger.note_key_uses(&uses).await.is_err() {
            used.iter().for_each(|key| key.keep_unsaved_use());
        }
    }

    /// Gives the webhooks a last few seconds, before a command ends.
    pub fn flush_notifications(&self) {
        self.workloads.read().values().for_each(|workload| workload.notifier.flush());
    }

    /// A budget may have been added or lowered since the last run, and so be spent with no line crossed.
    pub(crate) fn announce_budgets(&self) {
        self.workloads.read().values().for_each(|workload| workload.announce_budget());
    }

    /// Each workload that has a budget, and how it stands.
    pub(crate) fn budget_states(&self) -> Vec<(Arc<str>, BudgetState)> {
        self.workloads
            .read()
            .iter()
            .filter_map(|(name, workload)| Some((Arc::clone(name), workload.budget_state()?)))
            .collect()
    }

    /// What each workload holds of the memory for requests.
    pub(crate) fn memory_use(&self) -> Vec<(Arc<str>, usize)> {
        self.workloads.read().iter().map(|(name, workload)| (Arc::clone(name), workload.share.memory_bytes())).collect()
    }

    /// True once an API key has existed, even if all are revoked: losing the last must not open the door.
    pub(crate) fn require_keys(&self) -> bool {
        self.is_closed || self.has_api_key()
    }

    pub(crate) fn has_api_key(&self) -> bool {
        self.keys.read().has_api_key
    }

    /// While there are no keys, any or none will do: the SDKs insist on sending one.
    pub(crate) fn identify(&self, secret: Option<&str>) -> Result<Caller, ApiError> {
        if !self.require_keys() {
            return self.caller(Workload::DEFAULT, None);
        }
        let refused = |message: &str| ApiError::new(ErrorKind::InvalidKey, message);
        let secret = secret.ok_or_else(|| refused("this server needs an API key, as `Authorization: Bearer KEY`"))?;
        let key = self.keys.read().with_secret(secret);
        let workload = key.as_ref().and_then(|key| key.record.lock().holder.workload().map(String::from));
        let (key, workload) = key.zip(workload).ok_or_else(|| refused("this API key is not one of this server's"))?;
        key.use_now("API key")?;
        let retired =
            |_| ApiError::new(ErrorKind::Forbidden, format!("this key's workload `{workload}` is not in the registry"));
        Ok(Caller { workload: self.workload(&workload).map_err(retired)?, key: Some(key) })
    }

    /// For a request that shows no secret: a batch's line, or one from the playground.
    pub(crate) fn caller(&self, workload: &str, key_id: Option<&str>) -> Result<Caller, ApiError> {
        Ok(Caller { workload: self.workload(workload)?, key: key_id.and_then(|id| self.keys.read().with_id(id).ok()) })
    }

    /// `None` unless the secret is a key that was made with a role.
    pub(crate) fn operator(&self, secret: &str) -> Option<Result<Operator, ApiError>> {
        let key = self.keys.read().with_secret(secret)?;
        let record = key.record.lock().clone();
        record.holder.role()?;
        Some(key.use_now("key").map(|()| Operator {
            actor: record.name.unwrap_or(record.id),
            holder: record.holder,
            has_own_key: true,
        }))
    }

    /// The id and the pool of a join token that still works.
    pub(crate) fn join_token(&self, secret: &str) -> Option<(String, String)> {
        let token = self.keys.read().with_secret(secret)?;
        let pool = token.record.lock().holder.pool()?.to_owned();
        token.use_now("join token").ok().map(|()| (token.id.clone(), pool))
    }

    pub(crate) fn workload(&self, name: &str) -> Result<Arc<WorkloadState>, ApiError> {
        let workloads = self.workloads.read();
        workloads.get(name).cloned().ok_or_else(|| {
            let known = workloads.keys().map(|name| &**name).collect::<Vec<_>>().join(", ");
            let message =
                format!("there is no workload `{name}`, only: {known}; add it to the registry under [workloads.NAME]");
            ApiError::new(ErrorKind::NotFound, message).at("workload")
        })
    }
}

pub fn ledger_failed(error: aloft_ledger::Error) -> ApiError {
    ApiError::retryable(ErrorKind::LedgerUnavailable, format!("the ledger failed: {error}"))
}
