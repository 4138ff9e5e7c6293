//! What a day or a month will have cost by its end, if the rest of it goes as the last week did.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use aloft_types::{NanoUsd, Period};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Dimension, Query, Report};
use crate::sql::sql;
use crate::{Error, Ledger};

/// A whole week, so that weekdays and the weekend count as they will.
const BASIS: Duration = Duration::from_secs(7 * 86_400);
/// A report's period is never empty.
const TICK: Duration = Duration::from_micros(1);

pub struct Forecast {
    pub period: Range<Timestamp>,
    /// The time whose rate is carried forward. It is shorter than a week in a young ledger.
    pub basis: Duration,
    pub billed: Projection,
    pub workloads: BTreeMap<String, WorkloadForecast>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct WorkloadForecast {
    pub used: Projection,
    pub allocated: Projection,
    /// What the overrides that were granted in the period add up to.
    pub overrides: NanoUsd,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Projection {
    pub so_far: NanoUsd,
    pub at_end: NanoUsd,
}

impl Ledger {
    pub async fn forecast(&self, per: Period, now: Timestamp) -> Result<Forecast, Error> {
        let period = per.around(now);
        let since = self.first_activity().await?.unwrap_or(now).clamp(now - BASIS, now);
        let report = async |since: Timestamp| {
            self.report(&Query::over(&[Dimension::Workload], since.min(now - TICK)..now)).await
        };
        let (so_far, lately) = (report(period.start).await?, report(since).await?);

        let [basis, left] = [now.duration_since(since), period.end.duration_since(now)].map(|time| time.unsigned_abs());
        let project = |amount: &dyn Fn(&Report) -> NanoUsd| {
            let more = amount(&lately).share(left.as_millis() as u64, basis.as_millis() as u64);
            Projection { so_far: amount(&so_far), at_end: NanoUsd(amount(&so_far).0.saturating_add(more.0)) }
        };
        let mut workloads = BTreeMap::<String, WorkloadForecast>::new();
        for keys in so_far.rows.keys().chain(lately.rows.keys()) {
            let figures = |report: &Report| report.rows.get(keys).copied().unwrap_or_default();
            let used = project(&|report| figures(report).used());
            let forecast = WorkloadForecast {
                used,
                allocated: project(&|report| figures(report).allocated),
                overrides: NanoUsd(0),
            };
            workloads.insert(keys[0].clone().unwrap_or_default(), forecast);
        }
        let granted = "SELECT workload, CAST(SUM(nano_usd) AS BIGINT) FROM budget_overrides WHERE granted_at >= ? GROUP BY workload";
        for (workload, sum) in
            self.store.read(sql!(granted, period.start), |row| Ok((row.take()?, row.take::<i64>()?))).await?
        {
            workloads.entry(workload).or_default().overrides = NanoUsd(sum.max(0) as u64);
        }
        Ok(Forecast { period, basis, billed: project(&|report| report.all_machines().billed), workloads })
    }

    /// When the first machine started or the first request ended, to the hour where that request's row has gone.
    pub async fn first_activity(&self) -> Result<Option<Timestamp>, Error> {
        self.catch_up().await?;
        let first = "SELECT MIN(start) FROM (
            SELECT MIN(started_at) AS start FROM machines UNION SELECT MIN(ended_at) FROM requests
            UNION SELECT MIN(hour) + 3600000000 FROM hourly) AS firsts";
        self.store.reader().await?.value(sql!(first)).await
    }

    /// By pool, the machines that were known to be running at `time`.
    pub async fn machines_at(&self, time: Timestamp) -> Result<BTreeMap<String, usize>, Error> {
        let count = sql!(
            "SELECT pool, COUNT(*) FROM machines WHERE started_at <= ? AND seen_at >= ? GROUP BY pool",
            time,
            time
        );
        Ok(self.store.read(count, |row| Ok((row.take()?, row.take()?))).await?.into_iter().collect())
    }

    /// When the last machine was seen or the last request ended.
    pub async fn last_activity(&self) -> Result<Option<Timestamp>, Error> {
        self.catch_up().await?;
        let last = "SELECT MAX(latest) FROM (SELECT MAX(seen_at) AS latest FROM machines UNION SELECT MAX(ended_at) FROM requests) AS lasts";
        self.store.reader().await?.value(sql!(last)).await
    }
}

impl Forecast {
    /// These names are interface. With a `workload`, the totals are its allocated cost.
    pub fn to_json(&self, workload: Option<&str>) -> Value {
        let own = |name: &str| self.workloads.get(name).copied().unwrap_or_default();
        let billed = workload.map_or(self.billed, |name| own(name).allocated);
        let shown = self.workloads.iter().filter(|(name, _)| workload.is_none_or(|own| own == *name));
        let entry = |(name, WorkloadForecast { used, allocated, overrides }): (&String, &WorkloadForecast)| {
            json!({
                "workload": name,
                "used_usd": used.so_far.usd(),
                "allocated_usd": allocated.so_far.usd(),
                "forecast_used_usd": used.at_end.usd(),
                "forecast_allocated_usd": allocated.at_end.usd(),
                "override_usd": overrides.usd(),
            })
        };
        json!({
            "since": self.period.start,
            "until": self.period.end,
            "basis_seconds": self.basis.as_secs(),
            "billed_usd": billed.so_far.usd(),
            "forecast_usd": billed.at_end.usd(),
            "workloads": shown.map(entry).collect::<Value>(),
        })
    }
}
