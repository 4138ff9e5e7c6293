//! The requests that one model has in hand, and whether another can join them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aloft_types::model::Speed;
use aloft_types::{ApiError, DeviceTime, ErrorKind, Priority, TokenId, Usage, Workload};

use crate::pace::{Ratio, SpeedEstimate};

pub struct Queue {
    model: String,
    /// In one replica's batch.
    batch_sequences: usize,
    /// For each workload, so that one flood leaves room for the others. Its batches have their own.
    max_queue: usize,
    /// Those that serve the model or soon will.
    replicas: usize,
    measured: bool,
    pace: SpeedEstimate,
    lanes: Vec<Lane>,
    entries: BTreeMap<Permit, Entry>,
    issued: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Permit(u64);

#[derive(Debug, Clone, Default)]
pub struct Size {
    pub input_tokens: usize,
    /// An estimate, for all the choices together.
    pub output_tokens: usize,
    /// To tell what it shares with the request before it.
    pub prompts: Vec<Arc<[TokenId]>>,
}

/// One workload's requests at one priority.
struct Lane {
    workload: Arc<str>,
    priority: Priority,
    sequences: usize,
    /// The sum of those that have been weighed.
    weight: Weight,
    /// The share of its prompts' tokens that the prefix cache has lately not had.
    uncached: Ratio,
}

struct Entry {
    lane: usize,
    sequences: usize,
    weight: Weight,
    last_prompt: Option<Arc<[TokenId]>>,
}

#[derive(Clone, Copy, Default)]
struct Weight {
    sequences: usize,
    /// Prompt tokens still to be read, less those that the prefix cache is likely to have.
    pending_prefill_tokens: usize,
    output_tokens: usize,
}

impl Size {
    pub fn of(prompts: Vec<Arc<[TokenId]>>, output_tokens: usize) -> Self {
        Self { input_tokens: prompts.iter().map(|prompt| prompt.len()).sum(), output_tokens, prompts }
    }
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
    /// `speed` may be a guess.
    pub fn new(model: &str, batch_sequences: usize, max_queue: usize, speed: Speed) -> Self {
        Self {
            model: model.into(),
            batch_sequences,
            max_queue,
            replicas: 1,
            measured: false,
            pace: SpeedEstimate::new(speed),
            lanes: Vec::new(),
            entries: BTreeMap::new(),
            issued: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The first measured speed replaces the guess. From then on the queue learns from its requests.
    pub fn resize(&mut self, replicas: usize, speed: Option<Speed>) {
        self.replicas = replicas;
        if let Some(speed) = speed.filter(|_| !self.measured) {
            (self.pace, self.measured) = (SpeedEstimate::new(speed), true);
        }
    }

    /// A replica's batch is known only once its device is.
    pub fn set_batch_sequences(&mut self, batch_sequences: usize) {
        self.batch_sequences = batch_sequences;
    }

    /// Takes all of a request's sequences, or none. It needs no tokens, so it bounds tokenizing too.
    pub fn enter(&mut self, workload: &Workload, sequences: usize) -> Result<Permit, ApiError> {
        let (model, capacity) = (&self.model, self.batch_sequences + self.max_queue);
        if sequences > capacity {
            let message = format!(
                "this request needs {sequences} sequences (prompts × n), but `{model}` takes at most {capacity}"
            );
            return Err(ApiError::new(ErrorKind::InvalidValue, message));
        }
        let capacity = self.batch_sequences * self.replicas.max(1) + self.max_queue;
        let Workload { name, priority, .. } = workload;
        let lane =
            self.lanes.iter().position(|lane| lane.priority == *priority && lane.workload == *name).unwrap_or_else(
                || {
                    let (workload, uncached) = (Arc::clone(name), Ratio::seeded(1.0));
                    self.lanes.push(Lane {
                        workload,
                        priority: *priority,
                        sequences: 0,
                        weight: Weight::default(),
                        uncached,
                    });
                    self.lanes.len() - 1
                },
            );
        if self.lanes[lane].sequences + sequences > capacity {
            let message = format!("the queue for `{model}` is full ({capacity} sequences); try again shortly");
            return Err(ApiError::retryable(ErrorKind::QueueFull, message));
        }
        self.issued += 1;
        self.lanes[lane].sequences += sequences;
        self.entries
            .insert(Permit(self.issued), Entry { lane, sequences, weight: Weight::default(), last_prompt: None });
        Ok(Permit(self.issued))
    }

    /// Refuses a request that would wait past `wait_limit`. Otherwise estimates the time it will use.
    pub fn weigh(&mut self, permit: Permit, size: Size, wait_limit: Duration) -> Result<Duration, ApiError> {
        let Some(&Entry { lane, sequences, .. }) = self.entries.get(&permit) else { return Ok(Duration::ZERO) };
        let wait = self.least_wait(&self.lanes[lane]);
        if wait > wait_limit {
            let message = format!(
                "`{}` is overloaded: this request would wait at least {wait:.1?}, and its limit is {wait_limit:?}",
                self.model
            );
            return Err(ApiError::new(ErrorKind::Overloaded, message).retry_after(wait - wait_limit));
        }
        let Size { input_tokens, output_tokens, prompts } = size;
        let seconds = input_tokens as f64 * self.pace.seconds_per_input_token.get()
            + output_tokens as f64 * self.pace.seconds_per_output_token.get();

        let own = self.entries.values().rev().filter(|other| other.lane == lane && other.weight.sequences > 0);
        let before = own.map(|other| other.last_prompt.as_ref()).next().flatten();
        let pairs = prompts.iter().zip([before].into_iter().chain(prompts.iter().map(Some)));
        let shared: usize = pairs
            .filter_map(|(prompt, before)| Some(prompt.iter().zip(before?.iter()).take_while(|(a, b)| a == b).count()))
            .sum();
        let pending_prefill_tokens =
            (input_tokens - shared).min((self.lanes[lane].uncached.get() * input_tokens as f64) as usize);
        if let Some(entry) = self.entries.get_mut(&permit) {
            entry.set_weight(&mut self.lanes, Weight { sequences, pending_prefill_tokens, output_tokens });
            entry.last_prompt = prompts.last().cloned();
        }
        Ok(Duration::from_secs_f64(seconds))
    }

    /// The engine has begun on the request.
    pub fn start(&mut self, permit: Permit) {
        if let Some(entry) = self.entries.get_mut(&permit) {
            entry.set_weight(&mut self.lanes, Weight { pending_prefill_tokens: 0, ..entry.weight });
        }
    }

    /// The request was answered in full, and so says something of the model's pace.
    pub fn learn(&mut self, permit: Permit, usage: &Usage, time: DeviceTime) {
        if let Some(entry) = self.entries.get(&permit) {
            self.pace.observe(usage, time, entry.weight.output_tokens);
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

    /// An estimate that errs low, since a wrong refusal is worse than a time-out. It counts only what
    /// surely goes first: higher priorities, and the workload's own earlier requests. Their prompts
    /// must be read, and as many answers must end as there are sequences without a seat.
    fn least_wait(&self, own: &Lane) -> Duration {
        if self.replicas == 0 {
            return Duration::ZERO;
        }
        let ahead = || self.lanes.iter().filter(|lane| lane.priority < own.priority || std::ptr::eq(*lane, own));
        let total = |measure: fn(Weight) -> usize| {
            ahead().map(|lane| measure(lane.weight)).sum::<usize>() as f64 / self.replicas as f64
        };
        let sequences = total(|weight| weight.sequences);
        let unseated_share = (1.0 - self.batch_sequences as f64 / sequences).max(0.0);
        let output_tokens = total(|weight| weight.output_tokens) * self.pace.fill.get() * unseated_share;
        Duration::from_secs_f64(
            total(|weight| weight.pending_prefill_tokens) * self.pace.seconds_per_queued_input_token()
                + output_tokens * self.pace.seconds_per_batched_token(self.batch_sequences),
        )
    }
}
