//! A device that is ready for models, and the backend that each is loaded onto.

use std::sync::Arc;

use aloft_checkpoint::{Allotment, Body, Checkpoint};
use aloft_kernels::gpu::{Gpu, GpuInfo, cuda};
use aloft_kernels::{Cpu, PackedFile};
use aloft_types::model::Model;
use aloft_types::{Kernels, KvPrecision, Precision};
use bytesize::ByteSize;
use candle_core::Device;

use crate::backend::{Backend, Loader};
use crate::decoder::Decoder;
use crate::encoder::Encoder;
use crate::gpu::check::Check;
use crate::gpu::{GpuDecoder, OnGpu, Operation, Operations};
use crate::plain::{Plain, Unbatched};
use crate::processor::isa;
use crate::tuned::Tuned;
use crate::{Error, Processor, supports};

/// What does the arithmetic for all the models of one worker.
pub struct Compute {
    kernels: Kernels,
    device: ComputeDevice,
}

/// The device in use, with what its backend needs.
enum ComputeDevice {
    Reference,
    Cpu(Arc<Cpu>),
    /// The CPU rounds the weights as they load.
    Cuda {
        gpu_info: GpuInfo,
        cpu: Arc<Cpu>,
        avoided: Vec<Operation>,
    },
    Metal(Device),
}

impl Compute {
    /// On the CPU.
    pub fn new(wanted: Kernels, threads: usize) -> Result<Self, Error> {
        Self::on(&Processor::cpu(wanted)?, threads, 0, &[])
    }

    /// A GPU must have `budget` free. Each of its operations is checked before it is trusted, unless it is `unwanted`.
    pub fn on(processor: &Processor, threads: usize, budget: u64, unwanted: &[Operation]) -> Result<Self, Error> {
        let device = match processor {
            Processor::Cpu(None) => ComputeDevice::Reference,
            Processor::Cpu(Some(isa)) => ComputeDevice::Cpu(Arc::new(Cpu::new(*isa, threads)?)),
            Processor::Metal => ComputeDevice::Metal(Device::new_metal(0)?),
            Processor::Cuda(gpu_info) => {
                let gpu = cuda::open(gpu_info)?;
                let cpu = Arc::new(Cpu::new(isa(Kernels::Auto)?, threads)?);
                let free = cuda::free_bytes(&gpu)?;
                if free < budget {
                    return Err(Error::GpuInUse {
                        index: gpu_info.index,
                        free: ByteSize(free),
                        budget: ByteSize(budget),
                    });
                }
                let avoided = Check::avoided(&gpu, &cpu, &format!("cuda:{}", gpu_info.index), unwanted)?;
                ComputeDevice::Cuda { gpu_info: gpu_info.clone(), cpu, avoided }
            }
        };
        Ok(Self { kernels: processor.kernels(), device })
    }

    /// Never [`Kernels::Auto`].
    pub fn kernels(&self) -> Kernels {
        self.kernels
    }

    pub fn load(
        &self,
        checkpoint: &Checkpoint,
        precision: Precision,
        memory: &Allotment,
    ) -> Result<Box<dyn Model>, Error> {
        self.load_with(checkpoint, precision, memory, None)
    }

    /// Only the CPU kernels use a [`PackedFile`].
    pub fn keeps_packed_weights(&self) -> bool {
        matches!(self.device, ComputeDevice::Cpu(_))
    }

    pub fn load_with(
        &self,
        checkpoint: &Checkpoint,
        precision: Precision,
        memory: &Allotment,
        packed: Option<Arc<PackedFile>>,
    ) -> Result<Box<dyn Model>, Error> {
        let kv_precision = if memory.footprint.kv_bits == 8 { KvPrecision::Q8 } else { KvPrecision::Auto };
        supports(self.kernels, precision, kv_precision)?;
        match &self.device {
            ComputeDevice::Reference => Ok(Box::new(Unbatched(load_plain(checkpoint, Device::Cpu, memory)?))),
            ComputeDevice::Cpu(cpu) => assemble(
                Tuned::new(Arc::clone(cpu), &checkpoint.architecture, precision, memory, packed)?,
                checkpoint,
                precision,
                memory,
            ),
            ComputeDevice::Metal(device) => load_plain(checkpoint, device.clone(), memory),
            ComputeDevice::Cuda { gpu_info, .. } if precision == Precision::F32 => assemble(
                Plain::on_gpu(cuda::open(gpu_info)?, &checkpoint.architecture, memory)?,
                checkpoint,
                precision,
                memory,
            ),
            ComputeDevice::Cuda { gpu_info, cpu, avoided } => {
                load_on_gpu(cuda::open(gpu_info)?, cpu, avoided, checkpoint, precision, memory)
            }
        }
    }
}

/// The model in f32 on plain candle operations, which run on any device.
pub fn load_plain(checkpoint: &Checkpoint, device: Device, memory: &Allotment) -> Result<Box<dyn Model>, Error> {
    assemble(Plain::new(device, &checkpoint.architecture, memory)?, checkpoint, Precision::F32, memory)
}

/// The model on our GPU kernels, but for the `avoided` operations.
pub fn load_on_gpu(
    gpu: Gpu,
    cpu: &Arc<Cpu>,
    avoided: &[Operation],
    checkpoint: &Checkpoint,
    precision: Precision,
    memory: &Allotment,
) -> Result<Box<dyn Model>, Error> {
    if !checkpoint.architecture.has_gpu_kernels() {
        return Err(Error::NoGpuKernels(checkpoint.architecture.family));
    }
    let backend = OnGpu::new(Operations::new(&gpu, cpu, avoided), &checkpoint.architecture, memory)?;
    let Body::Decoder(decoder) = &checkpoint.architecture.body else {
        return assemble(backend, checkpoint, precision, memory);
    };
    let decoder = Decoder::load(Loader::new(backend, checkpoint, precision, memory.context), decoder)?;
    Ok(Box::new(GpuDecoder::new(decoder, memory)))
}

fn assemble<B: Backend + 'static>(
    backend: B,
    checkpoint: &Checkpoint,
    precision: Precision,
    memory: &Allotment,
) -> Result<Box<dyn Model>, Error> {
    let loader = Loader::new(backend, checkpoint, precision, memory.context);
    Ok(match &checkpoint.architecture.body {
        Body::Decoder(decoder) => Box::new(Decoder::load(loader, decoder)?),
        Body::Encoder(encoder) => Box::new(Encoder::load(loader, encoder)?),
    })
}
