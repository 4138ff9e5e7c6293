//! A model that workers run, and the queue in front of it.

use std::sync::Arc;
use std::time::Duration;

use aloft_checkpoint::{Manifest, Task};
use aloft_fleet::{Host, SizedModel, Version};
use aloft_policy::{Admitted, Arrival, Coverage, Permit, Queue, Size};
use aloft_registry::Model;
use aloft_text::ModelText;
use aloft_types::model::Speed;
use aloft_types::{ApiError, DeviceTime, ErrorKind, HourlyRate, Named, Request, Usage};
use aloft_wire::{Endpoint, Envelope, Render};
use parking_lot::Mutex;

use crate::cache::{CacheKey, cache_key};
use crate::stream::Origin;
use crate::workers::Workers;

/// Until a worker has measured a model, budgets reserve as if it ran on a small CPU.
const GUESSED_MULTIPLY_ADDS_PER_SECOND: f64 = 1e11;

/// What the gateway itself reads of a model. Models with the same files share one.
pub struct ModelInfo {
    pub manifest: Manifest,
    pub text: ModelText,
}

pub struct NativeModel {
    /// With its `context`.
    pub settings: Model,
    pub version: Arc<Version>,
    pub task: Task,
    info: Arc<ModelInfo>,
    pub vocabulary: usize,
    pub context: usize,
    /// The highest of its pools'. `None` if none has a price.
    pub rate: Option<HourlyRate>,
    pub workers: Arc<Workers>,
    /// Until a worker has measured it.
    pub guessed_speed: Speed,
    /// Changes whenever its files do, or what is made of them.
    identity: String,
    queue: Mutex<Queue>,
}

/// A request's place in a model's [`Queue`], until this is dropped.
pub struct QueuePermit<'a> {
    queue: &'a Mutex<Queue>,
    permit: Permit,
}

impl NativeModel {
    pub fn new(
        model: SizedModel,
        version: Arc<Version>,
        info: Arc<ModelInfo>,
        rate: Option<HourlyRate>,
        workers: &Arc<Workers>,
    ) -> Self {
        let context = model.context();
        let SizedModel { settings, architecture, needs } = model;
        let guess = Duration::from_secs_f64(architecture.work().per_token as f64 / GUESSED_MULTIPLY_ADDS_PER_SECOND);
        let guessed_speed = Speed { per_input_token: guess, per_output_token: guess };
        let queue = Queue::new(&settings.name, version.slot, settings.max_queue, needs.is_encoder, guessed_speed);
        Self {
            settings,
            version,
            task: architecture.task(),
            vocabulary: architecture.vocabulary,
            context,
            rate,
            workers: Arc::clone(workers),
            guessed_speed,
            identity: info.manifest.identity.clone()
                + if architecture.is_stretched(context) { " stretched" } else { "" },
            info,
            queue: Mutex::new(queue),
        }
    }

    pub fn name(&self) -> &str {
        &self.settings.name
    }

    pub fn text(&self) -> &ModelText {
        &self.info.text
    }

    pub fn translate(&self, envelope: &Envelope) -> Result<(Request, Box<dyn Render>), ApiError> {
        self.check_endpoint(envelope.endpoint)?;
        envelope.translate(self.version.model.architecture.hidden)
    }

    pub fn cache_key(&self, workload: &str, question: impl serde::Serialize) -> CacheKey {
        let Model { name, precision, kv_precision, tool_format, reasoning, .. } = &self.settings;
        let model =
            (name, &self.identity, precision, kv_precision, self.context, tool_format.map(Named::name), reasoning);
        cache_key(workload, model, question)
    }

    pub fn coverage(&self) -> Coverage {
        self.workers.control.coverage(self.version.slot)
    }

    pub fn has_requests(&self) -> bool {
        !self.queue.lock().is_empty()
    }

    /// Changes whenever the model's answers on `host` could.
    pub fn fingerprint(&self, host: &Host) -> String {
        let essence = format!("{} {} {}", self.identity, host.hello.arithmetic, self.settings.kv_precision.name());
        let digest = blake3::hash(essence.as_bytes()).to_hex();
        format!("fp_{}_{}_{}", &digest[..12], self.settings.precision.name(), host.hello.kernels.name())
    }

    pub fn origin(&self, host: &Host) -> Origin {
        Origin { worker: Arc::clone(&host.id), fingerprint: Some(self.fingerprint(host)), is_cached: false }
    }

    /// `waited` is how long a request has gone without a worker.
    pub fn no_worker(&self, waited: Option<Duration>) -> ApiError {
        let coverage = self.coverage();
        let otherwise = match coverage {
            Coverage { ready: 1.., .. } => "none of its replicas has the memory or the capabilities for this request",
            Coverage { expected: 1.., .. } => "one is starting or reconnecting",
            _ => "it loads on demand",
        };
        let waited = waited.map(|time| format!(", and none came within {time:?}")).unwrap_or_default();
        let message =
            format!("no worker has `{}`{waited}: {}", self.name(), coverage.obstacle.as_deref().unwrap_or(otherwise));
        ApiError::retryable(ErrorKind::NoWorker, message)
    }

    /// `request` is for naming the field at fault.
    pub fn enter_queue(&self, arrival: &Arrival, request: &Request) -> Result<QueuePermit<'_>, ApiError> {
        let name_field = |error: ApiError| match error.kind {
            ErrorKind::InvalidValue => error.at(if request.choices > 1 { "n" } else { request.input.param() }),
            _ => error,
        };
        let coverage = self.coverage();
        let permit = self.queue.lock().enter(&coverage, arrival).map_err(name_field)?;
        Ok(QueuePermit { queue: &self.queue, permit })
    }

    fn check_endpoint(&self, endpoint: Endpoint) -> Result<(), ApiError> {
        let (kind, own) = match self.task {
            Task::Generate if endpoint.generates() => return Ok(()),
            Task::Generate => ("writes text", Endpoint::Chat),
            Task::Embed => ("makes embeddings", Endpoint::Embeddings),
            Task::Rerank => ("reranks", Endpoint::Rerank),
        };
        let message = format!("`{}` is a model that {kind}; use it at /v1{}", self.name(), own.path());
        (endpoint == own).then_some(()).ok_or_else(|| ApiError::new(ErrorKind::Unsupported, message).at("model"))
    }
}

impl QueuePermit<'_> {
    pub fn admit(&self, size: Size, wait_limit: Duration) -> Result<Admitted, ApiError> {
        self.queue.lock().admit(self.permit, size, wait_limit)
    }

    pub fn start(&self) {
        self.queue.lock().start(self.permit);
    }

    pub fn learn(&self, usage: &Usage, time: DeviceTime) {
        self.queue.lock().learn(self.permit, usage, time);
    }
}

impl Drop for QueuePermit<'_> {
    fn drop(&mut self) {
        self.queue.lock().leave(self.permit);
    }
}
