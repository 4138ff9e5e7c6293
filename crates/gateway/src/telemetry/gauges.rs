//! How things stand at the moment of a scrape: the figures of `aloft status`, as Prometheus reads them.

use prometheus::{Gauge, GaugeVec, Opts, Registry, TextEncoder};
use serde_json::Value;

use super::metrics::register;
use crate::Gateway;

/// They are made anew for each scrape, so a worker's series end with it.
#[derive(Default)]
struct Gauges(Registry);

impl Gauges {
    fn one(&self, name: &str, help: &str, value: Option<f64>) {
        value.inspect(|&value| register(&self.0, Gauge::new(name, help)).set(value));
    }

    fn family(&self, name: &str, labels: &[&str], help: &str) -> GaugeVec {
        register(&self.0, GaugeVec::new(Opts::new(name, help), labels))
    }

    fn role(is_active: bool) -> Self {
        let gauges = Self::default();
        gauges.one("aloft_active", "1 on the active gateway, and 0 on a standby.", Some(is_active.into()));
        gauges
            .family("aloft_build_info", &["version"], "Always 1.")
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1.0);
        gauges
    }

    fn gateway(&self, status: &Value) {
        let (ledger, is_refused) = (&status["ledger"], status["registry"]["state"] == "refused");
        self.one(
            "aloft_ledger_up",
            "0 while requests are refused because they cannot be recorded.",
            Some(ledger["problem"].is_null().into()),
        );
        self.one(
            "aloft_database_up",
            "0 while rows wait on the gateway's disk instead.",
            Some(ledger["outage"].is_null().into()),
        );
        self.one(
            "aloft_spooled_requests",
            "Requests whose rows are waiting for the database.",
            ledger["waiting_requests"].as_f64(),
        );
        self.one(
            "aloft_registry_refused",
            "1 while the latest edit of the registry is refused.",
            Some(is_refused.into()),
        );
    }

    fn models(&self, status: &Value) {
        for (name, field, help) in [
            ("aloft_queued_requests", "queued", "Requests that are waiting for their first step."),
            ("aloft_running_requests", "running", "Requests that are being answered."),
            ("aloft_replicas", "replicas", "Replicas that can answer now."),
            ("aloft_expected_replicas", "expected_replicas", "Those, and the ones on their way."),
        ] {
            let family = self.family(name, &["model"], help);
            items(&status["models"])
                .for_each(|model| family.with_label_values(&[text(&model["name"])]).set(number(&model[field])));
        }
        let servers =
            self.family("aloft_upstream_servers_up", &["model"], "An upstream's servers that are not ejected.");
        for upstream in items(&status["upstreams"]) {
            let up = items(&upstream["servers"]).filter(|server| server["problem"].is_null()).count();
            servers.with_label_values(&[text(&upstream["name"])]).set(up as f64);
        }
    }

    fn fleet(&self, status: &Value) {
        self.one("aloft_fleet_hourly_usd", "What every machine together costs an hour.", status["hourly_usd"].as_f64());
        self.one("aloft_fleet_max_hourly_usd", "The limit on that.", status["max_hourly_usd"].as_f64());
        let machines = self.family("aloft_machines", &["pool", "tier", "state"], "Machines, by their state.");
        let failing =
            self.family("aloft_pool_failing", &["pool"], "1 while a pool cannot be listed, or its launches fail.");
        for pool in items(&status["pools"]) {
            machines.with_label_values(&[text(&pool["name"]), text(&pool["tier"]), "ready"]).set(0.0);
            failing.with_label_values(&[text(&pool["name"])]).set(pool["problem"].is_string().into());
        }
        let memory = self.family(
            "aloft_worker_memory_bytes",
            &["worker", "pool", "device", "part"],
            "The memory budget of each of a worker's devices, in its parts.",
        );
        for worker in items(&status["workers"]).chain(items(&status["departing"])) {
            let [id, pool, tier, state, device] =
                ["id", "pool", "tier", "state", "device"].map(|field| text(&worker[field]));
            machines.with_label_values(&[pool, tier, state]).inc();
            for (part, bytes) in worker["memory"].as_object().into_iter().flatten() {
                memory.with_label_values(&[id, pool, device, part.trim_end_matches("_bytes")]).set(number(bytes));
            }
        }
    }

    fn gpus(&self, status: &Value) {
        for (name, field, help) in [
            ("aloft_gpu_memory_bytes", "memory_bytes", "A card's memory."),
            ("aloft_gpu_memory_used_bytes", "memory_used_bytes", "How much of it any process holds."),
            ("aloft_gpu_utilization_ratio", "utilization", "The share of the time in which some kernel ran."),
            ("aloft_gpu_power_watts", "power_watts", "What a card draws."),
        ] {
            let family = self.family(name, &["worker", "pool", "gpu"], help);
            for worker in items(&status["workers"]) {
                for gpu in items(&worker["gpus"]).filter(|gpu| gpu[field].is_number()) {
                    let labels = [text(&worker["id"]), text(&worker["pool"]), &gpu["index"].to_string()];
                    family.with_label_values(&labels).set(number(&gpu[field]));
                }
            }
        }
    }
}

impl Gateway {
    pub(crate) fn scrape(&self) -> String {
        let gauges = Gauges::role(true);
        if let Ok(status) = self.status() {
            gauges.gateway(&status);
            gauges.models(&status);
            gauges.fleet(&status);
            gauges.gpus(&status);
        }
        let limits = gauges.family("aloft_budget_usd", &["workload"], "This period's budget, with its overrides.");
        let spent = gauges.family("aloft_budget_spent_usd", &["workload"], "How much of it is spent.");
        for (workload, budget_state) in self.accounts.budget_states() {
            limits.with_label_values(&[&workload]).set(budget_state.limit().usd());
            spent.with_label_values(&[&workload]).set(budget_state.spent.usd());
        }
        TextEncoder::new().encode_to_string(&[gauges.0.gather(), self.metrics.gather()].concat()).unwrap_or_default()
    }

    pub(crate) fn scrape_standby() -> String {
        TextEncoder::new().encode_to_string(&Gauges::role(false).0.gather()).unwrap_or_default()
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_default()
}
