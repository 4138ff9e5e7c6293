//! One model's step: plan, execute, apply.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use aloft_scheduler::{Load, Planned, Scheduler};
use aloft_types::model::{Chunk, Model, ModelError, Work};
use aloft_types::protocol::{Ending, Report, Sequence, SequenceId, Update};
use aloft_types::{BatchLimits, FinishReason};

use crate::generation::{Generation, Outcome};

pub struct Engine {
    model: Box<dyn Model>,
    work: Work,
    scheduler: Scheduler,
    generations: HashMap<SequenceId, Generation>,
}

impl Engine {
    pub fn new(model: Box<dyn Model>, limits: BatchLimits, kv_pages: usize) -> Self {
        Self { work: model.work(), model, scheduler: Scheduler::new(limits, kv_pages), generations: HashMap::new() }
    }

    pub fn is_idle(&self) -> bool {
        self.generations.is_empty()
    }

    pub fn load(&self) -> Load {
        self.scheduler.load()
    }

    pub fn start(&mut self, sequence: Sequence, report: &mut Report) {
        let id = sequence.id;
        let room = self.scheduler.longest_sequence();
        let ending = if sequence.prompt.is_empty() || sequence.prompt.len() + sequence.max_tokens > room {
            Ending::Failed(format!("a sequence must have from 1 to {room} tokens"))
        } else if sequence.generated.len() >= sequence.max_tokens && !sequence.score_prompt {
            Ending::Finished(FinishReason::Length)
        } else {
            let tokens = [&sequence.prompt[..], &sequence.generated].concat();
            let logits_from = if sequence.score_prompt { 0 } else { tokens.len() - 1 };
            self.scheduler.add(id, tokens, logits_from);
            self.generations.insert(id, Generation::new(sequence));
            return;
        };
        report.push((id, Update::Ended { ending, used: Duration::ZERO }));
    }

    /// Does nothing to a sequence that has already ended.
    pub fn end(&mut self, id: SequenceId, ending: Ending, report: &mut Report) {
        if let Some(generation) = self.generations.remove(&id) {
            self.scheduler.remove(id);
            report.push((id, Update::Ended { ending, used: generation.used }));
        }
    }

    /// Sends two reports: who has left the queue, and then what came of the step.
    pub fn step(&mut self, send: &mut impl FnMut(Report)) {
        let started = Instant::now();
        let plan = self.scheduler.plan();
        if plan.is_empty() {
            return;
        }
        send(
            plan.iter()
                .filter_map(|planned| self.generations.get_mut(&planned.id)?.start(planned.positions.start))
                .collect(),
        );

        let mut report = Report::new();
        let chunks = self.scheduler.chunks(&plan);
        let outcomes = execute(&mut *self.model, &plan, &chunks, &mut self.generations, &mut report);

        let work: Vec<u64> = chunks.iter().map(|chunk| self.work.of(chunk)).collect();
        for (planned, share) in plan.iter().zip(shares(started.elapsed(), &work)) {
            self.generations.entry(planned.id).and_modify(|generation| generation.used += share);
        }

        match outcomes {
            Ok(outcomes) => outcomes.into_iter().for_each(|(id, outcome)| match outcome {
                Outcome::Continue(token) => self.scheduler.push(id, token),
                Outcome::End(ending) => self.end(id, ending, &mut report),
            }),
            Err(error) => {
                tracing::error!(%error, sequences = plan.len(), "a step failed");
                plan.iter().for_each(|planned| self.end(planned.id, Ending::Failed(error.to_string()), &mut report));
                self.scheduler.forget_pages();
            }
        }
        send(report);
    }
}

/// Runs the model, and hands each row of logits to the sequence that it belongs to.
fn execute(
    model: &mut dyn Model,
    plan: &[Planned],
    chunks: &[Chunk<'_>],
    generations: &mut HashMap<SequenceId, Generation>,
    report: &mut Report,
) -> Result<Vec<(SequenceId, Outcome)>, ModelError> {
    let mut rows =
        plan.iter().zip(chunks).flat_map(|(planned, chunk)| chunk.logit_positions().map(|at| (planned.id, at)));
    let mut outcomes = Vec::new();
    model.forward(chunks, &mut |logits| {
        if let Some((id, position)) = rows.next()
            && let Some(generation) = generations.get_mut(&id)
            && let Some(outcome) = generation.absorb(position, logits, report)
        {
            outcomes.push((id, outcome));
        }
    })?;
    if rows.next().is_some() { Err("the model gave too few rows of logits".into()) } else { Ok(outcomes) }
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
