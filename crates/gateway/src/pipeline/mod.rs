//! The path of every request that asks a model for something, from HTTP or from a batch.

mod attempt;
mod generate;
mod reply;

use std::sync::Arc;

use aloft_types::{ApiError, Tags, Workload};
use aloft_wire::Envelope;

pub use reply::Reply;

use crate::accounts::WorkloadState;
use crate::backend::{Backend, Prepared};
use crate::cache::{CacheControl, Lookup, ResponseCache};
use crate::catalog::{CurrentCatalog, is_fault};
use crate::metering::{Drafting, RequestMeter};
use crate::resources::Held;
use crate::storage::Storage;
use crate::stream::CacheState;
use crate::telemetry::Notifier;

pub struct Pipeline {
    pub catalog: CurrentCatalog,
    pub cache: Arc<ResponseCache>,
    pub storage: Arc<Storage>,
    pub notifier: Notifier,
}

/// The model that a request's name stands for this time, and the split that dealt it.
struct Drawn {
    model: String,
    split: Option<String>,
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
        let settings = &meter.workload().settings;
        // It is drawn before the limits, so that even a refusal is booked to the model that it was for.
        let user = incoming.as_ref().ok().and_then(|incoming| incoming.envelope.user());
        let drawn = incoming
            .as_ref()
            .ok()
            .and_then(|incoming| self.draw(&incoming.envelope.model, settings, user.as_deref(), &[]));
        meter.update(|stats| {
            stats.model = drawn.as_ref().map(|drawn| drawn.model.clone());
            stats.split = drawn.as_ref().and_then(|drawn| drawn.split.clone());
            stats.user.clone_from(&user);
        });
        meter.check_limits(incoming.as_ref().ok().map(|incoming| &incoming.tags)).await?;
        let Incoming { mut envelope, tags, cache_control, may_speculate } = incoming?;
        let drafting = Drafting { is_allowed: may_speculate, may_be_remembered: cache_control != CacheControl::Avoid };
        meter.update(|stats| (stats.tags, stats.drafting) = (tags, drafting));
        self.catalog.get().await?.check_access(&envelope.model, settings)?;
        let workload = &settings.name;
        self.storage.decide_on_storing(&mut envelope.value, workload)?;
        let envelope = Arc::new(self.storage.load_previous(envelope, workload, meter.resources()).await?);

        let (model, split) = drawn.map_or((None, None), |drawn| (Some(drawn.model), drawn.split));
        let mut backend = self.catalog.backend_as_drawn(model.as_deref(), &envelope.model).await?;
        let (mut tried, mut dealt_by) = (Vec::new(), split.as_deref());
        loop {
            meter.update(|stats| stats.model = Some(backend.name().into()));
            let outcome = self.begin(&backend, &envelope, cache_control, meter).await;
            if let Some(split) = dealt_by.take() {
                self.record_on_arm(split, backend.name(), &outcome);
            }
            let error = match outcome {
                Ok(reply) => return Ok(reply),
                Err(error) => envelope.rename(error),
            };
            tried.push(backend.name().to_owned());
            // A batch can wait for its own model, and the fallback may charge by the token.
            let fallback = backend.fallback().filter(|_| error.kind.allows_fallback() && !meter.is_batch_line());
            let mut next = fallback.map(String::from);
            if next.is_none() && split.is_some() && is_fault(error.kind) {
                next = self
                    .draw(&envelope.model, settings, user.as_deref(), &tried)
                    .filter(|drawn| drawn.split == split)
                    .map(|drawn| drawn.model);
                dealt_by = split.as_deref();
            }
            let Some(next) = next else { return Err(error) };
            // A reload may have taken it away.
            backend = self.catalog.backend(&next).await.map_err(|_| error.clone())?;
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
        self.catalog.get().await?.check_access(&envelope.model, &workload.settings)?;
        let envelope = self.storage.load_previous(envelope, &workload.settings.name, workload.resources()).await?;
        self.catalog.backend(&envelope.model).await?.count_tokens(&Arc::new(envelope), workload).await
    }

    /// `None` for a name that the workload has no model for, and for a split that has no arm but those `tried`.
    fn draw(&self, name: &str, workload: &Workload, user: Option<&str>, tried: &[String]) -> Option<Drawn> {
        let catalog = self.catalog.now().ok()?;
        catalog.check_access(name, workload).ok()?;
        Some(match catalog.split(name) {
            Some(split) => {
                Drawn { model: catalog.arms.deal(split, user, tried)?.into(), split: Some(split.name.clone()) }
            }
            None => Drawn { model: catalog.draw(name).ok()?.name().into(), split: None },
        })
    }

    /// An answer from the cache says nothing of its arm.
    fn record_on_arm(&self, split: &str, arm: &str, outcome: &Result<Reply, ApiError>) {
        let is_cached = outcome.as_ref().is_ok_and(|reply| reply.cache == CacheState::Hit);
        if !is_cached
            && let Ok(catalog) = self.catalog.now()
            && let Some(news) = catalog.arms.record(split, arm, outcome.as_ref().err())
        {
            self.notifier.send(&news);
        }
    }
}
