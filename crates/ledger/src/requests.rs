//! Writing requests, their hourly sums and machines' lifetimes, all in one transaction.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ops::AddAssign;
use std::slice::Chunks;
use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::sql::{ROWS_PER_STATEMENT, Row, Session, Value, sql, values};
use crate::time::start_of_hour;
use crate::{Decision, Error, Ledger, LineOutcome, Machine, StoredResponse, batches, decisions, machines, responses};

const LABELS: &str = "workload, owner, model, pool, tier";

/// All that one transaction writes. As JSON it is the journal's format, so a new field needs a default.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct WriteBatch {
    /// Machines, and when each was last known to be running.
    pub seen: Vec<(Machine, Timestamp)>,
    pub rows: Vec<RequestRow>,
    /// By their requests' ids.
    pub attachments: HashMap<String, Attachments>,
    pub decisions: Vec<Decision>,
}

impl WriteBatch {
    pub fn absorb(&mut self, other: Self) {
        self.seen.extend(other.seen);
        self.rows.extend(other.rows);
        self.attachments.extend(other.attachments);
        self.decisions.extend(other.decisions);
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestRow {
    pub id: String,
    /// A request has a row for each machine that worked on it. The first, 0, is the one that counts it.
    pub leg: u32,
    /// Empty where none did.
    pub machine: String,
    pub ended_at: Timestamp,
    pub key_id: Option<String>,
    /// For a line of a batch.
    pub custom_id: Option<String>,
    /// `ok`, `cancelled`, or an error's code.
    pub outcome: Cow<'static, str>,
    pub cache: Option<Cow<'static, str>>,
    pub queued: Option<Duration>,
    pub first_token: Option<Duration>,
    pub total: Duration,
    pub labels: Labels,
    /// As [`aloft_types::Tags::encode`] writes them.
    pub tags: String,
    pub measures: Measures,
}

/// What is committed with a request's rows, so that neither can exist without the other. It holds
/// clients' text, and so has no `Debug`.
#[derive(Default, Serialize, Deserialize)]
pub struct Attachments {
    pub response: Option<StoredResponse>,
    pub line: Option<LineOutcome>,
}

/// What reports can group by. One that a request lacks is empty.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Labels {
    pub workload: String,
    pub owner: String,
    pub model: String,
    pub pool: String,
    pub tier: String,
}

/// Declares each measure once, as a field and as a column of every table that counts.
macro_rules! measures {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What is counted for one request, and summed over many.
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
        pub struct Measures {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Measures {
            pub(crate) const COLUMNS: &[&str] = &[$(stringify!($name)),*];

            /// In the order of [`Self::COLUMNS`].
            pub(crate) fn read(row: &mut Row) -> Result<Self, Error> {
                Ok(Self { $($name: row.take()?),* })
            }

            fn values(&self) -> Vec<Value<'static>> {
                values![$(self.$name),*]
            }
        }

        impl AddAssign for Measures {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

measures! {
    requests,
    /// Requests that were refused, failed or were cancelled.
    failures,
    /// Requests that were given an answer generated for another.
    cache_hits,
    input_tokens,
    output_tokens,
    /// Input tokens that a cached prefix spared the engine.
    prefix_tokens,
    /// Input tokens that the engine prefilled.
    computed_input_tokens,
    /// Output tokens that the engine generated for answers that were delivered whole.
    useful_tokens,
    used_ns,
    used_nano_usd,
    /// The part of the used cost that went on prefill.
    input_nano_usd,
    /// For cache hits, what their answers cost to generate.
    saved_nano_usd,
}

impl Ledger {
    /// Writing a row a second time changes nothing, so a commit of unknown fate can be repeated.
    pub async fn write(&self, seen: &[(Machine, Timestamp)], rows: &[RequestRow]) -> Result<(), Error> {
        self.write_batch(&WriteBatch { seen: seen.to_vec(), rows: rows.to_vec(), ..WriteBatch::default() }).await
    }

    pub(crate) async fn write_batch(&self, batch: &WriteBatch) -> Result<(), Error> {
        for statement_rows in [ROWS_PER_STATEMENT, 1] {
            let mut db = self.store.writer().await?.begin().await?;
            machines::extend(&mut db, &batch.seen).await?;
            decisions::insert(&mut db, &batch.decisions).await?;
            if write_new(&mut db, batch.rows.chunks(statement_rows), &batch.attachments).await? {
                return db.commit().await;
            }
            db.roll_back().await?;
        }
        Ok(())
    }

    /// The latest `most` live requests that a model answered in full, as when each arrived and its tokens in and out.
    pub async fn arrivals(
        &self,
        since: Timestamp,
        model: Option<&str>,
        most: usize,
    ) -> Result<Vec<(Timestamp, u64, u64)>, Error> {
        self.catch_up().await?;
        let select = "SELECT MIN(ended_at - total_us), CAST(SUM(input_tokens) AS BIGINT), CAST(SUM(output_tokens) AS BIGINT) FROM requests
            WHERE ended_at >= ? AND model = COALESCE(?, model) AND outcome = 'ok' AND cache <> 'hit' AND custom_id IS NULL
            GROUP BY id HAVING SUM(output_tokens) > 0 ORDER BY 1 DESC LIMIT ?";
        let mut arrivals = self
            .store
            .read(sql!(select, since, model, most), |row| Ok((row.take()?, row.take()?, row.take()?)))
            .await?;
        arrivals.reverse();
        Ok(arrivals)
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

/// Gives up on a group that is partly known already, since only its rows one at a time can tell which part.
async fn write_new(
    db: &mut Session,
    groups: Chunks<'_, RequestRow>,
    attachments: &HashMap<String, Attachments>,
) -> Result<bool, Error> {
    for rows in groups {
        match insert(db, rows).await? {
            0 => continue,
            new if new < rows.len() as u64 => return Ok(false),
            _ => {}
        }
        roll_up(db, rows, false).await?;
        roll_up(db, rows, true).await?;
        for row in rows.iter().filter(|row| row.leg == 0) {
            let Some(Attachments { response, line }) = attachments.get(&row.id) else { continue };
            if let Some(response) = response {
                responses::insert(db, &row.labels.workload, row.ended_at, response).await?;
            }
            if let Some(line) = line {
                batches::add(db, line).await?;
            }
        }
    }
    Ok(true)
}

/// The columns that every table which counts ends with.
static COUNTS: LazyLock<String> = LazyLock::new(|| format!("{LABELS}, {}", Measures::COLUMNS.join(", ")));

static ADDITIONS: LazyLock<String> = LazyLock::new(|| {
    let addition = |column| format!("{column} = sums.{column} + excluded.{column}");
    Measures::COLUMNS.iter().map(addition).collect::<Vec<_>>().join(", ")
});

/// Returns how many were new.
async fn insert(db: &mut Session, rows: &[RequestRow]) -> Result<u64, Error> {
    let columns =
        "id, leg, ended_at, machine, key_id, custom_id, outcome, cache, queue_us, first_token_us, total_us, tags";
    let insert = sql!(format!("INSERT INTO requests ({columns}, {}) VALUES", *COUNTS)).rows(rows.iter().map(|row| {
        let RequestRow { id, leg, ended_at, machine, key_id, custom_id, outcome, cache, tags, .. } = row;
        let mut values = values![id, u64::from(*leg), *ended_at, machine, key_id.as_ref(), custom_id.as_ref()];
        values.extend(values![&**outcome, cache.as_deref(), row.queued, row.first_token, row.total, tags]);
        with_counts(values, &row.labels, &row.measures)
    }));
    db.run(insert.and(sql!(" ON CONFLICT (id, leg) DO NOTHING"))).await
}

async fn roll_up(db: &mut Session, rows: &[RequestRow], by_tags: bool) -> Result<(), Error> {
    let mut sums = BTreeMap::<_, Measures>::new();
    for row in rows {
        let hour = start_of_hour(row.ended_at.as_microsecond());
        *sums.entry((hour, &row.labels, by_tags.then_some(&row.tags))).or_default() += row.measures;
    }
    let (table, tag_columns, tag_key) =
        if by_tags { ("hourly_by_tags", "tags, tags_digest, ", ", tags_digest") } else { ("hourly", "", "") };
    let insert = sql!(format!("INSERT INTO {table} AS sums (hour, {tag_columns}{}) VALUES", *COUNTS));
    let insert = insert.rows(sums.into_iter().map(|((hour, labels, tags), measures)| {
        let tagged = tags.map(|tags| values![hour, tags, blake3::hash(tags.as_bytes()).to_hex()[..32].to_owned()]);
        with_counts(tagged.unwrap_or_else(|| values![hour]), labels, &measures)
    }));
    db.run(insert.and(sql!(format!(" ON CONFLICT (hour, {LABELS}{tag_key}) DO UPDATE SET {}", *ADDITIONS))))
        .await
        .map(drop)
}

fn with_counts<'a>(mut values: Vec<Value<'a>>, labels: &'a Labels, measures: &Measures) -> Vec<Value<'a>> {
    let Labels { workload, owner, model, pool, tier } = labels;
    values.extend(values![workload, owner, model, pool, tier].into_iter().chain(measures.values()));
    values
}
