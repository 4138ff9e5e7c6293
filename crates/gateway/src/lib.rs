//! The path of a request: wire format, response cache, admission, text, worker, and back as events.

mod cache;
mod catalog;
mod choice;
mod generate;
mod http;
mod link;
mod prompt;
mod record;
mod transcript;

use std::sync::Arc;
use std::time::Duration;

use aloft_types::{ApiError, ErrorKind, Request};
use tokio::sync::watch;

pub use catalog::{Catalog, ServedModel};
pub use http::serve;
pub use link::{WorkerEnd, WorkerLink};

use cache::{CacheControl, CacheState, Lookup, ResponseCache};
use prompt::Tokenizing;
use record::Record;
use transcript::Reader;

/// How long a request waits for the models to load.
const LOAD_WAIT: Duration = Duration::from_secs(60);

pub struct Gateway {
    /// `None` until the models have loaded.
    catalog: watch::Sender<Option<Arc<Catalog>>>,
    cache: Arc<ResponseCache>,
    tokenizing: Tokenizing,
}

impl Gateway {
    pub fn new(cache: &aloft_registry::Cache) -> Arc<Self> {
        Arc::new(Self {
            catalog: watch::Sender::new(None),
            cache: ResponseCache::new(cache),
            tokenizing: Tokenizing::new(),
        })
    }

    /// New requests go to these models. Those under way finish on the ones that they began on.
    pub fn publish(&self, catalog: Catalog) {
        self.catalog.send_replace(Some(Arc::new(catalog)));
    }

    fn catalog_now(&self) -> Result<Arc<Catalog>, ApiError> {
        self.catalog
            .borrow()
            .clone()
            .ok_or_else(|| ApiError::new(ErrorKind::Unavailable, "the models are still loading"))
    }

    async fn catalog(&self) -> Result<Arc<Catalog>, ApiError> {
        let _ = tokio::time::timeout(LOAD_WAIT, self.catalog.subscribe().wait_for(Option::is_some)).await;
        self.catalog_now()
    }

    /// Finds the answer to `request`, or sets about generating it. Dropping the last reader cancels it.
    fn answer(
        &self,
        model: &Arc<ServedModel>,
        request: Request,
        control: CacheControl,
        record: &Record,
    ) -> (Reader, CacheState) {
        let (state, transcript) = match self.cache.look_up(model, &request, control) {
            Lookup::Found(transcript) => (CacheState::Hit, transcript),
            Lookup::Absent { state, transcript, flight } => {
                tokio::spawn(generate::generate(
                    Arc::clone(model),
                    request,
                    self.tokenizing.clone(),
                    flight,
                    record.clone(),
                ));
                (state, transcript)
            }
        };
        record.note(|facts| facts.cache = Some(state));
        (Reader::new(transcript, state == CacheState::Hit, record.clone()), state)
    }
}
