//! API keys, join tokens and budget overrides. None is ever deleted.

use std::ops::Range;

use aloft_types::NanoUsd;
use jiff::Timestamp;

use crate::sql::{Row, sql};
use crate::{Error, Ledger};

const OVERRIDE: &str = "granted_at, workload, nano_usd, granted_by, reason";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Key {
    pub id: String,
    /// The key itself is stored nowhere.
    pub hash: String,
    pub holder: Holder,
    pub name: Option<String>,
    pub created_at: Timestamp,
    pub revoked_at: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Holder {
    /// An API key.
    Workload(String),
    /// A join token.
    Pool(String),
}

impl Holder {
    pub fn workload(&self) -> Option<&str> {
        if let Self::Workload(name) = self { Some(name) } else { None }
    }

    pub fn pool(&self) -> Option<&str> {
        if let Self::Pool(name) = self { Some(name) } else { None }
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
    pub async fn add_key(&self, Key { id, hash, holder, name, created_at, .. }: &Key) -> Result<(), Error> {
        let insert = "INSERT INTO api_keys (id, hash, workload, pool, name, created_at) VALUES (?, ?, ?, ?, ?, ?)";
        self.store
            .change(sql!(insert, id, hash, holder.workload(), holder.pool(), name.as_ref(), *created_at))
            .await
            .map(drop)
    }

    pub async fn revoke_key(&self, id: &str, now: Timestamp) -> Result<(), Error> {
        self.store
            .change(sql!("UPDATE api_keys SET revoked_at = ? WHERE id = ? AND revoked_at IS NULL", now, id))
            .await
            .map(drop)
    }

    pub async fn keys(&self) -> Result<Vec<Key>, Error> {
        let key = |row: &mut Row| {
            let (workload, pool): (_, Option<_>) = (row.take()?, row.take()?);
            let holder = pool.map_or(Holder::Workload(workload), Holder::Pool);
            Ok(Key {
                holder,
                id: row.take()?,
                hash: row.take()?,
                name: row.take()?,
                created_at: row.take()?,
                revoked_at: row.take()?,
            })
        };
        self.store
            .read(
                sql!("SELECT COALESCE(workload, ''), pool, id, hash, name, created_at, revoked_at FROM api_keys"),
                key,
            )
            .await
    }

    pub async fn add_override(&self, grant: &Override) -> Result<(), Error> {
        let Override { granted_at, workload, nano_usd, granted_by, reason } = grant;
        let insert = format!("INSERT INTO budget_overrides ({OVERRIDE}) VALUES (?, ?, ?, ?, ?)");
        self.store.change(sql!(insert, *granted_at, workload, *nano_usd, granted_by, reason.as_ref())).await.map(drop)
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

    /// A workload's used cost over a period of whole hours.
    pub async fn spent(&self, workload: &str, period: &Range<Timestamp>) -> Result<NanoUsd, Error> {
        self.catch_up().await?;
        let sum = "SELECT CAST(COALESCE(SUM(used_nano_usd), 0) AS BIGINT) FROM hourly WHERE hour >= ? AND hour < ? AND workload = ?";
        self.store.reader().await?.value(sql!(sum, period.start, period.end, workload)).await
    }
}
