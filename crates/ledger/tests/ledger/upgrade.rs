//! Sums that a released version wrote, in schema 3.

use aloft_ledger::report::Query;
use aloft_ledger::{Ledger, RequestRow};
use aloft_testkit::postgres::Postgres;
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, Connection, PgConnection, SqlSafeStr, SqliteConnection};
use tempfile::TempDir;

use crate::tags::{rows, used};
use crate::{HOUR, at, machine, row};

/// More than the new sums would keep of one day, and than a report reads one by one.
const SESSIONS: u64 = 20_002;

fn released_schema() -> Migrator {
    let migration = |version, name: &'static str, sql: &'static str| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    Migrator::with_migrations(vec![
        migration(1, "ledger", include_str!("../../migrations/0001_ledger.sql")),
        migration(2, "storage", include_str!("../../migrations/0002_storage.sql")),
        migration(3, "cluster", include_str!("../../migrations/0003_cluster.sql")),
    ])
}

/// Adds `count` requests in an hour of 1 December 2026. `tags` is an expression of their number, `i`.
fn released_write(hour: i64, count: u64, tags: &str) -> AssertSqlSafe<String> {
    let hour = (at("2026-12-01T00:00Z") + HOUR * hour as u32).as_microsecond();
    let columns =
        "hour, workload, owner, model, pool, tier, requests, failures, cache_hits, input_tokens, output_tokens,
        prefix_tokens, computed_input_tokens, useful_tokens, used_ns, used_nano_usd, input_nano_usd, saved_nano_usd";
    let values =
        |count| format!("{hour}, 'w', '', '', 'a', 'reserved', {count}, 0, 0, 0, 0, 0, 0, 0, 0, {count}, 0, 0");
    AssertSqlSafe(format!(
        "INSERT INTO hourly ({columns}) VALUES ({});
        WITH RECURSIVE numbers (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM numbers WHERE i < {count})
        INSERT INTO hourly_by_tags ({columns}, tags, tags_digest) SELECT {}, {tags}, CAST(i AS TEXT) FROM numbers",
        values(count),
        values(1),
    ))
}

fn before_the_upgrade() -> [AssertSqlSafe<String>; 3] {
    [
        released_write(0, SESSIONS, r#"'{"experiment":"' || (i % 2) || '","session":"' || i || '"}'"#),
        released_write(1, 1, "''"),
        released_write(2, 1, r#"'{"a\"é\u001b":"\\u0000\n","nul":"\u0000"}'"#),
    ]
}

/// The active gateway is upgraded after its standbys, which have migrated the database.
fn during_the_upgrade() -> AssertSqlSafe<String> {
    released_write(3, 1, r#"'{"experiment":"0"}'"#)
}

async fn check(ledger: Ledger) {
    let start = at("2026-12-01T00:00Z");
    let machine = machine("a", 1.0, start);
    let tagged =
        |id, ended_at| RequestRow { tags: r#"{"experiment":"1"}"#.into(), ..row(id, &machine, "w", ended_at, 1) };
    ledger
        .write(&[(machine.clone(), start + HOUR * 9)], &[tagged(0, start), tagged(1, start + HOUR * 3)])
        .await
        .unwrap();
    let by = async |by| {
        let query = Query::parse(Some(by), None, None, start + HOUR * 9).unwrap();
        used(&ledger.report(&Query { max_tagged_rows: usize::MAX, ..query }).await.unwrap())
    };
    assert_eq!(by("tag:experiment").await, rows([("-", 2), ("0", SESSIONS / 2 + 1), ("1", SESSIONS / 2 + 2)]));
    assert_eq!(by("tag:a\"é\u{1b}").await, rows([("-", SESSIONS + 4), ("\\u0000\n", 1)]));
    assert_eq!(by("tag:session").await.len() as u64, SESSIONS + 1);
}

#[tokio::test]
async fn released_sums_are_kept_whole_on_sqlite() {
    let folder = TempDir::new().unwrap();
    let options = SqliteConnectOptions::new().filename(folder.path().join("aloft.db")).create_if_missing(true);
    let mut db = SqliteConnection::connect_with(&options).await.unwrap();
    released_schema().run(&mut db).await.unwrap();
    for write in before_the_upgrade() {
        sqlx::raw_sql(write).execute(&mut db).await.unwrap();
    }
    let ledger = Ledger::open(folder.path()).await.unwrap();
    sqlx::raw_sql(during_the_upgrade()).execute(&mut db).await.unwrap();
    check(ledger).await;
}

mod postgres {
    use super::*;

    #[tokio::test]
    #[ignore = "needs PostgreSQL"]
    async fn released_sums_are_kept_whole() {
        let server = Postgres::start();
        let mut db = PgConnection::connect(&server.url()).await.unwrap();
        released_schema().run(&mut db).await.unwrap();
        for write in before_the_upgrade() {
            sqlx::raw_sql(write).execute(&mut db).await.unwrap();
        }
        let ledger = Ledger::connect(&server.url()).await.unwrap();
        sqlx::raw_sql(during_the_upgrade()).execute(&mut db).await.unwrap();
        check(ledger).await;
    }
}
