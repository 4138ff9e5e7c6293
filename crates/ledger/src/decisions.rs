//! What the fleet decided, and why. They are kept for as long as requests' own rows.

use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::sql::{ROWS_PER_STATEMENT, Row, Session, sql, values};
use crate::{Error, Ledger};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    pub at: Timestamp,
    pub action: String,
    pub subject: String,
    pub reason: String,
}

impl Ledger {
    /// The latest `most`, newest first.
    pub async fn decisions(&self, period: &Range<Timestamp>, most: usize) -> Result<Vec<Decision>, Error> {
        let select = "SELECT made_at, action, subject, reason FROM decisions WHERE made_at >= ? AND made_at < ? ORDER BY made_at DESC LIMIT ?";
        let decision = |row: &mut Row| {
            Ok(Decision { at: row.take()?, action: row.take()?, subject: row.take()?, reason: row.take()? })
        };
        self.store.read(sql!(select, period.start, period.end, most), decision).await
    }
}

pub(crate) async fn insert(db: &mut Session, decisions: &[Decision]) -> Result<(), Error> {
    for decisions in decisions.chunks(ROWS_PER_STATEMENT) {
        let rows =
            decisions.iter().map(|Decision { at, action, subject, reason }| values![*at, action, subject, reason]);
        let insert = sql!("INSERT INTO decisions (made_at, action, subject, reason) VALUES").rows(rows);
        db.run(insert.and(sql!(" ON CONFLICT DO NOTHING"))).await?;
    }
    Ok(())
}
