//! The journal: records that outlive the process, until the database has them.
//!
//! Records are appended to the open segment, which is a plain file. The oldest segment is sealed, written to the
//! database in one transaction, and deleted. So the folder holds just what the database may lack.

pub mod folder;
pub mod record;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::Error;
use folder::{Folder, Lock};

/// Some three million requests, which only an outage of PostgreSQL can leave waiting.
pub const MAX_BYTES: u64 = 2 << 30;
/// Past this the database is not keeping up, and requests wait for their own commits.
pub const MAX_BACKLOG_BYTES: u64 = 16 << 20;
/// A segment is sealed at this size, which bounds a transaction.
const SEGMENT_BYTES: u64 = 4 << 20;

pub struct Journal {
    pub folder: Folder,
    /// Requests are answered once they are here. Otherwise only an outage uses the journal.
    pub comes_first: bool,
    /// Somebody is waiting for the records to reach the database.
    pub wanted: Notify,
    /// Why the database is not taking records, until it takes some.
    pub error: watch::Sender<Option<String>>,
    /// How many of the bytes ever appended the database has.
    applied: watch::Sender<u64>,
    /// It starts from the time, so that no name is used again.
    next_number: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` once closed.
    lock: Option<Lock>,
    open: Option<Segment>,
    sealed: VecDeque<Segment>,
    appended_bytes: u64,
    waiting_bytes: u64,
    waiting_requests: u64,
    refused_bytes: u64,
}

#[derive(Clone)]
pub struct Segment {
    pub path: PathBuf,
    file: Arc<File>,
    bytes: u64,
    requests: u64,
}

impl Journal {
    /// The folder has no segments, and `refused_bytes` of records that were set aside.
    pub fn new(folder: Folder, lock: Lock, comes_first: bool, refused_bytes: u64) -> Self {
        Self {
            folder,
            comes_first,
            wanted: Notify::new(),
            error: watch::Sender::new(None),
            applied: watch::Sender::new(0),
            next_number: AtomicU64::new(Timestamp::now().as_microsecond().unsigned_abs()),
            state: Mutex::new(State { lock: Some(lock), refused_bytes, ..State::default() }),
        }
    }

    /// Appends one record with one `write`, unless more than `limit` bytes would then be waiting.
    pub fn append(&self, json: &[u8], requests: u64, limit: u64) -> Result<(), Error> {
        let record = record::encode(json);
        let bytes = record.len() as u64;
        let state = &mut *self.state.lock();
        if state.lock.is_none() {
            return Err(io::Error::other("it is closed").into());
        } else if state.waiting_bytes + bytes > limit.min(MAX_BYTES.saturating_sub(state.refused_bytes)) {
            return Err(io::Error::other(format!("it has reached its limit of {} MiB", limit >> 20)).into());
        }
        state.sealed.extend(state.open.take_if(|open| open.bytes >= SEGMENT_BYTES));
        let segment = match &mut state.open {
            Some(segment) => segment,
            absent => absent.insert(self.new_segment()?),
        };
        if let Err(error) = (&*segment.file).write_all(&record) {
            // This only frees the space. A part of a record would hide no other.
            let _ = segment.file.set_len(segment.bytes);
            return Err(error.into());
        }
        segment.bytes += bytes;
        segment.requests += requests;
        state.appended_bytes += bytes;
        state.waiting_bytes += bytes;
        state.waiting_requests += requests;
        Ok(())
    }

    /// How many bytes have ever been appended. `None` once closed.
    pub fn appended(&self) -> Option<u64> {
        let state = self.state.lock();
        state.lock.is_some().then_some(state.appended_bytes)
    }

    /// Completes when the database has the records up to `appended`, which it is asked to take at once.
    pub async fn reach(&self, appended: u64) {
        let mut applied = self.applied.subscribe();
        if *applied.borrow() < appended {
            self.wanted.notify_one();
            let _ = applied.wait_for(|&applied| applied >= appended).await;
        }
    }

    pub fn waiting_requests(&self) -> u64 {
        self.state.lock().waiting_requests
    }

    pub fn has_records(&self) -> bool {
        self.state.lock().waiting_bytes > 0
    }

    pub fn has_sealed_segments(&self) -> bool {
        !self.state.lock().sealed.is_empty()
    }

    /// The oldest segment, sealed. It stays the oldest until it is removed.
    pub fn oldest(&self) -> Option<Segment> {
        if !self.has_sealed_segments() {
            // It is made here, so that no request waits for that. If it cannot be, the next append finds out why.
            let next = self.new_segment().ok();
            let state = &mut *self.state.lock();
            state.sealed.extend(std::mem::replace(&mut state.open, next));
        }
        self.state.lock().sealed.front().cloned()
    }

    /// The database has the oldest segment's records, but for `refused_bytes` that have been set aside.
    pub fn remove_oldest(&self, refused_bytes: u64) {
        let mut state = self.state.lock();
        let Some(segment) = state.sealed.pop_front() else { return };
        state.waiting_bytes -= segment.bytes;
        state.waiting_requests -= segment.requests;
        state.refused_bytes += refused_bytes;
        drop(state);
        self.set_error(None);
        self.applied.send_modify(|applied| *applied += segment.bytes);
    }

    pub fn set_error(&self, error: Option<String>) {
        self.error.send_if_modified(|known| std::mem::replace(known, error) != *known);
    }

    /// Takes no more records, and leaves those that wait to whoever next has the lock.
    pub fn close(&self) {
        let mut state = self.state.lock();
        if let Some(empty) = state.open.take_if(|open| open.bytes == 0) {
            let _ = fs::remove_file(empty.path);
        }
        state.lock = None;
    }

    fn new_segment(&self) -> io::Result<Segment> {
        let (path, file) = self.folder.create_segment(self.next_number.fetch_add(1, Ordering::Relaxed))?;
        Ok(Segment { path, file: file.into(), bytes: 0, requests: 0 })
    }
}

impl Segment {
    /// From the open file, so that deleting the folder under a gateway loses nothing.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (&*self.file, Vec::with_capacity(self.bytes as usize));
        file.rewind()?;
        file.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
