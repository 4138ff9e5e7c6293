//! The three things that aloft asks of whatever rents out machines.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::Leadership;
use aloft_types::{HourlyRate, Pool};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

pub(crate) const TOKEN_PREFIX: &str = "aloft-launch-";

/// What providers need to know of the gateway.
#[derive(Clone)]
pub struct DeploymentInfo {
    /// Marks every machine that this gateway, or another on the same ledger, has launched.
    pub deployment: String,
    pub join_urls: Vec<String>,
    /// For workers on the gateway's own machine.
    pub local_urls: Vec<String>,
    /// Join tokens are derived from it, so that a launch can be repeated without one being stored.
    pub secret: String,
    pub data_dir: PathBuf,
    /// Nothing is launched or ended while another gateway might be the active one.
    pub leadership: Leadership,
}

impl DeploymentInfo {
    pub(crate) fn join_token(&self, machine: &str) -> String {
        let key = blake3::derive_key("aloft 2026 join tokens", self.secret.as_bytes());
        format!("{TOKEN_PREFIX}{machine}-{}", &blake3::keyed_hash(&key, machine.as_bytes()).to_hex()[..48])
    }
}

/// Opens a pool's provider. It returns `None` for a pool whose machines aloft does not rent.
pub type ProviderFactory = fn(&Pool, &DeploymentInfo) -> Option<Arc<dyn Provider>>;

/// One pool's provider. An error is in plain words, for the operator.
pub trait Provider: Send + Sync {
    fn launch<'a>(&'a self, order: &'a Order) -> BoxFuture<'a, Result<Instance, LaunchError>>;

    /// Every machine of this deployment and pool that may cost money, and no other.
    fn list(&self) -> BoxFuture<'_, Result<Vec<Instance>, String>>;

    /// One that is already gone is no error. True if the provider says that it knew the machine, which then cannot
    /// turn up late in a list.
    fn terminate<'a>(&'a self, instance: &'a str) -> BoxFuture<'a, Result<bool, String>>;

    fn capabilities(&self) -> ProviderCapabilities;
}

#[derive(Debug, Clone, Copy)]
pub struct ProviderCapabilities {
    pub list_interval: Duration,
    /// How long a new machine may be absent from the list.
    pub list_lag: Duration,
    /// Whether its machines are left for the next gateway to adopt, at a clean shutdown.
    pub outlives_gateway: bool,
    /// Whether a later gateway can repeat a launch without making a second machine. If not, it waits out `list_lag`.
    pub is_idempotent: bool,
    /// How long a machine may be [`Condition::Unplaced`] or [`Condition::Stuck`].
    pub patience: Duration,
    /// A machine costs at least as much as if it had run this long.
    pub least_billed: Duration,
    /// A machine costs nothing if its cloud takes it back before this age, so it is not to be ended after a notice.
    pub free_if_preempted_within: Duration,
}

impl Default for ProviderCapabilities {
    fn default() -> Self {
        Self {
            list_interval: Duration::from_secs(15),
            list_lag: Duration::from_secs(10),
            outlives_gateway: true,
            is_idempotent: true,
            patience: Duration::MAX,
            least_billed: Duration::ZERO,
            free_if_preempted_within: Duration::ZERO,
        }
    }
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
    #[serde(skip)]
    pub condition: Condition,
    /// Its price now, where that is not simply its pool's.
    #[serde(skip)]
    pub rate: Option<HourlyRate>,
}

/// Each `String` is the provider's reason.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Condition {
    /// Running, or on its way there.
    #[default]
    Sound,
    /// It has been given no hardware, and costs nothing yet.
    Unplaced(String),
    /// It has hardware, and cannot start.
    Stuck(String),
    Stopped(String),
}

impl Instance {
    pub fn new(instance: String, machine: &str) -> Self {
        Self { instance, machine: machine.into(), condition: Condition::Sound, rate: None }
    }
}
