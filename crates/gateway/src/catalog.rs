//! The models on offer, and the queue in front of each.

use std::sync::Arc;
use std::time::Duration;

use aloft_policy::{Queue, Size, Ticket};
use aloft_text::ModelText;
use aloft_types::model::Speed;
use aloft_types::{ApiError, DeviceTime, ErrorKind, Request, Usage, Workload};
use parking_lot::Mutex;

use crate::WorkerLink;

/// What is known of a model once it has loaded.
pub struct Loaded {
    pub text: ModelText,
    pub vocabulary: usize,
    pub context: usize,
    /// Changes whenever the model's answers could.
    pub fingerprint: String,
    pub speed: Speed,
}

pub struct ServedModel {
    pub(crate) settings: aloft_registry::Model,
    pub(crate) loaded: Loaded,
    pub(crate) worker: Arc<WorkerLink>,
    queue: Mutex<Queue>,
}

impl ServedModel {
    pub fn new(settings: aloft_registry::Model, loaded: Loaded, worker: Arc<WorkerLink>) -> Self {
        let queue = Mutex::new(Queue::new(&settings.name, settings.batch.sequences, settings.max_queue, loaded.speed));
        Self { settings, loaded, worker, queue }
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
        Ok(Seats { queue: &self.queue, ticket: self.queue.lock().enter(workload, request.sequences()).map_err(blame)? })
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
    /// Unix seconds.
    pub(crate) created: i64,
}

impl Catalog {
    pub fn new(models: Vec<ServedModel>) -> Self {
        Self { models: models.into_iter().map(Arc::new).collect(), created: jiff::Timestamp::now().as_second() }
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
