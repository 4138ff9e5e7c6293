//! The keys that a gateway knows: API keys, join tokens, and those of admins and viewers.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use aloft_ledger::{Key, KeyLimits, Ledger};
use aloft_policy::{Account, BudgetState};
use aloft_types::{ApiError, ErrorKind, Workload};
use jiff::Timestamp;
use parking_lot::Mutex;

/// Revoked keys stay.
#[derive(Default)]
pub struct Keys {
    by_hash: HashMap<String, Arc<KeyState>>,
    by_id: HashMap<String, Arc<KeyState>>,
    /// One has existed. The other kinds do not close the API.
    pub has_api_key: bool,
}

pub struct KeyState {
    pub id: String,
    pub record: Mutex<Key>,
    /// For its own limits. A key shares it with those that it was rotated from.
    pub account: Option<Arc<Mutex<Account>>>,
    has_unsaved_use: AtomicBool,
}

impl Keys {
    pub async fn read(ledger: &Ledger) -> Result<Self, aloft_ledger::Error> {
        let mut keys = Self::default();
        let mut accounts = HashMap::new();
        for key in ledger.keys().await? {
            if !accounts.contains_key(&key.first_id) {
                accounts.insert(key.first_id.clone(), account_for(&key, ledger).await?);
            }
            let account = accounts[&key.first_id].clone();
            keys.insert(key, account);
        }
        Ok(keys)
    }

    pub fn insert(&mut self, key: Key, account: Option<Arc<Mutex<Account>>>) -> Arc<KeyState> {
        let (id, hash) = (key.id.clone(), key.hash.clone());
        self.has_api_key |= key.holder.workload().is_some();
        let state = Arc::new(KeyState { id: id.clone(), record: key.into(), account, has_unsaved_use: false.into() });
        self.by_hash.insert(hash, Arc::clone(&state));
        self.by_id.insert(id, Arc::clone(&state));
        state
    }

    pub fn with_secret(&self, secret: &str) -> Option<Arc<KeyState>> {
        self.by_hash.get(&hash(secret)).cloned()
    }

    pub fn with_id(&self, id: &str) -> Result<Arc<KeyState>, ApiError> {
        let unknown = || ApiError::new(ErrorKind::NotFound, format!("there is no key with the id {id}"));
        self.by_id.get(id).cloned().ok_or_else(unknown)
    }

    pub fn all(&self) -> Vec<Arc<KeyState>> {
        self.by_id.values().cloned().collect()
    }
}

impl KeyState {
    /// Notes that it was used, unless it no longer works. `what` is its kind, for the refusal.
    pub fn use_now(&self, what: &str) -> Result<(), ApiError> {
        let (now, mut key) = (Timestamp::now(), self.record.lock());
        let refused = |why: &str| Err(ApiError::new(ErrorKind::InvalidKey, format!("this {what} {why}")));
        match key.expires_at {
            _ if key.revoked_at.is_some() => refused("has been revoked"),
            Some(expiry) if expiry <= now => refused(&format!("expired at {expiry:.0}")),
            _ => {
                key.last_used_at = Some(now);
                self.has_unsaved_use.store(true, Relaxed);
                Ok(())
            }
        }
    }

    pub fn take_unsaved_use(&self) -> Option<(String, Timestamp)> {
        let time = self.has_unsaved_use.swap(false, Relaxed).then(|| self.record.lock().last_used_at)??;
        Some((self.id.clone(), time))
    }

    pub fn keep_unsaved_use(&self) {
        self.has_unsaved_use.store(true, Relaxed);
    }
}

/// With what the ledger has for its budget's present period. `None` for a key with no limits of its own.
pub async fn account_for(key: &Key, ledger: &Ledger) -> Result<Option<Arc<Mutex<Account>>>, aloft_ledger::Error> {
    if key.limits == KeyLimits::default() {
        return Ok(None);
    }
    let KeyLimits { budget, requests_per_minute, tokens_per_minute } = key.limits;
    let limits = Workload { budget, requests_per_minute, tokens_per_minute, ..Workload::new(&key.id) };
    let mut account = Account::new(&limits, Timestamp::now()).of_key();
    if let Some(recorded) = recorded_budget(key, ledger).await? {
        account.catch_up(Timestamp::now(), &recorded);
    }
    Ok(Some(Arc::new(account.into())))
}

pub async fn recorded_budget(key: &Key, ledger: &Ledger) -> Result<Option<BudgetState>, aloft_ledger::Error> {
    let Some(unspent) = key.limits.budget.map(|budget| BudgetState::new(budget, Timestamp::now())) else {
        return Ok(None);
    };
    Ok(Some(BudgetState { spent: ledger.spent_by_keys(&key.first_id, &unspent.period).await?, ..unspent }))
}

/// 192 random bits after `prefix`.
pub fn new_secret(prefix: &str) -> std::io::Result<String> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string()))?;
    Ok(bytes.iter().fold(prefix.to_owned(), |text, byte| text + &format!("{byte:02x}")))
}

/// A fast hash is enough, because a key is random and far too long to guess.
pub fn hash(secret: &str) -> String {
    blake3::hash(secret.as_bytes()).to_string()
}
