//! Writing requests, their hourly sums and machines' lifetimes, all in one transaction.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::folding::Folding;
use crate::row::{COUNTS, Measures, RequestRow, push_counts};
use crate::sql::{Bind, Row, Session, Sql, sql, statement_rows};
use crate::sums::Sums;
use crate::{
    Decision, Error, Event, Ledger, LineOutcome, Machine, StoredResponse, batches, decisions, events, machines,
    responses,
};

/// All that one transaction writes. As JSON it is the journal's format, so a new field needs a default.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct WriteBatch {
    /// Machines, and when each was last known to be running.
    pub seen: Vec<(Machine, Timestamp)>,
    pub rows: Vec<RequestRow>,
    /// By their requests' ids.
    pub attachments: HashMap<String, Attachments>,
    pub decisions: Vec<Decision>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<Event>,
}

impl WriteBatch {
    pub fn absorb(&mut self, other: Self) {
        self.seen.extend(other.seen);
        self.rows.extend(other.rows);
        self.attachments.extend(other.attachments);
        self.decisions.extend(other.decisions);
        self.events.extend(other.events);
    }
}

/// What is committed with a request's rows, so that neither can exist without the other. It holds
/// clients' text, and so has no `Debug`.
#[derive(Default, Serialize, Deserialize)]
pub struct Attachments {
    pub response: Option<StoredResponse>,
    pub line: Option<LineOutcome>,
}

/// What a replay needs of a request.
pub struct PastRequest {
    pub arrived_at: Timestamp,
    pub model: Arc<str>,
    /// The model that it was first sent to, which may have fallen back.
    pub first_model: Arc<str>,
    pub workload: Arc<str>,
    pub pool: Arc<str>,
    /// From its first token to its last.
    pub decode_time: Option<Duration>,
    pub measures: Measures,
}

impl Ledger {
    /// Writing a row a second time changes nothing, so a commit of unknown fate can be repeated.
    pub async fn write(&self, seen: &[(Machine, Timestamp)], rows: &[RequestRow]) -> Result<(), Error> {
        self.write_batch(&WriteBatch { seen: seen.to_vec(), rows: rows.to_vec(), ..WriteBatch::default() }).await
    }

    pub(crate) async fn write_batch(&self, batch: &WriteBatch) -> Result<(), Error> {
        for expect_known in [false, true] {
            let mut db = self.store.writer().await?.begin().await?;
            machines::extend(&mut db, &batch.seen).await?;
            decisions::insert(&mut db, &batch.decisions).await?;
            for event in &batch.events {
                events::insert(&mut db, event).await?;
            }
            if let Some(new) = insert_new(&mut db, &batch.rows, &self.folding, expect_known).await? {
                let sums = Sums::of(&new, &mut self.folding.lock());
                sums.add(&mut db).await?;
                attach(&mut db, &new, &batch.attachments).await?;
                return db.commit().await;
            }
            db.roll_back().await?;
        }
        Ok(())
    }

    /// The latest `most` live requests that a model answered in full, in the order in which they arrived.
    pub async fn past_requests(
        &self,
        period: &Range<Timestamp>,
        model: Option<&str>,
        most: usize,
    ) -> Result<Vec<PastRequest>, Error> {
        self.catch_up().await?;
        let select = format!(
            "SELECT MIN(ended_at - total_us), MIN(model), MIN(COALESCE(passed_over, model)), MIN(workload), MIN(pool), MAX(total_us - first_token_us), {} FROM requests
            WHERE ended_at >= ? AND ended_at <= ? AND model = COALESCE(?, model) AND outcome = 'ok' AND cache <> 'hit' AND custom_id IS NULL
            GROUP BY id ORDER BY 1 DESC LIMIT ?",
            Measures::sums()
        );
        let (mut requests, mut names) = (Vec::new(), HashMap::<String, Arc<str>>::new());
        let keep = |row: &mut Row| {
            let arrived_at = row.take()?;
            let mut name =
                || row.take().map(|name| Arc::clone(names.entry(name).or_insert_with_key(|name| (**name).into())));
            let (model, first_model, workload, pool) = (name()?, name()?, name()?, name()?);
            requests.push(PastRequest {
                arrived_at,
                model,
                first_model,
                workload,
                pool,
                decode_time: row.take()?,
                measures: Measures::read(row)?,
            });
            Ok(())
        };
        self.store.reader().await?.for_each(sql!(select, period.start, period.end, model, most), keep).await?;
        requests.reverse();
        Ok(requests)
    }

    /// The live requests that ended with one of these codes.
    pub async fn count_outcomes(&self, period: &Range<Timestamp>, codes: [&str; 4]) -> Result<u64, Error> {
        let count =
            "SELECT COUNT(*) FROM requests WHERE ended_at >= ? AND ended_at <= ? AND leg = 0 AND custom_id IS NULL
            AND outcome IN (?, ?, ?, ?)";
        self.store
            .reader()
            .await?
            .value(sql!(count, period.start, period.end, codes[0], codes[1], codes[2], codes[3]))
            .await
    }

    /// Deletes old decisions, and up to `most` requests' own rows, and says how many of those. The hourly sums stay.
    pub async fn prune(&self, before: Timestamp, most: u64) -> Result<u64, Error> {
        let mut db = self.store.writer().await?;
        db.run(sql!("DELETE FROM decisions WHERE made_at < ?", before)).await?;
        db.run(sql!(
            "DELETE FROM requests WHERE id IN (SELECT id FROM requests WHERE ended_at < ? LIMIT ?)",
            before,
            most
        ))
        .await
    }
}

/// Returns the rows that were new. Having the database name them is slow, so that is done only with `expect_known`.
/// Without it, the answer is `None` if a statement's rows were partly known.
async fn insert_new<'a>(
    db: &mut Session,
    mut rows: &'a [RequestRow],
    folding: &Mutex<Folding>,
    expect_known: bool,
) -> Result<Option<Vec<&'a RequestRow>>, Error> {
    let mut new = Vec::with_capacity(rows.len());
    while !rows.is_empty() {
        let some;
        (some, rows) = rows.split_at(statement_rows(rows.len()));
        let insertion = insertion(some, &mut folding.lock());
        if expect_known {
            let returning = insertion.and(sql!(" RETURNING id, leg"));
            let inserted = db.read(returning, |row| Ok((row.take()?, row.take()?))).await?;
            let mut inserted: HashSet<(String, u64)> = inserted.into_iter().collect();
            new.extend(some.iter().filter(|row| inserted.remove(&(row.id.clone(), row.leg.into()))));
            continue;
        }
        match db.run(insertion).await? {
            0 => {}
            count if count == some.len() as u64 => new.extend(some),
            _ => return Ok(None),
        }
    }
    Ok(Some(new))
}

fn insertion<'a>(rows: &'a [RequestRow], folding: &mut Folding) -> Sql<'a> {
    let columns = "id, leg, ended_at, machine, key_id, end_user, client_request_id, custom_id, outcome, cache, \
        queue_us, first_token_us, total_us, split, passed_over, passed_over_for, attempts, tags";
    let insert = format!("INSERT INTO requests ({columns}, {}) VALUES", *COUNTS);
    let mut values = Vec::with_capacity(rows.len() * insert.split(',').count());
    for row in rows {
        values.extend([
            row.id.as_str().value(),
            u64::from(row.leg).value(),
            row.ended_at.value(),
            row.machine.as_str().value(),
            row.key_id.as_deref().value(),
            row.user.as_deref().value(),
            row.client_request_id.as_deref().value(),
            row.custom_id.as_deref().value(),
            (&*row.outcome).value(),
            row.cache.as_deref().value(),
            row.queued.value(),
            row.first_token.value(),
            row.total.value(),
            row.split.as_deref().value(),
            row.passed_over.as_ref().map(|(model, _)| model).value(),
            row.passed_over.as_ref().map(|(_, code)| code).value(),
            row.attempts.value(),
            folding.counts(row).fold_row(&row.tags).value(),
        ]);
        push_counts(&mut values, &row.labels, &row.measures);
    }
    Sql::insert(&insert, rows.len(), values, " ON CONFLICT (id, leg) DO NOTHING")
}

async fn attach(db: &mut Session, new: &[&RequestRow], by_id: &HashMap<String, Attachments>) -> Result<(), Error> {
    for row in new {
        let Some(Attachments { response, line }) = by_id.get(&row.id).filter(|_| row.leg == 0) else { continue };
        if let Some(response) = response {
            responses::insert(db, &row.labels.workload, row.ended_at, response).await?;
        }
        if let Some(line) = line {
            batches::add(db, line).await?;
        }
    }
    Ok(())
}
