//! A worker's side of the dispatcher: joining, reporting and leaving.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aloft_checkpoint::Allotment;
use aloft_fleet::{DeviceSize, Fits};
use aloft_ledger::{Machine, Meter};
use aloft_link::Introduction;
use aloft_policy::fleet::{Contract, Decision, MachineId, State as MachineState};
use aloft_types::protocol::{Command, Ending, Hello, Message, Report, SequenceId, Update, Welcome};
use aloft_types::{ApiError, ErrorKind, Kernels, Named, Pool, Provider};
use jiff::Timestamp;

use super::job::Route;
use super::vitals::Pulse;
use super::{Dispatcher, State};

/// Of a worker's or a provider's own words, in a decision or a status.
const MAX_QUOTED_CHARACTERS: usize = 1_000;
const MAX_DEVICES: usize = 256;

/// A worker that has shown its right to join.
pub(crate) struct Applicant {
    id: MachineId,
    pool: usize,
    /// `None` for a rented machine, which its provider names.
    instance: Option<String>,
}

/// What a request needs to know of the machine that it ran on.
pub(crate) struct Host {
    pub id: MachineId,
    /// What its time is charged to. A change of price starts a new one.
    pub bill: Machine,
    pub hello: Hello,
}

pub(super) struct Link {
    pub host: Arc<Host>,
    pub device: DeviceSize,
    /// For each version that fits, or did when it was loaded.
    pub allotments: HashMap<usize, Allotment>,
    pub pulse: Pulse,
    pub routes: HashMap<SequenceId, Route>,
    /// The versions whose vocabularies the worker has been sent.
    pub spelled: HashSet<String>,
    commands: Box<dyn Fn(Command) + Send>,
    /// Tells this link from an earlier one of the same machine.
    serial: u64,
    /// A rented machine's is the reconciler's.
    meter: Option<Meter>,
}

/// One connection of one worker. Dropping it moves the worker's requests elsewhere.
pub struct Session {
    dispatcher: Arc<Dispatcher>,
    id: MachineId,
    serial: u64,
    ending: String,
}

impl Dispatcher {
    /// The holder of a launch's own token.
    pub(crate) fn rented_applicant(&self, token: &str) -> Option<Applicant> {
        let machine = self.reconciler.machine_of(token)?;
        let pool = self.state.lock().layout.pool(&machine.pool)?;
        Some(Applicant { id: machine.id.into(), pool, instance: None })
    }

    /// The holder of a pool's token. A worker process is one machine however often it connects, for as
    /// long as its pool's price stays the same.
    pub(crate) fn manual_applicant(&self, key: &str, pool: &str, introduction: &Introduction) -> Option<Applicant> {
        let layout = &self.state.lock().layout;
        let index = layout.pool(pool).filter(|&index| layout.pools[index].provider == Provider::Manual)?;
        let Pool { tier, rate, .. } = &layout.pools[index];
        let digest = blake3::hash(format!("{key} {} {tier:?} {rate:?}", introduction.process).as_bytes());
        let id = format!("{pool}-{}", &digest.to_hex()[..8]).into();
        Some(Applicant { id, pool: index, instance: Some(introduction.instance.clone()) })
    }

    /// Refuses, before the connection is upgraded, a worker that could not join.
    pub(crate) fn welcome(&self, applicant: &Applicant, introduction: &Introduction) -> Result<Welcome, ApiError> {
        let state = self.state.lock();
        let pool = &state.layout.pools[applicant.pool];
        let connected = state.links.values().filter(|link| link.host.bill.pool == pool.name).count();
        if introduction.pool != pool.name {
            let message = format!("this join token is for the pool `{}`, not `{}`", pool.name, introduction.pool);
            Err(ApiError::new(ErrorKind::Forbidden, message))
        } else if state.links.contains_key(&applicant.id) {
            Err(ApiError::retryable(
                ErrorKind::Unavailable,
                format!("the worker {} is already connected", applicant.id),
            ))
        } else if !pool.provider.rents() && connected >= pool.max_machines {
            let message = format!("the pool `{}` is at its max_machines = {}", pool.name, pool.max_machines);
            Err(ApiError::retryable(ErrorKind::Unavailable, message))
        } else {
            Ok(Welcome { id: applicant.id.to_string(), hardware: pool.hardware, orphan_timeout: pool.orphan_timeout })
        }
    }

    /// Joins the worker in this process. `None` if the registry has no embedded pool.
    pub(crate) fn embed(
        self: &Arc<Self>,
        hello: Hello,
        commands: impl Fn(Command) + Send + 'static,
    ) -> Option<Session> {
        let pools = self.state.lock().layout.pools.clone();
        let pool = pools.iter().position(|pool| pool.provider == Provider::Embedded)?;
        let id = format!("{}-{:08x}", pools[pool].name, fastrand::u32(..)).into();
        self.join(Applicant { id, pool, instance: Some(std::process::id().to_string()) }, hello, commands)
    }

    /// `None` if the worker is no longer expected. `commands` is dropped when the gateway is done with it.
    pub(crate) fn join(
        self: &Arc<Self>,
        Applicant { id, pool, instance }: Applicant,
        mut hello: Hello,
        commands: impl Fn(Command) + Send + 'static,
    ) -> Option<Session> {
        (hello.device, hello.devices) = (quoted(&hello.device), hello.devices.clamp(1, MAX_DEVICES));
        let serial = self.update(|state, now| {
            let (settings, memory_bytes) = (&state.layout.pools[pool], hello.memory_bytes);
            let device = DeviceSize { memory_bytes, is_gpu: hello.kernels == Kernels::Cuda };
            let fits = state.layout.sizing.on(settings, device, &[]);
            let shape = state.layout.sizing.shape(hello.devices, memory_bytes, &fits);
            if let Some(instance) = instance {
                let contract =
                    Contract { id: Arc::clone(&id), pool, tier: settings.tier, rate: settings.rate, started_at: now };
                state.fleet.admit(now, contract).then_some(())?;
                // The same machine, with a worker that has been started again.
                let namesakes = state
                    .instances
                    .iter()
                    .filter(|(other, known)| **other != id && **known == instance)
                    .map(|(other, _)| other);
                for other in namesakes
                    .filter(|other| state.fleet.machine(other).is_some_and(|other| other.contract.pool == pool))
                    .cloned()
                    .collect::<Vec<_>>()
                {
                    state.fleet.superseded(now, &other);
                }
                state.instances.insert(Arc::clone(&id), instance);
            }
            let kind = format!("{} {}", hello.kernels.name(), hello.arithmetic);
            state.fleet.joined(now, &id, shape, &kind).then_some(())?;
            state.layout.seen_devices.insert(pool, device);
            for error in fits.iter().flatten().filter_map(|fit| fit.as_ref().err()) {
                let reason = quoted(&error.to_string());
                self.tell(
                    state,
                    Decision { at: now, action: "misfit", subject: id.to_string(), reason, notable: false },
                );
            }
            let contract = &state.fleet.machine(&id)?.contract;
            let bill = state.bills.get(&id).cloned().unwrap_or_else(|| state.billed(contract));
            state.serial += 1;
            let mut link = Link {
                meter: (!state.layout.pools[pool].provider.rents()).then(|| self.recorder.meter(bill.clone())),
                host: Arc::new(Host { id: Arc::clone(&id), bill, hello }),
                device,
                allotments: HashMap::new(),
                pulse: Pulse::new(now),
                routes: HashMap::new(),
                spelled: HashSet::new(),
                commands: Box::new(commands),
                serial: state.serial,
            };
            link.resize(&fits);
            state.links.insert(Arc::clone(&id), link);
            Some(state.serial)
        })?;
        Some(Session { dispatcher: Arc::clone(self), id, serial, ending: "its connection closed".into() })
    }

    /// A machine that aloft does not rent is billed at its pool's new price from now on.
    pub(super) fn reprice(&self, state: &mut State, now: Timestamp) {
        let mut changes = Vec::new();
        for (id, link) in &mut state.links {
            let Some(contract) = state.fleet.machine(id).map(|machine| &machine.contract) else { continue };
            let Pool { provider, tier, rate, .. } = &state.layout.pools[contract.pool];
            if !provider.rents() && (contract.tier, contract.rate) != (*tier, *rate) {
                let machine = Machine { id: id.to_string(), tier: tier.name().into(), ..link.host.bill.clone() };
                let bill = machine.repriced(*rate, now);
                link.meter = Some(self.recorder.meter(bill.clone()));
                changes.push((Arc::clone(id), bill));
            }
        }
        changes.into_iter().for_each(|(id, bill)| state.rebill(&id, bill));
    }

    /// True until the embedded worker, if there is one, has its first models.
    pub(crate) fn is_starting(&self) -> bool {
        let state = self.state.lock();
        state.fleet.machines().any(|machine| {
            state.layout.pools[machine.contract.pool].provider == Provider::Embedded
                && matches!(machine.state, MachineState::Loading { .. })
        })
    }

    /// Takes a machine's id, or its instance.
    pub(crate) fn drain(&self, name: &str) -> Result<(), ApiError> {
        if self.reconciler.forget_stray(name) {
            return Ok(());
        }
        let by_instance =
            self.state.lock().instances.iter().find(|(_, instance)| *instance == name).map(|(id, _)| Arc::clone(id));
        let id = by_instance.as_deref().unwrap_or(name);
        self.update(|state, now| {
            match state.fleet.machine(id).map(|machine| &state.layout.pools[machine.contract.pool]) {
                None => Err(ApiError::new(
                    ErrorKind::NotFound,
                    format!("there is no worker {id}; `aloft audit` lists them"),
                )),
                Some(pool) if pool.provider == Provider::Embedded => Err(ApiError::new(
                    ErrorKind::InvalidValue,
                    format!("{id} is the gateway's own worker, and ends only with it"),
                )),
                Some(_) => {
                    state.fleet.drain(now, id);
                    Ok(())
                }
            }
        })
    }
}

impl Session {
    pub fn deliver(&self, message: Message) {
        let (dispatcher, id) = (&self.dispatcher, &self.id);
        let slot = |state: &State, id: &str| state.layout.version(id).map(|version| version.slot);
        match message {
            // The one message of every step, and it needs no new decision.
            Message::Report(report) => self.route(&mut dispatcher.state.lock(), report),
            Message::Loaded { model, speed } => self.update(|state, now| {
                slot(state, &model).inspect(|&model| state.fleet.loaded(now, id, model, speed));
            }),
            Message::LoadFailed { model, problem } => self.update(|state, now| {
                slot(state, &model).inspect(|&model| state.fleet.load_failed(now, id, model, &quoted(&problem)));
            }),
            Message::Stats(vitals) => {
                if let Some(link) = self.link(&mut dispatcher.state.lock()) {
                    dispatcher.metrics.count_activity(&link.host.bill.pool, &vitals.activity);
                    link.pulse.take(Timestamp::now(), vitals);
                }
            }
            Message::Gpus(mut cards) => {
                if let Some(link) = self.link(&mut dispatcher.state.lock()) {
                    cards.truncate(link.host.hello.devices);
                    link.pulse.cards = cards;
                }
            }
            Message::PreemptionNotice => self.update(|state, now| state.fleet.warned(now, id)),
            Message::Leaving => self.update(|state, now| state.fleet.leaving(now, id)),
        }
    }

    /// `why` goes into the decision.
    pub fn end(mut self, why: String) {
        self.ending = why;
    }

    /// `None` once a later connection has taken its place.
    fn link<'a>(&self, state: &'a mut State) -> Option<&'a mut Link> {
        state.links.get_mut(&self.id).filter(|link| link.serial == self.serial)
    }

    fn update(&self, event: impl FnOnce(&mut State, Timestamp)) {
        self.dispatcher.update(|state, now| self.link(state).is_some().then(|| event(state, now)));
    }

    fn route(&self, state: &mut State, report: Report) {
        let Some(link) = self.link(state) else { return };
        let mut shares = Vec::new();
        for (id, update) in report {
            let Some(Route { job, number, updates }) = link.routes.get(&id) else { continue };
            let ended = matches!(update, Update::Ended(_));
            if let Update::Used(time) = update {
                shares.push((*job, time));
            }
            let _ = updates.send((*number, update));
            if ended {
                link.routes.remove(&id);
            }
        }
        self.dispatcher.metrics.count_step(&link.host.bill.pool, shares.len());
        state.fleet.stepped(Timestamp::now(), &self.id, &shares);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.update(|state, now| {
            state.links.remove(&self.id).inspect(|link| self.dispatcher.reconciler.look(&link.host.bill.pool));
            state.fleet.lost(now, &self.id, &self.ending);
        });
    }
}

impl Link {
    pub fn send(&self, command: Command) {
        (self.commands)(command);
    }

    pub fn resize(&mut self, fits: &Fits) {
        let fitting = fits.iter().enumerate().filter_map(|(slot, fit)| Some((slot, *fit.as_ref()?.as_ref().ok()?)));
        self.allotments.extend(fitting);
    }

    /// Its sequences are handed back, not lost: no request is to blame.
    pub fn dismiss(self) {
        self.send(Command::Shutdown);
        self.routes.values().for_each(|route| _ = route.updates.send((route.number, Update::Ended(Ending::Cancelled))));
    }
}

pub(super) fn quoted(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(MAX_QUOTED_CHARACTERS).collect()
}
