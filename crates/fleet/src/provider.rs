//! The three things that aloft asks of whatever rents out machines.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aloft_types::Pool;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

use crate::command::Command;
use crate::process::Process;

/// What providers need to know of the gateway.
#[derive(Debug, Clone)]
pub struct Site {
    /// Marks every machine that this gateway, or another on the same ledger, has launched.
    pub deployment: String,
    pub join_url: String,
    /// For workers on the gateway's own machine.
    pub local_url: String,
    /// Join tokens are derived from it, so that a launch can be repeated without one being stored.
    pub secret: String,
    pub data_dir: PathBuf,
}

/// One pool's provider. An error is in plain words, for the operator.
pub trait Provider: Send + Sync {
    /// Asking again for the same machine must not make a second.
    fn launch<'a>(&'a self, order: &'a Order) -> BoxFuture<'a, Result<String, LaunchError>>;

    /// Every machine of this deployment and pool that may cost money, and no other.
    fn list(&self) -> BoxFuture<'_, Result<Vec<Instance>, String>>;

    /// One that is already gone is no error.
    fn terminate<'a>(&'a self, instance: &'a str) -> BoxFuture<'a, Result<(), String>>;

    fn habits(&self) -> Habits;
}

#[derive(Debug, Clone, Copy)]
pub struct Habits {
    pub list_interval: Duration,
    /// How long a new machine may be absent from the list.
    pub list_lag: Duration,
    /// Whether its machines are left for the next gateway to adopt, at a clean shutdown.
    pub outlives_gateway: bool,
}

#[derive(Debug, Serialize)]
pub struct Order {
    /// The idempotency token.
    pub machine: String,
    pub join_token: String,
    /// For `aloft`, on the machine.
    pub worker_arguments: Vec<String>,
    pub max_lifetime_seconds: Option<u64>,
}

#[derive(Debug)]
pub enum LaunchError {
    /// No machine was made.
    Refused(String),
    /// One may have been.
    Unknown(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Instance {
    /// The provider's own name for it.
    pub instance: String,
    /// The token that it was launched with.
    pub machine: String,
}

/// `None` for a pool whose machines aloft does not rent.
pub fn open(pool: &Pool, site: &Site) -> Option<Arc<dyn Provider>> {
    match &pool.provider {
        aloft_types::Provider::Embedded | aloft_types::Provider::Manual => None,
        aloft_types::Provider::Process => Some(Arc::new(Process::new(pool, site))),
        aloft_types::Provider::Command(programs) => Some(Arc::new(Command::new(programs, pool, site))),
    }
}

/// What a pool's provider has now, with no gateway running.
pub async fn list(pool: &Pool, site: &Site) -> Result<Vec<Instance>, String> {
    match open(pool, site) {
        Some(provider) => provider.list().await,
        None => Ok(Vec::new()),
    }
}
