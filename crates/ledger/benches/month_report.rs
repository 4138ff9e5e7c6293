//! Times a month's reports over 10 million requests, beside a plain scan of the same rows.
//! It writes a database of about 3 GB in the temporary folder.

use std::time::{Duration, Instant};

use aloft_ledger::report::Query;
use aloft_ledger::{Labels, Ledger, Machine, Measures, RequestRow};
use aloft_types::HourlyRate;
use jiff::Timestamp;
use sqlx::{Connection, SqliteConnection};

const REQUESTS: u32 = 10_000_000;
const GROUP: u32 = 1_000;
const MONTH: Duration = Duration::from_secs(30 * 24 * 3600);
const WORKLOADS: u32 = 20;
const MODELS: u32 = 5;
/// For each workload, each day.
const EXPERIMENTS: u32 = 2;

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn row(index: u32, start: Timestamp, random: &mut fastrand::Rng) -> RequestRow {
    let (workload, cost) = (random.u32(..WORKLOADS), random.u64(1_000..100_000));
    RequestRow {
        id: format!("{index:032x}"),
        ended_at: start + MONTH / REQUESTS * index,
        outcome: "ok".into(),
        labels: Labels {
            workload: format!("workload-{workload}"),
            owner: format!("team-{}@example.com", workload / 4),
            model: format!("model-{}", random.u32(..MODELS)),
            pool: "local".into(),
            tier: "reserved".into(),
        },
        tags: format!(r#"{{"experiment":"{}-{}"}}"#, index / (REQUESTS / 30), random.u32(..EXPERIMENTS)),
        measures: Measures {
            requests: 1,
            input_tokens: 500,
            output_tokens: 100,
            used_nano_usd: cost,
            ..Measures::default()
        },
        ..RequestRow::default()
    }
}

async fn run() -> Outcome {
    let folder = tempfile::tempdir()?;
    let ledger = Ledger::open(folder.path()).await?;
    let started_at: Timestamp = "2026-11-01T00:00Z".parse()?;
    let machine = Machine {
        id: "m".into(),
        pool: "local".into(),
        tier: "reserved".into(),
        rate: HourlyRate::from_usd(2.0),
        started_at,
    };

    let (clock, mut random) = (Instant::now(), fastrand::Rng::with_seed(1));
    for first in (0..REQUESTS).step_by(GROUP as usize) {
        let rows: Vec<_> = (first..first + GROUP).map(|index| row(index, started_at, &mut random)).collect();
        ledger.write(&[(machine.clone(), started_at + MONTH)], &rows).await?;
    }
    println!("wrote {REQUESTS} requests at {:.0} a second", f64::from(REQUESTS) / clock.elapsed().as_secs_f64());

    let mut connection = SqliteConnection::connect(&folder.path().join("aloft.db").to_string_lossy()).await?;
    let clock = Instant::now();
    sqlx::query("SELECT workload, SUM(used_nano_usd) FROM requests GROUP BY workload")
        .fetch_all(&mut connection)
        .await?;
    let scan = clock.elapsed();
    println!("plain scan by workload: {scan:.2?}");

    for by in ["workload", "workload,model,day", "tag:experiment"] {
        // Both ends cut an hour, so the requests' own rows are read too.
        let query = Query::parse(Some(by), Some("2026-11-01T00:30"), Some("2026-11-30T23:30"), Timestamp::now())?;
        let clock = Instant::now();
        let requests = ledger.report(&query).await?.all_requests().measures.requests;
        let time = clock.elapsed();
        println!("by {by}: {time:.2?} over {requests} requests, {:.0} times faster", scan.div_duration_f64(time));
    }
    Ok(())
}

fn main() -> Outcome {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run())
}
