//! What this machine, or the container that aloft is in, has to give, and the workers on it.

use std::sync::Arc;

use aloft_kernels::gpu::cuda;
use aloft_managed::{BusyClock, Gpu, Host};
use aloft_models::gpu::Operation;
use aloft_models::{ARITHMETIC_VERSION, AVOID_VARIABLE, Compute, Processor};
use aloft_registry::parse_name;
use aloft_types::protocol::{ALOFT_VERSION, Files, Hello, LoadTimes, Replica};
use aloft_types::{Capabilities, Device, Hardware, Kernels, Pool, Provider};
use aloft_worker::{Loader, Worker};
use anyhow::{Context, Result, anyhow, bail};
use bytesize::ByteSize;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::devices::Devices;
use crate::loading::ModelFiles;
use crate::variable;

/// Gives each pool on this machine the memory and threads that it does not name: an equal part for
/// each worker that could be running on the same devices.
pub fn share_out(pools: &mut [Pool]) -> Result<()> {
    let about = |pool: &Pool| format!("pool `{}`", pool.name);
    let mut local: Vec<_> = pools.iter_mut().filter(|pool| pool.provider.is_local()).collect();
    let claims =
        local.iter().map(|pool| Ok((Devices::find(&pool.hardware).with_context(|| about(pool))?, pool.max_machines)));
    let claims = claims.collect::<Result<Vec<_>>>()?;
    let workers = claims.iter().map(|(_, workers)| workers).sum::<usize>().max(1);
    for (pool, (devices, _)) in local.iter_mut().zip(&claims) {
        // The embedded worker is often the only one, so it keeps every core.
        let core_sharers = if pool.provider == Provider::Embedded { 1 } else { workers };
        pool.hardware.threads.get_or_insert((cores() / core_sharers).max(1));
        let sharers = |gpu: Option<&Gpu>| {
            claims.iter().filter(|(others, _)| others.overlaps(gpu)).map(|(_, workers)| workers).sum::<usize>()
        };
        let sharers = devices.gpus.iter().map(|gpu| sharers(Some(gpu))).max().unwrap_or_else(|| sharers(None)).max(1);
        if devices.processors.is_empty() && pool.hardware.device == Device::Auto {
            pool.hardware.device = Device::Cuda(None);
        }
        pool.hardware.memory_bytes =
            Some(budget(devices.usable_bytes(), pool.hardware.memory_bytes, sharers).with_context(|| about(pool))?);
    }
    Ok(())
}

/// What a pool's workers will run, as far as can be told from here.
pub fn kernels(pool: &Pool) -> Kernels {
    let here = pool.provider.is_local().then(|| Devices::find(&pool.hardware).ok()).flatten();
    match (here, pool.hardware.device) {
        (Some(devices), _) => devices.kernels(),
        (None, Device::Cuda(_)) => Kernels::Cuda,
        (None, Device::Metal) => Kernels::Metal,
        (None, Device::Auto | Device::Cpu) => pool.hardware.kernels,
    }
}

/// One for each device.
pub fn start_workers(hardware: Hardware, model_files: ModelFiles) -> Result<(Hello, Worker)> {
    let found = Devices::find(&hardware)?;
    let (devices, threads) = (found.count(), hardware.threads.unwrap_or_else(cores));
    let model_files = Arc::new(model_files);
    let hello = Hello {
        version: Some(ALOFT_VERSION.into()),
        device: if devices == 1 { found.name.clone() } else { format!("{devices} × {}", found.name) },
        devices,
        memory_bytes: budget(found.usable_bytes(), hardware.memory_bytes, 1)?,
        threads,
        kernels: found.kernels(),
        arithmetic: ARITHMETIC_VERSION,
        capabilities: if found.processors.is_empty() {
            Capabilities::of_managed_engines()
        } else {
            Capabilities::all()
        },
    };
    if cfg!(feature = "cuda") && hardware.device == Device::Auto && found.gpus.is_empty() {
        tracing::warn!(problem = cuda::gpus().err(), "`device` is auto, and this worker runs on the CPU");
    }
    let unwanted = unwanted_operations(hardware.cuda_graphs)?;
    let loader = |processor: &Processor| -> Result<Loader> {
        let compute = Compute::on(processor, threads.div_ceil(devices), hello.memory_bytes, &unwanted)?;
        let model_files = Arc::clone(&model_files);
        Ok(Arc::new(move |replica: &Replica, times: &mut LoadTimes| {
            let loaded = model_files.load(replica, &compute, times).map_err(|error| format!("{error:#}"));
            loaded.inspect_err(|problem| tracing::error!(model = replica.model, problem, "cannot load"))
        }))
    };
    let loaders = found.processors.iter().map(loader).collect::<Result<_>>()?;
    let adapter_files = Arc::clone(&model_files);
    let locate_adapter =
        Arc::new(move |files: &Files| adapter_files.locate_adapter(files).map_err(|error| format!("{error:#}")));
    let locate = move |files: &Files| model_files.locate_for_engine(files).map_err(|error| format!("{error:#}"));
    let clock = Arc::new(BusyClock::new(devices));
    let host = Host { gpus: found.gpus.clone(), threads, locate: Arc::new(locate), locate_adapter, clock };
    let worker = Worker::spawn(loaders, Some(host), found.monitor())?;
    Ok((hello, worker))
}

/// The GPU operations that the operator has turned off.
pub fn unwanted_operations(cuda_graphs: bool) -> Result<Vec<Operation>> {
    let names = variable(AVOID_VARIABLE).unwrap_or_default();
    let parse = |name: &str| parse_name(name).map_err(|problem| anyhow!("{AVOID_VARIABLE} {problem}"));
    let named = names.split([',', ' ']).filter(|name| !name.is_empty()).map(parse);
    named.chain((!cuda_graphs).then_some(Ok(Operation::Graphs))).collect()
}

/// What a worker may take of each of its devices, when there are this many `workers` on them. A GPU has `usable_bytes`.
pub fn budget(usable_bytes: Option<u64>, asked: Option<u64>, workers: usize) -> Result<u64> {
    match (usable_bytes, asked) {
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
