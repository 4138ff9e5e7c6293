//! The arms of a split, side by side.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use aloft_types::NanoUsd;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::repricing::Repricing;
use super::{machines, turn};
use crate::row::{COUNTS, Labels, Measures};
use crate::sql::{Row, sql};
use crate::time::MICROS_PER_DAY;
use crate::{Error, Ledger};

/// The latest so many are read.
const MAX_ARM_ROWS: usize = 500_000;

/// By model.
pub struct Arms {
    by_model: BTreeMap<String, Arm>,
    is_cut_short: bool,
}

/// The requests that a split dealt to one model.
#[derive(Default)]
struct Arm {
    requests: u64,
    /// By code. It counts those that another model then answered, and not those that their clients gave up.
    errors: BTreeMap<String, u64>,
    /// These are of the answers that it generated itself. The times are in order.
    first_tokens: Vec<Duration>,
    totals: Vec<Duration>,
    tokens: u64,
    used: NanoUsd,
}

impl Ledger {
    /// From the requests' own rows.
    pub async fn arms(&self, split: &str, period: &Range<Timestamp>) -> Result<Arms, Error> {
        turn::take(self, self.read_arms(split, period.start.as_microsecond()..period.end.as_microsecond())).await
    }

    async fn read_arms(&self, split: &str, period: Range<i64>) -> Result<Arms, Error> {
        self.catch_up().await?;
        let mut db = self.store.reader().await?.snapshot().await?;
        let mut repricing = Repricing::read(&mut db, &period).await?;
        machines::slices(&mut db, &period, MICROS_PER_DAY, &mut repricing).await?;
        let select = format!(
            "SELECT ended_at, outcome, passed_over, passed_over_for, first_token_us, total_us, {} FROM requests
            WHERE ended_at >= ? AND ended_at < ? AND split = ? ORDER BY ended_at DESC LIMIT ?",
            *COUNTS
        );
        let (mut arms, mut pass) = (BTreeMap::<String, Arm>::new(), repricing.pass());
        let mut rows = 0;
        let add = |row: &mut Row| {
            rows += 1;
            let (ended_at, outcome): (i64, String) = (row.take()?, row.take()?);
            let passed_over = row.take::<Option<String>>()?.zip(row.take::<Option<String>>()?);
            let (first_token, total): (Option<Duration>, Duration) = (row.take()?, row.take()?);
            let (labels, mut measures) = (Labels::read(row)?, Measures::read(row)?);
            pass.apply([&labels.pool, &labels.tier], 0, repricing.segment_at(ended_at), &mut measures);
            if let Some((model, code)) = passed_over.filter(|_| measures.requests > 0) {
                let arm = arms.entry(model).or_default();
                arm.requests += 1;
                *arm.errors.entry(code).or_default() += 1;
            }
            let arm = arms.entry(labels.model).or_default();
            arm.requests += measures.requests;
            arm.used.0 += measures.used_nano_usd;
            match &*outcome {
                "ok" if measures.cache_hits == 0 => {
                    arm.tokens += measures.input_tokens + measures.output_tokens;
                    arm.first_tokens.extend(first_token.filter(|_| measures.requests > 0));
                    arm.totals.extend((measures.requests > 0).then_some(total));
                }
                "ok" | "cancelled" => {}
                _ if measures.requests > 0 => *arm.errors.entry(outcome).or_default() += 1,
                _ => {}
            }
            Ok(())
        };
        db.for_each(sql!(select, period.start, period.end, split, MAX_ARM_ROWS), add).await?;
        db.commit().await?;
        for arm in arms.values_mut() {
            arm.first_tokens.sort_unstable();
            arm.totals.sort_unstable();
        }
        Ok(Arms { by_model: arms, is_cut_short: rows == MAX_ARM_ROWS })
    }
}

impl Arms {
    /// These names are interface.
    pub fn to_json(&self) -> Value {
        let spread = |times: &[Duration]| {
            let at = |percent: usize| times.get(times.len() * percent / 100).map(|time| time.as_micros() as f64 / 1e3);
            json!({ "p50": at(50), "p95": at(95) })
        };
        let arm = |(model, arm): (&String, &Arm)| {
            let (failed, answers) = (arm.errors.values().sum::<u64>(), arm.totals.len());
            json!({
                "model": model,
                "requests": arm.requests,
                "failed_requests": failed,
                "errors": arm.errors,
                "first_token_ms": spread(&arm.first_tokens),
                "total_ms": spread(&arm.totals),
                "used_usd": arm.used.usd(),
                "used_usd_per_request": (answers > 0).then(|| arm.used.usd() / answers as f64),
                "used_usd_per_million_tokens": arm.used.usd_per_million(arm.tokens as usize),
            })
        };
        json!({ "arms": self.by_model.iter().map(arm).collect::<Value>(), "only_latest_rows": self.is_cut_short.then_some(MAX_ARM_ROWS) })
    }
}
