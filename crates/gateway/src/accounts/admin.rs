//! What an operator can ask for. The admin API makes these calls, and so does the command line when
//! no gateway is running.

use std::ops::Range;
use std::time::Duration;

use aloft_ledger::report::Query;
use aloft_ledger::{Holder, Key, Override};
use aloft_types::{ApiError, ErrorKind, Named, NanoUsd};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::keys::{Accounts, hash, new_secret};
use super::workload::WorkloadState;

const KEY_PREFIX: &str = "sk-aloft-";
const JOIN_TOKEN_PREFIX: &str = "aloft-join-";
/// A key's id is this many of its first digits, so a key in hand can be found in the list.
const ID_DIGITS: usize = 12;
const REVOKE_RETRY_PAUSE: Duration = Duration::from_millis(500);
const MAX_NOTE_CHARACTERS: usize = 256;

pub enum AdminCall {
    CreateKey(NewKey),
    ListKeys,
    RevokeKey { id: String },
    ListWorkloads,
    OverrideBudget(NewOverride),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    /// For an API key.
    pub workload: Option<String>,
    /// For a join token.
    pub pool: Option<String>,
    pub name: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewOverride {
    pub workload: String,
    /// A negative amount takes back what earlier overrides added.
    pub usd: f64,
    pub by: Option<String>,
    pub reason: Option<String>,
}

impl AdminCall {
    /// Takes a key's id, or the key itself. `None` if it could be neither.
    pub fn revoke(id_or_key: &str) -> Option<Self> {
        let id = id_or_key
            .strip_prefix(KEY_PREFIX)
            .or(id_or_key.strip_prefix(JOIN_TOKEN_PREFIX))
            .map_or(Some(id_or_key), |digits| digits.get(..ID_DIGITS))?;
        (id.len() == ID_DIGITS && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
            .then(|| Self::RevokeKey { id: id.to_lowercase() })
    }
}

impl Accounts {
    /// Each change is in the ledger before it takes effect.
    pub async fn administer(&self, call: AdminCall) -> Result<Value, ApiError> {
        match call {
            AdminCall::CreateKey(new) => self.create_key(new).await,
            AdminCall::RevokeKey { id } => self.revoke_key(&id).await,
            AdminCall::OverrideBudget(new) => self.override_budget(new).await,
            AdminCall::ListKeys => {
                let mut keys: Vec<Key> =
                    self.keys.read().values().chain(self.join_tokens.read().values()).cloned().collect();
                keys.sort_by_key(|key| key.created_at);
                Ok(json!({ "keys": keys.iter().map(key_json).collect::<Value>() }))
            }
            AdminCall::ListWorkloads => {
                let states = self.workloads.read().clone();
                let mut workloads = Vec::new();
                for workload in states.values() {
                    workloads.push(self.workload_json(workload).await?);
                }
                Ok(json!({ "workloads": workloads }))
            }
        }
    }

    pub(crate) async fn cost(&self, query: &Query) -> Result<Box<RawValue>, ApiError> {
        self.ledger.report_as_json(query).await.map_err(ledger_failed)
    }

    pub(crate) async fn history(&self, period: &Range<Timestamp>) -> Result<Value, ApiError> {
        Ok(self.ledger.history(period).await.map_err(ledger_failed)?.to_json())
    }

    async fn create_key(&self, NewKey { workload, pool, name }: NewKey) -> Result<Value, ApiError> {
        let manual_pools = self.manual_pools.read().clone();
        let (holder, prefix) = match (workload, pool) {
            (Some(workload), None) => self.workload(&workload).map(|_| (Holder::Workload(workload), KEY_PREFIX))?,
            (None, Some(pool)) if manual_pools.contains(&pool) => (Holder::Pool(pool), JOIN_TOKEN_PREFIX),
            (None, Some(pool)) => {
                let known = if manual_pools.is_empty() { "none".into() } else { manual_pools.join(", ") };
                let message = format!(
                    "`{pool}` is not a pool with provider = \"manual\"; those are: {known}. A machine that aloft launches gets a token of its own"
                );
                return Err(ApiError::new(ErrorKind::NotFound, message).at("pool"));
            }
            _ => {
                return Err(ApiError::invalid(
                    "workload",
                    "give `workload` for an API key, or `pool` for a join token",
                ));
            }
        };
        let secret = new_secret(prefix).map_err(|error| ApiError::new(ErrorKind::Internal, error.to_string()))?;
        let key = Key {
            id: secret[prefix.len()..][..ID_DIGITS].to_owned(),
            hash: hash(&secret),
            holder,
            name: note("name", name)?,
            created_at: Timestamp::now(),
            revoked_at: None,
        };
        self.ledger.add_key(&key).await.map_err(ledger_failed)?;
        let mut created = key_json(&key);
        created["key"] = secret.into();
        self.table_of(&key.holder).write().insert(key.hash.clone(), key);
        Ok(created)
    }

    async fn revoke_key(&self, id: &str) -> Result<Value, ApiError> {
        let now = Timestamp::now();
        // The one change that takes effect first: a leaked key must stop even if the disk is full.
        let revoked = [&self.keys, &self.join_tokens].into_iter().find_map(|table| {
            let mut table = table.write();
            let key = table.values_mut().find(|key| key.id == id)?;
            key.revoked_at.get_or_insert(now);
            Some(key_json(key))
        });
        let revoked =
            revoked.ok_or_else(|| ApiError::new(ErrorKind::NotFound, format!("there is no key with the id {id}")))?;
        if let Err(error) = self.ledger.revoke_key(id, now).await {
            let (ledger, id) = (self.ledger.clone(), id.to_owned());
            tokio::spawn(async move {
                while ledger.revoke_key(&id, now).await.is_err() {
                    tokio::time::sleep(REVOKE_RETRY_PAUSE).await;
                }
            });
            let message = format!(
                "the revocation is not saved ({error}), so it lasts only while this gateway runs; repeat it until it succeeds"
            );
            return Err(ApiError::retryable(ErrorKind::LedgerUnavailable, message));
        }
        Ok(revoked)
    }

    async fn override_budget(&self, NewOverride { workload, usd, by, reason }: NewOverride) -> Result<Value, ApiError> {
        let state = self.workload(&workload)?;
        let budget_state = state.budget_state().ok_or_else(|| {
            ApiError::invalid("workload", format!("the workload `{workload}` has no budget to add to"))
        })?;
        let amount =
            NanoUsd::from_usd(usd.abs()).filter(|&amount| amount.0 > 0 && (usd > 0.0 || amount <= budget_state.extra));
        let amount = amount.ok_or_else(|| {
            let (most, added) = (NanoUsd::MAX_USD, budget_state.extra);
            ApiError::invalid(
                "usd",
                format!("`usd` must add up to ${most}, or take back some of the {added} added this period"),
            )
        })?;
        let grant = Override {
            granted_at: Timestamp::now(),
            workload,
            nano_usd: amount.0 as i64 * usd.signum() as i64,
            granted_by: note("by", by)?.unwrap_or("admin".into()),
            reason: note("reason", reason)?,
        };
        self.ledger.add_override(&grant).await.map_err(ledger_failed)?;
        state.grant(&grant);
        self.workload_json(&state).await
    }

    async fn workload_json(&self, state: &WorkloadState) -> Result<Value, ApiError> {
        let workload = &state.settings;
        let overrides = self.ledger.overrides(&workload.name).await.map_err(ledger_failed)?;
        let grant = |grant: &Override| json!({ "granted_at": to_second(grant.granted_at), "usd": grant.nano_usd as f64 / 1e9, "by": grant.granted_by, "reason": grant.reason });
        let budget = state.budget_state().map(|budget_state| {
            json!({
                "usd": budget_state.budget.limit.usd(),
                "per": budget_state.budget.per.name(),
                "action": budget_state.budget.action.name(),
                "override_usd": budget_state.extra.usd(),
                "limit_usd": budget_state.limit().usd(),
                "spent_usd": budget_state.spent.usd(),
                "spent_nano_usd": budget_state.spent.0,
                "reserved_usd": budget_state.reserved.usd(),
                "renews_at": to_second(budget_state.period.end),
            })
        });
        Ok(json!({
            "name": workload.name,
            "owner": workload.owner,
            "priority": workload.priority.name(),
            "limits": { "requests_per_minute": workload.requests_per_minute, "tokens_per_minute": workload.tokens_per_minute },
            "budget": budget,
            "overrides": overrides.iter().map(grant).collect::<Value>(),
        }))
    }
}

fn key_json(key: &Key) -> Value {
    let (created_at, revoked_at) = (to_second(key.created_at), key.revoked_at.map(to_second));
    json!({ "id": key.id, "workload": key.holder.workload(), "pool": key.holder.pool(), "name": key.name, "created_at": created_at, "revoked_at": revoked_at })
}

fn to_second(time: Timestamp) -> String {
    format!("{time:.0}")
}

fn note(field: &str, text: Option<String>) -> Result<Option<String>, ApiError> {
    match text {
        Some(text) if text.chars().count() > MAX_NOTE_CHARACTERS || text.contains(char::is_control) => Err(
            ApiError::invalid(field, format!("`{field}` must be one line of at most {MAX_NOTE_CHARACTERS} characters")),
        ),
        text => Ok(text),
    }
}

fn ledger_failed(error: aloft_ledger::Error) -> ApiError {
    ApiError::retryable(ErrorKind::LedgerUnavailable, format!("the ledger failed: {error}"))
}
