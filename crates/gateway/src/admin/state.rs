//! The parts that an operator's calls reach.

use std::sync::Arc;

use aloft_ledger::{Leadership, Ledger};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::watch;

use super::advice::Advice;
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
    pub advice: Advice,
}

impl Admin {
    pub async fn advice(&self) -> Result<Value, String> {
        let reloads = self.reloads.outcome.borrow().answers;
        self.advice.get(reloads).await
    }
}

#[derive(Default)]
pub struct Reloads {
    /// Counts the requests for one.
    pub(super) asked: watch::Sender<u64>,
    /// Who made the latest.
    pub(super) actor: Mutex<String>,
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
