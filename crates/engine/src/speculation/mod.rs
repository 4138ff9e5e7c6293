//! Speculative decoding: guessing a sequence's next tokens, so that one step can check them all.
//!
//! A guess is accepted only if it is the token that the step draws. So the answer is the one that it would have been.

mod acceptance;
mod draft_model;
mod lookup;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use aloft_grammar::{Forced, Guesser};
use aloft_scheduler::{DraftBudget, Planned};
use aloft_types::TokenId;
use aloft_types::draw::Allowed;
use aloft_types::guess::{Basis, Guess};
use aloft_types::model::{ModelError, Speed};
use aloft_types::protocol::SequenceId;

pub use draft_model::DraftModel;

use crate::generation::Generation;
use crate::mask_wait::MaskWait;
use crate::output::Generations;
use acceptance::Acceptance;
use draft_model::Request;
use lookup::{Lookup, RecentAnswers};

/// A larger batch has little time to spare, and looking for its drafts would take some.
pub const MOST_SEQUENCES: usize = 16;
const LONGEST_DRAFT: usize = 15;
/// No row is so cheap that a smaller chance would pay for it.
const LEAST_CHANCE: f32 = 0.1;
/// The weight of the latest guess, in its sequence's acceptance and in that which new sequences start from.
const OWN_WEIGHT: f32 = 0.08;
const USUAL_WEIGHT: f32 = 0.01;
const RECOVERY_WEIGHT: f32 = 0.002;
/// The shares of a step's time that it may wait for grammars' drafts, and add for the draft model's prefill.
const GRAMMAR_SHARE: f64 = 0.2;
const PREFILL_SHARE: f64 = 0.5;
/// On a GPU, a step with drafts has no CUDA graph, and is not launched early. They must promise this gain for that.
const GAIN_OVER_PIPELINING: f64 = 1.3;
/// The share of a grammar's tokens that are taken to be forced, when a launch must be decided before the next mask is known.
const USUALLY_FORCED: f32 = 0.5;

pub struct Speculator {
    budget: DraftBudget,
    usual: Acceptance,
    drafters: HashMap<SequenceId, Drafter>,
    recent: RecentAnswers,
    pub model: Option<DraftModel>,
    vocabulary: usize,
}

/// One sequence's guesses from text.
#[derive(Clone)]
struct Drafter {
    lookup: Lookup,
    acceptance: Acceptance,
}

/// What one sequence is to have checked in a step.
pub struct Draft {
    pub guesses: Vec<Guess>,
    /// Under a grammar, the mask that follows each.
    pub masks: Vec<Allowed>,
}

impl Speculator {
    pub fn new(speed: Speed, vocabulary: usize) -> Self {
        let (usual, drafters, recent) = Default::default();
        Self { budget: DraftBudget::new(speed), usual, drafters, recent, model: None, vocabulary }
    }

    /// Learns from a step that only decoded. `time` leaves out the drafting.
    pub fn observe_step(&mut self, plan: &[Planned], time: Duration) {
        self.budget.observe(plan.len(), plan.iter().map(|planned| planned.positions.len()).sum(), time);
    }

    /// Learns from a sequence's new tokens. Guesses from text are scored even where they were not drafted, which is free.
    pub fn observe_tokens(&mut self, generation: &Generation) {
        let sequence = generation.sequence();
        let is_behind = |drafter: &Drafter| sequence.generated.len() > drafter.lookup.generated() + LONGEST_DRAFT + 1;
        if self.drafters.get(&sequence.id).is_none_or(is_behind) {
            let lookup = Lookup::new(&sequence.prompt, &sequence.generated, self.recent.of(&sequence.cache_scope()));
            self.drafters.insert(sequence.id, Drafter { lookup, acceptance: self.usual.clone() });
        }
        let Some(Drafter { lookup, acceptance }) = self.drafters.get_mut(&sequence.id) else { return };
        let mut scored =
            Vec::from_iter(generation.checked().filter(|(basis, _)| !matches!(basis, Basis::Repeat { .. })));
        for &token in &sequence.generated[lookup.generated()..] {
            scored.extend(lookup.guess().map(|(guess, basis)| (basis, guess == token)));
            lookup.push(token);
        }
        for (rates, weight) in [(acceptance, OWN_WEIGHT), (&mut self.usual, USUAL_WEIGHT)] {
            scored.iter().for_each(|&(basis, is_right)| rates.note(basis, is_right, weight));
            rates.recover(RECOVERY_WEIGHT);
        }
    }

    /// For the thread that computes a sequence's masks, which alone knows what its grammar allows after each guess.
    pub fn guesser(&self, generation: &Generation) -> Option<Guesser> {
        let mut next = self.drafters.get(&generation.sequence().id)?.clone().guesses(generation);
        let deadline = Instant::now() + self.budget.step_time(1).mul_f64(GRAMMAR_SHARE / 2.0);
        Some(Box::new(
            move |allowed, forced| if Instant::now() < deadline { next(Some(allowed), forced) } else { None },
        ))
    }

    /// For each sequence of a plan that only decodes.
    pub fn drafts(&mut self, plan: &[Planned], generations: &Generations, wait: &mut MaskWait) -> Vec<Draft> {
        let deadline = Instant::now() + self.budget.step_time(plan.len()).mul_f64(GRAMMAR_SHARE);
        let (mut guesses, mut masks) = (Vec::new(), Vec::new());
        for planned in plan {
            let generation = generations.get(&planned.id).filter(|own| self.is_current(own, planned));
            let (own, own_masks) = match generation.map(|own| (own, own.masks())) {
                Some((_, Some(masks))) => wait.look_ahead(masks, deadline).into_iter().unzip(),
                Some((generation, None)) => (self.repeats(generation), Vec::new()),
                None => Default::default(),
            };
            guesses.push(own);
            masks.push(own_masks);
        }
        if let Err(error) = self.ask_model(plan, generations, &mut guesses) {
            tracing::error!(%error, "the draft model failed, and is no longer used");
            self.model = None;
        }
        self.budget.trim(&mut guesses, Duration::ZERO);
        guesses.into_iter().zip(masks).map(|(guesses, masks)| Draft { guesses, masks }).collect()
    }

    /// Whether the step after this one would gain more by drafts than by an early launch.
    pub fn beats_pipelining(&self, plan: &[Planned], generations: &Generations) -> bool {
        let likely = |planned: &Planned| {
            let Some(generation) = generations.get(&planned.id) else { return Vec::new() };
            match self.drafters.get(&planned.id).filter(|_| self.model.is_some() && generation.masks().is_none()) {
                Some(drafter) => extended(&[], drafter.acceptance.of_model(), 3),
                None => match self.repeats(generation) {
                    repeats if repeats.len() < 3 && generation.masks().is_some() => extended(&[], USUALLY_FORCED, 3),
                    repeats => repeats,
                },
            }
        };
        let without = self.budget.trim(&mut vec![Vec::new(); plan.len()], Duration::ZERO);
        let drafting = self.model.as_ref().map_or(Duration::ZERO, |model| model.round_time() * 3);
        self.budget.trim(&mut Vec::from_iter(plan.iter().map(likely)), drafting) > without * GAIN_OVER_PIPELINING
    }

    pub fn finish(&mut self, generation: &Generation) {
        let sequence = generation.sequence();
        self.drafters.remove(&sequence.id);
        self.model.iter_mut().for_each(|model| model.forget(sequence.id));
        if sequence.may_speculate && sequence.may_be_remembered && !sequence.generated.is_empty() {
            self.recent.add(sequence.cache_scope(), &sequence.prompt, &sequence.generated);
        }
    }

    /// Whether its drafter has seen every token, and the step is to give the next.
    fn is_current(&self, generation: &Generation, planned: &Planned) -> bool {
        let seen = self.drafters.get(&planned.id).map(|drafter| drafter.lookup.generated());
        seen == Some(generation.sequence().generated.len()) && generation.is_last(planned.positions.start)
    }

    fn repeats(&self, generation: &Generation) -> Vec<Guess> {
        let Some(drafter) = self.drafters.get(&generation.sequence().id) else { return Vec::new() };
        let mut next = drafter.clone().guesses(generation);
        std::iter::from_fn(|| next(None, None)).collect()
    }

    /// Has the draft model guess in place of the drafts that are less likely than its own, for as long as that pays.
    fn ask_model(
        &mut self,
        plan: &[Planned],
        generations: &Generations,
        drafts: &mut [Vec<Guess>],
    ) -> Result<(), ModelError> {
        let is_open = |&index: &usize| {
            let generation = generations.get(&plan[index].id).filter(|own| own.masks().is_none());
            generation.is_some_and(|generation| self.is_current(generation, &plan[index]))
                && drafts[index]
                    .first()
                    .is_none_or(|first| first.chance < self.drafters[&plan[index].id].acceptance.of_model())
        };
        let mut open = Vec::from_iter((0..plan.len()).filter(is_open));
        let Some(model) = &mut self.model else { return Ok(()) };
        let acceptance = |index: usize| &self.drafters[&plan[index].id].acceptance;
        let mut guessed = vec![Vec::<Guess>::new(); plan.len()];
        for round in 0..LONGEST_DRAFT {
            open.retain(|&index| {
                guessed[index].len() == round && round < generations[&plan[index].id].room_for_drafts()
            });
            let mut hoped = drafts.to_vec();
            open.iter().for_each(|&index| hoped[index] = extended(&guessed[index], acceptance(index).of_model(), 1));
            let [spent, more] = [round, round + 1].map(|rounds| model.round_time() * rounds as u32);
            if open.is_empty() || self.budget.trim(&mut hoped, more) <= self.budget.trim(&mut drafts.to_vec(), spent) {
                break;
            }
            let request = |&index: &usize| {
                let (id, guessed) = (plan[index].id, guessed[index].iter().map(|guess| guess.token).collect());
                Request { id, generation: &generations[&id], guessed }
            };
            let prefill_time =
                if round == 0 { self.budget.step_time(plan.len()).mul_f64(PREFILL_SHARE) } else { Duration::ZERO };
            for (id, token, probability) in model.round(&Vec::from_iter(open.iter().map(request)), prefill_time)? {
                let is_usable =
                    (token as usize) < self.vocabulary && !generations[&id].sequence().end_tokens.contains(&token);
                let Some(&index) = open.iter().find(|&&index| plan[index].id == id && is_usable) else { continue };
                let (basis, before) =
                    (Basis::Model { probability }, guessed[index].last().map_or(1.0, |last| last.chance));
                guessed[index].push(Guess { token, basis, chance: before * acceptance(index).of(basis) });
                drafts[index] = guessed[index].clone();
            }
        }
        Ok(())
    }
}

impl Drafter {
    /// Each call gives the next guess of a draft, from what a grammar allows there and what it forces.
    fn guesses(
        mut self,
        generation: &Generation,
    ) -> impl FnMut(Option<&Allowed>, Option<Forced>) -> Option<Guess> + use<> {
        let (mut room, mut chance) = (generation.room_for_drafts().min(LONGEST_DRAFT), 1.0);
        let (end_tokens, mut last) = (generation.sequence().end_tokens.clone(), None::<TokenId>);
        move |allowed, forced| {
            room = room.checked_sub(1)?;
            last.into_iter().for_each(|token| self.lookup.push(token));
            let repeat = self.lookup.guess().filter(|&(token, _)| allowed.is_none_or(|allowed| allowed.has(token)));
            let forced = forced.map(|Forced { token, is_last }| (token, Basis::Forced { is_last }));
            // A repeat that the grammar allows knows where the model cuts the forced text into tokens.
            let (token, basis) = match (repeat, forced) {
                (Some((token, _)), Some(_)) => (token, Basis::Forced { is_last: false }),
                _ => repeat.or(forced)?,
            };
            (last, chance) = (Some(token), chance * self.acceptance.of(basis));
            (chance >= LEAST_CHANCE && !end_tokens.contains(&token)).then_some(Guess { token, basis, chance })
        }
    }
}

/// A draft as it would be with `count` more guesses, which are each right at this `rate`.
fn extended(draft: &[Guess], rate: f32, count: i32) -> Vec<Guess> {
    let chance = draft.last().map_or(1.0, |last| last.chance);
    let more = (1..=count).map(|nth| Guess {
        token: 0,
        basis: Basis::Model { probability: rate },
        chance: chance * rate.powi(nth),
    });
    draft.iter().copied().chain(more).collect()
}
