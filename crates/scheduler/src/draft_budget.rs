//! Which drafted tokens are worth a row in a decode step.
//!
//! A step of few rows waits for the weights, and one of many for the arithmetic. Its time is taken to be the hypotenuse of
//! the two, and both sides are learnt from the latest steps.

use std::time::Duration;

use aloft_types::guess::Guess;
use aloft_types::model::Speed;

/// Chances are trusted this far, so that a draft which only just pays is left out.
const DISCOUNT: f64 = 0.85;
/// How many times as long drafts may make a step that has other sequences in it.
const MOST_SLOWDOWN: f64 = 1.25;
/// The weight of the latest step.
const LEARNING_RATE: f64 = 0.2;
/// With no drafts, the time of a row goes back this much in each step. So one slow spell does not end drafts for good.
const RECOVERY_RATE: f64 = 0.005;

/// Each is a squared time, in seconds.
pub struct DraftBudget {
    fixed: f64,
    per_row: f64,
    /// As measured when the model loaded.
    first_per_row: f64,
}

impl DraftBudget {
    pub fn new(speed: Speed) -> Self {
        let per_row = speed.per_input_token.as_secs_f64().powi(2);
        Self { fixed: beside(speed.per_output_token, per_row), per_row, first_per_row: per_row }
    }

    pub fn step_time(&self, rows: usize) -> Duration {
        Duration::from_secs_f64(self.seconds(rows))
    }

    /// Learns from a step that only decoded.
    pub fn observe(&mut self, sequences: usize, rows: usize, time: Duration) {
        let squared_rows = (rows * rows) as f64;
        if rows == sequences {
            self.fixed += (beside(time, self.per_row * squared_rows) - self.fixed) * LEARNING_RATE;
            self.per_row += (self.first_per_row - self.per_row) * RECOVERY_RATE;
        } else {
            let latest = (time.as_secs_f64().powi(2) - self.fixed) / squared_rows;
            self.per_row += (latest.min(4.0 * self.per_row) - self.per_row) * LEARNING_RATE;
            self.per_row = self.per_row.max(self.first_per_row / 4.0);
        }
    }

    /// Cuts the drafts, one for each sequence of a step, down to what gives the most tokens a second. It returns that
    /// rate. Making them takes `drafting`.
    pub fn trim(&self, drafts: &mut [Vec<Guess>], drafting: Duration) -> f64 {
        let mut guesses: Vec<(f32, usize)> = Vec::new();
        for (sequence, draft) in drafts.iter().enumerate() {
            guesses.extend(draft.iter().map(|guess| (guess.chance, sequence)));
        }
        guesses.sort_by(|a, b| b.0.total_cmp(&a.0));
        let seconds = |rows: usize| self.seconds(rows) + drafting.as_secs_f64();
        let limit = if drafts.len() > 1 { self.seconds(drafts.len()) * MOST_SLOWDOWN } else { f64::INFINITY };
        let (mut rows, mut tokens, mut kept) = (drafts.len(), drafts.len() as f64, vec![0; drafts.len()]);
        for (chance, sequence) in guesses {
            let more_tokens = tokens + f64::from(chance) * DISCOUNT;
            if more_tokens / seconds(rows + 1) <= tokens / seconds(rows) || seconds(rows + 1) > limit {
                break;
            }
            (rows, tokens) = (rows + 1, more_tokens);
            kept[sequence] += 1;
        }
        drafts.iter_mut().zip(kept).for_each(|(draft, kept)| draft.truncate(kept));
        tokens / seconds(rows)
    }

    fn seconds(&self, rows: usize) -> f64 {
        (self.fixed + self.per_row * (rows * rows) as f64).sqrt().max(1e-9)
    }
}

/// The part of a step's squared `time` that its `rows` leave.
fn beside(time: Duration, rows: f64) -> f64 {
    let whole = time.as_secs_f64().powi(2);
    (whole - rows).max(whole / 16.0)
}

#[cfg(test)]
mod tests {
    use aloft_types::guess::Basis;

    use super::*;

    fn kept(budget: &DraftBudget, sequences: usize, each: f32) -> usize {
        let guess = |index| Guess { token: 0, basis: Basis::Forced { is_last: false }, chance: each.powi(index) };
        let mut drafts = vec![Vec::from_iter((1..16).map(guess)); sequences];
        budget.trim(&mut drafts, Duration::ZERO);
        drafts.iter().map(Vec::len).sum()
    }

    #[test]
    fn drafts_get_the_time_that_is_spare_by_their_chances_and_by_what_rows_prove_to_cost() {
        let millis = Duration::from_millis;
        let mut budget = DraftBudget::new(Speed { per_input_token: millis(3), per_output_token: millis(15) });
        assert_eq!([0.05, 0.5, 0.95].map(|each| kept(&budget, 1, each)), [0, 2, 8]);
        (0..20).for_each(|_| budget.observe(16, 16, millis(52)));
        assert_eq!(kept(&budget, 16, 0.9), 0);

        // Each row of a mixture of experts reads more weights.
        (0..20).for_each(|_| budget.observe(1, 1, millis(15)));
        (0..20).for_each(|_| budget.observe(1, 3, millis(40)));
        assert_eq!(kept(&budget, 1, 0.5), 0);
        (0..1_000).for_each(|_| budget.observe(1, 1, millis(15)));
        assert_eq!(kept(&budget, 1, 0.5), 2);
    }
}
