//! A managed engine: another project's inference server, which a worker starts and supervises.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::capabilities::Capability;
use crate::prefixes::PrefixHashes;
use crate::settings::{BatchSettings, Named, Task};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum EngineKind {
    Vllm,
    Sglang,
    LlamaServer,
}

impl Named for EngineKind {
    const ALL: &[Self] = &[Self::Vllm, Self::Sglang, Self::LlamaServer];

    fn name(self) -> &'static str {
        self.capability().name()
    }
}

impl EngineKind {
    /// What a worker must list to be sent a replica of this kind.
    pub fn capability(self) -> Capability {
        match self {
            Self::Vllm => Capability::Vllm,
            Self::Sglang => Capability::Sglang,
            Self::LlamaServer => Capability::LlamaServer,
        }
    }

    fn default_command(self) -> &'static [&'static str] {
        match self {
            // `vllm serve` crashes in vLLM's wheel for CPUs.
            Self::Vllm => &["python3", "-m", "vllm.entrypoints.openai.api_server"],
            Self::Sglang => &["python3", "-m", "sglang.launch_server"],
            Self::LlamaServer => &["llama-server"],
        }
    }
}

/// What an operator says of a model's engine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EngineSettings {
    pub kind: EngineKind,
    /// The program that starts its server. Never empty.
    pub command: Vec<String>,
    /// They follow aloft's own flags, and so override them.
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// For one engine. A machine runs as many engines of the model as it has such groups of GPUs.
    pub gpus: usize,
    /// From its start, which may include a download, until it has answered.
    pub start_timeout: Duration,
    /// How long it may have work and make no progress. The default depends on its measured speed.
    pub stall_timeout: Option<Duration>,
}

impl EngineSettings {
    pub fn new(kind: EngineKind) -> Self {
        Self {
            kind,
            command: kind.default_command().iter().map(|word| word.to_string()).collect(),
            args: Vec::new(),
            env: BTreeMap::new(),
            gpus: 1,
            start_timeout: Duration::from_secs(30 * 60),
            stall_timeout: None,
        }
    }

    /// Whether the operator passes any of these flags.
    pub fn has_flag(&self, flags: &[&str]) -> bool {
        flags.iter().any(|flag| self.value_of(flag).is_some())
    }

    /// What follows the last use of a flag, which may be nothing. The engines take `_` for `-`, and `--flag=value`.
    pub fn value_of(&self, flag: &str) -> Option<&str> {
        let words = self.command.iter().chain(&self.args).flat_map(|word| word.splitn(2, '='));
        let words: Vec<&str> = words.collect();
        let place = words.iter().rposition(|word| word.replace('_', "-") == flag)?;
        Some(words.get(place + 1).copied().unwrap_or_default())
    }

    /// The kind of work that the operator's flags ask for, where they say.
    pub fn task(&self) -> Option<Task> {
        match (self.value_of("--runner"), self.value_of("--convert")) {
            _ if self.has_flag(&["--rerank", "--reranking"]) => Some(Task::Rerank),
            _ if self.has_flag(&["--embedding", "--embeddings", "--is-embedding"]) => Some(Task::Embed),
            (_, Some("classify")) => Some(Task::Rerank),
            (Some("pooling"), _) | (_, Some("embed")) => Some(Task::Embed),
            (Some("generate"), _) => Some(Task::Generate),
            _ => None,
        }
    }
}

/// All that a worker needs, beside the rest of a replica, to start its engine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EngineLaunch {
    pub settings: EngineSettings,
    pub task: Task,
    /// The gateway knows the model's text, and sends tokens where the engine can take them.
    pub takes_tokens: bool,
    /// Its share of each of its devices.
    pub memory_bytes: u64,
    /// What that is estimated to leave for the KV cache.
    pub kv_bytes: u64,
    /// The operator chose the size of the KV cache.
    pub is_kv_fixed: bool,
    /// The operator chose the context. If not, the engine shortens it to fit.
    pub is_context_fixed: bool,
    /// Limits that are not set are the engine's to choose.
    pub batch: BatchSettings,
    /// For a model that has adapters.
    #[serde(default)]
    pub adapter_slots: Option<AdapterSlots>,
}

/// The room that an engine sets aside as it starts: for so many adapters, of up to this rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdapterSlots {
    pub count: usize,
    pub rank: usize,
}

/// What a running engine says of itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EngineReport {
    pub version: String,
    /// For a version that aloft does not support.
    pub warning: Option<String>,
    pub context: usize,
    pub capacity: EngineCapacity,
    /// What went wrong with each of the replica's other engines that is being started again.
    #[serde(default)]
    pub down: Vec<String>,
}

impl EngineReport {
    pub fn new(version: &str, warning: Option<String>, context: usize, capacity: EngineCapacity) -> Self {
        Self { version: version.into(), warning, context, capacity, down: Vec::new() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct EngineCapacity {
    pub kv_tokens: usize,
    pub batch_sequences: usize,
}

/// A request in the engine's own OpenAI API, which the engine renders and parses itself. It has one choice.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EngineRequest {
    /// Such as `/v1/chat/completions`.
    pub path: String,
    /// A JSON object.
    pub body: String,
    pub prefixes: PrefixHashes,
}
