//! Reading a period's sums: whole hours from the hourly tables, and the odd minutes at its ends from
//! the requests' own rows.

use std::ops::Range;

use aloft_types::{HourlyRate, NanoUsd};
use sqlx::{QueryBuilder, Row};

use super::{Dimension, Query};
use crate::{Connection, Database, Error, Labels, MICROS_PER_HOUR, Measures, start_of_hour};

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

/// The query's period, widened to whole hours at any end whose own rows are no longer kept.
pub async fn period(connection: &mut Connection, query: &Query) -> Result<Range<i64>, Error> {
    let mut until = query.until.as_microsecond();
    let mut since = match query.since {
        Some(since) => since.as_microsecond(),
        None => {
            let first: Option<i64> =
                sqlx::query_scalar("SELECT MIN(time) FROM (SELECT MIN(started_at) AS time FROM machines UNION SELECT MIN(hour) FROM hourly) AS firsts").fetch_one(&mut *connection).await?;
            start_of_hour(first.unwrap_or(until).min(until))
        }
    };
    if is_pruned(connection, since).await? {
        since = start_of_hour(since);
    }
    if is_pruned(connection, until).await? {
        until = start_of_hour(until) + MICROS_PER_HOUR;
    }
    Ok(since..until)
}

/// Whether `time` cuts an hour that has lost some of its rows.
async fn is_pruned(connection: &mut Connection, time: i64) -> Result<bool, Error> {
    let hour = start_of_hour(time);
    let missing = sqlx::query_scalar(
        "SELECT CAST(COALESCE(SUM(requests), 0) AS BIGINT) \
         - (SELECT COUNT(*) FROM requests WHERE leg = 0 AND ended_at >= $1 AND ended_at < $2) FROM hourly WHERE hour = $1",
    );
    let missing: i64 = missing.bind(hour).bind(hour + MICROS_PER_HOUR).fetch_one(connection).await?;
    Ok(time != hour && missing > 0)
}

pub async fn lifetimes(connection: &mut Connection, period: &Range<i64>) -> Result<Vec<Lifetime>, Error> {
    let select = sqlx::query_as(
        "SELECT pool, tier, COALESCE(hourly_nano_usd, 0), started_at, seen_at FROM machines WHERE seen_at > $1 AND started_at < $2",
    );
    let lifetime = |(pool, tier, rate, started_at, seen_at): (_, _, i64, i64, i64)| Lifetime {
        pool,
        tier,
        rate: HourlyRate(NanoUsd(rate as u64)),
        micros: started_at..seen_at,
    };
    Ok(select.bind(period.start).bind(period.end).fetch_all(connection).await?.into_iter().map(lifetime).collect())
}

pub async fn cells(connection: &mut Connection, by: &[Dimension], period: &Range<i64>) -> Result<Vec<Cell>, Error> {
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
    let sums: Vec<_> = Measures::COLUMNS.iter().map(|column| format!("CAST(SUM({column}) AS BIGINT)")).collect();

    let first_hour = start_of_hour(period.start + MICROS_PER_HOUR - 1).min(period.end);
    let last_hour = start_of_hour(period.end).max(first_hour);
    let mut cells = Vec::new();
    for (table, time, range) in [
        ("requests", "ended_at", period.start..first_hour),
        (if by_tags { "hourly_by_tags" } else { "hourly" }, "hour", first_hour..last_hour),
        ("requests", "ended_at", last_hour..period.end),
    ] {
        let mut select = QueryBuilder::<Database>::new(format!(
            "SELECT {time} / {MICROS_PER_DAY}, {columns}, {} FROM {table}",
            sums.join(", ")
        ));
        select
            .push(format!(" WHERE {time} >= "))
            .push_bind(range.start)
            .push(format!(" AND {time} < "))
            .push_bind(range.end);
        select.push(format!(" GROUP BY 1, {}", groups.join(", ")));
        for row in select.build().fetch_all(&mut *connection).await? {
            let text = |index: usize| row.try_get::<String, _>(index);
            let labels =
                Labels { workload: text(1)?, owner: text(2)?, model: text(3)?, pool: text(4)?, tier: text(5)? };
            let mut index = wanted.len();
            let measures = Measures::read(|| {
                index += 1;
                row.try_get(index)
            })?;
            cells.push(Cell { day: row.try_get(0)?, labels, tags: text(6)?, measures });
        }
    }
    Ok(cells)
}
