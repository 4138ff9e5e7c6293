//! A small model that guesses what the large one will say. It has a scheduler and a KV cache of its own.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use aloft_scheduler::{Arrival, Budget, Scheduler};
use aloft_types::draw::Drawn;
use aloft_types::model::{KvLayout, Model, ModelError, Speed};
use aloft_types::protocol::SequenceId;
use aloft_types::{BatchLimits, Priority, TokenId};

use crate::generation::Generation;

pub struct DraftModel {
    model: Box<dyn Model>,
    scheduler: Scheduler,
    /// For each of its sequences, the generated tokens that it has been told of.
    told: HashMap<SequenceId, usize>,
    per_input_token: Duration,
    /// Of the latest rounds that did no prefill.
    round_time: Duration,
}

/// A sequence that a guess is wanted for.
pub struct Request<'a> {
    pub id: SequenceId,
    pub generation: &'a Generation,
    /// The draft model's own, so far in this step.
    pub guessed: Vec<TokenId>,
}

impl DraftModel {
    pub fn new(model: Box<dyn Model>, speed: Speed, limits: BatchLimits, kv_pages: usize) -> Self {
        // Guesses are taken back several steps later, so no page may leave a window.
        let layout = KvLayout { full_tables: model.kv_layout().tables(), ..KvLayout::default() };
        Self {
            model,
            scheduler: Scheduler::new(limits, layout, kv_pages),
            told: HashMap::new(),
            per_input_token: speed.per_input_token.max(Duration::from_nanos(1)),
            round_time: speed.per_output_token,
        }
    }

    pub fn round_time(&self) -> Duration {
        self.round_time
    }

    pub fn resize(&mut self, limits: BatchLimits, kv_pages: usize) -> Result<(), ModelError> {
        self.told.drain().for_each(|(id, _)| self.scheduler.remove(id));
        self.scheduler.resize(limits, kv_pages);
        self.model.resize_cache(kv_pages)
    }

    pub fn forget(&mut self, id: SequenceId) {
        if self.told.remove(&id).is_some() {
            self.scheduler.remove(id);
        }
    }

    /// One more guess for each request, with its probability. A sequence gets none until its prompt has been read, which
    /// takes at most `prefill_time` of each round.
    pub fn round(
        &mut self,
        requests: &[Request<'_>],
        prefill_time: Duration,
    ) -> Result<Vec<(SequenceId, TokenId, f32)>, ModelError> {
        let started = Instant::now();
        requests.iter().for_each(|request| self.tell(request));
        for &id in self.told.keys() {
            self.scheduler.set_paused(id, requests.iter().all(|request| request.id != id));
        }
        let tokens = 2 * requests.len() + prefill_time.div_duration_f64(self.per_input_token) as usize;
        let plan = self.scheduler.plan_within(Budget { priority: Priority::Interactive, tokens, background_tokens: 0 });
        if plan.is_empty() {
            return Ok(Vec::new());
        }

        let (mut rows, mut guesses) = (plan.iter().filter(|planned| planned.logits > 0), Vec::new());
        let mut draw = |logits: &[f32]| {
            let Some(planned) = rows.next() else { return };
            let Some(Request { id, generation, guessed }) = requests.iter().find(|own| own.id == planned.id) else {
                return;
            };
            if let Some(Drawn { token, score: Some(score) }) =
                aloft_sampler::draw(&generation.draw_after(guessed), logits)
            {
                guesses.push((*id, token, score.logprob.exp()));
            }
        };
        self.model.forward(&self.scheduler.chunks(&plan), &mut draw, &mut || false)?;
        for planned in plan.iter().filter(|planned| planned.logits > 0) {
            match guesses.iter().find(|guess| guess.0 == planned.id) {
                Some(&(id, token, _)) => self.scheduler.push_guess(id, token),
                None => self.forget(planned.id),
            }
        }
        if plan.iter().all(|planned| planned.positions.len() <= 2) {
            self.round_time = (self.round_time * 3 + started.elapsed()) / 4;
        }
        Ok(guesses)
    }

    fn tell(&mut self, Request { id, generation, .. }: &Request<'_>) {
        let sequence = generation.sequence();
        // The large model's table may be padded further.
        let known = |&token: &TokenId| if (token as usize) < self.model.vocabulary() { token } else { 0 };
        match self.told.get(id) {
            Some(&told) if told == sequence.generated.len() => {}
            Some(&told) => self.scheduler.verify(*id, &Vec::from_iter(sequence.generated[told..].iter().map(known))),
            None if generation.most_tokens() > self.scheduler.longest_sequence() => return,
            None => {
                let tokens = Vec::from_iter(sequence.prompt.iter().chain(&sequence.generated).map(known));
                let arrival = Arrival::new(*id, sequence.cache_scope(), tokens);
                self.scheduler.add(arrival);
            }
        }
        self.told.insert(*id, sequence.generated.len());
    }
}
