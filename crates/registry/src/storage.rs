//! What clients may store: `[responses]`, `[batches]`, and the limits under `[ledger]`.

use std::time::Duration;

use aloft_types::OffPeak;

use crate::Problem;
use crate::schedule::{MAX_WINDOWS, parse_window, time_zone};
use crate::sections::{BATCHES, RESPONSES};
use crate::table::Table;
use crate::values::{boolean, bytes, count, duration, rate, strings};

const RETENTION: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_BYTES: u64 = 10 << 30;
/// Room for the write-ahead log, the journal, and the uploads that a measurement of the disk can miss.
const LEAST_RESERVE_BYTES: u64 = 64 << 20;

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
    let zone = time_zone(table)?;
    let max_rate = table.get("max_spot_hourly_usd", |value| match table.entry("off_peak") {
        Some(_) => rate(value),
        None => Err(Problem::new("applies only off-peak").hint("add: off_peak = [\"22:00-06:00\", \"Sat-Sun\"]")),
    })?;
    table.get("off_peak", |value| {
        let texts = strings(value)?;
        if texts.len() > MAX_WINDOWS {
            return Err(Problem::new(format!("may have {MAX_WINDOWS} windows, not {}", texts.len())));
        }
        let windows = texts.iter().map(|text| parse_window(text)).collect::<Result<_, _>>()?;
        let no_ceiling = || {
            Problem::new("needs a price ceiling")
                .hint("set `max_spot_hourly_usd` to the most that one machine may cost")
        };
        Ok(OffPeak { windows, zone, max_rate: max_rate.ok_or_else(no_ceiling)? })
    })
}
