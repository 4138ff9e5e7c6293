//! The host's side of the kernels in `cuda/`: their shapes, their arguments and their launch geometry.
//!
//! Only the [`Driver`] knows of CUDA, so tests run all the rest, and the kernels themselves, on the CPU.
//! The running sum and the outputs of products are f32. Weights, the inputs of products and the KV cache have 16 bits.

mod attention;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
pub mod cuda;
mod graph;
mod launch;
mod matrix;
mod peak;
mod plan;
mod rows;
mod sample;

use candle_core::{DType, Device, Result, Tensor, bail};
use parking_lot::Mutex;

pub use attention::{Cache, Rotation};
pub use graph::Graph;
pub use launch::{Launch, address};
pub use matrix::Matrix;
pub use plan::{Ids, Plan};
pub use rows::RmsNorm;

const WARP: usize = 32;

/// Runs recorded work again.
pub type Replay = Box<dyn Fn() -> Result<()> + Send>;

/// One stream of work on a device. None of these waits for the work to be done.
pub trait Driver: Send + Sync {
    fn launch(&self, launch: Launch) -> Result<()>;

    /// `output = input × weightsᵀ`, in f32. The output may be some of the columns of a wider tensor.
    fn multiply(&self, output: &Tensor, input: &Tensor, weights: &Tensor) -> Result<()>;

    fn record(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Replay>;
}

pub struct Gpu {
    driver: Box<dyn Driver>,
    device: Device,
    half: DType,
    multiprocessors: usize,
    recording: Mutex<Option<graph::Recording>>,
}

#[derive(Debug, Clone)]
pub struct Card {
    /// Among those that `CUDA_VISIBLE_DEVICES` leaves.
    pub index: u8,
    pub name: String,
    pub memory_bytes: u64,
    /// Bytes a second, from the memory's clock and the width of its bus.
    pub bandwidth: f64,
}

impl Gpu {
    pub fn new(driver: impl Driver + 'static, device: Device, half: DType, multiprocessors: usize) -> Self {
        Self { driver: Box::new(driver), device, half, multiprocessors, recording: Mutex::default() }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// bf16, or f16 on cards that lack it.
    pub fn half(&self) -> DType {
        self.half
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

/// For a block that goes along one row.
fn threads_for(width: usize) -> usize {
    (width / 4).next_multiple_of(WARP).clamp(WARP, 1_024)
}
