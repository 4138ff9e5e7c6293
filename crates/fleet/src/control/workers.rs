//! Workers joining, reporting and leaving.

use std::collections::HashMap;
use std::sync::Arc;

use aloft_policy::{Contract, Decision, MachineId, State};
use aloft_types::model::Speed;
use aloft_types::protocol::{ALOFT_VERSION, Hello, LoadTimes, Welcome};
use aloft_types::{ApiError, Capabilities, EngineReport, ErrorKind, Named, Pool, Provider};
use jiff::Timestamp;
use semver::Version;

use super::data_plane::{Host, WorkerLink};
use super::plane::{Boot, Connection, ControlPlane, quoted};
use super::stats_window::StatsWindow;
use crate::sized_model::SizedModel;

const MAX_DEVICES: usize = 256;
/// For each worker that joins, this many of the models that do not fit it are named.
const MAX_REPORTED_MODELS: usize = 16;

/// A worker that has shown its right to join.
#[derive(Clone)]
pub struct JoinRequest {
    id: MachineId,
    pool: usize,
    /// `None` for a rented machine, which its provider names.
    instance: Option<String>,
}

/// One connection of one worker.
#[derive(Clone)]
pub struct LinkId {
    pub machine: MachineId,
    number: u64,
}

/// A model is named by its version's id. `requests` counts those that were on the worker.
pub enum WorkerEvent {
    Loaded { model: String, speed: Speed, engine: Option<EngineReport>, times: LoadTimes },
    LoadFailed { model: String, problem: String },
    Unloaded { model: String, problem: String },
    PreemptionNotice,
    Leaving { requests: usize },
    Disconnected { why: String, requests: usize },
}

impl ControlPlane {
    /// For the holder of a launch's own token.
    pub fn rented_join_request(&self, token: &str) -> Option<JoinRequest> {
        let machine = self.reconciler.machine_of(token)?;
        Some(JoinRequest { pool: self.pool_named(&machine.pool)?, id: machine.id.into(), instance: None })
    }

    /// For the holder of a pool's token. A worker `process` is one machine however often it connects, for as long as
    /// its pool's price stays the same.
    pub fn manual_join_request(&self, key: &str, pool: &str, process: &str, instance: &str) -> Option<JoinRequest> {
        let index = self.pool_named(pool).filter(|&index| self.pools[index].provider == Provider::Manual)?;
        let Pool { tier, rate, .. } = &self.pools[index];
        let digest = blake3::hash(format!("{key} {process} {tier:?} {rate:?}").as_bytes());
        let id = format!("{pool}-{}", &digest.to_hex()[..8]).into();
        Some(JoinRequest { id, pool: index, instance: Some(instance.into()) })
    }

    /// For the worker in this process. `None` if the registry has no embedded pool.
    pub fn embedded_join_request(&self) -> Option<JoinRequest> {
        let pool = self.pools.iter().position(|pool| pool.provider == Provider::Embedded)?;
        let id = format!("{}-{:08x}", self.pools[pool].name, fastrand::u32(..)).into();
        Some(JoinRequest { id, pool, instance: Some(std::process::id().to_string()) })
    }

    /// Refuses, before its connection is upgraded, a worker that could not join the pool that it has named.
    pub fn welcome(&self, request: &JoinRequest, named_pool: &str) -> Result<Welcome, ApiError> {
        let pool = &self.pools[request.pool];
        let connected = self.connections.values().filter(|connection| connection.host.bill.pool == pool.name).count();
        if named_pool != pool.name {
            let message = format!("this join token is for the pool `{}`, not `{named_pool}`", pool.name);
            Err(ApiError::new(ErrorKind::Forbidden, message))
        } else if self.connections.contains_key(&request.id) {
            Err(ApiError::retryable(ErrorKind::Unavailable, format!("the worker {} is already connected", request.id)))
        } else if !pool.provider.rents() && connected >= pool.max_machines {
            let message = format!("the pool `{}` is at its max_machines = {}", pool.name, pool.max_machines);
            Err(ApiError::retryable(ErrorKind::Unavailable, message))
        } else {
            Ok(Welcome {
                id: request.id.to_string(),
                hardware: pool.hardware,
                orphan_timeout: pool.orphan_timeout,
                capabilities: Capabilities::all(),
            })
        }
    }

    /// `None` if the worker is no longer expected.
    pub fn join<Link: WorkerLink + 'static>(
        &mut self,
        JoinRequest { id, pool, instance }: JoinRequest,
        mut hello: Hello,
        open_link: impl FnOnce(Arc<Host>) -> Link,
    ) -> Option<(LinkId, Arc<Link>)> {
        let now = Timestamp::now();
        hello.device = quoted(&hello.device);
        hello.devices = hello.devices.clamp(1, MAX_DEVICES);
        if let Some(instance) = instance {
            self.admit(now, &id, pool, instance)?;
        }
        let kind = format!("{} {}", hello.kernels.name(), hello.arithmetic);
        if !self.controller.joined(now, &id, self.capacity(pool, &hello), &kind) {
            return None;
        }
        hello.version = hello.version.as_deref().map(quoted);
        self.controller.set_outdated(now, &id, is_older_than_gateway(&hello));
        if let Some(boot) = self.boots.get_mut(&id) {
            boot.joined_at.get_or_insert(now);
        }
        self.report_models_that_do_not_fit(now, &id, pool, &hello);

        let contract = &self.controller.machine(&id)?.contract;
        let bill = self.bills.get(&id).cloned().unwrap_or_else(|| self.billed(contract));
        let meter = (!self.pools[pool].provider.rents()).then(|| self.recorder.meter(bill.clone()));
        let host = Arc::new(Host { id: Arc::clone(&id), bill, hello });
        let link = Arc::new(open_link(Arc::clone(&host)));
        self.latest_hosts.insert(pool, Arc::clone(&host));
        self.connections_made += 1;
        let number = self.connections_made;
        let connection = Connection {
            link: link.clone(),
            host,
            number,
            stats: StatsWindow::new(now),
            engines: HashMap::new(),
            meter,
        };
        self.connections.insert(Arc::clone(&id), connection);
        Some((LinkId { machine: id, number }, link))
    }

    /// An event is ignored once a later connection has taken its link's place.
    pub fn handle_worker_event(&mut self, LinkId { machine: id, number }: &LinkId, event: WorkerEvent) {
        if self.connections.get(id).is_none_or(|connection| connection.number != *number) {
            return;
        }
        let now = Timestamp::now();
        let slot = |plane: &Self, model: &str| plane.version(model).map(|version| version.slot);
        match event {
            WorkerEvent::Loaded { model, speed, engine, times } => {
                let Some(model) = slot(self, &model) else { return };
                // A worker announces a model again whenever its share of the memory changes.
                let is_new = self.controller.machine(id).is_some_and(|machine| machine.speed(model).is_none());
                if let Some(Boot { loads, .. }) = self.boots.get_mut(id).filter(|_| is_new) {
                    loads.download = loads.download.saturating_add(times.download);
                    loads.warm_up = loads.warm_up.saturating_add(times.warm_up);
                }
                if let Some(report) = engine {
                    self.note_engine(id, model, report);
                }
                self.controller.loaded(now, id, model, speed);
            }
            WorkerEvent::LoadFailed { model, problem } => {
                let Some(model) = slot(self, &model) else { return };
                self.controller.load_failed(now, id, model, &quoted(&problem));
            }
            WorkerEvent::Unloaded { model, problem } => {
                let Some(model) = slot(self, &model) else { return };
                self.controller.unloaded(now, id, model, &quoted(&problem));
            }
            WorkerEvent::PreemptionNotice => {
                self.reconciler.note_notice(id);
                self.controller.preemption_notice(now, id);
            }
            WorkerEvent::Leaving { requests } => self.controller.leaving(now, id, requests),
            WorkerEvent::Disconnected { why, requests } => {
                if let Some(connection) = self.connections.remove(id) {
                    self.reconciler.look(&connection.host.bill.pool);
                }
                self.controller.disconnected(now, id, &why, requests);
            }
        }
    }

    /// True until the embedded worker, if there is one, has its first models.
    pub fn is_starting(&self) -> bool {
        self.controller.machines().any(|machine| {
            self.pools[machine.contract.pool].provider == Provider::Embedded
                && matches!(machine.state, State::Loading { .. })
        })
    }

    /// Takes a machine's id, or its instance.
    pub fn drain(&mut self, name: &str) -> Result<(), ApiError> {
        if self.reconciler.forget_stray(name) {
            return Ok(());
        }
        let id = self.instances.iter().find(|(_, instance)| *instance == name).map_or(name, |(id, _)| id);
        let Some(machine) = self.controller.machine(id) else {
            return Err(ApiError::new(
                ErrorKind::NotFound,
                format!("there is no worker {id}; `aloft audit` lists them"),
            ));
        };
        if self.pools[machine.contract.pool].provider == Provider::Embedded {
            let message = format!("{id} is the gateway's own worker, and ends only with it");
            return Err(ApiError::new(ErrorKind::InvalidValue, message));
        }
        self.controller.drain(Timestamp::now(), id);
        Ok(())
    }

    /// Makes a machine that aloft did not rent known to the controller. `None` if its pool is full.
    fn admit(&mut self, now: Timestamp, id: &MachineId, pool: usize, instance: String) -> Option<()> {
        let Pool { tier, rate, .. } = self.pools[pool];
        self.controller.admit(now, Contract { id: Arc::clone(id), pool, tier, rate, started_at: now }).then_some(())?;
        // A worker that has been started again has a new id, on the same instance.
        for (other, _) in self.instances.iter().filter(|(other, known)| *other != id && **known == instance) {
            if self.controller.machine(other).is_some_and(|machine| machine.contract.pool == pool) {
                self.controller.superseded(now, other);
            }
        }
        self.instances.insert(Arc::clone(id), instance);
        Some(())
    }

    fn note_engine(&mut self, id: &str, model: usize, mut report: EngineReport) {
        report.version = quoted(&report.version);
        report.warning = report.warning.as_deref().map(quoted);
        report.down = report.down.iter().map(|problem| quoted(problem)).collect();
        if let Some(version) = &self.versions[model] {
            version.shorten_context(report.context);
        }
        self.controller.engine_reported(id, model, report.capacity);
        if let Some(connection) = self.connections.get_mut(id) {
            connection.engines.insert(model, report);
        }
    }

    fn report_models_that_do_not_fit(&mut self, now: Timestamp, id: &str, pool: usize, hello: &Hello) {
        let pool = &self.pools[pool];
        let misfit = |model: &SizedModel| {
            let (name, needs) = (&model.settings.name, model.needs_in(pool));
            if !hello.capabilities.has(needs.capability()) {
                Some(format!("`{name}` needs a worker that supports {}", needs.capability().name()))
            } else if needs.gpus() > hello.devices {
                Some(format!("`{name}` needs {} GPUs, and this worker has only {}", needs.gpus(), hello.device))
            } else if needs.context_bytes() > hello.memory_bytes {
                model.check_fit(pool, hello.memory_bytes).err().map(|error| error.to_string())
            } else {
                None
            }
        };
        let models = self.versions.iter().flatten().map(|version| &version.model);
        let reasons = models.filter(|model| model.settings.may_run_on(pool)).filter_map(misfit);
        for reason in reasons.take(MAX_REPORTED_MODELS).collect::<Vec<_>>() {
            let reason = quoted(&reason);
            self.record(Decision { at: now, action: "misfit", subject: id.into(), reason, notable: false });
        }
    }
}

fn is_older_than_gateway(hello: &Hello) -> bool {
    hello.version.as_deref().and_then(|version| Version::parse(version).ok()) < Version::parse(ALOFT_VERSION).ok()
}
