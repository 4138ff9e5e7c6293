//! What a device must do, and what it says of itself.

use candle_core::{DType, Result, Tensor};

/// Runs recorded work again.
pub type Replay = Box<dyn Fn() -> Result<()> + Send>;

/// Waits for the work that came before it was asked for, and no later work, and gives a tensor's words.
pub type Download = Box<dyn FnOnce() -> Result<Vec<u32>> + Send>;

/// One stream of work on a device. Only `trim` waits for the work to be done.
pub trait Driver: Send + Sync {
    fn launch(&self, launch: Launch) -> Result<()>;

    /// `output = input × weightsᵀ`, in f32. The output may be some of the columns of a wider tensor.
    fn multiply(&self, output: &Tensor, input: &Tensor, weights: &Tensor) -> Result<()>;

    fn record(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Replay>;

    /// For what each step sends. A copy from ordinary memory may wait for the work before it.
    fn upload(&self, words: &[u32]) -> Result<Tensor>;

    fn download(&self, words: &Tensor) -> Result<Download>;

    /// Gives the memory of freed tensors back to the GPU, for other processes.
    fn trim(&self) -> Result<()>;
}

#[derive(Clone)]
#[non_exhaustive]
pub struct Launch {
    pub kernel: &'static str,
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
    /// The kernel's one struct.
    pub arguments: Vec<u32>,
    /// All that its addresses point into, but for the KV cache.
    pub tensors: Vec<Tensor>,
}

/// What the launches need to know of a GPU.
#[derive(Debug, Clone, Copy)]
pub struct Features {
    /// bf16, or f16 on GPUs that lack it.
    pub half: DType,
    pub multiprocessors: usize,
    /// The most that a block may have.
    pub shared_bytes: usize,
    /// Asynchronous copies into shared memory.
    pub has_copies: bool,
    pub has_wgmma: bool,
}

/// A GPU that is present, and may not have been opened.
#[derive(Debug, Clone)]
pub struct GpuInfo {
    /// Among those that `CUDA_VISIBLE_DEVICES` leaves.
    pub index: u8,
    pub name: String,
    pub memory_bytes: u64,
    /// Bytes a second, from the memory's clock and the width of its bus.
    pub bandwidth: f64,
}
