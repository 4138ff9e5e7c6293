//! A group of like machines, and the rules that they live by.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{HourlyRate, Kernels, Named};

#[derive(Debug, Clone, PartialEq)]
pub struct Pool {
    pub name: String,
    pub provider: Provider,
    pub tier: Tier,
    /// For one machine.
    pub rate: Option<HourlyRate>,
    pub hardware: Hardware,
    pub min_machines: usize,
    pub max_machines: usize,
    pub idle_timeout: Duration,
    pub when_idle: WhenIdle,
    pub max_lifetime: Option<Duration>,
    /// From the launch until the first models have loaded.
    pub boot_timeout: Duration,
    /// How long a worker goes without its gateway before it ends itself.
    pub orphan_timeout: Option<Duration>,
}

impl Pool {
    /// Every default. They differ between machines that aloft rents and those that it is given.
    pub fn new(name: &str, provider: Provider) -> Self {
        let rented = provider.rents();
        Self {
            name: name.into(),
            tier: if rented { Tier::OnDemand } else { Tier::Reserved },
            rate: None,
            hardware: Hardware::default(),
            min_machines: 0,
            max_machines: if provider == Provider::Manual { 1_000 } else { 1 },
            idle_timeout: Duration::from_secs(5 * 60),
            when_idle: if rented { WhenIdle::End } else { WhenIdle::Notify },
            max_lifetime: None,
            boot_timeout: Duration::from_secs(15 * 60),
            orphan_timeout: rented.then_some(Duration::from_secs(10 * 60)),
            provider,
        }
    }
}

/// Where a pool's machines come from.
#[derive(Debug, Clone, PartialEq)]
pub enum Provider {
    /// The gateway's own process.
    Embedded,
    /// The operator starts and stops them.
    Manual,
    /// Processes beside the gateway.
    Process,
    Command(Programs),
}

impl Provider {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embedded => "embedded",
            Self::Manual => "manual",
            Self::Process => "process",
            Self::Command(_) => "command",
        }
    }

    /// Whether aloft launches and ends the machines.
    pub fn rents(&self) -> bool {
        !matches!(self, Self::Embedded | Self::Manual)
    }

    /// Whether the workers share the gateway's machine.
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Embedded | Self::Process)
    }
}

/// An operator's own provider. Each of the three is a program and its arguments.
#[derive(Debug, Clone, PartialEq)]
pub struct Programs {
    pub launch: Vec<String>,
    pub list: Vec<String>,
    pub terminate: Vec<String>,
    /// Where they run.
    pub folder: PathBuf,
    pub timeout: Duration,
}

/// How much of its machine a worker takes. It works out for itself what is not given.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hardware {
    pub memory_bytes: Option<u64>,
    pub threads: Option<usize>,
    pub kernels: Kernels,
}

/// How a pool's machines are paid for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    Reserved,
    OnDemand,
    Spot,
}

impl Named for Tier {
    const ALL: &[Self] = &[Self::Reserved, Self::OnDemand, Self::Spot];

    fn name(self) -> &'static str {
        match self {
            Self::Reserved => "reserved",
            Self::OnDemand => "on-demand",
            Self::Spot => "spot",
        }
    }
}

/// What becomes of a machine that has not been needed for its pool's `idle_timeout`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WhenIdle {
    End,
    Notify,
}

impl Named for WhenIdle {
    const ALL: &[Self] = &[Self::End, Self::Notify];

    fn name(self) -> &'static str {
        match self {
            Self::End => "end",
            Self::Notify => "notify",
        }
    }
}
