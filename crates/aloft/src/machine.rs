//! What this machine, or the container that aloft is in, has to give, and a worker on it.

use std::sync::Arc;

use aloft_checkpoint::{Allotment, Checkpoint, Footprint, Hub, Mirror};
use aloft_models::{ARITHMETIC_VERSION, Compute};
use aloft_types::model::{Model, PAGE_TOKENS};
use aloft_types::protocol::{Hello, Replica};
use aloft_types::{Hardware, Named, Pool, Provider};
use aloft_worker::Worker;
use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// Gives each pool on this machine the memory and threads that it does not name: an equal part for
/// each worker that could be running.
pub fn share_out(pools: &mut [Pool]) -> Result<()> {
    let is_local = |pool: &Pool| pool.provider.is_local();
    let workers = pools.iter().filter(|pool| is_local(pool)).map(|pool| pool.max_machines).sum::<usize>().max(1);
    for pool in pools.iter_mut().filter(|pool| is_local(pool)) {
        // The embedded worker is often the only one, so it keeps every core.
        let core_sharers = if pool.provider == Provider::Embedded { 1 } else { workers };
        pool.hardware.threads.get_or_insert((cores() / core_sharers).max(1));
        let memory = memory(pool.hardware.memory_bytes, workers).with_context(|| format!("pool `{}`", pool.name))?;
        pool.hardware.memory_bytes = Some(memory);
    }
    Ok(())
}

/// `mirror` is where a worker on a machine of its own gets the files that it lacks.
pub fn start_worker(hardware: Hardware, mirror: Option<Mirror>) -> Result<(Hello, Worker)> {
    let threads = hardware.threads.unwrap_or_else(cores);
    let compute = Compute::new(hardware.kernels, threads)?;
    let hello = Hello {
        device: "cpu".into(),
        memory_bytes: memory(hardware.memory_bytes, 1)?,
        threads,
        kernels: compute.kernels(),
        arithmetic: ARITHMETIC_VERSION,
    };
    let loader = move |replica: &Replica| {
        let loaded = load(replica, &compute, mirror.as_ref()).map_err(|error| format!("{error:#}"));
        loaded.inspect_err(|problem| tracing::error!(model = replica.model, problem, "cannot load"))
    };
    Ok((hello, Worker::spawn(Arc::new(loader))?))
}

fn load(replica: &Replica, compute: &Compute, mirror: Option<&Mirror>) -> Result<Box<dyn Model>> {
    let Replica { model, files, precision, kv_precision, batch, context, kv_pages } = replica;
    let source = mirror.map_or(Ok(files.source.clone()), |mirror| mirror.locate(files))?;
    let checkpoint = Checkpoint::open(&source, &Hub::from_env())?;
    let footprint = Footprint::of(&checkpoint.architecture, *precision, *kv_precision, *batch);
    let weights =
        compute.load(&checkpoint, *precision, &Allotment { footprint, kv_pages: *kv_pages, context: *context })?;
    tracing::info!(
        model,
        precision = precision.name(),
        kernels = compute.kernels().name(),
        weights = %ByteSize(footprint.weights),
        context,
        kv_cache_tokens = kv_pages * PAGE_TOKENS,
        "loaded",
    );
    Ok(weights)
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
