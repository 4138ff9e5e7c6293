//! What a build without the `cuda` feature has in place of `cuda.rs`.

use aloft_types::GpuReading;
use candle_core::{CudaStorage, Result, bail};

use super::{Gpu, GpuInfo};

const ABSENT: &str = "this aloft was built without CUDA";

pub fn gpus() -> std::result::Result<Vec<GpuInfo>, String> {
    Err(format!("{ABSENT}\n  help: build it with `cargo build --release --features cuda`, or use the CUDA image"))
}

pub fn open(_: &GpuInfo) -> Result<Gpu> {
    bail!("{ABSENT}")
}

pub fn free_bytes(_: &Gpu) -> Result<u64> {
    bail!("{ABSENT}")
}

pub fn gauge(_: &[GpuInfo]) -> std::result::Result<fn() -> Vec<GpuReading>, String> {
    Err(ABSENT.into())
}

pub(super) fn address(_: &CudaStorage) -> Result<u64> {
    bail!("{ABSENT}")
}
