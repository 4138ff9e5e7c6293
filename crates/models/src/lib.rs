//! One forward pass for every model, over three backends: our CPU kernels, our GPU kernels, and
//! plain candle operations as the reference for both.

mod backend;
mod compute;
mod decoder;
mod encoder;
mod experts;
pub mod gpu;
mod heads;
mod layer;
mod lora;
mod mixer;
mod parts;
mod plain;
mod plain_delta;
mod processor;
mod readout;
mod reference;
mod stack;
mod stored;
mod tuned;

use aloft_types::{Device, Kernels, Named};
use bytesize::ByteSize;

pub use compute::{Compute, load_on_gpu, load_plain};
pub use processor::{Processor, supports};

/// Goes into `system_fingerprint`. Raise it with any change that alters a bit of any answer on a CPU.
pub const ARITHMETIC_VERSION: u32 = 3;

/// Lists the GPU operations and variants that are to be neither checked nor used.
pub const AVOID_VARIABLE: &str = "ALOFT_GPU_AVOID";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this CPU cannot run the `{}` kernels; it can run {available}", wanted.name())]
    MissingInstructions { wanted: Kernels, available: String },
    #[error("the device `{wanted}` cannot be used: {reason}")]
    MissingDevice { wanted: Device, reason: String },
    #[error("the `{}` kernels run only at `precision = \"f32\"`", .0.name())]
    NeedsF32(Kernels),
    #[error(
        "aloft's GPU kernels cannot run `{0}`\n  help: set `engine = \"vllm\"`, or `precision = \"f32\"` for the slow plain path"
    )]
    NoGpuKernels(&'static str),
    #[error("a GPU holds its KV cache in 16 bits\n  help: leave out `kv_precision`")]
    NoQuantizedCache,
    #[error(
        "cuda:{index} has {free} free, and this worker is to use {budget}\n  help: lower `memory`, or stop what else is on the card"
    )]
    GpuInUse { index: u8, free: ByteSize, budget: ByteSize },
    #[error(
        "the `{operation}` kernel crashed on {device}: {problem}\n  help: set {AVOID_VARIABLE}={operation} to do without it, and please report `aloft gpu-check`"
    )]
    KernelCrashed { device: String, operation: &'static str, problem: String },
    #[error("cannot start the compute threads: {0}")]
    Threads(#[from] std::io::Error),
    #[error(transparent)]
    Load(#[from] candle_core::Error),
}
