//! Machines' lifetimes, and the list of those that are rented now.

use std::collections::BTreeMap;
use std::time::Duration;

use aloft_types::HourlyRate;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::sql::{ROWS_PER_STATEMENT, Row, Session, sql, values};
use crate::{Error, Ledger};

/// A machine, for as long as it has one price.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
    /// As it was ordered.
    pub machine: Machine,
    /// What it is billed as now. It is `machine` until the provider names another price.
    pub bill: Machine,
    /// `None` until a launch has answered.
    pub instance: Option<String>,
    pub ending: bool,
}

/// What all the gateways on one ledger have in common.
pub struct Deployment {
    pub id: String,
    pub secret: String,
}

impl Machine {
    /// The same machine's next bill.
    pub fn repriced(&self, rate: Option<HourlyRate>, from: Timestamp) -> Self {
        Self { id: format!("{}.{}", self.id, from.as_microsecond()), rate, started_at: from, ..self.clone() }
    }
}

impl Rental {
    pub fn new(machine: Machine) -> Self {
        Self { bill: machine.clone(), machine, instance: None, ending: false }
    }
}

impl Ledger {
    /// This ledger's own, which is `proposal` if it had none.
    pub async fn deployment(&self, proposal: &Deployment) -> Result<Deployment, Error> {
        let insert = "INSERT INTO deployment (singleton, id, secret) VALUES (1, ?, ?)
            ON CONFLICT (singleton) DO UPDATE SET secret = excluded.secret WHERE deployment.secret IS NULL";
        self.store.change(sql!(insert, &proposal.id, &proposal.secret)).await?;
        let mut db = self.store.reader().await?;
        let id = db.value(sql!("SELECT id FROM deployment")).await?;
        Ok(Deployment { id, secret: db.value(sql!("SELECT secret FROM deployment")).await? })
    }

    /// Adds nothing to the machine's bill.
    pub async fn save_rental(&self, Rental { machine, bill, instance, ending }: &Rental) -> Result<(), Error> {
        let mut db = self.store.writer().await?.begin().await?;
        extend(&mut db, &[machine, bill].map(|machine| (machine.clone(), machine.started_at))).await?;
        let upsert = "INSERT INTO rentals (machine, bill, instance, ending) VALUES (?, ?, ?, ?)
            ON CONFLICT (machine) DO UPDATE SET bill = excluded.bill, instance = excluded.instance, ending = excluded.ending";
        db.run(sql!(upsert, &machine.id, &bill.id, instance.as_ref(), *ending)).await?;
        db.commit().await
    }

    /// With no gateway to watch it, a machine is taken to have run on for `outliving`, though not past `latest`.
    pub async fn presume_running(&self, bill: &str, outliving: Duration, latest: Timestamp) -> Result<(), Error> {
        let update = "UPDATE machines SET seen_at = CASE WHEN seen_at + ? < ? THEN seen_at + ? ELSE ? END WHERE id = ? AND seen_at < ?";
        self.store.change(sql!(update, outliving, latest, outliving, latest, bill, latest)).await.map(drop)
    }

    pub async fn close_rental(&self, machine: &str) -> Result<(), Error> {
        self.store.change(sql!("DELETE FROM rentals WHERE machine = ?", machine)).await.map(drop)
    }

    pub async fn rentals(&self) -> Result<Vec<Rental>, Error> {
        let select = "SELECT m.id, m.pool, m.tier, m.hourly_nano_usd, m.started_at,
                b.id, b.pool, b.tier, b.hourly_nano_usd, b.started_at, instance, ending
            FROM rentals JOIN machines m ON m.id = machine JOIN machines b ON b.id = COALESCE(bill, machine)
            ORDER BY m.started_at";
        let rental = |row: &mut Row| {
            Ok(Rental { machine: read(row)?, bill: read(row)?, instance: row.take()?, ending: row.take()? })
        };
        self.store.read(sql!(select), rental).await
    }
}

fn read(row: &mut Row) -> Result<Machine, Error> {
    Ok(Machine { id: row.take()?, pool: row.take()?, tier: row.take()?, rate: row.take()?, started_at: row.take()? })
}

/// A machine that is known already keeps its start and its rate.
pub(crate) async fn extend(db: &mut Session, seen: &[(Machine, Timestamp)]) -> Result<(), Error> {
    // PostgreSQL will not change one row twice in a statement.
    let mut latest = BTreeMap::new();
    for (machine, seen_at) in seen {
        let (_, known) = latest.entry(&machine.id).or_insert((machine, *seen_at));
        *known = (*known).max(*seen_at);
    }
    let rows: Vec<_> = latest
        .into_values()
        .map(|(Machine { id, pool, tier, rate, started_at }, seen_at)| {
            values![id, pool, tier, *rate, *started_at, seen_at]
        })
        .collect();
    for rows in rows.chunks(ROWS_PER_STATEMENT) {
        let insert = sql!("INSERT INTO machines (id, pool, tier, hourly_nano_usd, started_at, seen_at) VALUES");
        let or_extend = sql!(
            " ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at WHERE excluded.seen_at > machines.seen_at"
        );
        db.run(insert.rows(rows.to_vec()).and(or_extend)).await?;
    }
    Ok(())
}
