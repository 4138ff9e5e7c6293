//! Applying corrections to what a report reads.
//!
//! The corrections' bounds cut time into segments, and within a segment each pool's requests are repriced in one way.
//! Every corrected amount is a difference of a running total, so any grouping adds up to the same nano-dollar.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use aloft_types::{HourlyRate, NanoUsd};

use crate::corrections::{self, Correction};
use crate::sql::Session;
use crate::{Error, Measures};

#[derive(Default)]
pub struct Repricing {
    /// Those in force that bear on the period, oldest first.
    pub(super) corrections: Vec<Correction>,
    /// Where any of them begins or ends, in order.
    bounds: Vec<i64>,
    /// By pool and segment.
    pub(super) changes: HashMap<(String, usize), Change>,
}

/// What becomes of the used cost of some requests.
#[derive(Clone, Copy)]
pub(super) struct Change {
    /// Their time is priced at this, in place of what they were billed.
    pub(super) rate: Option<HourlyRate>,
    pub(super) factor: f64,
}

/// One pass over a report's sums.
pub struct Pass<'a> {
    repricing: &'a Repricing,
    /// The time and the original cost so far, by pool, tier, step and segment.
    totals: HashMap<(String, String, i64, usize), (u64, u64)>,
}

impl Repricing {
    pub async fn read(db: &mut Session, period: &Range<i64>) -> Result<Self, Error> {
        let mut repricing = Self::default();
        // What an invoice changes depends on the earlier corrections that it overlaps.
        for correction in corrections::read(db).await?.into_iter().rev().filter(|own| own.undone_at.is_none()) {
            let (own, whole) = (span_of(&correction), repricing.widened(period));
            if own.start < whole.end && whole.start < own.end {
                repricing.bounds.extend([own.start, own.end]);
                repricing.bounds.sort_unstable();
                repricing.corrections.insert(0, correction);
            }
        }
        repricing.bounds.dedup();
        Ok(repricing)
    }

    pub fn bounds(&self) -> &[i64] {
        &self.bounds
    }

    /// The numbers of those that change something in `period`.
    pub fn numbers_in(&self, period: &Range<i64>) -> Vec<u64> {
        let overlaps = |own: &&Correction| span_of(own).start < period.end && period.start < span_of(own).end;
        self.corrections.iter().filter(overlaps).map(|correction| correction.number).collect()
    }

    pub fn widened(&self, period: &Range<i64>) -> Range<i64> {
        let [first, last] = [self.bounds.first(), self.bounds.last()];
        first.map_or(period.start, |&first| first.min(period.start))
            ..last.map_or(period.end, |&last| last.max(period.end))
    }

    pub fn segment_at(&self, time: i64) -> usize {
        self.bounds.partition_point(|&bound| bound <= time)
    }

    /// An expression for the segment of a column of times.
    pub fn segment_of(&self, column: &str) -> String {
        let cases: String = self
            .bounds
            .iter()
            .enumerate()
            .map(|(segment, bound)| format!(" WHEN {column} < {bound} THEN {segment}"))
            .collect();
        if cases.is_empty() {
            "CAST(0 AS BIGINT)".into()
        } else {
            format!("CAST(CASE{cases} ELSE {} END AS BIGINT)", self.bounds.len())
        }
    }

    pub fn pass(&self) -> Pass<'_> {
        Pass { repricing: self, totals: HashMap::new() }
    }
}

impl Pass<'_> {
    /// `step` is the day, or whatever else the sums are added up by.
    pub fn apply(&mut self, [pool, tier]: [&str; 2], step: i64, segment: usize, measures: &mut Measures) {
        if self.repricing.changes.is_empty() {
            return;
        }
        let Some(&Change { rate, factor }) = self.repricing.changes.get(&(pool.to_owned(), segment)) else { return };
        let priced = |(nanoseconds, cost): (u64, u64)| {
            let cost = rate.map_or(cost, |rate| rate.cost(Duration::from_nanos(nanoseconds)).0);
            (cost as f64 * factor).round() as u64
        };
        let total = self.totals.entry((pool.into(), tier.into(), step, segment)).or_default();
        let before = priced(*total);
        *total = (total.0 + measures.used_ns, total.1 + measures.used_nano_usd);
        let used = NanoUsd(priced(*total) - before);
        // With no price before, only the tokens say how the cost divides.
        let (input, all) = match measures.used_nano_usd {
            0 => (measures.computed_input_tokens, measures.computed_input_tokens + measures.output_tokens),
            cost => (measures.input_nano_usd, cost),
        };
        (measures.used_nano_usd, measures.input_nano_usd) = (used.0, used.share(input, all).0);
    }
}

pub(super) fn span_of(correction: &Correction) -> Range<i64> {
    correction.period.start.as_microsecond()..correction.period.end.as_microsecond()
}
