//! The latest word from one pool's provider on which machines exist. All its rentals share one list.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::provider::{Instance, Provider};

/// However many ask for a fresh list.
const LEAST_INTERVAL: Duration = Duration::from_millis(250);

pub struct Listing {
    pub began_at: Instant,
    pub instances: Result<Vec<Instance>, String>,
}

pub struct Lister {
    latest: watch::Sender<Option<Arc<Listing>>>,
    wanted: Notify,
}

impl Lister {
    pub fn new() -> Self {
        Self { latest: watch::Sender::new(None), wanted: Notify::new() }
    }

    /// `inspect` sees each list before anyone else does.
    pub async fn run(&self, provider: impl Fn() -> Arc<dyn Provider>, mut inspect: impl FnMut(&Listing)) {
        loop {
            let listing = Listing { began_at: Instant::now(), instances: provider().list().await };
            inspect(&listing);
            self.latest.send_replace(Some(Arc::new(listing)));
            sleep(LEAST_INTERVAL).await;
            let _ = timeout(provider().capabilities().list_interval, self.wanted.notified()).await;
        }
    }

    pub fn hurry(&self) {
        self.wanted.notify_one();
    }

    pub fn problem(&self) -> Option<String> {
        self.latest.borrow().as_ref()?.instances.as_ref().err().cloned()
    }

    /// The first list that was begun after `time`, whenever that comes.
    pub async fn after(&self, time: Instant) -> Arc<Listing> {
        let mut latest = self.latest.subscribe();
        loop {
            if let Some(listing) = latest.borrow_and_update().as_ref().filter(|listing| listing.began_at > time) {
                return Arc::clone(listing);
            }
            // The sender is in `self`, so this cannot fail.
            let _ = latest.changed().await;
        }
    }

    /// A list that shows all that has been done so far.
    pub async fn fresh(&self) -> Arc<Listing> {
        let now = Instant::now();
        self.hurry();
        self.after(now).await
    }
}
