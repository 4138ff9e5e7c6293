//! Finished answers, and those still being generated, by the request that they answer.

use std::collections::HashMap;
use std::sync::Arc;

use aloft_types::{ApiError, Event, Request, Usage};
use moka::policy::EvictionPolicy;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::ServedModel;
use crate::transcript::{Origin, Transcript};

/// The key, the channel and moka's bookkeeping, for each entry.
const ENTRY_OVERHEAD: usize = 1024;

type Key = blake3::Hash;

pub struct ResponseCache {
    /// `None` when the cache is turned off.
    finished: Option<moka::sync::Cache<Key, watch::Receiver<Transcript>>>,
    in_flight: Mutex<HashMap<Key, watch::Sender<Transcript>>>,
}

/// What a request's `Cache-Control` header allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CacheControl {
    Use,
    /// `no-cache`: generate afresh, and keep the result.
    Refresh,
    /// `no-store`: generate afresh, and keep nothing.
    Avoid,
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

pub enum Lookup {
    Found(watch::Receiver<Transcript>),
    /// The caller must generate the answer, into `flight`.
    Absent {
        state: CacheState,
        transcript: watch::Receiver<Transcript>,
        flight: Flight,
    },
}

impl ResponseCache {
    pub fn new(settings: &aloft_registry::Cache) -> Arc<Self> {
        let finished = moka::sync::Cache::builder()
            .max_capacity(settings.bytes)
            .time_to_live(settings.ttl)
            // The default policy may refuse a new answer in favour of older, more popular ones.
            .eviction_policy(EvictionPolicy::lru())
            .weigher(|_, transcript: &watch::Receiver<Transcript>| {
                u32::try_from(transcript.borrow().heap_bytes() + ENTRY_OVERHEAD).unwrap_or(u32::MAX)
            });
        Arc::new(Self { finished: (settings.bytes > 0).then(|| finished.build()), in_flight: Mutex::default() })
    }

    pub fn look_up(
        self: &Arc<Self>,
        workload: &str,
        model: &ServedModel,
        request: &Request,
        control: CacheControl,
    ) -> Lookup {
        let storable = self.finished.is_some() && request.is_repeatable() && control != CacheControl::Avoid;
        let key = storable.then(|| key(workload, model, request));
        let shared_key = key.filter(|_| control == CacheControl::Use);

        let mut in_flight = self.in_flight.lock();
        if let Some(key) = &shared_key {
            let finished = self.finished.as_ref().and_then(|finished| finished.get(key));
            if let Some(transcript) = finished.or_else(|| in_flight.get(key).map(watch::Sender::subscribe)) {
                return Lookup::Found(transcript);
            }
        }
        let (writer, transcript) = watch::channel(Transcript::default());
        in_flight.extend(shared_key.map(|key| (key, writer.clone())));
        let state = if shared_key.is_some() { CacheState::Miss } else { CacheState::Bypass };
        Lookup::Absent { state, transcript, flight: Flight { cache: Arc::clone(self), key, writer } }
    }
}

/// Workloads share nothing: a hit would tell one what another had asked.
fn key(workload: &str, model: &ServedModel, request: &Request) -> Key {
    let identity = (workload, model.name(), &model.identity, model.settings.precision, model.context, request);
    blake3::hash(&serde_json::to_vec(&identity).expect("a request's map keys are strings or integers"))
}

/// The writing end of one answer's transcript.
pub struct Flight {
    cache: Arc<ResponseCache>,
    /// Where the whole answer is to be stored.
    key: Option<Key>,
    writer: watch::Sender<Transcript>,
}

impl Flight {
    pub fn accept(&self, origin: Origin) {
        self.writer.send_modify(|transcript| transcript.origin = Some(origin));
    }

    pub fn write(&self, events: &mut Vec<Event>) {
        if !events.is_empty() {
            self.writer.send_modify(|transcript| transcript.events.append(events));
        }
    }

    pub fn heap_bytes(&self) -> usize {
        self.writer.borrow().heap_bytes()
    }

    /// Completes when the last reader has left. From then on no other can join.
    pub async fn abandoned(&self) {
        loop {
            self.writer.closed().await;
            // Readers join under this lock, so none can slip in between the check and the withdrawal.
            let mut in_flight = self.cache.in_flight.lock();
            if self.writer.is_closed() {
                return self.withdraw(&mut in_flight);
            }
        }
    }

    /// The answer is stored before its readers see it end, so that their next request finds it.
    pub fn finish(self, usage: Usage, is_repeatable: bool) {
        self.writer.send_modify(|transcript| transcript.events.reserve_exact(1));
        if let (Some(finished), Some(key)) = (&self.cache.finished, self.key.filter(|_| is_repeatable)) {
            finished.insert(key, self.writer.subscribe());
            // moka evicts lazily; this keeps it within its size at all times.
            finished.run_pending_tasks();
        }
        self.withdraw(&mut self.cache.in_flight.lock());
        self.write(&mut vec![Event::Done(usage)]);
    }

    pub fn fail(self, error: ApiError) {
        self.withdraw(&mut self.cache.in_flight.lock());
        self.writer.send_modify(|transcript| transcript.failure = Some(error));
    }

    fn withdraw(&self, in_flight: &mut HashMap<Key, watch::Sender<Transcript>>) {
        if let Some(key) = &self.key
            && in_flight.get(key).is_some_and(|listed| listed.same_channel(&self.writer))
        {
            in_flight.remove(key);
        }
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.withdraw(&mut self.cache.in_flight.lock());
    }
}
