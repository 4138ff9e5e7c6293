//! One model's step: schedule, execute, apply.

use std::time::{Duration, Instant};

use aloft_grammar::Constraint;
use aloft_scheduler::{Arrival, Load, Planned, PrefillBudget, Scheduler};
use aloft_types::model::{Model, ModelError, Pass, Pipeline, Work};
use aloft_types::protocol::{Ending, Report, Sequence, SequenceId, Update};
use aloft_types::{Activity, BatchLimits, FinishReason, Limit, Priority};

use crate::generation::{Generation, Outcome};
use crate::output::{Generations, OutputProcessor};

/// A step that is planned early cannot take in what arrives meanwhile. Beside a longer step than this, the host's time
/// is too little to be worth that wait.
const MOST_OVERLAPPED_TOKENS: usize = 1_024;

/// One model, with its scheduler and the sequences that it is generating.
pub struct Engine {
    model: Box<dyn Model>,
    work: Work,
    scheduler: Scheduler,
    prefill_budget: PrefillBudget,
    generations: Generations,
    /// The next step, which the device has begun. Only a [`Pipeline`] has one.
    launched: Option<Step>,
    may_overlap: bool,
    /// The shortest step so far, which did little but read the weights.
    quickest: Duration,
    activity: Activity,
    is_lost: bool,
}

/// One step, from its plan to its results.
struct Step {
    plan: Vec<Planned>,
    priority: Priority,
    /// The multiply-adds of each part of the plan.
    work: Vec<u64>,
    output: OutputProcessor,
    /// When the device could begin it.
    started: Instant,
    preemptions: u64,
}

impl Engine {
    pub fn new(model: Box<dyn Model>, limits: BatchLimits, kv_pages: usize) -> Self {
        let scheduler = Scheduler::new(limits, kv_pages);
        let scheduler = if model.is_encoder() { scheduler.indivisible() } else { scheduler };
        Self {
            work: model.work(),
            model,
            scheduler,
            prefill_budget: PrefillBudget::default(),
            generations: Generations::default(),
            launched: None,
            may_overlap: true,
            quickest: Duration::MAX,
            activity: Activity::default(),
            is_lost: false,
        }
    }

    /// `time` is what a step of one token was measured to take.
    pub fn expect_steps_of(&mut self, time: Duration) {
        self.quickest = time;
    }

    /// The statistics of the steps since the last call.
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

    /// Ends the sequences that could outgrow the new KV cache.
    pub fn resize(&mut self, limits: BatchLimits, kv_pages: usize, report: &mut Report) -> Result<(), ModelError> {
        self.model.resize_cache(kv_pages)?;
        self.scheduler.resize(limits, kv_pages);
        let room = self.scheduler.longest_sequence();
        let too_long = self.generations.iter().filter(|(_, generation)| generation.most_tokens() > room);
        for id in too_long.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.end(id, Ending::NoRoom, report);
        }
        Ok(())
    }

    /// Whether a step may launch the next before it ends. It must not when the device is to go to another model.
    pub fn allow_overlap(&mut self, may_overlap: bool) {
        self.may_overlap = may_overlap;
    }

    /// Whether the device is at work on a step, which the next call to [`Self::step`] will finish.
    pub fn has_launched(&self) -> bool {
        self.launched.is_some()
    }

    /// The highest priority that has work. `None` when idle.
    pub fn urgency(&self) -> Option<Priority> {
        self.scheduler.urgency().into_iter().chain(self.launched.as_ref().map(|step| step.priority)).min()
    }

    pub fn load(&self) -> Load {
        self.scheduler.load()
    }

    pub fn start(&mut self, sequence: Sequence, constraint: Option<Constraint>, report: &mut Report) {
        let id = sequence.id;
        let ending = if sequence.prompt.is_empty() {
            Ending::BadSequence("its prompt is empty".into())
        } else if sequence.prompt.len() + sequence.max_tokens > self.scheduler.longest_sequence() {
            Ending::NoRoom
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
        let is_in = |step: &&mut Step| step.plan.iter().any(|planned| planned.id == id);
        if let Some(step) = self.launched.as_mut().filter(is_in) {
            // It is billed for the step that is under way, so it ends with that.
            self.scheduler.remove(id);
            step.output.outcomes.push((id, Outcome::End(ending)));
        } else if self.generations.remove(&id).is_some() {
            self.scheduler.remove(id);
            report.push((id, Update::Ended(ending)));
        }
    }

    pub fn end_all(&mut self, ending: &Ending, report: &mut Report) {
        self.launched = None;
        let ids: Vec<SequenceId> = self.generations.keys().copied().collect();
        for id in ids {
            self.end(id, ending.clone(), report);
        }
    }

    /// Sends two reports: who has left the queue, and then what came of the step. The step is given up
    /// as soon as `outranked` says that work has come which outranks its highest priority.
    pub fn step(&mut self, send: &mut impl FnMut(Report), outranked: &mut impl FnMut(Priority) -> bool) {
        if self.is_lost {
            return;
        } else if let Some(step) = self.launched.take() {
            return self.finish_launched(step, send);
        }
        let Some(mut step) = self.schedule(send) else { return };
        let priority = step.priority;
        match self.execute(&mut step, &mut || outranked(priority)) {
            Ok(Pass::Complete) if self.model.pipeline().is_some() => self.finish_launched(step, send),
            pass => self.complete(step, pass, Instant::now(), send),
        }
    }

    fn schedule(&mut self, send: &mut impl FnMut(Report)) -> Option<Step> {
        let (started, preemptions_before) = (Instant::now(), self.load().preemptions);
        let plan = self.scheduler.plan_within(self.budget());
        let priority = plan.iter().map(|planned| planned.priority).min()?;
        let start = |planned: &Planned| self.generations.get_mut(&planned.id)?.start(planned.positions.start);
        send(plan.iter().filter_map(start).collect());
        let preemptions = self.load().preemptions - preemptions_before;
        Some(Step { plan, priority, work: Vec::new(), output: OutputProcessor::default(), started, preemptions })
    }

    /// A model that has a pipeline only launches the step.
    fn execute(&mut self, step: &mut Step, interrupt: &mut dyn FnMut() -> bool) -> Result<Pass, ModelError> {
        let chunks = self.scheduler.chunks(&step.plan);
        let output = &mut step.output;
        for (planned, chunk) in step.plan.iter().zip(&chunks) {
            step.work.push(self.work.of(chunk));
            output.rows.extend(chunk.logit_positions().map(|position| (planned.id, position)));
        }
        if let Some(pipeline) = self.model.pipeline() {
            pipeline.launch(&chunks, interrupt)
        } else if self.model.is_encoder() {
            self.model.forward(&chunks, &mut |row| output.take_vector(row), interrupt)
        } else {
            self.model.forward(&chunks, &mut |row| output.take_logits(&mut self.generations, row), interrupt)
        }
    }

    /// The next step is planned and launched before this one is waited for. Its draws are not, since grammars and
    /// penalties need this step's tokens: they are worked out while the device is at its layers.
    fn finish_launched(&mut self, mut step: Step, send: &mut impl FnMut(Report)) {
        let draws = step.output.draws(&mut self.generations);
        let sampled = self.pipeline().and_then(|pipeline| pipeline.sample(&draws));
        let next = if sampled.is_ok() { self.launch_after(&step, send) } else { None };
        let drawn = sampled.and_then(|()| self.pipeline()?.collect());
        let ended = Instant::now();
        let problem = drawn.as_ref().err().map(ToString::to_string);
        let pass = drawn.map(|rows| {
            for drawn in rows {
                step.output.take_drawn(&mut self.generations, drawn);
            }
            Pass::Complete
        });
        self.complete(step, pass, ended, send);

        let Some((next, launch)) = next.filter(|_| !self.is_lost) else { return };
        let next = Step { started: ended, ..next };
        // A step that starts from a failed one has failed too.
        match problem.map_or(launch, |problem| Err(problem.into())) {
            Ok(_) => self.launched = Some(next),
            failure => self.complete(next, failure, Instant::now(), send),
        }
    }

    /// A sequence that goes on to draw an end token will have had a row in vain.
    fn launch_after(&mut self, step: &Step, send: &mut impl FnMut(Report)) -> Option<(Step, Result<Pass, ModelError>)> {
        let tokens: usize = step.plan.iter().map(|planned| planned.positions.len()).sum();
        if !self.may_overlap || tokens > MOST_OVERLAPPED_TOKENS || self.model.pipeline()?.launch_waits() {
            return None;
        }
        for (row, &(id, position)) in step.output.rows.iter().enumerate() {
            match self.generations.get(&id).filter(|generation| generation.is_last(position)) {
                Some(generation) if generation.may_go_on() => self.scheduler.push_pending(id, row),
                Some(_) => self.scheduler.remove(id),
                None => {}
            }
        }
        let mut next = self.schedule(send)?;
        let launch = self.execute(&mut next, &mut || false);
        Some((next, launch))
    }

    fn pipeline(&mut self) -> Result<&mut dyn Pipeline, ModelError> {
        Ok(self.model.pipeline().ok_or("the model no longer has a pipeline")?)
    }

    /// Bills the step, and applies what came of it.
    fn complete(&mut self, step: Step, pass: Result<Pass, ModelError>, ended: Instant, send: &mut impl FnMut(Report)) {
        let Step { plan, work, output: OutputProcessor { rows, mut report, outcomes }, started, preemptions, .. } =
            step;
        let pass = match pass {
            Ok(Pass::Complete) if !rows.is_empty() => Err("the model gave too few rows of logits".into()),
            pass => pass,
        };
        let time = ended - started;
        if matches!(pass, Ok(Pass::Complete)) {
            let lengths = plan.iter().map(|planned| planned.positions.len());
            let prefill_tokens = lengths.clone().filter(|&length| length > 1).sum();
            self.prefill_budget.observe(prefill_tokens, lengths.sum(), time);
            self.quickest = self.quickest.min(time);
        }
        let mut activity = self.describe(&plan, time, preemptions);
        for (planned, share) in plan.iter().zip(shares(time, &work)) {
            // Nobody pays for the row of a sequence that had already ended. It counts as idle time.
            let Some(generation) = self.generations.get(&planned.id) else { continue };
            let used = generation.spent(&planned.positions, share);
            activity.prefill += used.input;
            activity.decode += used.output;
            report.push((planned.id, Update::Used(used)));
        }
        self.activity += activity;
        self.apply(&plan, pass, outcomes, &mut report);
        send(report);
    }

    fn describe(&self, plan: &[Planned], time: Duration, preemptions: u64) -> Activity {
        let usual_limit = if time / 2 < self.quickest { Limit::Bandwidth } else { Limit::Compute };
        let mut activity = Activity { steps: 1, sequences: plan.len() as u64, preemptions, ..Activity::default() };
        activity.limited[self.load().shortage.unwrap_or(usual_limit) as usize] = time;
        activity
    }

    /// The tokens that the next step has time for, within the tightest TPOT of its decoding sequences.
    fn budget(&self) -> usize {
        let limit = self.scheduler.decoding_sequences().filter_map(|id| self.generations[&id].per_token()).min();
        limit.map_or(usize::MAX, |limit| self.prefill_budget.budget(self.scheduler.decoding_sequences().count(), limit))
    }

    fn apply(
        &mut self,
        plan: &[Planned],
        pass: Result<Pass, ModelError>,
        outcomes: Vec<(SequenceId, Outcome)>,
        report: &mut Report,
    ) {
        match pass {
            Ok(Pass::Complete) => {
                for (id, outcome) in outcomes {
                    match outcome {
                        Outcome::Continue(token) => self.scheduler.push(id, token),
                        Outcome::End(ending) => self.end(id, ending, report),
                    }
                }
            }
            Ok(Pass::Interrupted) => self.scheduler.undo(plan),
            Err(error) if self.model.is_lost() => {
                tracing::error!(%error, "the device is lost");
                self.is_lost = true;
            }
            Err(error) => {
                tracing::error!(%error, sequences = plan.len(), "a step failed");
                for planned in plan {
                    self.end(planned.id, Ending::ReplicaFault(error.to_string()), report);
                }
                self.scheduler.forget_pages();
            }
        }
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
