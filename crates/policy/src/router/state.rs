//! The requests in flight, and the replica that each is assigned to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use aloft_types::protocol::Adapter;
use aloft_types::{Capabilities, PrefixHashes, Priority, RecentPrefixes};
use jiff::Timestamp;

use super::adapters::RecentAdapters;
use super::load::{Load, LoadByPriority};
use crate::health::Health;
use crate::load_report::ModelActivity;
use crate::ratio::Ratio;
use crate::routing_table::{MachineId, ReplicaId, RoutingTable};
use crate::throughput::Tokens;
use crate::time::since;

/// That of the latest request, in the usual size of one.
const USUAL_REQUEST_WEIGHT: f64 = 0.02;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(u64);

/// A request, as far as routing and scaling care. Its sequences stay together, to share their prompt.
#[derive(Debug, Clone)]
pub struct RouteRequest {
    pub model: usize,
    pub priority: Priority,
    /// A line of a batch is no demand in itself: its [`BatchBacklog`](crate::BatchBacklog) is.
    pub is_batch_line: bool,
    pub sequences: usize,
    pub input_tokens: usize,
    /// An estimate, for all the sequences together.
    pub output_tokens: usize,
    pub prefixes: PrefixHashes,
    pub capabilities: Capabilities,
    pub adapter: Option<Arc<Adapter>>,
    pub overflow: Overflow,
    /// Another workload has far more of the model's requests, at this priority.
    pub is_within_fair_share: bool,
}

/// Why a request has no replica.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unrouted {
    /// It is to ask again after the next table, when it is [dispatched](Router::take_dispatched), and at `until`.
    Waiting { until: Option<Timestamp> },
    /// It is refused, since it would wait too long for a machine.
    Shed { retry_after: Duration },
}

/// Where a request is to run.
#[derive(Debug, Clone, PartialEq)]
pub struct Route {
    pub machine: MachineId,
    pub replica: ReplicaId,
    /// The longest sequence that the replica has room for just now.
    pub longest_sequence: usize,
}

#[derive(Default)]
pub struct Router {
    pub(super) table: Arc<RoutingTable>,
    /// In the order of the table's.
    pub(super) replicas: Vec<ReplicaState>,
    pub(super) places: HashMap<ReplicaId, usize>,
    pub(super) models: Vec<ModelState>,
    pub(super) requests: BTreeMap<RequestId, InFlight>,
    pub(super) dispatched: Vec<RequestId>,
    serial: u64,
}

pub(super) struct ReplicaState {
    pub load: LoadByPriority,
    pub prefixes: RecentPrefixes,
    pub adapters: RecentAdapters,
    pub health: Health,
    /// The table is known to be out of date about it, so it gets nothing until the next.
    pub is_suspended: bool,
    pub was_used: bool,
}

#[derive(Clone)]
pub(super) struct ModelState {
    /// The share of prompts that the prefix cache lacks.
    uncached: Ratio,
    /// The share of their estimated length that answers really have.
    fill: Ratio,
    /// A moving average over the live requests that were admitted.
    usual_request: Option<Tokens>,
    pub activity: ModelActivity,
    pub held: Held,
}

pub(super) struct InFlight {
    pub request: RouteRequest,
    pub expected: Tokens,
    /// Its replica's KV cache must hold this many tokens.
    pub longest_sequence: usize,
    pub assignment: Option<Assignment>,
    /// It waits in the router for room on a replica.
    pub is_held: bool,
    /// `None` while a machine is working on it.
    pub waiting_since: Option<Timestamp>,
    /// `None` once its first token has come, or if it has no TTFT target.
    pub arrived_at: Option<Timestamp>,
    prefilled: usize,
    pub decoded: usize,
    /// Of the machine that began it.
    pub kind: Option<Arc<str>>,
}

pub(super) struct Assignment {
    pub replica: ReplicaId,
    pub load: Load,
    pub since: Timestamp,
    /// False while the request has yet to leave the replica that it is migrating from.
    pub is_sent: bool,
}

/// What becomes of a request that finds every replica full, on a fleet that can grow.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Overflow {
    /// It queues on a worker, as it would on a fleet that cannot.
    #[default]
    Queue,
    /// The router holds it, and in an overload refuses it if it would wait for longer than this.
    Hold(Duration),
    /// The router holds it briefly, and then refuses it so that its fallback can answer in time.
    Bridge,
}

/// One model's held requests, each kind in the order in which they are served.
#[derive(Clone, Default)]
pub(super) struct Held {
    pub in_time: BTreeSet<(Priority, RequestId)>,
    pub late: BTreeSet<(Priority, RequestId)>,
}

impl Held {
    pub fn remove(&mut self, priority: Priority, id: RequestId) {
        self.in_time.remove(&(priority, id));
        self.late.remove(&(priority, id));
    }

    pub fn is_empty(&self) -> bool {
        self.in_time.is_empty() && self.late.is_empty()
    }
}

impl Router {
    pub fn table(&self) -> &Arc<RoutingTable> {
        &self.table
    }

    /// Routes by `table` from now on. Returns the requests whose replicas have gone, which must migrate.
    pub fn follow(&mut self, now: Timestamp, table: Arc<RoutingTable>) -> Vec<RequestId> {
        self.models.resize(self.models.len().max(table.models.len()), ModelState::default());
        for (state, (old, new)) in self.models.iter_mut().zip(self.table.models.iter().zip(&table.models)) {
            if old.serial != new.serial {
                *state = ModelState::default();
            }
        }
        let is_same = self.table.replicas.iter().map(|old| old.id).eq(table.replicas.iter().map(|new| new.id));
        let mut displaced = Vec::new();
        if !is_same {
            let places: HashMap<_, _> = table.replicas.iter().enumerate().map(|(place, new)| (new.id, place)).collect();
            displaced = self.unassign_where(now, |replica| !places.contains_key(&replica));
            let old_ids = self.table.replicas.iter().map(|old| old.id);
            let mut known: HashMap<_, _> = old_ids.zip(std::mem::take(&mut self.replicas)).collect();
            self.replicas = table.replicas.iter().map(|new| known.remove(&new.id).unwrap_or_default()).collect();
            self.places = places;
        }
        for replica in &mut self.replicas {
            replica.is_suspended = false;
        }
        self.table = table;
        for place in 0..self.replicas.len() {
            self.dispatch(now, place);
        }
        displaced
    }

    /// The request counts as demand until [`Self::finish`].
    pub fn arrive(&mut self, now: Timestamp, request: RouteRequest) -> RequestId {
        self.models.resize(self.models.len().max(request.model + 1), ModelState::default());
        let model = &mut self.models[request.model];
        let expected = Tokens {
            prefill: request.input_tokens as f64 * model.uncached.get().min(1.0),
            decode: request.output_tokens as f64 * model.fill.get(),
        };
        let is_live = request.priority != Priority::Background;
        if is_live {
            model.activity.count_arrival(expected);
            let usual = model.usual_request.unwrap_or(expected);
            model.usual_request = Some(usual.zip(expected, |usual, new| usual + (new - usual) * USUAL_REQUEST_WEIGHT));
        }
        self.serial += 1;
        let in_flight = InFlight {
            request,
            expected,
            longest_sequence: 0,
            assignment: None,
            is_held: false,
            waiting_since: Some(now),
            arrived_at: is_live.then_some(now),
            prefilled: 0,
            decoded: 0,
            kind: None,
        };
        self.requests.insert(RequestId(self.serial), in_flight);
        RequestId(self.serial)
    }

    /// A live request was refused for want of capacity, so it is demand too. It may never have been tokenized, and is taken
    /// to be of the usual size.
    pub fn count_refusal(&mut self, model: usize) {
        if let Some(ModelState { usual_request: Some(usual), activity, .. }) = self.models.get_mut(model) {
            activity.count_arrival(*usual);
        }
    }

    /// From now on the request goes only to a replica whose KV cache holds this many tokens. If there is none, the
    /// controller makes room on one.
    pub fn require_kv_tokens(&mut self, id: RequestId, tokens: usize) {
        if let Some(in_flight) = self.requests.get_mut(&id) {
            in_flight.longest_sequence = tokens;
        }
    }

    /// The request's replica. Those that it has `failed_on` come last.
    pub fn route(&mut self, now: Timestamp, id: RequestId, failed_on: &[ReplicaId]) -> Result<Route, Unrouted> {
        let in_flight = self.requests.get(&id).ok_or(Unrouted::Waiting { until: None })?;
        if in_flight.assignment.as_ref().is_none_or(|to| !self.can_take(self.places[&to.replica], in_flight)) {
            self.unassign(now, id);
            self.place(now, id, failed_on)?;
        }
        let assignment = self.requests.get_mut(&id).and_then(|in_flight| in_flight.assignment.as_mut());
        let assignment = assignment.expect("it has just been placed");
        assignment.is_sent = true;
        let replica = &self.table.replicas[self.places[&assignment.replica]];
        let machine = Arc::clone(&self.table.machines[replica.machine].id);
        Ok(Route { machine, replica: replica.id, longest_sequence: replica.longest_sequence() })
    }

    fn place(&mut self, now: Timestamp, id: RequestId, failed_on: &[ReplicaId]) -> Result<(), Unrouted> {
        let was_held = self.requests[&id].is_held;
        if was_held && let Some(unrouted) = self.review(now, id) {
            return Err(unrouted);
        }
        self.stop_holding(id);
        let in_flight = &self.requests[&id];
        let Some(best) = self.choose(now, in_flight, failed_on) else { return Err(self.without_replica(now, id)) };
        if best.queueing > 1.0 && !was_held && failed_on.is_empty() && self.may_hold(in_flight) {
            self.hold(id);
            return self.place(now, id, failed_on);
        }
        self.assign(now, id, best.place, best.load);
        Ok(())
    }

    /// The request has had this much more prefill and decode. Decode need only be told of when it begins, and in all
    /// when the request leaves its replica.
    pub fn advance(&mut self, now: Timestamp, id: RequestId, prefilled: usize, decoded: usize) {
        let Some(in_flight) = self.requests.get_mut(&id) else { return };
        in_flight.prefilled += prefilled;
        in_flight.decoded += decoded;
        let Some(assignment) = in_flight.assignment.as_mut().filter(|assignment| assignment.is_sent) else { return };
        let place = self.places[&assignment.replica];
        let replica = &self.table.replicas[place];
        in_flight.kind.get_or_insert_with(|| Arc::clone(&self.table.machines[replica.machine].kind));
        in_flight.waiting_since = None;

        let before = assignment.load;
        let pending = if prefilled == 0 { 0 } else { before.pending_prefill_tokens.saturating_sub(prefilled) };
        assignment.load.pending_prefill_tokens = pending;
        self.replicas[place].load.replace(in_flight.request.priority, before, assignment.load);

        // A prompt that is too long to prefill in time says nothing about the number of machines.
        let ttft_target = self.table.models[replica.model].batching.slo.first_token;
        if let Some(arrived_at) = in_flight.arrived_at.take_if(|_| pending == 0)
            && replica.step_time.seconds(in_flight.prefilled) < ttft_target.as_secs_f64()
        {
            let activity = &mut self.models[replica.model].activity;
            activity.started += 1;
            activity.started_late += usize::from(since(arrived_at, now) > ttft_target);
        }
        if pending < before.pending_prefill_tokens {
            self.dispatch(now, place);
        }
    }

    /// The request has left the replica that it was sent to, unfinished.
    pub fn release(&mut self, now: Timestamp, id: RequestId) {
        let assignment = self.requests.get(&id).and_then(|in_flight| in_flight.assignment.as_ref());
        if assignment.is_some_and(|assignment| assignment.is_sent) {
            self.unassign(now, id);
        }
    }

    /// The request has ended, in whatever way.
    pub fn finish(&mut self, now: Timestamp, id: RequestId) {
        self.stop_holding(id);
        if let Some(place) = self.unassign(now, id) {
            self.dispatch(now, place);
        }
        let Some(InFlight { request, prefilled, decoded, .. }) = self.requests.remove(&id) else { return };
        if prefilled > 0 && !request.is_batch_line {
            let model = &mut self.models[request.model];
            model.activity.has_served = true;
            model.uncached.observe(prefilled as f64, request.input_tokens);
            model.fill.observe(decoded as f64, request.output_tokens);
        }
    }

    /// The replica turned out not to be as the table says. It gets no request until the next table.
    pub fn suspend(&mut self, replica: ReplicaId) {
        if let Some(&place) = self.places.get(&replica) {
            self.replicas[place].is_suspended = true;
        }
    }

    /// A machine's link has closed, which the table does not know yet. Returns the requests that were on it.
    pub fn disconnect(&mut self, now: Timestamp, machine: &str) -> Vec<RequestId> {
        let table = Arc::clone(&self.table);
        let Some(machine) = table.machines.iter().find(|other| *other.id == *machine) else { return Vec::new() };
        let replicas = &table.replicas[machine.replicas.clone()];
        for replica in replicas {
            self.suspend(replica.id);
        }
        self.unassign_where(now, |id| replicas.iter().any(|replica| replica.id == id))
    }

    /// `None` for a replica that has gone.
    pub fn health_mut(&mut self, replica: ReplicaId) -> Option<&mut Health> {
        Some(&mut self.replicas[*self.places.get(&replica)?].health)
    }

    /// Why a model's replicas are ejected, if it has some and all of them are.
    pub fn outage(&self, now: Timestamp, model: usize) -> Option<&str> {
        let mut problem = None;
        for &place in &self.table.models.get(model)?.open {
            problem = Some(self.replicas[place].health.problem(now)?);
        }
        problem
    }

    /// Whether a model has replicas, none of which has these capabilities, and no other is on its way.
    pub fn lacks(&self, model: usize, capabilities: Capabilities) -> bool {
        let Some(routes) = self.table.models.get(model) else { return false };
        let is_capable = |&place: &usize| {
            self.table.machines[self.table.replicas[place].machine].capabilities.includes(capabilities)
        };
        !routes.open.is_empty()
            && !routes.open.iter().any(is_capable)
            && !routes.is_growing
            && routes.coverage.loading == 0
    }

    /// Whether a replica is open to a request at all, however busy or unhealthy it is.
    pub(super) fn can_take(&self, place: usize, in_flight: &InFlight) -> bool {
        let replica = &self.table.replicas[place];
        replica.is_open
            && !self.replicas[place].is_suspended
            && replica.longest_sequence() >= in_flight.longest_sequence
            && self.table.machines[replica.machine].capabilities.includes(in_flight.request.capabilities)
    }

    pub(super) fn assign(&mut self, now: Timestamp, id: RequestId, place: usize, load: Load) {
        self.stop_holding(id);
        let Some(InFlight { request, assignment, .. }) = self.requests.get_mut(&id) else { return };
        let (route, replica) = (&self.table.replicas[place], &mut self.replicas[place]);
        let kv_tokens = route.kv_tokens.saturating_mul(route.instances);
        replica.was_used = true;
        replica.load.replace(request.priority, Load::default(), load);
        replica.prefixes.remember(&request.prefixes, kv_tokens);
        request.adapter.iter().for_each(|adapter| replica.adapters.remember(adapter));
        *assignment = Some(Assignment { replica: route.id, load, since: now, is_sent: false });
    }

    /// Returns the place of the replica that it had.
    pub(super) fn unassign(&mut self, now: Timestamp, id: RequestId) -> Option<usize> {
        let in_flight = self.requests.get_mut(&id)?;
        let Assignment { replica, load, .. } = in_flight.assignment.take()?;
        in_flight.waiting_since.get_or_insert(now);
        let place = self.places[&replica];
        self.replicas[place].load.replace(in_flight.request.priority, load, Load::default());
        Some(place)
    }

    fn unassign_where(&mut self, now: Timestamp, is_gone: impl Fn(ReplicaId) -> bool) -> Vec<RequestId> {
        let is_displaced = |in_flight: &InFlight| in_flight.assignment.as_ref().is_some_and(|to| is_gone(to.replica));
        let displaced: Vec<_> =
            self.requests.iter().filter(|(_, in_flight)| is_displaced(in_flight)).map(|(&id, _)| id).collect();
        for &id in &displaced {
            self.unassign(now, id);
        }
        displaced
    }
}

impl Default for ReplicaState {
    fn default() -> Self {
        Self {
            load: LoadByPriority::default(),
            prefixes: RecentPrefixes::default(),
            adapters: RecentAdapters::default(),
            health: Health::of_replica(),
            is_suspended: false,
            was_used: false,
        }
    }
}

impl Default for ModelState {
    fn default() -> Self {
        Self {
            uncached: Ratio::seeded(1.0),
            fill: Ratio::seeded(0.5),
            usual_request: None,
            activity: ModelActivity::default(),
            held: Held::default(),
        }
    }
}
