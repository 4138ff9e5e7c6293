//! What the fleet has learnt, and the past traffic that it learns from.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;

use crate::sql::{ROWS_PER_STATEMENT, Row, sql, values};
use crate::{Error, Ledger};

/// A measurement that has not been renewed for this long is of a pool or a model that has gone.
const KEPT: Duration = Duration::from_secs(30 * 24 * 3600);

/// One model's tokens in one slot of time.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TrafficSlot {
    pub model: String,
    pub start: Timestamp,
    pub prefill_tokens: u64,
    pub decode_tokens: u64,
}

impl Ledger {
    /// By subject.
    pub async fn measurements(&self) -> Result<BTreeMap<String, String>, Error> {
        let select = sql!("SELECT subject, value FROM measurements WHERE measured_at >= ?", Timestamp::now() - KEPT);
        Ok(self.store.read(select, |row: &mut Row| Ok((row.take()?, row.take()?))).await?.into_iter().collect())
    }

    pub async fn save_measurements(&self, measurements: &[(String, String)]) -> Result<(), Error> {
        let (now, mut db) = (Timestamp::now(), self.store.writer().await?.begin().await?);
        db.run(sql!("DELETE FROM measurements WHERE measured_at < ?", now - KEPT)).await?;
        for rows in measurements.chunks(ROWS_PER_STATEMENT) {
            let insert = sql!("INSERT INTO measurements (subject, value, measured_at) VALUES");
            let or_renew =
                " ON CONFLICT (subject) DO UPDATE SET value = excluded.value, measured_at = excluded.measured_at";
            let rows = rows.iter().map(|(subject, value)| values![subject, value, now]);
            db.run(insert.rows(rows).and(sql!(or_renew))).await?;
        }
        db.commit().await
    }

    /// What was generated for the requests that ended in `period`, in slots that begin at multiples of `slot`. Batches'
    /// lines and the `background` workloads are left out.
    pub async fn traffic(
        &self,
        period: Range<Timestamp>,
        slot: Duration,
        background: &[String],
    ) -> Result<Vec<TrafficSlot>, Error> {
        let select = "SELECT model, workload, ended_at / ? * ?, CAST(SUM(computed_input_tokens) AS BIGINT),
                CAST(SUM(useful_tokens) AS BIGINT)
            FROM requests WHERE ended_at >= ? AND ended_at < ? AND custom_id IS NULL GROUP BY 1, 2, 3";
        let read = |row: &mut Row| {
            let (model, workload): (String, String) = (row.take()?, row.take()?);
            let slot =
                TrafficSlot { model, start: row.take()?, prefill_tokens: row.take()?, decode_tokens: row.take()? };
            Ok((!background.contains(&workload)).then_some(slot))
        };
        let slots = self.store.read(sql!(select, slot, slot, period.start, period.end), read).await?;
        Ok(slots.into_iter().flatten().collect())
    }
}
