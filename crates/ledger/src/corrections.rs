//! Corrections to what a pool cost in a past period. Reports apply them, so the original rows never change.

use std::fmt;
use std::ops::Range;

use aloft_types::{HourlyRate, NanoUsd};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::sql::{Row, Session, Sql, sql};
use crate::{Error, Event, Ledger, events};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Correction {
    /// They count up from 1. A later one applies on top of an earlier one.
    pub number: u64,
    pub made_at: Timestamp,
    pub actor: String,
    pub reason: String,
    pub pool: String,
    pub period: Range<Timestamp>,
    pub price: CorrectedPrice,
    pub undone_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CorrectedPrice {
    /// Of each machine.
    Hourly(HourlyRate),
    /// The pool's total for the period.
    Invoice(NanoUsd),
}

impl Correction {
    /// These names are interface.
    pub fn to_json(&self) -> Value {
        let (hourly, invoice) = match self.price {
            CorrectedPrice::Hourly(rate) => (Some(rate.usd()), None),
            CorrectedPrice::Invoice(amount) => (None, Some(amount.usd())),
        };
        json!({
            "id": self.number,
            "at": format!("{:.0}", self.made_at),
            "actor": self.actor,
            "reason": self.reason,
            "pool": self.pool,
            "since": self.period.start,
            "until": self.period.end,
            "hourly_usd": hourly,
            "invoice_usd": invoice,
            "undone_at": self.undone_at.map(|time| format!("{time:.0}")),
        })
    }
}

impl fmt::Display for Correction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, period, reason, .. } = self;
        let price = match self.price {
            CorrectedPrice::Hourly(rate) => format!("{} an hour", rate.0),
            CorrectedPrice::Invoice(amount) => format!("{amount} in all"),
        };
        write!(f, "correction {number}, {price} from {:.0} to {:.0}: {reason}", period.start, period.end)
    }
}

impl Ledger {
    /// Oldest first, with those that have been undone.
    pub async fn corrections(&self) -> Result<Vec<Correction>, Error> {
        read(&mut self.store.reader().await?).await
    }

    /// It fails if its number has been taken meanwhile.
    pub async fn add_correction(&self, correction: &Correction, event: &Event) -> Result<(), Error> {
        let Correction { number, made_at, actor, reason, pool, period, price, .. } = correction;
        let (rate, invoice) = match *price {
            CorrectedPrice::Hourly(rate) => (Some(rate), None),
            CorrectedPrice::Invoice(amount) => (None, Some(amount)),
        };
        let insert = "INSERT INTO corrections (number, made_at, actor, reason, pool, since, until, hourly_nano_usd, invoice_nano_usd)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let insert = sql!(insert, *number, *made_at, actor, reason, pool, period.start, period.end, rate, invoice);
        self.change_with_event(vec![insert], event).await
    }

    pub async fn undo_correction(&self, number: u64, event: &Event) -> Result<(), Error> {
        let update =
            sql!("UPDATE corrections SET undone_at = ? WHERE number = ? AND undone_at IS NULL", event.at, number);
        self.change_with_event(vec![update], event).await
    }

    /// In one transaction, so that no change lacks its event.
    pub(crate) async fn change_with_event(&self, changes: Vec<Sql<'_>>, event: &Event) -> Result<(), Error> {
        let mut db = self.store.writer().await?.begin().await?;
        for change in changes {
            db.run(change).await?;
        }
        events::insert(&mut db, event).await?;
        db.commit().await
    }
}

pub(crate) async fn read(db: &mut Session) -> Result<Vec<Correction>, Error> {
    let select = "SELECT hourly_nano_usd, COALESCE(invoice_nano_usd, 0), number, made_at, actor, reason, pool, since, until, undone_at
        FROM corrections ORDER BY number";
    let correction = |row: &mut Row| {
        let (rate, invoice): (Option<HourlyRate>, NanoUsd) = (row.take()?, row.take()?);
        Ok(Correction {
            price: rate.map_or(CorrectedPrice::Invoice(invoice), CorrectedPrice::Hourly),
            number: row.take()?,
            made_at: row.take()?,
            actor: row.take()?,
            reason: row.take()?,
            pool: row.take()?,
            period: row.take()?..row.take()?,
            undone_at: row.take()?,
        })
    };
    db.read(sql!(select), correction).await
}
