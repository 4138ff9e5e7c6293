//! A simulated cloud, workers and clients around the real fleet policy. Every step checks the invariants.

use std::collections::BTreeMap;
use std::time::Duration;

use aloft_policy::{
    Action, Contract, Controller, Coverage, Decision, Fleet, FleetAction, MachineCapacity, MachineId, Overflow,
    RequestId, RouteRequest, Service, State, StepLog, Unrouted, since,
};
use aloft_types::memory::{DeviceSize, MemoryNeeds};
use aloft_types::model::Speed;
use aloft_types::{
    Capabilities, DeviceTime, HourlyRate, Pool, PrefixHashes, Priority, Provider, Replication, Slo, Tier,
};
use jiff::Timestamp;

pub const SECOND: Duration = Duration::from_secs(1);
/// With these, and a step of at most half a second, a machine of speed 1 gives about 82 tokens a second.
const ALONE: Duration = Duration::from_millis(100);
const EACH: Duration = Duration::from_millis(10);
const STEP_TOKENS: usize = 64;

#[derive(Clone)]
pub struct Offer {
    pub pool: Pool,
    pub devices: usize,
    pub memory_bytes: u64,
    pub models: Vec<Option<MemoryNeeds>>,
    pub boot: Duration,
    pub speed: u32,
    pub refuses: bool,
    /// Its machines are made, and never join.
    pub hangs: bool,
    pub fails_loads: bool,
    /// Its new machines' workers are older than the gateway.
    pub is_outdated: bool,
}

pub struct Vm {
    pub contract: Contract,
    pub connected: bool,
    pub is_outdated: bool,
    /// Each model that it was told to hold, and whether that has loaded.
    pub resident: BTreeMap<usize, bool>,
    joins_at: Option<Timestamp>,
    ending: bool,
    /// Time that its last step ran over.
    debt: Duration,
}

pub struct Request {
    pub id: RequestId,
    pub machine: Option<MachineId>,
    ask: RouteRequest,
    arrived_at: Timestamp,
    pending_prefill: usize,
    decoded: usize,
}

pub struct World {
    pub fleet: Fleet,
    pub now: Timestamp,
    pub offers: Vec<Offer>,
    pub vms: BTreeMap<MachineId, Vm>,
    pub requests: Vec<Request>,
    pub decisions: Vec<Decision>,
    pub answered: usize,
    /// Each refused request's wait, and its `Retry-After`.
    pub shed: Vec<(Duration, Duration)>,
    /// The TTFT of each request that has had a first token.
    pub waits: Vec<Duration>,
    pub services: Vec<Service>,
    pub max_rate: Option<HourlyRate>,
    restarts: u32,
}

/// A pool whose machines hold 10 bytes, of which each of three models takes 4.
pub fn offer(name: &str, tier: Tier, hourly_usd: f64, max_machines: usize) -> Offer {
    let provider = if tier == Tier::Reserved { Provider::Manual } else { Provider::Process };
    let pool = Pool {
        tier,
        rate: HourlyRate::from_usd(hourly_usd),
        max_machines,
        idle_timeout: SECOND * 60,
        ..Pool::new(name, provider)
    };
    let models = vec![Some(MemoryNeeds::fixed(4, 100_000, 64)); 3];
    Offer {
        pool,
        devices: 1,
        memory_bytes: 10,
        models,
        boot: SECOND * 10,
        speed: 1,
        refuses: false,
        hangs: false,
        fails_loads: false,
        is_outdated: false,
    }
}

pub fn service(name: &str, min_replicas: usize) -> Service {
    let replication = Replication { min: min_replicas, idle_timeout: SECOND * 60, ..Replication::default() };
    Service::new(name, replication, Slo { first_token: SECOND * 4, per_token: SECOND / 2 })
}

pub fn ask(model: usize, input_tokens: usize, output_tokens: usize) -> RouteRequest {
    RouteRequest {
        adapter: None,
        overflow: Overflow::Queue,
        is_within_fair_share: false,
        model,
        priority: Priority::Interactive,
        is_batch_line: false,
        sequences: 1,
        input_tokens,
        output_tokens,
        prefixes: PrefixHashes::default(),
        capabilities: Capabilities::default(),
    }
}

impl Offer {
    pub fn capacity(&self) -> MachineCapacity {
        MachineCapacity {
            devices: self.devices,
            device: DeviceSize { memory_bytes: self.memory_bytes, is_gpu: false },
            capabilities: Capabilities::all(),
            models: self.models.iter().map(|needs| needs.clone().map(Into::into)).collect(),
        }
    }
}

impl World {
    pub fn coverage(&self, model: usize) -> Coverage {
        self.fleet.router.table().coverage(model)
    }

    /// Each manual pool starts full.
    pub fn new(mut offers: Vec<Offer>, services: Vec<Service>, max_hourly_usd: Option<f64>) -> Self {
        offers.iter_mut().for_each(|offer| offer.models.truncate(services.len()));
        let (now, max_rate) = ("2026-12-01T00:00Z".parse().unwrap(), max_hourly_usd.and_then(HourlyRate::from_usd));
        let fleet = Fleet::new(now, Controller::new(Vec::new(), Vec::new(), None, 0, now));
        let (vms, requests, decisions) = Default::default();
        let mut world = Self {
            fleet,
            now,
            offers,
            vms,
            requests,
            decisions,
            answered: 0,
            shed: Vec::new(),
            waits: Vec::new(),
            services,
            max_rate,
            restarts: 0,
        };
        for (index, Offer { pool, .. }) in
            world.offers.clone().iter().enumerate().filter(|(_, offer)| !offer.pool.provider.rents())
        {
            for number in 0..pool.max_machines {
                let id = format!("{}-{number}", pool.name).into();
                world
                    .create(Contract { id, pool: index, tier: pool.tier, rate: pool.rate, started_at: now }, Some(now));
            }
        }
        world.restart();
        world.run(2, |_| ());
        world
    }

    /// The gateway is killed and started again. Its requests are lost with it.
    pub fn restart(&mut self) {
        self.restarts += 1;
        let pools = self.offers.iter().map(|offer| (offer.pool.clone(), offer.capacity())).collect();
        self.fleet = Fleet::new(
            self.now,
            Controller::new(pools, self.services.clone(), self.max_rate, self.restarts << 20, self.now),
        );
        self.requests.clear();
        for vm in self.vms.values_mut() {
            if std::mem::take(&mut vm.connected) {
                vm.joins_at = Some(self.now);
            }
            match (self.offers[vm.contract.pool].pool.provider.rents(), vm.ending) {
                (true, true) => self.fleet.controller.adopt_ending(self.now, vm.contract.clone()),
                (true, false) => self.fleet.controller.adopt(self.now, vm.contract.clone()),
                (false, _) => {}
            }
        }
    }

    /// The pools' settings take effect, and `max_rate` with them.
    pub fn reload(&mut self) {
        self.fleet.controller.set_pools(
            self.now,
            self.offers.iter().map(|offer| (offer.pool.clone(), offer.capacity())).collect(),
            self.max_rate,
        );
        // What is past a lowered limit has to drain first.
        for _ in 0..12 {
            self.step_unchecked();
        }
    }

    pub fn submit(&mut self, ask: RouteRequest) -> Option<MachineId> {
        let id = self.fleet.router.arrive(self.now, ask.clone());
        self.fleet.router.require_kv_tokens(id, ask.input_tokens);
        let (arrived_at, pending_prefill) = (self.now, ask.input_tokens);
        self.requests.push(Request { id, machine: None, arrived_at, pending_prefill, decoded: 0, ask });
        self.route(|other| other == id);
        self.requests.last().filter(|request| request.id == id)?.machine.clone()
    }

    fn route(&mut self, is_due: impl Fn(RequestId) -> bool) {
        self.requests.retain_mut(|request| {
            if request.machine.is_none() && is_due(request.id) {
                match self.fleet.router.route(self.now, request.id, &[]) {
                    Ok(route) => request.machine = Some(route.machine),
                    Err(Unrouted::Waiting { .. }) => {}
                    Err(Unrouted::Shed { retry_after }) => {
                        self.shed.push((since(request.arrived_at, self.now), retry_after));
                        self.fleet.router.finish(self.now, request.id);
                        return false;
                    }
                }
            }
            true
        });
    }

    fn send_dispatched(&mut self) {
        let dispatched = self.fleet.router.take_dispatched();
        self.route(|id| dispatched.contains(&id));
    }

    /// The speed of a machine of speed 1.
    pub const SPEED: Speed = Speed { per_input_token: EACH, per_output_token: ALONE };

    pub fn lines_in_hand(&self) -> usize {
        self.requests.iter().filter(|request| request.ask.is_batch_line).count()
    }

    /// Requests of 20 tokens in and 20 out, at `rate` a second. A machine keeps up with about 2.2.
    pub fn offer_load(&mut self, rate: f64) {
        self.offer_load_with(rate, Overflow::Queue);
    }

    pub fn offer_load_with(&mut self, rate: f64, overflow: Overflow) {
        let due = |second: i64| ((second % 86_400) as f64 * rate) as usize;
        let second = self.now.as_second();
        (due(second)..due(second + 1)).for_each(|_| _ = self.submit(RouteRequest { overflow, ..ask(0, 20, 20) }));
    }

    pub fn run(&mut self, seconds: usize, mut each_second: impl FnMut(&mut Self)) {
        for _ in 0..seconds {
            each_second(self);
            self.step();
        }
    }

    /// The link breaks. The worker comes back after `absence`, or never.
    pub fn cut(&mut self, id: &str, absence: Option<Duration>) {
        let vm = self.vms.get_mut(id).unwrap();
        (vm.connected, vm.joins_at) = (false, absence.map(|absence| self.now + absence));
        self.fleet.disconnect(self.now, id, "cut");
        self.act();
    }

    pub fn preempt(&mut self, id: &str, with_notice: bool) {
        if with_notice {
            self.fleet.leave(self.now, id);
        }
        self.cut(id, None);
        self.fleet.controller.missing(self.now, id);
        self.act();
    }

    pub fn count(&self, pool: &str) -> usize {
        self.ids(pool).len()
    }

    pub fn ids(&self, pool: &str) -> Vec<MachineId> {
        let in_pool = self.vms.values().filter(|vm| self.offers[vm.contract.pool].pool.name == pool && !vm.ending);
        in_pool.map(|vm| vm.contract.id.clone()).collect()
    }

    pub fn decided(&self, action: &str) -> Vec<&Decision> {
        self.decisions.iter().filter(|decision| decision.action == action).collect()
    }

    fn create(&mut self, contract: Contract, joins_at: Option<Timestamp>) {
        let is_outdated = self.offers[contract.pool].is_outdated;
        let vm = Vm {
            contract,
            is_outdated,
            connected: false,
            resident: BTreeMap::new(),
            joins_at,
            ending: false,
            debt: Duration::ZERO,
        };
        assert!(self.vms.insert(vm.contract.id.clone(), vm).is_none());
    }

    fn step(&mut self) {
        self.step_unchecked();
        self.check();
    }

    fn step_unchecked(&mut self) {
        self.now += SECOND;
        self.vms.keys().cloned().collect::<Vec<_>>().into_iter().for_each(|id| self.advance(&id));
        self.act();
        self.fleet.tick(self.now);
        self.act();
        self.route(|_| true);
        self.send_dispatched();
    }

    fn advance(&mut self, id: &MachineId) {
        let (vm, now) = (self.vms.get_mut(id).unwrap(), self.now);
        let offer = &self.offers[vm.contract.pool];
        let speed = Speed { per_input_token: EACH / offer.speed, per_output_token: ALONE / offer.speed };
        if vm.ending {
            self.vms.remove(id);
            return self.fleet.controller.gone(id);
        }
        if vm.joins_at.take_if(|at| *at <= now).is_some() {
            assert!(offer.pool.provider.rents() || self.fleet.controller.admit(now, vm.contract.clone()));
            vm.connected = self.fleet.controller.joined(now, id, offer.capacity(), "cpu");
            assert!(vm.connected, "{id} was not expected");
            self.fleet.controller.set_outdated(now, id, vm.is_outdated);
            return vm.resident.clear();
        }
        for (&model, loaded) in vm.resident.iter_mut().filter(|(_, loaded)| vm.connected && !**loaded) {
            *loaded = !offer.fails_loads;
            if *loaded {
                self.fleet.controller.loaded(now, id, model, speed)
            } else {
                self.fleet.controller.load_failed(now, id, model, "no")
            }
        }
        vm.resident.retain(|_, loaded| *loaded);
        let (mut spent, devices) = (vm.debt, offer.devices);
        while spent < SECOND {
            let models: Vec<usize> = self.vms[id].resident.keys().copied().collect();
            let turn = |device| models.iter().map(|&model| self.run_step(id, model, speed, [device, devices])).sum();
            let time: Duration = (0..devices).map(turn).max().unwrap();
            spent += if time.is_zero() { SECOND - spent } else { time };
        }
        self.vms.get_mut(id).unwrap().debt = spent - SECOND;
    }

    fn run_step(&mut self, machine: &MachineId, model: usize, speed: Speed, [device, devices]: [usize; 2]) -> Duration {
        let (mut budget, mut shares, mut tokens) = (STEP_TOKENS, Vec::new(), 0);
        let batch = self.offers[self.vms[machine].contract.pool].models[model].as_ref().unwrap().least_batch.limits;
        let here = self
            .requests
            .iter_mut()
            .filter(|request| request.machine.as_ref() == Some(machine) && request.ask.model == model);
        for request in here.skip(device).step_by(devices).take(batch.sequences) {
            let prefill_tokens = request.pending_prefill.min(budget);
            if request.pending_prefill == 0 || prefill_tokens > 0 {
                if request.pending_prefill == 0 && request.decoded == 0 {
                    self.waits.push(since(request.arrived_at, self.now));
                }
                request.decoded += usize::from(request.pending_prefill == 0);
                (request.pending_prefill, budget, tokens) = (
                    request.pending_prefill - prefill_tokens,
                    budget - prefill_tokens,
                    tokens + prefill_tokens.max(1) as u32,
                );
                shares.push((DeviceTime { prefill_tokens, ..DeviceTime::default() }, request.ask.is_batch_line));
                self.fleet.router.advance(self.now, request.id, prefill_tokens, usize::from(prefill_tokens == 0));
            }
        }
        let Some(first) = shares.first_mut() else { return Duration::ZERO };
        let time = speed.per_output_token + speed.per_input_token * (tokens - 1);
        first.0.output = time / devices as u32;
        let mut log = StepLog::default();
        log.record(model, &shares);
        self.fleet.controller.observe_steps(machine, &log);
        for request in self.requests.extract_if(.., |request| request.decoded >= request.ask.output_tokens) {
            self.fleet.router.finish(self.now, request.id);
            self.answered += 1;
        }
        self.send_dispatched();
        time
    }

    fn act(&mut self) {
        loop {
            let actions = self.fleet.take_actions(self.now);
            if actions.is_empty() {
                return;
            }
            for action in actions {
                match action {
                    FleetAction::Control(action) => self.carry_out(action),
                    FleetAction::Migrate(id) => {
                        let request = self.requests.iter_mut().find(|request| request.id == id).unwrap();
                        (request.machine, request.pending_prefill) = (None, request.ask.input_tokens + request.decoded);
                    }
                }
            }
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Launch(id) => {
                let contract = self.fleet.controller.machine(&id).unwrap().contract.clone();
                let offer = &self.offers[contract.pool];
                assert!(offer.pool.provider.rents());
                if offer.refuses {
                    self.fleet.controller.launch_failed(self.now, &id, "no capacity");
                    self.fleet.controller.gone(&id);
                } else {
                    self.create(contract, (!offer.hangs).then_some(self.now + offer.boot));
                }
            }
            Action::End(id) => {
                assert!(
                    self.requests.iter().all(|request| request.machine.as_ref() != Some(&id)),
                    "{id} ends with requests on it"
                );
                let Some(vm) = self.vms.get_mut(&id) else { return };
                let was_warned = self.decisions.iter().rev().any(|decision| {
                    let is_forced = ["max_lifetime", "told to stop", "none of the models"]
                        .iter()
                        .any(|cause| decision.reason.contains(cause));
                    *decision.subject == *id && (decision.action == "drain" || is_forced)
                });
                assert!(!vm.connected || was_warned, "{id} was working, and ends without draining");
                (vm.connected, vm.ending) = (false, true);
            }
            Action::SetReplicas(id, shares) => {
                let vm = self.vms.get_mut(&id).unwrap();
                let offer = &self.offers[vm.contract.pool];
                let bytes = shares.iter().map(|&(model, share)| offer.models[model].as_ref().unwrap().bytes(share));
                assert!(bytes.sum::<u64>() <= offer.memory_bytes);
                vm.resident =
                    shares.into_iter().map(|(model, _)| (model, vm.resident.get(&model) == Some(&true))).collect();
                // A worker answers at once for the models that it has already.
                for &model in vm.resident.iter().filter(|(_, loaded)| **loaded).map(|(model, _)| model) {
                    let speed = self.offers[vm.contract.pool].speed;
                    self.fleet.controller.loaded(
                        self.now,
                        &id,
                        model,
                        Speed { per_input_token: EACH / speed, per_output_token: ALONE / speed },
                    );
                }
            }
            Action::Record(decision) => {
                assert!(decision.reason.split(' ').count() >= 3, "{decision:?}");
                self.decisions.push(decision);
            }
        }
    }

    fn check(&self) {
        for (index, Offer { pool, .. }) in self.offers.iter().enumerate() {
            assert!(self.vms.values().filter(|vm| vm.contract.pool == index).count() <= pool.max_machines);
        }
        let cost: u64 = self.vms.values().filter_map(|vm| vm.contract.rate).map(|rate| rate.0.0).sum();
        assert!(self.max_rate.is_none_or(|max| cost <= max.0.0), "the fleet costs {cost}");
        for (id, vm) in self.vms.iter().filter(|(_, vm)| self.offers[vm.contract.pool].pool.provider.rents()) {
            let (known, pool) = (
                self.fleet.controller.machine(id).unwrap_or_else(|| panic!("{id} is forgotten")),
                &self.offers[vm.contract.pool].pool,
            );
            assert_eq!(known.state == State::Ending, vm.ending);
            assert!(
                vm.ending
                    || pool.max_lifetime.is_none_or(|lifetime| since(vm.contract.started_at, self.now) < lifetime)
            );
        }
        for machine in self.fleet.controller.machines() {
            let on_it = self.requests.iter().filter(|request| request.machine.as_ref() == Some(&machine.contract.id));
            assert_eq!(
                self.fleet.router.sequences_on(&machine.contract.id),
                on_it.count(),
                "on {}",
                machine.contract.id
            );
        }
        for Request { machine, ask, .. } in &self.requests {
            let vm = machine.as_ref().map(|machine| &self.vms[machine]);
            assert!(
                vm.is_none_or(|vm| vm.connected && vm.resident.get(&ask.model) == Some(&true)),
                "{machine:?} cannot serve"
            );
        }
    }
}
