//! Load, machines and money over time, in equal steps.

use std::collections::BTreeMap;
use std::ops::Range;

use aloft_types::NanoUsd;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::repricing::Repricing;
use super::{machines, period, turn};
use crate::sql::{Row, sql};
use crate::time::{MICROS_PER_HOUR, timestamp};
use crate::{Decision, Error, Ledger, Measures, PER_TOKEN};

/// Those under an hour are summed from the requests' own rows, so they serve only short, quiet periods.
const STEP_SECONDS: [i64; 7] = [10, 30, 60, 3600, 3 * 3600, 6 * 3600, 24 * 3600];
/// The shortest step is taken that needs no more than this.
const STEPS: i64 = 125;
const MAX_STEPS: i64 = 1_000;
const MAX_DECISIONS: usize = 500;

pub struct History {
    step_seconds: i64,
    points: Vec<Point>,
    decisions: Vec<Decision>,
}

#[derive(Default)]
struct Point {
    /// The last is cut short by the period's end.
    micros: Range<i64>,
    measures: Measures,
    billed: NanoUsd,
    /// The average number, by tier.
    machines: BTreeMap<String, f64>,
}

impl Ledger {
    /// It starts on a whole step, at most 1,000 days back. That of one `workload` has its used cost, and no machines.
    pub async fn history(&self, period: &Range<Timestamp>, workload: Option<&str>) -> Result<History, Error> {
        turn::take(self, self.read_history(period, workload)).await
    }

    async fn read_history(&self, period: &Range<Timestamp>, workload: Option<&str>) -> Result<History, Error> {
        self.catch_up().await?;
        let since = period.start.as_microsecond();
        let until = period.end.as_microsecond();
        let mut db = self.store.reader().await?.snapshot().await?;
        let is_short = (until - since) / 60_000_000 <= STEPS;
        let shortest = if is_short && period::has_too_many_rows(&mut db, &(since..until)).await? { 3600 } else { 0 };
        let is_enough = |&seconds: &i64| seconds >= shortest && (until - since) / (seconds * 1_000_000) <= STEPS;
        let step_seconds = STEP_SECONDS.into_iter().find(is_enough).unwrap_or(STEP_SECONDS[STEP_SECONDS.len() - 1]);
        let step = step_seconds * 1_000_000;
        let since = since.max(until - MAX_STEPS * step).div_euclid(step) * step;

        let mut repricing = Repricing::read(&mut db, &(since..until)).await?;
        let slices = machines::slices(&mut db, &(since..until), step, &mut repricing).await?;
        let (table, time) = if step < MICROS_PER_HOUR { ("requests", "ended_at") } else { ("hourly", "hour") };
        let select = format!(
            "SELECT ({time} - ?) / ?, {}, pool, tier, {} FROM {table}
            WHERE {time} >= ? AND {time} < ? AND workload = COALESCE(?, workload) GROUP BY 1, 2, 3, 4",
            repricing.segment_of(time),
            Measures::sums()
        );
        let point = |start: i64| Point { micros: start..(start + step).min(until), ..Point::default() };
        let mut points: Vec<Point> = (since..until).step_by(step as usize).map(point).collect();
        let mut pass = repricing.pass();
        let add = |row: &mut Row| {
            let (index, segment, pool, tier): (usize, _, String, String) =
                (row.take()?, row.take()?, row.take()?, row.take()?);
            let mut measures = Measures::read(row)?;
            pass.apply([&pool, &tier], index as i64, segment, &mut measures);
            points[index].measures += measures;
            points[index].billed.0 += if tier == PER_TOKEN || workload.is_some() { measures.used_nano_usd } else { 0 };
            Ok(())
        };
        db.read(sql!(select, since, step, since, until, workload), add).await?;
        db.commit().await?;
        if workload.is_some() {
            return Ok(History { step_seconds, points, decisions: Vec::new() });
        }
        for slice in slices {
            let point = &mut points[((slice.start - since) / step) as usize];
            *point.machines.entry(slice.tier).or_default() += slice.time.as_secs_f64() / point.seconds();
            point.billed.0 += slice.cost.0;
        }
        Ok(History { step_seconds, points, decisions: self.decisions(period, MAX_DECISIONS).await? })
    }
}

impl Point {
    fn seconds(&self) -> f64 {
        (self.micros.end - self.micros.start) as f64 / 1e6
    }
}

impl History {
    /// These names are interface.
    pub fn to_json(&self) -> Value {
        let point = |point @ Point { micros, measures, billed, machines }: &Point| {
            json!({
                "at": timestamp(micros.start),
                "seconds": point.seconds(),
                "requests": measures.requests,
                "failed_requests": measures.failures,
                "input_tokens": measures.input_tokens,
                "output_tokens": measures.output_tokens,
                "billed_usd": billed.usd(),
                "used_usd": NanoUsd(measures.used_nano_usd).usd(),
                "machines": machines,
            })
        };
        json!({ "step_seconds": self.step_seconds, "points": self.points.iter().map(point).collect::<Value>(), "decisions": self.decisions })
    }
}
