//! What a gateway and a worker say to each other. The gateway owns text and sends tokens, unless only a managed
//! engine knows how to render a request.
//!
//! Fields and variants travel by name, and both ends must keep working with an older peer. So:
//! - Never rename or remove one.
//! - Give a new field `#[serde(default)]`. An older peer ignores it.
//! - Send a new variant, or a field that must not be ignored, only to a peer that has listed its
//!   [`Capability`](crate::Capability).

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::Speed;
use crate::{
    BatchLimits, Capabilities, DeviceTime, EngineLaunch, EngineReport, EngineRequest, FinishReason, GpuReading,
    Hardware, Kernels, KvPrecision, Precision, PrefixHashes, Priority, Sampling, Source, TokenId, WorkerStats,
};

/// The first version with capabilities. Only workers from before it are refused, so it never needs raising.
pub const VERSION: u32 = 7;

/// This build's, as a [`Hello`] gives it.
pub const ALOFT_VERSION: &str = env!("CARGO_PKG_VERSION");

/// The gateway's first message.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Welcome {
    /// The worker's, from now on.
    pub id: String,
    pub hardware: Hardware,
    pub orphan_timeout: Option<Duration>,
    /// Those that the gateway knows of.
    pub capabilities: Capabilities,
}

/// The worker's answer: what it has to offer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Hello {
    pub device: String,
    /// Each holds every model, and steps by itself. The time that they report is their part of the machine's.
    pub devices: usize,
    /// Of each device, for weights, scratch and KV caches.
    pub memory_bytes: u64,
    pub threads: usize,
    pub kernels: Kernels,
    /// Workers with the same kernels and the same number here give the same bits.
    pub arithmetic: u32,
    pub capabilities: Capabilities,
    /// Of aloft. The first workers of this protocol do not say.
    #[serde(default)]
    pub version: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SequenceId(pub u64);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Command {
    /// Sequences that join the queue together.
    Start(Vec<Sequence>),
    /// Comes before the first sequence with a grammar. It is forgotten when its model is unloaded.
    SetVocabulary { model: String, token_bytes: Arc<TokenBytes> },
    /// Ends a sequence before the next step. One that has already ended is ignored.
    Cancel(SequenceId),
    /// Every model that the worker is to have. It unloads the others first, and answers for each of these.
    SetReplicas(Vec<Replica>),
    /// The machine is no longer wanted.
    Shutdown,
}

/// From a worker.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Message {
    Report(Report),
    Loaded {
        model: String,
        speed: Speed,
        #[serde(default)]
        engine: Option<EngineReport>,
        #[serde(default)]
        times: LoadTimes,
    },
    LoadFailed {
        model: String,
        problem: String,
    },
    /// A model has been dropped unasked, and is being loaded again.
    Unloaded {
        model: String,
        problem: String,
    },
    Stats(WorkerStats),
    /// Sent every second by a worker that has NVIDIA GPUs.
    Gpus(Vec<GpuReading>),
    /// The cloud is taking the machine back soon. It works on until it is shut down, or must leave.
    PreemptionNotice,
    /// The machine is about to go, and gives up all its sequences.
    Leaving,
}

/// Two parts of the time that a model took to load.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadTimes {
    /// Until its files were all on the disk, and checked. Loading runs beside that.
    pub download: Duration,
    /// Its first steps, which measure its speed.
    pub warm_up: Duration,
}

/// One worker's copy of a model.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replica {
    /// Names one version of the model. Only `batch`, `kv_pages` and `adapter_bytes` can differ between two replicas of it.
    pub model: String,
    pub files: Files,
    pub precision: Precision,
    pub kv_precision: KvPrecision,
    pub batch: BatchLimits,
    pub context: usize,
    pub kv_pages: usize,
    /// Sent only to a worker that lists its kind.
    #[serde(default)]
    pub engine: Option<Box<EngineLaunch>>,
    /// A small model that drafts for this one. A worker that ignores it gives the same answers.
    #[serde(default)]
    pub draft: Option<Files>,
    /// For the adapters that it has loaded.
    #[serde(default)]
    pub adapter_bytes: u64,
}

impl Replica {
    /// Its draft model, which has the same limits and as many pages.
    pub fn of_draft(&self) -> Option<Self> {
        let files = self.draft.clone()?;
        let (model, precision) = (format!("{} (draft)", self.model), self.precision.of_draft(&files.source));
        Some(Self { model, files, precision, draft: None, ..self.clone() })
    }
}

/// Names the same bytes on every machine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Files {
    /// A hub model at one commit, or a folder or a file on the gateway's machine.
    pub source: Source,
    /// What a worker needs from [`Self::folder`].
    pub digests: Vec<FileDigest>,
}

impl Files {
    /// Finds one of them on the gateway's machine.
    pub fn path_of(&self, digest: &str) -> Option<PathBuf> {
        Some(self.folder()?.join(&self.digests.iter().find(|file| file.digest == digest)?.name))
    }

    /// `None` for a hub model.
    pub fn folder(&self) -> Option<&Path> {
        match &self.source {
            Source::Hub { .. } => None,
            Source::Folder(folder) => Some(folder),
            Source::Gguf(file) => file.parent(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileDigest {
    pub name: String,
    pub bytes: u64,
    /// BLAKE3, in hexadecimal.
    pub digest: String,
}

/// A LoRA adapter, which a worker loads when a sequence needs it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adapter {
    /// Changes whenever its files do. It has only letters and digits.
    pub id: Arc<str>,
    pub files: Files,
    /// Of each device's memory: its own, and that for all of its model's adapters.
    pub bytes: u64,
    pub budget_bytes: u64,
}

/// All that a worker needs to start a sequence, or to resume one that another began.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sequence {
    pub id: SequenceId,
    pub model: String,
    /// Sent only to a worker that lists [`Adapters`](crate::Capability::Adapters).
    #[serde(default)]
    pub adapter: Option<Arc<Adapter>>,
    /// Workloads take turns on the engine, and share no cached prefix.
    pub workload: Arc<str>,
    /// The client's own, which divides its workload's cached prefixes further.
    #[serde(default)]
    pub cache_salt: Option<Arc<str>>,
    pub priority: Priority,
    /// While it is being answered, steps do no more prefill than fits in this.
    pub per_token: Option<Duration>,
    /// How many times as long its tokens may take because of background work. `None` for the default.
    #[serde(default)]
    pub background_slowdown: Option<f32>,
    pub prompt: Arc<[TokenId]>,
    /// Tokens generated so far. They count towards `max_tokens`.
    pub generated: Vec<TokenId>,
    pub max_tokens: usize,
    /// No end token is drawn until there are this many, unless the grammar allows nothing else. Above 0, it is sent
    /// only to a worker that lists [`MinTokens`](crate::Capability::MinTokens).
    #[serde(default)]
    pub min_tokens: usize,
    pub end_tokens: Vec<TokenId>,
    pub sampling: Arc<Sampling>,
    /// In llguidance's Lark syntax.
    pub grammar: Option<Arc<str>>,
    pub seed: u64,
    /// The client chose the seed. A managed engine samples faster without one.
    #[serde(default)]
    pub is_seeded: bool,
    /// Which of its prompt's `n` answers this is.
    pub choice: usize,
    /// Report logprobs, with this many alternatives.
    pub logprobs: Option<usize>,
    /// Report the logprobs of the prompt's tokens too.
    pub score_prompt: bool,
    /// Steps may check drafts of its next tokens.
    #[serde(default)]
    pub may_speculate: bool,
    /// Later sequences in its cache scope may draft from its answer.
    #[serde(default)]
    pub may_be_remembered: bool,
    /// For a managed engine, in place of the prompt and all that shapes the answer. Once there are `generated` tokens,
    /// the engine says its answer again from the start, with those tokens.
    #[serde(default)]
    pub request: Option<Arc<EngineRequest>>,
}

impl Sequence {
    /// Sequences share a cached prefix only if this is the same. A workload's name is not empty, and has no zero byte.
    pub fn cache_scope(&self) -> Arc<str> {
        match (&self.adapter, &self.cache_salt) {
            (None, None) => Arc::clone(&self.workload),
            (None, Some(salt)) => format!("{}\0{salt}", self.workload).into(),
            (Some(adapter), salt) => format!("\0{}\0{}\0{salt:?}", adapter.id, self.workload).into(),
        }
    }

    pub fn prefixes(&self) -> PrefixHashes {
        match &self.request {
            Some(request) => request.prefixes.clone(),
            None => PrefixHashes::of(&self.cache_scope(), &self.prompt),
        }
    }

    /// For an engine that is driven directly. It runs to `max_tokens`, with no end token.
    pub fn greedy(id: u64, prompt: &[TokenId], max_tokens: usize) -> Self {
        Self {
            id: SequenceId(id),
            model: String::new(),
            adapter: None,
            workload: "default".into(),
            cache_salt: None,
            priority: Priority::Interactive,
            per_token: None,
            background_slowdown: None,
            prompt: prompt.into(),
            generated: Vec::new(),
            max_tokens,
            min_tokens: 0,
            end_tokens: Vec::new(),
            sampling: Sampling::greedy().into(),
            grammar: None,
            seed: 0,
            is_seeded: false,
            choice: 0,
            logprobs: None,
            score_prompt: false,
            may_speculate: false,
            may_be_remembered: false,
            request: None,
        }
    }
}

/// What a grammar needs to know of a vocabulary.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TokenBytes {
    /// What each token adds to an answer's text. One that adds nothing is never allowed.
    pub tokens: Vec<Arc<[u8]>>,
    /// At least one, and all among `tokens`.
    pub end_tokens: Vec<TokenId>,
}

/// What happened to each sequence during one turn of the worker's loop.
pub type Report = Vec<(SequenceId, Update)>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Update {
    /// The sequence left the queue, and found this much of its prompt already computed.
    Started {
        cached_tokens: usize,
    },
    /// The score of the next prompt token, from the second on.
    PromptScore(Score),
    Token {
        id: TokenId,
        score: Option<Score>,
    },
    /// All that an encoder makes of its sequence.
    Vector(Arc<[f32]>),
    /// For a sequence with a `request`: a chunk of the engine's stream, or its whole reply.
    Chunk {
        json: Arc<str>,
        /// The new tokens that it stands for, where the engine names them.
        tokens: Vec<TokenId>,
    },
    /// The sequence's share of a step.
    Used(DeviceTime),
    /// Sent exactly once for every sequence, last.
    Ended(Ending),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Finished(FinishReason),
    Cancelled,
    /// Its grammar proved too much to follow.
    Unenforceable(String),
    /// No worker could run it.
    BadSequence(String),
    /// Its step failed. Another attempt may do better.
    ReplicaFault(String),
    /// The worker does not have its model, because the gateway routed by a table that is out of date.
    NotLoaded,
    /// The replica's KV cache has become too small for its prompt and `max_tokens`.
    NoRoom,
    /// A managed engine found fault with the request.
    Refused {
        status: u16,
        body: String,
    },
}

/// How a [`Ending::BadSequence`] begins when only the sequence's adapter is at fault.
pub const ADAPTER_FAILED: &str = "its adapter cannot be loaded";

impl Ending {
    /// `None` unless something went wrong.
    pub fn problem(&self) -> Option<&str> {
        match self {
            Self::Finished(_) | Self::Cancelled => None,
            Self::Unenforceable(problem) | Self::BadSequence(problem) | Self::ReplicaFault(problem) => Some(problem),
            Self::Refused { body, .. } => Some(body),
            Self::NotLoaded => Some("the model is not loaded"),
            Self::NoRoom => Some("the sequence does not fit in the KV cache"),
        }
    }
}

/// A token's logprob under the model, before any bias, penalty or temperature.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Score {
    pub logprob: f32,
    /// The likeliest tokens at this position, best first.
    pub top: Vec<(TokenId, f32)>,
}
