//! An answer as a log of events, written once and read by any number of clients at their own pace.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use aloft_types::{ApiError, Candidate, ErrorKind, Event, TokenLogprob};
use tokio::sync::watch;

/// What the allocator adds to each small allocation.
const ALLOCATION_OVERHEAD: usize = 16;

#[derive(Default)]
pub struct EventLog {
    /// Set once the request has passed every check, and is with a worker.
    pub origin: Option<Origin>,
    /// A whole answer ends in [`Event::Done`].
    pub events: VecDeque<Event>,
    /// Those before `events`.
    forgotten: usize,
    /// How far the latest reader has come.
    read: AtomicUsize,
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
    /// Only for an answer that no second client can come to read.
    pub fn forget_what_was_read(&mut self) {
        let read = *self.read.get_mut();
        self.events.drain(..read - std::mem::replace(&mut self.forgotten, read));
    }

    fn event(&self, position: usize) -> Option<Event> {
        let event = self.events.get(position - self.forgotten)?;
        self.read.store(position + 1, Relaxed);
        Some(event.clone())
    }

    /// Tokens' bytes are the vocabulary's, and are not counted.
    pub fn heap_bytes(&self) -> usize {
        let token = |token: &TokenLogprob| {
            size_of::<TokenLogprob>() + token.top.capacity() * size_of::<Candidate>() + ALLOCATION_OVERHEAD
        };
        let contents = self.events.iter().map(|event| match event {
            Event::Delta { delta, .. } => {
                delta.text.capacity() + ALLOCATION_OVERHEAD + delta.logprobs.iter().map(token).sum::<usize>()
            }
            Event::Vector { values, .. } => size_of_val(&**values) + ALLOCATION_OVERHEAD,
            Event::Passthrough(part) => part.len() + ALLOCATION_OVERHEAD,
            Event::Finish { .. } | Event::Done(_) => 0,
        });
        self.events.capacity() * size_of::<Event>() + contents.sum::<usize>()
    }
}

/// One client's place in a log.
pub struct EventReader {
    log: watch::Receiver<EventLog>,
    position: usize,
}

impl EventReader {
    pub fn new(log: watch::Receiver<EventLog>) -> Self {
        Self { log, position: 0 }
    }

    /// Waits until the request is accepted or refused, which is before any byte of a reply is sent.
    pub async fn accepted(&mut self) -> Result<Origin, ApiError> {
        self.wait_for(|log| log.origin.clone()).await
    }

    /// Nothing follows [`Event::Done`] or an error.
    pub async fn next(&mut self) -> Result<Event, ApiError> {
        let position = self.position;
        let event = self.wait_for(|log| log.event(position)).await?;
        self.position += 1;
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
