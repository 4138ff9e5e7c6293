//! Keys, join tokens and budget overrides. None is ever deleted.

use std::ops::Range;

use aloft_types::{Budget, Named, NanoUsd, Period};
use jiff::Timestamp;

use crate::sql::{Row, Sql, sql, values};
use crate::{Error, Event, Ledger};

const OVERRIDE: &str = "granted_at, workload, nano_usd, granted_by, reason";
const KEY: &str = "workload, pool, role, scope, budget_nano_usd, budget_per, requests_per_minute, tokens_per_minute, \
    id, hash, name, created_at, revoked_at, expires_at, last_used_at, first_id";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Key {
    pub id: String,
    /// The key itself is stored nowhere.
    pub hash: String,
    pub holder: Holder,
    pub name: Option<String>,
    pub created_at: Timestamp,
    pub revoked_at: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
    pub last_used_at: Option<Timestamp>,
    /// The first of the keys that were rotated into this one, or its own. They share their limits.
    pub first_id: String,
    pub limits: KeyLimits,
}

impl Key {
    /// One that is made now, with no name, expiry or limits.
    pub fn new(id: &str, hash: String, holder: Holder) -> Self {
        Self {
            id: id.into(),
            hash,
            holder,
            name: None,
            created_at: Timestamp::now(),
            revoked_at: None,
            expires_at: None,
            last_used_at: None,
            first_id: id.into(),
            limits: KeyLimits::default(),
        }
    }
}

/// They hold beside its workload's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct KeyLimits {
    pub budget: Option<Budget>,
    pub requests_per_minute: Option<u64>,
    pub tokens_per_minute: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Holder {
    /// An API key.
    Workload(String),
    /// A join token.
    Pool(String),
    /// These two are for the admin API. A viewer may be held to one workload.
    Admin,
    Viewer(Option<String>),
}

impl Holder {
    /// That of an API key.
    pub fn workload(&self) -> Option<&str> {
        if let Self::Workload(name) = self { Some(name) } else { None }
    }

    pub fn pool(&self) -> Option<&str> {
        if let Self::Pool(name) = self { Some(name) } else { None }
    }

    pub fn role(&self) -> Option<&'static str> {
        match self {
            Self::Admin => Some("admin"),
            Self::Viewer(_) => Some("viewer"),
            Self::Workload(_) | Self::Pool(_) => None,
        }
    }

    /// The one workload that a viewer may see.
    pub fn scope(&self) -> Option<&str> {
        if let Self::Viewer(scope) = self { scope.as_deref() } else { None }
    }
}

/// Money added to a workload's budget, for the period in which it was granted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Override {
    pub granted_at: Timestamp,
    pub workload: String,
    /// Negative where it takes back an earlier one.
    pub nano_usd: i64,
    pub granted_by: String,
    pub reason: Option<String>,
}

impl Ledger {
    pub async fn add_key(&self, key: &Key, event: &Event) -> Result<(), Error> {
        self.change_with_event(vec![insertion(key)], event).await
    }

    /// Has a key expire, and adds any successor.
    pub async fn expire_key(
        &self,
        id: &str,
        expires_at: Timestamp,
        successor: Option<&Key>,
        event: &Event,
    ) -> Result<(), Error> {
        let expire = sql!("UPDATE api_keys SET expires_at = ? WHERE id = ?", expires_at, id);
        self.change_with_event([expire].into_iter().chain(successor.map(insertion)).collect(), event).await
    }

    pub async fn revoke_key(&self, id: &str, event: &Event) -> Result<(), Error> {
        let revoke = sql!("UPDATE api_keys SET revoked_at = ? WHERE id = ? AND revoked_at IS NULL", event.at, id);
        self.change_with_event(vec![revoke], event).await
    }

    pub async fn note_key_uses(&self, uses: &[(String, Timestamp)]) -> Result<(), Error> {
        let mut db = self.store.writer().await?.begin().await?;
        for (id, time) in uses {
            db.run(sql!(
                "UPDATE api_keys SET last_used_at = ? WHERE id = ? AND COALESCE(last_used_at, 0) < ?",
                *time,
                id,
                *time
            ))
            .await?;
        }
        db.commit().await
    }

    pub async fn keys(&self) -> Result<Vec<Key>, Error> {
        self.store.read(sql!(format!("SELECT {KEY} FROM api_keys")), read_key).await
    }

    pub async fn add_override(&self, grant: &Override, event: &Event) -> Result<(), Error> {
        let Override { granted_at, workload, nano_usd, granted_by, reason } = grant;
        let insert = format!("INSERT INTO budget_overrides ({OVERRIDE}) VALUES (?, ?, ?, ?, ?)");
        self.change_with_event(vec![sql!(insert, *granted_at, workload, *nano_usd, granted_by, reason.as_ref())], event)
            .await
    }

    /// Oldest first.
    pub async fn overrides(&self, workload: &str) -> Result<Vec<Override>, Error> {
        let grant = |row: &mut Row| {
            Ok(Override {
                granted_at: row.take()?,
                workload: row.take()?,
                nano_usd: row.take()?,
                granted_by: row.take()?,
                reason: row.take()?,
            })
        };
        let select = format!("SELECT {OVERRIDE} FROM budget_overrides WHERE workload = ? ORDER BY granted_at");
        self.store.read(sql!(select, workload), grant).await
    }

    /// A workload's used cost over a period of whole hours, with no correction.
    pub async fn spent(&self, workload: &str, period: &Range<Timestamp>) -> Result<NanoUsd, Error> {
        self.catch_up().await?;
        let sum = "SELECT CAST(COALESCE(SUM(used_nano_usd), 0) AS BIGINT) FROM hourly WHERE hour >= ? AND hour < ? AND workload = ?";
        self.store.reader().await?.value(sql!(sum, period.start, period.end, workload)).await
    }

    /// Likewise, of the keys that share `first_id`.
    pub async fn spent_by_keys(&self, first_id: &str, period: &Range<Timestamp>) -> Result<NanoUsd, Error> {
        self.catch_up().await?;
        let sum =
            "SELECT CAST(COALESCE(SUM(used_nano_usd), 0) AS BIGINT) FROM hourly_by_tags WHERE hour >= ? AND hour < ?
            AND key_id IN (SELECT id FROM api_keys WHERE COALESCE(first_id, id) = ?)";
        self.store.reader().await?.value(sql!(sum, period.start, period.end, first_id)).await
    }
}

fn insertion(key: &Key) -> Sql<'_> {
    let Key { id, hash, holder, name, created_at, revoked_at, expires_at, last_used_at, first_id, limits } = key;
    let mut row = values![holder.workload(), holder.pool(), holder.role(), holder.scope()];
    row.extend(values![limits.budget.map(|budget| budget.limit), limits.budget.map(|budget| budget.per.name())]);
    row.extend(values![limits.requests_per_minute, limits.tokens_per_minute]);
    row.extend(values![id, hash, name.as_ref(), *created_at, *revoked_at, *expires_at, *last_used_at, first_id]);
    sql!(format!("INSERT INTO api_keys ({KEY}) VALUES")).rows([row])
}

fn read_key(row: &mut Row) -> Result<Key, Error> {
    let [workload, pool, role, scope]: [Option<String>; 4] = [row.take()?, row.take()?, row.take()?, row.take()?];
    let holder = match (pool, role.as_deref()) {
        (Some(pool), _) => Holder::Pool(pool),
        (None, Some("admin")) => Holder::Admin,
        (None, Some(_)) => Holder::Viewer(scope),
        (None, None) => Holder::Workload(workload.unwrap_or_default()),
    };
    let (limit, per): (Option<NanoUsd>, Option<String>) = (row.take()?, row.take()?);
    let budget = limit
        .map(|limit| Budget::blocking(limit, per.and_then(|per| Period::from_name(&per)).unwrap_or(Period::Month)));
    let limits = KeyLimits { budget, requests_per_minute: row.take()?, tokens_per_minute: row.take()? };
    let id: String = row.take()?;
    Ok(Key {
        hash: row.take()?,
        name: row.take()?,
        created_at: row.take()?,
        revoked_at: row.take()?,
        expires_at: row.take()?,
        last_used_at: row.take()?,
        first_id: row.take::<Option<String>>()?.unwrap_or_else(|| id.clone()),
        id,
        holder,
        limits,
    })
}
