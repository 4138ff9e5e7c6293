//! A model that workers run, and the queue in front of it.

use std::sync::Arc;
use std::time::Duration;

use aloft_checkpoint::{AdapterManifest, Manifest};
use aloft_fleet::{Description, Host, SizedModel, Version};
use aloft_policy::Patience;
use aloft_policy::{Admitted, Arrival, Coverage, Permit, Queue, Size};
use aloft_registry::Model;
use aloft_text::{ModelText, Overrides};
use aloft_types::model::Speed;
use aloft_types::protocol::{Adapter, Sequence};
use aloft_types::{
    ApiError, DeviceTime, EngineKind, ErrorKind, HourlyRate, Named, Request, SamplingDefaults, Task, Tools, Usage,
};
use aloft_wire::{Endpoint, Envelope, Render};
use parking_lot::Mutex;

use crate::cache::{CacheKey, cache_key};
use crate::stream::Origin;
use crate::workers::Workers;

/// Until a worker has measured a model, budgets reserve as if it ran on a small CPU.
const GUESSED_MULTIPLY_ADDS_PER_SECOND: f64 = 1e11;

/// A request in aloft's own terms, and how to write its reply.
type Translated = (Request, Box<dyn Render>);

/// What the gateway itself reads of a model. Models with the same files share one.
pub struct ModelInfo {
    pub manifest: Manifest,
    /// `None` for a model whose requests only its managed engine can render.
    pub text: Option<ModelText>,
    pub draft: Option<Manifest>,
}

impl ModelInfo {
    /// The settings that its text depends on, beside its files.
    pub fn overrides(model: &Model) -> Overrides<'_> {
        Overrides {
            tool_format: model.tool_format,
            reasoning: model.reasoning,
            chat_template: model.chat_template.as_ref().map(|file| (&*file.path, &*file.source)),
            generation_config: model.generation_config,
        }
    }
}

pub struct NativeModel {
    /// With its `context`.
    pub settings: Model,
    pub version: Arc<Version>,
    pub adapter: Option<Arc<Adapter>>,
    task: Task,
    info: Arc<ModelInfo>,
    pub vocabulary: usize,
    /// The operator's, and then the model's own.
    pub sampling: SamplingDefaults,
    /// The highest of its pools'. `None` if none has a price.
    pub rate: Option<HourlyRate>,
    pub workers: Arc<Workers>,
    /// Until a worker has measured it.
    pub guessed_speed: Speed,
    /// Changes whenever its files do, or what is made of them.
    identity: String,
    /// A base and its adapters share one.
    queue: Arc<Mutex<Queue>>,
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
        let SizedModel { settings, description, needs, .. } = model;
        let (multiply_adds, vocabulary, is_stretched) = match &description {
            Description::Architecture(known) => (known.work().per_token, known.vocabulary, known.is_stretched(context)),
            Description::Outline(outline) => (outline.weights_bytes / 2, outline.known_vocabulary.unwrap_or(0), false),
        };
        let guess = Duration::from_secs_f64(multiply_adds.max(1) as f64 / GUESSED_MULTIPLY_ADDS_PER_SECOND);
        // An engine's flags can change its answers.
        let engine = settings.engine.as_ref().map(|engine| format!(" {engine:?}")).unwrap_or_default();
        let (template, sampling) = (template_identity(&settings), sampling_defaults(&settings, &info));
        let guessed_speed = Speed { per_input_token: guess, per_output_token: guess };
        let queue = Queue::new(&settings.name, version.slot, settings.max_queue, needs.is_encoder, guessed_speed);
        Self {
            settings,
            version,
            adapter: None,
            task: description.task(),
            vocabulary,
            sampling,
            rate,
            workers: Arc::clone(workers),
            guessed_speed,
            identity: info.manifest.identity.clone()
                + if is_stretched { " stretched" } else { "" }
                + &engine
                + &template,
            info,
            queue: Arc::new(Mutex::new(queue)),
        }
    }

    /// An adapter on this model. `settings` and `info` are the adapter's own.
    pub fn with_adapter(&self, settings: &Model, info: Arc<ModelInfo>, manifest: AdapterManifest) -> Self {
        let AdapterManifest { files, identity, bytes, .. } = manifest;
        let budget_bytes = self.settings.adapter_bytes.unwrap_or(bytes);
        let adapter = Arc::new(Adapter { id: identity.into(), files, bytes, budget_bytes });
        self.workers.adapters.add(&adapter);
        Self {
            settings: Model { context: self.settings.context, ..settings.clone() },
            version: Arc::clone(&self.version),
            identity: format!("{} {}{}", self.identity, adapter.id, template_identity(settings)),
            adapter: Some(adapter),
            sampling: sampling_defaults(settings, &info),
            info,
            workers: Arc::clone(&self.workers),
            queue: Arc::clone(&self.queue),
            ..*self
        }
    }

    /// It takes over the queue of an `earlier` model with the same version, if no setting of that queue differs.
    #[must_use]
    pub fn with_queue_of(self, earlier: &Self) -> Self {
        let is_alike =
            (earlier.version.slot, earlier.settings.max_queue) == (self.version.slot, self.settings.max_queue);
        if is_alike { Self { queue: Arc::clone(&earlier.queue), ..self } } else { self }
    }

    pub fn name(&self) -> &str {
        &self.settings.name
    }

    pub fn engine(&self) -> Option<EngineKind> {
        self.settings.engine.as_ref().map(|engine| engine.settings.kind)
    }

    pub fn context(&self) -> usize {
        self.version.context()
    }

    /// False for a model whose requests only its managed engine can render.
    pub fn has_text(&self) -> bool {
        self.info.text.is_some()
    }

    /// For a model that [`Self::has_text`], as when [`Self::translate`] has returned a request.
    pub(super) fn text(&self) -> &ModelText {
        self.info.text.as_ref().expect("only a model with known text has requests to tokenize")
    }

    /// `None` for a request that the model's managed engine must render.
    pub fn translate(&self, envelope: &Envelope) -> Result<Option<Translated>, ApiError> {
        self.check_endpoint(envelope.endpoint)?;
        match &self.version.model.description {
            Description::Architecture(architecture) => envelope.translate(architecture.embedding_width()).map(Some),
            Description::Outline(_) if self.info.text.is_none() => Ok(None),
            Description::Outline(_) => {
                Ok(Some(envelope.translate(0)?).filter(|(request, _)| self.takes_tokens(request)))
            }
        }
    }

    pub(super) fn blank_sequence(&self) -> Sequence {
        Sequence { model: self.version.id.clone(), adapter: self.adapter.clone(), ..Sequence::greedy(0, &[], 0) }
    }

    pub fn cache_key(&self, workload: &str, question: impl serde::Serialize) -> CacheKey {
        let Model { name, precision, kv_precision, tool_format, reasoning, .. } = &self.settings;
        let model = (
            name,
            &self.identity,
            precision,
            kv_precision,
            self.version.model.context(),
            tool_format.map(Named::name),
            reasoning,
        );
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
        let kernels = self.engine().map_or(host.hello.kernels.name(), EngineKind::name);
        format!("fp_{}_{}_{kernels}", &digest[..12], self.settings.precision.name())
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

    /// `field` is the one to blame if it has too many sequences.
    pub fn enter_queue(&self, arrival: &Arrival, field: &str) -> Result<QueuePermit<'_>, ApiError> {
        let name_field = |error: ApiError| match error.kind {
            ErrorKind::InvalidValue => error.at(field),
            _ => error,
        };
        let coverage = self.coverage();
        let permit = self.queue.lock().enter(&coverage, arrival).map_err(name_field)?;
        Ok(QueuePermit { queue: &self.queue, permit })
    }

    /// Whether its engine's API for tokens can do all that the request asks.
    fn takes_tokens(&self, request: &Request) -> bool {
        let no_tools = Tools::default();
        let tools = request.conversation().map_or(&no_tools, |chat| &chat.tools);
        let (has_grammar, has_logprobs) =
            (aloft_grammar::is_needed(&request.format, tools), request.logprobs.is_some());
        let scores_prompt = (request.echo && has_logprobs) || request.max_tokens == Some(0);
        match self.engine() {
            None => true,
            Some(EngineKind::Vllm) => !scores_prompt,
            Some(EngineKind::Sglang) => !(scores_prompt || has_grammar),
            Some(EngineKind::LlamaServer) => !(scores_prompt || has_grammar || has_logprobs || request.min_tokens > 0),
        }
    }

    fn check_endpoint(&self, endpoint: Endpoint) -> Result<(), ApiError> {
        let (kind, own) = match self.task {
            Task::Generate if endpoint.generates() => return Ok(()),
            // A config does not always show which of the two an engine's model does, so the engine is left to refuse.
            Task::Embed | Task::Rerank if self.engine().is_some() && !endpoint.generates() => return Ok(()),
            Task::Generate => ("writes text", Endpoint::Chat),
            Task::Embed => ("makes embeddings", Endpoint::Embeddings),
            Task::Rerank => ("reranks", Endpoint::Rerank),
        };
        let message = format!("`{}` is a model that {kind}; use it at /v1{}", self.name(), own.path());
        (endpoint == own).then_some(()).ok_or_else(|| ApiError::new(ErrorKind::Unsupported, message).at("model"))
    }
}

fn template_identity(settings: &Model) -> String {
    let file = settings.chat_template.as_ref();
    file.map(|file| format!(" {}", blake3::hash(file.source.as_bytes()))).unwrap_or_default()
}

fn sampling_defaults(settings: &Model, info: &ModelInfo) -> SamplingDefaults {
    let own = info.text.as_ref().map(ModelText::sampling_defaults);
    own.map_or_else(|| settings.sampling.clone(), |own| settings.sampling.or(own))
}

impl QueuePermit<'_> {
    pub fn admit(&self, size: Size, patience: Patience) -> Result<Admitted, ApiError> {
        self.queue.lock().admit(self.permit, size, patience)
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
