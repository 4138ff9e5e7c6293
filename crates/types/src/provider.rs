//! Where a pool's machines come from, and each provider's own settings.

use std::path::PathBuf;
use std::time::Duration;

use crate::HourlyRate;

#[derive(Debug, Clone, PartialEq)]
pub enum Provider {
    /// The gateway's own process.
    Embedded,
    /// The operator starts and stops them.
    Manual,
    /// Processes beside the gateway.
    Process,
    Command(Programs),
    Kubernetes(Pods),
    Ec2(Box<Ec2>),
}

impl Provider {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embedded => "embedded",
            Self::Manual => "manual",
            Self::Process => "process",
            Self::Command(_) => "command",
            Self::Kubernetes(_) => "kubernetes",
            Self::Ec2(_) => "ec2",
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

/// Each machine is a pod.
#[derive(Debug, Clone, PartialEq)]
pub struct Pods {
    /// A Pod in YAML, read at each launch.
    pub template: PathBuf,
    /// These three default to what `kubectl` would use, or else to the gateway's own pod's.
    pub namespace: Option<String>,
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    /// How long a pod may wait for a node before the pool counts as having no capacity.
    pub pending_timeout: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Ec2 {
    pub region: String,
    /// At least one of these two is there.
    pub image: Option<String>,
    pub launch_template: Option<String>,
    /// In order of preference, each with its on-demand price where that is not the pool's.
    pub instance_types: Vec<(String, Option<HourlyRate>)>,
    /// At most one of these two is not empty. With neither, any zone of the default VPC will do.
    pub subnets: Vec<String>,
    pub zones: Vec<String>,
    pub security_groups: Vec<String>,
    pub instance_profile: Option<String>,
    pub tags: Vec<(String, String)>,
    /// Shell lines that run before the worker.
    pub setup: Option<String>,
    /// Shell words that start `aloft`.
    pub command: String,
    pub endpoint: Option<String>,
    /// Where a worker asks for the interruption notice.
    pub metadata_url: String,
    /// For one call.
    pub timeout: Duration,
}
