//! Following the registry: the pools, and the versions of models, that the fleet is to have.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::Machine;
use aloft_policy::{MachineCapacity, RoutingTable, Service};
use aloft_registry::Model;
use aloft_types::memory::DeviceSize;
use aloft_types::protocol::Hello;
use aloft_types::{Capabilities, Device, Kernels, Named, Pool, Provider, Replication};
use jiff::Timestamp;

use super::plane::ControlPlane;
use super::version::{Version, service};

/// A version that no name leads to is loaded only for as long as its last requests need it.
const OUTGOING: Replication = Replication { min: 0, max: usize::MAX, idle_timeout: Duration::from_millis(1) };

/// What the fleet is to have. Other pools are emptied, and other versions go when their requests have.
pub struct Desired {
    pub pools: Vec<Pool>,
    pub settings: aloft_registry::Fleet,
    /// Each with the settings that it is to be kept by.
    pub versions: Vec<(Arc<Version>, Model)>,
}

impl ControlPlane {
    /// Gives each version a place, or finds the one that it has. A new version loads only on demand until it is desired.
    pub fn register(&mut self, versions: Vec<Version>) -> Vec<Arc<Version>> {
        let now = Timestamp::now();
        let registered = versions.into_iter().map(|version| self.register_one(now, version)).collect();
        self.update_pools(now);
        registered
    }

    pub fn set_desired(&mut self, desired: Desired) {
        for known in &mut self.pools {
            (known.min_machines, known.max_machines) = (0, 0);
        }
        self.listed_pools = desired.pools.iter().map(|pool| pool.name.clone()).collect();
        for pool in desired.pools {
            self.reconciler.configure(&pool);
            match self.pool_named(&pool.name) {
                Some(index) => self.pools[index] = pool,
                None => self.pools.push(pool),
            }
        }
        self.settings = desired.settings;

        // Where a version is listed twice, the first counts.
        let wanted: HashMap<_, _> =
            desired.versions.iter().rev().map(|(version, model)| (version.slot, model)).collect();
        for version in self.versions.iter().flatten() {
            wanted.get(&version.slot).into_iter().for_each(|settings| version.set_adapter_bytes(settings));
            let current = wanted.get(&version.slot).map(|settings| service(settings));
            self.controller.set_service(version.slot, current.unwrap_or_else(|| outgoing(version)));
        }
        let now = Timestamp::now();
        self.update_pools(now);
        self.reprice(now);
    }

    /// Why the fleet cannot be changed to these pools while it runs.
    pub fn check_pools(&self, pools: &[Pool]) -> Result<(), String> {
        let embedded = |pools: &[Pool]| {
            pools.iter().find(|pool| pool.provider == Provider::Embedded).map(|pool| pool.name.clone())
        };
        let is_converted = |pool: &&Pool| {
            self.pools.iter().any(|old| old.name == pool.name && old.provider.name() != pool.provider.name())
        };
        // A build without CUDA takes GPUs only for managed engines, and a worker's devices are settled as it starts.
        let needs_other_devices = |pool: &&Pool| {
            self.pools.iter().filter(|old| old.name == pool.name && old.provider == Provider::Embedded).any(|old| {
                old.hardware.runs_engines != pool.hardware.runs_engines && old.hardware.device != pool.hardware.device
            })
        };
        if embedded(&self.pools) != embedded(pools) {
            let running = embedded(&self.pools).map_or("none".into(), |name| format!("[pools.{name}]"));
            Err(format!("adding, removing or renaming the embedded pool takes a restart; the one running is {running}"))
        } else if let Some(pool) = pools.iter().find(is_converted) {
            Err(format!("the pool `{}` has run with another `provider`; give it a new name, or restart", pool.name))
        } else if let Some(pool) = pools.iter().find(needs_other_devices) {
            Err(format!(
                "this `engine` moves the pool `{}` between the CPU and its GPUs, which takes a restart",
                pool.name
            ))
        } else {
            Ok(())
        }
    }

    /// Finds a file that one of the versions is made of.
    pub fn path_of(&self, digest: &str) -> Option<PathBuf> {
        let versions = self.versions.iter().flatten();
        versions
            .flat_map(|version| version.draft.iter().chain([&version.files]))
            .find_map(|files| files.path_of(digest))
    }

    pub(super) fn drop_unused_versions(&mut self, now: Timestamp, table: &RoutingTable) {
        let is_over =
            |version: &mut Arc<Version>| Arc::strong_count(version) == 1 && table.coverage(version.slot).is_unused;
        if self.versions.iter_mut().filter_map(|version| version.take_if(is_over)).count() > 0 {
            self.update_pools(now);
        }
    }

    /// Tells the controller what each pool's machines can hold.
    pub(super) fn update_pools(&mut self, now: Timestamp) {
        let pools = self.pools.iter().enumerate().map(|(index, pool)| (pool.clone(), self.expected_capacity(index)));
        self.controller.set_pools(now, pools.collect(), self.settings.max_rate);
        self.restore_measurements();
    }

    /// That of a machine whose worker has said `hello`.
    pub(super) fn capacity(&self, pool: usize, hello: &Hello) -> MachineCapacity {
        MachineCapacity {
            devices: hello.devices,
            device: DeviceSize { memory_bytes: hello.memory_bytes, is_gpu: hello.kernels == Kernels::Cuda },
            capabilities: hello.capabilities,
            ..self.expected_capacity(pool)
        }
    }

    /// That of a pool's next machine, from its settings and its latest worker. With neither, it may hold anything.
    fn expected_capacity(&self, index: usize) -> MachineCapacity {
        let pool = &self.pools[index];
        let latest = self.latest_hosts.get(&index).map(|host| &host.hello);
        let memory_bytes = pool.hardware.memory_bytes.or(latest.map(|hello| hello.memory_bytes));
        let is_gpu = match pool.hardware.device {
            Device::Auto => latest.is_some_and(|hello| hello.kernels == Kernels::Cuda),
            named => matches!(named, Device::Cuda(_)) && memory_bytes.is_some(),
        };
        let needs = |version: &Option<Arc<Version>>| {
            let version = version.as_ref()?;
            version.model.settings.may_run_on(pool).then(|| version.needs_in(pool))
        };
        // Until one has joined, a machine is taken to have the GPUs that its models ask for.
        let models: Arc<[_]> = self.versions.iter().map(needs).collect();
        let most_gpus = || models.iter().flatten().map(|needs| needs.gpus()).max().unwrap_or(1);
        MachineCapacity {
            devices: latest.map_or_else(most_gpus, |hello| hello.devices),
            device: DeviceSize { memory_bytes: memory_bytes.unwrap_or(u64::MAX), is_gpu },
            capabilities: latest.map_or_else(Capabilities::all, |hello| hello.capabilities),
            models,
        }
    }

    fn register_one(&mut self, now: Timestamp, mut version: Version) -> Arc<Version> {
        if let Some(known) = self.version(&version.id) {
            return Arc::clone(known);
        }
        let slot = self.versions.iter().position(Option::is_none).unwrap_or_else(|| {
            self.versions.push(None);
            self.versions.len() - 1
        });
        self.controller.add_model(now, slot, outgoing(&version));
        version.slot = slot;
        Arc::clone(self.versions[slot].insert(Arc::new(version)))
    }

    /// A machine that aloft does not rent is billed at its pool's new price from now on.
    fn reprice(&mut self, now: Timestamp) {
        let mut changes = Vec::new();
        for (id, connection) in &mut self.connections {
            let Some(contract) = self.controller.machine(id).map(|machine| &machine.contract) else { continue };
            let Pool { provider, tier, rate, .. } = &self.pools[contract.pool];
            if !provider.rents() && (contract.tier, contract.rate) != (*tier, *rate) {
                let machine = Machine { id: id.to_string(), tier: tier.name().into(), ..connection.host.bill.clone() };
                let bill = machine.repriced(*rate, now);
                connection.meter = Some(self.recorder.meter(bill.clone()));
                changes.push((Arc::clone(id), bill));
            }
        }
        for (id, bill) in changes {
            self.rebill(&id, bill);
        }
    }
}

fn outgoing(version: &Version) -> Service {
    Service { replication: OUTGOING, is_current: false, ..service(&version.model.settings) }
}
