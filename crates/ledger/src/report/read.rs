//! Reading a period's sums: whole hours from the hourly tables, and the odd minutes at its ends from
//! the requests' own rows.

use std::ops::Range;
use std::time::Duration;

use aloft_types::{HourlyRate, NanoUsd};

use super::{Dimension, Query};
use crate::sql::{Row, Session, sql};
use crate::time::{MICROS_PER_HOUR, start_of_hour};
use crate::{Error, Labels, Measures};

pub const MICROS_PER_DAY: i64 = 24 * MICROS_PER_HOUR;

/// Sums for one day. The labels that the query does not need are empty.
pub struct Cell {
    /// Days since 1970.
    pub day: i64,
    pub labels: Labels,
    pub tags: String,
    pub measures: Measures,
}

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

/// The query's period, widened to whole hours at any end whose own rows are no longer kept.
pub async fn period(db: &mut Session, query: &Query) -> Result<Range<i64>, Error> {
    let mut until = query.until.as_microsecond();
    let mut since = match query.since {
        Some(since) => since.as_microsecond(),
        None => {
            let firsts = "SELECT MIN(start) FROM (SELECT MIN(started_at) AS start FROM machines UNION SELECT MIN(hour) FROM hourly) AS firsts";
            let first: Option<i64> = db.value(sql!(firsts)).await?;
            start_of_hour(first.unwrap_or(until).min(until))
        }
    };
    if is_pruned(db, since).await? {
        since = start_of_hour(since);
    }
    if is_pruned(db, until).await? {
        until = start_of_hour(until) + MICROS_PER_HOUR;
    }
    Ok(since..until)
}

/// Whether `time` cuts an hour that has lost some of its rows.
async fn is_pruned(db: &mut Session, time: i64) -> Result<bool, Error> {
    let hour = start_of_hour(time);
    let missing = "SELECT CAST(COALESCE(SUM(requests), 0) AS BIGINT)
        - (SELECT COUNT(*) FROM requests WHERE leg = 0 AND ended_at >= ? AND ended_at < ?) FROM hourly WHERE hour = ?";
    let missing: i64 = db.value(sql!(missing, hour, hour + MICROS_PER_HOUR, hour)).await?;
    Ok(time != hour && missing > 0)
}

pub async fn lifetimes(db: &mut Session, period: &Range<i64>) -> Result<Vec<Lifetime>, Error> {
    let select = "SELECT pool, tier, COALESCE(hourly_nano_usd, 0), started_at, seen_at FROM machines WHERE seen_at > ? AND started_at < ?";
    let lifetime = |row: &mut Row| {
        Ok(Lifetime { pool: row.take()?, tier: row.take()?, rate: row.take()?, micros: row.take()?..row.take()? })
    };
    db.read(sql!(select, period.start, period.end), lifetime).await
}

pub async fn cells(db: &mut Session, by: &[Dimension], period: &Range<i64>) -> Result<Vec<Cell>, Error> {
    let by_tags = by.iter().any(|dimension| matches!(dimension, Dimension::Tags | Dimension::Tag(_)));
    // Idle time is allocated by pool, and a prefix's worth depends on its model.
    let wanted = [
        ("workload", by.contains(&Dimension::Workload)),
        ("owner", by.contains(&Dimension::Owner)),
        ("model", true),
        ("pool", true),
        ("tier", true),
        ("tags", by_tags),
    ];
    let columns = wanted.map(|(column, wanted)| if wanted { column } else { "''" }).join(", ");
    let groups: Vec<_> = wanted.iter().filter(|(_, wanted)| *wanted).map(|(column, _)| *column).collect();

    let first_hour = start_of_hour(period.start + MICROS_PER_HOUR - 1).min(period.end);
    let last_hour = start_of_hour(period.end).max(first_hour);
    let mut cells = Vec::new();
    for (table, time, range) in [
        ("requests", "ended_at", period.start..first_hour),
        (if by_tags { "hourly_by_tags" } else { "hourly" }, "hour", first_hour..last_hour),
        ("requests", "ended_at", last_hour..period.end),
    ] {
        let select = format!(
            "SELECT {time} / {MICROS_PER_DAY}, {columns}, {} FROM {table} WHERE {time} >= ? AND {time} < ? GROUP BY 1, {}",
            sums(),
            groups.join(", ")
        );
        cells.extend(db.read(sql!(select, range.start, range.end), cell).await?);
    }
    Ok(cells)
}

/// What [`Measures::read`] reads, for a group.
pub fn sums() -> String {
    Measures::COLUMNS.iter().map(|column| format!("CAST(SUM({column}) AS BIGINT)")).collect::<Vec<_>>().join(", ")
}

fn cell(row: &mut Row) -> Result<Cell, Error> {
    let day = row.take()?;
    let labels =
        Labels { workload: row.take()?, owner: row.take()?, model: row.take()?, pool: row.take()?, tier: row.take()? };
    Ok(Cell { day, labels, tags: row.take()?, measures: Measures::read(row)? })
}
