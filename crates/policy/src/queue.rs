//! The requests that one model has in hand, and whether another can join them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aloft_types::model::Speed;
use aloft_types::{ApiError, DeviceTime, ErrorKind, Priority, TokenId, Usage, Workload};

use crate::pace::{Pace, Ratio};

pub struct Queue {
    model: String,
    /// In one replica's batch.
    batch_sequences: usize,
    /// For each workload, so that one flood leaves room for the others. Its batches have their own.
    max_queue: usize,
    /// Those that serve the model or soon will.
    replicas: usize,
    measured: bool,
    pace: Pace,
    /// For each workload, the share of its prompts' tokens that the prefix cache has lately not had.
    uncached: BTreeMap<Arc<str>, Ratio>,
    entries: BTreeMap<Ticket, Entry>,
    issued: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

#[derive(Debug, Clone, Default)]
pub struct Size {
    pub prompts: Vec<Arc<[TokenId]>>,
    /// An estimate, for all the choices together.
    pub output_tokens: usize,
}

struct Entry {
    workload: Arc<str>,
    priority: Priority,
    sequences: usize,
    size: Size,
    /// Prompt tokens still to be read, less those that the prefix cache is likely to have.
    unread_tokens: usize,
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
            pace: Pace::new(speed),
            uncached: BTreeMap::new(),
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
            (self.pace, self.measured) = (Pace::new(speed), true);
        }
    }

    /// Takes all of a request's sequences, or none. It needs no tokens, so it bounds tokenizing too.
    pub fn enter(&mut self, workload: &Workload, sequences: usize) -> Result<Ticket, ApiError> {
        let (model, capacity) = (&self.model, self.batch_sequences + self.max_queue);
        if sequences > capacity {
            let message = format!(
                "this request needs {sequences} sequences (prompts × n), but `{model}` takes at most {capacity}"
            );
            return Err(ApiError::new(ErrorKind::InvalidValue, message));
        }
        let capacity = self.batch_sequences * self.replicas.max(1) + self.max_queue;
        let own = self
            .entries
            .values()
            .filter(|entry| entry.workload == workload.name && entry.priority == workload.priority);
        if own.map(|entry| entry.sequences).sum::<usize>() + sequences > capacity {
            let message = format!("the queue for `{model}` is full ({capacity} sequences); try again shortly");
            return Err(ApiError::passing(ErrorKind::QueueFull, message));
        }
        self.issued += 1;
        let Workload { name, priority, .. } = workload;
        let entry = Entry {
            workload: Arc::clone(name),
            priority: *priority,
            sequences,
            size: Size::default(),
            unread_tokens: 0,
        };
        self.entries.insert(Ticket(self.issued), entry);
        Ok(Ticket(self.issued))
    }

    /// Refuses a request that would wait past `wait_limit`. Otherwise estimates the time it will use.
    pub fn weigh(&mut self, ticket: Ticket, size: Size, wait_limit: Duration) -> Result<Duration, ApiError> {
        let Some(mut entry) = self.entries.remove(&ticket) else { return Ok(Duration::ZERO) };
        let wait = self.least_wait(&entry);
        if wait > wait_limit {
            let message = format!(
                "`{}` is overloaded: this request would wait at least {wait:.1?}, and its limit is {wait_limit:?}",
                self.model
            );
            return Err(ApiError::new(ErrorKind::Overloaded, message).retry_after(wait - wait_limit));
        }
        let input_tokens: usize = size.prompts.iter().map(|prompt| prompt.len()).sum();
        let seconds = input_tokens as f64 * self.pace.seconds_per_input_token.get()
            + size.output_tokens as f64 * self.pace.seconds_per_output_token.get();

        let own = self.entries.values().rev().filter(|other| other.workload == entry.workload);
        let mut previous = own.filter_map(|other| other.size.prompts.last()).next().map_or(&[][..], |prompt| prompt);
        for prompt in &size.prompts {
            entry.unread_tokens += prompt.len() - prompt.iter().zip(previous).take_while(|(a, b)| a == b).count();
            previous = prompt;
        }
        let usually_unread = self.uncached.get(&entry.workload).map_or(1.0, Ratio::get) * input_tokens as f64;
        entry.unread_tokens = entry.unread_tokens.min(usually_unread as usize);
        self.entries.insert(ticket, Entry { size, ..entry });
        Ok(Duration::from_secs_f64(seconds))
    }

    /// The engine has begun on the request.
    pub fn start(&mut self, ticket: Ticket) {
        self.entries.entry(ticket).and_modify(|entry| entry.unread_tokens = 0);
    }

    /// The request was answered in full, and so says something of the model's pace.
    pub fn learn(&mut self, ticket: Ticket, usage: &Usage, time: DeviceTime) {
        if let Some(entry) = self.entries.get(&ticket) {
            self.pace.observe(usage, time, entry.size.output_tokens);
            let uncached = self.uncached.entry(Arc::clone(&entry.workload)).or_insert(Ratio::seeded(1.0));
            uncached.observe((usage.prompt_tokens - usage.cached_tokens) as f64, usage.prompt_tokens);
        }
    }

    pub fn leave(&mut self, ticket: Ticket) {
        self.entries.remove(&ticket);
    }

    /// An estimate that errs low, since a wrong refusal is worse than a time-out. It counts only what
    /// surely goes first: higher priorities, and the workload's own earlier requests. Their prompts
    /// must be read, and as many answers must end as there are sequences without a seat.
    fn least_wait(&self, newcomer: &Entry) -> Duration {
        if self.replicas == 0 {
            return Duration::ZERO;
        }
        let goes_first = |entry: &&Entry| {
            entry.priority < newcomer.priority
                || (entry.priority == newcomer.priority && entry.workload == newcomer.workload)
        };
        let ahead = || self.entries.values().filter(goes_first).filter(|entry| !entry.size.prompts.is_empty());
        let total = |measure: fn(&Entry) -> usize| ahead().map(measure).sum::<usize>() as f64 / self.replicas as f64;
        let sequences = total(|entry| entry.sequences);
        let unseated_share = (1.0 - self.batch_sequences as f64 / sequences).max(0.0);
        let output_tokens = total(|entry| entry.size.output_tokens) * self.pace.fill.get() * unseated_share;
        Duration::from_secs_f64(
            total(|entry| entry.unread_tokens) * self.pace.seconds_per_queued_input_token()
                + output_tokens * self.pace.seconds_per_batched_token(self.batch_sequences),
        )
    }
}
