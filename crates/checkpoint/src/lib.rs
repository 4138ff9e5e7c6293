//! A model's files: where they are, what they describe, and how much memory that takes.

mod adapter;
mod architecture;
mod arrival;
mod checkpoint;
mod engine_memory;
mod error;
mod estimate;
mod files;
mod fit;
mod gguf;
mod hub;
mod manifest;
mod memory;
mod mirror;
mod model_cache;
mod outline;
mod place;
mod sentence;
mod tensors;

pub use adapter::{Adapter, AdapterManifest, Base, LowRank, Updates};
pub use aloft_types::Task;
pub use architecture::{
    Architecture, Attention, Body, Branches, Decoder, Encoder, Encodings, Experts, FeedForward, KvHeads, KvPlace,
    Layer, LayerInputs, Linear, LinearAttention, Mixer, Mlp, NameAndShape, Norm, Paging, Pooling, Readout, Role, Rope,
    Scoring, SigmoidRouting, Stack, Stage,
};
pub use arrival::Arrivals;
pub use checkpoint::Checkpoint;
pub use engine_memory::EngineDemand;
pub use error::Error;
pub use estimate::{Estimate, GPUS, Load, usable_gpu_bytes};
pub use files::TextFiles;
pub use hub::Hub;
pub use manifest::Manifest;
pub use memory::{Allotment, Demand, DoesNotFit, Footprint, check_fit, rounded_up};
pub use mirror::Mirror;
pub use model_cache::ModelCache;
pub use outline::Outline;
pub use tensors::{StoredTensor, Tensors};
