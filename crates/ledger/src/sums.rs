//! Adds new requests to the hourly sums, with one change to each sum for a whole transaction.

use std::borrow::Cow;
use std::collections::HashMap;

use crate::Error;
use crate::folding::Folding;
use crate::row::{COUNTS, LABELS, Labels, Measures, RequestRow, push_counts};
use crate::sql::{Session, Sql, Value, statement_rows, values};
use crate::time::start_of_hour;

/// The rows to add to each table.
#[derive(Default)]
pub struct Sums<'a> {
    hourly: Vec<Vec<Value<'a>>>,
    by_tags: Vec<Vec<Value<'a>>>,
    by_field: Vec<Vec<Value<'a>>>,
}

/// For one hour, set of labels and API key.
#[derive(Default)]
struct Splits<'a> {
    by_tags_and_user: HashMap<(Cow<'a, str>, String), Measures>,
    by_field: HashMap<(String, Cow<'a, str>), Measures>,
}

impl<'a> Sums<'a> {
    pub fn of(rows: &[&'a RequestRow], folding: &mut Folding) -> Self {
        let mut groups = HashMap::<(i64, &Labels), (Measures, HashMap<&str, Splits>)>::new();
        for &row in rows {
            let hour = start_of_hour(row.ended_at.as_microsecond());
            let (total, by_key) = groups.entry((hour, &row.labels)).or_default();
            *total += row.measures;
            let splits = by_key.entry(row.key_id.as_deref().unwrap_or_default()).or_default();
            let kept = folding.counts(row).fold(&row.tags, row.user.as_deref());
            *splits.by_tags_and_user.entry((kept.tags, kept.user)).or_default() += row.measures;
            for field in kept.fields {
                *splits.by_field.entry(field).or_default() += row.measures;
            }
        }
        folding.forget_old_days();

        let mut sums = Self::default();
        for ((hour, labels), (total, by_key)) in groups {
            let with_counts = |mut values, measures| {
                push_counts(&mut values, labels, &measures);
                values
            };
            sums.hourly.push(with_counts(values![hour], total));
            for (key, splits) in by_key {
                for ((tags, user), measures) in splits.by_tags_and_user {
                    let digest = digest([key, &tags, &user]);
                    sums.by_tags.push(with_counts(values![hour, key, tags, user, digest], measures));
                }
                for ((field, value), measures) in splits.by_field {
                    let digest = digest([key, &field, &value]);
                    sums.by_field.push(with_counts(values![hour, key, field, value, digest], measures));
                }
            }
        }
        sums
    }

    pub async fn add(self, db: &mut Session) -> Result<(), Error> {
        let addition = |column| format!("{column} = sums.{column} + excluded.{column}");
        let additions = Measures::COLUMNS.iter().map(addition).collect::<Vec<_>>().join(", ");
        for (table, columns, unique, mut rows) in [
            ("hourly", "hour", "hour", self.hourly),
            ("hourly_by_tags", "hour, key_id, tags, end_user, tags_digest", "hour, tags_digest", self.by_tags),
            ("hourly_by_field", "hour, key_id, field, value, digest", "hour, field, digest", self.by_field),
        ] {
            let insert = format!("INSERT INTO {table} AS sums ({columns}, {}) VALUES", *COUNTS);
            let or_add = format!(" ON CONFLICT ({unique}, {LABELS}) DO UPDATE SET {additions}");
            while !rows.is_empty() {
                let count = statement_rows(rows.len());
                let values = rows.drain(rows.len() - count..).flatten().collect();
                db.run(Sql::insert(&insert, count, values, &or_add)).await?;
            }
        }
        Ok(())
    }
}

fn digest(parts: [&str; 3]) -> String {
    blake3::hash(parts.join("\n").as_bytes()).to_hex()[..32].to_owned()
}
