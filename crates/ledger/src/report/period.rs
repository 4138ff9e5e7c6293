//! Settles a report's period, and which parts of it are read from the hourly sums and which from requests' own rows.

use std::ops::Range;

use jiff::Timestamp;

use super::query::Query;
use crate::Error;
use crate::sql::{Session, sql};
use crate::time::{MICROS_PER_HOUR, start_of_hour};

/// The most that are read for one end of a report, or for a history.
const MAX_ROWS: i64 = 1_000_000;
/// SQLite joins at most 500 queries into one.
const MAX_CUT_HOURS: usize = 64;

pub enum Part {
    Rows(Range<i64>),
    /// The sums of the hours that start in this range.
    Sums(Range<i64>),
}

/// The period is the query's, but takes in the whole hour at an end whose rows are gone, or are too many to read.
pub async fn divide(db: &mut Session, query: &Query) -> Result<(Range<i64>, Vec<Part>), Error> {
    let mut period = asked_for(db, query).await?;
    let [first, _, last] = split(&period);
    let mut ends = [None, None];
    for (end, span) in ends.iter_mut().zip([first, last]) {
        if !span.is_empty() {
            *end = within_an_hour(db, &span).await?;
            if end.is_none() {
                let hour = hour_around(span.start);
                period = period.start.min(hour.start)..period.end.max(hour.end);
            }
        }
    }
    let ([first, last], [_, hours, _]) = (ends, split(&period));
    Ok((period, [first, Some(Part::Sums(hours)), last].into_iter().flatten().collect()))
}

/// Any period, as whole hours. [`cut`] then finds its ends.
pub fn parts_of(period: &Range<i64>) -> Vec<Part> {
    vec![Part::Sums(start_of_hour(period.start)..hour_around(period.end - 1).end)]
}

/// Reads the rows of each hour in which a correction begins or ends, where they are still there. An hour whose rows have
/// gone counts as of its start.
pub async fn cut(db: &mut Session, mut parts: Vec<Part>, bounds: &[i64]) -> Result<Vec<Part>, Error> {
    for &bound in bounds.iter().filter(|&&bound| bound != start_of_hour(bound)).rev().take(MAX_CUT_HOURS) {
        let hour = hour_around(bound);
        let Some(place) =
            parts.iter().position(|part| matches!(part, Part::Sums(hours) if hours.contains(&hour.start)))
        else {
            continue;
        };
        if has_too_many_rows(db, &hour).await? || has_lost_rows(db, &hour).await? {
            continue;
        }
        if let Part::Sums(hours) = parts.remove(place) {
            parts.splice(
                place..place,
                [Part::Sums(hours.start..hour.start), Part::Rows(hour.clone()), Part::Sums(hour.end..hours.end)],
            );
        }
    }
    Ok(parts)
}

async fn asked_for(db: &mut Session, query: &Query) -> Result<Range<i64>, Error> {
    let mut until = query.until.as_microsecond();
    if query.ends_now {
        // A busy gateway has written more since then. With those, the hour's sums can stand for its rows.
        let newest = "SELECT MAX(ended_at) FROM requests WHERE ended_at >= ? AND ended_at < ?";
        let now = Timestamp::now().as_microsecond();
        let newest: Option<i64> = db.value(sql!(newest, until, hour_around(until).end.min(now))).await?;
        until = newest.map_or(until, |newest| newest + 1);
    }
    if let Some(since) = query.since {
        return Ok(since.as_microsecond()..until);
    }
    let firsts = "SELECT MIN(start) FROM (SELECT MIN(started_at) AS start FROM machines UNION SELECT MIN(hour) FROM hourly) AS firsts";
    let first: Option<i64> = db.value(sql!(firsts)).await?;
    Ok(start_of_hour(first.unwrap_or(until).min(until))..until)
}

/// The whole hours, and the time before and after them.
fn split(period: &Range<i64>) -> [Range<i64>; 3] {
    let first_hour = start_of_hour(period.start + MICROS_PER_HOUR - 1).min(period.end);
    let last_hour = start_of_hour(period.end).max(first_hour);
    [period.start..first_hour, first_hour..last_hour, last_hour..period.end]
}

fn hour_around(time: i64) -> Range<i64> {
    start_of_hour(time)..start_of_hour(time) + MICROS_PER_HOUR
}

/// `None` if `span` cannot be told apart from the rest of its hour.
async fn within_an_hour(db: &mut Session, span: &Range<i64>) -> Result<Option<Part>, Error> {
    let hour = hour_around(span.start);
    let is_all = !has_rows(db, &(hour.start..span.start)).await? && !has_rows(db, &(span.end..hour.end)).await?;
    // The oldest rows are deleted first, so none is gone that was newer than one that is here.
    if is_all && span.start == hour.start && has_rows(db, span).await? {
        return Ok(Some(Part::Sums(hour)));
    }
    if has_too_many_rows(db, span).await? {
        return Ok(None);
    }
    if !has_rows(db, &(i64::MIN..span.start)).await? && has_lost_rows(db, &hour).await? {
        return Ok(None);
    }
    Ok(Some(if is_all { Part::Sums(hour) } else { Part::Rows(span.clone()) }))
}

async fn has_rows(db: &mut Session, span: &Range<i64>) -> Result<bool, Error> {
    let first = sql!("SELECT MIN(ended_at) FROM requests WHERE ended_at >= ? AND ended_at < ?", span.start, span.end);
    Ok(db.value::<Option<i64>>(first).await?.is_some())
}

pub async fn has_too_many_rows(db: &mut Session, span: &Range<i64>) -> Result<bool, Error> {
    let count =
        "SELECT COUNT(*) FROM (SELECT 1 FROM requests WHERE ended_at >= ? AND ended_at < ? LIMIT ?) AS some_rows";
    Ok(db.value::<i64>(sql!(count, span.start, span.end, MAX_ROWS + 1)).await? > MAX_ROWS)
}

async fn has_lost_rows(db: &mut Session, hour: &Range<i64>) -> Result<bool, Error> {
    let missing = "SELECT CAST(COALESCE(SUM(requests), 0) AS BIGINT)
        - (SELECT COUNT(*) FROM requests WHERE leg = 0 AND ended_at >= ? AND ended_at < ?) FROM hourly WHERE hour = ?";
    Ok(db.value::<i64>(sql!(missing, hour.start, hour.end, hour.start)).await? > 0)
}
