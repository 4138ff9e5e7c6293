//! One loaded model, as its profile describes it: one token budget a step, decode first, then prefill in order.
//!
//! Steps that are all alike are taken at once. A request holds KV cache for its whole output from the start, so it is
//! preempted only when the cache shrinks.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use aloft_policy::{Permit, RequestId};
use aloft_scheduler::PrefillBudget;

use crate::profile::Profile;
use crate::traffic::{Prefix, RequestSpec, Traffic};

const SATURATING_REQUESTS: usize = 5_000;

#[derive(Default)]
pub struct Request {
    pub id: RequestId,
    pub model: usize,
    pub permit: Permit,
    pub spec: RequestSpec,
    /// An engine has taken it into a batch.
    pub has_begun: bool,
    pub first_token_at: Option<f64>,
    pub cached_tokens: usize,
    /// Up to date whenever it is not decoding.
    pub generated: usize,
    /// The output tokens that the router has been told of.
    pub reported: usize,
    /// Positions in the KV cache.
    computed: usize,
    /// Those that the step under way adds.
    chunk: usize,
    /// The engine's count of steps when this request will finish.
    last_step: u64,
}

/// Equal steps, one after another.
#[derive(Clone, Copy)]
pub struct Steps {
    pub began: f64,
    pub count: u64,
    /// These two are of each step.
    pub seconds: f64,
    pub tokens: usize,
}

pub struct Engine<'a> {
    pub model: usize,
    profile: &'a Profile,
    /// Its share of the machine's memory.
    pub kv_tokens: usize,
    prefill_budget: PrefillBudget,
    waiting: VecDeque<Request>,
    prefilling: Vec<Request>,
    /// The next to finish is last.
    decoding: Vec<Request>,
    steps: u64,
    /// Those of all the decoding sequences.
    positions: usize,
    kv_held: usize,
    /// For each block of a prefix, `prefill_tokens` when it was last used.
    blocks: HashMap<u64, usize>,
    prefill_tokens: usize,
}

/// Requests a second, from one engine that always has a queue. No policy can get more of it.
pub fn throughput(traffic: &Traffic, profile: &Profile, seed: u64) -> f64 {
    let mut engine = Engine::new(0, profile, profile.kv_tokens());
    for spec in traffic.sizes(seed).take(SATURATING_REQUESTS) {
        engine.add(Request { spec, ..Request::default() });
    }
    let mut now = 0.0;
    let mut finished = Vec::new();
    while let Some(steps) = engine.begin(now, u64::MAX) {
        now = steps.end();
        engine.end(steps, |_, _| (), &mut finished);
    }
    SATURATING_REQUESTS as f64 / now
}

/// Of the KV cache's tokens.
fn held_by(request: &Request, profile: &Profile) -> usize {
    profile.kv_layout.kv_tokens_for(1, request.kv_tokens() as f64) as usize
}

impl Request {
    pub fn new(id: RequestId, model: usize, permit: Permit, spec: RequestSpec) -> Self {
        Self { id, model, permit, spec, ..Self::default() }
    }

    pub fn pending_prefill_tokens(&self) -> usize {
        self.spec.input_tokens + self.generated - self.computed
    }

    pub fn kv_tokens(&self) -> usize {
        self.spec.input_tokens + self.spec.output_tokens
    }
}

impl Steps {
    pub fn end(&self) -> f64 {
        self.began + self.seconds * self.count as f64
    }
}

impl<'a> Engine<'a> {
    pub fn new(model: usize, profile: &'a Profile, kv_tokens: usize) -> Self {
        Self {
            model,
            profile,
            kv_tokens,
            prefill_budget: PrefillBudget::default(),
            waiting: VecDeque::new(),
            prefilling: Vec::new(),
            decoding: Vec::new(),
            steps: 0,
            positions: 0,
            kv_held: 0,
            blocks: HashMap::new(),
            prefill_tokens: 0,
        }
    }

    pub fn has_work(&self) -> bool {
        self.running() + self.waiting.len() > 0
    }

    pub fn waiting(&self) -> impl Iterator<Item = &Request> {
        self.waiting.iter()
    }

    /// Returns whether the request can join the next step.
    pub fn add(&mut self, request: Request) -> bool {
        let can_join = self.waiting.is_empty() && self.has_room(&request);
        self.waiting.push_back(request);
        can_join
    }

    pub fn take(&mut self, id: RequestId) -> Option<Request> {
        let is_it = |request: &Request| request.id == id;
        if let Some(index) = self.waiting.iter().position(is_it) {
            return self.waiting.remove(index);
        }
        let request = match self.prefilling.iter().position(is_it) {
            Some(index) => self.prefilling.remove(index),
            None => {
                let mut request = self.decoding.remove(self.decoding.iter().position(is_it)?);
                request.generated = request.spec.output_tokens - (request.last_step - self.steps) as usize;
                self.positions -= request.spec.input_tokens + request.generated;
                request
            }
        };
        self.kv_held -= held_by(&request, self.profile);
        Some(request)
    }

    pub fn into_requests(mut self) -> Vec<Request> {
        let requests = self.decoding.iter().chain(&self.prefilling).chain(&self.waiting);
        let ids: Vec<RequestId> = requests.map(|request| request.id).collect();
        ids.into_iter().filter_map(|id| self.take(id)).collect()
    }

    /// Plans up to `max_steps`, unless there is no work.
    pub fn begin(&mut self, now: f64, max_steps: u64) -> Option<Steps> {
        self.preempt_excess();
        let sequences = self.decoding.len();
        let budget = self.profile.budget(&self.prefill_budget, sequences) - sequences;
        let mut prefill_tokens = 0;
        let mut prefill_seconds = 0.0;
        let mut index = 0;
        while prefill_tokens < budget && (index < self.prefilling.len() || self.admit()) {
            let request = &mut self.prefilling[index];
            request.chunk = request.pending_prefill_tokens().min(budget - prefill_tokens);
            prefill_seconds += self.profile.prefill_seconds(request.computed, request.chunk);
            prefill_tokens += request.chunk;
            index += 1;
        }
        let count = if index > 0 { 1 } else { (self.decoding.last()?.last_step - self.steps).min(max_steps) };
        let mean_positions = self.positions as f64 + (sequences as u64 * (count - 1)) as f64 / 2.0;
        let seconds = self.profile.step(self.profile.decode_seconds(sequences, mean_positions), prefill_seconds);
        let tokens = sequences + prefill_tokens;
        self.prefill_budget.observe(prefill_tokens, tokens, Duration::from_secs_f64(seconds));
        Some(Steps { began: now, count, seconds, tokens })
    }

    /// `prefilled` hears of each chunk of a prompt, and requests that have their whole output go to `finished`.
    pub fn end(&mut self, steps: Steps, mut prefilled: impl FnMut(&Request, usize), finished: &mut Vec<Request>) {
        self.steps += steps.count;
        self.positions += self.decoding.len() * steps.count as usize;
        for request in self.prefilling.iter_mut().filter(|request| request.chunk > 0) {
            let tokens = std::mem::take(&mut request.chunk);
            request.computed += tokens;
            self.prefill_tokens += tokens;
            prefilled(request, tokens);
        }
        for mut request in self.prefilling.extract_if(.., |request| request.pending_prefill_tokens() == 0) {
            request.first_token_at.get_or_insert(steps.end());
            request.generated += 1;
            request.last_step = self.steps + (request.spec.output_tokens - request.generated) as u64;
            self.positions += request.spec.input_tokens + request.generated;
            let place = self.decoding.partition_point(|other| other.last_step > request.last_step);
            self.decoding.insert(place, request);
        }
        while let Some(request) = self.decoding.pop_if(|request| request.last_step <= self.steps) {
            self.positions -= request.kv_tokens();
            self.kv_held -= held_by(&request, self.profile);
            finished.push(request);
        }
    }

    fn running(&self) -> usize {
        self.prefilling.len() + self.decoding.len()
    }

    fn has_room(&self, request: &Request) -> bool {
        self.running() == 0
            || (self.running() < self.profile.batch_sequences
                && self.kv_held + held_by(request, self.profile) <= self.kv_tokens)
    }

    /// After the KV cache has shrunk, the newest requests wait, and are then prefilled again.
    fn preempt_excess(&mut self) {
        while self.kv_held > self.kv_tokens && self.running() > 1 {
            let newest = self.prefilling.iter().chain(&self.decoding).map(|request| request.id).max();
            let Some(request) = newest.and_then(|id| self.take(id)) else { return };
            self.waiting.push_front(request);
        }
    }

    fn admit(&mut self) -> bool {
        let has_room = self.waiting.front().is_some_and(|next| self.has_room(next));
        let Some(mut request) = self.waiting.pop_front_if(|_| has_room) else { return false };
        let cached = request.spec.prefix.as_ref().map_or(0, |prefix| self.reuse(prefix));
        request.has_begun = true;
        request.cached_tokens = cached.min(request.spec.input_tokens - 1);
        request.computed = request.cached_tokens;
        request.chunk = 0;
        self.kv_held += held_by(&request, self.profile);
        self.prefilling.push(request);
        true
    }

    /// The tokens of a prefix that are cached. A block stays until a cache's worth of others has been prefilled.
    fn reuse(&mut self, prefix: &Prefix) -> usize {
        let oldest = self.prefill_tokens.saturating_sub(self.kv_tokens);
        let is_cached = |block: &&u64| self.blocks.get(block).is_some_and(|&used| used >= oldest);
        let cached = prefix.blocks.iter().take_while(is_cached).count();
        if self.blocks.len() == self.blocks.capacity() {
            self.blocks.retain(|_, used| *used >= oldest);
        }
        self.blocks.extend(prefix.blocks.iter().map(|&block| (block, self.prefill_tokens)));
        cached * prefix.block_tokens
    }
}
