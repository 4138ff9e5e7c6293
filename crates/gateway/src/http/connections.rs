//! The limit on connections, and the spare ones that keep one workload from taking them all.

use std::sync::{Arc, OnceLock};

use aloft_types::ApiError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::resources::Share;

/// Past `max_connections`. Each serves one request.
const SPARE_CONNECTIONS: usize = 256;

pub struct Places {
    regular: Arc<Semaphore>,
    spare: Arc<Semaphore>,
}

/// Held for as long as a connection is open.
pub struct Place {
    _permit: Option<OwnedSemaphorePermit>,
    pub spare: Option<Spare>,
}

/// Comes with each request on a spare connection. It keeps the workload's claim until the connection closes.
#[derive(Clone, Default)]
pub struct Spare(Arc<OnceLock<OwnedSemaphorePermit>>);

impl Places {
    pub fn new(max_connections: usize) -> Self {
        Self { regular: Semaphore::new(max_connections).into(), spare: Semaphore::new(SPARE_CONNECTIONS).into() }
    }

    /// While this waits, new connections wait in the operating system's backlog.
    pub async fn take(&self) -> Place {
        tokio::select! {
            biased;
            permit = Arc::clone(&self.regular).acquire_owned() => Place { _permit: permit.ok(), spare: None },
            permit = Arc::clone(&self.spare).acquire_owned() => Place { _permit: permit.ok(), spare: Some(Spare::default()) },
        }
    }
}

impl Spare {
    /// An error if the workload has its fill of spare connections.
    pub fn claim(&self, share: &Share) -> Result<(), ApiError> {
        let _ = self.0.set(share.take_spare_connection()?);
        Ok(())
    }
}
