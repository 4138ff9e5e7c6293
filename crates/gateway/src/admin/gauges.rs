//! How things stand at the moment of a scrape: the figures of `aloft status`, as Prometheus reads them.

use std::collections::HashSet;

use aloft_types::{GpuReading, Named};
use aloft_wire::admin::{FleetStatus, MachineState, MemoryUse, ModelStatus, RegistryState, Status};
use prometheus::proto::MetricFamily;
use prometheus::{Gauge, GaugeVec, Opts, Registry, TextEncoder};

use super::state::Admin;
use crate::telemetry::register;

/// They are made anew for each scrape, so a worker's series end with it.
#[derive(Default)]
struct Gauges(Registry);

impl Admin {
    pub async fn scrape(&self) -> String {
        let gauges = Gauges::of_role(true);
        if let Ok(status) = self.status().await {
            gauges.gateway(&status);
            gauges.models(&status);
            gauges.fleet(&status);
            gauges.gpus(&status.fleet);
        }
        let limits = gauges.family("aloft_budget_usd", &["workload"], "This period's budget, with its overrides.");
        let spent = gauges.family("aloft_budget_spent_usd", &["workload"], "How much of it is spent.");
        for (workload, budget) in self.accounts.budget_states() {
            limits.with_label_values(&[&workload]).set(budget.limit().usd());
            spent.with_label_values(&[&workload]).set(budget.spent.usd());
        }
        let limit = self.accounts.memory.limit();
        gauges.one("aloft_request_memory_limit_bytes", "The memory for all requests in flight.", limit as f64);
        let held = gauges.family("aloft_request_memory_bytes", &["workload"], "How much of it is held.");
        for (workload, bytes) in self.accounts.memory_use() {
            held.with_label_values(&[&workload]).set(bytes as f64);
        }
        encode(&[gauges.0.gather(), self.metering.metrics.gather()].concat())
    }
}

pub fn scrape_standby() -> String {
    encode(&Gauges::of_role(false).0.gather())
}

impl Gauges {
    fn of_role(is_active: bool) -> Self {
        let gauges = Self::default();
        gauges.one("aloft_active", "1 on the active gateway, and 0 on a standby.", is_active.into());
        let build = gauges.family("aloft_build_info", &["version"], "Always 1.");
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1.0);
        gauges
    }

    fn one(&self, name: &str, help: &str, value: f64) {
        register(&self.0, Gauge::new(name, help)).set(value);
    }

    fn family(&self, name: &str, labels: &[&str], help: &str) -> GaugeVec {
        register(&self.0, GaugeVec::new(Opts::new(name, help), labels))
    }

    fn gateway(&self, Status { ledger, registry, .. }: &Status) {
        let (is_recording, is_reachable) = (ledger.problem.is_none(), ledger.outage.is_none());
        let (spooled, is_refused) = (ledger.waiting_requests as f64, registry.state == RegistryState::Refused);
        self.one(
            "aloft_ledger_up",
            "0 while requests are refused because they cannot be recorded.",
            is_recording.into(),
        );
        self.one("aloft_database_up", "0 while rows wait on the gateway's disk instead.", is_reachable.into());
        self.one("aloft_spooled_requests", "Requests whose rows are waiting for the database.", spooled);
        self.one("aloft_registry_refused", "1 while the latest edit of the registry is refused.", is_refused.into());
    }

    fn models(&self, status: &Status) {
        let by_model = |name: &str, help: &str, count: fn(&ModelStatus) -> usize| {
            let family = self.family(name, &["model"], help);
            for model in &status.fleet.models {
                family.with_label_values(&[&model.name]).set(count(model) as f64);
            }
            family
        };
        let queued =
            by_model("aloft_queued_requests", "Requests that are waiting for their first step.", |model| model.queued);
        let running = by_model("aloft_running_requests", "Requests that are being answered.", |model| model.running);
        by_model("aloft_replicas", "Replicas that can answer now.", |model| model.replicas);
        by_model("aloft_expected_replicas", "Those, and the ones on their way.", |model| model.expected_replicas);

        let down = self.family("aloft_engines_down", &["model"], "Managed engines that are restarting beside others.");
        for replica in status.fleet.workers.iter().flat_map(|worker| &worker.replicas) {
            if let Some(engine) = &replica.engine {
                down.with_label_values(&[&replica.model]).add(engine.down.len() as f64);
            }
        }

        let servers = self.family(
            "aloft_upstream_servers_up",
            &["model"],
            "An upstream's servers that are neither ejected nor drained.",
        );
        for upstream in &status.upstreams {
            let up =
                upstream.servers.iter().filter(|server| server.problem.is_none() && server.state == "ready").count();
            servers.with_label_values(&[&upstream.name]).set(up as f64);
            queued.with_label_values(&[&upstream.name]).set(upstream.queued as f64);
            let in_flight: usize = upstream.servers.iter().map(|server| server.running).sum();
            running.with_label_values(&[&upstream.name]).set(in_flight as f64);
        }
    }

    fn fleet(&self, Status { fleet, upstreams, upstream_hourly_usd, .. }: &Status) {
        self.one("aloft_fleet_hourly_usd", "What every machine together costs an hour.", fleet.hourly_usd);
        self.one("aloft_upstream_hourly_usd", "The part of that which upstream servers cost.", *upstream_hourly_usd);
        if let Some(limit) = fleet.max_hourly_usd {
            self.one("aloft_fleet_max_hourly_usd", "The limit on the rest of it.", limit);
        }
        let machines = self.family("aloft_machines", &["pool", "tier", "state"], "Machines, by their state.");
        let failing =
            self.family("aloft_pool_failing", &["pool"], "1 while a pool cannot be listed, or its launches fail.");
        for pool in &fleet.pools {
            machines.with_label_values(&[&pool.name, &pool.tier, MachineState::Ready.name()]).set(0.0);
            failing.with_label_values(&[&pool.name]).set(pool.problem.is_some().into());
        }
        let mut counted = HashSet::new();
        let servers = upstreams.iter().flat_map(|upstream| &upstream.servers);
        for server in servers.filter(|server| server.hourly_usd.is_some() && counted.insert(&server.id)) {
            machines.with_label_values(&[&server.pool, &server.tier, &server.state]).inc();
        }
        let memory = self.family(
            "aloft_worker_memory_bytes",
            &["worker", "pool", "device", "part"],
            "The memory budget of each of a worker's devices, in its parts.",
        );
        for worker in fleet.machines() {
            machines.with_label_values(&[&worker.pool, &worker.tier, worker.state.name()]).inc();
            let device = worker.device.as_deref().unwrap_or_default();
            for (part, bytes) in worker.memory.iter().flat_map(memory_parts) {
                memory.with_label_values(&[&worker.id, &worker.pool, device, part]).set(bytes as f64);
            }
        }
    }

    fn gpus(&self, fleet: &FleetStatus) {
        let by_gpu = |name: &str, help: &str, figure: fn(&GpuReading) -> Option<f64>| {
            let family = self.family(name, &["worker", "pool", "gpu"], help);
            for worker in &fleet.workers {
                for (index, value) in worker.gpus.iter().filter_map(|gpu| Some((gpu.index, figure(gpu)?))) {
                    family.with_label_values(&[&worker.id, &worker.pool, &index.to_string()]).set(value);
                }
            }
        };
        by_gpu("aloft_gpu_memory_bytes", "A GPU's memory.", |gpu| Some(gpu.memory_bytes? as f64));
        by_gpu("aloft_gpu_memory_used_bytes", "How much of it any process holds.", |gpu| {
            Some(gpu.memory_used_bytes? as f64)
        });
        by_gpu("aloft_gpu_utilization_ratio", "The share of the time in which some kernel ran.", |gpu| gpu.utilization);
        by_gpu("aloft_gpu_power_watts", "What a GPU draws.", |gpu| gpu.power_watts);
    }
}

fn memory_parts(memory: &MemoryUse) -> [(&'static str, u64); 5] {
    [
        ("weights", memory.weights_bytes),
        ("scratch", memory.scratch_bytes),
        ("kv_used", memory.kv_used_bytes),
        ("kv_free", memory.kv_free_bytes),
        ("unassigned", memory.unassigned_bytes),
    ]
}

fn encode(families: &[MetricFamily]) -> String {
    TextEncoder::new().encode_to_string(families).unwrap_or_default()
}
