//! The event loop: a cloud, workers and clients, around the product's own queue and fleet policy.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::time::Duration;

use aloft_policy::{
    Action, Arrival, Controller, Coverage, Fleet, FleetAction, MachineCapacity, Queue, RequestId, Service, Size,
};
use aloft_types::memory::{DeviceSize, MemoryNeeds};
use aloft_types::model::PAGE_TOKENS;
use aloft_types::{
    Capabilities, DeviceTime, ErrorKind, HourlyRate, PrefixHashes, Priority, Provider, Replication, Tier, Usage,
    Workload,
};
use jiff::{SignedDuration, Timestamp};

use super::cloud::Cloud;
use super::setting::{Pool, Setting};
use super::threshold::Threshold;
use super::worker::Request;
use super::{Run, Sample};
use crate::latency::LatencyRecorder;
use crate::outcome::Outcome;
use crate::traffic::{Prefix, RequestSpec};

/// The gateway thinks four times a second. A long run thinks less often, which can only do the policy harm.
const TICK_SECONDS: [f64; 2] = [0.25, 2.0];
const TICKS: f64 = 100_000.0;
const SAMPLES: f64 = 336.0;
/// A model's default.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long the last answers may take.
const LAST_ANSWERS: f64 = 3_600.0;
/// Before anything is counted, machines have time to boot, and those that only a cold start needed have time to go.
const WARM_UP_BOOTS: f64 = 5.0;
const WARM_UP_IDLE_TIMEOUTS: f64 = 2.0;

/// Who decides how many machines there are. Admission and routing are aloft's under both.
pub enum Scaler {
    Aloft,
    Threshold(Threshold),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    StintEnds(usize),
    Boots(usize),
    /// A machine that went without notice has been silent for long enough.
    Missed(usize),
    Market(usize),
    Tick,
}

pub struct World<'a> {
    pub setting: &'a Setting<'a>,
    pub now: f64,
    pub fleet: Fleet,
    pub cloud: Cloud<'a>,
    pub scaler: Scaler,
    /// Times are never negative here, so their bits sort as they do.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    queue: Queue,
    arrival: Arrival,
    /// As of the latest tick.
    coverage: Coverage,
    longest_request: usize,
    hosts: HashMap<RequestId, usize>,
    unassigned: Vec<Request>,
    answered: Vec<Request>,
    recorder: LatencyRecorder,
    samples: Vec<Sample>,
    /// When counting begins.
    pub start: f64,
}

impl<'a> World<'a> {
    pub fn new(setting: &'a Setting<'a>, scaler: Scaler) -> Self {
        let used = || setting.pools.iter().filter(|pool| pool.most() > 0);
        let service =
            Service { name: "model".into(), replication: Replication::default(), slo: setting.objective.slo() };
        let pools =
            setting.pools.iter().map(|pool| (policy_pool(pool, matches!(scaler, Scaler::Aloft)), capacity(pool)));
        let rented = used().filter(|pool| pool.offer.tier != Tier::Reserved);
        let warm_up =
            |pool: &Pool<'_>| [pool.offer.boot * WARM_UP_BOOTS, pool.offer.idle_timeout * WARM_UP_IDLE_TIMEOUTS];
        let start = rented.flat_map(warm_up).fold(0.0, f64::max);
        Self {
            now: 0.0,
            fleet: Fleet::new(
                Timestamp::UNIX_EPOCH,
                Controller::new(pools.collect(), vec![service], None, 0, Timestamp::UNIX_EPOCH),
            ),
            cloud: Cloud::new(setting, start),
            events: BinaryHeap::new(),
            queue: Queue::new("model", 0, None, false, setting.pools[0].profile.speed()),
            arrival: Arrival {
                workload: Workload::DEFAULT.into(),
                priority: Priority::Interactive,
                is_batch_line: false,
                sequences: 1,
            },
            coverage: Coverage::default(),
            longest_request: used().map(|pool| pool.profile.kv_tokens()).max().unwrap_or(usize::MAX),
            hosts: HashMap::new(),
            unassigned: Vec::new(),
            answered: Vec::new(),
            recorder: LatencyRecorder::new(setting.objective),
            samples: Vec::new(),
            setting,
            scaler,
            start,
        }
    }

    /// With `gives_up`, it stops with `None` as soon as the SLO cannot be met.
    pub fn run(mut self, gives_up: bool) -> Option<Run> {
        let (setting, start) = (self.setting, self.start);
        let (rates, period) = setting.traffic.rates(setting.duration);
        let first = &rates[..((start / period) as usize).clamp(1, rates.len())];
        let opening = setting.traffic.steady((first.iter().sum::<f64>() / first.len() as f64).max(1e-9));
        let warm_up = opening.schedule(!setting.seed, start);
        let counted = setting
            .traffic
            .schedule(setting.seed, setting.duration)
            .map(|spec| RequestSpec { due: spec.due + start, ..spec });
        let allowed_misses = (1.0 - setting.objective.attainment) * setting.expected_requests() * 1.05 + 5.0;
        self.open();
        for spec in warm_up.chain(counted) {
            self.run_until(spec.due);
            self.arrive(spec);
            if gives_up && self.recorder.misses() as f64 > allowed_misses {
                return None;
            }
        }
        self.run_until(start + setting.duration);
        while !self.queue.is_empty() && self.now < start + setting.duration + LAST_ANSWERS {
            self.run_until(self.now + 1.0);
        }
        let unanswered = Outcome { error: Some("unanswered".into()), ..Outcome::default() };
        (0..self.hosts.len() + self.unassigned.len()).for_each(|_| self.recorder.add(&unanswered));
        Some(self.cloud.account(&self.recorder, self.samples))
    }

    pub fn clock(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + SignedDuration::from_micros((self.now * 1e6) as i64)
    }

    pub fn schedule(&mut self, at: f64, event: Event) {
        self.events.push(Reverse((at.max(self.now).to_bits(), event)));
    }

    fn run_until(&mut self, time: f64) {
        while let Some(&Reverse((at, event))) = self.events.peek().filter(|next| f64::from_bits(next.0.0) <= time) {
            self.events.pop();
            self.now = f64::from_bits(at);
            match event {
                Event::StintEnds(machine) => self.end_stint(machine),
                Event::Boots(machine) => self.boot(machine),
                Event::Missed(machine) => self.miss(machine),
                Event::Market(index) => self.follow_market(index),
                Event::Tick => {
                    self.think();
                    self.sample();
                    let interval = (self.setting.duration / TICKS).clamp(TICK_SECONDS[0], TICK_SECONDS[1]);
                    self.schedule(self.now + interval, Event::Tick);
                }
            }
        }
        self.now = time;
    }

    /// One tick of the policy, and all that follows from it.
    pub fn think(&mut self) {
        self.scale_by_threshold();
        self.fleet.tick(self.clock());
        self.act();
        self.coverage = self.fleet.router.table().coverage(0);
        std::mem::take(&mut self.unassigned).into_iter().for_each(|request| self.route(request));
    }

    pub fn act(&mut self) {
        let now = self.clock();
        while let actions @ [_, ..] = &self.fleet.take_actions(now)[..] {
            for action in actions {
                match action {
                    FleetAction::Migrate(job) => self.migrate(*job),
                    FleetAction::Control(Action::Launch(id)) => self.launch(id),
                    FleetAction::Control(Action::End(id)) => self.terminate(id),
                    FleetAction::Control(Action::SetReplicas(id, shares)) => self.load(id, shares),
                    FleetAction::Control(Action::Record(_)) => {}
                }
            }
        }
    }

    fn arrive(&mut self, spec: RequestSpec) {
        if let Scaler::Threshold(threshold) = &mut self.scaler {
            threshold.count_request();
        }
        let RequestSpec { input_tokens, output_tokens, .. } = spec;
        let permit = match self.queue.enter(&self.coverage, &self.arrival) {
            Ok(permit) => permit,
            Err(error) => return self.fail(&spec, error.kind),
        };
        let prefixes = spec.prefix.as_ref().map(|prefix| prefixes(prefix, input_tokens)).unwrap_or_default();
        let size = Size { sequences: 1, input_tokens, output_tokens, prefixes, ..Size::default() };
        let admitted = if input_tokens + output_tokens > self.longest_request {
            Err(ErrorKind::ContextLengthExceeded)
        } else {
            self.queue.admit(permit, size, QUEUE_TIMEOUT).map_err(|error| error.kind)
        };
        match admitted {
            Ok(admitted) => {
                let now = self.clock();
                let job = self.fleet.router.arrive(now, admitted.request);
                self.route(Request::new(job, permit, spec));
            }
            Err(kind) => {
                self.queue.leave(permit);
                self.fail(&spec, kind);
            }
        }
    }

    fn route(&mut self, request: Request) {
        let now = self.clock();
        let Some(route) = self.fleet.router.route(now, request.job, &[]) else {
            if self.now - request.spec.due < QUEUE_TIMEOUT.as_secs_f64() {
                return self.unassigned.push(request);
            }
            self.fleet.router.finish(now, request.job);
            self.queue.leave(request.permit);
            return self.fail(&request.spec, ErrorKind::NoWorker);
        };
        let machine = self.cloud.number(&route.machine);
        self.hosts.insert(request.job, machine);
        let worker = &mut self.cloud.machines[machine].worker;
        let stint = match worker.add(self.now, request) {
            true => worker.stint,
            false if worker.stint.is_none() => worker.begin(self.now),
            false => None,
        };
        stint.into_iter().for_each(|stint| self.schedule(stint.end(), Event::StintEnds(machine)));
    }

    fn migrate(&mut self, job: RequestId) {
        let Some(machine) = self.hosts.remove(&job).map(|machine| &mut self.cloud.machines[machine]) else { return };
        let Some(request) = machine.worker.take(job) else { return };
        self.route(request);
    }

    fn end_stint(&mut self, number: usize) {
        let (now, clock, machine) = (self.now, self.clock(), &mut self.cloud.machines[number]);
        // The event of a stint that has been cut short is still in the heap.
        let Some(stint) = machine.worker.stint.filter(|stint| stint.end() <= now && machine.is_up) else { return };
        let (fleet, queue, id) = (&mut self.fleet, &mut self.queue, &machine.id);
        let read = |request: &Request, tokens| {
            queue.start(request.permit);
            fleet.router.advance(clock, request.job, tokens, 0);
        };
        machine.worker.end(now, read, &mut self.answered);
        fleet.controller.observe_equal_steps(id, 0, stint.steps, stint.tokens, Duration::from_secs_f64(stint.each));

        let profile = self.setting.pools[machine.pool].profile;
        for Request { job, permit, spec, first_token_at, cached_tokens, .. } in self.answered.drain(..) {
            let RequestSpec { due, input_tokens, output_tokens, .. } = spec;
            fleet.router.advance(clock, job, 0, output_tokens);
            fleet.router.finish(clock, job);
            self.hosts.remove(&job);
            let usage = Usage {
                prompt_tokens: input_tokens,
                cached_tokens,
                completion_tokens: output_tokens,
                ..Usage::default()
            };
            let seconds = [
                profile.prefill_seconds(cached_tokens, input_tokens - cached_tokens),
                stint.each / stint.tokens as f64 * output_tokens as f64,
            ];
            let [input, output] = seconds.map(Duration::from_secs_f64);
            queue.learn(permit, &usage, DeviceTime { input, output, prefill_tokens: input_tokens - cached_tokens });
            queue.leave(permit);
            if due >= self.start {
                machine.answered += 1;
                let [first_token, last_token] =
                    [first_token_at.unwrap_or(now), now].map(|at| at - due + profile.overhead_ms / 1e3);
                self.recorder.add(&Outcome {
                    due: due - self.start,
                    first_token,
                    last_token,
                    input_tokens,
                    cached_tokens,
                    output_tokens,
                    ..Outcome::default()
                });
            }
        }
        machine.worker.begin(now).into_iter().for_each(|stint| self.schedule(stint.end(), Event::StintEnds(number)));
    }

    fn fail(&mut self, spec: &RequestSpec, kind: ErrorKind) {
        if spec.due >= self.start {
            self.recorder.add(&Outcome { error: Some(kind.code().into()), ..Outcome::default() });
        }
    }

    fn sample(&mut self) {
        let (seconds, duration) = (self.now - self.start, self.setting.duration);
        if seconds >= self.samples.len() as f64 * duration / SAMPLES && seconds <= duration {
            let [reserved, spot, on_demand] =
                [Tier::Reserved, Tier::Spot, Tier::OnDemand].map(|tier| self.cloud.count(tier));
            self.samples.push(Sample {
                seconds,
                requests: self.recorder.requests(),
                misses: self.recorder.misses(),
                reserved,
                spot,
                on_demand,
            });
        }
    }
}

/// The policy rents only from pools whose provider can.
fn policy_pool(pool: &Pool<'_>, may_rent: bool) -> aloft_types::Pool {
    let (offer, rents) = (&pool.offer, may_rent && pool.offer.tier != Tier::Reserved);
    let usual = aloft_types::Pool::new(pool.name, if rents { Provider::Process } else { Provider::Manual });
    aloft_types::Pool {
        tier: offer.tier,
        rate: HourlyRate::from_usd(offer.price()),
        min_machines: if rents { offer.min_machines } else { 0 },
        max_machines: pool.most(),
        idle_timeout: Duration::from_secs_f64(offer.idle_timeout),
        boot_timeout: usual.boot_timeout.max(Duration::from_secs_f64(offer.boot * 2.0)),
        ..usual
    }
}

pub fn capacity(pool: &Pool<'_>) -> MachineCapacity {
    let needs = MemoryNeeds::fixed(1, pool.profile.kv_tokens(), pool.profile.batch_sequences);
    MachineCapacity {
        devices: 1,
        device: DeviceSize { memory_bytes: 1, is_gpu: false },
        capabilities: Capabilities::all(),
        models: [Some(needs.into())].into(),
    }
}

fn prefixes(prefix: &Prefix, input_tokens: usize) -> PrefixHashes {
    let pages = (prefix.blocks.len() * prefix.block_tokens).min(input_tokens) / PAGE_TOKENS;
    let block_of = |page: usize| prefix.blocks[((page + 1) * PAGE_TOKENS - 1) / prefix.block_tokens];
    (0..pages).map(|page| block_of(page).rotate_left(24) ^ page as u64).collect()
}
