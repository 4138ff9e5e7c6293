//! The tests on PostgreSQL are ignored unless they are asked for, as `tests/cluster/run` does.

mod books;
mod corrections;
mod journal;
mod shared;
mod storage;
mod tags;
mod upgrade;

use std::time::Duration;

use aloft_ledger::report::{Query, Report};
use aloft_ledger::{Labels, Ledger, Machine, Measures, RequestRow};
use aloft_types::HourlyRate;
use jiff::Timestamp;
use tempfile::TempDir;

/// Makes two tests of each function that takes a ledger.
macro_rules! on_both {
    ($($(#[$on_sqlite:meta])* $case:ident,)*) => {
        mod sqlite {$(
            #[tokio::test]
            $(#[$on_sqlite])*
            async fn $case() {
                let (ledger, _folder) = crate::open().await;
                super::$case(ledger).await;
            }
        )*}

        mod postgres {$(
            #[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn $case() {
                let server = aloft_testkit::postgres::Postgres::start();
                // It allows less than the server alone does. The tests in `shared` connect directly.
                let pooler = server.pooler();
                super::$case(aloft_ledger::Ledger::connect(&pooler.url).await.unwrap()).await;
            }
        )*}
    };
}
use on_both;

const HOUR: Duration = Duration::from_secs(3600);

fn at(time: &str) -> Timestamp {
    time.parse().unwrap()
}

async fn open() -> (Ledger, TempDir) {
    let folder = TempDir::new().unwrap();
    (Ledger::open(folder.path()).await.unwrap(), folder)
}

fn machine(pool: &str, hourly_usd: f64, started_at: Timestamp) -> Machine {
    let (id, rate) = (format!("{pool} {started_at}"), HourlyRate::from_usd(hourly_usd));
    Machine { id, pool: pool.into(), tier: "reserved".into(), rate, started_at }
}

fn row(id: impl ToString, machine: &Machine, workload: &str, ended_at: Timestamp, used_nano_usd: u64) -> RequestRow {
    let labels = Labels {
        workload: workload.into(),
        pool: machine.pool.clone(),
        tier: machine.tier.clone(),
        ..Labels::default()
    };
    let measures = Measures { requests: 1, used_nano_usd, ..Measures::default() };
    RequestRow { id: id.to_string(), ended_at, labels, measures, ..RequestRow::default() }
}

async fn report(ledger: &Ledger, by: &str, since: Timestamp, until: Timestamp) -> Report {
    ledger
        .report(&Query { since: Some(since), ends_now: false, ..Query::parse(Some(by), None, None, until).unwrap() })
        .await
        .unwrap()
}
