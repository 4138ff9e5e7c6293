//! The driver for real GPUs, and NVML. It is all the code that the `cuda` feature adds.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::Arc;

use aloft_types::GpuReading;
use candle_core::cuda::cudarc::cublas::{self, CudaBlas};
use candle_core::cuda::cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use candle_core::cuda::cudarc::driver::{
    CudaEvent, CudaFunction, CudaGraph, CudaModule, CudaSlice, CudaStream, DevicePtr, DriverError, PinnedHostSlice,
    result,
};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, CudaStorage, DType, Device, Result, Storage, Tensor, bail};
use nvml_wrapper::Nvml;
use parking_lot::Mutex;

use super::{Download, Driver, Features, Gpu, GpuInfo, Launch, Replay};

const BF16_KERNELS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bf16"));
const F16_KERNELS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/f16"));
/// What NVIDIA advises for Hopper.
const BLAS_WORKSPACE_BYTES: usize = 32 << 20;

/// A step uploads twice, and two steps may be under way.
const STAGING_BUFFERS: usize = 4;
/// It holds the grammars' masks of 512 sequences. A larger upload is copied from ordinary memory.
const STAGING_WORDS: usize = 3 << 20;
/// Names a file that `cuda/build` made, to be used in place of the kernels that were built in.
const KERNELS_VARIABLE: &str = "ALOFT_GPU_KERNELS";

/// Opening a stream or trimming the memory waits for the whole GPU, which would spoil a recording on another stream.
static NOT_WHILE_RECORDING: Mutex<()> = Mutex::new(());
/// Streams that nothing is using. They are kept for the next model, since destroying a cuBLAS handle waits for the
/// whole GPU too, and candle would do it wherever the last tensor happened to be dropped.
static IDLE_STREAMS: Mutex<Vec<&'static Stream>> = Mutex::new(Vec::new());

/// It takes none of their memory.
pub fn gpus() -> std::result::Result<Vec<GpuInfo>, String> {
    let describe = |index: i32| {
        let device = result::device::get(index)?;
        // SAFETY: the driver has just given this device.
        let (memory, kilohertz, bus_bits) = unsafe {
            (
                result::device::total_mem(device)?,
                result::device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?,
                result::device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?,
            )
        };
        // There are two transfers in a cycle.
        let bandwidth = 2e3 * f64::from(kilohertz) * f64::from(bus_bits) / 8.0;
        Ok(GpuInfo {
            index: index as u8,
            name: result::device::get_name(device)?,
            memory_bytes: memory as u64,
            bandwidth,
        })
    };
    let count = result::init().and_then(|()| result::device::get_count());
    // Only the code is shown, since a driver that cannot start may be unable to describe it.
    count.and_then(|count| (0..count).map(describe).collect()).map_err(|DriverError(code)| {
        format!(
            "the CUDA driver answers {code:?}\n  help: see that `nvidia-smi` lists the card, and shows CUDA 13 or later"
        )
    })
}

/// A stream of its own, so that one model can load while another steps.
pub fn open(gpu_info: &GpuInfo) -> Result<Gpu> {
    let idle = IDLE_STREAMS.lock().extract_if(.., |stream| stream.gpu_index == gpu_info.index).next();
    let stream = match idle {
        Some(stream) => stream,
        None => Box::leak(Box::new(new_stream(gpu_info)?)),
    };
    Ok(Gpu::new(Lease(stream), stream.device.clone(), stream.features))
}

fn new_stream(gpu_info: &GpuInfo) -> Result<Stream> {
    let _alone = NOT_WHILE_RECORDING.lock();
    let device = CudaDevice::new_with_stream(gpu_info.index.into())?;
    // SAFETY: this device's tensors are only ever used on its one stream, which orders them.
    unsafe { device.disable_event_tracking() };
    let stream = device.cuda_stream();
    let context = stream.context();
    let capability = context.compute_capability().w()?;
    let (half, built_in) = match capability {
        (8.., _) => (DType::BF16, BF16_KERNELS),
        (7, 5..) => (DType::F16, F16_KERNELS),
        (major, minor) => {
            bail!("{} has compute capability {major}.{minor}, and aloft needs 7.5 or later", gpu_info.name)
        }
    };
    if context.has_async_alloc() {
        // Otherwise each step's activations would go back to the driver at its end, and be mapped again.
        let (threshold, mut all) = (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        // SAFETY: the device is the context's own, and this attribute is a u64.
        unsafe {
            let pool = result::device::get_mem_pool(context.cu_device()).w()?;
            result::mem_pool::set_attribute(pool, threshold, (&raw mut all).cast()).w()?;
        }
    }
    let (blas, workspace) = (CudaBlas::new(Arc::clone(&stream)).w()?, device.alloc_zeros(BLAS_WORKSPACE_BYTES)?);
    let start = start_of(&workspace) as *mut c_void;
    // SAFETY: the workspace has that size, and lives as long as the handle.
    unsafe { cublas::sys::cublasSetWorkspace_v2(*blas.handle(), start, BLAS_WORKSPACE_BYTES) }.result().w()?;
    let module = context.load_module(Ptx::from_binary(kernels(built_in)?)).w()?;
    let attribute = |attribute| context.attribute(attribute).map(|value| value as usize).w();
    let features = Features {
        half,
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        has_copies: capability >= (8, 0),
        has_wgmma: capability == (9, 0),
    };
    let downloads = context.new_stream().w()?;
    let buffer = |_| {
        // SAFETY: any bits are a word.
        let words = unsafe { context.alloc_pinned(STAGING_WORDS) }.w()?;
        Ok(Staging { words, copied: context.new_event(None).w()? })
    };
    let staging = Mutex::new((0..STAGING_BUFFERS).map(buffer).collect::<Result<_>>()?);
    let device = Device::Cuda(device);
    // candle's own kernels are built for one capability. An older GPU cannot load them, and an older build lacks bf16.
    let one = || Tensor::new(&[1f32], &device)?.to_dtype(half);
    if let Err(error) = one().and_then(|target| target.slice_set(&one()?, 0, 0)) {
        let (name, (major, minor)) = (&gpu_info.name, capability);
        bail!("this build does not run on the {name}: {error}\n  help: build it with CUDA_COMPUTE_CAP={major}{minor}");
    }
    let functions = Mutex::default();
    Ok(Stream {
        gpu_index: gpu_info.index,
        device,
        features,
        work: stream,
        downloads,
        staging,
        module,
        functions,
        blas,
        _workspace: workspace,
    })
}

fn kernels(built_in: &[u8]) -> Result<Vec<u8>> {
    let Some(path) = std::env::var_os(KERNELS_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from) else {
        return Ok(built_in.to_vec());
    };
    std::fs::read(&path).or_else(|error| bail!("{KERNELS_VARIABLE} is {}: {error}", path.display()))
}

/// What no process holds.
pub fn free_bytes(gpu: &Gpu) -> Result<u64> {
    Ok(gpu.device.as_cuda_device()?.cuda_stream().context().mem_get_info().w()?.0 as u64)
}

pub fn gauge(gpus: &[GpuInfo]) -> std::result::Result<impl Fn() -> Vec<GpuReading> + Send + Sync + use<>, String> {
    let nvml = Nvml::init().map_err(|error| error.to_string())?;
    // NVML numbers the GPUs in its own way, and does not heed `CUDA_VISIBLE_DEVICES`.
    let identify = |gpu_info: &GpuInfo| {
        let uuid = result::device::get(gpu_info.index.into()).and_then(result::device::get_uuid);
        let hex: String = uuid.map_err(|error| error.to_string())?.bytes.map(|byte| format!("{byte:02x}")).concat();
        Ok((
            gpu_info.index,
            format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]),
        ))
    };
    let gpus = gpus.iter().map(identify).collect::<std::result::Result<Vec<_>, String>>()?;
    Ok(move || {
        let read = |(index, uuid): &(u8, String)| {
            let device = nvml.device_by_uuid(uuid.as_str()).ok()?;
            let memory = device.memory_info().ok();
            Some(GpuReading {
                index: *index,
                memory_bytes: memory.as_ref().map(|memory| memory.total),
                memory_used_bytes: memory.map(|memory| memory.used),
                utilization: device.utilization_rates().ok().map(|percent| f64::from(percent.gpu) / 1e2),
                power_watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
            })
        };
        gpus.iter().filter_map(read).collect()
    })
}

pub(super) fn address(storage: &CudaStorage) -> Result<u64> {
    Ok(match &storage.slice {
        CudaStorageSlice::U8(slice) => start_of(slice),
        CudaStorageSlice::U32(slice) => start_of(slice),
        CudaStorageSlice::BF16(slice) => start_of(slice),
        CudaStorageSlice::F16(slice) => start_of(slice),
        CudaStorageSlice::F32(slice) => start_of(slice),
        _ => bail!("no kernel takes this type"),
    })
}

/// The address of the first element of a tensor that is on a GPU.
fn tensor_address(tensor: &Tensor) -> Result<u64> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { bail!("this tensor is not on a GPU") };
    Ok(address(storage)? + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
}

fn start_of<T>(slice: &CudaSlice<T>) -> u64 {
    slice.device_ptr(slice.stream()).0
}

struct Stream {
    gpu_index: u8,
    device: Device,
    features: Features,
    work: Arc<CudaStream>,
    /// Results come back on this, so that they do not wait behind the next step.
    downloads: Arc<CudaStream>,
    /// The one that was used longest ago is first.
    staging: Mutex<VecDeque<Staging>>,
    module: Arc<CudaModule>,
    /// Each with the shared memory that it is allowed so far.
    functions: Mutex<HashMap<&'static str, (CudaFunction, u32)>>,
    blas: CudaBlas,
    _workspace: CudaSlice<u8>,
}

/// Pinned memory, which the GPU copies from when its turn comes.
struct Staging {
    words: PinnedHostSlice<u32>,
    copied: CudaEvent,
}

impl Stream {
    fn function(&self, kernel: &'static str, shared_bytes: u32) -> Result<sys::CUfunction> {
        let mut functions = self.functions.lock();
        let (function, allowed) = match functions.entry(kernel) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert((self.module.load_function(kernel).w()?, 0)),
        };
        if shared_bytes > *allowed {
            let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(attribute, shared_bytes as i32).w()?;
            *allowed = shared_bytes;
        }
        Ok(function.cu_function())
    }
}

/// The sole use of a stream, until this is dropped.
struct Lease(&'static Stream);

impl Drop for Lease {
    fn drop(&mut self) {
        // A stream that can no longer be waited for is of no use to the next model.
        if self.trim().is_ok() {
            let _alone = NOT_WHILE_RECORDING.lock();
            // SAFETY: the device is the context's own. It frees only the graphs' memory that is not in use.
            let _ = unsafe { sys::cuDeviceGraphMemTrim(self.0.work.context().cu_device()) };
            IDLE_STREAMS.lock().push(self.0);
        }
    }
}

struct Instance(CudaGraph);

// SAFETY: a graph may be used from any thread, though not from two at once, and this is not `Sync`.
unsafe impl Send for Instance {}

impl Instance {
    fn run(&self) -> Result<()> {
        self.0.launch().w()
    }
}

impl Driver for Lease {
    fn launch(&self, Launch { kernel, grid, threads, shared_bytes, mut arguments, .. }: Launch) -> Result<()> {
        self.0.work.context().bind_to_thread().w()?;
        let function = self.0.function(kernel, shared_bytes)?;
        let (stream, mut parameters) = (self.0.work.cu_stream(), [arguments.as_mut_ptr().cast()]);
        // SAFETY: only `Gpu::launch` makes a launch, from tensors whose shapes were checked against its geometry. The
        // stream frees a tensor only after the kernels that were launched while it lived.
        unsafe { result::launch_kernel(function, grid.into(), (threads, 1, 1), shared_bytes, stream, &mut parameters) }
            .w()
    }

    fn multiply(&self, output: &Tensor, input: &Tensor, weights: &Tensor) -> Result<()> {
        use cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        use cublas::sys::cudaDataType::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};

        let ((tokens, inputs), rows) = (input.dims2()?, weights.dim(0)?);
        let half = if weights.dtype() == DType::BF16 { CUDA_R_16BF } else { CUDA_R_16F };
        let pointer = |tensor: &Tensor| tensor_address(tensor).map(|address| address as *mut c_void);
        let (one, zero) = (1f32, 0f32);
        self.0.work.context().bind_to_thread().w()?;
        // SAFETY: `Gpu::multiply` has checked the shapes and the types. cuBLAS reads by columns, so it sees each
        // tensor transposed.
        unsafe {
            cublas::result::gemm_ex(
                *self.0.blas.handle(),
                CUBLAS_OP_T,
                CUBLAS_OP_N,
                rows as i32,
                tokens as i32,
                inputs as i32,
                (&raw const one).cast(),
                pointer(weights)?,
                half,
                inputs as i32,
                pointer(input)?,
                half,
                inputs as i32,
                (&raw const zero).cast(),
                pointer(output)?,
                CUDA_R_32F,
                output.stride()[0] as i32,
                cublas::sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublas::sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .w()
    }

    fn record(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Replay> {
        let _alone = NOT_WHILE_RECORDING.lock();
        self.0.work.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).w()?;
        let outcome = work();
        // A tensor that failed to be freed leaves its error in the context, which would keep the capture from ending.
        let freeing = self.0.work.context().check_err();
        let graph = self.0.work.end_capture(sys::CUgraphInstantiate_flags_enum(0));
        outcome.and(freeing.w())?;
        let Some(instance) = graph.w()?.map(Instance) else { bail!("nothing was recorded") };
        Ok(Box::new(move || instance.run()))
    }

    fn upload(&self, words: &[u32]) -> Result<Tensor> {
        let Stream { device, work, staging, .. } = self.0;
        if words.len() > STAGING_WORDS {
            return Tensor::new(words, device);
        }
        let mut staging = staging.lock();
        staging.rotate_left(1);
        let Staging { words: buffer, copied } = &mut staging[STAGING_BUFFERS - 1];
        copied.synchronize().w()?;
        let buffer = &mut buffer.as_mut_slice().w()?[..words.len()];
        buffer.copy_from_slice(words);
        // SAFETY: the copy fills the tensor. The buffer is never freed, and is not written again until `copied` has
        // passed.
        unsafe {
            let tensor = Tensor::empty(words.len(), DType::U32, device)?;
            result::memcpy_htod_async(tensor_address(&tensor)?, buffer, work.cu_stream()).w()?;
            copied.record(work).w().map(|()| tensor)
        }
    }

    fn download(&self, words: &Tensor) -> Result<Download> {
        let (done, words, downloads) = (self.0.work.record_event(None).w()?, words.clone(), &self.0.downloads);
        if words.dtype() != DType::U32 || !words.is_contiguous() {
            bail!("only contiguous words can be downloaded, not {words:?}");
        }
        Ok(Box::new(move || {
            done.synchronize().w()?;
            let mut host = vec![0u32; words.elem_count()];
            // SAFETY: the tensor has that many words and is written by now. Both outlive the copy, which is waited for.
            unsafe { result::memcpy_dtoh_async(&mut host, tensor_address(&words)?, downloads.cu_stream()) }.w()?;
            downloads.synchronize().w().map(|()| host)
        }))
    }

    fn trim(&self) -> Result<()> {
        // The pool can give up only what the stream has finished freeing.
        self.0.work.synchronize().w()?;
        let (context, _alone) = (self.0.work.context(), NOT_WHILE_RECORDING.lock());
        if context.has_async_alloc() {
            // SAFETY: the device is the context's own, and the pool keeps the memory that is in use.
            unsafe {
                result::mem_pool::trim_to(result::device::get_mem_pool(context.cu_device()).w()?, 0).w()?;
            }
        }
        Ok(())
    }
}
