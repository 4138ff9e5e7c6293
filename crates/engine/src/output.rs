//! Hands each row of a step to the sequence that it belongs to.

use std::collections::{HashMap, VecDeque};
use std::sync::OnceLock;

use aloft_types::draw::{Draw, Drawn};
use aloft_types::model::Rows;
use aloft_types::protocol::{Ending, Report, SequenceId, Update};
use aloft_types::{FinishReason, Priority};

use crate::generation::{Generation, NO_DRAW, Outcome};
use crate::mask_wait::MaskWait;

/// A row's owner may be missing: it can end in one step when the next has already been launched.
pub type Generations = HashMap<SequenceId, Generation>;

pub struct OutputProcessor {
    /// The owner and the position of each row that is still to come.
    pub rows: VecDeque<(SequenceId, usize)>,
    pub report: Report,
    pub outcomes: Vec<(SequenceId, Outcome)>,
    pub mask_wait: MaskWait,
    /// Sequences whose masks were not ready, and whose rows are of no use.
    pub missed: Vec<SequenceId>,
}

impl OutputProcessor {
    /// `highest` is the step's highest priority.
    pub fn new(highest: Priority) -> Self {
        let (rows, report, outcomes, missed) = Default::default();
        Self { rows, report, outcomes, mask_wait: MaskWait::new(highest), missed }
    }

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

    /// Samples on the host, on the model's threads.
    pub fn take_logits(&mut self, generations: &mut Generations, Rows { values, width, for_each }: Rows<'_>) {
        let count = self.rows.len().min(values.len() / width);
        let draws = Vec::from_iter((0..count).map(|index| (self.draw(generations, self.rows[index]), OnceLock::new())));
        for_each(count, &|index| {
            let (draw, drawn) = &draws[index];
            drawn.get_or_init(|| aloft_sampler::draw(draw, &values[index * width..][..width]));
        });
        draws.into_iter().for_each(|(_, drawn)| self.take_drawn(generations, drawn.into_inner().flatten()));
    }

    /// One for each row, for a device to carry out.
    pub fn draws(&mut self, generations: &mut Generations) -> Vec<Draw> {
        (0..self.rows.len()).map(|index| self.draw(generations, self.rows[index])).collect()
    }

    /// `None` if the row's logits were not numbers.
    pub fn take_drawn(&mut self, generations: &mut Generations, drawn: Option<Drawn>) {
        let Some((id, position)) = self.rows.pop_front() else { return };
        let Some(generation) = generations.get_mut(&id).filter(|generation| !generation.is_wasted(position)) else {
            return;
        };
        let outcome = match drawn {
            Some(drawn) => generation.absorb(position, drawn, &mut self.report),
            None => Some(Outcome::End(not_numbers())),
        };
        self.outcomes.extend(outcome.map(|outcome| (id, outcome)));
    }

    fn draw(&mut self, generations: &mut Generations, (id, position): (SequenceId, usize)) -> Draw {
        let Some(generation) = generations.get_mut(&id) else { return NO_DRAW };
        let draw = generation.draw(position, &mut self.mask_wait);
        self.missed.extend(generation.has_missed_mask().then_some(id));
        draw
    }
}

fn not_numbers() -> Ending {
    Ending::ReplicaFault("the model produced logits that are not numbers".into())
}
