//! Turns the time that a step may take into tokens, from the time that the latest steps took.

use std::time::Duration;

use aloft_types::Priority;

use crate::prefill_budget::PrefillBudget;
use crate::sequence::Planned;
use crate::time_share::Turn;

/// A turn is at least this many times as long as a step of one token.
const LEAST_TURN_STEPS: u32 = 3;
/// After this many live steps with background tokens, one goes without, to measure what they add.
const MOST_SHARED_STEPS: u32 = 15;

/// What one step may take on.
#[derive(Debug, Clone, Copy)]
pub struct Budget {
    /// Higher priorities are left out.
    pub priority: Priority,
    pub tokens: usize,
    /// How many of those may be background tokens.
    pub background_tokens: usize,
}

#[derive(Default)]
pub struct StepSizer {
    prefill: PrefillBudget,
    /// The shortest step so far, which did little but read the weights.
    quickest: Option<Duration>,
    latest: Duration,
    /// The time for each token in the latest step of each priority.
    per_token: [Option<Duration>; 3],
    /// The same, of the latest live step that had background tokens.
    per_shared_token: Option<Duration>,
    baseline: Option<Baseline>,
}

/// The latest live decode step that had no background tokens.
struct Baseline {
    tokens: usize,
    time: Duration,
    shared_steps: u32,
}

impl StepSizer {
    /// `time` is what a step of one token was measured to take.
    pub fn expect_steps_of(&mut self, time: Duration) {
        self.quickest = Some(time);
    }

    pub fn quickest(&self) -> Duration {
        self.quickest.unwrap_or_default()
    }

    pub fn least_turn(&self) -> Duration {
        self.quickest() * LEAST_TURN_STEPS
    }

    /// A low guess at the next step's time.
    pub fn expected_step(&self) -> Duration {
        self.latest.min(self.least_turn())
    }

    /// `decoding` counts the live sequences in decode, and `tpot` is the tightest of their targets.
    pub fn budget(&mut self, turn: &Turn, decoding: usize, tpot: Option<Duration>) -> Budget {
        let Turn { priority, length, background, .. } = *turn;
        let in_turn = length.map_or(usize::MAX, |time| self.tokens_within(time, self.per_token[priority as usize]));
        if priority == Priority::Background {
            return Budget { priority, tokens: in_turn, background_tokens: in_turn };
        }
        let in_tpot = tpot.map_or(usize::MAX, |limit| self.prefill.budget(decoding, limit));
        // However short the turn, every live sequence decodes, and prefill gets as much again.
        let tokens = in_tpot.min(in_turn.max(2 * decoding));
        Budget { priority, tokens, background_tokens: self.background_tokens(decoding, background) }
    }

    /// Learns from a whole step. For a live step with background tokens, it returns the time that they added.
    pub fn observe(&mut self, plan: &[Planned], time: Duration) -> Option<Duration> {
        let priority = plan.iter().map(|planned| planned.priority).min()?;
        let tokens_where = |is_counted: fn(&Planned) -> bool| {
            plan.iter().filter(|planned| is_counted(planned)).map(|planned| planned.positions.len()).sum::<usize>()
        };
        let tokens = tokens_where(|_| true);
        let prefill_tokens = tokens_where(|planned| planned.positions.len() > 1);
        let live_tokens = tokens_where(|planned| planned.priority != Priority::Background);
        self.prefill.observe(prefill_tokens, tokens, time);
        self.quickest = Some(self.quickest.map_or(time, |known| known.min(time)));
        self.latest = time;

        let per_token = time / tokens as u32;
        if (1..tokens).contains(&live_tokens) {
            self.per_shared_token = Some(per_token);
            let alone = self.time_alone(live_tokens).unwrap_or(per_token * live_tokens as u32);
            return Some(time.saturating_sub(alone));
        }
        self.per_token[priority as usize] = Some(per_token);
        if live_tokens > 0 {
            self.baseline = (prefill_tokens == 0).then_some(Baseline { tokens, time, shared_steps: 0 });
        }
        None
    }

    fn background_tokens(&mut self, decoding: usize, allowance: Duration) -> usize {
        let Some(baseline) = self.baseline.as_mut().filter(|_| !allowance.is_zero()) else { return 0 };
        if baseline.shared_steps == MOST_SHARED_STEPS {
            return 0;
        }
        baseline.shared_steps += 1;
        let time = self.time_alone(decoding).unwrap_or_default() + allowance;
        self.tokens_within(time, self.per_shared_token).saturating_sub(decoding).max(1)
    }

    /// The least that a decode step of so many live tokens would take.
    fn time_alone(&self, tokens: usize) -> Option<Duration> {
        let baseline = self.baseline.as_ref()?;
        let in_proportion = baseline.time.mul_f64((tokens as f64 / baseline.tokens as f64).min(1.0));
        Some(in_proportion.max(self.quickest()))
    }

    /// A larger step takes no longer for each token, so this nears the right size from below.
    fn tokens_within(&self, time: Duration, per_token: Option<Duration>) -> usize {
        let per_token = per_token.unwrap_or(self.quickest()).max(Duration::from_nanos(1));
        (time.div_duration_f64(per_token).ceil() as usize).max(1)
    }
}
