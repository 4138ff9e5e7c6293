//! What the machines cost in a period, cut into slices of time, with corrections applied.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use aloft_types::{HourlyRate, NanoUsd};

use super::repricing::Repricing;
use crate::Error;
use crate::sql::{Row, Session, sql};

/// One pool's machines of one tier, between two neighbouring cuts.
pub struct Slice {
    pub start: i64,
    pub pool: String,
    pub tier: String,
    pub time: Duration,
    pub cost: NanoUsd,
}

struct Lifetime {
    pool: String,
    tier: String,
    rate: HourlyRate,
    micros: Range<i64>,
}

impl Lifetime {
    /// The time and the money of the part within `span`. The costs are differences of a running total, so the parts
    /// of a lifetime add up to the whole.
    fn within(&self, span: Range<i64>) -> (Duration, NanoUsd) {
        let Range { start, end } = self.micros;
        let [from, to] =
            [span.start, span.end].map(|time| Duration::from_micros((time.min(end) - start).max(0) as u64));
        (to - from, NanoUsd(self.rate.cost(to).0 - self.rate.cost(from).0))
    }
}

/// In order of time. The period is cut at each multiple of `step`, and wherever a correction begins or ends.
pub async fn slices(
    db: &mut Session,
    period: &Range<i64>,
    step: i64,
    repricing: &mut Repricing,
) -> Result<Vec<Slice>, Error> {
    // An invoice is spread over its whole period, of which the report may have only a part.
    let whole = repricing.widened(period);
    let select = "SELECT pool, tier, COALESCE(hourly_nano_usd, 0), started_at, seen_at FROM machines WHERE seen_at > ? AND started_at < ?";
    let lifetime = |row: &mut Row| {
        Ok(Lifetime { pool: row.take()?, tier: row.take()?, rate: row.take()?, micros: row.take()?..row.take()? })
    };
    let lifetimes = db.read(sql!(select, whole.start, whole.end), lifetime).await?;

    let mut cuts = [repricing.bounds(), &[period.start, period.end, whole.start, whole.end]].concat();
    cuts.sort_unstable();
    let around = |time: i64| {
        let next = cuts.partition_point(|&cut| cut <= time);
        let (span, stepped) = (cuts[next - 1]..cuts[next], time.div_euclid(step) * step);
        if period.contains(&time) { span.start.max(stepped)..span.end.min(stepped + step) } else { span }
    };
    let mut sums = BTreeMap::<_, (Duration, NanoUsd)>::new();
    for lifetime in &lifetimes {
        let mut time = lifetime.micros.start.max(whole.start);
        while time < lifetime.micros.end.min(whole.end) {
            let span = around(time);
            let (length, cost) = lifetime.within(span.clone());
            let sum = sums.entry((span.start, &lifetime.pool, &lifetime.tier)).or_default();
            (sum.0, sum.1.0, time) = (sum.0 + length, sum.1.0 + cost.0, span.end);
        }
    }
    let slice = |((start, pool, tier), (time, cost)): ((i64, &String, &String), _)| Slice {
        start,
        pool: pool.clone(),
        tier: tier.clone(),
        time,
        cost,
    };
    let mut slices: Vec<Slice> = sums.into_iter().map(slice).collect();
    repricing.correct(db, &mut slices).await?;
    slices.retain(|slice| period.contains(&slice.start));
    Ok(slices)
}
