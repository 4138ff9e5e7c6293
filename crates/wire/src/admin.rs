//! What `/admin/status` and `/admin/audit` answer. The metrics and the command line read these same types.
//!
//! Every key here is released interface. A key added later needs `#[serde(default)]`, since the command line may be
//! newer than the gateway.

use aloft_types::{GpuReading, Named};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    #[serde(flatten)]
    pub fleet: FleetStatus,
    pub upstreams: Vec<UpstreamStatus>,
    /// The part of `hourly_usd` that upstream servers cost, which `max_hourly_usd` does not limit.
    #[serde(default)]
    pub upstream_hourly_usd: f64,
    #[serde(default)]
    pub adapters: Vec<AdapterStatus>,
    pub splits: Vec<SplitStatus>,
    pub registry: RegistryStatus,
    pub ledger: LedgerStatus,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FleetStatus {
    pub hourly_usd: f64,
    pub max_hourly_usd: Option<f64>,
    pub models: Vec<ModelStatus>,
    pub pools: Vec<PoolStatus>,
    pub workers: Vec<WorkerStatus>,
    /// Machines that are disconnected or ending, and may still cost money.
    pub departing: Vec<WorkerStatus>,
    /// Newest first.
    pub decisions: Vec<DecisionStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ModelStatus {
    pub name: String,
    pub version: String,
    pub source: String,
    pub precision: String,
    pub kv_precision: String,
    pub replicas: usize,
    pub expected_replicas: usize,
    /// A load of n machines is given n + headroom × √n.
    #[serde(default)]
    pub headroom: f64,
    pub running: usize,
    pub queued: usize,
    pub problem: Option<String>,
    pub task: String,
    #[serde(default)]
    pub engine: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PoolStatus {
    pub name: String,
    pub provider: String,
    pub tier: String,
    pub machines: usize,
    pub max_machines: usize,
    pub boot_seconds: Option<f64>,
    pub problem: Option<String>,
    /// Of its latest boot.
    #[serde(default)]
    pub boot_phases: Option<BootPhases>,
    /// For one machine, in a spot pool.
    #[serde(default)]
    pub preemptions_per_hour: Option<f64>,
}

/// The parts of the time from a machine's launch to its first token, in order.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct BootPhases {
    /// Until its provider answered.
    pub launch_seconds: f64,
    /// Until its worker had found its devices and joined.
    pub start_seconds: f64,
    pub download_seconds: f64,
    /// What was left of loading once the download had ended.
    pub load_seconds: f64,
    pub warm_up_seconds: f64,
}

impl BootPhases {
    pub fn named(self) -> [(&'static str, f64); 5] {
        [
            ("launch", self.launch_seconds),
            ("start", self.start_seconds),
            ("download", self.download_seconds),
            ("load", self.load_seconds),
            ("warm-up", self.warm_up_seconds),
        ]
    }
}

/// What only its worker can tell is `None` while a machine is not connected.
#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub id: String,
    pub pool: String,
    pub tier: String,
    pub state: MachineState,
    pub instance: Option<String>,
    pub hourly_usd: Option<f64>,
    pub started_at: String,
    pub device: Option<String>,
    pub devices: Option<usize>,
    pub gpus: Vec<GpuReading>,
    pub kernels: Option<String>,
    pub threads: Option<usize>,
    pub memory_bytes: Option<u64>,
    pub models: Vec<String>,
    pub sequences: usize,
    pub memory: Option<MemoryUse>,
    pub last_minute: Option<TimeUse>,
    /// The models that take its memory, whether they are loading, serving or about to be unloaded.
    #[serde(default)]
    pub replicas: Vec<ReplicaStatus>,
    #[serde(default)]
    pub capabilities: Vec<String>,
    /// Of aloft, where the worker says.
    #[serde(default)]
    pub version: Option<String>,
    /// Its worker is older than the gateway.
    #[serde(default)]
    pub outdated: bool,
    /// Why any of its replicas is ejected.
    #[serde(default)]
    pub problem: Option<String>,
}

/// The figures are for each of its worker's devices, or for each group of them that one engine takes.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReplicaStatus {
    pub model: String,
    pub kv_cache_tokens: usize,
    pub batch_sequences: usize,
    /// `None` for aloft's own, and until a managed one is ready.
    pub engine: Option<EngineStatus>,
    pub speed: Option<SpeedStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct EngineStatus {
    pub version: String,
    pub context: usize,
    /// Those that are up.
    pub instances: usize,
    /// What went wrong with each of the others, which are being started again.
    pub down: Vec<String>,
    pub warning: Option<String>,
}

/// Of one sequence alone.
#[derive(Debug, Serialize, Deserialize)]
pub struct SpeedStatus {
    pub prefill_tokens_per_second: f64,
    pub decode_tokens_per_second: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MachineState {
    Booting,
    Ready,
    Draining,
    #[serde(rename = "lost")]
    Disconnected,
    Ending,
}

/// The parts add up to the budget of one of a worker's devices. Pages that only cache a prefix count as free.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct MemoryUse {
    pub weights_bytes: u64,
    pub scratch_bytes: u64,
    pub kv_used_bytes: u64,
    pub kv_free_bytes: u64,
    pub unassigned_bytes: u64,
}

/// The first three are shares of a worker's time.
#[derive(Debug, Serialize, Deserialize)]
pub struct TimeUse {
    #[serde(rename = "reading")]
    pub prefill: f64,
    #[serde(rename = "writing")]
    pub decode: f64,
    pub idle: f64,
    /// The mean number of sequences in a step.
    pub batch: Option<f64>,
    pub preemptions: u64,
    pub limit: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DecisionStatus {
    pub at: String,
    pub action: String,
    pub subject: String,
    pub reason: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct UpstreamStatus {
    pub name: String,
    pub servers: Vec<ServerStatus>,
    #[serde(default)]
    pub queued: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ServerStatus {
    pub id: String,
    pub url: String,
    pub hourly_usd: Option<f64>,
    pub running: usize,
    /// Why it is ejected.
    pub problem: Option<String>,
    pub last_failure: Option<String>,
    #[serde(default)]
    pub pool: String,
    #[serde(default)]
    pub tier: String,
    /// `ready`, `draining` or `drained`.
    #[serde(default)]
    pub state: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AdapterStatus {
    pub name: String,
    /// The model whose replicas and queue it shares.
    pub base: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SplitStatus {
    pub name: String,
    /// Each model's weight, in the registry's order.
    pub weights: Map<String, Value>,
    /// The arms that get no requests for now, each with its latest error.
    #[serde(default)]
    pub dropped: Map<String, Value>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RegistryStatus {
    pub state: RegistryState,
    /// Why the latest edit was refused.
    pub problem: Option<String>,
    pub reloads: u64,
    pub reloaded_at: Option<String>,
    pub needs_restart: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RegistryState {
    Current,
    Reloading,
    Refused,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LedgerStatus {
    pub term: Option<u64>,
    /// Why requests cannot be recorded, and so are refused.
    pub problem: Option<String>,
    /// Why rows are waiting in the journal.
    pub outage: Option<String>,
    pub waiting_requests: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Audit {
    pub hourly_usd: f64,
    pub idle_hourly_usd: f64,
    pub orphaned_hourly_usd: f64,
    pub machines: Vec<AuditedMachine>,
    /// Where the list may be incomplete.
    pub problems: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AuditedMachine {
    pub id: String,
    pub pool: String,
    pub tier: String,
    pub state: MachineState,
    pub instance: Option<String>,
    pub hourly_usd: Option<f64>,
    pub started_at: String,
    pub age_seconds: u64,
    pub billed_usd: Option<f64>,
    pub idle: bool,
    pub idle_seconds: Option<u64>,
    pub orphaned: bool,
}

impl FleetStatus {
    /// The workers, and then the departing machines.
    pub fn machines(&self) -> impl Iterator<Item = &WorkerStatus> {
        self.workers.iter().chain(&self.departing)
    }
}

impl Named for MachineState {
    const ALL: &[Self] = &[Self::Booting, Self::Ready, Self::Draining, Self::Disconnected, Self::Ending];

    fn name(self) -> &'static str {
        match self {
            Self::Booting => "booting",
            Self::Ready => "ready",
            Self::Draining => "draining",
            Self::Disconnected => "lost",
            Self::Ending => "ending",
        }
    }
}
