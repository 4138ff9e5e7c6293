//! Making, rotating, revoking and listing keys.

use std::time::Duration;

use aloft_ledger::{Event, Holder, Key, KeyLimits};
use aloft_registry::parse_name;
use aloft_types::{ApiError, Budget, ErrorKind, Named, NanoUsd, Period, Span};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::keys::{KeyState, account_for, hash, new_secret};
use super::operator::{Operator, note};
use super::state::{Accounts, ledger_failed};

const API_PREFIX: &str = "sk-aloft-";
const JOIN_PREFIX: &str = "aloft-join-";
const ADMIN_PREFIX: &str = "aloft-admin-";
const VIEWER_PREFIX: &str = "aloft-viewer-";
/// A key's id is this many of its first digits, so a key in hand can be found in the list.
const ID_DIGITS: usize = 12;
const REVOKE_RETRY_PAUSE: Duration = Duration::from_millis(500);
const USUAL_OVERLAP: Duration = Duration::from_secs(24 * 3600);
const MAX_PER_MINUTE: u64 = 1_000_000_000_000;

/// What is absent is left out when it is sent, so that an older gateway still takes a plain key.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    /// For an API key, or for a viewer who sees that workload alone.
    pub workload: Option<String>,
    /// For a join token.
    pub pool: Option<String>,
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// Such as `30d` or `2027-03-01`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<NewBudget>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<NewLimits>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewBudget {
    pub usd: f64,
    pub per: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewLimits {
    pub requests_per_minute: Option<u64>,
    pub tokens_per_minute: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rotation {
    /// How long the old key goes on working.
    pub overlap: Option<String>,
    /// Of the new key. By default it lasts as long as the old one was to.
    pub expires: Option<String>,
}

/// Takes a key's id, or the key itself. `None` if it could be neither.
pub fn key_id(id_or_key: &str) -> Option<String> {
    let digits =
        [API_PREFIX, JOIN_PREFIX, ADMIN_PREFIX, VIEWER_PREFIX].iter().find_map(|prefix| id_or_key.strip_prefix(prefix));
    let id = digits.map_or(Some(id_or_key), |digits| digits.get(..ID_DIGITS))?;
    (id.len() == ID_DIGITS && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| id.to_lowercase())
}

impl Accounts {
    pub(super) fn list_keys(&self, operator: &Operator) -> Value {
        let mut keys = self.keys.read().all();
        keys.retain(|key| operator.may_see(workload_of(&key.record.lock())));
        keys.sort_by_cached_key(|key| key.record.lock().created_at);
        json!({ "keys": keys.iter().map(|key| key_json(key)).collect::<Value>() })
    }

    pub(super) async fn create_key(&self, new: NewKey, operator: &Operator) -> Result<Value, ApiError> {
        let holder = self.holder(&new)?;
        let limits = limits(new.budget, new.limits.unwrap_or_default())?;
        if holder.workload().is_none() && limits != KeyLimits::default() {
            return Err(ApiError::invalid("limits", "only an API key can have a budget or limits"));
        }
        let (secret, key) = generate(holder)?;
        let expires_at = new.expires.map(|text| expiry(&text, key.created_at)).transpose()?;
        let key = Key { name: note("name", new.name)?, expires_at, limits, ..key };
        let account = account_for(&key, &self.ledger).await.map_err(ledger_failed)?;
        self.ledger
            .add_key(&key, &event(operator, "key.create", &key, described(&key)))
            .await
            .map_err(ledger_failed)?;
        let created = self.keys.write().insert(key, account);
        Ok(with_secret(&created, secret))
    }

    /// The new key has the old one's name, rights and limits, and shares what it has spent.
    pub(super) async fn rotate_key(
        &self,
        id: &str,
        rotation: Rotation,
        operator: &Operator,
    ) -> Result<Value, ApiError> {
        let state = self.keys.read().with_id(id)?;
        let old = state.record.lock().clone();
        if old.revoked_at.is_some() {
            return Err(ApiError::new(ErrorKind::Conflict, format!("the key {id} has been revoked; create a new one")));
        }
        let keys = self.keys.read().all();
        let lineage = keys.iter().map(|key| key.record.lock().clone()).filter(|key| key.first_id == old.first_id);
        if let Some(latest) = lineage.max_by_key(|key| key.created_at).filter(|latest| latest.id != id) {
            let message =
                format!("the key {id} has been rotated already; revoke it, or rotate its successor, {}", latest.id);
            return Err(ApiError::new(ErrorKind::Conflict, message));
        }
        let (secret, fresh) = generate(old.holder.clone())?;
        let now = fresh.created_at;
        let overlap_end = match rotation.overlap.as_deref().map(str::trim) {
            None => now + USUAL_OVERLAP,
            Some("0") => now,
            Some(text) => later(text, now).ok_or_else(|| {
                ApiError::invalid("overlap", format!("{text:?} is not a length of time; write one like 24h, or 0"))
            })?,
        };
        let ends_at = old.expires_at.map_or(overlap_end, |own| own.min(overlap_end));
        let same_life = old.expires_at.and_then(|own| now.checked_add(own.duration_since(old.created_at)).ok());
        let expires_at = rotation.expires.map(|text| expiry(&text, now)).transpose()?.or(same_life);
        let key =
            Key { name: old.name.clone(), expires_at, first_id: old.first_id.clone(), limits: old.limits, ..fresh };

        let event =
            event(operator, "key.rotate", &old, format!("replaced by {}, and works until {ends_at:.0}", key.id));
        self.ledger.expire_key(id, ends_at, Some(&key), &event).await.map_err(ledger_failed)?;
        state.record.lock().expires_at = Some(ends_at);
        let created = self.keys.write().insert(key, state.account.clone());
        let mut answer = with_secret(&created, secret);
        answer["replaces"] = key_json(&state);
        Ok(answer)
    }

    /// The one change that takes effect first: a leaked key must stop even if the disk is full.
    pub(super) async fn revoke_key(&self, id: &str, operator: &Operator) -> Result<Value, ApiError> {
        let state = self.keys.read().with_id(id)?;
        // A repeat has the first one's time, and so adds no second event.
        let at = *state.record.lock().revoked_at.get_or_insert(Timestamp::now());
        let key = state.record.lock().clone();
        let event = Event { at, ..event(operator, "key.revoke", &key, described(&key)) };
        if let Err(error) = self.ledger.revoke_key(id, &event).await {
            let ledger = self.ledger.clone();
            tokio::spawn(async move {
                while ledger.revoke_key(&key.id, &event).await.is_err() {
                    tokio::time::sleep(REVOKE_RETRY_PAUSE).await;
                }
            });
            let message = format!(
                "the revocation is not saved ({error}), so it lasts only while this gateway runs; repeat it until it succeeds"
            );
            return Err(ApiError::retryable(ErrorKind::LedgerUnavailable, message));
        }
        Ok(key_json(&state))
    }

    fn holder(&self, NewKey { workload, pool, role, .. }: &NewKey) -> Result<Holder, ApiError> {
        workload.as_ref().map(|name| self.workload(name)).transpose()?;
        let manual_pools = self.manual_pools.read();
        match (role.as_deref(), workload.clone(), pool.clone()) {
            (None, Some(workload), None) => Ok(Holder::Workload(workload)),
            (None, None, Some(pool)) if manual_pools.contains(&pool) => Ok(Holder::Pool(pool)),
            (None, None, Some(pool)) => {
                let known = if manual_pools.is_empty() { "none".into() } else { manual_pools.join(", ") };
                let message = format!(
                    "`{pool}` is not a pool with provider = \"manual\"; those are: {known}. A machine that aloft launches gets a token of its own"
                );
                Err(ApiError::new(ErrorKind::NotFound, message).at("pool"))
            }
            (Some("admin"), None, None) => Ok(Holder::Admin),
            (Some("viewer"), scope, None) => Ok(Holder::Viewer(scope)),
            (Some("admin"), Some(_), None) => {
                Err(ApiError::invalid("role", "an admin's key is for every workload; only a viewer's can be for one"))
            }
            (Some(_), _, None) => Err(ApiError::invalid("role", "`role` must be admin or viewer")),
            _ => Err(ApiError::invalid(
                "workload",
                "give `workload` for an API key, `pool` for a join token, or `role` for the admin API",
            )),
        }
    }
}

fn generate(holder: Holder) -> Result<(String, Key), ApiError> {
    let prefix = match holder {
        Holder::Workload(_) => API_PREFIX,
        Holder::Pool(_) => JOIN_PREFIX,
        Holder::Admin => ADMIN_PREFIX,
        Holder::Viewer(_) => VIEWER_PREFIX,
    };
    let secret = new_secret(prefix).map_err(|error| ApiError::new(ErrorKind::Internal, error.to_string()))?;
    let key = Key::new(&secret[prefix.len()..][..ID_DIGITS], hash(&secret), holder);
    Ok((secret, key))
}

fn limits(
    budget: Option<NewBudget>,
    NewLimits { requests_per_minute, tokens_per_minute }: NewLimits,
) -> Result<KeyLimits, ApiError> {
    if [requests_per_minute, tokens_per_minute].iter().flatten().any(|limit| !(1..=MAX_PER_MINUTE).contains(limit)) {
        return Err(ApiError::invalid("limits", format!("a limit must be from 1 to {MAX_PER_MINUTE} a minute")));
    }
    let read = |NewBudget { usd, per }| {
        let invalid = |message| ApiError::invalid("budget", message);
        let limit = NanoUsd::from_usd(usd)
            .ok_or_else(|| invalid(format!("a budget must be from $0 to ${}", NanoUsd::MAX_USD)))?;
        let per = per
            .map_or(Ok(Period::Month), |per| parse_name(&per))
            .map_err(|problem| invalid(format!("`per` {problem}")))?;
        Ok::<_, ApiError>(Budget::blocking(limit, per))
    };
    Ok(KeyLimits { budget: budget.map(read).transpose()?, requests_per_minute, tokens_per_minute })
}

fn later(length: &str, now: Timestamp) -> Option<Timestamp> {
    // `M` is months to some, and minutes to others.
    now.checked_add(humantime::parse_duration(length).ok().filter(|_| !length.ends_with('M'))?).ok()
}

/// A date is midnight UTC.
fn expiry(text: &str, now: Timestamp) -> Result<Timestamp, ApiError> {
    let text = text.trim();
    let time = text.parse().ok().or_else(|| format!("{text}T00:00Z").parse().ok()).or_else(|| later(text, now));
    let invalid = || {
        ApiError::invalid("expires", format!("{text:?} is not a time to come; write one like 30d, 12h or 2030-01-31"))
    };
    time.filter(|&time| time > now).ok_or_else(invalid)
}

fn workload_of(key: &Key) -> Option<&str> {
    key.holder.workload().or(key.holder.scope())
}

fn event(operator: &Operator, action: &str, key: &Key, detail: String) -> Event {
    Event::new(&operator.actor, action, &key.id, detail).of_workload(workload_of(key))
}

fn described(key: &Key) -> String {
    let kind = match &key.holder {
        Holder::Workload(workload) => format!("an API key of {workload}"),
        Holder::Pool(pool) => format!("a join token of {pool}"),
        Holder::Admin => "an admin's key".into(),
        Holder::Viewer(scope) => format!("a viewer's key to {}", scope.as_deref().unwrap_or("every workload")),
    };
    let KeyLimits { budget, requests_per_minute, tokens_per_minute } = key.limits;
    let parts = [
        Some(kind),
        key.name.as_ref().map(|name| format!("named {name}")),
        key.expires_at.map(|time| format!("for {}", Span(time.duration_since(key.created_at).unsigned_abs()))),
        budget.map(|budget| format!("{} a {}", budget.limit, budget.per.name())),
        requests_per_minute.map(|limit| format!("{limit} requests a minute")),
        tokens_per_minute.map(|limit| format!("{limit} tokens a minute")),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

fn with_secret(key: &KeyState, secret: String) -> Value {
    let mut json = key_json(key);
    json["key"] = secret.into();
    json
}

fn key_json(state: &KeyState) -> Value {
    let key = state.record.lock().clone();
    let second = |time: Option<Timestamp>| time.map(|time| format!("{time:.0}"));
    let budget = state.account.as_ref().and_then(|account| account.lock().budget_state(Timestamp::now()).cloned());
    let budget = budget.map(|own| {
        json!({ "usd": own.limit().usd(), "per": own.budget.per.name(), "spent_usd": own.spent.usd(), "renews_at": second(Some(own.period.end)) })
    });
    json!({
        "id": key.id,
        "workload": workload_of(&key),
        "pool": key.holder.pool(),
        "role": key.holder.role(),
        "name": key.name,
        "created_at": second(Some(key.created_at)),
        "revoked_at": second(key.revoked_at),
        "expires_at": second(key.expires_at),
        "last_used_at": second(key.last_used_at),
        "budget": budget,
        "limits": { "requests_per_minute": key.limits.requests_per_minute, "tokens_per_minute": key.limits.tokens_per_minute },
    })
}
