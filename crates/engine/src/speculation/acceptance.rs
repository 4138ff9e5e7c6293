//! How often each kind of guess has been right.

use aloft_types::guess::Basis;

/// The lengths of a repeat at which each kind begins, with what is expected of it until it has been measured.
const REPEATS: [(usize, f32); 7] = [(1, 0.1), (2, 0.25), (3, 0.4), (4, 0.5), (6, 0.65), (9, 0.8), (16, 0.9)];
/// Likewise, by the draft model's probability.
const PROBABILITIES: [(f32, f32); 4] = [(0.0, 0.35), (0.3, 0.55), (0.6, 0.75), (0.85, 0.9)];
const FORCED: [f32; 2] = [0.9, 0.4];
/// The last kind is any guess of the draft model's, for deciding whether to ask it.
const ANY_OF_MODEL: f32 = 0.7;
const KINDS: usize = 2 * REPEATS.len() + PROBABILITIES.len() + FORCED.len() + 1;

#[derive(Clone)]
pub struct Acceptance([f32; KINDS]);

impl Default for Acceptance {
    fn default() -> Self {
        let repeats = REPEATS.iter().chain(&REPEATS).map(|kind| kind.1);
        let mut all = repeats.chain(PROBABILITIES.map(|kind| kind.1)).chain(FORCED);
        Self(std::array::from_fn(|_| all.next().unwrap_or(ANY_OF_MODEL)))
    }
}

impl Acceptance {
    pub fn of(&self, basis: Basis) -> f32 {
        self.0[kind(basis)]
    }

    pub fn of_model(&self) -> f32 {
        self.0[KINDS - 1]
    }

    /// `weight` is that of this guess, beside all the earlier ones.
    pub fn note(&mut self, basis: Basis, is_right: bool, weight: f32) {
        let any_of_model = matches!(basis, Basis::Model { .. }).then_some(KINDS - 1);
        for kind in any_of_model.into_iter().chain([kind(basis)]) {
            self.0[kind] += (f32::from(is_right) - self.0[kind]) * weight;
        }
    }

    /// Moves it towards what is expected. A guess that is no longer made is otherwise never measured again.
    pub fn recover(&mut self, weight: f32) {
        for (rate, expected) in self.0.iter_mut().zip(Self::default().0).skip(2 * REPEATS.len()) {
            *rate += (expected - *rate).max(0.0) * weight;
        }
    }
}

fn kind(basis: Basis) -> usize {
    match basis {
        Basis::Repeat { length, is_from_another_answer } => {
            let by_length = REPEATS[1..].partition_point(|kind| kind.0 <= length);
            by_length + usize::from(is_from_another_answer) * REPEATS.len()
        }
        Basis::Model { probability } => {
            2 * REPEATS.len() + PROBABILITIES[1..].partition_point(|kind| kind.0 <= probability)
        }
        Basis::Forced { is_last } => 2 * REPEATS.len() + PROBABILITIES.len() + usize::from(is_last),
    }
}
