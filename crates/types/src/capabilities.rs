//! What a worker can do. A gateway sends a worker only the work that the worker has listed, which is how the protocol
//! grows without refusing older workers.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::settings::Named;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Capability {
    /// Running a decoder.
    Generate,
    /// Running an embedding or reranking model.
    Encode,
    /// Holding an answer to a grammar.
    Grammar,
    /// Reporting the logprobs of generated tokens.
    Logprobs,
    /// Reporting the logprobs of a prompt's tokens.
    PromptLogprobs,
    /// Keeping an answer from ending before it has some number of tokens.
    MinTokens,
    /// These three are for supervising that engine. It may yet prove not to be installed.
    Vllm,
    Sglang,
    LlamaServer,
    /// Running a sequence with a LoRA adapter.
    Adapters,
}

impl Named for Capability {
    const ALL: &[Self] = &[
        Self::Generate,
        Self::Encode,
        Self::Grammar,
        Self::Logprobs,
        Self::PromptLogprobs,
        Self::MinTokens,
        Self::Vllm,
        Self::Sglang,
        Self::LlamaServer,
        Self::Adapters,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Generate => "generate",
            Self::Encode => "encode",
            Self::Grammar => "grammar",
            Self::Logprobs => "logprobs",
            Self::PromptLogprobs => "prompt-logprobs",
            Self::MinTokens => "min-tokens",
            Self::Vllm => "vllm",
            Self::Sglang => "sglang",
            Self::LlamaServer => "llama-server",
            Self::Adapters => "adapters",
        }
    }
}

/// A set of capabilities. It travels as a list of names, and a name that this version does not know is ignored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<String>", into = "Vec<String>")]
pub struct Capabilities(u64);

impl Capabilities {
    /// Everything that this version's own worker can do.
    pub fn all() -> Self {
        Capability::ALL.iter().copied().collect()
    }

    /// What is left to a worker whose devices aloft's own engine cannot use.
    pub fn of_managed_engines() -> Self {
        let is_managed = |each: &Capability| !matches!(each, Capability::Generate | Capability::Encode);
        Capability::ALL.iter().copied().filter(is_managed).collect()
    }

    pub fn has(self, capability: Capability) -> bool {
        self.0 & (1 << capability as u64) != 0
    }

    pub fn includes(self, other: Self) -> bool {
        other.0 & !self.0 == 0
    }

    pub fn names(self) -> Vec<String> {
        Capability::ALL.iter().filter(|&&each| self.has(each)).map(|each| each.name().to_owned()).collect()
    }
}

impl FromIterator<Capability> for Capabilities {
    fn from_iter<All: IntoIterator<Item = Capability>>(capabilities: All) -> Self {
        Self(capabilities.into_iter().fold(0, |bits, capability| bits | 1 << capability as u64))
    }
}

impl From<Vec<String>> for Capabilities {
    fn from(names: Vec<String>) -> Self {
        names.iter().filter_map(|name| Capability::from_name(name)).collect()
    }
}

impl From<Capabilities> for Vec<String> {
    fn from(capabilities: Capabilities) -> Self {
        capabilities.names()
    }
}

impl fmt::Display for Capabilities {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.names().join(", "))
    }
}
