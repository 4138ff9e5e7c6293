//! Writes a million requests that each have their own `session` tag, and times reports over them. It reads Linux's `/proc`.
//!
//! Its arguments are the time that the requests span, by default `1min`, and where to write them: a PostgreSQL URL, a
//! folder, or by default a temporary folder.

use std::path::Path;
use std::time::{Duration, Instant};

use aloft_ledger::report::Query;
use aloft_ledger::{Labels, Ledger, Machine, Measures, RequestRow};
use aloft_types::HourlyRate;
use jiff::Timestamp;

const REQUESTS: u32 = 1_000_000;
/// Groups differ in size, as they do in a gateway.
const GROUPS: std::ops::Range<u32> = 2_000..6_000;
const WORKLOADS: u32 = 4;
const EXPERIMENTS: u32 = 10;
const TICK: Duration = Duration::from_millis(10);

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

fn row(index: u32, ended_at: Timestamp, random: &mut fastrand::Rng) -> RequestRow {
    let workload = random.u32(..WORKLOADS);
    RequestRow {
        id: format!("{index:032x}"),
        machine: "local-92ff72ab".into(),
        ended_at,
        key_id: Some(format!("{workload:012x}")),
        outcome: "ok".into(),
        cache: Some("miss".into()),
        first_token: Some(Duration::from_millis(40)),
        total: Duration::from_millis(900),
        labels: Labels {
            workload: format!("workload-{workload}"),
            owner: "team@example.com".into(),
            model: "chat".into(),
            pool: "local".into(),
            tier: "reserved".into(),
        },
        tags: format!(r#"{{"experiment":"{}","session":"{:032x}"}}"#, random.u32(..EXPERIMENTS), random.u128(..)),
        measures: Measures {
            requests: 1,
            input_tokens: 500,
            output_tokens: 100,
            used_ns: 50_000,
            used_nano_usd: random.u64(10..50),
            ..Measures::default()
        },
        ..RequestRow::default()
    }
}

/// Of all this process's threads.
fn cpu_time() -> Outcome<Duration> {
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let user_and_system = stat.split(' ').skip(13).take(2).map(str::parse::<u32>);
    Ok(TICK * user_and_system.sum::<Result<u32, _>>()?)
}

fn peak_memory() -> Outcome<String> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    Ok(status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default().trim().into())
}

async fn write(ledger: &Ledger, span: Duration) -> Outcome {
    let started_at: Timestamp = "2026-11-01T00:00Z".parse()?;
    let (id, pool, tier) = ("local-92ff72ab".into(), "local".into(), "reserved".into());
    let machine = Machine { id, pool, tier, rate: HourlyRate::from_usd(2.0), started_at };
    let (mut random, mut written, mut cpu) = (fastrand::Rng::with_seed(1), 0, Duration::ZERO);
    while written < REQUESTS {
        let group = written..REQUESTS.min(written + random.u32(GROUPS));
        written = group.end;
        let rows: Vec<_> = group.map(|index| row(index, started_at + span / REQUESTS * index, &mut random)).collect();
        let before = cpu_time()?;
        ledger.write(&[(machine.clone(), started_at + span)], &rows).await?;
        cpu += cpu_time()? - before;
    }
    println!("writing: {:.1?} of CPU for each row", cpu / REQUESTS);
    Ok(())
}

async fn run() -> Outcome {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let span = humantime::parse_duration(arguments.next().as_deref().unwrap_or("1min"))?;
    let temporary = tempfile::tempdir()?;
    let ledger = match arguments.next() {
        Some(url) if url.contains("://") => Ledger::connect(&url).await?,
        Some(folder) => Ledger::open(Path::new(&folder)).await?,
        None => Ledger::open(temporary.path()).await?,
    };
    write(&ledger, span).await?;

    let end = "2026-11-01T00:00Z".parse::<Timestamp>()? + span;
    for by in ["workload", "tag:experiment", "tag:session", "tag"] {
        let (clock, before) = (Instant::now(), cpu_time()?);
        let report = ledger.report(&Query::parse(Some(by), None, None, end)?).await?;
        let (time, cpu) = (clock.elapsed(), cpu_time()? - before);
        assert_eq!(report.all_requests().measures.requests, u64::from(REQUESTS));
        println!("by {by}: {} rows in {time:.2?}, {cpu:.2?} of CPU; peak {}", report.rows.len(), peak_memory()?);
    }
    ledger.close().await;
    Ok(())
}

fn main() -> Outcome {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run())
}
