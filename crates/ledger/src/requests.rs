//! Writing requests, their hourly sums and machines' lifetimes, all in one transaction.

use std::collections::{BTreeMap, HashMap};
use std::ops::AddAssign;
use std::slice::Chunks;
use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use sqlx::QueryBuilder;
use sqlx::query_builder::Separated;

use crate::{
    Connection, Database, Error, Ledger, LineOutcome, Machine, StoredResponse, batches, machines, responses,
    start_of_hour,
};

/// Keeps a statement well under both databases' limits on parameters.
const ROWS_PER_STATEMENT: usize = 256;
const LABELS: &str = "workload, owner, model, pool, tier";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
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
    pub outcome: &'static str,
    pub cache: Option<&'static str>,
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
#[derive(Default)]
pub struct Attachments {
    pub response: Option<StoredResponse>,
    pub line: Option<LineOutcome>,
}

/// What reports can group by. One that a request lacks is empty.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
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
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        pub struct Measures {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Measures {
            pub(crate) const COLUMNS: &[&str] = &[$(stringify!($name)),*];

            /// Asks for each value in the order of [`Self::COLUMNS`].
            pub(crate) fn read<E>(mut next: impl FnMut() -> Result<i64, E>) -> Result<Self, E> {
                Ok(Self { $($name: next()? as u64),* })
            }

            fn values(&self) -> impl Iterator<Item = i64> {
                [$(self.$name as i64),*].into_iter()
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
    /// Input tokens that the engine did read.
    computed_input_tokens,
    /// Output tokens that the engine generated for answers that were delivered whole.
    useful_tokens,
    used_ns,
    used_nano_usd,
    /// The part of the used cost that went on reading prompts.
    input_nano_usd,
    /// For cache hits, what their answers cost to generate.
    saved_nano_usd,
}

impl Ledger {
    /// Writing a row a second time changes nothing, so a commit of unknown fate can be repeated.
    pub async fn write(&self, seen: &[(Machine, Timestamp)], rows: &[RequestRow]) -> Result<(), Error> {
        self.write_with(seen, rows, &HashMap::new()).await
    }

    /// `attachments` are by their requests' ids.
    pub(crate) async fn write_with(
        &self,
        seen: &[(Machine, Timestamp)],
        rows: &[RequestRow],
        attachments: &HashMap<String, Attachments>,
    ) -> Result<(), Error> {
        self.check_in_place()?;
        for statement_rows in [ROWS_PER_STATEMENT, 1] {
            let mut transaction = self.writer().begin().await?;
            for (machine, seen_at) in seen {
                machines::extend(&mut transaction, machine, *seen_at).await?;
            }
            if write_new(&mut transaction, rows.chunks(statement_rows), attachments).await? {
                transaction.commit().await?;
                break;
            }
        }
        Ok(())
    }

    /// The latest `most` live requests that a model answered in full, as when each arrived and its tokens in and out.
    pub async fn arrivals(
        &self,
        since: Timestamp,
        model: Option<&str>,
        most: u32,
    ) -> Result<Vec<(Timestamp, u64, u64)>, Error> {
        let select = sqlx::query_as(
            "SELECT MIN(ended_at - total_us), CAST(SUM(input_tokens) AS BIGINT), CAST(SUM(output_tokens) AS BIGINT) FROM requests
             WHERE ended_at >= $1 AND model = COALESCE($2, model) AND outcome = 'ok' AND cache <> 'hit' AND custom_id IS NULL
             GROUP BY id HAVING SUM(output_tokens) > 0 ORDER BY 1 DESC LIMIT $3",
        );
        let rows: Vec<(i64, i64, i64)> =
            select.bind(since.as_microsecond()).bind(model).bind(i64::from(most)).fetch_all(&self.pool).await?;
        Ok(rows
            .into_iter()
            .rev()
            .map(|(at, input, output)| (crate::timestamp(at), input as u64, output as u64))
            .collect())
    }

    /// Deletes up to `most` requests' own rows, and says how many. The hourly sums stay.
    pub async fn prune(&self, before: Timestamp, most: u32) -> Result<u64, Error> {
        let delete =
            sqlx::query("DELETE FROM requests WHERE id IN (SELECT id FROM requests WHERE ended_at < $1 LIMIT $2)");
        Ok(delete.bind(before.as_microsecond()).bind(i64::from(most)).execute(self.writer()).await?.rows_affected())
    }
}

/// Gives up on a group that is partly known already, since only its rows one at a time can tell which part.
async fn write_new(
    connection: &mut Connection,
    groups: Chunks<'_, RequestRow>,
    attachments: &HashMap<String, Attachments>,
) -> Result<bool, Error> {
    for rows in groups {
        match insert(connection, rows).await? {
            0 => continue,
            new if new < rows.len() => return Ok(false),
            _ => {}
        }
        roll_up(connection, rows, false).await?;
        roll_up(connection, rows, true).await?;
        for row in rows.iter().filter(|row| row.leg == 0) {
            let Some(Attachments { response, line }) = attachments.get(&row.id) else { continue };
            if let Some(response) = response {
                responses::insert(connection, row, response).await?;
            }
            if let Some(line) = line {
                batches::add(connection, line).await?;
            }
        }
    }
    Ok(true)
}

/// Returns how many were new.
async fn insert(connection: &mut Connection, rows: &[RequestRow]) -> Result<usize, Error> {
    let micros = |time: Duration| time.as_micros() as i64;
    let mut insert = QueryBuilder::<Database>::new(format!(
        "INSERT INTO requests (id, leg, ended_at, machine, key_id, custom_id, outcome, cache, queue_us, first_token_us, total_us, tags, {LABELS}, {}) ",
        Measures::COLUMNS.join(", ")
    ));
    insert.push_values(rows, |mut values, row| {
        values.push_bind(&row.id).push_bind(i64::from(row.leg)).push_bind(row.ended_at.as_microsecond());
        values.push_bind(&row.machine).push_bind(&row.key_id).push_bind(&row.custom_id);
        values.push_bind(row.outcome).push_bind(row.cache).push_bind(row.queued.map(micros));
        values.push_bind(row.first_token.map(micros)).push_bind(micros(row.total)).push_bind(&row.tags);
        bind_counts(&mut values, &row.labels, &row.measures);
    });
    insert.push(" ON CONFLICT (id, leg) DO NOTHING");
    Ok(insert.build().execute(connection).await?.rows_affected() as usize)
}

static ADDITIONS: LazyLock<String> = LazyLock::new(|| {
    Measures::COLUMNS
        .iter()
        .map(|column| format!("{column} = sums.{column} + excluded.{column}"))
        .collect::<Vec<_>>()
        .join(", ")
});

async fn roll_up(connection: &mut Connection, rows: &[RequestRow], by_tags: bool) -> Result<(), Error> {
    let mut sums = BTreeMap::<_, Measures>::new();
    for row in rows {
        let hour = start_of_hour(row.ended_at.as_microsecond());
        *sums.entry((hour, &row.labels, by_tags.then_some(&row.tags))).or_default() += row.measures;
    }
    let (table, tag_columns, tag_key) =
        if by_tags { ("hourly_by_tags", "tags, tags_digest, ", ", tags_digest") } else { ("hourly", "", "") };
    let mut upsert = QueryBuilder::<Database>::new(format!(
        "INSERT INTO {table} AS sums (hour, {tag_columns}{LABELS}, {}) ",
        Measures::COLUMNS.join(", ")
    ));
    upsert.push_values(sums, |mut values, ((hour, labels, tags), measures)| {
        values.push_bind(hour);
        if let Some(tags) = tags {
            values.push_bind(tags).push_bind(&blake3::hash(tags.as_bytes()).to_hex()[..32]);
        }
        bind_counts(&mut values, labels, &measures);
    });
    upsert.push(format_args!(" ON CONFLICT (hour, {LABELS}{tag_key}) DO UPDATE SET {}", *ADDITIONS));
    upsert.build().execute(connection).await?;
    Ok(())
}

fn bind_counts(values: &mut Separated<'_, Database, &str>, labels: &Labels, measures: &Measures) {
    let Labels { workload, owner, model, pool, tier } = labels;
    values.push_bind(workload).push_bind(owner).push_bind(model).push_bind(pool).push_bind(tier);
    measures.values().for_each(|value| _ = values.push_bind(value));
}
