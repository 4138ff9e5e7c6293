//! Hands each row of a step to the sequence that it belongs to.

use std::collections::{HashMap, VecDeque};

use aloft_types::FinishReason;
use aloft_types::draw::{Draw, Drawn};
use aloft_types::protocol::{Ending, Report, SequenceId, Update};

use crate::generation::{Generation, NO_DRAW, Outcome};

/// A row's owner may be missing: it can end in one step when the next has already been launched.
pub type Generations = HashMap<SequenceId, Generation>;

#[derive(Default)]
pub struct OutputProcessor {
    /// The owner and the position of each row that is still to come.
    pub rows: VecDeque<(SequenceId, usize)>,
    pub report: Report,
    pub outcomes: Vec<(SequenceId, Outcome)>,
}

impl OutputProcessor {
    /// An encoder's row.
    pub fn take_vector(&mut self, row: &[f32]) {
        let Some((id, _)) = self.rows.pop_front() else { return };
        let ending = if aloft_sampler::are_finite(row) {
            self.report.push((id, Update::Vector(row.into())));
            Ending::Finished(FinishReason::Stop)
        } else {
            not_numbers()
        };
        self.outcomes.push((id, Outcome::End(ending)));
    }

    /// Samples on the host.
    pub fn take_logits(&mut self, generations: &mut Generations, logits: &[f32]) {
        let Some(&row) = self.rows.front() else { return };
        let drawn = aloft_sampler::draw(&draw(generations, row), logits);
        self.take_drawn(generations, drawn);
    }

    /// One for each row, for a device to carry out.
    pub fn draws(&self, generations: &mut Generations) -> Vec<Draw> {
        self.rows.iter().map(|&row| draw(generations, row)).collect()
    }

    /// `None` if the row's logits were not numbers.
    pub fn take_drawn(&mut self, generations: &mut Generations, drawn: Option<Drawn>) {
        let Some((id, position)) = self.rows.pop_front() else { return };
        let Some(generation) = generations.get_mut(&id) else { return };
        let outcome = match drawn {
            Some(drawn) => generation.absorb(position, drawn, &mut self.report),
            None => Some(Outcome::End(not_numbers())),
        };
        self.outcomes.extend(outcome.map(|outcome| (id, outcome)));
    }
}

fn draw(generations: &mut Generations, (id, position): (SequenceId, usize)) -> Draw {
    generations.get_mut(&id).map_or(NO_DRAW, |generation| generation.draw(position))
}

fn not_numbers() -> Ending {
    Ending::ReplicaFault("the model produced logits that are not numbers".into())
}
