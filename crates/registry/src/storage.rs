//! What clients may store: `[responses]`, `[batches]`, and the limits under `[ledger]`.

use std::time::Duration;

use aloft_types::{OffPeak, Window};
use jiff::civil::Time;
use jiff::tz::TimeZone;

use crate::Problem;
use crate::sections::{BATCHES, RESPONSES};
use crate::table::Table;
use crate::values::{boolean, bytes, count, duration, rate, string, strings};

const RETENTION: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_BYTES: u64 = 10 << 30;
/// Room for the write-ahead log, the journal, and the uploads that a measurement of the disk can miss.
const LEAST_RESERVE_BYTES: u64 = 64 << 20;
const MAX_WINDOWS: usize = 32;
const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

#[derive(Debug, Clone, PartialEq)]
pub struct Responses {
    pub store: bool,
    pub retention: Duration,
    /// For each workload.
    pub max_bytes: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Batches {
    /// Of files, and of batches that have ended.
    pub retention: Duration,
    /// Of each workload's files.
    pub max_bytes: u64,
    /// Lines that one workload may have in flight on an upstream.
    pub upstream_requests: usize,
    pub off_peak: Option<OffPeak>,
}

/// The limits on all workloads' files, batch results and stored responses together.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct SharedStorage {
    /// The part of the disk that they must leave free. The default depends on the disk's size.
    pub reserve_bytes: Option<u64>,
    pub max_bytes: Option<u64>,
}

impl Default for Responses {
    fn default() -> Self {
        Self { store: true, retention: RETENTION, max_bytes: MAX_BYTES }
    }
}

impl Default for Batches {
    fn default() -> Self {
        Self { retention: RETENTION, max_bytes: MAX_BYTES, upstream_requests: 8, off_peak: None }
    }
}

pub fn shared_storage(table: &Table<'_>) -> Result<SharedStorage, Problem> {
    let reserve_bytes = table.get("reserve", |value| match bytes(value)? {
        reserve if reserve < LEAST_RESERVE_BYTES => {
            Err(Problem::new(format!("must be at least {} MiB", LEAST_RESERVE_BYTES >> 20)))
        }
        reserve => Ok(reserve),
    })?;
    Ok(SharedStorage { reserve_bytes, max_bytes: table.get("max_storage", bytes)? })
}

pub fn responses(table: &Table<'_>) -> Result<Responses, Problem> {
    RESPONSES.check(table)?;
    let default = Responses::default();
    Ok(Responses {
        store: table.get("store", boolean)?.unwrap_or(default.store),
        retention: table.get("retention", duration)?.unwrap_or(default.retention),
        max_bytes: table.get("max_storage", bytes)?.unwrap_or(default.max_bytes),
    })
}

pub fn batches(table: &Table<'_>) -> Result<Batches, Problem> {
    BATCHES.check(table)?;
    let default = Batches::default();
    Ok(Batches {
        retention: table.get("retention", duration)?.unwrap_or(default.retention),
        max_bytes: table.get("max_storage", bytes)?.unwrap_or(default.max_bytes),
        upstream_requests: table.get("upstream_requests", count(1..=10_000))?.unwrap_or(default.upstream_requests),
        off_peak: off_peak(table)?,
    })
}

fn off_peak(table: &Table<'_>) -> Result<Option<OffPeak>, Problem> {
    let zone = table.get("time_zone", |value| {
        let name = string(value)?;
        let unknown = || Problem::new(format!("cannot be {name:?}")).hint("name it like \"Europe/Berlin\" or \"UTC\"");
        TimeZone::get(&name).ok().filter(|zone| !zone.is_unknown()).ok_or_else(unknown)
    })?;
    let max_rate = table.get("max_spot_hourly_usd", |value| match table.entry("off_peak") {
        Some(_) => rate(value),
        None => Err(Problem::new("applies only off-peak").hint("add: off_peak = [\"22:00-06:00\", \"Sat-Sun\"]")),
    })?;
    table.get("off_peak", |value| {
        let texts = strings(value)?;
        if texts.len() > MAX_WINDOWS {
            return Err(Problem::new(format!("may have {MAX_WINDOWS} windows, not {}", texts.len())));
        }
        let unreadable = |text: &str| {
            Problem::new(format!("cannot have {text:?}"))
                .hint("write it like \"22:00-06:00\", \"Sat-Sun\" or \"Mon-Fri 19:00-07:00\"")
        };
        let windows =
            texts.iter().map(|text| window(text).ok_or_else(|| unreadable(text))).collect::<Result<_, _>>()?;
        let no_ceiling = || {
            Problem::new("needs a price ceiling")
                .hint("set `max_spot_hourly_usd` to the most that one machine may cost")
        };
        Ok(OffPeak { windows, zone: zone.unwrap_or(TimeZone::UTC), max_rate: max_rate.ok_or_else(no_ceiling)? })
    })
}

/// Days, hours, or days and then hours.
fn window(text: &str) -> Option<Window> {
    let text: String = text.to_lowercase().replace(['–', '—'], "-").split_whitespace().collect();
    let (days, hours) = text.split_at(text.find(|letter: char| letter.is_ascii_digit()).unwrap_or(text.len()));
    let time = |text: &str| if text == "24:00" { Some(Time::MIN) } else { Time::strptime("%H:%M", text).ok() };
    let (start, end) = if hours.is_empty() { ("24:00", "24:00") } else { hours.split_once('-')? };
    let days = if days.is_empty() { [true; 7] } else { weekdays(days.trim_end_matches(','))? };
    Some(Window { days, start: time(start)?, end: time(end)? })
}

fn weekdays(text: &str) -> Option<[bool; 7]> {
    let day = |name: &str| DAYS.iter().position(|day| name.len() >= 3 && day.starts_with(name));
    let mut days = [false; 7];
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (day(first)?, day(last)?);
        for day in first..=first + (last + 7 - first) % 7 {
            days[day % 7] = true;
        }
    }
    Some(days)
}
