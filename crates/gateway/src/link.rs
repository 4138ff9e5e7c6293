//! The gateway's end of its connection to a worker.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use aloft_registry::Pool;
use aloft_types::protocol::{Command, Report, Sequence, SequenceId, Update};
use aloft_types::{ApiError, ErrorKind};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// Updates, each with its sequence's index in the request. The channel never makes a worker wait;
/// the request's `max_tokens` is what bounds it.
pub(crate) type Updates = UnboundedReceiver<(usize, Update)>;

/// Where each live sequence's updates go. `None` once the worker is gone.
type Routes = Arc<Mutex<Option<HashMap<SequenceId, (usize, UnboundedSender<(usize, Update)>)>>>>;

pub struct WorkerLink {
    pub(crate) id: String,
    pub(crate) pool: Pool,
    commands: mpsc::Sender<Command>,
    routes: Routes,
    next_sequence: AtomicU64,
}

/// The worker's end. Dropping it fails every sequence that the worker had.
pub struct WorkerEnd {
    pub commands: mpsc::Receiver<Command>,
    routes: Routes,
}

impl WorkerLink {
    /// A link to a worker in this process.
    pub fn channel(id: String, pool: Pool) -> (Arc<Self>, WorkerEnd) {
        let (sender, commands) = mpsc::channel();
        let routes = Arc::new(Mutex::new(Some(HashMap::new())));
        let link = Self { id, pool, commands: sender, routes: Arc::clone(&routes), next_sequence: AtomicU64::new(0) };
        (Arc::new(link), WorkerEnd { commands, routes })
    }

    pub(crate) fn check_alive(&self) -> Result<(), ApiError> {
        self.routes.lock().as_ref().map(drop).ok_or_else(|| self.lost())
    }

    pub(crate) fn lost(&self) -> ApiError {
        ApiError::passing(ErrorKind::Unavailable, format!("the worker {} has stopped", self.id))
    }

    pub(crate) fn new_sequence_id(&self) -> SequenceId {
        SequenceId(self.next_sequence.fetch_add(1, Ordering::Relaxed))
    }

    /// The updates end when every sequence has, or when the worker is lost.
    pub(crate) fn start(&self, sequences: Vec<Sequence>) -> Result<Updates, ApiError> {
        let (sender, updates) = unbounded_channel();
        let routes = sequences.iter().enumerate().map(|(index, sequence)| (sequence.id, (index, sender.clone())));
        self.routes.lock().as_mut().ok_or_else(|| self.lost())?.extend(routes);
        self.commands.send(Command::Start(sequences)).map_err(|_| self.lost())?;
        Ok(updates)
    }

    pub(crate) fn cancel(&self, id: SequenceId) {
        // A worker that is gone has nothing left to cancel.
        let _ = self.commands.send(Command::Cancel(id));
    }
}

impl WorkerEnd {
    pub fn deliver(&self, report: Report) {
        let mut routes = self.routes.lock();
        let Some(routes) = routes.as_mut() else { return };
        for (id, update) in report {
            let ended = matches!(update, Update::Ended(_));
            if let Some((index, request)) = routes.get(&id) {
                let _ = request.send((*index, update));
            }
            if ended {
                routes.remove(&id);
            }
        }
    }
}

impl Drop for WorkerEnd {
    fn drop(&mut self) {
        *self.routes.lock() = None;
    }
}
