//! Statements that SQLite and PostgreSQL both run. Only this file and `store.rs` know which it is.

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aloft_types::{HourlyRate, NanoUsd};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use sqlx::pool::PoolConnection;
use sqlx::{AssertSqlSafe, Decode, Encode, Postgres, Row as _, Sqlite, Type};

use crate::Error;

/// Keeps a statement well under both databases' limits on parameters.
pub(crate) const ROWS_PER_STATEMENT: usize = 256;

/// For one statement on PostgreSQL, which a broken network can leave unanswered for ever.
const STATEMENT_LIMIT: Duration = Duration::from_secs(30);

/// A gateway that freezes in a transaction must not keep its successor from the same rows.
const POSTGRES_BEGIN: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '5s'";

/// How many rows a long read takes before it lets other tasks run.
const ROWS_PER_TURN: usize = 64;
/// How often SQLite looks whether anyone still waits for its answer, in steps of its virtual machine.
const STEPS_PER_CHECK: i32 = 10_000;

/// How many of `remaining` rows the next statement should take. Each number makes another statement to prepare, which
/// costs more than to run it, so there are few enough numbers for a connection to keep them all.
pub(crate) fn statement_rows(remaining: usize) -> usize {
    if remaining < 16 { remaining } else { ROWS_PER_STATEMENT.min(1 << remaining.ilog2()) }
}

/// The text is always our own. Each `?` in it stands for the next of the values.
pub struct Sql<'a> {
    pub text: String,
    pub values: Vec<Value<'a>>,
}

#[derive(Clone)]
pub enum Value<'a> {
    Integer(Option<i64>),
    Text(Option<Cow<'a, str>>),
    Bytes(&'a [u8]),
}

/// A value that has been read, of a column whose kind is known only as the program runs.
pub enum Cell {
    Integer(Option<i64>),
    Text(Option<String>),
    Bytes(Vec<u8>),
}

impl Cell {
    pub fn read_like(&self, row: &mut Row) -> Result<Self, Error> {
        match self {
            Self::Integer(_) => row.take().map(Self::Integer),
            Self::Text(_) => row.take().map(Self::Text),
            Self::Bytes(_) => row.take().map(Self::Bytes),
        }
    }

    pub fn value(&self) -> Value<'_> {
        match self {
            Self::Integer(number) => Value::Integer(*number),
            Self::Text(text) => text.as_ref().value(),
            Self::Bytes(bytes) => Value::Bytes(bytes),
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Integer(_) => size_of::<i64>(),
            Self::Text(text) => text.as_ref().map_or(0, String::len),
            Self::Bytes(bytes) => bytes.len(),
        }
    }
}

/// A list of [`Value`]s.
macro_rules! values {
    ($($value:expr),* $(,)?) => { vec![$($crate::sql::Bind::value($value)),*] };
}

macro_rules! sql {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::sql::Sql { text: $text.into(), values: $crate::sql::values![$($value),*] }
    };
}

pub(crate) use {sql, values};

impl<'a> Sql<'a> {
    pub fn and(mut self, more: Sql<'a>) -> Self {
        self.text += &more.text;
        self.values.extend(more.values);
        self
    }

    /// Appends `(?, ?), (?, ?)`.
    pub fn rows(mut self, rows: impl IntoIterator<Item = Vec<Value<'a>>>) -> Self {
        for (index, row) in rows.into_iter().enumerate() {
            self.text += if index == 0 { " (?" } else { ", (?" };
            self.text.extend(row.iter().skip(1).map(|_| ", ?"));
            self.text += ")";
            self.values.extend(row);
        }
        self
    }

    /// Puts `values` between `start` and `end`, as so many `rows`.
    pub fn insert(start: &str, rows: usize, values: Vec<Value<'a>>, end: &str) -> Self {
        let row = format!("({}?)", "?,".repeat(values.len() / rows - 1));
        Self { text: [start, &row, &format!(",{row}").repeat(rows - 1), end].concat(), values }
    }

    fn for_postgres(self) -> Self {
        let mut pieces = self.text.split('?');
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for (number, piece) in (1..).zip(pieces) {
            _ = write!(text, "${number}{piece}");
        }
        Self { text, ..self }
    }

    fn query<D: sqlx::Database>(self) -> sqlx::query::Query<'a, D, D::Arguments>
    where
        Option<i64>: Encode<'a, D> + Type<D>,
        Option<Arc<str>>: Encode<'a, D> + Type<D>,
        &'a [u8]: Encode<'a, D> + Type<D>,
    {
        self.values.into_iter().fold(sqlx::query(AssertSqlSafe(self.text)), |query, value| match value {
            Value::Integer(number) => query.bind(number),
            // sqlx copies any other kind of text into two allocations.
            Value::Text(text) => query.bind(text.map(Arc::<str>::from)),
            Value::Bytes(bytes) => query.bind(bytes),
        })
    }
}

pub enum Connection {
    Sqlite(PoolConnection<Sqlite>),
    Postgres(PoolConnection<Postgres>),
}

impl Connection {
    fn fetch<'a>(&'a mut self, sql: Sql<'a>) -> BoxStream<'a, sqlx::Result<Fields>> {
        match self {
            Self::Sqlite(db) => sql.query().fetch(&mut **db).map_ok(Fields::Sqlite).boxed(),
            Self::Postgres(db) => sql.for_postgres().query().fetch(&mut **db).map_ok(Fields::Postgres).boxed(),
        }
    }
}

/// A connection from a pool. Dropped in the middle of anything, it is closed, which rolls back.
pub struct Session {
    connection: Connection,
    is_waiting: bool,
    in_transaction: bool,
    /// Tells SQLite to stop a long read.
    is_abandoned: Option<Arc<AtomicBool>>,
}

impl Session {
    pub fn new(connection: Connection) -> Self {
        Self { connection, is_waiting: false, in_transaction: false, is_abandoned: None }
    }

    /// Returns how many rows changed.
    pub async fn run(&mut self, sql: Sql<'_>) -> Result<u64, Error> {
        self.before_statement().await?;
        let changed = match &mut self.connection {
            Connection::Sqlite(db) => sql.query().execute(&mut **db).await?.rows_affected(),
            Connection::Postgres(db) => limited(sql.for_postgres().query().execute(&mut **db)).await?.rows_affected(),
        };
        self.after_statement().await?;
        Ok(changed)
    }

    pub async fn read<T>(
        &mut self,
        sql: Sql<'_>,
        mut read: impl FnMut(&mut Row) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        self.before_statement().await?;
        let rows: Vec<Fields> = match &mut self.connection {
            Connection::Sqlite(db) => sql.query().fetch_all(&mut **db).await?.into_iter().map(Fields::Sqlite).collect(),
            Connection::Postgres(db) => limited(sql.for_postgres().query().fetch_all(&mut **db))
                .await?
                .into_iter()
                .map(Fields::Postgres)
                .collect(),
        };
        self.after_statement().await?;
        rows.into_iter().map(|fields| read(&mut Row { fields, taken: 0 })).collect()
    }

    /// Hands over the rows as they come, and keeps none. The caller limits the time.
    pub async fn for_each(
        &mut self,
        sql: Sql<'_>,
        mut read: impl FnMut(&mut Row) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.before_statement().await?;
        let mut rows = self.connection.fetch(sql);
        for count in 1.. {
            let Some(fields) = rows.try_next().await? else { break };
            read(&mut Row { fields, taken: 0 })?;
            if count % ROWS_PER_TURN == 0 {
                tokio::task::yield_now().await;
            }
        }
        drop(rows);
        self.after_statement().await?;
        Ok(())
    }

    /// Likewise, for a reader that waits for other things.
    pub async fn stream(
        &mut self,
        sql: Sql<'_>,
        mut read: impl AsyncFnMut(Row) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.before_statement().await?;
        let mut rows = self.connection.fetch(sql);
        while let Some(fields) = rows.try_next().await? {
            read(Row { fields, taken: 0 }).await?;
        }
        drop(rows);
        self.after_statement().await
    }

    /// For the rest of a transaction that copies a whole ledger.
    pub async fn lift_time_limits(&mut self) -> Result<(), Error> {
        if let Connection::Postgres(db) = &mut self.connection {
            let lift = "SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0";
            limited(sqlx::raw_sql(lift).execute(&mut **db)).await?;
        }
        Ok(())
    }

    /// Each one's name, and an empty cell of its kind.
    pub async fn columns(&mut self, table: &str) -> Result<Vec<(String, Cell)>, Error> {
        let select = match self.connection {
            Connection::Sqlite(_) => "SELECT name, type FROM pragma_table_info(?)",
            Connection::Postgres(_) => {
                "SELECT attname::text, atttypid::regtype::text FROM pg_attribute WHERE attrelid = ?::regclass AND attnum > 0"
            }
        };
        let column = |row: &mut Row| {
            let name = row.take()?;
            Ok(match &*row.take::<String>()?.to_lowercase() {
                "bigint" => (name, Cell::Integer(None)),
                "bytea" => (name, Cell::Bytes(Vec::new())),
                _ => (name, Cell::Text(None)),
            })
        };
        self.read(sql!(select, table), column).await
    }

    /// An expression for what the column `tags` has under `key`, as JSON text. It is NULL where there is no such key.
    pub fn tag(&self, key: &str) -> Sql<'static> {
        match self.connection {
            Connection::Sqlite(_) => sql!("NULLIF(tags, '') -> ?", format!("$.{}", serde_json::json!(key))),
            // Its JSON cannot hold NUL. Escaped backslashes go first, so that none is taken for the start of one.
            Connection::Postgres(_) => sql!(
                r"(replace(replace(NULLIF(tags, ''), '\\', '\u005c'), '\u0000', '\ufffd')::jsonb -> ?)::text",
                key.to_owned()
            ),
        }
    }

    /// The first column of the first row.
    pub async fn value<T: Column>(&mut self, sql: Sql<'_>) -> Result<T, Error> {
        self.read(sql, Row::take).await?.pop().ok_or(sqlx::Error::RowNotFound.into())
    }

    pub async fn begin(self) -> Result<Self, Error> {
        self.open("BEGIN IMMEDIATE", POSTGRES_BEGIN).await
    }

    /// For reading several tables as of one moment. If the session is dropped, SQLite stops work at once, and
    /// PostgreSQL within a minute.
    pub async fn snapshot(mut self) -> Result<Self, Error> {
        if let Connection::Sqlite(db) = &mut self.connection {
            let is_abandoned = Arc::clone(self.is_abandoned.insert(Arc::default()));
            let goes_on = move || !is_abandoned.load(Ordering::Relaxed);
            db.lock_handle().await?.set_progress_handler(STEPS_PER_CHECK, goes_on);
        }
        self.open("BEGIN", "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL statement_timeout = '1min'").await
    }

    pub async fn commit(self) -> Result<(), Error> {
        self.finish("COMMIT").await
    }

    pub async fn roll_back(self) -> Result<(), Error> {
        self.finish("ROLLBACK").await
    }

    /// PostgreSQL prepares a statement and runs it in two exchanges. Only within a transaction is a pooler such as
    /// PgBouncer bound to send both to one server connection.
    async fn before_statement(&mut self) -> Result<(), Error> {
        self.is_waiting = true;
        self.outside_transaction(POSTGRES_BEGIN).await
    }

    async fn after_statement(&mut self) -> Result<(), Error> {
        self.outside_transaction("COMMIT").await.map(|()| self.is_waiting = false)
    }

    async fn outside_transaction(&mut self, statement: &'static str) -> Result<(), Error> {
        if let (Connection::Postgres(db), false) = (&mut self.connection, self.in_transaction) {
            limited(sqlx::raw_sql(statement).execute(&mut **db)).await?;
        }
        Ok(())
    }

    async fn open(mut self, sqlite: &'static str, postgres: &'static str) -> Result<Self, Error> {
        self.in_transaction = true;
        match &mut self.connection {
            Connection::Sqlite(db) => _ = sqlx::query(sqlite).execute(&mut **db).await?,
            Connection::Postgres(db) => _ = limited(sqlx::raw_sql(postgres).execute(&mut **db)).await?,
        }
        Ok(self)
    }

    async fn finish(mut self, statement: &'static str) -> Result<(), Error> {
        self.run(sql!(statement)).await.map(|_| self.in_transaction = false)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        match &mut self.connection {
            _ if !self.is_waiting && !self.in_transaction => {}
            Connection::Sqlite(db) => {
                if let Some(is_abandoned) = &self.is_abandoned {
                    is_abandoned.store(true, Ordering::Relaxed);
                }
                db.close_on_drop();
            }
            Connection::Postgres(db) => db.close_on_drop(),
        }
    }
}

async fn limited<T>(statement: impl Future<Output = sqlx::Result<T>>) -> Result<T, Error> {
    Ok(tokio::time::timeout(STATEMENT_LIMIT, statement).await.map_err(|_| Error::Silent(STATEMENT_LIMIT))??)
}

/// Gives its columns from left to right.
pub struct Row {
    fields: Fields,
    taken: usize,
}

enum Fields {
    Sqlite(sqlx::sqlite::SqliteRow),
    Postgres(sqlx::postgres::PgRow),
}

impl Row {
    pub fn take<T: Column>(&mut self) -> Result<T, Error> {
        self.taken += 1;
        Ok(T::from_stored(match &self.fields {
            Fields::Sqlite(row) => row.try_get(self.taken - 1)?,
            Fields::Postgres(row) => row.try_get(self.taken - 1)?,
        }))
    }
}

pub trait Column {
    type Stored: for<'r> Decode<'r, Sqlite> + for<'r> Decode<'r, Postgres> + Type<Sqlite> + Type<Postgres>;

    fn from_stored(stored: Self::Stored) -> Self;
}

pub trait Bind<'a> {
    /// PostgreSQL wants even this to have a type.
    const NULL: Value<'a>;

    fn value(self) -> Value<'a>;
}

/// Each type that is kept as a BIGINT, with the way there and the way back.
macro_rules! integers {
    ($($kind:ty: $there:expr, $back:expr;)*) => {$(
        impl<'a> Bind<'a> for $kind {
            const NULL: Value<'a> = Value::Integer(None);

            fn value(self) -> Value<'a> {
                let there: fn(Self) -> i64 = $there;
                Value::Integer(Some(there(self)))
            }
        }

        impl Column for $kind {
            type Stored = i64;

            fn from_stored(stored: i64) -> Self {
                let back: fn(i64) -> Self = $back;
                back(stored)
            }
        }
    )*};
}

integers! {
    i64: |number| number, |number| number;
    u64: |count| count as i64, |count| count as u64;
    usize: |count| count as i64, |count| count as usize;
    bool: i64::from, |flag| flag != 0;
    Timestamp: Timestamp::as_microsecond, crate::time::timestamp;
    Duration: |time| time.as_micros() as i64, |micros| Duration::from_micros(micros as u64);
    NanoUsd: |amount| amount.0 as i64, |nanos| NanoUsd(nanos as u64);
    HourlyRate: |rate| rate.0.0 as i64, |nanos| HourlyRate(NanoUsd(nanos as u64));
}

/// PostgreSQL refuses NUL in text, and one client's must not hold up everyone's rows.
impl<'a> Bind<'a> for Cow<'a, str> {
    const NULL: Value<'a> = Value::Text(None);

    fn value(self) -> Value<'a> {
        Value::Text(Some(if self.contains('\0') { self.replace('\0', "\u{fffd}").into() } else { self }))
    }
}

macro_rules! texts {
    ($($kind:ty),*) => {$(
        impl<'a> Bind<'a> for $kind {
            const NULL: Value<'a> = Value::Text(None);

            fn value(self) -> Value<'a> {
                Cow::<str>::from(self).value()
            }
        }
    )*};
}

texts!(&'a str, &'a String, String);

impl<'a, T: Bind<'a>> Bind<'a> for Option<T> {
    const NULL: Value<'a> = T::NULL;

    fn value(self) -> Value<'a> {
        self.map_or(T::NULL, T::value)
    }
}

impl<'a> Bind<'a> for &'a [u8] {
    const NULL: Value<'a> = Value::Bytes(&[]);

    fn value(self) -> Value<'a> {
        Value::Bytes(self)
    }
}

impl Column for String {
    type Stored = Self;

    fn from_stored(stored: Self) -> Self {
        stored
    }
}

impl Column for Vec<u8> {
    type Stored = Self;

    fn from_stored(stored: Self) -> Self {
        stored
    }
}

impl<T: Column> Column for Option<T> {
    type Stored = Option<T::Stored>;

    fn from_stored(stored: Self::Stored) -> Self {
        stored.map(T::from_stored)
    }
}
