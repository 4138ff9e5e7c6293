//! The models on offer, and the queue in front of each.

use std::sync::Arc;

use aloft_text::ModelText;
use aloft_types::{ApiError, ErrorKind};
use tokio::sync::{Semaphore, SemaphorePermit, TryAcquireError};

use crate::WorkerLink;

pub struct ServedModel {
    pub(crate) settings: aloft_registry::Model,
    pub(crate) text: ModelText,
    pub(crate) vocabulary: usize,
    pub(crate) context: usize,
    pub(crate) fingerprint: String,
    pub(crate) worker: Arc<WorkerLink>,
    /// One for each sequence that may be running or waiting.
    seats: Semaphore,
}

impl ServedModel {
    /// `fingerprint` must change whenever the model's answers could.
    pub fn new(
        settings: aloft_registry::Model,
        text: ModelText,
        vocabulary: usize,
        context: usize,
        fingerprint: String,
        worker: Arc<WorkerLink>,
    ) -> Self {
        let seats = Semaphore::new(settings.batch.sequences + settings.max_queue);
        Self { settings, text, vocabulary, context, fingerprint, worker, seats }
    }

    pub(crate) fn name(&self) -> &str {
        &self.settings.name
    }

    /// Its name, then its aliases.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        [&self.settings.name].into_iter().chain(&self.settings.aliases).map(String::as_str)
    }

    /// Seats all of a request's sequences, or none.
    pub(crate) fn admit(&self, sequences: usize) -> Result<SemaphorePermit<'_>, ApiError> {
        let (name, capacity) = (self.name(), self.settings.batch.sequences + self.settings.max_queue);
        if sequences > capacity {
            let message = format!(
                "this request needs {sequences} sequences (prompts × n), but `{name}` takes at most {capacity}"
            );
            return Err(ApiError::invalid("n", message));
        }
        self.seats.try_acquire_many(sequences as u32).map_err(|_: TryAcquireError| {
            ApiError::new(
                ErrorKind::QueueFull,
                format!("the queue for `{name}` is full ({capacity} sequences); try again shortly"),
            )
        })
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
