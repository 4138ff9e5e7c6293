//! Choices that an operator makes and more than one crate acts on.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// An enum that operators spell out in `models.toml` or on the command line.
pub trait Named: Copy + 'static {
    const ALL: &[Self];

    fn name(self) -> &'static str;

    /// Ignores letter case, and takes `_` for `-`.
    fn from_name(text: &str) -> Option<Self> {
        let text = text.trim().replace('_', "-");
        Self::ALL.iter().copied().find(|value| value.name().eq_ignore_ascii_case(&text))
    }

    fn names() -> Vec<&'static str> {
        Self::ALL.iter().map(|value| value.name()).collect()
    }
}

/// Where a model's files are.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// `gguf` is one file's path within the repository.
    Hub {
        repo: String,
        revision: String,
        gguf: Option<String>,
    },
    Folder(PathBuf),
    Gguf(PathBuf),
}

impl Source {
    pub fn hub(repo: &str) -> Self {
        Self::Hub { repo: repo.into(), revision: "main".into(), gguf: None }
    }

    /// A GGUF file was quantized with care, and is left as it is.
    pub fn default_precision(&self) -> Precision {
        match self {
            Self::Gguf(_) | Self::Hub { gguf: Some(_), .. } => Precision::Stored,
            _ => Precision::Q8,
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hub { repo, gguf: Some(file), .. } => write!(f, "{repo}/{file}"),
            Self::Hub { repo, .. } => f.write_str(repo),
            Self::Folder(path) | Self::Gguf(path) => path.display().fmt(f),
        }
    }
}

/// What a model can be asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Task {
    Generate,
    Embed,
    Rerank,
}

impl Named for Task {
    const ALL: &[Self] = &[Self::Generate, Self::Embed, Self::Rerank];

    fn name(self) -> &'static str {
        match self {
            Self::Generate => "generate",
            Self::Embed => "embed",
            Self::Rerank => "rerank",
        }
    }
}

/// How weights are held in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Precision {
    Q4,
    Q8,
    Bf16,
    F32,
    /// Each matrix as its file has it.
    Stored,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Speculation {
    Auto,
    Off,
}

impl Named for Speculation {
    const ALL: &[Self] = &[Self::Auto, Self::Off];

    fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Off => "off",
        }
    }
}

impl Precision {
    /// That of a draft model from `source`, beside a model at this one.
    #[must_use]
    pub fn of_draft(self, source: &Source) -> Self {
        if self == Self::F32 { self } else { source.default_precision() }
    }

    /// Those that any file can be loaded at, smallest first.
    pub const CONVERSIONS: [Self; 4] = [Self::Q4, Self::Q8, Self::Bf16, Self::F32];
}

impl Named for Precision {
    const ALL: &[Self] = &[Self::Q4, Self::Q8, Self::Bf16, Self::F32, Self::Stored];

    fn name(self) -> &'static str {
        match self {
            Self::Q4 => "q4",
            Self::Q8 => "q8",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::Stored => "stored",
        }
    }
}

/// How keys and values are held in memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum KvPrecision {
    #[default]
    Auto,
    Q8,
}

impl KvPrecision {
    /// Beside f32 weights nothing is rounded.
    pub fn bits(self, weights: Precision) -> usize {
        match (weights, self) {
            (Precision::F32, _) => 32,
            (_, Self::Auto) => 16,
            (_, Self::Q8) => 8,
        }
    }
}

impl Named for KvPrecision {
    const ALL: &[Self] = &[Self::Auto, Self::Q8];

    fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Q8 => "q8",
        }
    }
}

/// Which code does the arithmetic.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kernels {
    /// The fastest that the CPU runs.
    #[default]
    Auto,
    Avx512Vnni,
    Avx2,
    Neon,
    Portable,
    /// Plain candle operations: slow, and the standard that the others are tested against.
    Reference,
    /// These two follow from the device, and cannot be asked for by name.
    Cuda,
    Metal,
}

impl Named for Kernels {
    const ALL: &[Self] = &[Self::Auto, Self::Avx512Vnni, Self::Avx2, Self::Neon, Self::Portable, Self::Reference];

    fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Avx512Vnni => "avx512-vnni",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
            Self::Reference => "reference",
            Self::Cuda => "cuda",
            Self::Metal => "metal",
        }
    }
}

/// The most that one engine step takes on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchLimits {
    /// Prompt and generated tokens together.
    pub tokens: usize,
    /// At most `tokens`, so that every running sequence moves in every step.
    pub sequences: usize,
}

impl Default for BatchLimits {
    /// A CPU's, and the least that a GPU has.
    fn default() -> Self {
        Self { tokens: 256, sequences: 64 }
    }
}

/// The limits that the operator has set. The others depend on the device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchSettings {
    pub tokens: Option<usize>,
    pub sequences: Option<usize>,
}

impl BatchSettings {
    pub fn or(self, defaults: BatchLimits) -> BatchLimits {
        let tokens = self.tokens.unwrap_or(defaults.tokens.max(self.sequences.unwrap_or(0)));
        BatchLimits { tokens, sequences: self.sequences.unwrap_or(defaults.sequences.min(tokens)) }
    }

    /// What they come to on a CPU. A model that fits with these can be served.
    pub fn least(self) -> BatchLimits {
        self.or(BatchLimits::default())
    }
}

/// The latency that a model's requests should get.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Slo {
    /// TTFT: the time to the first token.
    pub first_token: Duration,
    /// TPOT: the time per output token after that.
    pub per_token: Duration,
}

impl Default for Slo {
    fn default() -> Self {
        Self { first_token: Duration::from_secs(2), per_token: Duration::from_millis(100) }
    }
}

/// How many workers hold a model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Replication {
    /// With 0, the model loads on demand.
    pub min: usize,
    pub max: usize,
    /// How long a model that loads on demand stays where it is not needed.
    pub idle_timeout: Duration,
}

impl Default for Replication {
    fn default() -> Self {
        Self { min: 1, max: usize::MAX, idle_timeout: Duration::from_secs(5 * 60) }
    }
}

/// A length of time for people to read.
pub struct Span(pub Duration);

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tenths = |seconds: f64| (self.0.as_secs_f64() / seconds * 10.0).round() / 10.0;
        match self.0.as_secs() {
            0 => write!(f, "{} ms", self.0.as_millis()),
            1..120 => write!(f, "{} s", tenths(1.0)),
            120..7_200 => write!(f, "{} min", tenths(60.0)),
            7_200..172_800 => write!(f, "{} h", tenths(3_600.0)),
            _ => write!(f, "{} days", tenths(86_400.0)),
        }
    }
}
