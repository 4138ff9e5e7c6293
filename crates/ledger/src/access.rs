//! API keys, join tokens and budget overrides. None is ever deleted.

use std::ops::Range;

use aloft_types::NanoUsd;
use jiff::Timestamp;

use crate::{Error, Ledger, timestamp};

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
    pub async fn add_key(&self, key: &Key) -> Result<(), Error> {
        let insert = sqlx::query(
            "INSERT INTO api_keys (id, hash, workload, pool, name, created_at) VALUES ($1, $2, $3, $4, $5, $6)",
        );
        let insert = insert.bind(&key.id).bind(&key.hash).bind(key.holder.workload()).bind(key.holder.pool());
        insert.bind(&key.name).bind(key.created_at.as_microsecond()).execute(&self.pool).await?;
        Ok(())
    }

    pub async fn revoke_key(&self, id: &str, now: Timestamp) -> Result<(), Error> {
        let update = sqlx::query("UPDATE api_keys SET revoked_at = $1 WHERE id = $2 AND revoked_at IS NULL");
        update.bind(now.as_microsecond()).bind(id).execute(&self.pool).await?;
        Ok(())
    }

    pub async fn keys(&self) -> Result<Vec<Key>, Error> {
        let select =
            sqlx::query_as("SELECT id, hash, COALESCE(workload, ''), pool, name, created_at, revoked_at FROM api_keys");
        let key =
            |(id, hash, workload, pool, name, created_at, revoked_at): (_, _, _, Option<_>, _, i64, Option<i64>)| Key {
                id,
                hash,
                holder: pool.map_or(Holder::Workload(workload), Holder::Pool),
                name,
                created_at: timestamp(created_at),
                revoked_at: revoked_at.map(timestamp),
            };
        Ok(select.fetch_all(&self.pool).await?.into_iter().map(key).collect())
    }

    pub async fn add_override(&self, grant: &Override) -> Result<(), Error> {
        let insert = sqlx::query(
            "INSERT INTO budget_overrides (granted_at, workload, nano_usd, granted_by, reason) VALUES ($1, $2, $3, $4, $5)",
        );
        let insert = insert.bind(grant.granted_at.as_microsecond()).bind(&grant.workload).bind(grant.nano_usd);
        insert.bind(&grant.granted_by).bind(&grant.reason).execute(&self.pool).await?;
        Ok(())
    }

    /// Oldest first.
    pub async fn overrides(&self, workload: &str) -> Result<Vec<Override>, Error> {
        let select = sqlx::query_as(
            "SELECT granted_at, nano_usd, granted_by, reason FROM budget_overrides WHERE workload = $1 ORDER BY granted_at",
        );
        let grant = |(granted_at, nano_usd, granted_by, reason)| Override {
            granted_at: timestamp(granted_at),
            workload: workload.to_owned(),
            nano_usd,
            granted_by,
            reason,
        };
        Ok(select.bind(workload).fetch_all(&self.pool).await?.into_iter().map(grant).collect())
    }

    /// A workload's used cost over a period of whole hours.
    pub async fn spent(&self, workload: &str, period: &Range<Timestamp>) -> Result<NanoUsd, Error> {
        let select = sqlx::query_scalar(
            "SELECT CAST(COALESCE(SUM(used_nano_usd), 0) AS BIGINT) FROM hourly WHERE hour >= $1 AND hour < $2 AND workload = $3",
        );
        let select = select.bind(period.start.as_microsecond()).bind(period.end.as_microsecond()).bind(workload);
        select.fetch_one(&self.pool).await.map(|nanos: i64| NanoUsd(nanos as u64)).map_err(Error::from)
    }
}
