//! What a worker computes on.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Device {
    /// Every GPU that the build can use, or else the CPU.
    #[default]
    Auto,
    Cpu,
    /// One GPU, or all of them.
    Cuda(Option<u8>),
    Metal,
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match &*text.trim().to_ascii_lowercase() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(None)),
            "metal" => Ok(Self::Metal),
            other => (other.strip_prefix("cuda:").and_then(|index| index.parse().ok()))
                .map(|index| Self::Cuda(Some(index)))
                .ok_or("use auto, cpu, cuda for every NVIDIA card, cuda:N for one of them, or metal"),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(None) => f.write_str("cuda"),
            Self::Cuda(Some(index)) => write!(f, "cuda:{index}"),
            Self::Metal => f.write_str("metal"),
        }
    }
}

/// What NVML says of one GPU, whoever is using it. Some GPUs do not give every figure.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct GpuReading {
    pub index: u8,
    pub memory_bytes: Option<u64>,
    pub memory_used_bytes: Option<u64>,
    /// The share of the time in which some kernel ran.
    pub utilization: Option<f64>,
    pub power_watts: Option<f64>,
}
