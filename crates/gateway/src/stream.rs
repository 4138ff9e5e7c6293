//! An answer as a log of events, written once and read by any number of clients at their own pace.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};

use aloft_types::{ApiError, Candidate, ErrorKind, Event, TokenLogprob};
use tokio::sync::{Notify, watch};

/// What the allocator adds to each small allocation.
const ALLOCATION_OVERHEAD: usize = 16;
/// A writer that can wait does so while its readers are this far behind.
const MAX_UNREAD_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct EventLog {
    /// Set once the request has passed every check, and is with a worker.
    pub origin: Option<Origin>,
    /// The parts of the request's schemas that the answer is not held to, as a header's value.
    pub unenforced: Option<Arc<str>>,
    /// A whole answer ends in [`Event::Done`].
    events: VecDeque<Event>,
    /// Those before `events`.
    forgotten: usize,
    forgotten_bytes: usize,
    written_bytes: usize,
    /// How far the foremost reader has come, in events and in bytes.
    read: AtomicUsize,
    read_bytes: AtomicUsize,
    /// Set by a writer that waits for its readers.
    caught_up: OnceLock<Arc<Notify>>,
    pub failure: Option<ApiError>,
}

/// The first worker that an answer was sent to.
#[derive(Clone)]
pub struct Origin {
    pub worker: Arc<str>,
    /// An upstream's reply has its own.
    pub fingerprint: Option<String>,
    /// Every input's vector was in the cache.
    pub is_cached: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheState {
    Hit,
    Miss,
    Bypass,
}

impl CacheState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Hit => "hit",
            Self::Miss => "miss",
            Self::Bypass => "bypass",
        }
    }
}

impl EventLog {
    pub fn append(&mut self, events: impl Iterator<Item = Event>) {
        self.events.extend(events.inspect(|event| self.written_bytes += event_bytes(event)));
    }

    /// Only for an answer that no second client can come to read.
    pub fn forget_what_was_read(&mut self) {
        let read = *self.read.get_mut();
        self.events.drain(..read - std::mem::replace(&mut self.forgotten, read));
        self.forgotten_bytes = *self.read_bytes.get_mut();
    }

    /// Leaves room for the last event and no more, before the log is kept in the cache.
    pub fn trim(&mut self) {
        self.events.shrink_to(self.events.len() + 1);
        self.events.reserve_exact(1);
    }

    pub fn heap_bytes(&self) -> usize {
        let unused = (self.events.capacity() - self.events.len()) * size_of::<Event>();
        self.written_bytes - self.forgotten_bytes + unused + self.unenforced.as_deref().map_or(0, str::len)
    }

    /// `Some` while the readers are far behind. It is notified when one has caught up.
    pub fn backlog(&self) -> Option<Arc<Notify>> {
        let is_behind = || self.written_bytes - self.read_bytes.load(SeqCst) > MAX_UNREAD_BYTES;
        // A reader may have caught up before there was anything to notify.
        is_behind().then(|| Arc::clone(self.caught_up.get_or_init(Arc::default))).filter(|_| is_behind())
    }

    /// `read_bytes` is the size of those before it. Returns the event and its own size.
    fn event(&self, position: usize, read_bytes: usize) -> Option<(Event, usize)> {
        let event = self.events.get(position - self.forgotten)?;
        let bytes = event_bytes(event);
        self.read.fetch_max(position + 1, Relaxed);
        self.read_bytes.fetch_max(read_bytes + bytes, SeqCst);
        if let Some(caught_up) = self.caught_up.get()
            && self.written_bytes - (read_bytes + bytes) <= MAX_UNREAD_BYTES
        {
            caught_up.notify_one();
        }
        Some((event.clone(), bytes))
    }
}

/// The memory that it holds. Tokens' bytes are the vocabulary's, and are not counted.
pub fn event_bytes(event: &Event) -> usize {
    let token = |token: &TokenLogprob| {
        size_of::<TokenLogprob>() + token.top.capacity() * size_of::<Candidate>() + ALLOCATION_OVERHEAD
    };
    let contents = match event {
        Event::Delta { delta, .. } => delta.text.capacity() + delta.logprobs.iter().map(token).sum::<usize>(),
        Event::Vector { values, .. } => size_of_val(&**values),
        Event::Passthrough(part) => part.len(),
        Event::Finish { .. } | Event::Done(_) => 0,
    };
    size_of::<Event>() + contents + ALLOCATION_OVERHEAD
}

/// One client's place in a log.
pub struct EventReader {
    log: watch::Receiver<EventLog>,
    position: usize,
    read_bytes: usize,
}

impl EventReader {
    pub fn new(log: watch::Receiver<EventLog>) -> Self {
        Self { log, position: 0, read_bytes: 0 }
    }

    /// Waits until the request is accepted or refused, which is before any byte of a reply is sent.
    pub async fn accepted(&mut self) -> Result<Origin, ApiError> {
        self.wait_for(|log| log.origin.clone()).await
    }

    /// For a request that has been accepted.
    pub fn unenforced(&self) -> Option<Arc<str>> {
        self.log.borrow().unenforced.clone()
    }

    /// Nothing follows [`Event::Done`] or an error.
    pub async fn next(&mut self) -> Result<Event, ApiError> {
        let (position, read_bytes) = (self.position, self.read_bytes);
        let (event, bytes) = self.wait_for(|log| log.event(position, read_bytes)).await?;
        self.position += 1;
        self.read_bytes += bytes;
        Ok(event)
    }

    async fn wait_for<T>(&mut self, find: impl Fn(&EventLog) -> Option<T>) -> Result<T, ApiError> {
        let mut outcome = None;
        let settled = self.log.wait_for(|log| {
            outcome = find(log).map(Ok).or_else(|| log.failure.clone().map(Err));
            outcome.is_some()
        });
        drop(settled.await);
        outcome.unwrap_or_else(|| Err(ApiError::new(ErrorKind::Internal, "the answer was cut short")))
    }
}
