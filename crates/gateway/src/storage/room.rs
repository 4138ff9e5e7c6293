//! The room that all workloads share for files, batch results and stored responses.
//!
//! It is what the disk has beyond the ledger's reserve, and no more than `[ledger] max_storage`. It is shared by a
//! dynamic threshold (Choudhury and Hahne): a workload may hold no more than it leaves free. So one workload alone gets
//! half, and a newcomer finds some left.
//!
//! Bytes are counted before they are written, and the counts are corrected by measuring the database and the disk.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aloft_ledger::{Error, Ledger, Recorder, StoredKind};
use aloft_registry::SharedStorage;
use aloft_types::{ApiError, ErrorKind};
use bytesize::ByteSize;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

const KINDS: [StoredKind; 3] = [StoredKind::Files, StoredKind::Results, StoredKind::Responses];
/// How often the disk is measured, since the ledger's rows and other programs fill it too.
const DISK_INTERVAL: Duration = Duration::from_secs(1);
/// For what has been counted to be committed, before a measurement.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// Until the disk is next measured, a byte may be both in the write-ahead log and in the database.
const COPIES_ON_DISK: u64 = 2;
/// A batch's result is stored, and later copied into the batch's file.
pub const COPIES_OF_RESULT: u64 = 2;

pub struct Room {
    ledger: Ledger,
    recorder: Recorder,
    limits: SharedStorage,
    state: Mutex<State>,
    measuring: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    /// It must be within the workload's share.
    New,
    /// For the outcome of work that was let in and is paid for. It may take any room that is not promised.
    Begun,
    /// For copying a batch's results into its files, which is what room is promised to.
    Copy,
}

#[derive(Default)]
struct State {
    /// For each kind.
    held: [Tally; 3],
    /// The part of that which was taken since the latest measurement began, and which it may therefore have missed.
    recent: [Tally; 3],
    /// `None` on PostgreSQL.
    disk_room: Option<u64>,
    warned_at: Option<Instant>,
}

#[derive(Default)]
struct Tally {
    by_workload: HashMap<String, u64>,
    total: u64,
}

impl Room {
    pub async fn open(ledger: Ledger, recorder: Recorder, limits: SharedStorage) -> Result<Self, Error> {
        let room = Self { ledger, recorder, limits, state: Mutex::default(), measuring: Default::default() };
        room.measure_all().await?;
        Ok(room)
    }

    pub fn held(&self, workload: &str, kinds: &[StoredKind]) -> u64 {
        self.state.lock().held_by(workload, kinds)
    }

    pub fn is_short(&self, workload: &str, bytes: u64) -> bool {
        self.state.lock().shortage(&self.limits, workload, bytes, Claim::New).is_some()
    }

    /// Whether a new claim would be met.
    pub fn check(&self, workload: &str, bytes: u64) -> Result<(), ApiError> {
        let mut state = self.state.lock();
        state.shortage(&self.limits, workload, bytes, Claim::New).map_or(Ok(()), |cause| Err(state.refuse(cause)))
    }

    pub fn take(&self, workload: &str, kind: StoredKind, bytes: u64, claim: Claim) -> Result<(), ApiError> {
        self.try_take(workload, kind, bytes, claim).map_err(|cause| self.state.lock().refuse(cause))
    }

    /// Before it refuses, this frees the room of deleted files and measures again.
    pub async fn take_for_file(&self, workload: &str, bytes: u64, claim: Claim) -> Result<(), ApiError> {
        if self.try_take(workload, StoredKind::Files, bytes, claim).is_ok() {
            return Ok(());
        }
        // If either fails the counts stay too high, which is safe. The sweep reports such failures.
        let _ = self.ledger.sweep_files(Timestamp::now()).await;
        let _ = self.measure(&[StoredKind::Files]).await;
        self.take(workload, StoredKind::Files, bytes, claim)
    }

    pub async fn measure_all(&self) -> Result<(), Error> {
        self.measure(&KINDS).await
    }

    /// Runs for as long as there is a disk to measure.
    pub async fn watch_disk(self: Arc<Self>) {
        while self.state.lock().disk_room.is_some() {
            sleep(DISK_INTERVAL).await;
            let _ = self.measure(&[]).await;
        }
    }

    fn try_take(&self, workload: &str, kind: StoredKind, bytes: u64, claim: Claim) -> Result<(), String> {
        let mut state = self.state.lock();
        let with_copy = if kind == StoredKind::Results { COPIES_OF_RESULT * bytes } else { bytes };
        if let Some(cause) = state.shortage(&self.limits, workload, with_copy, claim) {
            return Err(cause);
        }
        state.held[kind as usize].add(workload, bytes);
        state.recent[kind as usize].add(workload, bytes);
        state.disk_room = state.disk_room.map(|room| room.saturating_sub(bytes * COPIES_ON_DISK));
        Ok(())
    }

    /// Measures the disk, and what each workload has of `kinds`.
    async fn measure(&self, kinds: &[StoredKind]) -> Result<(), Error> {
        let _turn = self.measuring.lock().await;
        self.state.lock().recent = Default::default();
        if self.recorder.failure().borrow().is_none() {
            let _ = timeout(FLUSH_LIMIT, self.recorder.flush()).await;
        }
        for &kind in kinds {
            let by_workload = self.ledger.stored_bytes(kind).await?;
            let mut tally = Tally { total: by_workload.values().sum(), by_workload };
            let mut state = self.state.lock();
            for (workload, bytes) in &state.recent[kind as usize].by_workload {
                tally.add(workload, *bytes);
            }
            state.held[kind as usize] = tally;
        }
        let disk_room = self.ledger.disk_room(self.limits.reserve_bytes).await?;
        let mut state = self.state.lock();
        state.disk_room = disk_room.map(|room| room.saturating_sub(total(&state.recent) * COPIES_ON_DISK));
        Ok(())
    }
}

impl State {
    fn held_by(&self, workload: &str, kinds: &[StoredKind]) -> u64 {
        kinds.iter().filter_map(|&kind| self.held[kind as usize].by_workload.get(workload)).sum()
    }

    /// Why a claim cannot be met.
    fn shortage(&self, limits: &SharedStorage, workload: &str, bytes: u64, claim: Claim) -> Option<String> {
        let under_limit = limits.max_bytes.map_or(u64::MAX, |most| most.saturating_sub(total(&self.held)));
        let (free, place) = match self.disk_room {
            Some(room) if room < under_limit => (room, "on the gateway's disk, beyond the ledger's `reserve`"),
            _ => (under_limit, "within `max_storage` under [ledger]"),
        };
        // Each result is still to be copied into its batch's file.
        let promised = if claim == Claim::Copy { 0 } else { self.held[StoredKind::Results as usize].total };
        let Some(left) = free.checked_sub(promised + bytes) else {
            return Some(format!("there is no room left {place}"));
        };
        let held = self.held_by(workload, &KINDS);
        (claim == Claim::New && held + bytes > left).then(|| {
            format!(
                "the workload `{workload}` stores {}, and must leave as much free for others, but only {} is left {place}",
                ByteSize(held),
                ByteSize(left + bytes),
            )
        })
    }

    fn refuse(&mut self, cause: String) -> ApiError {
        if self.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            self.warned_at = Some(Instant::now());
            tracing::warn!(cause, "files, batch output or responses cannot be stored");
        }
        let remedy = "delete some files or stored responses, or ask the operator for more room";
        ApiError::new(ErrorKind::OverBudget, format!("{cause}; {remedy}"))
    }
}

impl Tally {
    fn add(&mut self, workload: &str, bytes: u64) {
        *self.by_workload.entry(workload.to_owned()).or_default() += bytes;
        self.total += bytes;
    }
}

fn total(tallies: &[Tally]) -> u64 {
    tallies.iter().map(|tally| tally.total).sum()
}
