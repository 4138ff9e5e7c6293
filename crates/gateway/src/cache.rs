//! Finished answers, and those still being generated, by the request that they answer; and encoders' vectors,
//! by their own inputs.

use std::collections::HashMap;
use std::sync::Arc;

use aloft_types::{ApiError, Event, NanoUsd, Usage};
use moka::policy::EvictionPolicy;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{Notify, SetOnce, watch};

use crate::resources::Hold;
use crate::stream::{CacheState, EventLog, Origin};

/// The key, the channel and moka's bookkeeping, for each entry.
const ENTRY_OVERHEAD: usize = 1024;

pub type CacheKey = blake3::Hash;

pub struct ResponseCache {
    /// `None` when the cache is turned off.
    finished: Option<moka::sync::Cache<CacheKey, Finished>>,
    in_flight: Mutex<HashMap<CacheKey, watch::Sender<EventLog>>>,
}

#[derive(Clone)]
enum Finished {
    Answer(watch::Receiver<EventLog>),
    Vector(Arc<KnownVector>),
}

pub struct KnownVector {
    pub values: Arc<[f32]>,
    pub cost: NanoUsd,
    pub origin: Origin,
}

/// What a request's `Cache-Control` header allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CacheControl {
    Use,
    /// `no-cache`: generate afresh, and keep the result.
    Refresh,
    /// `no-store`: generate afresh, and keep nothing.
    Avoid,
    /// For a batch: take a finished answer, but push no live one out, and keep no live request waiting.
    Peek,
}

pub enum Lookup {
    Found(watch::Receiver<EventLog>),
    /// The caller must generate the answer, into `writer`.
    Absent {
        state: CacheState,
        log: watch::Receiver<EventLog>,
        writer: EventWriter,
    },
}

impl ResponseCache {
    pub fn new(settings: &aloft_registry::Cache) -> Arc<Self> {
        let finished = moka::sync::Cache::builder()
            .max_capacity(settings.bytes)
            .time_to_live(settings.ttl)
            // The default policy may refuse a new answer in favour of older, more popular ones.
            .eviction_policy(EvictionPolicy::lru())
            .weigher(|_, finished: &Finished| {
                let bytes = match finished {
                    Finished::Answer(log) => log.borrow().heap_bytes(),
                    Finished::Vector(known) => size_of_val(&*known.values),
                };
                u32::try_from(bytes + ENTRY_OVERHEAD).unwrap_or(u32::MAX)
            });
        Arc::new(Self { finished: (settings.bytes > 0).then(|| finished.build()), in_flight: Mutex::default() })
    }

    /// `key` is `None` for a request that would not get the same answer again. `memory` is to count a new log.
    pub fn look_up(self: &Arc<Self>, key: Option<CacheKey>, control: CacheControl, memory: Hold) -> Lookup {
        let key = key.filter(|_| self.finished.is_some() && control != CacheControl::Avoid);
        let sought = key.filter(|_| control != CacheControl::Refresh);
        let key = key.filter(|_| control != CacheControl::Peek);
        let shared_key = key.and(sought);

        let mut in_flight = self.in_flight.lock();
        if let Some(Finished::Answer(log)) = sought.and_then(|key| self.finished.as_ref()?.get(&key)) {
            return Lookup::Found(log);
        } else if let Some(writer) = shared_key.and_then(|key| in_flight.get(&key)) {
            return Lookup::Found(writer.subscribe());
        }
        let (writer, log) = watch::channel(EventLog::default());
        in_flight.extend(shared_key.map(|key| (key, writer.clone())));
        let state = if sought.is_some() { CacheState::Miss } else { CacheState::Bypass };
        let writer = EventWriter {
            cache: Arc::clone(self),
            key,
            may_look_up: sought.is_some(),
            log: writer,
            memory: Mutex::new(memory),
            overflow: SetOnce::new(),
        };
        Lookup::Absent { state, log, writer }
    }
}

/// Workloads share nothing: a hit would tell one what another had asked.
pub fn cache_key(workload: &str, model: impl Serialize, question: impl Serialize) -> CacheKey {
    blake3::hash(
        &serde_json::to_vec(&(workload, model, question)).expect("a request's map keys are strings or integers"),
    )
}

/// The writing end of one answer's log.
pub struct EventWriter {
    cache: Arc<ResponseCache>,
    /// Where the whole answer is to be stored.
    key: Option<CacheKey>,
    may_look_up: bool,
    log: watch::Sender<EventLog>,
    memory: Mutex<Hold>,
    /// Set once the log has outgrown its workload's share of memory.
    overflow: SetOnce<Box<ApiError>>,
}

impl EventWriter {
    /// Only the first call counts.
    pub fn accept(&self, origin: Origin) {
        self.log.send_modify(|log| _ = log.origin.get_or_insert(origin));
    }

    /// It comes before [`Self::accept`].
    pub fn note_unenforced(&self, header: Option<Arc<str>>) {
        if header.is_some() {
            self.log.send_modify(|log| log.unenforced = header);
        }
    }

    pub fn write(&self, events: &mut Vec<Event>) {
        if !events.is_empty() {
            self.log.send_modify(|log| {
                if self.key.is_none() {
                    log.forget_what_was_read();
                }
                log.append(events.drain(..));
                self.count(log.heap_bytes());
            });
        }
    }

    /// Completes when the foremost reader is not far behind.
    pub async fn caught_up(&self) {
        while let Some(caught_up) = self.backlog() {
            caught_up.notified().await;
        }
    }

    pub fn backlog(&self) -> Option<Arc<Notify>> {
        self.log.borrow().backlog()
    }

    /// Completes if the answer must end, because it has outgrown its workload's share of memory.
    pub async fn overflowed(&self) -> ApiError {
        ApiError::clone(self.overflow.wait().await)
    }

    pub fn look_up_vector(&self, key: &CacheKey) -> Option<Arc<KnownVector>> {
        match self.cache.finished.as_ref().filter(|_| self.may_look_up)?.get(key)? {
            Finished::Vector(known) => Some(known),
            Finished::Answer(_) => None,
        }
    }

    pub fn keep_vectors(&self, vectors: impl Iterator<Item = (CacheKey, KnownVector)>) {
        self.store(vectors.map(|(key, known)| (key, Finished::Vector(known.into()))));
    }

    /// For the log to go on counting after its writer has gone.
    pub fn take_memory(&mut self) -> Hold {
        let memory = self.memory.get_mut();
        std::mem::replace(memory, memory.another())
    }

    /// Completes when the last reader has left. From then on no other can join.
    pub async fn abandoned(&self) {
        loop {
            self.log.closed().await;
            // Readers join under this lock, so none can slip in between the check and the withdrawal.
            let mut in_flight = self.cache.in_flight.lock();
            if self.log.is_closed() {
                return self.withdraw(&mut in_flight);
            }
        }
    }

    /// The answer is stored before its readers see it end, so that their next request finds it.
    pub fn finish(self, usage: Usage, is_storable: bool) {
        if let Some(key) = self.key.filter(|_| is_storable) {
            self.log.send_modify(EventLog::trim);
            self.store(std::iter::once((key, Finished::Answer(self.log.subscribe()))));
        }
        self.withdraw(&mut self.cache.in_flight.lock());
        self.log.send_modify(|log| log.append(std::iter::once(Event::Done(usage))));
    }

    pub fn fail(self, error: ApiError) {
        self.withdraw(&mut self.cache.in_flight.lock());
        self.log.send_modify(|log| log.failure = Some(error));
    }

    fn count(&self, bytes: usize) {
        let mut memory = self.memory.lock();
        if let Err(error) = memory.resize(bytes) {
            memory.force(bytes);
            let _ = self.overflow.set(error.into());
        }
    }

    fn store(&self, entries: impl Iterator<Item = (CacheKey, Finished)>) {
        if let Some(finished) = self.cache.finished.as_ref().filter(|_| self.key.is_some()) {
            entries.for_each(|(key, entry)| finished.insert(key, entry));
            // moka evicts lazily; this keeps it within its size at all times.
            finished.run_pending_tasks();
        }
    }

    fn withdraw(&self, in_flight: &mut HashMap<CacheKey, watch::Sender<EventLog>>) {
        if let Some(key) = &self.key
            && in_flight.get(key).is_some_and(|listed| listed.same_channel(&self.log))
        {
            in_flight.remove(key);
        }
    }
}

impl Drop for EventWriter {
    fn drop(&mut self) {
        self.withdraw(&mut self.cache.in_flight.lock());
    }
}
