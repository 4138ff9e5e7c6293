//! The models on offer, the queue in front of each, and the fleet behind them all.

use std::sync::Arc;
use std::time::Duration;

use aloft_checkpoint::Manifest;
use aloft_policy::{Queue, Size, Ticket};
use aloft_text::ModelText;
use aloft_types::model::Speed;
use aloft_types::protocol::{Command, Hello};
use aloft_types::{ApiError, DeviceTime, ErrorKind, HourlyRate, Named, Request, Usage, Workload};
use parking_lot::Mutex;

use crate::dispatch::{Dispatcher, Host, Session};

/// Until a worker has measured a model, budgets reserve as if it ran on a small CPU.
const GUESSED_MULTIPLY_ADDS_PER_SECOND: f64 = 1e11;

/// What the gateway itself reads of a model.
pub struct Described {
    pub manifest: Manifest,
    pub text: ModelText,
}

pub(crate) struct ServedModel {
    pub(crate) settings: aloft_registry::Model,
    /// Its place in the registry.
    pub(crate) index: usize,
    pub(crate) text: ModelText,
    pub(crate) vocabulary: usize,
    pub(crate) context: usize,
    /// Changes whenever its files do.
    pub(crate) identity: String,
    /// The highest of its pools'. `None` if none has a price.
    pub(crate) rate: Option<HourlyRate>,
    pub(crate) dispatcher: Arc<Dispatcher>,
    queue: Mutex<Queue>,
}

impl ServedModel {
    pub(crate) fn new(
        (index, settings): (usize, &aloft_registry::Model),
        Described { manifest, text }: Described,
        context: usize,
        dispatcher: &Arc<Dispatcher>,
    ) -> Self {
        let guess =
            Duration::from_secs_f64(manifest.architecture.work().per_token as f64 / GUESSED_MULTIPLY_ADDS_PER_SECOND);
        let speed = Speed { per_input_token: guess, per_output_token: guess };
        let pools = dispatcher.pools().iter().filter(|pool| settings.may_run_on(pool));
        Self {
            settings: settings.clone(),
            index,
            text,
            vocabulary: manifest.architecture.vocabulary,
            context,
            identity: manifest.identity,
            rate: pools.filter_map(|pool| pool.rate).max_by_key(|rate| rate.0),
            dispatcher: Arc::clone(dispatcher),
            queue: Mutex::new(Queue::new(&settings.name, settings.batch.sequences, settings.max_queue, speed)),
        }
    }

    /// Changes whenever the model's answers on `host` could.
    pub(crate) fn fingerprint(&self, host: &Host) -> String {
        let digest = blake3::hash(format!("{} {}", self.identity, host.hello.arithmetic).as_bytes()).to_hex();
        format!("fp_{}_{}_{}", &digest[..12], self.settings.precision.name(), host.hello.kernels.name())
    }

    /// `waited` is how long a request has gone without a worker.
    pub(crate) fn no_worker(&self, waited: Option<Duration>) -> ApiError {
        let coverage = self.dispatcher.coverage(self.index);
        let otherwise = if coverage.expected > 0 { "one is starting or reconnecting" } else { "it loads on demand" };
        let waited = waited.map(|time| format!(", and none came within {time:?}")).unwrap_or_default();
        let message =
            format!("no worker has `{}`{waited}: {}", self.name(), coverage.obstacle.as_deref().unwrap_or(otherwise));
        ApiError::passing(ErrorKind::NoWorker, message)
    }

    pub(crate) fn name(&self) -> &str {
        &self.settings.name
    }

    /// Its name, then its aliases.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        [&self.settings.name].into_iter().chain(&self.settings.aliases).map(String::as_str)
    }

    pub(crate) fn seat(&self, workload: &Workload, request: &Request) -> Result<Seats<'_>, ApiError> {
        let blame = |error: ApiError| match error.kind {
            ErrorKind::InvalidValue => error.at(if request.choices > 1 { "n" } else { request.input.param() }),
            _ => error,
        };
        let coverage = self.dispatcher.coverage(self.index);
        let mut queue = self.queue.lock();
        queue.resize(coverage.expected, coverage.speed);
        Ok(Seats { queue: &self.queue, ticket: queue.enter(workload, request.sequences()).map_err(blame)? })
    }
}

/// A request's place in a model's [`Queue`], until this is dropped.
pub struct Seats<'a> {
    queue: &'a Mutex<Queue>,
    ticket: Ticket,
}

impl Seats<'_> {
    pub fn weigh(&self, size: Size, wait_limit: Duration) -> Result<Duration, ApiError> {
        self.queue.lock().weigh(self.ticket, size, wait_limit)
    }

    pub fn start(&self) {
        self.queue.lock().start(self.ticket);
    }

    pub fn learn(&self, usage: &Usage, time: DeviceTime) {
        self.queue.lock().learn(self.ticket, usage, time);
    }
}

impl Drop for Seats<'_> {
    fn drop(&mut self) {
        self.queue.lock().leave(self.ticket);
    }
}

pub struct Catalog {
    models: Vec<Arc<ServedModel>>,
    pub(crate) dispatcher: Arc<Dispatcher>,
    /// Unix seconds.
    pub(crate) created: i64,
}

impl Catalog {
    pub(crate) fn new(models: impl Iterator<Item = ServedModel>, dispatcher: &Arc<Dispatcher>) -> Self {
        let created = jiff::Timestamp::now().as_second();
        Self { models: models.map(Arc::new).collect(), dispatcher: Arc::clone(dispatcher), created }
    }

    /// Joins the worker in this process. `None` if the registry has no embedded pool.
    pub fn embed(&self, hello: Hello, commands: impl Fn(Command) + Send + 'static) -> Option<Session> {
        self.dispatcher.embed(hello, commands)
    }

    pub(crate) fn models(&self) -> impl Iterator<Item = &Arc<ServedModel>> {
        self.models.iter()
    }

    pub(crate) fn find(&self, name: &str) -> Result<&Arc<ServedModel>, ApiError> {
        self.models().find(|model| model.names().any(|known| known == name)).ok_or_else(|| {
            let known: Vec<&str> = self.models().flat_map(|model| model.names()).collect();
            let message = format!("the model `{name}` does not exist; this server has: {}", known.join(", "));
            ApiError::new(ErrorKind::ModelNotFound, message).at("model")
        })
    }
}
