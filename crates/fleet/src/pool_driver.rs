//! What the tasks of one rented pool share, and what they report.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aloft_ledger::{Ledger, Machine, Recorder, Rental};
use aloft_types::Pool;
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::lister::Lister;
use crate::provider::{DeploymentInfo, Provider};

/// What the reconciler has found out. A `String` alone is a machine's id.
#[derive(Debug)]
pub enum ProviderEvent {
    /// Left by an earlier gateway.
    Inherited(Rental),
    /// It carries this deployment's id and nobody answers for it, so it is being ended.
    Orphan(Rental),
    Launched {
        machine: String,
        instance: String,
    },
    LaunchFailed {
        machine: String,
        problem: String,
    },
    /// It is billed as `bill` from now on.
    Priced {
        machine: String,
        bill: Machine,
    },
    /// The provider says that it is not running, and will not.
    Failed {
        machine: String,
        problem: String,
    },
    /// The provider does not list it.
    Missing(String),
    /// The last event of a machine.
    Gone(String),
    /// A person should hear of it.
    Trouble {
        subject: String,
        problem: String,
    },
}

/// One pool that aloft rents in.
pub(crate) struct PoolDriver {
    pub terms: Mutex<(Pool, Arc<dyn Provider>)>,
    pub site: DeploymentInfo,
    pub lister: Lister,
    pub ledger: Ledger,
    pub recorder: Recorder,
    /// By machine, as each one's task has it now.
    pub rentals: Mutex<HashMap<String, watch::Sender<Rental>>>,
    /// The machines that are waiting for hardware.
    pub unplaced: Mutex<HashSet<String>>,
    /// When each machine that is being preempted had its notice.
    pub noticed: Mutex<HashMap<String, Instant>>,
    pub closing: watch::Receiver<bool>,
    pub events: UnboundedSender<ProviderEvent>,
}

impl PoolDriver {
    pub fn pool(&self) -> Pool {
        self.terms.lock().0.clone()
    }

    pub fn provider(&self) -> Arc<dyn Provider> {
        Arc::clone(&self.terms.lock().1)
    }

    /// Completes when no other gateway can be using the pool's machines, or they are to end with this one anyway.
    pub async fn right_to_end(&self) {
        let (mut closing, is_mortal) = (self.closing.clone(), !self.provider().capabilities().outlives_gateway);
        tokio::select! { () = self.site.leadership.wait_until_valid() => {}, Ok(_) = closing.wait_for(|&closing| closing), if is_mortal => {} }
    }

    pub fn tell(&self, events: ProviderEvent) {
        // Nobody listens once the gateway has stopped.
        let _ = self.events.send(events);
    }
}
