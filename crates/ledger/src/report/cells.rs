//! Has the database sum a period's requests, by day and by what a report needs.

use std::ops::Range;

use super::period::Part;
use super::query::Dimension;
use super::repricing::{Pass, Repricing};
use crate::folding::{ALL_REQUESTS, FOLDED_KEY, tag_field};
use crate::sql::{Row, Session, Sql, sql, values};
use crate::time::{MICROS_PER_DAY, MICROS_PER_HOUR};
use crate::{Error, Labels, Measures};

/// Of those without tags, which are all in memory at once.
const MAX_CELLS: usize = 500_000;
/// Up to this many rows of a period, each combination of tags gets its own share of the idle cost. A row counts once
/// more for each KiB of its tags.
const FEW_ROWS: i64 = 20_000;

/// Sums for one day. The labels that the query does not need are empty.
pub struct Cell {
    /// Days since 1970.
    pub day: i64,
    /// Between two bounds of corrections.
    pub segment: usize,
    pub labels: Labels,
    /// These two are empty unless the query needs them. The user is JSON, or text after an `=`.
    pub key_id: String,
    pub user: String,
    pub tags: CellTags,
    pub measures: Measures,
}

impl Cell {
    pub fn reprice(&mut self, pass: &mut Pass<'_>) {
        pass.apply([&self.labels.pool, &self.labels.tier], self.day, self.segment, &mut self.measures);
    }
}

pub enum CellTags {
    /// A JSON object, or empty.
    All(String),
    /// For each `tag:KEY` of the query, its value as JSON, or empty.
    Chosen(Vec<String>),
}

pub async fn by_labels(
    db: &mut Session,
    by: &[Dimension],
    parts: &[Part],
    repricing: &Repricing,
) -> Result<Vec<Cell>, Error> {
    let selects = parts.iter().enumerate().map(|(number, part)| Source::of(part, "hourly").select(number, sql!("")));
    let statement = grouped(selects.collect(), by, &[], false, repricing);
    let mut cells = Vec::new();
    let keep = |row: &mut Row| {
        cells.push(read(row, Some(0))?);
        if cells.len() > MAX_CELLS { Err(Error::ReportTooLarge(MAX_CELLS)) } else { Ok(()) }
    };
    db.for_each(statement, keep).await?;
    Ok(cells)
}

pub struct TaggedCells {
    statement: Sql<'static>,
    /// How many tags' values it reads. `None` if it reads all the tags as one.
    chosen: Option<usize>,
    /// Whether the cells of one row of the report come together.
    pub come_in_order: bool,
}

impl TaggedCells {
    pub async fn plan(
        db: &mut Session,
        by: &[Dimension],
        parts: &[Part],
        repricing: &Repricing,
    ) -> Result<Self, Error> {
        let keys: Vec<&str> =
            by.iter().filter_map(|by| if let Dimension::Tag(key) = by { Some(&**key) } else { None }).collect();
        let are_few = are_few(db, parts).await?;
        let mut selects = Vec::new();
        if are_few || by.contains(&Dimension::Tags) {
            for (number, part) in parts.iter().enumerate() {
                selects.push(Source::of(part, "hourly_by_tags").select(number, sql!(", tags")));
            }
            let statement = grouped(selects, by, &["tags".into()], !are_few, repricing);
            return Ok(Self { statement, chosen: None, come_in_order: !are_few });
        }
        for part in parts {
            match (part, &keys[..]) {
                (Part::Sums(hours), [key]) if !by.contains(&Dimension::Key) && !by.contains(&Dimension::User) => {
                    selects.extend(select_one_tag(db, hours, key).await?)
                }
                _ => selects.push(Source::of(part, "hourly_by_tags").select(0, tag_columns(db, &keys))),
            }
        }
        let columns: Vec<String> = (0..keys.len()).map(|number| format!("tag{number}")).collect();
        Ok(Self {
            statement: grouped(selects, by, &columns, true, repricing),
            chosen: Some(keys.len()),
            come_in_order: true,
        })
    }

    pub async fn for_each(self, db: &mut Session, mut take: impl FnMut(Cell)) -> Result<(), Error> {
        let take_unless_empty = |row: &mut Row| {
            let cell = read(row, self.chosen)?;
            // Such is what remains for requests that lack a tag, when none does.
            if cell.measures != Measures::default() {
                take(cell);
            }
            Ok(())
        };
        db.for_each(self.statement, take_unless_empty).await
    }
}

/// Whether `hourly_by_tags` and the rows are quick to read in full, and have nothing folded.
async fn are_few(db: &mut Session, parts: &[Part]) -> Result<bool, Error> {
    let mut total = 0;
    for part in parts {
        let weigh = format!(
            "SELECT CAST(COALESCE(SUM(CASE WHEN tags LIKE '%\":null%' THEN {FEW_ROWS} + 1 ELSE 1 + LENGTH(tags) / 1024 END), 0) AS BIGINT)
            FROM (SELECT tags"
        );
        let some_rows = Source::of(part, "hourly_by_tags").rows().and(sql!(" LIMIT ?) AS some_rows", FEW_ROWS + 1));
        total += db.value::<i64>(sql!(weigh).and(some_rows)).await?;
    }
    Ok(total <= FEW_ROWS)
}

fn tag_columns(db: &Session, keys: &[&str]) -> Sql<'static> {
    let mut columns = sql!("");
    for (number, key) in keys.iter().enumerate() {
        columns = columns.and(sql!(", COALESCE(")).and(db.tag(key)).and(sql!(", ")).and(db.tag(FOLDED_KEY));
        columns = columns.and(sql!(format!(", '') AS tag{number}")));
    }
    columns
}

/// The requests that have the tag come from `hourly_by_field`. Those that lack it are the rest of `hourly`.
async fn select_one_tag(db: &mut Session, hours: &Range<i64>, key: &str) -> Result<Vec<Sql<'static>>, Error> {
    let gap = Gap::find(db, hours).await?;
    let source = |table| Source { table, time: "hour", range: hours.clone() };
    let outside_gap = || gap.as_ref().map_or(sql!(""), |gap| sql!(" AND NOT").and(gap.condition()));
    let of_tag = || sql!(" AND field = ?", tag_field(key)).and(outside_gap());
    let mut selects = vec![
        source("hourly_by_field").select(0, sql!(", value AS tag0")).and(of_tag()),
        source("hourly").select(0, sql!(", '' AS tag0")).and(outside_gap()),
        source("hourly_by_field").select_signed("-", 0, sql!(", '' AS tag0")).and(of_tag()),
    ];
    if let Some(gap) = &gap {
        selects
            .push(source("hourly_by_tags").select(0, tag_columns(db, &[key])).and(sql!(" AND")).and(gap.condition()));
    }
    Ok(selects)
}

/// Covers the requests that `hourly_by_field` lacks: those with a folded key, and those that a gateway of an older
/// version wrote during an upgrade.
struct Gap {
    hours: Range<i64>,
    workloads: Vec<String>,
}

impl Gap {
    async fn find(db: &mut Session, hours: &Range<i64>) -> Result<Option<Self>, Error> {
        let select = "SELECT workload, MIN(hour), MAX(hour) FROM (
                SELECT workload, hour FROM (
                    SELECT workload, hour, requests + used_ns AS work FROM hourly WHERE hour >= ? AND hour < ?
                    UNION ALL SELECT workload, hour, -requests - used_ns FROM hourly_by_field WHERE hour >= ? AND hour < ? AND field = ?
                ) AS both_tables GROUP BY hour, workload HAVING SUM(work) <> 0
            ) AS uneven GROUP BY workload";
        let select = sql!(select, hours.start, hours.end, hours.start, hours.end, ALL_REQUESTS);
        let gaps: Vec<(String, i64, i64)> = db.read(select, |row| Ok((row.take()?, row.take()?, row.take()?))).await?;
        let first = gaps.iter().map(|&(_, first, _)| first).min();
        let last = gaps.iter().map(|&(_, _, last)| last).max();
        let workloads = gaps.into_iter().map(|(workload, ..)| workload).collect();
        Ok(first.zip(last).map(|(first, last)| Self { hours: first..last + MICROS_PER_HOUR, workloads }))
    }

    fn condition(&self) -> Sql<'static> {
        let workloads = self.workloads.iter().flat_map(|workload| values![workload.clone()]).collect();
        sql!(" (hour >= ? AND hour < ? AND workload IN", self.hours.start, self.hours.end)
            .rows([workloads])
            .and(sql!(")"))
    }
}

/// The rows of one table within a range of time.
struct Source {
    table: &'static str,
    time: &'static str,
    range: Range<i64>,
}

impl Source {
    fn of(part: &Part, sums: &'static str) -> Self {
        match part {
            Part::Rows(range) => Self { table: "requests", time: "ended_at", range: range.clone() },
            Part::Sums(range) => Self { table: sums, time: "hour", range: range.clone() },
        }
    }

    fn rows(&self) -> Sql<'static> {
        let Self { table, time, range } = self;
        sql!(format!(" FROM {table} WHERE {time} >= ? AND {time} < ?"), range.start, range.end)
    }

    /// It ends in its `WHERE`, so that conditions can be added.
    fn select(&self, part: usize, tags: Sql<'static>) -> Sql<'static> {
        self.select_signed("", part, tags)
    }

    fn select_signed(&self, sign: &str, part: usize, tags: Sql<'static>) -> Sql<'static> {
        let measures: String = Measures::COLUMNS.iter().map(|name| format!(", {sign}{name} AS {name}")).collect();
        let callers = match self.table {
            "requests" => "COALESCE(key_id, '') AS key_id, COALESCE('=' || end_user, '') AS end_user",
            "hourly_by_tags" => "key_id, end_user",
            _ => "'' AS key_id, '' AS end_user",
        };
        let time = self.time;
        sql!(format!(
            "SELECT {part} AS part, {time} AS moment, workload, owner, model, pool, tier, {callers}{measures}"
        ))
        .and(tags)
        .and(self.rows())
    }
}

/// The order decides which cells get the odd nano-dollars, so it is always stated.
fn grouped(
    selects: Vec<Sql<'static>>,
    by: &[Dimension],
    tags: &[String],
    in_report_order: bool,
    repricing: &Repricing,
) -> Sql<'static> {
    let optional = [
        (Dimension::Workload, "workload"),
        (Dimension::Owner, "owner"),
        (Dimension::Key, "key_id"),
        (Dimension::User, "end_user"),
    ];
    let [workload, owner, key, user] = optional.map(|(dimension, column)| by.contains(&dimension).then_some(column));
    // Idle time is allocated by pool and day, and a prefix's worth depends on its model.
    let mut groups: Vec<&str> = ["part", "day", "segment"].into_iter().chain(workload).chain(owner).collect();
    groups.extend(["model", "pool", "tier"].into_iter().chain(key).chain(user).chain(tags.iter().map(String::as_str)));
    if in_report_order {
        let names: Vec<String> = by.iter().map(ToString::to_string).collect();
        let is_shown = |column: &str| {
            column == "key_id" || names.iter().any(|name| name == column || (name, column) == (&"month".into(), "day"))
        };
        groups.sort_by_key(|&column| (!column.starts_with("tag") && column != "end_user", !is_shown(column)));
    }
    let groups = groups.join(", ");
    let [workload, owner, key, user] = [workload, owner, key, user].map(|column| column.unwrap_or("''"));
    let tags: String = tags.iter().map(|column| format!("{column}, ")).collect();
    let mut statement = sql!(format!(
        "SELECT moment / {MICROS_PER_DAY} AS day, {} AS segment, {workload}, {owner}, model, pool, tier, {key}, {user}, {tags}{} FROM (",
        repricing.segment_of("moment"),
        Measures::sums()
    ));
    for (number, select) in selects.into_iter().enumerate() {
        statement = statement.and(sql!(if number == 0 { "" } else { " UNION ALL " })).and(select);
    }
    statement.and(sql!(format!(") AS parts GROUP BY {groups} ORDER BY {groups}")))
}

fn read(row: &mut Row, chosen: Option<usize>) -> Result<Cell, Error> {
    let (day, segment, labels) = (row.take()?, row.take()?, Labels::read(row)?);
    let (key_id, user) = (row.take()?, row.take()?);
    let tags = match chosen {
        Some(count) => CellTags::Chosen((0..count).map(|_| row.take()).collect::<Result<_, _>>()?),
        None => CellTags::All(row.take()?),
    };
    Ok(Cell { day, segment, labels, key_id, user, tags, measures: Measures::read(row)? })
}
