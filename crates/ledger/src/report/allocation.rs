//! Works out each pool's bill for each day, and spreads it over that day's requests.

use std::collections::BTreeMap;
use std::time::Duration;

use aloft_types::NanoUsd;
use jiff::Timestamp;

use super::cells::Cell;
use super::figures::{Bill, Figures};
use super::machines::Slice;
use super::query::Dimension;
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
    /// `None` for a dimension that only requests have.
    pub fn key(&self, dimension: &Dimension) -> Option<String> {
        match dimension {
            Dimension::Pool => Some(self.pool.clone()),
            Dimension::Tier => Some(self.tier.clone()),
            Dimension::Day => Some(self.day.strftime("%F").to_string()),
            Dimension::Month => Some(self.day.strftime("%Y-%m").to_string()),
            _ => None,
        }
    }

    fn new(pool: &str, tier: &str, day: i64) -> Self {
        Self { pool: pool.to_owned(), tier: tier.to_owned(), day: timestamp(day * MICROS_PER_DAY) }
    }
}

#[derive(Default)]
pub struct Allocation {
    pool_days: BTreeMap<PoolDay, Bill>,
    usage: BTreeMap<PoolDay, Usage>,
    chosen: BTreeMap<PoolDay, Bill>,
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
    pub fn new(slices: &[Slice], cells: &[Cell]) -> Self {
        let mut allocation = Self::default();
        for Slice { start, pool, tier, time, cost } in slices {
            let bill =
                allocation.pool_days.entry(PoolDay::new(pool, tier, start.div_euclid(MICROS_PER_DAY))).or_default();
            bill.machine_time += *time;
            bill.billed.0 += cost.0;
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

    /// Notes that a cell has passed a report's filters, with the `figures` that are its share.
    pub fn choose(&mut self, Cell { day, labels, measures, .. }: &Cell, figures: &Figures) {
        let chosen = self.chosen.entry(PoolDay::new(&labels.pool, &labels.tier, *day)).or_default();
        chosen.billed.0 += figures.allocated.0;
        chosen.used.0 += measures.used_nano_usd;
        chosen.useful_tokens += measures.useful_tokens;
        chosen.used_time += Duration::from_nanos(if labels.tier == PER_TOKEN { 0 } else { measures.used_ns });
    }

    /// The part of each bill that the chosen cells carry.
    pub fn into_chosen_bills(mut self) -> BTreeMap<PoolDay, Bill> {
        self.chosen.retain(|pool_day, _| !pool_day.pool.is_empty());
        for (pool_day, chosen) in &mut self.chosen {
            let whole = self.pool_days.get(pool_day).copied().unwrap_or_default();
            let share = chosen.used_time.div_duration_f64(whole.used_time);
            chosen.machine_time = whole.machine_time.mul_f64(if share.is_finite() { share } else { 0.0 });
        }
        self.chosen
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
