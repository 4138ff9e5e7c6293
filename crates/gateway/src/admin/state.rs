//! The parts that an operator's calls reach.

use std::sync::Arc;

use aloft_ledger::{Leadership, Ledger};
use jiff::Timestamp;
use tokio::sync::watch;

use crate::accounts::Accounts;
use crate::catalog::CurrentCatalog;
use crate::metering::Metering;
use crate::telemetry::Notifier;

pub struct Admin {
    pub catalog: CurrentCatalog,
    pub accounts: Arc<Accounts>,
    pub metering: Arc<Metering>,
    pub ledger: Ledger,
    pub leadership: Leadership,
    pub notifier: Notifier,
    pub reloads: Reloads,
}

#[derive(Default)]
pub struct Reloads {
    /// Counts the requests for one.
    pub(super) asked: watch::Sender<u64>,
    pub(super) outcome: watch::Sender<ReloadOutcome>,
}

#[derive(Default, Clone)]
pub(super) struct ReloadOutcome {
    /// The latest request that it answers.
    pub answers: u64,
    /// Why the latest edit was refused.
    pub problem: Option<String>,
    pub applied: u64,
    pub applied_at: Option<Timestamp>,
    pub needs_restart: Vec<&'static str>,
}
