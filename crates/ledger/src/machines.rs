//! Machines' lifetimes, and the list of those that are rented now.

use std::time::Duration;

use aloft_types::{HourlyRate, NanoUsd};
use jiff::Timestamp;

use crate::{Connection, Error, Ledger, timestamp};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Machine {
    pub id: String,
    pub pool: String,
    pub tier: String,
    pub rate: Option<HourlyRate>,
    pub started_at: Timestamp,
}

/// A machine that may exist at a provider.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rental {
    pub machine: Machine,
    /// `None` until a launch has answered.
    pub instance: Option<String>,
    pub ending: bool,
}

impl Ledger {
    /// The id that this ledger has, which is `proposal` if it had none.
    pub async fn deployment(&self, proposal: &str) -> Result<String, Error> {
        let insert = sqlx::query("INSERT INTO deployment (singleton, id) VALUES (1, $1) ON CONFLICT DO NOTHING");
        insert.bind(proposal).execute(&self.pool).await?;
        Ok(sqlx::query_scalar("SELECT id FROM deployment").fetch_one(&self.pool).await?)
    }

    /// Adds nothing to the machine's bill.
    pub async fn save_rental(&self, Rental { machine, instance, ending }: &Rental) -> Result<(), Error> {
        self.check_in_place()?;
        let mut transaction = self.pool.begin().await?;
        extend(&mut transaction, machine, machine.started_at).await?;
        let upsert = sqlx::query(
            "INSERT INTO rentals (machine, instance, ending) VALUES ($1, $2, $3) \
             ON CONFLICT (machine) DO UPDATE SET instance = excluded.instance, ending = excluded.ending",
        );
        upsert.bind(&machine.id).bind(instance).bind(i64::from(*ending)).execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// With no gateway to watch it, a machine is taken to have run on for `outliving`, though not past `latest`.
    pub async fn presume_running(&self, machine: &str, outliving: Duration, latest: Timestamp) -> Result<(), Error> {
        let update = sqlx::query(
            "UPDATE machines SET seen_at = CASE WHEN seen_at + $2 < $3 THEN seen_at + $2 ELSE $3 END WHERE id = $1 AND seen_at < $3",
        );
        update
            .bind(machine)
            .bind(outliving.as_micros() as i64)
            .bind(latest.as_microsecond())
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    pub async fn close_rental(&self, machine: &str) -> Result<(), Error> {
        sqlx::query("DELETE FROM rentals WHERE machine = $1").bind(machine).execute(&self.pool).await?;
        Ok(())
    }

    pub async fn rentals(&self) -> Result<Vec<Rental>, Error> {
        let select = sqlx::query_as(
            "SELECT id, pool, tier, hourly_nano_usd, started_at, instance, ending \
             FROM rentals JOIN machines ON id = machine ORDER BY started_at",
        );
        let rental = |(id, pool, tier, rate, started_at, instance, ending): (_, _, _, Option<i64>, _, _, i64)| {
            let rate = rate.map(|rate| HourlyRate(NanoUsd(rate as u64)));
            Rental {
                machine: Machine { id, pool, tier, rate, started_at: timestamp(started_at) },
                instance,
                ending: ending != 0,
            }
        };
        Ok(select.fetch_all(&self.pool).await?.into_iter().map(rental).collect())
    }
}

/// A machine that is known already keeps its start and its rate.
pub(crate) async fn extend(connection: &mut Connection, machine: &Machine, seen_at: Timestamp) -> Result<(), Error> {
    let upsert = sqlx::query(
        "INSERT INTO machines (id, pool, tier, hourly_nano_usd, started_at, seen_at) VALUES ($1, $2, $3, $4, $5, $6) \
         ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at WHERE excluded.seen_at > machines.seen_at",
    );
    let upsert = upsert.bind(&machine.id).bind(&machine.pool).bind(&machine.tier);
    let upsert = upsert.bind(machine.rate.map(|rate| rate.0.0 as i64)).bind(machine.started_at.as_microsecond());
    upsert.bind(seen_at.as_microsecond()).execute(connection).await?;
    Ok(())
}
