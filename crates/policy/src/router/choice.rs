//! Scoring replicas for a request.

use std::cmp::Reverse;
use std::time::Duration;

use jiff::Timestamp;

use super::load::Load;
use super::state::{InFlight, RequestId, RouteRequest, Router};
use crate::routing_table::ReplicaId;
use crate::time::since;

/// A request may wait this share of the TTFT target behind other prompts. The rest is for its own.
const WAIT_SHARE: f64 = 0.4;
/// Machines fill in their order up to here. Past it they fill evenly, which keeps room for a surprise on each.
const COMFORTABLE: f64 = 0.75;
/// A request that has waited this long on one replica may migrate to another.
const MIGRATE_AFTER: Duration = Duration::from_millis(500);

/// How a request would fare on one replica.
pub(super) struct Score {
    pub place: usize,
    pub load: Load,
    /// Over 1 where the request would wait: for too much prefill, or for room in the batch or the KV cache.
    pub queueing: f64,
    /// Likewise, and also where steps would miss the TPOT target.
    fullness: f64,
    pub ttft_seconds: f64,
}

impl Router {
    /// Moves requests that are queued on a full or ejected replica to one with room, such as one that has just
    /// loaded. Returns those that must migrate.
    pub fn rebalance(&mut self, now: Timestamp) -> Vec<RequestId> {
        let is_queued = |in_flight: &InFlight| {
            let has_waited = in_flight.assignment.as_ref().is_some_and(|to| since(to.since, now) >= MIGRATE_AFTER);
            has_waited && in_flight.waiting_since.is_some()
        };
        let mut queued: Vec<_> = self
            .requests
            .iter()
            .filter(|(_, in_flight)| is_queued(in_flight))
            .map(|(&id, in_flight)| (in_flight.request.model, in_flight.request.priority, id))
            .collect();
        // The newest are at the back of their queues, and gain the most.
        queued.sort_by_key(|&(model, priority, id)| (model, priority, Reverse(id)));

        let mut migrating = Vec::new();
        for group in queued.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            for &(_, _, id) in group {
                let in_flight = &self.requests[&id];
                let best = self.best(in_flight, self.healthy(now, in_flight));
                let Some(better) = best.filter(|score| score.fullness <= 1.0) else { break };
                if self.is_badly_placed(now, in_flight) {
                    self.unassign(now, id);
                    self.assign(now, id, better.place, better.load);
                    migrating.push(id);
                }
            }
        }
        migrating
    }

    pub(super) fn choose(&self, now: Timestamp, in_flight: &InFlight, failed_on: &[ReplicaId]) -> Option<Score> {
        let routes = self.table.models.get(in_flight.request.model)?;
        let untried = self.healthy(now, in_flight).filter(|&place| !failed_on.contains(&self.table.replicas[place].id));
        let best = self.best(in_flight, untried).or_else(|| self.best(in_flight, self.healthy(now, in_flight)));
        if best.is_some() || routes.is_growing || routes.coverage.loading > 0 {
            return best;
        }
        // With no other on its way, even an ejected replica is worth asking.
        self.best(in_flight, self.open_to(in_flight))
    }

    pub(super) fn is_healthy(&self, now: Timestamp, place: usize) -> bool {
        let replica = &self.replicas[place];
        replica.health.is_available(now, replica.load.sequences())
    }

    fn open_to<'a>(&'a self, in_flight: &'a InFlight) -> impl Iterator<Item = usize> + 'a {
        let open = self.table.models[in_flight.request.model].open.iter().copied();
        open.filter(|&place| self.can_take(place, in_flight))
    }

    fn healthy<'a>(&'a self, now: Timestamp, in_flight: &'a InFlight) -> impl Iterator<Item = usize> + 'a {
        self.open_to(in_flight).filter(move |&place| self.is_healthy(now, place))
    }

    fn is_badly_placed(&self, now: Timestamp, in_flight: &InFlight) -> bool {
        let Some(place) = in_flight.assignment.as_ref().map(|to| self.places[&to.replica]) else { return false };
        !self.table.replicas[place].is_open
            || self.replicas[place].health.problem(now).is_some()
            || self.score(in_flight, place).fullness > 1.0
    }

    /// The first replica in the order of filling that is comfortable, and among equals one that has the request's
    /// adapter, and then the one with the least TTFT, which is where the load and the cached prefix count. With none comfortable, the least full.
    fn best(&self, in_flight: &InFlight, places: impl Iterator<Item = usize>) -> Option<Score> {
        let keyed = |place: usize| {
            let machine = &self.table.machines[self.table.replicas[place].machine];
            let gives_other_bits = in_flight.kind.as_ref().is_some_and(|kind| *kind != machine.kind);
            let score = self.score(in_flight, place);
            let must_load =
                in_flight.request.adapter.as_ref().is_some_and(|own| !self.replicas[place].adapters.has(own));
            (
                (
                    gives_other_bits,
                    score.queueing > 1.0,
                    score.fullness.max(COMFORTABLE),
                    machine.fill_order,
                    must_load,
                    score.ttft_seconds,
                ),
                score,
            )
        };
        let best = places.map(keyed).reduce(|best, other| if other.0 < best.0 { other } else { best });
        best.map(|(_, score)| score)
    }

    pub(super) fn score(&self, in_flight: &InFlight, place: usize) -> Score {
        let RouteRequest { model, priority, sequences, input_tokens, ref prefixes, .. } = in_flight.request;
        let (replica, state) = (&self.table.replicas[place], &self.replicas[place]);
        let machine = &self.table.machines[replica.machine];
        let batching = self.table.models[model].batching;

        let own = in_flight.assignment.as_ref().filter(|to| to.replica == replica.id).map(|to| to.load);
        let ahead = state.load.ahead_of(priority).minus(own.unwrap_or_default()).over(replica.instances);
        let prefill_tokens = input_tokens.saturating_sub(state.prefixes.cached_tokens(prefixes)) + in_flight.decoded;
        let kv_tokens =
            replica.kv_layout.kv_tokens_for(sequences, prefill_tokens as f64 + in_flight.expected.decode) as usize;
        let load = Load { sequences, pending_prefill_tokens: prefill_tokens, kv_tokens };
        let all = ahead.plus(load);

        // A machine's models take turns, so a token waits for a step of each.
        let step_of = |other: usize| {
            let route = &self.table.replicas[other];
            route.step_time.seconds(self.replicas[other].load.ahead_of(priority).over(route.instances).sequences)
        };
        let other_steps: f64 = machine.replicas.clone().filter(|&other| other != place).map(step_of).sum();
        let tpot_seconds = other_steps + replica.step_time.seconds(all.sequences);
        let prefill_seconds = |tokens: usize| tokens as f64 * replica.step_time.token_seconds;
        let limits = [
            prefill_seconds(ahead.pending_prefill_tokens) / (batching.slo.first_token.as_secs_f64() * WAIT_SHARE),
            all.sequences as f64 / replica.max_batch_sequences as f64,
            all.kv_tokens as f64 / replica.kv_tokens as f64,
        ];
        // A request that is too much for an empty machine is no better off on any other.
        let is_empty = ahead.sequences == 0 && other_steps == 0.0;
        let queueing = if is_empty { 0.0 } else { limits.into_iter().fold(0.0, f64::max) };
        let pace =
            if is_empty { 0.0 } else { tpot_seconds / batching.step_limit_seconds(replica.step_time.alone_seconds) };
        let ttft_seconds = prefill_seconds(all.pending_prefill_tokens) + tpot_seconds;
        Score { place, load, queueing, fullness: queueing.max(pace), ttft_seconds }
    }
}
