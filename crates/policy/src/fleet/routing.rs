//! Which machine a request goes to, and when it is better off on another.

use std::sync::Arc;
use std::time::Duration;

use aloft_types::{DeviceTime, Priority};
use jiff::Timestamp;

use super::demand::Tokens;
use super::machine::{Load, Machine};
use super::{Action, Fleet, MachineId, Model, PrefixHashes, since};

/// A job may wait this share of `slo.first_token` behind other prompts. The rest is for its own.
const WAIT_SHARE: f64 = 0.5;
/// Machines fill in their order up to here. Past it they fill evenly, which keeps room for a surprise on each.
const COMFORTABLE: f64 = 0.75;
/// The longest that one machine's queue is made, to keep the others' short.
const MAX_OVERFLOW_SECONDS: f64 = 120.0;
/// A job that has waited this long on one machine may be moved to another.
const MOVE_AFTER: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(u64);

/// A request, as far as routing and scaling care. Its sequences stay together, to share their prompt.
#[derive(Debug, Clone)]
pub struct RouteRequest {
    pub model: usize,
    pub priority: Priority,
    /// A line of a batch. It is no demand in itself: its [`BatchBacklog`](super::Chore) is.
    pub is_batch_line: bool,
    pub sequences: usize,
    pub input_tokens: usize,
    /// An estimate, for all the sequences together.
    pub output_tokens: usize,
    pub prefixes: PrefixHashes,
}

pub(super) struct Job {
    pub ask: RouteRequest,
    pub expected: Tokens,
    pub seat: Option<Seat>,
    /// `None` while a machine is working on it.
    pub waiting_since: Option<Timestamp>,
    /// `None` once its first token has come, or if it has no deadline.
    arrived_at: Option<Timestamp>,
    read: usize,
    written: usize,
    /// Of the machine that began it.
    kind: Option<Arc<str>>,
}

pub(super) struct Seat {
    machine: MachineId,
    load: Load,
    since: Timestamp,
}

/// How a job would fare on one machine.
struct Prospect<'a> {
    machine: &'a Machine,
    load: Load,
    /// Over 1 where the job would miss the `slo`, or find no seat or memory.
    fullness: f64,
    first_token_seconds: f64,
}

impl Fleet {
    pub fn arrive(&mut self, now: Timestamp, ask: RouteRequest) -> RequestId {
        let demand = &mut self.models[ask.model].demand;
        let expected = Tokens {
            read: ask.input_tokens as f64 * demand.uncached.get().min(1.0),
            written: ask.output_tokens as f64 * demand.fill.get(),
        };
        if ask.priority != Priority::Background {
            demand.forecast.add(expected);
        }
        self.serial += 1;
        let arrived_at = (ask.priority != Priority::Background).then_some(now);
        let job =
            Job { ask, expected, seat: None, waiting_since: Some(now), arrived_at, read: 0, written: 0, kind: None };
        self.jobs.insert(RequestId(self.serial), job);
        RequestId(self.serial)
    }

    /// The job's machine. `None` while no replica can take it.
    pub fn route(&mut self, now: Timestamp, id: RequestId) -> Option<MachineId> {
        let job = self.jobs.get(&id)?;
        if job.seat.is_none() {
            let best = self.best_prospect(job)?;
            let Prospect { machine, load, .. } = if best.fullness > 1.0 { self.queue_for(job, best) } else { best };
            self.seat(now, id, Arc::clone(&machine.contract.id), load);
        }
        self.jobs[&id].seat.as_ref().map(|seat| Arc::clone(&seat.machine))
    }

    /// One step of a machine, as each of its sequences' jobs and shares.
    pub fn stepped(&mut self, now: Timestamp, machine: &str, shares: &[(RequestId, DeviceTime)]) {
        let (mut model, mut live) = (None, Duration::ZERO);
        for (id, share) in shares {
            self.advanced(now, machine, *id, share.prefill_tokens, usize::from(share.prefill_tokens == 0));
            let Some(Job { ask, .. }) = self.jobs.get(id) else { continue };
            (model, live) = (Some(ask.model), live + if ask.is_batch_line { Duration::ZERO } else { share.total() });
        }
        if let Some(model) = model {
            let tokens = shares.iter().map(|(_, share)| share.prefill_tokens.max(1)).sum();
            self.timed(machine, model, 1, tokens, shares.iter().map(|(_, share)| share.total()).sum());
            self.machines.get_mut(machine).into_iter().for_each(|machine| machine.worked += live);
        }
    }

    /// A machine has read this much more of a job's prompts, and written this much more of its answers.
    pub fn advanced(&mut self, now: Timestamp, machine: &str, id: RequestId, read: usize, written: usize) {
        let (Some(machine), Some(job)) = (self.machines.get_mut(machine), self.jobs.get_mut(&id)) else { return };
        (job.read, job.written) = (job.read + read, job.written + written);
        job.kind.get_or_insert_with(|| Arc::clone(&machine.kind));
        let Some(seat) = job.seat.as_mut().filter(|seat| seat.machine == machine.contract.id) else { return };
        let Some(replica) = machine.replicas.get_mut(&job.ask.model) else { return };
        let pending_prefill_tokens = if read == 0 { 0 } else { seat.load.pending_prefill_tokens.saturating_sub(read) };
        let load = Load { pending_prefill_tokens, ..seat.load };
        replica.replace(job.ask.priority, std::mem::replace(&mut seat.load, load), load);
        job.waiting_since = None;

        // A prompt that is too long to be read in time says nothing about the number of machines.
        let Model { service, demand, .. } = &mut self.models[job.ask.model];
        if let Some(arrived_at) = job.arrived_at.take_if(|_| pending_prefill_tokens == 0)
            && replica.step_seconds(job.read) < service.slo.first_token.as_secs_f64()
        {
            demand.headroom.observe(since(arrived_at, now) > service.slo.first_token);
        }
    }

    /// A machine has taken `time` over each of some `steps` that had `tokens`.
    pub fn timed(&mut self, machine: &str, model: usize, steps: u64, tokens: usize, time: Duration) {
        let Some(machine) = self.machines.get_mut(machine) else { return };
        // Each device reports only its part of the machine's time.
        let time = time * machine.shape.devices as u32;
        machine.replicas.get_mut(&model).into_iter().for_each(|replica| replica.observe_steps(steps, tokens, time));
    }

    /// However it ended.
    pub fn finish(&mut self, id: RequestId) {
        self.unseat(id);
        if let Some(job) = self.jobs.remove(&id).filter(|job| job.read > 0 && !job.ask.is_batch_line) {
            let demand = &mut self.models[job.ask.model].demand;
            demand.just_served = true;
            demand.uncached.observe(job.read as f64, job.ask.input_tokens);
            demand.fill.observe(job.written as f64, job.ask.output_tokens);
        }
    }

    /// Moves jobs that are queued on a full machine to one with room, such as one that has just joined.
    pub(super) fn rebalance(&mut self, now: Timestamp) {
        let is_stuck = |job: &Job| {
            job.waiting_since.is_some() && job.seat.as_ref().is_some_and(|seat| since(seat.since, now) >= MOVE_AFTER)
        };
        let mut stuck: Vec<_> = self
            .jobs
            .iter()
            .filter(|(_, job)| is_stuck(job))
            .map(|(&id, job)| (job.ask.model, job.ask.priority, id))
            .collect();
        // The newest are at the back of their queues, and gain the most.
        stuck.sort_by_key(|&(model, priority, id)| (model, priority, std::cmp::Reverse(id)));
        for group in stuck.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            for &(_, _, id) in group {
                let job = &self.jobs[&id];
                let Some(better) = self.best_prospect(job).filter(|prospect| prospect.fullness <= 1.0) else { break };
                let here = job.seat.as_ref().map(|seat| &self.machines[&seat.machine]);
                if here.is_some_and(|here| !here.serves(job.ask.model) || self.prospect(job, here).fullness > 1.0) {
                    let (machine, load) = (Arc::clone(&better.machine.contract.id), better.load);
                    self.unseat(id);
                    self.seat(now, id, machine, load);
                    self.actions.push(Action::Migrate(id));
                }
            }
        }
    }

    /// Takes back a machine's jobs, or those of one model on it, and says how many there were.
    pub(super) fn recall(&mut self, now: Timestamp, machine: &str, model: Option<usize>) -> usize {
        let is_there = |job: &Job| {
            job.seat.as_ref().is_some_and(|seat| *seat.machine == *machine)
                && model.is_none_or(|model| model == job.ask.model)
        };
        let there = self.jobs.iter_mut().filter(|(_, job)| is_there(job));
        let recalled: Vec<RequestId> = there
            .map(|(&id, job)| {
                job.waiting_since.get_or_insert(now);
                id
            })
            .collect();
        recalled.iter().for_each(|&id| self.unseat(id));
        self.actions.extend(recalled.iter().copied().map(Action::Migrate));
        recalled.len()
    }

    /// The first machine in the order of filling that is comfortable, and among equals the one that would
    /// answer soonest, which is where the load and the cached prefix count. With none, the least full.
    fn best_prospect(&self, job: &Job) -> Option<Prospect<'_>> {
        let key = |Prospect { machine, fullness, first_token_seconds, .. }: &Prospect<'_>| {
            let unlike = job.kind.as_ref().is_some_and(|kind| *kind != machine.kind);
            let emptying = machine.spare && machine.rank() > 1;
            (unlike, fullness.max(COMFORTABLE), machine.retiring, emptying, machine.rank(), *first_token_seconds)
        };
        let prospects = self.serving(job.ask.model).map(|machine| self.prospect(job, machine));
        prospects.reduce(|best, other| if key(&other) < key(&best) { other } else { best })
    }

    /// Spreading an overload evenly makes every job late. So while more machines are on their way, a job that
    /// would be late anywhere joins the longest queue, and waits there to be moved.
    fn queue_for<'a>(&'a self, job: &Job, least_full: Prospect<'a>) -> Prospect<'a> {
        let RouteRequest { model, priority, .. } = job.ask;
        let Model { service, demand, .. } = &self.models[model];
        let wait = |machine: &Machine| {
            let replica = &machine.replicas[&model];
            demand.queue_seconds(
                service,
                replica.speed(),
                machine.kv_tokens(model),
                replica.load(priority).over(machine.shape.devices).pending_prefill_tokens,
            )
        };
        let in_time = service.slo.first_token.as_secs_f64() * WAIT_SHARE;
        let is_coming = |machine: &Machine| machine.is_starting() && machine.shape.rooms[model].is_some();
        if job.arrived_at.is_none() || wait(least_full.machine) <= in_time || !self.machines().any(is_coming) {
            return least_full;
        }
        let mut queues: Vec<_> = self.serving(model).map(|machine| (wait(machine), machine)).collect();
        queues.sort_by(|a, b| a.0.total_cmp(&b.0));
        let shortest = queues.first().filter(|queue| queue.0 <= in_time);
        let chosen = shortest.or(queues.iter().rfind(|queue| queue.0 < MAX_OVERFLOW_SECONDS));
        chosen.map_or(least_full, |(_, machine)| self.prospect(job, machine))
    }

    fn prospect<'a>(&self, job: &Job, machine: &'a Machine) -> Prospect<'a> {
        let RouteRequest { model, priority, sequences, input_tokens, output_tokens, ref prefixes, .. } = job.ask;
        let (service, replica) = (&self.models[model].service, &machine.replicas[&model]);
        let own = job.seat.as_ref().filter(|seat| seat.machine == machine.contract.id).map(|seat| seat.load);
        let devices = machine.shape.devices;
        let ahead = replica.load(priority).minus(own.unwrap_or_default()).over(devices);
        let pending_prefill_tokens =
            input_tokens.saturating_sub(replica.prefixes.cached_tokens(prefixes)) + job.written;
        let load = Load { sequences, pending_prefill_tokens, kv_tokens: pending_prefill_tokens + output_tokens };
        let all = ahead.plus(load);

        // A machine's models take turns, so a token waits for a step of each.
        let others = machine.replicas.iter().filter(|(other, _)| **other != model);
        let their_steps: f64 =
            others.map(|(_, other)| other.step_seconds(other.load(priority).over(devices).sequences)).sum();
        let step = their_steps + replica.step_seconds(all.sequences);
        let reading = |tokens: usize| tokens as f64 * replica.token_seconds;
        let limits = [
            reading(ahead.pending_prefill_tokens) / (service.slo.first_token.as_secs_f64() * WAIT_SHARE),
            step / service.step_limit_seconds(replica.alone_seconds),
            all.sequences as f64 / machine.shape.rooms[model].map_or(service.seats, |room| room.seats) as f64,
            all.kv_tokens as f64 / machine.kv_tokens(model) as f64,
        ];
        // A job that is too much for an empty machine is no better off on any other.
        let is_empty = ahead.sequences == 0 && their_steps == 0.0;
        let fullness = if is_empty { 0.0 } else { limits.into_iter().fold(0.0, f64::max) };
        Prospect { machine, load, fullness, first_token_seconds: reading(all.pending_prefill_tokens) + step }
    }

    fn seat(&mut self, now: Timestamp, id: RequestId, machine: MachineId, load: Load) {
        let (Some(job), Some(host)) = (self.jobs.get_mut(&id), self.machines.get_mut(&machine)) else { return };
        let kv_tokens = host.kv_tokens(job.ask.model).saturating_mul(host.shape.devices);
        host.used_at = now;
        if let Some(replica) = host.replicas.get_mut(&job.ask.model) {
            replica.replace(job.ask.priority, Load::default(), load);
            replica.prefixes.remember(&job.ask.prefixes, kv_tokens);
            job.seat = Some(Seat { machine, load, since: now });
        }
    }

    fn unseat(&mut self, id: RequestId) {
        if let Some(Job { ask, seat, .. }) = self.jobs.get_mut(&id)
            && let Some(seat) = seat.take()
            && let Some(replica) =
                self.machines.get_mut(&seat.machine).and_then(|host| host.replicas.get_mut(&ask.model))
        {
            replica.replace(ask.priority, seat.load, Load::default());
        }
    }
}
