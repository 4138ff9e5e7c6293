//! The machines that ran in a period.

use std::ops::Range;
use std::time::Duration;

use aloft_types::{HourlyRate, NanoUsd};

use crate::Error;
use crate::sql::{Row, Session, sql};

pub struct Lifetime {
    pub pool: String,
    pub tier: String,
    pub rate: HourlyRate,
    pub micros: Range<i64>,
}

impl Lifetime {
    /// The time and the money of the part within `span`. The costs are differences of a running total, so the parts
    /// of a lifetime add up to the whole.
    pub fn within(&self, span: Range<i64>) -> (Duration, NanoUsd) {
        let Range { start, end } = self.micros;
        let [from, to] =
            [span.start, span.end].map(|time| Duration::from_micros((time.min(end) - start).max(0) as u64));
        (to - from, NanoUsd(self.rate.cost(to).0 - self.rate.cost(from).0))
    }
}

pub async fn read(db: &mut Session, period: &Range<i64>) -> Result<Vec<Lifetime>, Error> {
    let select = "SELECT pool, tier, COALESCE(hourly_nano_usd, 0), started_at, seen_at FROM machines WHERE seen_at > ? AND started_at < ?";
    let lifetime = |row: &mut Row| {
        Ok(Lifetime { pool: row.take()?, tier: row.take()?, rate: row.take()?, micros: row.take()?..row.take()? })
    };
    db.read(sql!(select, period.start, period.end), lifetime).await
}
