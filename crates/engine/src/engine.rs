//! One model's step: schedule, execute, apply.

use std::time::{Duration, Instant};

use aloft_grammar::Masks;
use aloft_scheduler::{Arrival, Budget, DEFAULT_SLOWDOWN, Demand, Load, Planned, Scheduler, StepSizer, StepTime, Turn};
use aloft_types::model::{Model, ModelError, Pass, Pipeline, Work};
use aloft_types::protocol::{Ending, Report, Sequence, SequenceId, Update};
use aloft_types::{Activity, BatchLimits, FinishReason, Limit, Named, Priority, TokenId};

use crate::generation::{Generation, Outcome};
use crate::output::{Generations, OutputProcessor};
use crate::shares::StepWork;

/// A step that is planned early cannot take in what arrives meanwhile. Beside a longer step than this, the host's time
/// is too little to be worth that wait.
const MOST_OVERLAPPED_TOKENS: usize = 1_024;

/// One model, with its scheduler and the sequences that it is generating.
pub struct Engine {
    model: Box<dyn Model>,
    work: Work,
    scheduler: Scheduler,
    sizer: StepSizer,
    generations: Generations,
    /// The next step, which the device has begun. Only a [`Pipeline`] has one.
    launched: Option<Step>,
    /// It waits while another model has the device. The scheduler counts it as computed, so no other may be planned.
    suspended: Option<Suspended>,
    may_overlap: bool,
    /// By priority, when it last had tokens in a step.
    last_run: [Option<Instant>; 3],
    clock: Box<dyn Fn() -> Instant + Send>,
    activity: Activity,
    is_lost: bool,
}

/// One step, from its plan to its results.
struct Step {
    plan: Vec<Planned>,
    priority: Priority,
    work: StepWork,
    output: OutputProcessor,
    /// When the device could begin it.
    started: Instant,
    preemptions: u64,
    /// How often it has been taken up again after a suspension.
    resumptions: u32,
}

impl Step {
    fn has(&self, id: SequenceId) -> bool {
        self.plan.iter().any(|planned| planned.id == id)
    }
}

struct Suspended {
    step: Step,
    /// The one that it was planned for.
    turn: Turn,
    time: Duration,
}

pub fn scheduler_for(model: &dyn Model, limits: BatchLimits, kv_pages: usize) -> Scheduler {
    let scheduler = Scheduler::new(limits, model.kv_layout(), kv_pages);
    if model.is_encoder() { scheduler.indivisible() } else { scheduler }
}

impl Engine {
    pub fn new(model: Box<dyn Model>, limits: BatchLimits, kv_pages: usize) -> Self {
        let scheduler = scheduler_for(&*model, limits, kv_pages);
        Self {
            work: model.work(),
            model,
            scheduler,
            sizer: StepSizer::default(),
            generations: Generations::default(),
            launched: None,
            suspended: None,
            may_overlap: true,
            last_run: [None; 3],
            clock: Box::new(Instant::now),
            activity: Activity::default(),
            is_lost: false,
        }
    }

    /// For a simulation, in which steps take no real time.
    #[must_use]
    pub fn with_clock(self, clock: impl Fn() -> Instant + Send + 'static) -> Self {
        Self { clock: Box::new(clock), ..self }
    }

    /// `time` is what a step of one token was measured to take.
    pub fn expect_steps_of(&mut self, time: Duration) {
        self.sizer.expect_steps_of(time);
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
        self.abandon();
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

    /// Whether a step may have something to compute. Sequences that wait for their masks do not count.
    pub fn is_ready(&self) -> bool {
        Priority::ALL.iter().any(|&priority| self.is_ready_for(priority))
    }

    fn is_ready_for(&self, priority: Priority) -> bool {
        if let Some(Suspended { turn, .. }) = self.suspended.as_ref().filter(|own| own.turn.priority <= priority) {
            return turn.priority == priority;
        }
        self.scheduler.is_ready(priority) || self.launched.as_ref().is_some_and(|step| step.priority == priority)
    }

    pub(crate) fn demand(&self) -> Demand {
        Demand {
            is_ready: std::array::from_fn(|index| self.is_ready_for(Priority::ALL[index])),
            last_run: self.last_run,
            decoding: self.scheduler.decoding_sequences().map(|(_, priority)| priority).min(),
            least_turn: self.sizer.least_turn(),
        }
    }

    pub fn load(&self) -> Load {
        self.scheduler.load()
    }

    /// A sequence with a grammar comes with its `masks`, the first of which should be ready.
    pub fn start(&mut self, sequence: Sequence, masks: Option<Masks>, report: &mut Report) {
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
            let (workload, cache_scope, priority) =
                (sequence.workload.clone(), sequence.cache_scope(), sequence.priority);
            self.scheduler.add(Arrival { id, workload, cache_scope, priority, tokens, logits_from });
            self.generations.insert(id, Generation::new(sequence, masks));
            return;
        };
        report.push((id, Update::Ended(ending)));
    }

    /// Pauses a sequence until its mask is ready. Call it again when the sequence's [`Masks`] say that it is.
    pub fn await_mask(&mut self, id: SequenceId) {
        if let Some(generation) = self.generations.get(&id) {
            self.scheduler.set_paused(id, generation.wake_when_mask_is_ready());
        }
    }

    /// Does nothing to a sequence that has already ended.
    pub fn end(&mut self, id: SequenceId, ending: Ending, report: &mut Report) {
        if self.suspended.as_ref().is_some_and(|suspended| suspended.step.has(id)) {
            self.abandon();
        }
        if let Some(step) = self.launched.as_mut().filter(|step| step.has(id)) {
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

    /// A step of an engine that has its device to itself. It stops as soon as `outranked` says that work has come
    /// which outranks its highest priority.
    pub fn step(&mut self, send: &mut impl FnMut(Report), outranked: &mut impl FnMut(Priority) -> bool) {
        if let Some(&priority) = Priority::ALL.iter().find(|&&priority| self.is_ready_for(priority)) {
            let turn = Turn::unshared(priority);
            self.make_way_for(&turn);
            self.take_turn(&turn, send, &mut || outranked(priority));
        }
    }

    /// Abandons a suspended step that is not to go on in this turn, and returns its own turn and the time that is lost.
    pub(crate) fn make_way_for(&mut self, turn: &Turn) -> Option<(Turn, StepTime)> {
        let own = &self.suspended.as_ref()?.turn;
        // A step that was sized with nothing above it would be too long for a turn that is paid for with credit.
        if turn.priority == own.priority && turn.highest >= own.highest { None } else { self.abandon() }
    }

    fn abandon(&mut self) -> Option<(Turn, StepTime)> {
        let Suspended { step, turn, time } = self.suspended.take()?;
        let ended = step.started + time;
        Some((turn, self.complete(step, Ok(Pass::Interrupted), ended, &mut drop)))
    }

    pub(crate) fn is_suspended(&self) -> bool {
        self.suspended.is_some()
    }

    /// Sends two reports: who has left the queue, and then what came of the step. `None` if no step ended.
    pub(crate) fn take_turn(
        &mut self,
        turn: &Turn,
        send: &mut impl FnMut(Report),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> Option<StepTime> {
        if self.is_lost {
            return None;
        } else if let Some(step) = self.launched.take() {
            return Some(self.finish_launched(step, turn, send));
        }
        let (mut step, turn) = match self.suspended.take() {
            Some(Suspended { step, turn, time }) => {
                (Step { started: (self.clock)() - time, resumptions: step.resumptions + 1, ..step }, turn)
            }
            None => (self.schedule(turn, send)?, *turn),
        };
        match self.execute(&mut step, interrupt) {
            Ok(Pass::Suspended) => {
                self.suspended = Some(Suspended { time: (self.clock)() - step.started, step, turn });
                None
            }
            Ok(Pass::Complete) if self.model.pipeline().is_some() => Some(self.finish_launched(step, &turn, send)),
            pass => Some(self.complete(step, pass, (self.clock)(), send)),
        }
    }

    fn schedule(&mut self, turn: &Turn, send: &mut impl FnMut(Report)) -> Option<Step> {
        let (started, preemptions_before) = ((self.clock)(), self.load().preemptions);
        let budget = self.budget(turn);
        let plan = self.scheduler.plan_within(budget);
        let priority = plan.iter().map(|planned| planned.priority).min()?;
        let start = |planned: &Planned| self.generations.get_mut(&planned.id)?.start(planned.positions.start);
        send(plan.iter().filter_map(start).collect());
        let preemptions = self.load().preemptions - preemptions_before;
        Some(Step {
            plan,
            priority,
            work: StepWork::default(),
            output: OutputProcessor::new(priority),
            started,
            preemptions,
            resumptions: 0,
        })
    }

    /// A model that has a pipeline only launches the step.
    fn execute(&mut self, step: &mut Step, interrupt: &mut dyn FnMut() -> bool) -> Result<Pass, ModelError> {
        let chunks = self.scheduler.chunks(&step.plan);
        let output = &mut step.output;
        for (planned, chunk) in step.plan.iter().zip(&chunks).filter(|_| step.resumptions == 0) {
            step.work.add(self.work, planned, chunk);
            output.rows.extend(chunk.logit_positions().map(|position| (planned.id, position)));
        }
        if let Some(pipeline) = self.model.pipeline() {
            return pipeline.launch(&chunks, interrupt);
        }
        let is_encoder = self.model.is_encoder();
        let mut emit = |row: &[f32]| {
            if is_encoder { output.take_vector(row) } else { output.take_logits(&mut self.generations, row) }
        };
        if step.resumptions > 0 {
            self.model.resume(&chunks, &mut emit, interrupt)
        } else {
            self.model.forward(&chunks, &mut emit, interrupt)
        }
    }

    /// The next step is planned and launched before this one is waited for. Its draws are not, since grammars and
    /// penalties need this step's tokens: they are worked out while the device is at its layers.
    fn finish_launched(&mut self, mut step: Step, turn: &Turn, send: &mut impl FnMut(Report)) -> StepTime {
        // The logits come last in a step, and must be queued before the device runs out of layers.
        let layers = self.sizer.expected_step() * 3 / 4;
        step.output.mask_wait.free = layers.saturating_sub((self.clock)() - step.started);
        let draws = step.output.draws(&mut self.generations);
        self.pause_missed(&mut step.output);
        let sampled = self.pipeline().and_then(|pipeline| pipeline.sample(&draws));
        let next = if sampled.is_ok() { self.launch_after(&step, turn, send) } else { None };
        let drawn = sampled.and_then(|()| self.pipeline()?.collect());
        let ended = (self.clock)();
        let problem = drawn.as_ref().err().map(ToString::to_string);
        let pass = drawn.map(|rows| {
            for drawn in rows {
                step.output.take_drawn(&mut self.generations, drawn);
            }
            Pass::Complete
        });
        let step_time = self.complete(step, pass, ended, send);

        if let Some((next, launch)) = next.filter(|_| !self.is_lost) {
            let next = Step { started: ended, ..next };
            // A step that starts from a failed one has failed too.
            match problem.map_or(launch, |problem| Err(problem.into())) {
                Ok(_) => self.launched = Some(next),
                failure => _ = self.complete(next, failure, (self.clock)(), send),
            }
        }
        step_time
    }

    /// Sequences whose masks came too late for this step sit out the next ones too, until their masks are ready.
    fn pause_missed(&mut self, output: &mut OutputProcessor) {
        for id in output.missed.drain(..) {
            self.scheduler.repeat_last_position(id);
            self.await_mask(id);
        }
    }

    /// A sequence that goes on to draw an end token will have had a row in vain.
    fn launch_after(
        &mut self,
        step: &Step,
        turn: &Turn,
        send: &mut impl FnMut(Report),
    ) -> Option<(Step, Result<Pass, ModelError>)> {
        let tokens: usize = step.plan.iter().map(|planned| planned.positions.len()).sum();
        if !self.may_overlap || tokens > MOST_OVERLAPPED_TOKENS || self.model.pipeline()?.launch_waits() {
            return None;
        }
        for (row, &(id, position)) in step.output.rows.iter().enumerate() {
            match self.generations.get(&id).filter(|generation| generation.is_last(position)) {
                Some(generation) if generation.has_missed_mask() => {}
                Some(generation) if generation.may_go_on() => {
                    self.scheduler.push_pending(id, row);
                    if generation.has_slow_masks(self.sizer.expected_step()) {
                        self.scheduler.set_paused(id, true);
                    }
                }
                Some(_) => self.scheduler.remove(id),
                None => {}
            }
        }
        let mut next = self.schedule(turn, send)?;
        let launch = self.execute(&mut next, &mut || false);
        Some((next, launch))
    }

    fn pipeline(&mut self) -> Result<&mut dyn Pipeline, ModelError> {
        Ok(self.model.pipeline().ok_or("the model no longer has a pipeline")?)
    }

    /// Bills the step, and applies what came of it.
    fn complete(
        &mut self,
        mut step: Step,
        pass: Result<Pass, ModelError>,
        ended: Instant,
        send: &mut impl FnMut(Report),
    ) -> StepTime {
        let pass = match pass {
            Ok(Pass::Complete) if !step.output.rows.is_empty() => Err("the model gave too few rows of logits".into()),
            pass => pass,
        };
        let time = (ended - step.started).saturating_sub(step.output.mask_wait.idle_time());
        let is_abandoned = matches!(pass, Ok(Pass::Interrupted));
        let background = if matches!(pass, Ok(Pass::Complete)) { self.sizer.observe(&step.plan, time) } else { None };
        let slowdown = self.background_slowdown(&step.plan);
        if is_abandoned {
            self.activity.preemptions += step.preemptions;
        } else {
            step.plan.iter().for_each(|planned| self.last_run[planned.priority as usize] = Some(step.started));
            self.bill(&mut step, time);
        }
        self.pause_missed(&mut step.output);
        let OutputProcessor { mut report, outcomes, .. } = step.output;
        self.apply(&step.plan, pass, outcomes, &mut report);
        send(report);
        StepTime { priority: step.priority, time, background, slowdown, is_abandoned, resumptions: step.resumptions }
    }

    /// Nobody pays for repeated work, or for the row of a sequence that had already ended. Both count as idle time.
    fn bill(&mut self, step: &mut Step, time: Duration) {
        let mut activity = self.describe(&step.plan, time, step.preemptions);
        for (planned, share) in step.plan.iter().zip(step.work.shares(time)) {
            let positions = planned.positions.start + planned.repeated..planned.positions.end;
            let Some(generation) = self.generations.get(&planned.id).filter(|_| !positions.is_empty()) else {
                continue;
            };
            let used = generation.spent(&positions, share);
            activity.prefill += used.input;
            activity.decode += used.output;
            step.output.report.push((planned.id, Update::Used(used)));
        }
        self.activity += activity;
    }

    /// The least that any live sequence in the plan allows.
    fn background_slowdown(&self, plan: &[Planned]) -> f64 {
        let live = plan.iter().filter(|planned| planned.priority != Priority::Background);
        let allowed = live.filter_map(|planned| self.generations.get(&planned.id)).map(Generation::background_slowdown);
        allowed.map(|factor| factor.map_or(DEFAULT_SLOWDOWN, f64::from)).reduce(f64::min).unwrap_or(DEFAULT_SLOWDOWN)
    }

    fn describe(&self, plan: &[Planned], time: Duration, preemptions: u64) -> Activity {
        let usual_limit = if time / 2 < self.sizer.quickest() { Limit::Bandwidth } else { Limit::Compute };
        let mut activity = Activity { steps: 1, sequences: plan.len() as u64, preemptions, ..Activity::default() };
        activity.limited[self.load().shortage.unwrap_or(usual_limit) as usize] = time;
        activity
    }

    fn budget(&mut self, turn: &Turn) -> Budget {
        let tpot = self.scheduler.decoding_sequences().filter_map(|(id, _)| self.generations[&id].per_token()).min();
        self.sizer.budget(turn, self.scheduler.decoding_sequences().count(), tpot)
    }

    /// A sequence whose masks are quick joins the next step at once, and its mask is computed during that step.
    fn go_on(&mut self, id: SequenceId, token: TokenId) {
        self.scheduler.push(id, token);
        if self.generations.get(&id).is_some_and(|generation| generation.has_slow_masks(self.sizer.expected_step())) {
            self.await_mask(id);
        } else {
            self.scheduler.set_paused(id, false);
        }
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
                        Outcome::Continue(token) => self.go_on(id, token),
                        Outcome::End(ending) => self.end(id, ending, report),
                    }
                }
            }
            Ok(Pass::Interrupted | Pass::Suspended) => self.scheduler.undo(plan),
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
