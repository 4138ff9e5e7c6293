//! A model that workers run, and the queue in front of it.

use std::sync::Arc;
use std::time::Duration;

use aloft_checkpoint::{Manifest, Task};
use aloft_policy::fleet::Coverage;
use aloft_policy::{Permit, Queue, Size};
use aloft_registry::Model;
use aloft_text::ModelText;
use aloft_types::model::Speed;
use aloft_types::{ApiError, DeviceTime, ErrorKind, HourlyRate, Named, Request, Usage, Workload};
use aloft_wire::Endpoint;
use parking_lot::Mutex;

use crate::cache;
use crate::dispatch::{Dispatcher, Host, Version};

/// Until a worker has measured a model, budgets reserve as if it ran on a small CPU.
const GUESSED_MULTIPLY_ADDS_PER_SECOND: f64 = 1e11;
/// Sequences. One request to an encoder may hold 2,048.
const DEFAULT_MAX_QUEUE: usize = 256;
const DEFAULT_MAX_ENCODER_QUEUE: usize = 8_192;

/// What the gateway itself reads of a model.
pub struct ModelInfo {
    pub manifest: Manifest,
    pub text: ModelText,
}

pub(crate) struct ServedModel {
    pub(crate) settings: Model,
    pub(crate) version: Arc<Version>,
    pub task: Task,
    pub(crate) text: ModelText,
    pub(crate) vocabulary: usize,
    /// The length of an embedding.
    pub(crate) hidden: usize,
    pub(crate) context: usize,
    /// Changes whenever its files do, or what is made of them.
    pub(crate) identity: String,
    /// The highest of its pools'. `None` if none has a price.
    pub(crate) rate: Option<HourlyRate>,
    pub(crate) dispatcher: Arc<Dispatcher>,
    /// Until a worker has measured it.
    pub(crate) guessed_speed: Speed,
    queue: Mutex<Queue>,
}

impl ServedModel {
    /// `settings` must have a `context`.
    pub(crate) fn new(
        settings: Model,
        ModelInfo { manifest, text }: ModelInfo,
        rate: Option<HourlyRate>,
        dispatcher: &Arc<Dispatcher>,
    ) -> Self {
        let (architecture, context) = (&manifest.architecture, settings.context.unwrap_or_default());
        let guess = Duration::from_secs_f64(architecture.work().per_token as f64 / GUESSED_MULTIPLY_ADDS_PER_SECOND);
        let speed = Speed { per_input_token: guess, per_output_token: guess };
        let usual_queue =
            if architecture.task() == Task::Generate { DEFAULT_MAX_QUEUE } else { DEFAULT_MAX_ENCODER_QUEUE };
        Self {
            version: dispatcher.enlist(&settings, &manifest),
            task: architecture.task(),
            text,
            vocabulary: architecture.vocabulary,
            hidden: architecture.hidden,
            context,
            identity: manifest.identity.clone() + if architecture.is_stretched(context) { " stretched" } else { "" },
            rate,
            dispatcher: Arc::clone(dispatcher),
            guessed_speed: speed,
            queue: Mutex::new(Queue::new(
                &settings.name,
                settings.batch.least().sequences,
                settings.max_queue.unwrap_or(usual_queue),
                speed,
            )),
            settings,
        }
    }

    pub(crate) fn check_endpoint(&self, endpoint: Endpoint) -> Result<(), ApiError> {
        let (kind, own) = match self.task {
            Task::Generate if endpoint.generates() => return Ok(()),
            Task::Generate => ("writes text", Endpoint::Chat),
            Task::Embed => ("makes embeddings", Endpoint::Embeddings),
            Task::Rerank => ("reranks", Endpoint::Rerank),
        };
        let message = format!("`{}` is a model that {kind}; use it at /v1{}", self.name(), own.path());
        (endpoint == own).then_some(()).ok_or_else(|| ApiError::new(ErrorKind::Unsupported, message).at("model"))
    }

    pub(crate) fn cache_key(&self, workload: &str, question: impl serde::Serialize) -> cache::Key {
        let Model { name, precision, kv_precision, tool_format, reasoning, .. } = &self.settings;
        let model =
            (name, &self.identity, precision, kv_precision, self.context, tool_format.map(Named::name), reasoning);
        cache::key(workload, model, question)
    }

    pub(crate) fn coverage(&self) -> Coverage {
        self.dispatcher.coverage(self.version.slot)
    }

    pub(crate) fn has_requests(&self) -> bool {
        !self.queue.lock().is_empty()
    }

    /// Changes whenever the model's answers on `host` could.
    pub(crate) fn fingerprint(&self, host: &Host) -> String {
        let essence = format!("{} {} {}", self.identity, host.hello.arithmetic, self.settings.kv_precision.name());
        let digest = blake3::hash(essence.as_bytes()).to_hex();
        format!("fp_{}_{}_{}", &digest[..12], self.settings.precision.name(), host.hello.kernels.name())
    }

    /// `waited` is how long a request has gone without a worker.
    pub(crate) fn no_worker(&self, waited: Option<Duration>) -> ApiError {
        let coverage = self.coverage();
        let otherwise = if coverage.expected > 0 { "one is starting or reconnecting" } else { "it loads on demand" };
        let waited = waited.map(|time| format!(", and none came within {time:?}")).unwrap_or_default();
        let message =
            format!("no worker has `{}`{waited}: {}", self.name(), coverage.obstacle.as_deref().unwrap_or(otherwise));
        ApiError::retryable(ErrorKind::NoWorker, message)
    }

    pub(crate) fn name(&self) -> &str {
        &self.settings.name
    }

    pub(crate) fn seat(&self, workload: &Workload, request: &Request) -> Result<Seats<'_>, ApiError> {
        let blame = |error: ApiError| match error.kind {
            ErrorKind::InvalidValue => error.at(if request.choices > 1 { "n" } else { request.input.param() }),
            _ => error,
        };
        let coverage = self.coverage();
        let mut queue = self.queue.lock();
        queue.resize(coverage.devices + coverage.expected - coverage.ready, coverage.speed);
        queue.set_batch_sequences(coverage.seats);
        Ok(Seats { queue: &self.queue, permit: queue.enter(workload, request.sequences()).map_err(blame)? })
    }
}

/// A request's place in a model's [`Queue`], until this is dropped.
pub struct Seats<'a> {
    queue: &'a Mutex<Queue>,
    permit: Permit,
}

impl Seats<'_> {
    pub fn weigh(&self, size: Size, wait_limit: Duration) -> Result<Duration, ApiError> {
        self.queue.lock().weigh(self.permit, size, wait_limit)
    }

    pub fn start(&self) {
        self.queue.lock().start(self.permit);
    }

    pub fn learn(&self, usage: &Usage, time: DeviceTime) {
        self.queue.lock().learn(self.permit, usage, time);
    }
}

impl Drop for Seats<'_> {
    fn drop(&mut self) {
        self.queue.lock().leave(self.permit);
    }
}
