//! A kernel's launch, as a candle op on its output.

use candle_core::{CpuStorage, CudaStorage, InplaceOp1, Layout, Result, Tensor};

use super::address::{address, halves, host_address};
use super::{Gpu, Launch, cuda};

pub(super) struct Geometry {
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

/// A field of a kernel's struct that is not an address.
pub(super) trait Word {
    fn word(self) -> u32;
}

impl Word for usize {
    /// What is too large for a kernel is more than any real size.
    fn word(self) -> u32 {
        self.try_into().unwrap_or(u32::MAX)
    }
}

impl Word for u32 {
    fn word(self) -> u32 {
        self
    }
}

impl Word for f32 {
    fn word(self) -> u32 {
        self.to_bits()
    }
}

impl Word for bool {
    fn word(self) -> u32 {
        self.into()
    }
}

macro_rules! words {
    ($($field:expr),* $(,)?) => { [$($crate::gpu::launch::Word::word($field)),*] };
}
pub(super) use words;

impl Geometry {
    pub fn new(grid: [usize; 3], threads: usize) -> Self {
        Self { grid, threads, shared_bytes: 0 }
    }

    pub fn sharing(self, words: usize) -> Self {
        Self { shared_bytes: words * size_of::<u32>(), ..self }
    }
}

impl Gpu {
    /// The kernel's struct has `output`, then the `tensors`, and then the `words`.
    pub(super) fn launch(
        &self,
        kernel: &'static str,
        geometry: Geometry,
        output: &Tensor,
        tensors: &[Option<&Tensor>],
        words: &[u32],
    ) -> Result<()> {
        if geometry.grid.contains(&0) {
            return Ok(());
        }
        // The op fills in the output's address.
        let mut arguments = vec![0; 2];
        for tensor in tensors {
            arguments.extend(halves(tensor.map_or(Ok(0), address)?));
        }
        arguments.extend(words);
        arguments.resize(arguments.len().next_multiple_of(2), 0);
        let launch = Launch {
            kernel,
            grid: geometry.grid.map(Word::word),
            threads: geometry.threads.word(),
            shared_bytes: geometry.shared_bytes.word(),
            arguments,
            tensors: tensors.iter().copied().flatten().chain([output]).cloned().collect(),
        };
        self.note_used(&launch.tensors);
        output.inplace_op1(&Op { gpu: self, launch, element_bytes: output.dtype().size_in_bytes() })
    }
}

struct Op<'a> {
    gpu: &'a Gpu,
    launch: Launch,
    element_bytes: usize,
}

impl Op<'_> {
    fn run(&self, storage: u64, layout: &Layout) -> Result<()> {
        let mut launch = self.launch.clone();
        launch.arguments[..2].copy_from_slice(&halves(storage + (layout.start_offset() * self.element_bytes) as u64));
        self.gpu.driver.launch(launch)
    }
}

impl InplaceOp1 for Op<'_> {
    fn name(&self) -> &'static str {
        self.launch.kernel
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        self.run(host_address(storage)?, layout)
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> Result<()> {
        self.run(cuda::address(storage)?, layout)
    }
}
