//! Divides a step's time among its sequences, by their multiply-adds.

use std::time::Duration;

use aloft_scheduler::Planned;
use aloft_types::model::{Chunk, Work};

/// The multiply-adds of one step.
#[derive(Default)]
pub struct StepWork {
    /// For each part of the plan.
    billed: Vec<u64>,
    /// Of positions that their sequences have already paid for.
    repeated: u64,
}

impl StepWork {
    pub fn add(&mut self, work: Work, planned: &Planned, chunk: &Chunk<'_>) {
        let new = Chunk { tokens: &chunk.tokens[planned.repeated..], start: chunk.start + planned.repeated, ..*chunk };
        let billed = if new.tokens.is_empty() { 0 } else { work.of(&new) };
        self.billed.push(billed);
        self.repeated += work.of(chunk) - billed;
    }

    /// One for each part of the plan. The time of repeated work is in none of them.
    pub fn shares(&self, time: Duration) -> Vec<Duration> {
        let all = [&self.billed[..], &[self.repeated]].concat();
        shares(time, &all).take(self.billed.len()).collect()
    }
}

/// Splits `time` in proportion to `work`. The shares add up to `time` exactly.
fn shares(time: Duration, work: &[u64]) -> impl Iterator<Item = Duration> {
    let total = work.iter().map(|&work| u128::from(work)).sum::<u128>().max(1);
    let time_for = move |work: u128| Duration::from_nanos_u128(time.as_nanos() * work / total);
    work.iter().scan(0, move |before: &mut u128, &work| {
        let start = time_for(*before);
        *before += u128::from(work);
        Some(time_for(*before) - start)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_follow_work_and_lose_no_nanosecond() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1_000 {
            let time = Duration::from_nanos(random.u64(..10_000_000_000));
            let work: Vec<u64> = (0..random.usize(1..65)).map(|_| random.u64(1..1 << 44)).collect();
            let total: u64 = work.iter().sum();
            assert_eq!(shares(time, &work).sum::<Duration>(), time);
            for (share, &work) in shares(time, &work).zip(&work) {
                let exact = time.as_nanos() as f64 * work as f64 / total as f64;
                assert!((share.as_nanos() as f64 - exact).abs() <= 1.01);
            }
        }
    }
}
