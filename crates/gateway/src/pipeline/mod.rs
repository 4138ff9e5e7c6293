//! The path of every request that asks a model for something, from HTTP or from a batch.

mod attempt;
mod generate;
mod reply;

use std::sync::Arc;

use aloft_types::{ApiError, Tags};
use aloft_wire::Envelope;

pub use reply::Reply;

use crate::accounts::WorkloadState;
use crate::backend::{Backend, Prepared};
use crate::cache::{CacheControl, Lookup, ResponseCache};
use crate::catalog::CurrentCatalog;
use crate::metering::{Drafting, RequestMeter};
use crate::resources::Held;
use crate::storage::Storage;
use crate::stream::CacheState;

pub struct Pipeline {
    pub catalog: CurrentCatalog,
    pub cache: Arc<ResponseCache>,
    pub storage: Arc<Storage>,
}

pub struct Incoming {
    pub envelope: Held<Envelope>,
    pub tags: Tags,
    pub cache_control: CacheControl,
    pub may_speculate: bool,
}

impl Pipeline {
    /// Returns once the answer has begun. A request that could not be parsed still counts against the limits.
    pub async fn serve(&self, incoming: Result<Incoming, ApiError>, meter: &RequestMeter) -> Result<Reply, ApiError> {
        let drawn = incoming.as_ref().ok().and_then(|incoming| self.draw(&incoming.envelope.model));
        meter.update(|stats| stats.model = drawn.clone());
        meter.check_limits(incoming.as_ref().ok().map(|incoming| &incoming.tags)).await?;
        let Incoming { mut envelope, tags, cache_control, may_speculate } = incoming?;
        let drafting = Drafting { is_allowed: may_speculate, may_be_remembered: cache_control != CacheControl::Avoid };
        meter.update(|stats| (stats.tags, stats.drafting) = (tags, drafting));
        let workload = &meter.workload().settings.name;
        self.storage.decide_on_storing(&mut envelope.value, workload)?;
        let envelope = Arc::new(self.storage.load_previous(envelope, workload, meter.resources()).await?);

        let mut backend = self.catalog.backend_as_drawn(drawn.as_deref(), &envelope.model).await?;
        loop {
            meter.update(|stats| stats.model = Some(backend.name().into()));
            let error = match self.begin(&backend, &envelope, cache_control, meter).await {
                Ok(reply) => return Ok(reply),
                Err(error) => envelope.rename(error),
            };
            // A batch can wait for its own model, and the fallback may charge by the token.
            let fallback = backend.fallback().filter(|_| error.kind.allows_fallback() && !meter.is_batch_line());
            let Some(fallback) = fallback else { return Err(error) };
            // A reload may have taken the fallback away.
            backend = self.catalog.backend(fallback).await.map_err(|_| error.clone())?;
            meter.fall_back(error.kind);
        }
    }

    /// Finds the answer in the cache, finished or under way, or else has the backend generate it.
    async fn begin(
        &self,
        backend: &Backend,
        envelope: &Arc<Held<Envelope>>,
        cache_control: CacheControl,
        meter: &RequestMeter,
    ) -> Result<Reply, ApiError> {
        let (resources, workload) = (meter.resources(), &meter.workload().settings.name);
        let Prepared { key, render, work } = backend.prepare(envelope, workload, resources.cpu).await?;
        let mut memory = resources.hold_input(work.extra_bytes())?;
        let (cache, log) = match self.cache.look_up(key, cache_control, resources.hold_answer(0)) {
            Lookup::Found(log) => (CacheState::Hit, log),
            Lookup::Absent { state, log, writer } => {
                // A task of its own outlives the client that asked, while others still read.
                tokio::spawn(Box::pin(generate::run(work, writer, meter.clone())));
                (state, log)
            }
        };
        let reply = Reply::begin(envelope, backend.name(), log, cache, render, meter, &self.storage.room).await?;
        // The envelope goes now, and what was made from it takes about half as much.
        memory.force(memory.bytes() + envelope.memory.bytes() / 2);
        meter.update(|stats| stats.input_memory = Some(memory));
        Ok(reply)
    }

    /// It costs nothing, and counts only against the limit on requests.
    pub async fn count_tokens(&self, envelope: Held<Envelope>, workload: &WorkloadState) -> Result<usize, ApiError> {
        let envelope = self.storage.load_previous(envelope, &workload.settings.name, workload.resources()).await?;
        self.catalog.backend(&envelope.model).await?.count_tokens(&Arc::new(envelope), workload).await
    }

    /// A split is drawn once, before the limits, so that even a refusal is booked to the model that it was for.
    fn draw(&self, name: &str) -> Option<String> {
        Some(self.catalog.now().ok()?.draw(name).ok()?.name().into())
    }
}
