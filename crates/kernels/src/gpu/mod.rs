//! The host's side of the kernels in `cuda/`: their shapes, their arguments and their launch geometry.
//!
//! Only the [`Driver`] knows of CUDA, so tests run all the rest, and the kernels themselves, on the CPU.
//! The running sum and the outputs of products are f32. Weights, the inputs of products and the KV cache have 16 bits.

mod address;
mod attention;
mod cache;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
pub mod cuda;
mod driver;
mod experts;
mod graph;
mod launch;
mod layout;
mod matrix;
mod plan;
mod product;
mod recording;
mod rows;
mod sample;
mod timing;
mod variant;

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};
use parking_lot::Mutex;

pub use address::address;
pub use attention::Rotation;
pub use cache::Cache;
pub use driver::{Download, Driver, Features, GpuInfo, Launch, Replay};
pub use experts::Mixture;
pub use graph::Graph;
pub use matrix::{Matrix, Packed};
pub use plan::{Ids, Plan};
pub use rows::RmsNorm;
pub use sample::Samples;
pub use variant::Variant;

const WARP: usize = 32;
/// See `panel.cuh`.
const PANEL_DEPTH: usize = 64;
const PANEL_ROW_BYTES: usize = 2 * PANEL_DEPTH;

/// Clones share one stream. Its tensors should be dropped before the last clone is, which gives their memory back.
#[derive(Clone)]
pub struct Gpu {
    driver: Arc<dyn Driver>,
    device: Device,
    features: Features,
    variants: Vec<Variant>,
    recording: Arc<Mutex<Option<recording::Recording>>>,
}

impl Gpu {
    /// It uses every variant that the GPU can run.
    pub fn new(driver: impl Driver + 'static, device: Device, features: Features) -> Self {
        let variants = Variant::ALL.into_iter().filter(|variant| variant.runs_on(&features)).collect();
        Self { driver: Arc::new(driver), device, features, variants, recording: Arc::default() }
    }

    /// The same stream, with only some of the variants.
    #[must_use]
    pub fn keeping(&self, keep: impl Fn(Variant) -> bool) -> Self {
        Self { variants: self.variants.iter().copied().filter(|&variant| keep(variant)).collect(), ..self.clone() }
    }

    pub fn uses(&self, variant: Variant) -> bool {
        self.variants.contains(&variant)
    }

    /// See [`Driver::trim`].
    pub fn trim(&self) -> Result<()> {
        self.driver.trim()
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// bf16, or f16 on GPUs that lack it.
    pub fn half(&self) -> DType {
        self.features.half
    }

    /// For a kernel to fill.
    fn empty(&self, rows: usize, width: usize, dtype: DType) -> Result<Tensor> {
        // SAFETY: any bits are a number.
        unsafe { Tensor::empty((rows, width), dtype, &self.device) }.inspect(|tensor| self.note_made(tensor))
    }

    /// A kernel takes its sizes on trust, so each of its tensors goes through here.
    fn expect(&self, tensor: &Tensor, dtype: DType, dims: &[usize]) -> Result<()> {
        let fits = tensor.dtype() == dtype && tensor.dims() == dims && tensor.is_contiguous();
        if !fits || !tensor.device().same_device(&self.device) {
            bail!("expected a contiguous {dtype:?} tensor of shape {dims:?} on {:?}, got {tensor:?}", self.device);
        }
        Ok(())
    }
}

/// For a block that goes along one row, with four numbers for each thread.
fn threads_for(width: usize) -> usize {
    width.div_ceil(4).next_multiple_of(WARP).clamp(WARP, 1_024)
}
