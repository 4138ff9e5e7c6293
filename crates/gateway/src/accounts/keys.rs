//! From a key to its workload.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::{Holder, Key, Ledger};
use aloft_policy::BudgetState;
use aloft_registry::Registry;
use aloft_types::{ApiError, ErrorKind, Provider, Workload};
use parking_lot::RwLock;

use super::workload::{WorkloadState, read_budget_state};
use crate::resources::MemoryBudget;
use crate::telemetry::Notifier;

const CATCH_UP_INTERVAL: Duration = Duration::from_secs(10);

/// Keys are read from the ledger once, so only one of these may be open on it at a time.
pub struct Accounts {
    pub(super) ledger: Ledger,
    notifier: Notifier,
    pub(crate) memory: Arc<MemoryBudget>,
    pub(super) workloads: RwLock<BTreeMap<Arc<str>, Arc<WorkloadState>>>,
    /// By hash. Revoked keys stay.
    pub(super) keys: RwLock<HashMap<String, Key>>,
    /// Likewise. They are apart so that making one does not close the API.
    pub(super) join_tokens: RwLock<HashMap<String, Key>>,
    pub(super) manual_pools: RwLock<Vec<String>>,
    /// Keys are needed even before there are any.
    is_closed: bool,
}

#[derive(Clone)]
pub struct Caller {
    pub workload: Arc<WorkloadState>,
    pub key_id: Option<String>,
}

impl Accounts {
    pub async fn open(ledger: Ledger, registry: &Registry, notifier: Notifier) -> Result<Self, aloft_ledger::Error> {
        let all = ledger.keys().await?.into_iter().map(|key| (key.hash.clone(), key));
        let (keys, join_tokens) = all.partition(|(_, key)| key.holder.workload().is_some());
        let (keys, join_tokens) = (RwLock::new(keys), RwLock::new(join_tokens));
        let accounts = Self {
            ledger,
            notifier,
            memory: MemoryBudget::new(registry.server.request_memory_bytes),
            workloads: RwLock::default(),
            keys,
            join_tokens,
            manual_pools: RwLock::default(),
            is_closed: registry.server.require_keys,
        };
        accounts.amend(registry).await.map(|()| accounts)
    }

    /// Takes on a registry's workloads. Each keeps what it has spent and reserved. An error changes nothing.
    pub(crate) async fn amend(&self, registry: &Registry) -> Result<(), aloft_ledger::Error> {
        let mut budget_states = Vec::new();
        for workload in &registry.workloads {
            budget_states.push(read_budget_state(workload, &self.ledger).await?);
        }
        let mut workloads = self.workloads.write();
        let amended = |(settings, budget_state): (&Workload, _)| {
            let earlier = workloads.get(&settings.name).map(|known| &**known);
            let workload = WorkloadState::new(settings.clone(), budget_state, earlier, &self.memory, &self.notifier);
            (Arc::clone(&settings.name), Arc::new(workload))
        };
        *workloads = registry.workloads.iter().zip(budget_states).map(amended).collect();
        let manual = registry.pools.iter().filter(|pool| pool.provider == Provider::Manual);
        *self.manual_pools.write() = manual.map(|pool| pool.name.clone()).collect();
        Ok(())
    }

    /// Adds to budgets what earlier gateways on a shared ledger write to it late.
    pub(crate) async fn follow_ledger(&self) {
        loop {
            tokio::time::sleep(CATCH_UP_INTERVAL).await;
            let workloads: Vec<_> = self.workloads.read().values().cloned().collect();
            for workload in workloads {
                workload.catch_up(&self.ledger).await;
            }
        }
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

    /// True once a key has existed, even if all are revoked: losing the last must not open the door.
    pub(crate) fn require_keys(&self) -> bool {
        self.is_closed || !self.keys.read().is_empty()
    }

    /// While there are no keys, any or none will do: the SDKs insist on sending one.
    pub(crate) fn identify(&self, secret: Option<&str>) -> Result<Caller, ApiError> {
        let keys = self.keys.read();
        if keys.is_empty() && !self.is_closed {
            return Ok(Caller { workload: self.workload(Workload::DEFAULT)?, key_id: None });
        }
        let refused = |message: &str| ApiError::new(ErrorKind::InvalidKey, message);
        let secret = secret.ok_or_else(|| refused("this server needs an API key, as `Authorization: Bearer KEY`"))?;
        let key = keys.get(&hash(secret)).ok_or_else(|| refused("this API key is not one of this server's"))?;
        if key.revoked_at.is_some() {
            return Err(refused("this API key has been revoked"));
        }
        let workload = key.holder.workload().unwrap_or_default();
        let retired =
            |_| ApiError::new(ErrorKind::Forbidden, format!("this key's workload `{workload}` is not in the registry"));
        Ok(Caller { workload: self.workload(workload).map_err(retired)?, key_id: Some(key.id.clone()) })
    }

    /// The id and the pool of a join token that has not been revoked.
    pub(crate) fn join_token(&self, secret: &str) -> Option<(String, String)> {
        let tokens = self.join_tokens.read();
        let token = tokens.get(&hash(secret)).filter(|token| token.revoked_at.is_none())?;
        Some((token.id.clone(), token.holder.pool()?.to_owned()))
    }

    pub(super) fn table_of(&self, holder: &Holder) -> &RwLock<HashMap<String, Key>> {
        if holder.pool().is_some() { &self.join_tokens } else { &self.keys }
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

/// 192 random bits after `prefix`.
pub fn new_secret(prefix: &str) -> std::io::Result<String> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string()))?;
    Ok(bytes.iter().fold(prefix.to_owned(), |text, byte| text + &format!("{byte:02x}")))
}

/// A fast hash is enough, because a key is random and far too long to guess.
pub(super) fn hash(secret: &str) -> String {
    blake3::hash(secret.as_bytes()).to_string()
}
