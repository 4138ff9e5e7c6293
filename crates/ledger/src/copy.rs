//! Copying a whole ledger into an empty one, of either kind.

use aloft_types::NanoUsd;

use crate::sql::{Cell, ROWS_PER_STATEMENT, Row, Session, sql};
use crate::{Error, Ledger};

/// Every table but the lease, which belongs to the gateways that are running.
const TABLES: [&str; 18] = [
    "deployment",
    "measurements",
    "machines",
    "rentals",
    "requests",
    "hourly",
    "hourly_by_tags",
    "hourly_by_field",
    "api_keys",
    "budget_overrides",
    "decisions",
    "events",
    "corrections",
    "responses",
    "files",
    "file_parts",
    "batches",
    "batch_results",
];
/// A gateway that has only started on a database leaves rows in the first of the tables. They are replaced.
const REPLACED_TABLES: usize = 2;
const MAX_STATEMENT_BYTES: usize = 8 << 20;

/// What was copied, and found to be the same in both.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TableTotals {
    pub table: &'static str,
    pub rows: u64,
    pub used: NanoUsd,
    /// The sum of each column of numbers, each taken modulo a prime so that none overflows; and the size of each other.
    sums: Vec<u64>,
}

impl Ledger {
    /// It is one transaction, which is committed only if every table's totals agree.
    pub async fn copy_to(&self, target: &Self) -> Result<Vec<TableTotals>, Error> {
        self.catch_up().await?;
        let mut from = self.store.reader().await?.snapshot().await?;
        let mut to = target.store.writer().await?.begin().await?;
        from.lift_time_limits().await?;
        to.lift_time_limits().await?;
        let mut copied = Vec::new();
        for (number, table) in TABLES.into_iter().enumerate() {
            if number < REPLACED_TABLES {
                to.run(sql!(format!("DELETE FROM {table}"))).await?;
            } else if to
                .value::<u64>(sql!(format!("SELECT COUNT(*) FROM (SELECT 1 FROM {table} LIMIT 1) AS any_row")))
                .await?
                > 0
            {
                return Err(Error::NotEmpty(table));
            }
            let columns = from.columns(table).await?;
            copy_rows(&mut from, &mut to, table, &columns).await?;
            let expected = totals(&mut from, table, &columns).await?;
            if totals(&mut to, table, &columns).await? != expected {
                return Err(Error::CopyDiffers(table));
            }
            copied.push(expected);
        }
        from.commit().await?;
        to.commit().await.map(|()| copied)
    }
}

async fn copy_rows(from: &mut Session, to: &mut Session, table: &str, columns: &[(String, Cell)]) -> Result<(), Error> {
    let names = Vec::from_iter(columns.iter().map(|(name, _)| &**name)).join(", ");
    let insert = async |to: &mut Session, rows: &[Vec<Cell>]| {
        let rows = rows.iter().map(|row| row.iter().map(Cell::value).collect());
        to.run(sql!(format!("INSERT INTO {table} ({names}) VALUES")).rows(rows)).await.map(drop)
    };
    let (mut rows, mut bytes) = (Vec::new(), 0);
    let take = async |mut row: Row| {
        let cells = columns.iter().map(|(_, kind)| kind.read_like(&mut row)).collect::<Result<Vec<_>, _>>()?;
        bytes += cells.iter().map(Cell::bytes).sum::<usize>();
        rows.push(cells);
        if rows.len() == ROWS_PER_STATEMENT || bytes >= MAX_STATEMENT_BYTES {
            insert(to, &std::mem::take(&mut rows)).await?;
            bytes = 0;
        }
        Ok(())
    };
    from.stream(sql!(format!("SELECT {names} FROM {table}")), take).await?;
    if rows.is_empty() { Ok(()) } else { insert(to, &rows).await }
}

async fn totals(db: &mut Session, table: &'static str, columns: &[(String, Cell)]) -> Result<TableTotals, Error> {
    let sum = |term: &str| format!(", CAST(COALESCE(SUM({term}), 0) AS BIGINT)");
    let has_cost = columns.iter().any(|(name, _)| name == "used_nano_usd");
    let mut select = format!("SELECT COUNT(*){}", sum(if has_cost { "used_nano_usd" } else { "0" }));
    for (name, kind) in columns {
        select += &sum(&match kind {
            Cell::Integer(_) => format!("{name} % 1000003"),
            Cell::Text(_) | Cell::Bytes(_) => format!("OCTET_LENGTH({name})"),
        });
    }
    let mut totals = None;
    let take = async |mut row: Row| {
        let (rows, used) = (row.take()?, row.take()?);
        totals = Some(TableTotals {
            table,
            rows,
            used,
            sums: columns.iter().map(|_| row.take()).collect::<Result<_, _>>()?,
        });
        Ok(())
    };
    db.stream(sql!(format!("{select} FROM {table}")), take).await?;
    totals.ok_or(Error::CopyDiffers(table))
}
