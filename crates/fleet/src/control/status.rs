//! The fleet's part of `aloft status` and `aloft audit`, and the audit that is sent every day.

use std::sync::Arc;
use std::time::Duration;

use aloft_ledger::Machine as Billed;
use aloft_policy::{Decision, Machine, State, since};
use aloft_types::memory::MemoryShare;
use aloft_types::{HourlyRate, Named, NanoUsd, Pool, Tier};
use aloft_wire::admin::{
    Audit, DecisionStatus, EngineStatus, FleetStatus, MachineState, MemoryUse, ModelStatus, PoolStatus, ReplicaStatus,
    SpeedStatus, WorkerStatus,
};
use jiff::Timestamp;
use jiff::tz::Offset;

use super::plane::{Connection, ControlPlane};
use super::version::Version;
use crate::audit::{Finding, audit, daily_message};

/// A machine is marked idle once it has had no request for this long, or for its `idle_timeout` if that is less.
const IDLE_AFTER: Duration = Duration::from_secs(5);
const DAY: Duration = Duration::from_secs(24 * 3600);

impl ControlPlane {
    /// `models` are the versions that names lead to now.
    pub fn status(&self, models: &[Arc<Version>]) -> FleetStatus {
        let now = Timestamp::now();
        let machines = self.oldest_first().into_iter().map(|machine| self.worker_status(now, machine));
        let (departing, workers) =
            machines.partition(|worker| matches!(worker.state, MachineState::Disconnected | MachineState::Ending));
        let rates = self.controller.machines().filter_map(|machine| self.rate_now(machine));
        let decision = |Decision { at, action, subject, reason, .. }: &Decision| DecisionStatus {
            at: format!("{at:.3}"),
            action: action.to_string(),
            subject: subject.clone(),
            reason: reason.clone(),
        };
        FleetStatus {
            hourly_usd: NanoUsd(rates.map(|rate| rate.0.0).sum()).usd(),
            max_hourly_usd: self.settings.max_rate.map(HourlyRate::usd),
            models: models.iter().map(|version| self.model_status(version)).collect(),
            pools: (0..self.pools.len()).filter_map(|pool| self.pool_status(now, pool)).collect(),
            workers,
            departing,
            decisions: self.decisions.iter().map(decision).collect(),
        }
    }

    pub fn audit(&self) -> Audit {
        let now = Timestamp::now();
        audit(self.findings(now), self.problems(), now)
    }

    pub(super) fn audit_if_due(&mut self, now: Timestamp) {
        let today = Offset::UTC.to_datetime(now).date().to_datetime(self.settings.audit_at);
        let today = Offset::UTC.to_timestamp(today).unwrap_or_default();
        if [today, today - DAY].iter().any(|&due| self.audited_until < due && due <= now) {
            self.observer.notify(&daily_message(&self.findings(now), &self.problems()));
        }
        self.audited_until = self.audited_until.max(now);
    }

    fn model_status(&self, Version { slot, id, model, .. }: &Version) -> ModelStatus {
        let coverage = self.table.borrow().coverage(*slot);
        ModelStatus {
            name: model.settings.name.clone(),
            version: id.clone(),
            source: model.settings.source.to_string(),
            precision: model.settings.precision.name().into(),
            kv_precision: model.settings.kv_precision.name().into(),
            replicas: coverage.ready,
            expected_replicas: coverage.expected,
            headroom: (self.controller.headroom(*slot) * 1e3).round() / 1e3,
            running: coverage.running,
            queued: coverage.waiting,
            problem: coverage.obstacle,
            task: model.description.task().name().into(),
            engine: model.settings.engine_name().into(),
        }
    }

    /// `None` for a pool that has left the registry, and has no machine left.
    fn pool_status(&self, now: Timestamp, index: usize) -> Option<PoolStatus> {
        let pool = &self.pools[index];
        let machines = self.controller.machines().filter(|machine| machine.contract.pool == index).count();
        let measured = self.controller.pool_measurements(index);
        (machines > 0 || self.listed_pools.contains(&pool.name)).then(|| PoolStatus {
            name: pool.name.clone(),
            provider: pool.provider.name().into(),
            tier: pool.tier.name().into(),
            machines,
            max_machines: pool.max_machines,
            boot_seconds: measured.boot.map(|time| time.as_millis() as f64 / 1e3),
            boot_phases: self.boot_phases.get(&index).copied(),
            preemptions_per_hour: (pool.tier == Tier::Spot)
                .then(|| (measured.preemptions.per_hour() * 1e3).round() / 1e3),
            problem: self.reconciler.problem(&pool.name).or(self.controller.pause(now, index).map(String::from)),
        })
    }

    fn worker_status(&self, now: Timestamp, machine: &Machine) -> WorkerStatus {
        let contract = &machine.contract;
        let connection = self.connections.get(&contract.id);
        let hello = connection.map(|connection| &connection.host.hello);
        let name = |slot: usize| Some(self.versions[slot].as_ref()?.model.settings.name.clone());
        let served = machine.shares().map(|(slot, _)| slot).filter(|&slot| machine.serves(slot));
        let problems = machine.problems().filter_map(|(slot, problem)| Some(format!("`{}` {problem}", name(slot)?)));
        let replica = |(slot, share): (usize, MemoryShare)| {
            let engine =
                connection.and_then(|connection| connection.engines.get(&slot)).filter(|_| machine.serves(slot));
            let version = self.versions[slot].as_ref()?;
            let own_tokens = version.model.needs.kv_layout.tokens_held(share.kv_pages, version.context());
            Some(ReplicaStatus {
                model: name(slot)?,
                kv_cache_tokens: engine.map_or(own_tokens, |engine| engine.capacity.kv_tokens),
                batch_sequences: engine.map_or(share.batch.limits.sequences, |engine| engine.capacity.batch_sequences),
                engine: engine.map(|engine| EngineStatus {
                    version: engine.version.clone(),
                    context: engine.context,
                    instances: machine.capacity.instances(slot).saturating_sub(engine.down.len()),
                    down: engine.down.clone(),
                    warning: engine.warning.clone(),
                }),
                speed: machine.speed(slot).map(|speed| SpeedStatus {
                    prefill_tokens_per_second: speed.per_input_token.as_secs_f64().max(1e-9).recip().round(),
                    decode_tokens_per_second: speed.per_output_token.as_secs_f64().max(1e-9).recip().round(),
                }),
            })
        };
        WorkerStatus {
            id: contract.id.to_string(),
            pool: self.pools[contract.pool].name.clone(),
            tier: contract.tier.name().into(),
            state: state_of(machine),
            instance: self.instances.get(&contract.id).cloned(),
            hourly_usd: self.rate_now(machine).map(HourlyRate::usd),
            started_at: format!("{:.0}", contract.started_at),
            device: hello.map(|hello| hello.device.clone()),
            devices: hello.map(|hello| hello.devices),
            gpus: connection.map(|connection| connection.stats.gpus.clone()).unwrap_or_default(),
            kernels: hello.map(|hello| hello.kernels.name().into()),
            threads: hello.map(|hello| hello.threads),
            memory_bytes: hello.map(|_| machine.capacity.device.memory_bytes),
            models: served.filter_map(name).collect(),
            sequences: machine.sequences(),
            memory: connection.map(|connection| self.memory_use(machine, connection)),
            last_minute: connection.map(|connection| connection.stats.time_use(now)),
            replicas: machine.shares().filter_map(replica).collect(),
            capabilities: hello.map(|hello| hello.capabilities.names()).unwrap_or_default(),
            version: hello.and_then(|hello| hello.version.clone()),
            outdated: machine.is_outdated,
            problem: problems.reduce(|all, problem| format!("{all}; {problem}")),
        }
    }

    fn memory_use(&self, machine: &Machine, connection: &Connection) -> MemoryUse {
        let mut memory = MemoryUse { unassigned_bytes: machine.capacity.device.memory_bytes, ..MemoryUse::default() };
        for (slot, share) in machine.shares() {
            let Some(version) = &self.versions[slot] else { continue };
            let needs = version.needs_in(&self.pools[machine.contract.pool]);
            let used_pages = connection.stats.kv_pages(&version.id).min(share.kv_pages);
            memory.weights_bytes += needs.weights_bytes;
            memory.scratch_bytes += share.batch.scratch_bytes;
            memory.kv_used_bytes += used_pages as u64 * needs.kv_page_bytes;
            memory.kv_free_bytes += (share.kv_pages - used_pages) as u64 * needs.kv_page_bytes;
            memory.unassigned_bytes = memory.unassigned_bytes.saturating_sub(needs.bytes(share));
        }
        memory
    }

    fn findings(&self, now: Timestamp) -> Vec<Finding> {
        let finding = |machine: &Machine| {
            let (id, unused) = (&machine.contract.id, since(machine.used_at, now));
            let threshold = IDLE_AFTER.min(self.pools[machine.contract.pool].idle_timeout);
            let is_idle = machine.state == State::Ready && machine.sequences() == 0 && unused >= threshold;
            Finding {
                machine: Billed { rate: self.rate_now(machine), ..self.billed(&machine.contract) },
                instance: self.instances.get(id).cloned(),
                state: state_of(machine),
                idle_for: is_idle.then_some(unused),
                orphaned: self.orphans.contains(id),
            }
        };
        let strays =
            self.reconciler.strays().into_iter().map(|rental| Finding::orphan(rental.machine, rental.instance));
        self.oldest_first().into_iter().map(finding).chain(strays).chain((self.other_machines)(now)).collect()
    }

    fn problems(&self) -> Vec<String> {
        let problem = |pool: &Pool| {
            Some(format!("The pool `{}` cannot be listed: {}", pool.name, self.reconciler.problem(&pool.name)?))
        };
        self.pools.iter().filter_map(problem).collect()
    }

    fn rate_now(&self, Machine { contract, .. }: &Machine) -> Option<HourlyRate> {
        contract.rate.map(|rate| if self.reconciler.is_unplaced(&contract.id) { HourlyRate(NanoUsd(0)) } else { rate })
    }

    fn oldest_first(&self) -> Vec<&Machine> {
        let mut machines: Vec<_> = self.controller.machines().collect();
        machines.sort_by_key(|machine| machine.contract.started_at);
        machines
    }
}

fn state_of(machine: &Machine) -> MachineState {
    match machine.state {
        State::Booting { .. } | State::Loading { .. } => MachineState::Booting,
        State::Ready => MachineState::Ready,
        State::Draining { .. } => MachineState::Draining,
        State::Disconnected { .. } => MachineState::Disconnected,
        State::Ending => MachineState::Ending,
    }
}
