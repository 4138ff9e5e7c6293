//! Hands each row of a step to the sequence that it belongs to.

use std::collections::{HashMap, VecDeque};

use aloft_types::FinishReason;
use aloft_types::draw::{Draw, Drawn, Reader};
use aloft_types::protocol::{Ending, Report, SequenceId, Update};

use crate::generation::{Generation, Outcome};

pub struct Harvest<'a> {
    /// It has the owner of every row.
    pub generations: &'a mut HashMap<SequenceId, Generation>,
    /// The owner and the position of each row that is still to come.
    pub rows: VecDeque<(SequenceId, usize)>,
    pub is_encoder: bool,
    pub report: Report,
    pub outcomes: Vec<(SequenceId, Outcome)>,
}

impl Reader for Harvest<'_> {
    fn take_row(&mut self, row: &[f32]) {
        let Some(&(id, position)) = self.rows.front() else { return };
        if !self.is_encoder {
            let draw = self.generations.get_mut(&id).map(|generation| generation.draw(position));
            self.take_drawn(draw.and_then(|draw| aloft_sampler::draw(&draw, row)));
        } else if aloft_sampler::are_finite(row) {
            self.rows.pop_front();
            self.report.push((id, Update::Vector(row.into())));
            self.outcomes.push((id, Outcome::End(Ending::Finished(FinishReason::Stop))));
        } else {
            self.take_drawn(None);
        }
    }

    fn draws(&mut self) -> Vec<Draw> {
        self.rows.iter().filter_map(|(id, position)| Some(self.generations.get_mut(id)?.draw(*position))).collect()
    }

    fn take_drawn(&mut self, drawn: Option<Drawn>) {
        let Some((id, position)) = self.rows.pop_front() else { return };
        let outcome = match self.generations.get_mut(&id).zip(drawn) {
            Some((generation, drawn)) => generation.absorb(position, drawn, &mut self.report),
            None => Some(Outcome::End(Ending::Failed("the model produced logits that are not numbers".into()))),
        };
        self.outcomes.extend(outcome.map(|outcome| (id, outcome)));
    }
}
