//! Works out each pool's bill for each day, and spreads it over that day's requests.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use aloft_types::NanoUsd;
use jiff::Timestamp;

use super::cells::Cell;
use super::figures::{Bill, Figures};
use super::lifetimes::Lifetime;
use crate::time::{MICROS_PER_DAY, timestamp};
use crate::{Measures, PER_TOKEN};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolDay {
    pub pool: String,
    pub tier: String,
    /// Its midnight, in UTC.
    pub day: Timestamp,
}

impl PoolDay {
    fn new(pool: &str, tier: &str, day: i64) -> Self {
        Self { pool: pool.to_owned(), tier: tier.to_owned(), day: timestamp(day * MICROS_PER_DAY) }
    }
}

#[derive(Default)]
pub struct Allocation {
    pool_days: BTreeMap<PoolDay, Bill>,
    usage: BTreeMap<PoolDay, Usage>,
    pub carried_in: NanoUsd,
}

#[derive(Default)]
struct Usage {
    by_model: BTreeMap<String, Measures>,
    /// The used cost of the cells that have had their share.
    used_so_far: u64,
}

impl Allocation {
    /// `cells` are all of the period's requests, in any grouping.
    pub fn new(period: &Range<i64>, lifetimes: &[Lifetime], cells: &[Cell]) -> Self {
        let mut allocation = Self::default();
        for lifetime in lifetimes {
            allocation.bill(lifetime, period);
        }
        for Cell { day, labels, measures, .. } in cells {
            let pool_day = PoolDay::new(&labels.pool, &labels.tier, *day);
            let bill = allocation.pool_days.entry(pool_day.clone()).or_default();
            bill.used.0 += measures.used_nano_usd;
            bill.useful_tokens += measures.useful_tokens;
            if labels.tier == PER_TOKEN {
                bill.billed = bill.used;
            } else {
                bill.used_time += Duration::from_nanos(measures.used_ns);
            }
            let usage = allocation.usage.entry(pool_day).or_default();
            *usage.by_model.entry(labels.model.clone()).or_default() += *measures;
        }
        allocation.carried_in = allocation.cover_use();
        allocation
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
    fn cover_use(&mut self) -> NanoUsd {
        let mut owed = BTreeMap::<_, u64>::new();
        for (PoolDay { pool, tier, .. }, bill) in self.pool_days.iter_mut().rev() {
            let owed = owed.entry((pool, tier)).or_default();
            let covered = bill.billed.0.saturating_sub(*owed).max(bill.used.0);
            *owed = *owed + covered - bill.billed.0;
            bill.billed.0 = covered;
        }
        NanoUsd(owed.into_values().sum())
    }

    /// The shares are differences of a running total, so those of all the period's requests add up to the bill.
    pub fn share(&mut self, Cell { day, labels, measures, .. }: &Cell) -> Figures {
        let pool_day = PoolDay::new(&labels.pool, &labels.tier, *day);
        let bill = self.pool_days.get(&pool_day).copied().unwrap_or_default();
        let usage = self.usage.entry(pool_day).or_default();
        let before = bill.billed.share(usage.used_so_far, bill.used.0);
        usage.used_so_far += measures.used_nano_usd;
        let allocated = NanoUsd(bill.billed.share(usage.used_so_far, bill.used.0).0 - before.0);

        let model = usage.by_model.get(&labels.model).copied().unwrap_or_default();
        let mut measures = *measures;
        // An upstream's price list decides what its cache saves, and its rows record that. They are never cache hits.
        let prefix_saving = match labels.tier == PER_TOKEN {
            true => NanoUsd(std::mem::take(&mut measures.saved_nano_usd)),
            false => NanoUsd(model.input_nano_usd).share(measures.prefix_tokens, model.computed_input_tokens),
        };
        Figures { measures, allocated, prefix_saving }
    }

    pub fn into_bills(mut self) -> BTreeMap<PoolDay, Bill> {
        // Cache hits, and requests that were refused before they reached a pool.
        self.pool_days.retain(|pool_day, _| !pool_day.pool.is_empty());
        for bill in self.pool_days.values_mut().filter(|bill| bill.used.0 == 0) {
            bill.unallocated = bill.billed;
        }
        self.pool_days
    }
}
