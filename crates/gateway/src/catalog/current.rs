//! The catalog that is in force. A reload replaces it whole.

use std::sync::Arc;
use std::time::Duration;

use aloft_types::{ApiError, ErrorKind};
use tokio::sync::watch;
use tokio::time::timeout;

use super::names::Catalog;
use crate::backend::Backend;

/// How long a request waits for the models' tokenizers to be read.
const LOAD_WAIT: Duration = Duration::from_secs(60);

/// It holds `None` until the models' tokenizers have been read.
#[derive(Clone, Default)]
pub struct CurrentCatalog(watch::Sender<Option<Arc<Catalog>>>);

impl CurrentCatalog {
    pub fn set(&self, catalog: Arc<Catalog>) {
        self.0.send_replace(Some(catalog));
    }

    pub fn now(&self) -> Result<Arc<Catalog>, ApiError> {
        self.0.borrow().clone().ok_or_else(still_loading)
    }

    /// Waits for the first catalog, with no limit.
    pub async fn loaded(&self) {
        drop(self.0.subscribe().wait_for(Option::is_some).await);
    }

    pub async fn get(&self) -> Result<Arc<Catalog>, ApiError> {
        if self.0.borrow().is_none() {
            let _ = timeout(LOAD_WAIT, self.loaded()).await;
        }
        self.now()
    }

    /// The backend that was `drawn` for a name. If a reload has since taken it away, the name is drawn again.
    pub async fn backend_as_drawn(&self, drawn: Option<&str>, name: &str) -> Result<Backend, ApiError> {
        match self.backend(drawn.unwrap_or(name)).await {
            Err(error) if error.kind == ErrorKind::ModelNotFound => self.backend(name).await,
            outcome => outcome,
        }
    }

    /// Draws the backend for a name. It waits while that model is making way for its successor.
    pub async fn backend(&self, name: &str) -> Result<Backend, ApiError> {
        loop {
            let catalog = self.get().await?;
            let (paused, limit) = match catalog.draw(name)? {
                Backend::Native(model) if catalog.paused.contains(&model.version.model.settings.name) => {
                    (model.version.model.settings.name.clone(), model.settings.queue_timeout)
                }
                backend => return Ok(backend),
            };
            drop(catalog);
            let is_resumed =
                |catalog: &Option<Arc<Catalog>>| catalog.iter().all(|catalog| !catalog.paused.contains(&paused));
            if timeout(limit, self.0.subscribe().wait_for(is_resumed)).await.is_err() {
                let message = format!("`{paused}` is being replaced, and its successor was not ready within {limit:?}");
                return Err(ApiError::retryable(ErrorKind::NoWorker, message));
            }
        }
    }
}

pub fn still_loading() -> ApiError {
    ApiError::retryable(ErrorKind::Unavailable, "the models are still loading")
}
