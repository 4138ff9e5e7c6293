//! The bill for a period. All of its arithmetic is in whole nano-dollars, and two sums always hold:
//! used + idle = billed, and allocated + unallocated = billed.

mod allocation;
mod arms;
mod cells;
mod correcting;
mod figures;
mod forecast;
mod history;
mod json;
mod machines;
mod period;
mod query;
mod repricing;
mod request;
mod rows;
mod turn;

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};

use aloft_types::NanoUsd;
use jiff::Timestamp;
use serde_json::value::{RawValue, to_raw_value};

pub use allocation::PoolDay;
pub use arms::Arms;
pub use figures::{Bill, Figures};
pub use forecast::{Forecast, Projection, WorkloadForecast};
pub use history::History;
pub use query::{Dimension, Query};
pub use request::Explanation;
pub use rows::FOLDED;

use crate::time::{MICROS_PER_DAY, timestamp};
use crate::{Error, Ledger};
use allocation::Allocation;
use cells::{Cell, TaggedCells};
use repricing::Repricing;
use rows::Rows;

const UNALLOCATED: &str = "(unallocated)";

#[derive(Debug, Clone, PartialEq)]
pub struct Report {
    pub period: Range<Timestamp>,
    pub by: Vec<Dimension>,
    /// By their keys, one for each of `by`. A key is `None` for requests that lack it.
    pub rows: BTreeMap<Vec<Option<String>>, Figures>,
    /// Idle time is allocated within each of these.
    pub pool_days: BTreeMap<PoolDay, Bill>,
    /// Machine time from before the period that is billed in it, since requests that ended in it used that time.
    pub carried_in: NanoUsd,
    /// The numbers of the corrections that it has applied.
    pub corrections: Vec<u64>,
}

impl Ledger {
    pub async fn report(&self, query: &Query) -> Result<Report, Error> {
        turn::take(self, self.read_report(query)).await
    }

    /// For a server, whose runtime should not spend the time that a long report takes to write out.
    pub async fn report_as_json(&self, query: &Query) -> Result<Box<RawValue>, Error> {
        let work = async {
            let report = self.read_report(query).await?;
            let write = move || to_raw_value(&report.to_json()).expect("a JSON value can be written");
            Ok(tokio::task::spawn_blocking(write).await.expect("writing JSON does not panic"))
        };
        turn::take(self, work).await
    }

    async fn read_report(&self, query: &Query) -> Result<Report, Error> {
        self.catch_up().await?;
        // One transaction is one moment, whatever a running gateway writes meanwhile.
        let mut db = self.store.reader().await?.snapshot().await?;
        let (period, parts) = period::divide(&mut db, query).await?;
        let mut repricing =
            if query.is_original { Repricing::default() } else { Repricing::read(&mut db, &period).await? };
        let parts = period::cut(&mut db, parts, repricing.bounds()).await?;
        let slices = machines::slices(&mut db, &period, MICROS_PER_DAY, &mut repricing).await?;
        let by = query.dimensions();
        let is_split = by.iter().any(|dimension| dimension.may_fold() || *dimension == Dimension::Key);
        let mut cells = cells::by_labels(&mut db, if is_split { &[] } else { &by }, &parts, &repricing).await?;
        let mut pass = repricing.pass();
        cells.iter_mut().for_each(|cell| cell.reprice(&mut pass));
        let mut allocation = Allocation::new(&slices, &cells);

        let mut rows = Rows::new(query);
        let is_of_some_requests = query.filters.iter().any(|(dimension, _)| !dimension.is_of_machines());
        let tagged = if is_split { Some(TaggedCells::plan(&mut db, &by, &parts, &repricing).await?) } else { None };
        rows.come_in_order = tagged.as_ref().is_some_and(|tagged| tagged.come_in_order);
        let mut add = |cell: &Cell| {
            let figures = allocation.share(cell);
            if rows.add(cell, figures) && is_of_some_requests {
                allocation.choose(cell, &figures);
            }
        };
        if let Some(tagged) = tagged {
            let mut pass = repricing.pass();
            let add_corrected = |mut cell: Cell| {
                cell.reprice(&mut pass);
                add(&cell);
            };
            tagged.for_each(&mut db, add_corrected).await?;
        } else {
            for cell in &cells {
                add(cell);
                tokio::task::coop::consume_budget().await;
            }
        }
        db.commit().await?;

        let carried_in = if query.filters.is_empty() { allocation.carried_in } else { NanoUsd(0) };
        let mut pool_days = if is_of_some_requests { allocation.into_chosen_bills() } else { allocation.into_bills() };
        let of_machines: Vec<Dimension> = by.into_iter().filter(Dimension::is_of_machines).collect();
        pool_days.retain(|pool_day, _| {
            query.admits(&of_machines, &Vec::from_iter(of_machines.iter().map(|by| pool_day.key(by))))
        });
        Ok(Report {
            period: timestamp(period.start)..timestamp(period.end),
            by: query.by.clone(),
            rows: rows.finish(),
            carried_in,
            pool_days,
            corrections: repricing.numbers_in(&period),
        })
    }
}

impl Report {
    /// Days or months in order, and otherwise the dearest first.
    pub fn ranked_rows(&self) -> Vec<(&[Option<String>], &Figures)> {
        let day = self.by.iter().position(|dimension| matches!(dimension, Dimension::Day | Dimension::Month));
        let mut rows: Vec<_> = self.rows.iter().map(|(keys, figures)| (&keys[..], figures)).collect();
        rows.sort_by_key(|&(keys, figures)| (day.map(|day| &keys[day]), std::cmp::Reverse(figures.allocated)));
        rows
    }

    /// The idle cost that no request carries, with the keys that it has. With these, the rows add up to the bill.
    pub fn unallocated_rows(&self) -> BTreeMap<Vec<Option<String>>, Figures> {
        let mut rows = BTreeMap::<_, Figures>::new();
        for (pool_day, bill) in self.pool_days.iter().filter(|(_, bill)| bill.unallocated.0 > 0) {
            let keys = self.by.iter().map(|by| Some(pool_day.key(by).unwrap_or(UNALLOCATED.into()))).collect();
            rows.entry(keys).or_default().allocated.0 += bill.unallocated.0;
        }
        rows
    }

    pub fn all_requests(&self) -> Figures {
        sum(self.rows.values())
    }

    /// The requests in rows that have [`FOLDED`] in place of some tag.
    pub fn folded(&self) -> Figures {
        let is_folded = |(by, key): (&Dimension, &Option<String>)| match (by, key) {
            (Dimension::Tag(_) | Dimension::User, Some(key)) => key == FOLDED,
            (Dimension::Tags, Some(key)) => key.contains(FOLDED),
            _ => false,
        };
        sum(self.rows.iter().filter(|(keys, _)| self.by.iter().zip(*keys).any(is_folded)).map(|(_, figures)| figures))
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
