//! A model's files: where they are, what they describe, and how much memory that takes.

mod architecture;
mod checkpoint;
mod engine_memory;
mod error;
mod estimate;
mod files;
mod gguf;
mod hub;
mod manifest;
mod memory;
mod mirror;
mod outline;
mod place;
mod tensors;

pub use aloft_types::Task;
pub use architecture::{
    Architecture, Body, Decoder, DecoderLayer, Encoder, EncoderLayer, Encodings, Experts, FeedForward, Linear, Mlp,
    NameAndShape, Norm, Output, Pooling, Role, Rope,
};
pub use checkpoint::Checkpoint;
pub use engine_memory::EngineDemand;
pub use error::Error;
pub use estimate::{Estimate, GPUS, Load, usable_gpu_bytes};
pub use files::TextFiles;
pub use hub::Hub;
pub use manifest::Manifest;
pub use memory::{Allotment, Demand, DoesNotFit, Footprint, check_fit};
pub use mirror::Mirror;
pub use outline::Outline;
pub use tensors::{StoredTensor, Tensors};
