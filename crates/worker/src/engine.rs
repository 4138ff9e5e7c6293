//! One model's step: plan, execute, apply.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use aloft_grammar::Constraint;
use aloft_scheduler::{Arrival, Load, Pace, Planned, Scheduler};
use aloft_types::model::{Chunk, Model, ModelError, PAGE_TOKENS, Pass, Speed, Work};
use aloft_types::protocol::{Ending, Report, Sequence, SequenceId, Update};
use aloft_types::{Activity, BatchLimits, FinishReason, Limit, Priority};

use crate::generation::{Generation, Outcome};
use crate::harvest::Harvest;

pub struct Engine {
    model: Box<dyn Model>,
    work: Work,
    scheduler: Scheduler,
    pace: Pace,
    generations: HashMap<SequenceId, Generation>,
    /// The shortest step so far, which did little but read the weights.
    quickest: Duration,
    activity: Activity,
    is_lost: bool,
}

impl Engine {
    pub fn new(model: Box<dyn Model>, limits: BatchLimits, kv_pages: usize) -> Self {
        let scheduler = Scheduler::new(limits, kv_pages);
        let scheduler = if model.is_encoder() { scheduler.indivisible() } else { scheduler };
        let (pace, generations, activity) = Default::default();
        Self {
            work: model.work(),
            model,
            scheduler,
            pace,
            generations,
            quickest: Duration::MAX,
            activity,
            is_lost: false,
        }
    }

    /// `time` is what a step of one token was measured to take.
    pub fn expect_steps_of(&mut self, time: Duration) {
        self.quickest = time;
    }

    /// Of the steps since the last call.
    pub fn take_activity(&mut self) -> Activity {
        std::mem::take(&mut self.activity)
    }

    /// After a step has found its device lost, it must not step again. Its sequences are left for another worker.
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    pub fn into_model(self) -> Box<dyn Model> {
        self.model
    }

    pub fn resize(&mut self, kv_pages: usize) -> Result<(), ModelError> {
        self.model.resize_cache(kv_pages).map(|()| self.scheduler.resize(kv_pages))
    }

    /// The highest priority that has work. `None` when idle.
    pub fn urgency(&self) -> Option<Priority> {
        self.scheduler.urgency()
    }

    pub fn load(&self) -> Load {
        self.scheduler.load()
    }

    pub fn start(&mut self, sequence: Sequence, constraint: Option<Constraint>, report: &mut Report) {
        let id = sequence.id;
        let room = self.scheduler.longest_sequence();
        let ending = if sequence.prompt.is_empty() || sequence.prompt.len() + sequence.max_tokens > room {
            Ending::Failed(format!("a sequence must have from 1 to {room} tokens"))
        } else if sequence.generated.len() >= sequence.max_tokens && !sequence.score_prompt && !self.model.is_encoder()
        {
            Ending::Finished(FinishReason::Length)
        } else {
            let tokens = [&sequence.prompt[..], &sequence.generated].concat();
            let logits_from = if sequence.score_prompt { 0 } else { tokens.len() - 1 };
            let (workload, priority) = (sequence.workload.clone(), sequence.priority);
            self.scheduler.add(Arrival { id, workload, priority, tokens, logits_from });
            self.generations.insert(id, Generation::new(sequence, constraint));
            return;
        };
        report.push((id, Update::Ended(ending)));
    }

    /// Does nothing to a sequence that has already ended.
    pub fn end(&mut self, id: SequenceId, ending: Ending, report: &mut Report) {
        if self.generations.remove(&id).is_some() {
            self.scheduler.remove(id);
            report.push((id, Update::Ended(ending)));
        }
    }

    pub fn end_all(&mut self, report: &mut Report) {
        let ids: Vec<SequenceId> = self.generations.keys().copied().collect();
        ids.into_iter().for_each(|id| self.end(id, Ending::Cancelled, report));
    }

    /// Sends two reports: who has left the queue, and then what came of the step. The step is given up
    /// as soon as `outranked` says that work has come which outranks its highest priority.
    pub fn step(&mut self, send: &mut impl FnMut(Report), outranked: &mut impl FnMut(Priority) -> bool) {
        let (started, preemptions) = (Instant::now(), self.load().preemptions);
        let plan = self.scheduler.plan_within(self.budget());
        let Some(priority) = plan.iter().map(|planned| planned.priority).min() else { return };
        let start = |planned: &Planned| self.generations.get_mut(&planned.id)?.start(planned.positions.start);
        send(plan.iter().filter_map(start).collect());

        let chunks = self.scheduler.chunks(&plan);
        let rows =
            plan.iter().zip(&chunks).flat_map(|(planned, chunk)| chunk.logit_positions().map(|at| (planned.id, at)));
        let mut harvest = Harvest {
            generations: &mut self.generations,
            rows: rows.collect(),
            is_encoder: self.model.is_encoder(),
            report: Report::new(),
            outcomes: Vec::new(),
        };
        let pass = match self.model.step(&chunks, &mut harvest, &mut || outranked(priority)) {
            Ok(Pass::Complete) if !harvest.rows.is_empty() => Err("the model gave too few rows of logits".into()),
            pass => pass,
        };
        let Harvest { mut report, outcomes, .. } = harvest;

        let work: Vec<u64> = chunks.iter().map(|chunk| self.work.of(chunk)).collect();
        let (time, lengths) = (started.elapsed(), plan.iter().map(|planned| planned.positions.len()));
        if matches!(pass, Ok(Pass::Complete)) {
            self.pace.observe(lengths.clone().filter(|&length| length > 1).sum(), lengths.sum(), time);
            self.quickest = self.quickest.min(time);
        }
        let mut activity = self.describe(&plan, time, preemptions);
        for (planned, share) in plan.iter().zip(shares(time, &work)) {
            let used = self.generations[&planned.id].spent(&planned.positions, share);
            (activity.reading, activity.writing) = (activity.reading + used.input, activity.writing + used.output);
            report.push((planned.id, Update::Used(used)));
        }
        self.activity += activity;
        self.apply(&plan, pass, outcomes, &mut report);
        send(report);
    }

    fn describe(&self, plan: &[Planned], time: Duration, preemptions_before: u64) -> Activity {
        let Load { preemptions, shortage, .. } = self.load();
        let limit = shortage.unwrap_or(if time / 2 < self.quickest { Limit::Bandwidth } else { Limit::Compute });
        let (sequences, preemptions) = (plan.len() as u64, preemptions - preemptions_before);
        let mut activity = Activity { steps: 1, sequences, preemptions, ..Activity::default() };
        activity.limited[limit as usize] = time;
        activity
    }

    /// The tokens that the next step has time for.
    fn budget(&self) -> usize {
        let limit = self.scheduler.answers().filter_map(|id| self.generations[&id].per_token()).min();
        limit.map_or(usize::MAX, |limit| self.pace.budget(self.scheduler.answers().count(), limit))
    }

    fn apply(
        &mut self,
        plan: &[Planned],
        pass: Result<Pass, ModelError>,
        outcomes: Vec<(SequenceId, Outcome)>,
        report: &mut Report,
    ) {
        match pass {
            Ok(Pass::Complete) => outcomes.into_iter().for_each(|(id, outcome)| match outcome {
                Outcome::Continue(token) => self.scheduler.push(id, token),
                Outcome::End(ending) => self.end(id, ending, report),
            }),
            Ok(Pass::Interrupted) => self.scheduler.undo(plan),
            Err(error) if self.model.is_lost() => {
                tracing::error!(%error, "the device is lost");
                self.is_lost = true;
            }
            Err(error) => {
                tracing::error!(%error, sequences = plan.len(), "a step failed");
                plan.iter().for_each(|planned| self.end(planned.id, Ending::Failed(error.to_string()), report));
                self.scheduler.forget_pages();
            }
        }
    }
}

/// Times a short prompt and a short answer, on a model that has not yet been given to an engine.
pub fn measure_speed(model: &mut dyn Model, context: usize) -> Result<Speed, ModelError> {
    const PAGES: [u32; 2] = [0, 1];
    let mut time = |tokens: &[u32]| {
        let (started, mut is_sound) = (Instant::now(), true);
        let chunk = Chunk { tokens, start: 0, pages: &PAGES, logits: 1 };
        model.forward(&[chunk], &mut |row| is_sound = aloft_sampler::are_finite(row), &mut || false)?;
        is_sound.then(|| started.elapsed() / tokens.len() as u32).ok_or(ModelError::from("its output is not numbers"))
    };
    // The first pass of each size also pays for touching the memory, or for loading a GPU's kernels.
    let per_output_token = time(&[0])?.min(time(&[0])?).min(time(&[0])?);
    let prompt = vec![0; context.min(PAGES.len() * PAGE_TOKENS)];
    Ok(Speed { per_output_token, per_input_token: time(&prompt)?.min(time(&prompt)?) })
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
