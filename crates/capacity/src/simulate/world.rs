//! The event loop: a cloud, workers and clients, around the gateway's own queues, router and controller.

use std::collections::HashMap;
use std::time::Duration;

use aloft_policy::{Action, Arrival, Controller, Fleet, FleetAction, MachineId, Queue, RequestId, Service, Size};
use aloft_types::memory::MemoryShare;
use aloft_types::model::PAGE_TOKENS;
use aloft_types::{DeviceTime, ErrorKind, HourlyRate, PrefixHashes, Priority, Provider, Tier, Usage, Workload};
use jiff::Timestamp;

use super::cloud::Cloud;
use super::engine::{Request, Steps};
use super::events::{Event, Events};
use super::results::{ModelRun, Run, Sample};
use super::setting::{Fit, Pool, Setting};
use super::threshold::{self, Threshold};
use super::worker::Replica;
use crate::latency::LatencyRecorder;
use crate::models::ModelPicker;
use crate::outcome::Outcome;
use crate::traffic::{Prefix, RequestSpec};

/// The gateway ticks four times a second. A long run ticks less often, which can only do the policy harm.
const TICK_SECONDS: [f64; 2] = [0.25, 2.0];
const TICKS: f64 = 100_000.0;
/// A change brings the next tick forward, but no closer to the last than this.
const LEAST_TICK_SECONDS: f64 = 0.005;
/// The heartbeats that a gateway misses before it gives a worker up.
const SILENT_BEATS: u32 = 6;
const SAMPLES: f64 = 336.0;
/// How long the last requests may take.
const LAST_REQUESTS_SECONDS: f64 = 3_600.0;
/// Before anything is counted, machines have time to boot, and those that only a cold start needed have time to go.
const WARM_UP_BOOTS: f64 = 5.0;
const WARM_UP_IDLE_TIMEOUTS: f64 = 2.0;
const WARM_UP_LOADS: f64 = 2.0;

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
    unassigned: Vec<(Request, f64)>,
    recorder: LatencyRecorder,
    samples: Vec<Sample>,
    /// When counting begins.
    start: f64,
    ticked_at: f64,
    has_early_tick: bool,
}

struct ModelState {
    queue: Queue,
    /// The longest request that it takes.
    context: usize,
    /// `None` where the run's own figures are the model's.
    recorder: Option<LatencyRecorder>,
    loads: usize,
    peak_replicas: usize,
}

impl<'a> World<'a> {
    pub fn new(setting: &'a Setting<'a>, scaler: Scaler) -> Self {
        let services = setting.models.iter().map(|model| Service {
            name: model.name.into(),
            replication: model.spec.replication(),
            slo: setting.objective.slo(),
        });
        let may_rent = matches!(scaler, Scaler::Aloft);
        let load_seconds = load_seconds(setting);
        let pools = setting.pools.iter().map(|pool| (policy_pool(pool, may_rent, load_seconds), pool.capacity()));
        let controller = Controller::new(pools.collect(), services.collect(), None, 0, Timestamp::UNIX_EPOCH);
        let start = machine_warm_up(setting) + load_seconds * WARM_UP_LOADS;
        Self {
            setting,
            events: Events::default(),
            fleet: Fleet::new(Timestamp::UNIX_EPOCH, controller),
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
            unassigned: Vec::new(),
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
                self.arrive(picker.pick(), spec);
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
                    let interval = (self.setting.duration / TICKS).clamp(TICK_SECONDS[0], TICK_SECONDS[1]);
                    self.events.schedule(self.events.now() + interval, Event::Tick);
                }
                Event::EarlyTick if self.has_early_tick => self.tick(),
                Event::EarlyTick => {}
            }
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
        for (request, deadline) in std::mem::take(&mut self.unassigned) {
            if let Some(request) = self.try_assign(request) {
                self.unassigned.push((request, deadline));
            }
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

/// A request's path, in the gateway's order.
impl World<'_> {
    fn arrive(&mut self, model: usize, spec: RequestSpec) {
        if let Scaler::Threshold(threshold) = &mut self.scaler {
            threshold.count_request();
        }
        let ModelState { queue, context, .. } = &mut self.models[model];
        let permit = match queue.enter(&self.fleet.router.table().coverage(model), &self.arrival) {
            Ok(permit) => permit,
            Err(error) => return self.refuse(model, &spec, error.kind),
        };
        let RequestSpec { input_tokens, output_tokens, .. } = spec;
        let admitted = if input_tokens + output_tokens > *context {
            Err(ErrorKind::ContextLengthExceeded)
        } else {
            let prefixes = spec.prefix.as_ref().map(|prefix| prefixes(prefix, input_tokens)).unwrap_or_default();
            let size = Size { sequences: 1, input_tokens, output_tokens, prefixes, ..Size::default() };
            let wait_limit = Duration::from_secs_f64(self.setting.models[model].spec.queue_timeout);
            queue.admit(permit, size, wait_limit).map_err(|error| error.kind)
        };
        match admitted {
            Ok(admitted) => {
                let id = self.fleet.router.arrive(self.events.clock(), admitted.request);
                let request = Request::new(id, model, permit, spec);
                self.fleet.router.require_kv_tokens(id, request.kv_tokens());
                self.assign_or_wait(request);
            }
            Err(kind) => {
                queue.leave(permit);
                self.refuse(model, &spec, kind);
            }
        }
    }

    fn refuse(&mut self, model: usize, spec: &RequestSpec, kind: ErrorKind) {
        if matches!(kind, ErrorKind::QueueFull | ErrorKind::Overloaded) {
            self.fleet.router.count_refusal(model);
        }
        self.record_failure(model, spec, kind);
    }

    fn assign_or_wait(&mut self, request: Request) {
        if let Some(request) = self.try_assign(request) {
            let deadline = self.events.now() + self.setting.models[request.model].spec.queue_timeout;
            self.unassigned.push((request, deadline));
            self.hurry();
        }
    }

    /// Gives the request back if no replica can take it.
    fn try_assign(&mut self, request: Request) -> Option<Request> {
        let now = self.events.now();
        while let Some(route) = self.fleet.router.route(self.events.clock(), request.id, &[]) {
            let number = self.cloud.number(&route.machine);
            let Some(number) = number.filter(|&number| self.cloud.machines[number].worker.has(request.model)) else {
                // It has gone since the table was made.
                self.fleet.router.suspend(route.replica);
                continue;
            };
            if self.queue_deadline(&request) <= now {
                self.fail(request, ErrorKind::QueueTimeout);
                return None;
            }
            self.assigned.insert(request.id, (number, request.model));
            if let Some(end) = self.cloud.machines[number].worker.add(now, request) {
                self.events.schedule(end, Event::StepsEnd(number));
            }
            return None;
        }
        Some(request)
    }

    fn take_from_worker(&mut self, id: RequestId) -> Option<Request> {
        let (number, _) = self.assigned.remove(&id)?;
        self.cloud.machines[number].worker.take(id)
    }

    /// The request has left its replica, and goes on from the tokens that it has.
    fn migrate(&mut self, mut request: Request) {
        let clock = self.events.clock();
        if request.generated > request.reported {
            self.fleet.router.advance(clock, request.id, 0, request.generated - request.reported);
            request.reported = request.generated;
        }
        self.fleet.router.release(clock, request.id);
        self.assign_or_wait(request);
    }

    /// By when it must have its first step.
    fn queue_deadline(&self, request: &Request) -> f64 {
        let timeout = self.setting.models[request.model].spec.queue_timeout;
        if request.has_begun { f64::INFINITY } else { request.spec.due + timeout }
    }

    /// Fails the requests that have waited too long for a replica or for a first step.
    fn enforce_deadlines(&mut self) {
        let now = self.events.now();
        // No request that has yet to come can time out before this.
        let mut next = self.setting.models.iter().map(|model| now + model.spec.queue_timeout).fold(f64::MAX, f64::min);
        let mut expired = Vec::new();
        for machine in self.cloud.running() {
            for request in machine.worker.waiting() {
                match self.queue_deadline(request) {
                    deadline if deadline <= now => expired.push(request.id),
                    deadline => next = next.min(deadline),
                }
            }
        }
        for id in expired {
            if let Some(request) = self.take_from_worker(id) {
                self.fail(request, ErrorKind::QueueTimeout);
            }
        }
        let expired: Vec<_> = self.unassigned.extract_if(.., |(_, deadline)| *deadline <= now).collect();
        for (request, _) in expired {
            self.fail(request, ErrorKind::NoWorker);
        }
        for (request, deadline) in &self.unassigned {
            let first_step = self.queue_deadline(request);
            next = next.min(if first_step > now { first_step } else { *deadline });
        }
        self.events.schedule(next, Event::Deadline);
    }

    fn end_steps(&mut self, number: usize) {
        let now = self.events.now();
        let clock = self.events.clock();
        let machine = &mut self.cloud.machines[number];
        if !machine.is_up {
            return;
        }
        let prefilled = |request: &Request, tokens| {
            self.models[request.model].queue.start(request.permit);
            self.fleet.router.advance(clock, request.id, tokens, 0);
            // Decode begins. The router may have expected more prefill, where it did not know of a cached prefix.
            if request.spec.prefix.is_some() && request.pending_prefill_tokens() == 0 {
                self.fleet.router.advance(clock, request.id, 0, 0);
            }
        };
        let mut finished = Vec::new();
        // The event of steps that have been cut short is still due, and ends nothing.
        let Some((model, steps)) = machine.worker.end(now, prefilled, &mut finished) else { return };
        let step_time = Duration::from_secs_f64(steps.seconds);
        self.fleet.controller.observe_equal_steps(&machine.id, model, steps.count, steps.tokens, step_time);
        if let Some(end) = machine.worker.begin(now) {
            self.events.schedule(end, Event::StepsEnd(number));
        }
        for request in finished {
            self.finish(number, request, steps);
        }
    }

    fn finish(&mut self, number: usize, request: Request, last_steps: Steps) {
        let now = self.events.now();
        let clock = self.events.clock();
        let Request { id, model, permit, first_token_at, cached_tokens, reported, .. } = request;
        let RequestSpec { due, input_tokens, output_tokens, .. } = request.spec;
        self.fleet.router.advance(clock, id, 0, output_tokens - reported);
        self.fleet.router.finish(clock, id);
        self.assigned.remove(&id);

        let Fit { profile, throughput, .. } = fit(self.setting, self.cloud.machines[number].pool, model);
        let usage =
            Usage { prompt_tokens: input_tokens, cached_tokens, completion_tokens: output_tokens, ..Usage::default() };
        let prefill_tokens = input_tokens - cached_tokens;
        let time = DeviceTime {
            input: Duration::from_secs_f64(profile.prefill_seconds(cached_tokens, prefill_tokens)),
            output: Duration::from_secs_f64(last_steps.seconds / last_steps.tokens as f64 * output_tokens as f64),
            prefill_tokens,
            ..DeviceTime::default()
        };
        self.models[model].queue.learn(permit, &usage, time);
        self.models[model].queue.leave(permit);

        if due >= self.start {
            self.cloud.machines[number].used_seconds += throughput.recip();
            let latency = |at: f64| at - due + profile.overhead_ms / 1e3;
            let outcome = Outcome {
                due: due - self.start,
                first_token: latency(first_token_at.unwrap_or(now)),
                last_token: latency(now),
                input_tokens,
                cached_tokens,
                output_tokens,
                ..Outcome::default()
            };
            self.record(model, &outcome);
        }
    }

    fn fail(&mut self, request: Request, kind: ErrorKind) {
        self.fleet.router.finish(self.events.clock(), request.id);
        self.models[request.model].queue.leave(request.permit);
        self.record_failure(request.model, &request.spec, kind);
    }
}

/// What becomes of machines.
impl World<'_> {
    fn join(&mut self, number: usize) {
        let machine = &mut self.cloud.machines[number];
        if machine.ended.is_some() {
            return;
        }
        let capacity = self.setting.pools[machine.pool].capacity();
        machine.is_up = self.fleet.controller.joined(self.events.clock(), &machine.id, capacity, "simulated");
        if !machine.is_up {
            let id = machine.id.clone();
            self.cloud.terminate(self.events.now(), &mut self.fleet.controller, &id);
        }
        self.hurry();
    }

    fn set_replicas(&mut self, id: &MachineId, shares: &[(usize, MemoryShare)]) {
        let Some(number) = self.cloud.number(id) else { return };
        let machine = &mut self.cloud.machines[number];
        if !machine.is_up {
            return;
        }
        let replica = |&(model, share): &(usize, MemoryShare)| {
            let Fit { profile, needs, .. } = fit(self.setting, machine.pool, model);
            Replica { model, profile, kv_tokens: needs.kv_tokens(share).min(profile.kv_tokens()) }
        };
        let wanted = shares.iter().map(replica).collect();
        let displaced = machine.worker.set_replicas(wanted);
        if let Some(end) = machine.worker.interrupt(self.events.now()) {
            self.events.schedule(end, Event::StepsEnd(number));
        }
        for request in displaced {
            self.assigned.remove(&request.id);
            self.migrate(request);
        }
        self.load_missing(number);
    }

    fn load_missing(&mut self, number: usize) {
        while let Some(model) = self.cloud.machines[number].worker.begin_load() {
            let seconds = self.setting.models[model].spec.load_time;
            if seconds > 0.0 {
                return self.events.schedule(self.events.now() + seconds, Event::Loaded(number));
            }
            self.end_load(number);
        }
    }

    fn end_load(&mut self, number: usize) {
        let machine = &mut self.cloud.machines[number];
        if machine.is_up
            && let Some(Replica { model, profile, .. }) = machine.worker.end_load()
        {
            self.fleet.controller.loaded(self.events.clock(), &machine.id, model, profile.speed());
            self.models[model].loads += usize::from(self.events.now() >= self.start);
        }
    }

    fn follow_market(&mut self, index: usize) {
        let Some((number, has_notice)) = self.cloud.follow_market(&mut self.events, index) else { return };
        if has_notice {
            self.fleet.leave(self.events.clock(), &self.cloud.machines[number].id);
            self.act();
            self.tick();
        } else {
            let silence = aloft_link::HEARTBEAT * SILENT_BEATS;
            self.events.schedule(self.events.now() + silence.as_secs_f64(), Event::Missed(number));
        }
    }

    fn give_up_on(&mut self, number: usize) {
        let id = self.cloud.machines[number].id.clone();
        let clock = self.events.clock();
        self.fleet.disconnect(clock, &id, "nothing was heard");
        self.fleet.controller.missing(clock, &id);
        self.act();
        self.cloud.terminate(self.events.now(), &mut self.fleet.controller, &id);
    }
}

/// Keeping the figures.
impl World<'_> {
    fn record(&mut self, model: usize, outcome: &Outcome) {
        self.recorder.add(outcome);
        if let Some(recorder) = &mut self.models[model].recorder {
            recorder.add(outcome);
        }
    }

    fn record_failure(&mut self, model: usize, spec: &RequestSpec, kind: ErrorKind) {
        if spec.due >= self.start {
            self.record(model, &Outcome { error: Some(kind.code().into()), ..Outcome::default() });
        }
    }

    fn sample(&mut self) {
        let seconds = self.events.now() - self.start;
        let duration = self.setting.duration;
        if seconds >= self.samples.len() as f64 * duration / SAMPLES && seconds <= duration {
            self.samples.push(Sample {
                seconds,
                requests: self.recorder.requests(),
                misses: self.recorder.misses(),
                reserved: self.cloud.count(Tier::Reserved),
                spot: self.cloud.count(Tier::Spot),
                on_demand: self.cloud.count(Tier::OnDemand),
            });
        }
    }

    fn conclude(mut self) -> Run {
        let setting = self.setting;
        let mut unanswered: Vec<usize> = self.assigned.values().map(|&(_, model)| model).collect();
        unanswered.extend(self.unassigned.iter().map(|(request, _)| request.model));
        for model in unanswered {
            self.record(model, &Outcome { error: Some("unanswered".into()), ..Outcome::default() });
        }
        let mut run = self.cloud.account();
        for (model, state) in setting.models.iter().zip(&self.models) {
            let Some(recorder) = &state.recorder else { continue };
            let traffic = (recorder.requests() > 0).then(|| recorder.summary(setting.duration, |_| None));
            let meets_slo = traffic.as_ref().map(|traffic| traffic.slo_attainment >= setting.objective.attainment);
            let own = ModelRun { peak_replicas: state.peak_replicas, loads: state.loads, meets_slo, traffic };
            run.models.insert(model.name.into(), own);
        }
        let summary = self.recorder.summary(setting.duration, |_| Some(run.billed_usd));
        let machines = self.samples.iter().map(|sample| sample.reserved + sample.spot + sample.on_demand);
        Run {
            slo_attainment: summary.slo_attainment,
            meets_slo: summary.slo_attainment >= setting.objective.attainment,
            peak_machines: machines.max().unwrap_or(0),
            traffic: Some(summary),
            timeline: self.samples,
            ..run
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
            context: contexts.max().unwrap_or(usize::MAX),
            recorder: setting.has_named_models.then(|| LatencyRecorder::new(setting.objective)),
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
    let warm_up =
        |pool: &Pool<'_>| (pool.offer.boot * WARM_UP_BOOTS).max(pool.offer.idle_timeout * WARM_UP_IDLE_TIMEOUTS);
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
        max_machines: pool.most(),
        idle_timeout: Duration::from_secs_f64(offer.idle_timeout),
        boot_timeout: usual.boot_timeout.max(Duration::from_secs_f64((offer.boot + load_seconds) * 2.0)),
        ..usual
    }
}

fn prefixes(prefix: &Prefix, input_tokens: usize) -> PrefixHashes {
    let pages = (prefix.blocks.len() * prefix.block_tokens).min(input_tokens) / PAGE_TOKENS;
    let block_of = |page: usize| prefix.blocks[((page + 1) * PAGE_TOKENS - 1) / prefix.block_tokens];
    (0..pages).map(|page| block_of(page).rotate_left(24) ^ page as u64).collect()
}
