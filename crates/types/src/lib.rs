//! The vocabulary that the other crates share. Nothing here does I/O.

pub mod arithmetic;
mod error;
mod event;
pub mod model;
mod money;
mod pool;
pub mod protocol;
mod request;
mod settings;
mod workload;

pub use error::{ApiError, ErrorKind};
pub use event::{Answer, Candidate, Choice, Delta, Event, FinishReason, TokenLogprob, Usage};
pub use money::{DeviceTime, HourlyRate, NanoUsd, TokenPrices};
pub use pool::{Hardware, Pool, Programs, Provider, Tier, WhenIdle};
pub use request::{Conversation, Cut, Input, Message, Prompt, Request, Role, Sampling, Texts, ToolCall};
pub use settings::{BatchLimits, Kernels, Named, Precision, Replication, Slo, Source, Span};
pub use workload::{Budget, BudgetAction, Period, Priority, Tags, Workload};

/// An index into a model's vocabulary.
pub type TokenId = u32;
