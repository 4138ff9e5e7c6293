//! These run on one thread, so nothing leaves the journal until a test awaits something.

use std::fs;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::task::{Context, Waker};

use aloft_ledger::{Attachments, Ledger, Receipt, Recorder, RequestRow, StoredResponse};
use jiff::Timestamp;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Connection};
use tempfile::TempDir;

use crate::{HOUR, at, machine, open, report, row};

const SEGMENT: &str = "aloft.journal/1.segment";

async fn start() -> (Ledger, Recorder, TempDir) {
    let (ledger, folder) = open().await;
    let ledger = ledger.claim_journal(None).await.unwrap();
    (ledger.clone(), Recorder::start(ledger, HOUR), folder)
}

fn is_ready(receipt: Receipt) -> bool {
    pin!(receipt).poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

fn request(id: impl ToString, used_nano_usd: u64) -> Vec<RequestRow> {
    vec![row(id, &machine("a", 1.0, Timestamp::now()), "w", Timestamp::now(), used_nano_usd)]
}

fn response(id: impl ToString, text: String) -> Attachments {
    Attachments {
        response: Some(StoredResponse { id: id.to_string(), input: text, response: "{}".into() }),
        line: None,
    }
}

async fn used(ledger: &Ledger) -> u64 {
    report(ledger, "workload", Timestamp::now() - HOUR, Timestamp::now() + HOUR).await.all_requests().used().0
}

fn segments(data_dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(data_dir.join("aloft.journal")).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|path| path.extension().is_some_and(|kind| kind == "segment")).collect();
    paths.sort();
    paths
}

/// What a crash would leave.
fn journal(data_dir: &Path) -> Vec<u8> {
    segments(data_dir).iter().flat_map(|path| fs::read(path).unwrap()).collect()
}

fn leave(data_dir: &Path, bytes: &[u8]) {
    fs::create_dir_all(data_dir.join("aloft.journal")).unwrap();
    fs::write(data_dir.join(SEGMENT), bytes).unwrap();
}

#[tokio::test]
async fn a_receipt_is_ready_at_once_and_every_reader_sees_its_request() {
    let (ledger, recorder, folder) = start().await;
    let (command, period) = (Ledger::open(folder.path()).await.unwrap(), Timestamp::MIN..Timestamp::MAX);
    let record = |id: u64| assert!(is_ready(recorder.record_with(request(id, 1), response(id, "[]".into()))));
    record(1);
    assert_eq!(used(&ledger).await, 1);
    record(2);
    assert_eq!(used(&command).await, 2);
    record(3);
    assert_eq!(ledger.spent("w", &period).await.unwrap().0, 3);
    record(4);
    assert!(ledger.response("w", "4", period.start).await.unwrap().is_some());
    record(5);
    assert!(ledger.delete_response("w", "5", period.start).await.unwrap());

    record(6);
    let elsewhere = TempDir::new().unwrap();
    let copy = elsewhere.path().join("aloft.db");
    command.back_up(&copy).await.unwrap();
    assert!(command.back_up(&copy).await.is_err());
    assert_eq!(used(&Ledger::open(elsewhere.path()).await.unwrap()).await, 6);

    record(7);
    assert!(recorder.close().await && segments(folder.path()).is_empty());
    assert_eq!(used(&command).await, 7);
}

#[tokio::test]
async fn a_command_sees_the_requests_of_a_gateway_that_is_frozen() {
    let (_ledger, recorder, folder) = start().await;
    assert!(is_ready(recorder.record(request(0, 5))));
    let command = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { used(&Ledger::open(folder.path()).await.unwrap()).await })
    };
    assert_eq!(std::thread::scope(|scope| scope.spawn(command).join().unwrap()), 5);
    assert!(recorder.close().await);
    assert_eq!(used(&Ledger::open(folder.path()).await.unwrap()).await, 5);
}

#[tokio::test]
async fn tearing_loses_no_answered_request_and_damage_loses_only_its_own_record() {
    const RECORDS: usize = 12;
    let ((source, recorder, source_folder), (survivor, folder)) = (start().await, open().await);
    for seed in 0..200 {
        let (mut random, before) = (fastrand::Rng::with_seed(seed), used(&survivor).await);
        // Each request costs one bit, so the total says which were counted.
        let mut records: Vec<Vec<u8>> = Vec::new();
        for number in 0..RECORDS {
            // A client's text may hold what looks like a record.
            let text = records.last().filter(|_| number < 4).map(|record| String::from_utf8(record.clone()).unwrap());
            let id = format!("{seed}-{number}");
            assert!(is_ready(recorder.record_with(request(&id, 1 << number), response(&id, text.unwrap_or_default()))));
            records.push(journal(source_folder.path()).split_off(records.iter().map(Vec::len).sum()));
        }
        source.caught_up().await;

        let (mut bytes, mut expected) = (Vec::new(), 0);
        for (number, record) in records.iter_mut().enumerate() {
            match random.u8(..8) {
                // A short write, for which no answer was sent.
                0 | 1 => record.truncate(random.usize(..record.len() - 1)),
                2 => {
                    let place = random.usize(10..record.len() - 1);
                    record[place] ^= random.u8(1..);
                }
                _ => expected += 1 << number,
            }
            bytes.extend(&*record);
            match random.u8(..8) {
                0 => bytes.extend(vec![0; random.usize(2..5000)]),
                1 => bytes.extend((0..random.usize(2..500)).map(|_| random.u8(11..))),
                2 if expected >> number == 1 => bytes.extend(&*record),
                _ => {}
            }
        }
        // A crash between a commit and the file's deletion has the file replayed twice.
        for _ in 0..random.u8(1..=2) {
            leave(folder.path(), &bytes);
            assert_eq!(used(&survivor).await - before, expected, "seed {seed}");
            assert!(segments(folder.path()).is_empty());
        }
    }
}

#[tokio::test]
async fn after_a_crash_a_machines_bill_covers_its_requests_and_ends_where_it_ended() {
    let ((_ledger, recorder, crashed), (restarted, folder)) = (start().await, open().await);
    let start = Timestamp::now() - HOUR / 2;
    let (running, lost) = (machine("running", 1.0, start), machine("lost", 1.0, start));
    let (_meter, lost_meter) = (recorder.meter(running.clone()), recorder.meter(lost.clone()));
    drop(lost_meter);
    let lost_by = Timestamp::now();
    std::thread::sleep(std::time::Duration::from_millis(2));
    let ended_at = Timestamp::now();
    let leg =
        |leg, on: &aloft_ledger::Machine| RequestRow { leg, machine: on.id.clone(), ..row(0, on, "w", ended_at, 0) };
    assert!(is_ready(recorder.record(vec![leg(0, &running), leg(1, &lost)])));

    leave(folder.path(), &journal(crashed.path()));
    restarted.claim_journal(None).await.unwrap();
    let mut database = SqliteConnectOptions::new().filename(folder.path().join("aloft.db")).connect().await.unwrap();
    let seen: Vec<i64> =
        sqlx::query_scalar("SELECT seen_at FROM machines ORDER BY pool").fetch_all(&mut database).await.unwrap();
    assert!(seen[0] <= lost_by.as_microsecond() && seen[1] >= ended_at.as_microsecond());
}

#[tokio::test]
async fn a_journal_that_is_far_ahead_of_the_database_makes_requests_wait() {
    let (ledger, recorder, folder) = start().await;
    let record = |id: &u64| is_ready(recorder.record_with(request(id, 1), response(id, "x".repeat(200_000))));
    let journaled = (0..100).filter(record).count();
    assert!((80..100).contains(&journaled) && journal(folder.path()).len() <= 16 << 20);
    recorder.flush().await.unwrap();
    assert_eq!((used(&ledger).await, ledger.waiting_requests()), (100, 0));
    assert!(record(&100));
}

#[tokio::test]
async fn deleting_the_journal_under_a_gateway_loses_nothing() {
    let (ledger, recorder, folder) = start().await;
    assert!(is_ready(recorder.record(request(0, 1))));
    fs::remove_dir_all(folder.path().join("aloft.journal")).unwrap();
    assert_eq!(used(&ledger).await, 1);
    recorder.record(request(1, 1)).await.unwrap();
    assert_eq!(used(&Ledger::open(folder.path()).await.unwrap()).await, 2);
}

#[tokio::test]
async fn a_released_spool_is_replayed_and_then_removed() {
    let (ledger, folder) = open().await;
    let path = folder.path().join("d.spool");
    let mut spool = SqliteConnectOptions::new().filename(&path).create_if_missing(true).connect().await.unwrap();
    let script = include_str!("../../../../tests/released/stored/postgres/spool.sql");
    sqlx::raw_sql(script).execute(&mut spool).await.unwrap();
    spool.close().await.unwrap();

    ledger.replay_spool(folder.path(), "d").await.unwrap();
    let requests = report(&ledger, "workload", at("2026-12-29T00:00Z"), at("2026-12-30T00:00Z")).await.all_requests();
    assert_eq!((requests.measures.requests, requests.used().0, path.exists()), (4, 39_538, false));
}
