//! Who is asking: workloads, their keys, and what each may still use.

mod admin;
mod tenant;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::{Holder, Key, Ledger};
use aloft_policy::BudgetState;
use aloft_registry::Registry;
use aloft_types::{ApiError, ErrorKind, Provider, Workload};
use parking_lot::RwLock;

pub use admin::{AdminCall, NewKey, NewOverride};
pub use tenant::WorkloadState;

use crate::Notifier;

const CATCH_UP_INTERVAL: Duration = Duration::from_secs(10);

/// Keys are read from the ledger once, so only one of these may be open on it at a time.
pub struct Accounts {
    ledger: Ledger,
    notifier: Notifier,
    tenants: RwLock<BTreeMap<Arc<str>, Arc<WorkloadState>>>,
    /// By hash. Revoked keys stay.
    keys: RwLock<HashMap<String, Key>>,
    /// Likewise. They are apart so that making one does not close the API.
    join_tokens: RwLock<HashMap<String, Key>>,
    manual_pools: RwLock<Vec<String>>,
    /// Keys are needed even before there are any.
    is_closed: bool,
}

#[derive(Clone)]
pub struct Caller {
    pub tenant: Arc<WorkloadState>,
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
            tenants: RwLock::default(),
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
            budget_states.push(tenant::read_budget_state(workload, &self.ledger).await?);
        }
        let mut tenants = self.tenants.write();
        let tenant = |(workload, budget_state): (&Workload, _)| {
            let tenant = WorkloadState::new(
                workload.clone(),
                budget_state,
                tenants.get(&workload.name).map(|known| &**known),
                &self.notifier,
            );
            (Arc::clone(&workload.name), Arc::new(tenant))
        };
        *tenants = registry.workloads.iter().zip(budget_states).map(tenant).collect();
        let manual = registry.pools.iter().filter(|pool| pool.provider == Provider::Manual);
        *self.manual_pools.write() = manual.map(|pool| pool.name.clone()).collect();
        Ok(())
    }

    /// Adds to budgets what earlier gateways on a shared ledger write to it late.
    pub(crate) async fn follow_ledger(&self) {
        loop {
            tokio::time::sleep(CATCH_UP_INTERVAL).await;
            let tenants: Vec<_> = self.tenants.read().values().cloned().collect();
            for tenant in tenants {
                tenant.catch_up(&self.ledger).await;
            }
        }
    }

    /// A budget may have been added or lowered since the last run, and so be spent with no line crossed.
    pub(crate) fn announce_budgets(&self) {
        self.tenants.read().values().for_each(|tenant| tenant.announce_budget());
    }

    /// Each workload that has a budget, and how it stands.
    pub(crate) fn budget_states(&self) -> Vec<(Arc<str>, BudgetState)> {
        self.tenants
            .read()
            .iter()
            .filter_map(|(name, tenant)| Some((Arc::clone(name), tenant.budget_state()?)))
            .collect()
    }

    /// True once a key has existed, even if all are revoked: losing the last must not open the door.
    pub(crate) fn require_keys(&self) -> bool {
        self.is_closed || !self.keys.read().is_empty()
    }

    /// While there are no keys, any or none will do: the SDKs insist on sending one.
    pub(crate) fn identify(&self, secret: Option<&str>) -> Result<Caller, ApiError> {
        let keys = self.keys.read();
        if keys.is_empty() && !self.is_closed {
            return Ok(Caller { tenant: self.tenant(Workload::DEFAULT)?, key_id: None });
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
        Ok(Caller { tenant: self.tenant(workload).map_err(retired)?, key_id: Some(key.id.clone()) })
    }

    /// The id and the pool of a join token that has not been revoked.
    pub(crate) fn join_token(&self, secret: &str) -> Option<(String, String)> {
        let tokens = self.join_tokens.read();
        let token = tokens.get(&hash(secret)).filter(|token| token.revoked_at.is_none())?;
        Some((token.id.clone(), token.holder.pool()?.to_owned()))
    }

    fn table_of(&self, holder: &Holder) -> &RwLock<HashMap<String, Key>> {
        if holder.pool().is_some() { &self.join_tokens } else { &self.keys }
    }

    pub(crate) fn tenant(&self, name: &str) -> Result<Arc<WorkloadState>, ApiError> {
        let tenants = self.tenants.read();
        tenants.get(name).cloned().ok_or_else(|| {
            let known = tenants.keys().map(|name| &**name).collect::<Vec<_>>().join(", ");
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
fn hash(secret: &str) -> String {
    blake3::hash(secret.as_bytes()).to_string()
}
