//! The event loop: a cloud, workers and clients, around the gateway's own queues, router and controller.

mod figures;
mod machines;
mod requests;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use aloft_policy::{Action, Arrival, Controller, Fleet, FleetAction, Patience, Queue, RequestId, Service};
use aloft_types::{HourlyRate, Priority, Provider, Schedule, Tier, Workload};

use super::cloud::Cloud;
use super::engine::Request;
use super::events::{Event, Events};
use super::results::{FallbackBill, Run, Sample};
use super::setting::{Fit, Pool, Setting};
use super::threshold::{self, Threshold};
use crate::fallback::Fallback;
use crate::latency::LatencyRecorder;
use crate::models::ModelPicker;

/// The gateway ticks four times a second. A long run ticks less often, which can only do the policy harm.
const TICK_SECONDS: [f64; 2] = [0.25, 2.0];
/// A change brings the next tick forward, but no closer to the last than this.
const LEAST_TICK_SECONDS: f64 = 0.005;
/// How long the last requests may take.
const LAST_REQUESTS_SECONDS: f64 = 3_600.0;
/// Before anything is counted, machines have time to boot, and those that only a cold start needed have time to go.
const WARM_UP_BOOTS: f64 = 5.0;
const WARM_UP_IDLE_TIMEOUTS: f64 = 2.0;
const WARM_UP_LOADS: f64 = 2.0;
const MAX_IDLE_WARM_UP: f64 = 2.0 * 3_600.0;

/// Who decides how many machines there are. Admission and routing are aloft's under both.
pub enum Scaler {
    Aloft,
    Threshold(Threshold),
}

pub struct World<'a> {
    setting: &'a Setting<'a>,
    events: Events,
    fleet: Fleet,
    cloud: Cloud<'a>,
    scaler: Scaler,
    models: Vec<ModelState>,
    arrival: Arrival,
    /// The machine and the model of each request that a worker has.
    assigned: HashMap<RequestId, (usize, usize)>,
    /// Each with the time at which it stops waiting for a replica.
    unassigned: BTreeMap<RequestId, (Request, f64)>,
    recorder: LatencyRecorder,
    fallback: FallbackBill,
    samples: Vec<Sample>,
    /// When counting begins.
    start: f64,
    ticked_at: f64,
    has_early_tick: bool,
}

struct ModelState {
    queue: Queue,
    patience: Patience,
    /// The longest request that it takes.
    context: usize,
    /// `None` where the run's own figures are the model's.
    recorder: Option<LatencyRecorder>,
    loads: usize,
    peak_replicas: usize,
}

impl<'a> World<'a> {
    pub fn new(setting: &'a Setting<'a>, scaler: Scaler) -> Self {
        let services = setting.models.iter().enumerate().map(|(index, model)| Service {
            schedule: model.spec.schedule.clone(),
            fallback_prices: setting.fallback_of(index).map(Fallback::prices),
            ..Service::new(model.name, model.spec.replication(), setting.objective_of(index).slo())
        });
        let may_rent = matches!(scaler, Scaler::Aloft);
        let load_seconds = load_seconds(setting);
        let pools = setting.pools.iter().map(|pool| (policy_pool(pool, may_rent, load_seconds), pool.capacity()));
        let start = machine_warm_up(setting) + load_seconds * WARM_UP_LOADS;
        let events = Events::new(start, setting.starts_at);
        let controller = Controller::new(pools.collect(), services.collect(), None, 0, events.clock());
        Self {
            setting,
            fleet: Fleet::new(events.clock(), controller),
            events,
            cloud: Cloud::new(setting, start),
            scaler,
            models: (0..setting.models.len()).map(|model| ModelState::new(setting, model)).collect(),
            arrival: Arrival {
                workload: Workload::DEFAULT.into(),
                priority: Priority::Interactive,
                is_batch_line: false,
                sequences: 1,
            },
            assigned: HashMap::new(),
            unassigned: BTreeMap::new(),
            fallback: FallbackBill::default(),
            recorder: LatencyRecorder::new(setting.objective),
            samples: Vec::new(),
            start,
            ticked_at: 0.0,
            has_early_tick: false,
        }
    }

    /// With `gives_up`, it stops with `None` as soon as the SLO cannot be met.
    pub fn run(mut self, gives_up: bool) -> Option<Run> {
        let setting = self.setting;
        self.cloud.open(&mut self.events, &mut self.fleet.controller);
        self.events.schedule(0.0, Event::Tick);
        self.events.schedule(0.0, Event::Deadline);

        let (rates, period) = setting.traffic.rates(setting.duration);
        let first = &rates[..((self.start / period) as usize).clamp(1, rates.len())];
        let opening = setting.traffic.steady((first.iter().sum::<f64>() / first.len() as f64).max(1e-9));
        let allowed_misses = (1.0 - setting.objective.attainment) * setting.expected_requests() * 1.05 + 5.0;
        let warm_up = (&opening, !setting.seed, 0.0, self.start);
        let counted = (&setting.traffic, setting.seed, self.start, setting.duration);
        for (traffic, seed, from, seconds) in [warm_up, counted] {
            let mut picker = ModelPicker::new(setting.models.iter().map(|model| model.spec.share), seed);
            for mut spec in traffic.schedule(seed, seconds) {
                spec.due += from;
                self.run_until(spec.due);
                self.arrive(spec.model.unwrap_or_else(|| picker.pick()), spec);
                if gives_up && self.recorder.misses() as f64 > allowed_misses {
                    return None;
                }
            }
        }

        let end = self.start + setting.duration;
        self.run_until(end);
        while self.assigned.len() + self.unassigned.len() > 0 && self.events.now() < end + LAST_REQUESTS_SECONDS {
            self.run_until(self.events.now() + 1.0);
        }
        Some(self.conclude())
    }

    fn run_until(&mut self, time: f64) {
        while let Some(event) = self.events.next_by(time) {
            match event {
                Event::StepsEnd(machine) => self.end_steps(machine),
                Event::Booted(machine) => self.join(machine),
                Event::Loaded(machine) => {
                    self.end_load(machine);
                    self.load_missing(machine);
                    self.hurry();
                }
                Event::Missed(machine) => self.give_up_on(machine),
                Event::Market(index) => self.follow_market(index),
                Event::Deadline => self.enforce_deadlines(),
                Event::Tick => {
                    self.tick();
                    self.sample();
                    let interval = (self.setting.duration / self.setting.ticks).clamp(TICK_SECONDS[0], TICK_SECONDS[1]);
                    self.events.schedule(self.events.now() + interval, Event::Tick);
                }
                Event::EarlyTick if self.has_early_tick => self.tick(),
                Event::EarlyTick => {}
                Event::Review(request) => self.ask_again(request),
            }
            self.send_dispatched();
        }
    }

    /// One tick of the policy, and all that follows from it.
    fn tick(&mut self) {
        let now = self.events.now();
        self.ticked_at = now;
        self.has_early_tick = false;
        if let Scaler::Threshold(threshold) = &mut self.scaler
            && let Some(wanted) = threshold.decide(now, now < self.start)
        {
            threshold::scale_to(wanted, self.setting, &mut self.cloud, &mut self.events, &mut self.fleet.controller);
        }
        self.fleet.tick(self.events.clock());
        self.act();
        for request in Vec::from_iter(self.unassigned.keys().copied()) {
            self.ask_again(request);
        }
        if self.setting.has_named_models && now >= self.start {
            for (index, model) in self.models.iter_mut().enumerate() {
                model.peak_replicas = model.peak_replicas.max(self.fleet.router.table().coverage(index).ready);
            }
        }
    }

    fn hurry(&mut self) {
        if !self.has_early_tick {
            self.has_early_tick = true;
            self.events.schedule(self.ticked_at + LEAST_TICK_SECONDS, Event::EarlyTick);
        }
    }

    fn act(&mut self) {
        loop {
            let actions = self.fleet.take_actions(self.events.clock());
            if actions.is_empty() {
                return;
            }
            for action in actions {
                let controller = &mut self.fleet.controller;
                match action {
                    FleetAction::Migrate(id) => {
                        if let Some(request) = self.take_from_worker(id) {
                            self.migrate(request);
                        }
                    }
                    FleetAction::Control(Action::Launch(id)) => self.cloud.launch(&mut self.events, controller, &id),
                    FleetAction::Control(Action::End(id)) => self.cloud.terminate(self.events.now(), controller, &id),
                    FleetAction::Control(Action::SetReplicas(id, shares)) => self.set_replicas(&id, &shares),
                    FleetAction::Control(Action::Record(_)) => {}
                }
            }
        }
    }
}

impl ModelState {
    fn new(setting: &Setting<'_>, index: usize) -> Self {
        let model = &setting.models[index];
        let used = setting.pools.iter().filter(|pool| pool.most() > 0);
        let contexts = used.filter_map(|pool| Some(pool.models[index].as_ref()?.profile.longest_sequence()));
        let first_fit = setting.pools.iter().find_map(|pool| pool.models[index].as_ref());
        let guessed_speed = first_fit.expect("every model fits some pool").profile.speed();
        Self {
            queue: Queue::new(model.name, index, model.spec.max_queue, false, guessed_speed),
            patience: model.spec.patience(setting.fallback_of(index).is_some()),
            context: contexts.max().unwrap_or(usize::MAX),
            recorder: setting.has_named_models.then(|| LatencyRecorder::new(setting.objective_of(index))),
            loads: 0,
            peak_replicas: 0,
        }
    }
}

fn fit<'a>(setting: &'a Setting<'a>, pool: usize, model: usize) -> &'a Fit<'a> {
    setting.pools[pool].models[model].as_ref().expect("the controller places a model only where it fits")
}

fn machine_warm_up(setting: &Setting<'_>) -> f64 {
    let rented = setting.pools.iter().filter(|pool| pool.most() > 0 && pool.offer.tier != Tier::Reserved);
    let warm_up = |pool: &Pool<'_>| {
        (pool.offer.boot * WARM_UP_BOOTS).max((pool.offer.idle_timeout * WARM_UP_IDLE_TIMEOUTS).min(MAX_IDLE_WARM_UP))
    };
    rented.map(warm_up).fold(0.0, f64::max)
}

/// The time that one machine would take to load every model that is ever wanted.
fn load_seconds(setting: &Setting<'_>) -> f64 {
    let wanted = setting.models.iter().filter(|model| model.spec.share > 0.0 || model.spec.min_replicas > 0);
    wanted.map(|model| model.spec.load_time).sum()
}

/// The policy rents only from pools whose provider can.
fn policy_pool(pool: &Pool<'_>, may_rent: bool, load_seconds: f64) -> aloft_types::Pool {
    let offer = &pool.offer;
    let rents = may_rent && offer.tier != Tier::Reserved;
    let usual = aloft_types::Pool::new(pool.name, if rents { Provider::Process } else { Provider::Manual });
    aloft_types::Pool {
        tier: offer.tier,
        rate: HourlyRate::from_usd(offer.price()),
        min_machines: if rents { offer.min_machines } else { 0 },
        schedule: if rents { offer.schedule.clone() } else { Schedule::default() },
        max_machines: pool.most(),
        idle_timeout: Duration::from_secs_f64(offer.idle_timeout),
        boot_timeout: usual.boot_timeout.max(Duration::from_secs_f64((offer.boot + load_seconds) * 2.0)),
        ..usual
    }
}
