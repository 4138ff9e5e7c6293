//! The vocabulary that the other crates share. Nothing here does I/O.

pub mod arithmetic;
mod capabilities;
mod conversation;
mod device;
pub mod draw;
mod engine;
mod error;
mod event;
pub mod form;
pub mod guess;
mod json_types;
pub mod memory;
pub mod model;
mod money;
mod off_peak;
mod page;
mod pool;
mod prefixes;
pub mod protocol;
mod provider;
mod request;
mod sampling_defaults;
mod schedule;
mod settings;
mod speed;
mod stats;
mod tool_format;
mod workload;

pub use capabilities::{Capabilities, Capability};
pub use conversation::{ContentPart, Conversation, Message, Role, Tool, ToolCall, ToolChoice, Tools};
pub use device::{Device, GpuReading};
pub use engine::{AdapterSlots, EngineCapacity, EngineKind, EngineLaunch, EngineReport, EngineRequest, EngineSettings};
pub use error::{ApiError, ErrorKind};
pub use event::{Answer, Call, Candidate, Choice, Delta, Event, FinishReason, Part, TokenLogprob, Usage};
pub use form::ReasoningState;
pub use json_types::JsonTypes;
pub use money::{DeviceTime, HourlyRate, NanoUsd, TokenPrices};
pub use off_peak::OffPeak;
pub use pool::{Hardware, Pool, Tier, WhenIdle};
pub use prefixes::{PrefixHashes, RecentPrefixes};
pub use provider::{Ec2, Pods, Programs, Provider};
pub use request::{Cut, Format, Input, Pattern, Prompt, PromptChoice, Request, Sampling, Texts};
pub use sampling_defaults::SamplingDefaults;
pub use schedule::{Schedule, Window};
pub use settings::{
    BatchLimits, BatchSettings, Kernels, KvPrecision, Named, Precision, Replication, Slo, Source, Span, Speculation,
    Task,
};
pub use stats::{Activity, Limit, WorkerStats};
pub use tool_format::{OutputFormat, ToolFormat};
pub use workload::{Budget, BudgetAction, CostKind, Period, Priority, Tags, Workload};

/// An index into a model's vocabulary.
pub type TokenId = u32;
