//! Where each sequence of a step finds its linear-attention state, and where it leaves it.

use std::collections::HashMap;
use std::ops::Range;

use aloft_types::model::{Chunk, PageId};
use candle_core::{Result, bail};

/// A page is at one place in every state that has it. So different parts of states are never the same memory.
#[derive(Clone, Default)]
pub struct StatePlan {
    sequences: Vec<StateSequence>,
}

#[derive(Clone)]
pub struct StateSequence {
    /// Empty for a state of zeros.
    pub before: Vec<PageId>,
    /// Its rows of the step, in parts. After each, the state is written to these pages, if there are any.
    pub parts: Vec<(Range<usize>, Vec<PageId>)>,
}

impl StatePlan {
    pub fn new(chunks: &[Chunk<'_>]) -> Result<Self> {
        let (mut sequences, mut row) = (Vec::new(), 0);
        for chunk in chunks {
            let snapshots = chunk.states.snapshots.iter().map(|snapshot| (snapshot.position, &snapshot.pages[..]));
            let mut stops =
                Vec::from_iter(snapshots.filter(|(seen, _)| (chunk.start + 1..=chunk.end()).contains(seen)));
            stops.sort_unstable();
            let (mut parts, mut start) = (Vec::new(), chunk.start);
            for (end, pages) in stops.into_iter().chain([(chunk.end(), chunk.states.after)]) {
                parts.push((row..row + end - start, pages.to_vec()));
                (row, start) = (row + end - start, end);
            }
            let before = if chunk.start > 0 { chunk.states.before.to_vec() } else { Vec::new() };
            sequences.push(StateSequence { before, parts });
        }
        let (plan, mut places) = (Self { sequences }, HashMap::new());
        for (place, &page) in plan.states().flat_map(|state| state.iter().enumerate()) {
            if *places.entry(page).or_insert(place) != place {
                bail!("a page holds two different parts of states");
            }
        }
        Ok(plan)
    }

    /// In the order of the step's rows.
    pub fn sequences(&self) -> &[StateSequence] {
        &self.sequences
    }

    pub fn rows(&self) -> usize {
        self.sequences.last().and_then(|sequence| sequence.parts.last()).map_or(0, |(rows, _)| rows.end)
    }

    /// All that are read or written.
    pub(super) fn states(&self) -> impl Iterator<Item = &[PageId]> {
        let all = self.sequences.iter().flat_map(|own| own.parts.iter().map(|(_, after)| after).chain([&own.before]));
        all.filter(|pages| !pages.is_empty()).map(Vec::as_slice)
    }
}
