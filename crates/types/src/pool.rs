//! A group of like machines, and the rules that they live by.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Device, HourlyRate, Kernels, Named, Provider, Schedule};

#[derive(Debug, Clone, PartialEq)]
pub struct Pool {
    pub name: String,
    pub provider: Provider,
    pub tier: Tier,
    /// For one machine. Where the provider names its prices, it is the most that one may cost.
    pub rate: Option<HourlyRate>,
    /// Its rate includes a purchase price, spread over a machine's life.
    pub is_bought: bool,
    pub hardware: Hardware,
    pub min_machines: usize,
    /// Raises `min_machines` at certain times.
    pub schedule: Schedule,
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
            is_bought: false,
            hardware: Hardware::default(),
            min_machines: 0,
            schedule: Schedule::default(),
            max_machines: if provider == Provider::Manual { 1_000 } else { 1 },
            idle_timeout: Duration::from_secs(5 * 60),
            when_idle: if rented { WhenIdle::End } else { WhenIdle::Notify },
            // EC2 has no limit of its own on a machine's life, so the shutdown timer must have one.
            max_lifetime: matches!(provider, Provider::Ec2(_)).then_some(Duration::from_secs(24 * 3600)),
            boot_timeout: Duration::from_secs(15 * 60),
            orphan_timeout: rented.then_some(Duration::from_secs(10 * 60)),
            provider,
        }
    }
}

/// How much of its machine a worker takes. It works out for itself what is not given.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hardware {
    pub device: Device,
    /// Of each device.
    pub memory_bytes: Option<u64>,
    pub threads: Option<usize>,
    pub kernels: Kernels,
    pub cuda_graphs: bool,
    /// A model with a managed engine may run here. Such an engine can use GPUs that this build of aloft cannot.
    #[serde(default)]
    pub runs_engines: bool,
    /// The most that aloft's own cache of models is to hold.
    #[serde(default)]
    pub model_cache_bytes: Option<u64>,
}

impl Default for Hardware {
    fn default() -> Self {
        Self {
            device: Device::Auto,
            memory_bytes: None,
            threads: None,
            kernels: Kernels::Auto,
            cuda_graphs: true,
            runs_engines: false,
            model_cache_bytes: None,
        }
    }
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
