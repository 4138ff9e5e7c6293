//! One request, as the ledger has it.

use std::time::Duration;

use aloft_types::NanoUsd;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::machines;
use super::repricing::Repricing;
use crate::row::{COUNTS, Labels, Measures, RequestRow};
use crate::sql::{Row, Session, sql};
use crate::time::{MICROS_PER_DAY, MICROS_PER_HOUR};
use crate::{Error, Ledger};

/// A request is compared with at most this many of its model's, from the hour before it.
const MAX_COMPARED: usize = 5_000;
/// A client's own id is sought among this many of the latest rows, since it has no index.
const MAX_SEARCHED: usize = 1_000_000;

pub struct Explanation {
    /// The first is the one that counts the request. Their costs are corrected.
    rows: Vec<RequestRow>,
    /// Before any correction.
    original_cost: NanoUsd,
    /// The medians of its model's answers in the hour before it, if there were any.
    usual: Option<Usual>,
    /// The other requests on its first machine when it arrived, of those that ended within ten minutes of it.
    neighbours: u64,
}

struct Usual {
    requests: usize,
    first_token: Duration,
    total: Duration,
    input_tokens: u64,
    output_tokens: u64,
    cost: NanoUsd,
}

impl Ledger {
    /// Takes the gateway's id for it, or its client's own. With a `workload`, only that one's requests are found.
    pub async fn explain(&self, id: &str, workload: Option<&str>) -> Result<Option<Explanation>, Error> {
        self.catch_up().await?;
        let mut db = self.store.reader().await?.snapshot().await?;
        // A reply's id is the request's, after a prefix such as `chatcmpl-`.
        let mut rows = rows_of(&mut db, id.rsplit(['-', '_']).next().unwrap_or(id)).await?;
        if rows.is_empty() {
            let by_client = "SELECT id FROM (SELECT id, client_request_id, workload, ended_at FROM requests ORDER BY ended_at DESC LIMIT ?) AS latest
                WHERE client_request_id = ? AND workload = COALESCE(?, workload) ORDER BY ended_at DESC LIMIT 1";
            if let Some(id) = db.read(sql!(by_client, MAX_SEARCHED, id, workload), Row::take::<String>).await?.pop() {
                rows = rows_of(&mut db, &id).await?;
            }
        }
        let Some(first) = rows.first().filter(|row| workload.is_none_or(|own| own == row.labels.workload)).cloned()
        else {
            return db.commit().await.map(|()| None);
        };

        let original_cost = NanoUsd(rows.iter().map(|row| row.measures.used_nano_usd).sum());
        let times = || rows.iter().map(|row| row.ended_at.as_microsecond());
        let period = times().min().unwrap_or(0) - MICROS_PER_HOUR..times().max().unwrap_or(0) + 1;
        let mut repricing = Repricing::read(&mut db, &period).await?;
        machines::slices(&mut db, &period, MICROS_PER_DAY, &mut repricing).await?;
        let mut pass = repricing.pass();
        for RequestRow { labels, measures, ended_at, .. } in &mut rows {
            pass.apply([&labels.pool, &labels.tier], 0, repricing.segment_at(ended_at.as_microsecond()), measures);
        }

        let arrived_at = first.ended_at - first.total;
        let beside =
            "SELECT COUNT(*) FROM requests WHERE ended_at > ? AND ended_at < ? AND machine = ? AND machine <> ''
            AND ended_at - total_us < ? AND id <> ?";
        let later = first.ended_at + Duration::from_secs(600);
        let neighbours = db.value(sql!(beside, arrived_at, later, &first.machine, arrived_at, &first.id)).await?;
        let usual = usual(&mut db, &first, workload, &repricing).await?;
        db.commit().await?;
        Ok(Some(Explanation { rows, original_cost, usual, neighbours }))
    }
}

impl Explanation {
    /// These names are interface.
    pub fn to_json(&self) -> Value {
        let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
        let (first, mut all) = (&self.rows[0], Measures::default());
        self.rows.iter().for_each(|row| all += row.measures);
        let worker = |RequestRow { machine, labels, measures, outcome, .. }: &RequestRow| {
            json!({
                "worker": machine,
                "model": labels.model,
                "pool": labels.pool,
                "tier": labels.tier,
                "outcome": outcome,
                "prefill_tokens": measures.computed_input_tokens,
                "output_tokens": measures.output_tokens,
                "used_ms": measures.used_ns as f64 / 1e6,
                "used_usd": NanoUsd(measures.used_nano_usd).usd(),
            })
        };
        let usual = self.usual.as_ref().map(|usual| {
            json!({
                "requests": usual.requests,
                "first_token_ms": milliseconds(usual.first_token),
                "total_ms": milliseconds(usual.total),
                "input_tokens": usual.input_tokens,
                "output_tokens": usual.output_tokens,
                "used_usd": usual.cost.usd(),
            })
        });
        json!({
            "id": first.id,
            "client_request_id": first.client_request_id,
            "custom_id": first.custom_id,
            "arrived_at": format!("{:.3}", first.ended_at - first.total),
            "workload": first.labels.workload,
            "key": first.key_id,
            "user": first.user,
            "tags": first.tags,
            "model": first.labels.model,
            "split": first.split,
            "passed_over": first.passed_over.as_ref().map(|(model, error)| json!({ "model": model, "error": error })),
            "outcome": first.outcome,
            "cache": first.cache,
            "attempts": first.attempts,
            "queue_ms": first.queued.map(milliseconds),
            "first_token_ms": first.first_token.map(milliseconds),
            "total_ms": milliseconds(first.total),
            "input_tokens": first.measures.input_tokens,
            "prefix_cached_tokens": first.measures.prefix_tokens,
            "output_tokens": all.output_tokens,
            "used_usd": NanoUsd(all.used_nano_usd).usd(),
            "prefill_usd": NanoUsd(all.input_nano_usd).usd(),
            "original_used_usd": self.original_cost.usd(),
            "workers": self.rows.iter().filter(|row| !row.machine.is_empty()).map(worker).collect::<Value>(),
            "concurrent_requests": self.neighbours,
            "usual": usual,
        })
    }
}

async fn rows_of(db: &mut Session, id: &str) -> Result<Vec<RequestRow>, Error> {
    let select = format!(
        "SELECT id, leg, machine, ended_at, key_id, end_user, client_request_id, custom_id, outcome, cache, queue_us,
            first_token_us, total_us, tags, split, passed_over, passed_over_for, attempts, {} FROM requests WHERE id = ? ORDER BY leg",
        *COUNTS
    );
    let read = |row: &mut Row| {
        Ok(RequestRow {
            id: row.take()?,
            leg: row.take::<u64>()? as u32,
            machine: row.take()?,
            ended_at: row.take()?,
            key_id: row.take()?,
            user: row.take()?,
            client_request_id: row.take()?,
            custom_id: row.take()?,
            outcome: row.take::<String>()?.into(),
            cache: row.take::<Option<String>>()?.map(Into::into),
            queued: row.take()?,
            first_token: row.take()?,
            total: row.take()?,
            tags: row.take()?,
            split: row.take()?,
            passed_over: row.take::<Option<String>>()?.zip(row.take::<Option<String>>()?),
            attempts: row.take()?,
            labels: Labels::read(row)?,
            measures: Measures::read(row)?,
        })
    };
    db.read(sql!(select, id), read).await
}

async fn usual(
    db: &mut Session,
    own: &RequestRow,
    workload: Option<&str>,
    repricing: &Repricing,
) -> Result<Option<Usual>, Error> {
    let select = format!(
        "SELECT ended_at, COALESCE(first_token_us, total_us), total_us, {} FROM requests
        WHERE ended_at >= ? AND ended_at < ? AND model = ? AND workload = COALESCE(?, workload) AND leg = 0 AND outcome = 'ok'
            AND cache_hits = 0 ORDER BY ended_at DESC LIMIT ?",
        *COUNTS
    );
    let (since, mut pass): (Timestamp, _) = (own.ended_at - Duration::from_secs(3600), repricing.pass());
    let figures = |row: &mut Row| {
        let (ended_at, first_token, total) = (row.take()?, row.take()?, row.take()?);
        let (labels, mut measures) = (Labels::read(row)?, Measures::read(row)?);
        pass.apply([&labels.pool, &labels.tier], 0, repricing.segment_at(ended_at), &mut measures);
        Ok([first_token, total, measures.input_tokens, measures.output_tokens, measures.used_nano_usd])
    };
    let mut others =
        db.read(sql!(select, since, own.ended_at, &own.labels.model, workload, MAX_COMPARED), figures).await?;
    let requests = others.len();
    let mut median =
        |column: usize| others.select_nth_unstable_by_key(requests / 2, |figures| figures[column]).1[column];
    Ok((requests > 0).then(|| Usual {
        requests,
        first_token: Duration::from_micros(median(0)),
        total: Duration::from_micros(median(1)),
        input_tokens: median(2),
        output_tokens: median(3),
        cost: NanoUsd(median(4)),
    }))
}
