//! Correcting what machines cost, and working out from that how their requests' costs change.

use std::time::Duration;

use aloft_types::{HourlyRate, NanoUsd};

use super::machines::Slice;
use super::repricing::{Change, Repricing, span_of};
use super::{cells, period};
use crate::Error;
use crate::corrections::{CorrectedPrice, Correction};
use crate::sql::Session;

impl Repricing {
    pub(super) async fn correct(&mut self, db: &mut Session, slices: &mut [Slice]) -> Result<(), Error> {
        for correction in self.corrections.clone() {
            let span = span_of(&correction);
            let mut own: Vec<&mut Slice> = slices
                .iter_mut()
                .filter(|slice| slice.pool == correction.pool && span.contains(&slice.start))
                .collect();
            let (time, cost) =
                own.iter().fold((Duration::ZERO, 0), |sum, slice| (sum.0 + slice.time, sum.1 + slice.cost.0));
            let micros = |slice: &Slice| slice.time.as_micros() as u64;
            let change = match correction.price {
                CorrectedPrice::Hourly(rate) => {
                    spread(&mut own, micros, |micros| rate.cost(Duration::from_micros(micros)));
                    Change { rate: Some(rate), factor: 1.0 }
                }
                // An upstream that charges by the token has no machines, and is billed what its requests used.
                CorrectedPrice::Invoice(invoice) if time.is_zero() => {
                    let used = self.used_so_far(db, &correction).await?;
                    Change { rate: None, factor: if used == 0 { 1.0 } else { invoice.0 as f64 / used as f64 } }
                }
                CorrectedPrice::Invoice(invoice) if cost == 0 => {
                    spread(&mut own, micros, |micros| invoice.share(micros, time.as_micros() as u64));
                    let rate = invoice.share(Duration::from_secs(3600).as_micros() as u64, time.as_micros() as u64);
                    Change { rate: Some(HourlyRate(rate)), factor: 1.0 }
                }
                CorrectedPrice::Invoice(invoice) => {
                    spread(&mut own, |slice| slice.cost.0, |so_far| invoice.share(so_far, cost));
                    Change { rate: None, factor: invoice.0 as f64 / cost as f64 }
                }
            };
            for segment in self.segment_at(span.start)..self.segment_at(span.end) {
                let known = self
                    .changes
                    .entry((correction.pool.clone(), segment))
                    .or_insert(Change { rate: None, factor: 1.0 });
                *known = if change.rate.is_some() {
                    change
                } else {
                    Change { factor: known.factor * change.factor, ..*known }
                };
            }
        }
        Ok(())
    }

    /// The used cost of a correction's pool in its period, as the corrections before it leave that.
    async fn used_so_far(&self, db: &mut Session, correction: &Correction) -> Result<u64, Error> {
        let parts = period::cut(db, period::parts_of(&span_of(correction)), self.bounds()).await?;
        let mut pass = self.pass();
        let mut cells = cells::by_labels(db, &[], &parts, self).await?;
        cells.retain(|cell| {
            cell.labels.pool == correction.pool && span_of(correction).contains(&self.start_of(cell.segment))
        });
        cells.iter_mut().for_each(|cell| cell.reprice(&mut pass));
        Ok(cells.iter().map(|cell| cell.measures.used_nano_usd).sum())
    }

    fn start_of(&self, segment: usize) -> i64 {
        segment.checked_sub(1).map_or(i64::MIN, |before| self.bounds()[before])
    }
}

/// Gives each slice the rise in `cost_of` the running total of `amount`.
fn spread(slices: &mut [&mut Slice], amount: impl Fn(&Slice) -> u64, cost_of: impl Fn(u64) -> NanoUsd) {
    let mut so_far = 0;
    for slice in slices {
        let before = cost_of(so_far);
        so_far += amount(slice);
        slice.cost = NanoUsd(cost_of(so_far).0 - before.0);
    }
}
