//! The bill for a period. All of its arithmetic is in whole nano-dollars, and two sums always hold:
//! used + idle = billed, and allocated + unallocated = billed.

mod figures;
mod history;
mod json;
mod query;
mod read;

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};
use std::time::Duration;

use aloft_types::{NanoUsd, Tags};
use jiff::Timestamp;

pub use figures::{Bill, Figures};
pub use history::History;
pub use query::{Dimension, Query};

use crate::time::timestamp;
use crate::{Error, Ledger, Measures, PER_TOKEN};
use read::{Cell, Lifetime, MICROS_PER_DAY};

#[derive(Debug, Clone, PartialEq)]
pub struct Report {
    pub period: Range<Timestamp>,
    pub by: Vec<Dimension>,
    /// By their keys, one for each of `by`. A key is `None` for requests that lack it.
    pub rows: BTreeMap<Vec<Option<String>>, Figures>,
    /// Idle time is allocated within each of these.
    pub pool_days: BTreeMap<PoolDay, Bill>,
    /// Machine time from before the period that is billed in it: see [`Self::cover_use`].
    pub carried_in: NanoUsd,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolDay {
    pub pool: String,
    pub tier: String,
    /// Its midnight, in UTC.
    pub day: Timestamp,
}

impl Ledger {
    pub async fn report(&self, query: &Query) -> Result<Report, Error> {
        self.catch_up().await?;
        // One transaction is one moment, whatever a running gateway writes meanwhile.
        let mut snapshot = self.store.reader().await?.snapshot().await?;
        let period = read::period(&mut snapshot, query).await?;
        let lifetimes = read::lifetimes(&mut snapshot, &period).await?;
        let cells = read::cells(&mut snapshot, &query.by, &period).await?;
        snapshot.commit().await?;
        Ok(Report::new(query.by.clone(), &period, &lifetimes, &cells))
    }
}

impl Report {
    fn new(by: Vec<Dimension>, period: &Range<i64>, lifetimes: &[Lifetime], cells: &[Cell]) -> Self {
        let (rows, pool_days) = (BTreeMap::new(), BTreeMap::new());
        let mut report = Self {
            period: timestamp(period.start)..timestamp(period.end),
            by,
            rows,
            pool_days,
            carried_in: NanoUsd(0),
        };
        for lifetime in lifetimes.iter() {
            report.bill(lifetime, period);
        }

        let mut groups = BTreeMap::<_, Vec<&Cell>>::new();
        for cell in cells {
            groups.entry(PoolDay::new(&cell.labels.pool, &cell.labels.tier, cell.day)).or_default().push(cell);
        }
        for (pool_day, cells) in &groups {
            let (bill, used) =
                (report.pool_days.entry(pool_day.clone()).or_default(), sum(cells.iter().map(|cell| &cell.measures)));
            (bill.used.0, bill.used_time, bill.useful_tokens) =
                (used.used_nano_usd, Duration::from_nanos(used.used_ns), used.useful_tokens);
            if pool_day.tier == PER_TOKEN {
                bill.billed = bill.used;
                bill.used_time = Duration::ZERO;
            }
        }
        report.cover_use();
        for (pool_day, cells) in groups.iter() {
            report.allocate(report.pool_days[pool_day], cells);
        }
        // Cache hits, and requests that were refused before they reached a pool.
        report.pool_days.retain(|pool_day, _| !pool_day.pool.is_empty());
        for bill in report.pool_days.values_mut().filter(|bill| bill.used.0 == 0) {
            bill.unallocated = bill.billed;
        }
        report
    }

    fn bill(&mut self, lifetime: &Lifetime, period: &Range<i64>) {
        let start = lifetime.micros.start.max(period.start);
        let end = lifetime.micros.end.min(period.end);
        for day in (start / MICROS_PER_DAY..).take_while(|day| start.max(day * MICROS_PER_DAY) < end) {
            let (time, cost) = lifetime.within(start.max(day * MICROS_PER_DAY)..end.min((day + 1) * MICROS_PER_DAY));
            let bill = self.pool_days.entry(PoolDay::new(&lifetime.pool, &lifetime.tier, day)).or_default();
            bill.machine_time += time;
            bill.billed.0 += cost.0;
        }
    }

    /// A request counts on the day that it ends, so a day's use can exceed its bill. The excess was
    /// spent earlier, and moves here from earlier days' idle, or else from before the period.
    fn cover_use(&mut self) {
        let mut owed = BTreeMap::<_, u64>::new();
        for (PoolDay { pool, tier, .. }, bill) in self.pool_days.iter_mut().rev() {
            let owed = owed.entry((pool, tier)).or_default();
            let covered = bill.billed.0.saturating_sub(*owed).max(bill.used.0);
            *owed = *owed + covered - bill.billed.0;
            bill.billed.0 = covered;
        }
        self.carried_in = NanoUsd(owed.into_values().sum());
    }

    fn allocate(&mut self, bill: Bill, cells: &[&Cell]) {
        let mut by_model = BTreeMap::<_, Measures>::new();
        for cell in cells.iter() {
            *by_model.entry(&cell.labels.model).or_default() += cell.measures;
        }
        let mut used_so_far = 0;
        for cell in cells {
            let before = bill.billed.share(used_so_far, bill.used.0);
            used_so_far += cell.measures.used_nano_usd;
            let model = by_model[&cell.labels.model];
            let mut measures = cell.measures;
            // An upstream's price list decides what its cache saves, and its rows record that. They are never cache hits.
            let prefix_saving = match cell.labels.tier == PER_TOKEN {
                true => NanoUsd(std::mem::take(&mut measures.saved_nano_usd)),
                false => NanoUsd(model.input_nano_usd).share(measures.prefix_tokens, model.computed_input_tokens),
            };
            *self.rows.entry(cell.keys(&self.by)).or_default() += Figures {
                measures,
                allocated: NanoUsd(bill.billed.share(used_so_far, bill.used.0).0 - before.0),
                prefix_saving,
            };
        }
    }

    /// Days in order, and otherwise the dearest first.
    pub fn ranked_rows(&self) -> Vec<(&[Option<String>], &Figures)> {
        let day = self.by.iter().position(|dimension| *dimension == Dimension::Day);
        let mut rows: Vec<_> = self.rows.iter().map(|(keys, figures)| (&keys[..], figures)).collect();
        rows.sort_by_key(|&(keys, figures)| (day.map(|day| &keys[day]), std::cmp::Reverse(figures.allocated)));
        rows
    }

    pub fn all_requests(&self) -> Figures {
        sum(self.rows.values())
    }

    pub fn all_machines(&self) -> Bill {
        sum(self.pool_days.values())
    }

    /// By pool and tier.
    pub fn pools(&self) -> BTreeMap<(&str, &str), Bill> {
        let mut pools = BTreeMap::<_, Bill>::new();
        for (key, bill) in &self.pool_days {
            *pools.entry((&*key.pool, &*key.tier)).or_default() += *bill;
        }
        pools
    }
}

fn sum<'a, T: Default + AddAssign + Copy + 'a>(items: impl Iterator<Item = &'a T>) -> T {
    items.fold(T::default(), |mut sum, item| {
        sum += *item;
        sum
    })
}

impl PoolDay {
    fn new(pool: &str, tier: &str, day: i64) -> Self {
        Self { pool: pool.to_owned(), tier: tier.to_owned(), day: timestamp(day * MICROS_PER_DAY) }
    }
}

impl Cell {
    fn keys(&self, by: &[Dimension]) -> Vec<Option<String>> {
        let tags = Tags::decode(&self.tags);
        let key = |dimension: &Dimension| match dimension {
            Dimension::Workload => self.labels.workload.clone(),
            Dimension::Owner => self.labels.owner.clone(),
            Dimension::Model => self.labels.model.clone(),
            Dimension::Pool => self.labels.pool.clone(),
            Dimension::Tier => self.labels.tier.clone(),
            Dimension::Day => timestamp(self.day * MICROS_PER_DAY).strftime("%F").to_string(),
            Dimension::Tags => tags
                .iter()
                .map(|(key, value)| format!("{}={}", quoted(key), quoted(value)))
                .collect::<Vec<_>>()
                .join(","),
            Dimension::Tag(key) => tags.get(key).unwrap_or_default().to_owned(),
        };
        by.iter().map(|dimension| Some(key(dimension)).filter(|key| !key.is_empty())).collect()
    }
}

/// Keeps one tag that spells out two from being taken for them.
fn quoted(text: &str) -> String {
    if text.contains([',', '=', '"']) { format!("{text:?}") } else { text.to_owned() }
}
