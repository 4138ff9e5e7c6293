//! What this machine, or the container that aloft is in, has to give.

use aloft_checkpoint::{Allotment, Architecture, Demand, Misfit, allot};
use aloft_registry::{Pool, Registry};
use bytesize::ByteSize;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

pub struct Machine {
    pub threads: usize,
    pub memory_bytes: u64,
}

impl Machine {
    /// By default every core, and half the memory: the prefix cache in time fills all that it is given.
    pub fn of(pool: &Pool) -> anyhow::Result<Self> {
        let system =
            System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()))?;
        let installed = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
        let memory_bytes = pool.memory_bytes.unwrap_or(installed / 2);
        if memory_bytes > installed {
            let (name, asked, installed) = (&pool.name, ByteSize(memory_bytes), ByteSize(installed));
            anyhow::bail!(
                "the pool `{name}` has memory = {asked}, but this machine has {installed}\n  help: lower it, or leave it out"
            );
        }
        let threads = pool.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        Ok(Self { threads, memory_bytes })
    }

    /// `architectures` are those of the registry's models, in order.
    pub fn fit<'a>(
        &self,
        registry: &'a Registry,
        architectures: impl Iterator<Item = &'a Architecture>,
    ) -> Result<Vec<Allotment>, Misfit> {
        let demands = registry.models.iter().zip(architectures).map(|(model, architecture)| Demand {
            name: &model.name,
            architecture,
            precision: model.precision,
            context: model.context,
            kv_bytes: model.kv_cache_bytes,
            batch: model.batch,
        });
        allot(&demands.collect::<Vec<_>>(), self.memory_bytes)
    }
}
