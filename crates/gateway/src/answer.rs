//! From a model's name to an answer that has begun: the split, a swap's pause, the cache and the fallback.

use std::sync::Arc;

use aloft_types::{ApiError, ErrorKind};
use aloft_wire::{Envelope, Render};
use tokio::time::timeout;

use crate::Gateway;
use crate::cache::{self, CacheControl, CacheState, Flight, Key, Lookup};
use crate::catalog::{Catalog, Target};
use crate::generate::generate;
use crate::record::Record;
use crate::transcript::{Origin, Reader};
use crate::upstream::forward;

/// An answer that has passed every check. Dropping its last reader cancels it.
pub(crate) struct Begun {
    pub model: String,
    pub reader: Reader,
    pub render: Box<dyn Render>,
    pub cache: CacheState,
    pub origin: Origin,
}

impl Gateway {
    pub(crate) async fn begin(
        &self,
        envelope: &Envelope,
        control: CacheControl,
        record: &Record,
    ) -> Result<Begun, ApiError> {
        let mut target = self.target(&envelope.model).await?;
        loop {
            record.note(|facts| facts.model = Some(target.name().into()));
            // A batch can wait for its own model, and the fallback may charge by the token.
            match (self.ask(&target, envelope, control, record).await, target.fallback()) {
                (Err(error), Some(fallback)) if error.kind.allows_fallback() && !record.is_batch_line() => {
                    // A reload may have taken the fallback away.
                    target = self.target(fallback).await.map_err(|_| error.clone())?;
                    record.start_over(error.kind);
                }
                (outcome, _) => return outcome,
            }
        }
    }

    /// Waits while the model is making way for its successor.
    pub(crate) async fn target(&self, name: &str) -> Result<Target, ApiError> {
        loop {
            let catalog = self.catalog().await?;
            let (held, limit) = match catalog.pick(name)? {
                Target::Served(model) if catalog.held.contains(&model.settings.name) => {
                    (model.settings.name.clone(), model.settings.queue_timeout)
                }
                target => return Ok(target),
            };
            drop(catalog);
            let is_released =
                |catalog: &Option<Arc<Catalog>>| catalog.iter().all(|catalog| !catalog.held.contains(&held));
            if timeout(limit, self.catalog.subscribe().wait_for(is_released)).await.is_err() {
                let message = format!("`{held}` is being replaced, and its successor was not ready within {limit:?}");
                return Err(ApiError::retryable(ErrorKind::NoWorker, message));
            }
        }
    }

    async fn ask(
        &self,
        target: &Target,
        envelope: &Envelope,
        control: CacheControl,
        record: &Record,
    ) -> Result<Begun, ApiError> {
        let workload = &record.tenant().workload.name;
        let (render, (mut reader, cache)): (Box<dyn Render>, _) = match target {
            Target::Served(model) => {
                model.check_endpoint(envelope.endpoint)?;
                let (request, render) = envelope.translate(model.hidden)?;
                let key = request.is_repeatable().then(|| model.cache_key(workload, &request));
                (
                    render,
                    self.join(key, control, record, |flight| {
                        generate(Arc::clone(model), request, envelope.stream, flight, record.clone())
                    }),
                )
            }
            Target::Upstream(own) => {
                let (request, render) = envelope.forward(&own.settings.model)?;
                let key = request.identity.as_ref().map(|question| cache::key(workload, own.identity(), question));
                let start = |flight| forward(Arc::clone(own), request, flight, record.clone());
                (render, self.join(key, control, record, start))
            }
        };
        let origin = reader.accepted().await?;
        let cache = if origin.is_recalled { CacheState::Hit } else { cache };
        record.note(|facts| (facts.cache, facts.worker) = (Some(cache), Some(Arc::clone(&origin.worker))));
        Ok(Begun { model: target.name().into(), reader, render, cache, origin })
    }

    /// Finds the answer, finished or under way, or else has `start` write it in a task of its own.
    fn join<Task>(
        &self,
        key: Option<Key>,
        control: CacheControl,
        record: &Record,
        start: impl FnOnce(Flight) -> Task,
    ) -> (Reader, CacheState)
    where
        Task: Future<Output = ()> + Send + 'static,
    {
        let (state, transcript) = match self.cache.look_up(key, control) {
            Lookup::Found(transcript) => (CacheState::Hit, transcript),
            Lookup::Absent { state, transcript, flight } => {
                tokio::spawn(start(flight));
                (state, transcript)
            }
        };
        record.note(|facts| facts.cache = Some(state));
        (Reader::new(transcript, state == CacheState::Hit, record.clone()), state)
    }
}
