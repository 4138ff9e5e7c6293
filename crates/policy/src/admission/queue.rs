//! The requests that one model has in hand, and whether another can join them.
//!
//! The gateway and the simulator admit a request by the same two calls: [`Queue::enter`] before its prompt is
//! tokenized, and [`Queue::admit`] once its size is known.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aloft_types::model::Speed;
use aloft_types::protocol::Adapter;
use aloft_types::{ApiError, Capabilities, DeviceTime, ErrorKind, PrefixHashes, Priority, TokenId, Usage};

use super::speed::SpeedEstimate;
use crate::ratio::Ratio;
use crate::router::{Overflow, RouteRequest};
use crate::routing_table::Coverage;

/// In sequences. One request to an encoder may hold 2,048.
const DEFAULT_MAX_QUEUE: usize = 256;
const DEFAULT_MAX_ENCODER_QUEUE: usize = 8_192;
/// The router gives up on a request within this share of its wait limit, so that the refusal has its `Retry-After`.
const HOLD_SHARE: f64 = 0.9;
/// A workload is within its fair share while another has this many times its sequences.
const FLOOD_FACTOR: usize = 2;

pub struct Queue {
    name: String,
    /// The model's place in the routing table.
    model: usize,
    /// In one replica's batch.
    batch_sequences: usize,
    /// For each workload, so that one flood leaves room for the others. Its batches have their own.
    max_queue: usize,
    /// Those that serve the model or soon will.
    replicas: usize,
    measured: bool,
    speed: SpeedEstimate,
    lanes: Vec<Lane>,
    entries: BTreeMap<Permit, Entry>,
    issued: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Permit(u64);

/// What is known of a request before its prompt is tokenized.
#[derive(Debug, Clone)]
pub struct Arrival {
    pub workload: Arc<str>,
    pub priority: Priority,
    pub is_batch_line: bool,
    pub sequences: usize,
}

/// A request that may go on to the router.
pub struct Admitted {
    pub request: RouteRequest,
    /// The device time that it is expected to use.
    pub device_time: Duration,
}

/// What is known of a request once it is tokenized.
#[derive(Debug, Clone, Default)]
pub struct Size {
    /// Fewer than it entered with, where some of its inputs were found in the response cache.
    pub sequences: usize,
    pub input_tokens: usize,
    /// An estimate, for all the choices together.
    pub output_tokens: usize,
    /// To tell what it shares with the request before it.
    pub prompts: Vec<Arc<[TokenId]>>,
    pub prefixes: PrefixHashes,
    /// What a worker must be able to do to run it.
    pub capabilities: Capabilities,
    pub adapter: Option<Arc<Adapter>>,
}

/// How long a request may wait.
#[derive(Debug, Clone, Copy)]
pub struct Patience {
    /// For a replica, and for its first step.
    pub wait_limit: Duration,
    /// In an overload that machines are being launched for.
    pub overflow_limit: Duration,
    /// It has a fallback that is paid by the token.
    pub may_bridge: bool,
}

/// One workload's requests at one priority.
struct Lane {
    workload: Arc<str>,
    priority: Priority,
    sequences: usize,
    /// The sum of those that have been admitted.
    weight: Weight,
    /// The share of its prompts' tokens that the prefix cache has lately not had.
    uncached: Ratio,
}

struct Entry {
    lane: usize,
    is_batch_line: bool,
    sequences: usize,
    weight: Weight,
    last_prompt: Option<Arc<[TokenId]>>,
}

#[derive(Clone, Copy, Default)]
struct Weight {
    sequences: usize,
    /// Prompt tokens still to be computed, less those that the prefix cache is likely to have.
    pending_prefill_tokens: usize,
    output_tokens: usize,
}

impl Entry {
    fn set_weight(&mut self, lanes: &mut [Lane], weight: Weight) {
        let (old, sum) = (std::mem::replace(&mut self.weight, weight), &mut lanes[self.lane].weight);
        sum.sequences = sum.sequences + weight.sequences - old.sequences;
        sum.pending_prefill_tokens =
            sum.pending_prefill_tokens + weight.pending_prefill_tokens - old.pending_prefill_tokens;
        sum.output_tokens = sum.output_tokens + weight.output_tokens - old.output_tokens;
    }
}

impl Queue {
    /// `guessed_speed` holds until a worker has measured the model.
    pub fn new(name: &str, model: usize, max_queue: Option<usize>, is_encoder: bool, guessed_speed: Speed) -> Self {
        let default_max_queue = if is_encoder { DEFAULT_MAX_ENCODER_QUEUE } else { DEFAULT_MAX_QUEUE };
        Self {
            name: name.into(),
            model,
            batch_sequences: 1,
            max_queue: max_queue.unwrap_or(default_max_queue),
            replicas: 1,
            measured: false,
            speed: SpeedEstimate::new(guessed_speed),
            lanes: Vec::new(),
            entries: BTreeMap::new(),
            issued: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Takes all of a request's sequences, or none. It needs no tokens, so it bounds tokenizing too.
    pub fn enter(&mut self, coverage: &Coverage, arrival: &Arrival) -> Result<Permit, ApiError> {
        self.follow(coverage);
        let &Arrival { is_batch_line, sequences, .. } = arrival;
        let largest_request = self.batch_sequences + self.max_queue;
        if sequences > largest_request {
            let message = format!(
                "this request needs {sequences} sequences (prompts × n), but `{}` takes at most {largest_request}",
                self.name
            );
            return Err(ApiError::new(ErrorKind::InvalidValue, message));
        }
        let capacity = self.batch_sequences * self.replicas.max(1) + self.max_queue;
        let lane = self.lane_of(arrival);
        if self.lanes[lane].sequences + sequences > capacity {
            let message = format!("the queue for `{}` is full ({capacity} sequences); try again shortly", self.name);
            return Err(ApiError::retryable(ErrorKind::QueueFull, message));
        }
        self.issued += 1;
        self.lanes[lane].sequences += sequences;
        let entry = Entry { lane, is_batch_line, sequences, weight: Weight::default(), last_prompt: None };
        self.entries.insert(Permit(self.issued), entry);
        Ok(Permit(self.issued))
    }

    /// Refuses a request that would wait past its limit. The permit must not have left.
    pub fn admit(&mut self, permit: Permit, size: Size, patience: Patience) -> Result<Admitted, ApiError> {
        let Patience { wait_limit, overflow_limit, may_bridge } = patience;
        let Entry { lane, is_batch_line, sequences, .. } = self.entries[&permit];
        let wait = self.estimate_wait(&self.lanes[lane]);
        if wait > wait_limit {
            let message = format!(
                "`{}` is overloaded: this request would wait at least {wait:.1?}, and its limit is {wait_limit:?}",
                self.name
            );
            return Err(ApiError::new(ErrorKind::Overloaded, message).retry_after(wait - wait_limit));
        }
        let Size { input_tokens, output_tokens, .. } = size;
        let seconds = input_tokens as f64 * self.speed.seconds_per_input_token.get()
            + output_tokens as f64 * self.speed.seconds_per_output_token.get();

        let usually_uncached = (self.lanes[lane].uncached.get() * input_tokens as f64) as usize;
        let pending_prefill_tokens = usually_uncached.min(input_tokens - self.shared_tokens(lane, &size.prompts));
        if let Some(entry) = self.entries.get_mut(&permit) {
            entry.set_weight(&mut self.lanes, Weight { sequences, pending_prefill_tokens, output_tokens });
            entry.last_prompt = size.prompts.last().cloned();
        }
        let overflow = match size.sequences {
            // Room for many at once comes only from queueing for it.
            2.. => Overflow::Queue,
            _ if may_bridge => Overflow::Bridge,
            _ => Overflow::Hold(overflow_limit.min(wait_limit.mul_f64(HOLD_SHARE))),
        };
        let own = &self.lanes[lane];
        let is_within_fair_share = self
            .lanes
            .iter()
            .any(|other| other.priority == own.priority && other.sequences > own.sequences * FLOOD_FACTOR);
        let request = RouteRequest {
            overflow,
            is_within_fair_share,
            model: self.model,
            priority: self.lanes[lane].priority,
            is_batch_line,
            sequences: size.sequences,
            input_tokens,
            output_tokens,
            prefixes: size.prefixes,
            capabilities: size.capabilities,
            adapter: size.adapter,
        };
        Ok(Admitted { request, device_time: Duration::from_secs_f64(seconds) })
    }

    /// The engine has begun on the request.
    pub fn start(&mut self, permit: Permit) {
        if let Some(entry) = self.entries.get_mut(&permit) {
            entry.set_weight(&mut self.lanes, Weight { pending_prefill_tokens: 0, ..entry.weight });
        }
    }

    /// The request was answered in full, and so says something of the model's speed.
    pub fn learn(&mut self, permit: Permit, usage: &Usage, time: DeviceTime) {
        if let Some(entry) = self.entries.get(&permit) {
            self.speed.observe(usage, time, entry.weight.output_tokens);
            self.lanes[entry.lane]
                .uncached
                .observe((usage.prompt_tokens - usage.cached_tokens) as f64, usage.prompt_tokens);
        }
    }

    pub fn leave(&mut self, permit: Permit) {
        if let Some(mut entry) = self.entries.remove(&permit) {
            entry.set_weight(&mut self.lanes, Weight::default());
            self.lanes[entry.lane].sequences -= entry.sequences;
        }
    }

    /// The first measured speed replaces the guess. From then on the queue learns from its requests.
    fn follow(&mut self, coverage: &Coverage) {
        self.replicas = coverage.instances + coverage.expected - coverage.ready;
        self.batch_sequences = coverage.max_batch_sequences;
        if let Some(speed) = coverage.speed.filter(|_| !self.measured) {
            self.speed = SpeedEstimate::new(speed);
            self.measured = true;
        }
    }

    fn lane_of(&mut self, Arrival { workload, priority, .. }: &Arrival) -> usize {
        if let Some(lane) = self.lanes.iter().position(|lane| lane.priority == *priority && lane.workload == *workload)
        {
            return lane;
        }
        self.lanes.push(Lane {
            workload: Arc::clone(workload),
            priority: *priority,
            sequences: 0,
            weight: Weight::default(),
            uncached: Ratio::seeded(1.0),
        });
        self.lanes.len() - 1
    }

    /// The tokens that each prompt has in common with the one before it in its lane, which the prefix cache will have.
    fn shared_tokens(&self, lane: usize, prompts: &[Arc<[TokenId]>]) -> usize {
        let latest = self.entries.values().rfind(|other| other.lane == lane && other.weight.sequences > 0);
        let mut before = latest.and_then(|other| other.last_prompt.as_ref());
        let mut shared = 0;
        for prompt in prompts {
            if let Some(before) = before {
                shared += prompt.iter().zip(before.iter()).take_while(|(a, b)| a == b).count();
            }
            before = Some(prompt);
        }
        shared
    }

    /// An estimate that errs low, since a wrong refusal is worse than a time-out. It counts only what
    /// surely goes first: higher priorities, and the workload's own earlier requests. Their prefill
    /// must be done, and as many sequences must end as do not fit in the batch.
    fn estimate_wait(&self, own: &Lane) -> Duration {
        if self.replicas == 0 {
            return Duration::ZERO;
        }
        let ahead = || self.lanes.iter().filter(|lane| lane.priority < own.priority || std::ptr::eq(*lane, own));
        let total = |measure: fn(Weight) -> usize| {
            ahead().map(|lane| measure(lane.weight)).sum::<usize>() as f64 / self.replicas as f64
        };
        let sequences = total(|weight| weight.sequences);
        let waiting_share = (1.0 - self.batch_sequences as f64 / sequences).max(0.0);
        let output_tokens = total(|weight| weight.output_tokens) * self.speed.fill.get() * waiting_share;
        Duration::from_secs_f64(
            total(|weight| weight.pending_prefill_tokens) * self.speed.seconds_per_queued_input_token()
                + output_tokens * self.speed.seconds_per_batched_token(self.batch_sequences),
        )
    }
}
