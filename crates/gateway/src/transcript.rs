//! An answer as a log of events, written once and read by any number of clients at their own pace.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use aloft_types::{ApiError, Candidate, ErrorKind, Event, TokenLogprob};
use tokio::sync::watch;

use crate::dispatch::Host;
use crate::record::Record;
use crate::served::ServedModel;

/// What the allocator adds to each small allocation.
const ALLOCATION_OVERHEAD: usize = 16;

#[derive(Default)]
pub struct Transcript {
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
    pub is_recalled: bool,
}

impl Origin {
    pub(crate) fn of(model: &ServedModel, host: &Host) -> Self {
        Self { worker: Arc::clone(&host.id), fingerprint: Some(model.fingerprint(host)), is_recalled: false }
    }
}

impl Transcript {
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

    /// Token spellings are the vocabulary's, and are not counted.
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

/// One client's place in a transcript.
pub struct Reader {
    transcript: watch::Receiver<Transcript>,
    position: usize,
    /// The answer was generated for another request, which paid for it.
    reused: bool,
    record: Record,
}

impl Reader {
    pub fn new(transcript: watch::Receiver<Transcript>, reused: bool, record: Record) -> Self {
        Self { transcript, position: 0, reused, record }
    }

    /// Waits until the request is accepted or refused, which is before any byte of a reply is sent.
    pub async fn accepted(&mut self) -> Result<Origin, ApiError> {
        self.wait_for(|transcript| transcript.origin.clone()).await
    }

    /// Nothing follows [`Event::Done`] or an error.
    pub async fn next(&mut self) -> Result<Event, ApiError> {
        let position = self.position;
        let mut event = self.wait_for(|transcript| transcript.event(position)).await?;
        self.position += 1;
        if self.reused && position == 0 {
            self.record.note_first_token();
        }
        if let Event::Done(usage) = &mut event {
            if self.reused {
                self.record.note(|facts| facts.saved = usage.cost.unwrap_or_default());
                *usage = usage.reused();
            }
            self.record.note(|facts| (facts.usage, facts.outcome) = (Some(*usage), Some(Ok(()))));
        }
        Ok(event)
    }

    async fn wait_for<T>(&mut self, find: impl Fn(&Transcript) -> Option<T>) -> Result<T, ApiError> {
        let mut outcome = None;
        let settled = self.transcript.wait_for(|transcript| {
            outcome = find(transcript).map(Ok).or_else(|| transcript.failure.clone().map(Err));
            outcome.is_some()
        });
        drop(settled.await);
        let outcome = outcome.unwrap_or_else(|| Err(ApiError::new(ErrorKind::Internal, "the answer was cut short")));
        outcome.inspect_err(|error| self.record.note_failure(error))
    }
}
