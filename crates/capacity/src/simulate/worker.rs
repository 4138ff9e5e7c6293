//! A worker's engine, as its profile describes it: one token budget a step, answers first, then prompts in order.
//!
//! Steps that are all alike are taken at once. A request holds KV memory for its whole answer from the
//! start, so none is preempted.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use aloft_policy::Permit;
use aloft_policy::RequestId;
use aloft_scheduler::PrefillBudget;

use crate::profile::Profile;
use crate::traffic::{Prefix, RequestSpec};

pub struct Request {
    pub job: RequestId,
    pub permit: Permit,
    pub spec: RequestSpec,
    pub first_token_at: Option<f64>,
    pub cached_tokens: usize,
    pub written: usize,
    /// Positions in the KV cache.
    computed: usize,
    /// Those that the step under way adds.
    chunk: usize,
    /// The worker's count of steps when this answer will be whole.
    last_step: u64,
}

/// Steps that are under way.
#[derive(Clone, Copy)]
pub struct Stint {
    pub began: f64,
    pub each: f64,
    pub steps: u64,
    /// In each.
    pub tokens: usize,
}

pub struct Worker<'a> {
    profile: &'a Profile,
    prefill_budget: PrefillBudget,
    waiting: VecDeque<Request>,
    reading: Vec<Request>,
    /// The next to end is last.
    writing: Vec<Request>,
    steps: u64,
    /// Those of all the answers being written.
    positions: usize,
    kv_held: usize,
    /// For each block of a prefix, `prefill_tokens` when it was last used.
    blocks: HashMap<u64, usize>,
    prefill_tokens: usize,
    pub stint: Option<Stint>,
}

impl Request {
    pub fn new(job: RequestId, permit: Permit, spec: RequestSpec) -> Self {
        Self {
            job,
            permit,
            spec,
            first_token_at: None,
            cached_tokens: 0,
            written: 0,
            computed: 0,
            chunk: 0,
            last_step: 0,
        }
    }

    fn unread(&self) -> usize {
        self.spec.input_tokens + self.written - self.computed
    }

    fn size(&self) -> usize {
        self.spec.input_tokens + self.spec.output_tokens
    }
}

impl Stint {
    pub fn end(&self) -> f64 {
        self.began + self.each * self.steps as f64
    }
}

impl<'a> Worker<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let (prefill_budget, waiting, reading, writing, blocks) = Default::default();
        Self {
            profile,
            prefill_budget,
            waiting,
            reading,
            writing,
            steps: 0,
            positions: 0,
            kv_held: 0,
            blocks,
            prefill_tokens: 0,
            stint: None,
        }
    }

    /// Returns whether the stint now ends sooner, so that the request can join the next step.
    pub fn add(&mut self, now: f64, request: Request) -> bool {
        let can_join = self.waiting.is_empty() && self.has_room(&request);
        self.waiting.push_back(request);
        let Some(stint) = self.stint.as_mut().filter(|_| can_join) else { return false };
        let sooner = (((now - stint.began) / stint.each) as u64 + 1).min(stint.steps);
        std::mem::replace(&mut stint.steps, sooner) > sooner
    }

    pub fn take(&mut self, job: RequestId) -> Option<Request> {
        let is_it = |request: &Request| request.job == job;
        if let Some(index) = self.waiting.iter().position(is_it) {
            return self.waiting.remove(index);
        }
        let request = match self.reading.iter().position(is_it) {
            Some(index) => self.reading.remove(index),
            None => {
                let mut request = self.writing.remove(self.writing.iter().position(is_it)?);
                request.written = request.spec.output_tokens - (request.last_step - self.steps) as usize;
                self.positions -= request.spec.input_tokens + request.written;
                request
            }
        };
        self.kv_held -= request.size();
        Some(request)
    }

    /// Plans the next stint, unless there is no work.
    pub fn begin(&mut self, now: f64) -> Option<Stint> {
        let answers = self.writing.len();
        let most = self.profile.budget(&self.prefill_budget, answers);
        let (mut budget, mut reading, mut index) = (most - answers, 0.0, 0);
        while budget > 0 && (index < self.reading.len() || self.admit()) {
            let request = &mut self.reading[index];
            request.chunk = request.unread().min(budget);
            reading += self.profile.prefill_seconds(request.computed, request.chunk);
            (budget, index) = (budget - request.chunk, index + 1);
        }
        let steps = if index > 0 { 1 } else { self.writing.last()?.last_step - self.steps };
        let positions = self.positions as f64 + (answers as u64 * (steps - 1)) as f64 / 2.0;
        let each = self.profile.step(self.profile.decode_seconds(answers, positions), reading);
        self.prefill_budget.observe(most - answers - budget, most - budget, Duration::from_secs_f64(each));
        self.stint = Some(Stint { began: now, each, steps, tokens: most - budget });
        self.stint
    }

    /// Ends the stint. `read` hears of each part of a prompt, and whole answers go to `answered`.
    pub fn end(&mut self, now: f64, mut read: impl FnMut(&Request, usize), answered: &mut Vec<Request>) {
        let Some(stint) = self.stint.take() else { return };
        self.steps += stint.steps;
        self.positions += self.writing.len() * stint.steps as usize;
        for request in self.reading.iter_mut().filter(|request| request.chunk > 0) {
            request.computed += request.chunk;
            self.prefill_tokens += request.chunk;
            let tokens = std::mem::take(&mut request.chunk);
            read(request, tokens);
        }
        for mut request in self.reading.extract_if(.., |request| request.unread() == 0) {
            request.first_token_at.get_or_insert(now);
            request.written += 1;
            request.last_step = self.steps + (request.spec.output_tokens - request.written) as u64;
            self.positions += request.spec.input_tokens + request.written;
            self.writing.insert(self.writing.partition_point(|other| other.last_step > request.last_step), request);
        }
        while let Some(request) = self.writing.pop_if(|request| request.last_step <= self.steps) {
            self.positions -= request.size();
            self.kv_held -= request.size();
            answered.push(request);
        }
    }

    fn has_room(&self, request: &Request) -> bool {
        let running = self.reading.len() + self.writing.len();
        running == 0
            || (running < self.profile.batch_sequences && self.kv_held + request.size() <= self.profile.kv_tokens())
    }

    fn admit(&mut self) -> bool {
        let has_room = self.waiting.front().is_some_and(|next| self.has_room(next));
        let Some(mut request) = self.waiting.pop_front_if(|_| has_room) else { return false };
        let cached = request.spec.prefix.as_ref().map_or(0, |prefix| self.reuse(prefix));
        (request.computed, request.chunk) = (cached.min(request.spec.input_tokens - 1), 0);
        request.cached_tokens = request.computed;
        self.kv_held += request.size();
        self.reading.push(request);
        true
    }

    /// The tokens of a prefix that are cached. A block stays until a cache's worth of others has been read.
    fn reuse(&mut self, prefix: &Prefix) -> usize {
        let oldest = self.prefill_tokens.saturating_sub(self.profile.kv_tokens());
        let cached =
            prefix.blocks.iter().take_while(|block| self.blocks.get(block).is_some_and(|&used| used >= oldest)).count();
        if self.blocks.len() == self.blocks.capacity() {
            self.blocks.retain(|_, used| *used >= oldest);
        }
        self.blocks.extend(prefix.blocks.iter().map(|&block| (block, self.prefill_tokens)));
        cached * prefix.block_tokens
    }
}
