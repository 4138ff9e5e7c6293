//! What this machine, or the container that aloft is in, has to give, and the workers on it.

use std::sync::{Arc, Mutex};

use aloft_checkpoint::{Allotment, Checkpoint, Footprint, Hub, Mirror};
use aloft_kernels::gpu::{GpuInfo, cuda};
use aloft_models::gpu::Operation;
use aloft_models::{ARITHMETIC_VERSION, AVOID_VARIABLE, Compute, Processor};
use aloft_registry::parse_name;
use aloft_types::model::{Model, PAGE_TOKENS};
use aloft_types::protocol::{Hello, Replica};
use aloft_types::{Capabilities, Device, Hardware, Kernels, Named, Pool, Provider};
use aloft_worker::{GpuMonitor, Loader, Worker};
use anyhow::{Context, Result, anyhow, bail};
use bytesize::ByteSize;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::variable;

/// Gives each pool on this machine the memory and threads that it does not name: an equal part for
/// each worker that could be running on the same devices.
pub fn share_out(pools: &mut [Pool]) -> Result<()> {
    let about = |pool: &Pool| format!("pool `{}`", pool.name);
    let mut local: Vec<_> = pools.iter_mut().filter(|pool| pool.provider.is_local()).collect();
    let claims =
        local.iter().map(|pool| Ok((Processor::all(&pool.hardware).with_context(|| about(pool))?, pool.max_machines)));
    let claims = claims.collect::<Result<Vec<_>>>()?;
    let workers = claims.iter().map(|(_, workers)| workers).sum::<usize>().max(1);
    let place = |processor: &Processor| processor.gpu_info().map(|gpu_info| gpu_info.index);
    for (pool, (processors, _)) in local.iter_mut().zip(&claims) {
        // The embedded worker is often the only one, so it keeps every core.
        let core_sharers = if pool.provider == Provider::Embedded { 1 } else { workers };
        pool.hardware.threads.get_or_insert((cores() / core_sharers).max(1));
        let sharers = |own: &Processor| {
            let same = claims.iter().filter(|(others, _)| others.iter().any(|other| place(other) == place(own)));
            same.map(|(_, workers)| workers).sum()
        };
        let sharers = processors.iter().map(sharers).fold(1, usize::max);
        pool.hardware.memory_bytes =
            Some(budget(processors, pool.hardware.memory_bytes, sharers).with_context(|| about(pool))?);
    }
    Ok(())
}

/// What a pool's workers will run, as far as can be told from here.
pub fn kernels(pool: &Pool) -> Kernels {
    let here = pool.provider.is_local().then(|| Processor::all(&pool.hardware).ok()).flatten();
    match (here, pool.hardware.device) {
        (Some(processors), _) => processors[0].kernels(),
        (None, Device::Cuda(_)) => Kernels::Cuda,
        (None, Device::Metal) => Kernels::Metal,
        (None, Device::Auto | Device::Cpu) => pool.hardware.kernels,
    }
}

/// One for each device. `mirror` is where a machine of its own gets the files that it lacks.
pub fn start_workers(hardware: Hardware, mirror: Option<Mirror>) -> Result<(Hello, Worker)> {
    let processors = Processor::all(&hardware)?;
    let threads = hardware.threads.unwrap_or_else(cores);
    let devices = processors.len();
    let first = &processors[0];
    let mirror = mirror.map(Arc::new);
    let hello = Hello {
        device: if devices == 1 { first.to_string() } else { format!("{devices} × {first}") },
        devices,
        memory_bytes: budget(&processors, hardware.memory_bytes, 1)?,
        threads,
        kernels: first.kernels(),
        arithmetic: ARITHMETIC_VERSION,
        capabilities: Capabilities::all(),
    };
    if cfg!(feature = "cuda") && hardware.device == Device::Auto && first.gpu_info().is_none() {
        tracing::warn!(problem = cuda::gpus().err(), "`device` is auto, and this worker runs on the CPU");
    }
    let unwanted = unwanted_operations(hardware.cuda_graphs)?;
    let loader = |processor: &Processor| -> Result<Loader> {
        let compute = Compute::on(processor, threads.div_ceil(devices), hello.memory_bytes, &unwanted)?;
        let mirror = mirror.clone();
        Ok(Arc::new(move |replica: &Replica| {
            let loaded = load(replica, &compute, mirror.as_deref()).map_err(|error| format!("{error:#}"));
            loaded.inspect_err(|problem| tracing::error!(model = replica.model, problem, "cannot load"))
        }))
    };
    let worker = Worker::spawn(processors.iter().map(loader).collect::<Result<_>>()?, gauge(&processors))?;
    Ok((hello, worker))
}

/// The GPU operations that the operator has turned off.
pub fn unwanted_operations(cuda_graphs: bool) -> Result<Vec<Operation>> {
    let names = variable(AVOID_VARIABLE).unwrap_or_default();
    let parse = |name: &str| parse_name(name).map_err(|problem| anyhow!("{AVOID_VARIABLE} {problem}"));
    let named = names.split([',', ' ']).filter(|name| !name.is_empty()).map(parse);
    named.chain((!cuda_graphs).then_some(Ok(Operation::Graphs))).collect()
}

fn gauge(processors: &[Processor]) -> Option<GpuMonitor> {
    let gpus: Vec<GpuInfo> = processors.iter().map(|processor| processor.gpu_info().cloned()).collect::<Option<_>>()?;
    let gauge = cuda::gauge(&gpus).inspect_err(|problem| tracing::warn!(problem, "NVML cannot be read"));
    Some(Arc::new(gauge.ok()?))
}

fn load(replica: &Replica, compute: &Compute, mirror: Option<&Mirror>) -> Result<Box<dyn Model>> {
    let Replica { model, files, precision, kv_precision, batch, context, kv_pages } = replica;
    // A machine's workers all want the same files at once, and only the first need fetch them.
    static FETCHING: Mutex<()> = Mutex::new(());
    let checkpoint = {
        let _turn = FETCHING.lock();
        let source = mirror.map_or(Ok(files.source.clone()), |mirror| mirror.locate(files))?;
        Checkpoint::open(&source, &Hub::from_env())?
    };
    let footprint = Footprint::of(&checkpoint.architecture, *precision, *kv_precision, *batch);
    let weights = compute.load(
        &checkpoint,
        *precision,
        &Allotment { footprint, batch: *batch, kv_pages: *kv_pages, context: *context },
    )?;
    tracing::info!(
        model,
        precision = precision.name(),
        kernels = compute.kernels().name(),
        weights = %ByteSize(footprint.weights),
        context,
        kv_cache_tokens = kv_pages * PAGE_TOKENS,
        batch_tokens = batch.tokens,
        batch_sequences = batch.sequences,
        "loaded",
    );
    Ok(weights)
}

/// What a worker may take of each of its devices, when there are this many `workers` on them.
pub fn budget(processors: &[Processor], asked: Option<u64>, workers: usize) -> Result<u64> {
    match (processors.iter().filter_map(Processor::usable_bytes).min(), asked) {
        (None, _) => memory(asked, workers),
        // `memory = "80 GiB"` is how people name a GPU, so it means all that the GPU can spare.
        (Some(usable), Some(asked)) => Ok(asked.min(usable)),
        (Some(usable), None) => Ok(usable / workers as u64),
    }
}

/// By default the workers share half of the memory: the prefix cache in time fills all that it is given.
pub fn memory(asked: Option<u64>, workers: usize) -> Result<u64> {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()))?;
    let installed = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    if let Some(asked) = asked.filter(|&asked| asked > installed) {
        bail!(
            "`memory` is {}, but this machine has {}\n  help: lower it, or leave it out",
            ByteSize(asked),
            ByteSize(installed)
        );
    }
    Ok(asked.unwrap_or(installed / 2 / workers as u64))
}

/// Each connection is an open file, and many systems start a process with room for only 1,024.
pub fn allow_more_files() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::warn!(%error, limit = limit.current, "cannot raise the limit on open files");
    }
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
