//! The bill for a period. All of its arithmetic is in whole nano-dollars, and two sums always hold:
//! used + idle = billed, and allocated + unallocated = billed.

mod allocation;
mod cells;
mod figures;
mod history;
mod json;
mod lifetimes;
mod period;
mod query;
mod rows;
mod turn;

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};

use aloft_types::NanoUsd;
use jiff::Timestamp;
use serde_json::value::{RawValue, to_raw_value};

pub use allocation::PoolDay;
pub use figures::{Bill, Figures};
pub use history::History;
pub use query::{Dimension, Query};
pub use rows::FOLDED;

use crate::time::timestamp;
use crate::{Error, Ledger};
use allocation::Allocation;
use cells::TaggedCells;
use rows::Rows;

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
        let lifetimes = lifetimes::read(&mut db, &period).await?;
        let by_tag = query.by.iter().any(Dimension::is_tag);
        let cells = cells::by_labels(&mut db, if by_tag { &[] } else { &query.by }, &parts).await?;
        let mut allocation = Allocation::new(&period, &lifetimes, &cells);

        let mut rows = Rows::new(query);
        if by_tag {
            let tagged = TaggedCells::plan(&mut db, &query.by, &parts).await?;
            rows.come_in_order = tagged.come_in_order;
            tagged.for_each(&mut db, |cell| rows.add(&cell, allocation.share(&cell))).await?;
        } else {
            for cell in cells {
                rows.add(&cell, allocation.share(&cell));
                tokio::task::coop::consume_budget().await;
            }
        }
        db.commit().await?;
        Ok(Report {
            period: timestamp(period.start)..timestamp(period.end),
            by: query.by.clone(),
            rows: rows.finish(),
            carried_in: allocation.carried_in,
            pool_days: allocation.into_bills(),
        })
    }
}

impl Report {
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

    /// The requests in rows that have [`FOLDED`] in place of some tag.
    pub fn folded(&self) -> Figures {
        let is_folded = |(by, key): (&Dimension, &Option<String>)| match (by, key) {
            (Dimension::Tag(_), Some(key)) => key == FOLDED,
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
